"""Metrics for anyone's data, in any script. Each compares a prediction with one reference and gives 0 to 1."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x1f]")
_NO_BREAK_SPACE = re.compile("[\u00a0\u202f]")
# Scripts written without spaces count by character: Thai, Lao, Burmese, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_ASCII_SYMBOLS = "$+<=>^`|~"  # punctuation to SQuAD, though not to Unicode
ARTICLES = frozenset(("a", "an", "the"))


def _fold(text: str) -> str:
    return _NO_BREAK_SPACE.sub(" ", unicodedata.normalize("NFC", text)).lower()


def contains(prediction: str, reference: str) -> float:
    """RULER's string match (Hsieh et al., 2024), with control characters removed as kvpress removes them."""
    wanted, found = (_CONTROL.sub("", _fold(text)).strip() for text in (reference, prediction))
    return float(bool(wanted) and wanted in found)


def _words(text: str) -> list[str]:
    kept = (char for char in _fold(text) if unicodedata.category(char)[0] != "P" and char not in _ASCII_SYMBOLS)
    return _WORD.findall("".join(kept))


def _comparable(prediction: str, reference: str, *, drop: frozenset[str]) -> tuple[list[str], list[str]]:
    """SQuAD's normalisation, but stopping short where it would erase the reference: option `A`, or `+`."""
    found, wanted = _words(prediction), _words(reference)
    if not wanted:
        return prediction.split(), reference.split()
    if drop.issuperset(wanted):
        return found, wanted
    return [word for word in found if word not in drop], [word for word in wanted if word not in drop]


def overlap_f1(found: Sequence[str], wanted: Sequence[str]) -> float:
    shared = (Counter(found) & Counter(wanted)).total()
    return 2 * shared / (len(found) + len(wanted)) if shared else 0.0


def exact_match(prediction: str, reference: str) -> float:
    found, wanted = _comparable(prediction, reference, drop=ARTICLES)
    return float(found == wanted)


def f1(prediction: str, reference: str) -> float:
    return overlap_f1(*_comparable(prediction, reference, drop=ARTICLES))


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    """Bit-parallel (Crochemore et al., 2001): one big-integer step per word, so long summaries stay quick."""
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    unmatched = everything = (1 << len(first)) - 1
    for word in second:
        matches = unmatched & places.get(word, 0)
        unmatched = ((unmatched + matches) | (unmatched - matches)) & everything
    return len(first) - unmatched.bit_count()


def rouge_l(prediction: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words (Lin, 2004). The usual libraries drop non-Latin text."""
    found, wanted = _comparable(prediction, reference, drop=frozenset())
    return 2 * _longest_common_subsequence(wanted, found) / (len(found) + len(wanted))
