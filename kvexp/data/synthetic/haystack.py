"""Filler text, as an endless run of pieces that end in their own whitespace. Needles go between pieces."""

import itertools
import re
from collections.abc import Callable, Iterator
from random import Random

from kvexp.data.formats.text import open_text
from kvexp.data.limits import MAX_ROW_CHARACTERS
from kvexp.data.synthetic.words import DEEDS, NOISE, PEOPLE, SETTINGS
from kvexp.errors import KvexpError

Haystack = Callable[[Random], Iterator[str]]

# A sentence or line; failing that within 200 characters, as many whole words as fit; failing that, 50 characters.
_PIECE = re.compile(r".{1,200}?(?:[.!?।]\s|[。！？\n])\s{0,4}|.{1,200}\s|.{1,50}", re.DOTALL)


def noise(rng: Random) -> Iterator[str]:
    return (f"{sentence} " for sentence in itertools.cycle(NOISE))


def prose(rng: Random) -> Iterator[str]:
    while True:
        sentence = f"{rng.choice(PEOPLE)} {rng.choice(DEEDS)} {rng.choice(SETTINGS)}.".replace(" ,", ",")
        yield sentence + ("\n" if rng.random() < 0.2 else " ")


def from_file(path: str, encoding: str) -> Haystack:
    """Each row starts at a sentence of its own, and wraps round at the end of the text."""
    with open_text(path, encoding) as file:
        text = file.read(MAX_ROW_CHARACTERS).strip()
    if not text:
        raise KvexpError(f"dataset.haystack={path}: the file holds no text")
    pieces = _PIECE.findall(text + "\n")
    return lambda rng: (pieces[place % len(pieces)] for place in itertools.count(rng.randrange(len(pieces))))
