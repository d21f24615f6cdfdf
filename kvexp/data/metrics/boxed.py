"""The last `\\boxed{...}` of a solution, compared as MATH compares answers (Hendrycks et al., 2021)."""

import re

# In order. Each brings two spellings of one answer together; none does algebra.
_REWRITES = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in (
        (r"\\\\", r"\\"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\left|\\right|\\!|\^\{\\circ\}|\^\\circ|\\\$|\\?%", ""),
        (r"(?<=\S)\s*\\text\{ .*", ""),  # a unit
        (r"(?:^|(?<=[ {]))\.", "0."),
        (r"^[^=]{0,2}=(?=[^=]*$)", ""),  # "x = "
        (r"\s", ""),
        (r"\\sqrt([^{])", r"\\sqrt{\1}"),
        (r"\\frac([^{])([^{])", r"\\frac{\1}{\2}"),
        (r"\\frac([^{])", r"\\frac{\1}"),
        (r"^0\.5$", "1/2"),
        (r"^(-?\d+)/(-?\d+)$", r"\\frac{\1}{\2}"),
        (r"^0+(?=\d+$)", ""),  # not in MATH: AIME writes its answers with three digits
    )
]


def last_boxed(text: str) -> str | None:
    """None if there is no box, or if the text ends inside the last one."""
    openings = list(re.finditer(r"boxed\s*\{", text))
    if not openings:
        return None
    inside, depth = text[openings[-1].end() :], 1
    for token in re.finditer(r"\\.|[{}]", inside):  # an escaped brace is content
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return inside[: token.start()]
    return None


def _canonical(answer: str) -> str:
    answer = answer.strip()
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer


def boxed(prediction: str, reference: str) -> float:
    found = _canonical(last_boxed(prediction) or "")
    return float(bool(found) and found == _canonical(reference))
