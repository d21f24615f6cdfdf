"""The default metric: does the reply give the reference, as whole words and numbers or as a choice?"""

from kvexp.data.metrics import choices
from kvexp.data.metrics.general import ARTICLES
from kvexp.data.metrics.words import holds, numbers, words
from kvexp.data.rows import Row


def _matches(prediction: str, reference: str, offered: dict[str, list[str]]) -> bool:
    if letter := choices.letter_of(reference, offered):
        return choices.chosen(prediction, reference, offered) == letter
    wanted = words(reference)
    if choices.is_verdict(reference):
        return [choices.verdict(prediction, reference)] == wanted
    if not wanted:  # punctuation or an emoji
        return "".join(reference.split()) in "".join(prediction.split())
    if len(wanted) > 1 and reference.split()[0].casefold() in ARTICLES:
        wanted = wanted[1:]
    return holds(words(prediction), wanted)


def match(prediction: str, row: Row) -> float:
    offered = choices.options(row.question)
    return float(any(_matches(prediction, reference, offered) for reference in row.answers))


def final_answer(prediction: str, row: Row) -> str | None:
    """The reference decides only what kind of answer to look for, so a vote cannot lean towards it."""
    reference, offered = row.answers[0], choices.options(row.question)
    if choices.letter_of(reference, offered):
        return choices.chosen(prediction, reference, offered)
    if choices.is_verdict(reference):
        return choices.verdict(prediction, reference)
    if numbers(reference) == words(reference) != []:
        return " ".join(sorted(set(numbers(prediction))))
    return " ".join(word for word in words(prediction) if word not in ARTICLES) or prediction.strip()
