"""`dataset=practice`: varied text that every Python has or can make up, to fit presses on.

It shares no word list or phrase with the generated tasks, so that a score on those says how a fit carries over.
"""

import csv
import io
import json
import sysconfig
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from random import Random

from kvexp.data.catalog import PRACTICE_TASKS
from kvexp.data.rows import LazyRows, Row
from kvexp.data.sampling import sample_size
from kvexp.data.settings import PracticeSettings

QUESTIONS = 4  # on each context
_CHARACTERS = 8  # for each token: more than any kind of text needs
_MONTHS = ("January", "March", "April", "June", "July", "August", "September", "November")
_ROLES = ("chemist", "composer", "surveyor", "goalkeeper", "historian", "architect", "senator", "photographer")
# A statement is its lead and then its value, so that the lead can start the answer.
_FACTS = (
    ("{name} was born in the year", "year", "In which year was {name} born?"),
    ("The capital of {place} is", "place", "What is the capital of {place}?"),
    ("The town of {place} was founded by", "name", "Who founded {place}?"),
    ("At the last census, {place} had a population of", "amount", "How many people live in {place}?"),
    ("{name} can be reached on", "phone", "What is the phone number of {name}?"),
    ("The parcel for {name} has the tracking reference", "reference", "Which reference has the parcel for {name}?"),
    ("The treaty of {place} was signed on", "date", "When was the treaty of {place} signed?"),
    ("For many years {name} worked as a", "role", "What did {name} do for a living?"),
    ("The bridge at {place} cost", "price", "How much did the bridge at {place} cost?"),
    ("The members of the {place} committee are", "names", "Who are the members of the {place} committee?"),
)

Fact = tuple[str, str, str]  # a question, the start of its answer, and the rest


def _word(rng: Random) -> str:
    syllables = (rng.choice("bdfghklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3)))
    return ("".join(syllables) + rng.choice(["", "n", "r", "s", "th"])).capitalize()


def _values(rng: Random) -> dict[str, str]:
    return {
        "name": f"{_word(rng)} {_word(rng)}",
        "names": f"{_word(rng)}, {_word(rng)}, {_word(rng)} and {_word(rng)}",
        "place": _word(rng),
        "year": str(rng.randint(1500, 2020)),
        "amount": f"{rng.randint(300, 900_000):,}",
        "phone": f"0{rng.randrange(10**3):03} {rng.randrange(10**6):06}",
        "reference": "-".join(rng.randbytes(rng.randint(2, 4)).hex() for _ in range(rng.randint(1, 3))),
        "date": f"{rng.randint(1, 28)} {rng.choice(_MONTHS)} {rng.randint(1500, 2020)}",
        "role": rng.choice(_ROLES),
        "price": f"${rng.randint(10, 999) / 10} million",
    }


def _fact(rng: Random) -> Fact:
    (lead, kind, question), subject = rng.choice(_FACTS), _values(rng)
    return question.format(**subject), lead.format(**subject), _values(rng)[kind]


@cache
def _library_text(task: str) -> str:
    if task == "manual":
        from pydoc_data.topics import topics

        paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
        return "\n".join(" ".join(part.split()) for part in paragraphs)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)


def _records(rng: Random, size: int) -> str:
    columns = ["name", *rng.sample(["place", "year", "amount", "phone", "reference", "date", "role"], 3)]
    records = [{key: values[key] for key in columns} for values in (_values(rng) for _ in range(size // 40))]
    if rng.random() < 0.5:
        return "\n".join(map(json.dumps, records))
    table = io.StringIO()
    csv.writer(table, delimiter=rng.choice(",|"), lineterminator="\n").writerows([columns, *map(dict.values, records)])
    return table.getvalue()


def _text(task: str, rng: Random, size: int) -> str:
    if task == "records":
        return _records(rng, size)
    if task == "notes":
        facts = (_fact(rng) for _ in range(size // 30))
        return "".join(f"{lead} {value}." + rng.choice("   \n") for _, lead, value in facts)
    text = _library_text(task)
    start = text.index("\n", rng.randrange(max(1, len(text) - 2 * size))) + 1
    return text[start : start + size]


def _context(task: str, rng: Random, length: int, count_tokens: Callable[[str], int]) -> tuple[str, list[Fact]]:
    facts = [_fact(rng) for _ in range(QUESTIONS)]
    statements = [f"{lead} {value}." for _, lead, value in facts]
    tokens = max(1, rng.randint(length // 2, length) - count_tokens("\n".join(statements)))
    text = _text(task, rng, _CHARACTERS * length)
    while (found := count_tokens(text)) > tokens:
        text = text[: len(text) * tokens // found]
    lines = text.split("\n")
    for statement in statements:
        lines.insert(rng.randint(0, len(lines)), statement)
    return "\n".join(lines), facts


def load_practice(settings: PracticeSettings, *, seed: int, count_tokens: Callable[[str], int]) -> Sequence[Row]:
    """A row is made when it is asked for: a fit reads only a few."""

    @lru_cache(1)
    def context(task: str, number: int) -> tuple[str, list[Fact]]:
        return _context(task, Random(f"{seed}/{task}/{number}"), settings.length, count_tokens)

    def row(index: int) -> Row:
        number, place = divmod(index // QUESTIONS, len(PRACTICE_TASKS))
        text, facts = context(PRACTICE_TASKS[place], number)
        question, lead, value = facts[index % QUESTIONS]
        return Row(
            index=index,
            task=PRACTICE_TASKS[place],
            context=text,
            question=f"\n\n{question}",
            answer_prefix=lead * (index % 2),
            answers=(value,),
            max_new_tokens=32,
            metric="contains",
        )

    n_rows = sample_size(settings.limit, settings) * len(PRACTICE_TASKS) * QUESTIONS
    tasks = settings.tasks or PRACTICE_TASKS
    return LazyRows([i for i in range(n_rows) if PRACTICE_TASKS[i // QUESTIONS % len(PRACTICE_TASKS)] in tasks], row)
