"""Text to tokens that remember which characters they cover. A user's text stays text, whatever token it spells."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

# The tokenizer needs some 200 bytes a character, so text that may be far too long is counted in slices.
_SLICE = re.compile(r".{1,32768}(?<=\S)(?= )|.{1,32768}", re.DOTALL)
SAFE_CHARACTERS = 2**19


class Encoded(NamedTuple):
    tokens: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]  # of `text`; the byte pieces of one character each cover all of it
    text: str

    def followed_by(self, later: "Encoded") -> "Encoded":
        shift = len(self.text)
        spans = tuple((start + shift, end + shift) for start, end in later.spans)
        return Encoded(self.tokens + later.tokens, self.spans + spans, self.text + later.text)

    def without(self, start: int, stop: int) -> "Encoded":
        return Encoded(self.tokens[:start] + self.tokens[stop:], self.spans[:start] + self.spans[stop:], self.text)

    def count_after(self, n_characters: int) -> int:
        """How many tokens reach beyond the first characters."""
        count = 0
        while count < len(self.spans) and self.spans[-1 - count][1] > n_characters:
            count += 1
        return count

    def cut(self, count: int) -> tuple["Encoded", tuple[int, ...]]:
        """Without the last tokens, and those tokens."""
        n_left = len(self.tokens) - count
        text = self.text[: self.spans[n_left - 1][1] if n_left else 0] if count else self.text
        return Encoded(self.tokens[:n_left], self.spans[:n_left], text), self.tokens[n_left:]

    def texts(self) -> tuple[str, ...]:
        return tuple(self.text[start:end] for start, end in self.spans)


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.specials: dict[int, str] = {number: token.content for number, token in added.items() if token.special}
        self.special = re.compile("|".join(map(re.escape, self.specials.values())) or "(?!)")
        self.pieces = lru_cache(maxsize=8)(self._pieces)  # rows that share a context come together

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def is_far_beyond(self, text: str, limit: int) -> bool:
        """Whether the text is too long to tokenise whole, and certainly more than `limit` tokens."""
        if len(text) <= SAFE_CHARACTERS:
            return False
        return sum(map(len, self._enough((found[0] for found in _SLICE.finditer(text)), limit))) < len(text)

    def ends(self, text: str, limit: int) -> tuple[str, int]:
        """The text with more than `limit` tokens left at each end, and how many went from between them."""
        slices = _SLICE.findall(text)
        head = self._enough(slices, limit)
        tail = self._enough(reversed(slices[len(head) :]), limit)[::-1]
        between = slices[len(head) : len(slices) - len(tail)]
        return "".join(head + tail), sum(len(self._piece(piece, literal=True).tokens) for piece in between)

    def _enough(self, slices: Iterable[str], limit: int) -> list[str]:
        taken, count = [], 0
        for piece in slices:
            taken.append(piece)
            count += len(self.ids(piece)) - 8  # a cut may cost a few
            if count > limit:
                break
        return taken

    def _pieces(self, *pieces: str) -> Encoded:
        """The pieces are template and user's text in turn."""
        if not any(self.special.search(piece) for piece in pieces[1::2]):
            return self._piece("".join(pieces), literal=False)
        encoded = Encoded((), (), "")
        for number, piece in enumerate(pieces):
            encoded = encoded.followed_by(self._piece(piece, literal=number % 2 == 1))
        return encoded

    def _piece(self, text: str, literal: bool) -> Encoded:
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, split_special_tokens=literal, verbose=False
        )
        ends = [0, *(end for _, end in found["offset_mapping"])]
        # Some tokenizers leave a token's leading space out of its offsets.
        spans = tuple(
            (min(start, before), end) for (start, end), before in zip(found["offset_mapping"], ends, strict=False)
        )
        return Encoded(tuple(found["input_ids"]), spans, text)
