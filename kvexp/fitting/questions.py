"""Questions that suit any text. The model's own replies to them are what RestoreKV learns to keep."""

from dataclasses import replace
from itertools import count, islice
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
_QUOTING = (
    'Quote what follows "{}" in the text.',
    'The text contains the words "{}". Write them, and what comes next.',
)
_QUOTED = 32  # characters


def questions_on(asked: list[Row], text: str, number: int, rng: Random) -> list[Row]:
    """The dataset's own, for at most half; then one in general for every two that ask for a passage of `text`."""
    own = [row for row in asked if row.question.strip()]
    rows, general = rng.sample(own, min(len(own), -(-number // 2))), rng.sample(_GENERAL, len(_GENERAL))
    for place in islice(count(), number - len(rows)):
        if place % 3 == 1:
            question, lead = general[place // 3 % len(general)], ""
        else:
            start = text.rfind(" ", 0, rng.randrange(max(1, len(text) - 2 * _QUOTED))) + 1
            stop = text.find(" ", start + _QUOTED, start + 2 * _QUOTED)
            lead = text[start : stop if stop > 0 else start + _QUOTED].strip()
            question = rng.choice(_QUOTING).format(lead)
        rows.append(replace(asked[0], question=f"\n\n{question}", answer_prefix=lead))
    return rows
