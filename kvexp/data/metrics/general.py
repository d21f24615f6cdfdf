"""Metrics for anyone's data, in any script. Each compares a prediction with one reference and gives 0 to 1."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from kvexp.data.metrics.words import NUMBER, UNSPACED, fold, plain_number

_CONTROL = re.compile(r"[\x00-\x1f]")
_NO_BREAK_SPACE = re.compile("[\u00a0\u202f]")
_WORD = regex.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_PUNCTUATION = r"[\p{P}$+<=>^`|~]"  # these symbols are punctuation to SQuAD, though not to Unicode
_NUMBER_OR_PUNCTUATION = regex.compile(rf"(?P<number>{NUMBER})|{_PUNCTUATION}", regex.VERSION1 | regex.VERBOSE)
ARTICLES = frozenset(("a", "an", "the"))


def _fold(text: str) -> str:
    return _NO_BREAK_SPACE.sub(" ", unicodedata.normalize("NFC", text)).lower()


def contains(prediction: str, reference: str) -> float:
    """RULER's string match (Hsieh et al., 2024), with control characters removed as kvpress removes them."""
    wanted, found = (_CONTROL.sub("", _fold(text)).strip() for text in (reference, prediction))
    return float(bool(wanted) and wanted in found)


def _words(text: str) -> list[str]:
    """Without punctuation, but for a number's sign and point."""
    return _WORD.findall(
        _NUMBER_OR_PUNCTUATION.sub(lambda found: plain_number(found[0]) if found["number"] else "", fold(text).lower())
    )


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
