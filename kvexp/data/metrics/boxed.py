"""The final answer of a mathematical solution: its last `\\boxed{...}`, or its last number."""

import re
import threading
from functools import lru_cache
from typing import Any

from kvexp.data.metrics.words import numbers

_MAX_CHARACTERS = 1000  # a longer box is no answer, and would take the parser seconds


def last_boxed(text: str) -> str | None:
    """None if there is no box, or if the text ends inside the last one."""
    openings = list(re.finditer(r"boxed\s*\{", text))
    if not openings:
        return None
    inside, depth = text[openings[-1].end() :], 1
    for token in re.finditer(r"\\.|[{}]", inside):  # an escaped brace is content
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return inside[: token.start()].strip()
    return None


def _seconds() -> Any:
    """math-verify's time limit is a signal, which only the main thread can set."""
    return 5 if threading.current_thread() is threading.main_thread() else None


@lru_cache(maxsize=4096)  # the samples and cells of a problem give few different answers
def _parse(answer: str) -> list[Any]:
    """The expression, if it parses, and then its normalised text."""
    from math_verify import LatexExtractionConfig, parse

    answer = re.sub(r"\\?%$", "", answer)  # as MATH does: asked for a percentage, a model may leave the sign out
    return parse(f"$\\boxed{{{answer}}}$", [LatexExtractionConfig()], parsing_timeout=_seconds())


@lru_cache(maxsize=4096)
def _equivalent(found: str, wanted: str) -> bool:
    from math_verify import verify

    return verify(_parse(wanted), _parse(found), timeout_seconds=_seconds())


def boxed(prediction: str, reference: str) -> float:
    """The reference is the answer, or a solution with a box of its own."""
    found, wanted = last_boxed(prediction), last_boxed(reference) or reference.strip().strip("$")
    if not found:
        return 0.0
    same = "".join(found.split()) == "".join(wanted.split())
    return float(same or (len(found) <= _MAX_CHARACTERS and _equivalent(found, wanted)))


def boxed_answer(prediction: str) -> str | None:
    """One spelling for `0.5`, `1/2` and `x = \\dfrac12`. Nothing is simplified, which could take for ever."""
    import sympy

    found = last_boxed(prediction)
    if not found or len(found) > _MAX_CHARACTERS or not _parse(found):
        return found
    value = _parse(found)[0]
    if isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        value = value.rhs
    if isinstance(value, sympy.Float) and len(found) < 30 and "e" not in str(value):
        value = sympy.Rational(str(value))
    return sympy.sstr(value, order="none") if isinstance(value, sympy.Basic) else str(value)


def last_number(text: str) -> str | None:
    """GSM8K's `#### 18` if it is there, else the last box, else the last number of all."""
    marked = re.findall(r"#### *(-?\$?[0-9][0-9,.]*) *$", text, re.MULTILINE)
    found = numbers(marked[0] if marked else last_boxed(text) or text)
    return found[-1] if found else None


def same_last_number(prediction: str, reference: str) -> float:
    return float(last_number(prediction) == (last_number(reference) or ""))
