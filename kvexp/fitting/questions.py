"""Questions that suit any text. The model's own replies to them are what RestoreKV learns to keep."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from kvexp.data.rows import Row

_GENERAL = (
    "Summarise the text above in two sentences.",
    "What is the text about?",
    "List the main terms, names and numbers in the text.",
    "How does the text begin?",
    "Give three facts from the text.",
    "Which subject does the text mention most?",
)
# The answer starts with a few words of the text. Given them in the question, a small model repeats the question.
_QUOTING = "Quote a passage of the text, word for word.", "Copy out part of the text."
_QUOTED = 32  # characters


def questions_on(asked: Sequence[Row], text: str, number: int, rng: Random) -> list[Row]:
    """The dataset's own, for at most half; the others are in turn general and ask for a passage of `text`."""
    own = [place for place, row in enumerate(asked) if row.question.strip()]
    rows = [asked[place] for place in rng.sample(own, min(len(own), -(-number // 2)))]
    general = rng.sample(_GENERAL, len(_GENERAL))
    for place in range(number - len(rows)):
        if place % 2 == 0:
            question, lead = general[place // 2 % len(general)], ""
        else:
            point = rng.randrange(max(1, len(text) - 2 * _QUOTED))
            earliest = max(0, point - 4 * _QUOTED)
            start = text.rfind(" ", earliest, point) + 1 or earliest
            stop = text.find(" ", start + _QUOTED, start + 2 * _QUOTED)
            question, lead = rng.choice(_QUOTING), text[start : stop if stop > 0 else start + _QUOTED].strip()
        rows.append(replace(asked[0], question=f"\n\n{question}", answer_prefix=lead))
    return rows
