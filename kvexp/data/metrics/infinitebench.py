"""The metrics of InfiniteBench (Zhang et al., 2024). Its English F1 is LongBench's."""

import itertools
import re

from kvexp.data.metrics.general import overlap_f1
from kvexp.data.metrics.longbench import bare_chinese
from kvexp.data.rows import Row


def digits(prediction: str, reference: str) -> float:
    return float(re.findall("[0-9]+", prediction)[:1] == [reference])


def word(prediction: str, reference: str) -> float:
    return float(reference in re.split(r"""[\s:"'.,?!{}]+""", prediction))


def speaker(prediction: str, reference: str) -> float:
    return float(reference.upper() in prediction.upper())


def f1_zh(prediction: str, reference: str) -> float:
    return overlap_f1(bare_chinese(prediction), bare_chinese(reference))  # by character


def rouge_lsum(prediction: str, reference: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    # The default tokenizer is named because leaving it out logs a line, and so configures the root logger.
    return RougeScorer(["rougeLsum"], tokenizer=DefaultTokenizer()).score(reference, prediction)["rougeLsum"].fmeasure


def _same_number(found: str, wanted: str) -> bool:
    try:
        return float(found) == float(wanted)
    except ValueError:
        return False


def code_run(prediction: str, reference: str) -> float:
    last = "".join(re.findall(r"""[^\s.`'":]+""", prediction)[-1:])
    return float(bool(re.fullmatch(r"[+-]?\d+", last)) and _same_number(last, reference))


def math_find(prediction: str, reference: str) -> float:
    first = re.search(r"\d+(?:\.\d+)?", prediction)
    return float(first is not None and _same_number(first[0], reference))


def math_calc(prediction: str, row: Row) -> float:
    """The share of the running totals given before the first mistake. Signs are not read, as in the original."""
    right = map(_same_number, re.findall("[0-9]+", prediction), row.answers)
    return sum(itertools.takewhile(bool, right)) / len(row.answers)


def _letter_and_option(row: Row) -> tuple[str, ...]:
    """Either one is an answer. The prepared rows keep only the letter, and end their question with the options."""
    letter = row.answers[0]
    return (letter, *re.findall(rf"^{re.escape(letter)}\. (.+)$", row.question, re.MULTILINE)[-1:])


def _last_letter(prediction: str, letters: str) -> str | None:
    """The last free-standing letter of the first line that has one."""
    found = (re.findall(rf"\b[{letters}]\b", line) for line in prediction.split("\n"))
    return next((on_line[-1] for on_line in found if on_line), None)


def _after_cue(text: str, cues: tuple[str, ...]) -> str | None:
    """What follows the first of `cues` that occurs, less the character that separates them."""
    return next((text.partition(cue)[2][1:] for cue in cues if cue in text), None)


def choice(prediction: str, row: Row) -> float:
    return float(_last_letter(prediction.strip(), "A-D") in _letter_and_option(row)) or opening_choice(prediction, row)


def opening_choice(prediction: str, row: Row) -> float:
    """The benchmark's first rule, which SCBench keeps."""
    accepted, text = _letter_and_option(row), prediction.strip()
    if text[0] in "ABCD":
        return float(text[0] in accepted)
    if text in accepted:
        return 1.0
    text = re.sub(r"""[\n"'.,?!{} ]+""", " ", text)
    stated = _after_cue(text, ("answer is:", "answer:", "answer is", "option is"))
    if stated is not None:
        return float(stated.startswith(accepted))
    return float(next((word for word in text.split() if word in "ABCD"), None) in accepted)


def code_debug(prediction: str, row: Row) -> float:
    accepted, text = _letter_and_option(row), prediction.strip()
    if _last_letter(text, "A-J") == accepted[0]:
        return 1.0
    text = re.sub(r"""(?:[\n`'"* -]|[Oo]ption)+""", " ", text)
    stated = _after_cue(text, ("answer is:", "is:", "answer:")) or ""
    return float(text.startswith(accepted) or stated.startswith(accepted))
