"""The metrics of LongBench (Bai et al., 2023) and LongBench v2 (Bai et al., 2024), quirks included."""

import logging
import re
import string
from collections.abc import Callable
from difflib import SequenceMatcher

from kvexp.data.metrics.general import overlap_f1
from kvexp.data.rows import Row

_ASCII_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
# The benchmark's own set, by code point. It has the closing title mark 》 but not the opening one.
_CHINESE_PUNCTUATION = re.compile(
    "[\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64\u3001-\u3003\u300b-\u3011\u3014-\u301f"
    "\u3030\u303e\u303f\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\ufe4f]"
)


def on_first_line(compare: Callable[[str, str], float]) -> Callable[[str, str], float]:
    """In the few-shot tasks a model goes on to invent further examples, which do not count."""
    return lambda prediction, reference: compare(_first_line(prediction), reference)


def _first_line(prediction: str) -> str:
    return prediction.lstrip("\n").partition("\n")[0]


def english_words(text: str) -> list[str]:
    return re.sub(r"\b(?:an?|the)\b", " ", _ASCII_PUNCTUATION.sub("", text.lower())).split()


def bare_chinese(text: str) -> str:
    return "".join(_CHINESE_PUNCTUATION.sub("", _ASCII_PUNCTUATION.sub("", text.lower())).split())


def _segment(text: str) -> list[str]:
    import jieba

    jieba.setLogLevel(logging.WARNING)
    return jieba.lcut(text)


def f1(prediction: str, reference: str) -> float:
    return overlap_f1(english_words(prediction), english_words(reference))


def f1_zh(prediction: str, reference: str) -> float:
    found, wanted = ([*filter(None, map(bare_chinese, _segment(text)))] for text in (prediction, reference))
    return overlap_f1(found, wanted)


def rouge(prediction: str, reference: str, variant: str = "rouge-l", statistic: str = "f") -> float:
    """From the `rouge` package, whose numbers differ from those of every other ROUGE implementation."""
    from rouge import Rouge

    try:
        return Rouge(metrics=[variant]).get_scores(prediction, reference)[0][variant][statistic]
    except (ValueError, RecursionError):  # no words, or a sentence of about a thousand: LongBench gives both 0
        return 0.0


def rouge_zh(prediction: str, reference: str) -> float:
    return rouge(" ".join(_segment(prediction)), " ".join(_segment(reference)))


def number(prediction: str, reference: str) -> float:
    """The share of the numbers in the prediction that are the right one. The reference is `7` or `Paragraph 7`."""
    found, wanted = re.findall(r"\d+", prediction), re.search(r"\d+", reference)
    return found.count(wanted[0]) / len(found) if found and wanted else 0.0


def code(prediction: str, reference: str) -> float:
    """The similarity of the first line of code, in whole percent: fuzzywuzzy's ratio, which is difflib's."""
    lines = (line for line in prediction.lstrip("\n").split("\n") if not re.search("[`#]|//", line))
    return round(100 * SequenceMatcher(None, next(lines, ""), reference).ratio()) / 100


def classification(prediction: str, row: Row) -> float:
    """One over the number of labels named, if the right one is among them."""
    line = _first_line(prediction)
    named = [label for label in row.classes if label in line]
    best = 0.0
    for reference in set(row.answers) & set(named):
        # A label that is part of the right one is excused. LongBench deletes from the list that it walks, and
        # so never excuses two in a row.
        counted, excused = 0, False
        for label in named:
            excused = not excused and label != reference and label in reference
            counted += not excused
        best = max(best, 1 / counted)
    return best


def v2_stated(prediction: str) -> str | None:
    text = prediction.replace("*", "")
    stated = re.search(r"The correct answer is \(([A-D])\)", text) or re.search("The correct answer is ([A-D])", text)
    return stated[1] if stated else None


def v2_choice(prediction: str, reference: str) -> float:
    return float(v2_stated(prediction) == reference)
