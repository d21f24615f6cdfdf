"""From a row to tokens, as kvpress builds them, so that scores compare with its leaderboard.

The context is the chat template's prefix plus the text. Question, template suffix and answer prefix follow.
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from kvexp.data.rows import Row
from kvexp.errors import KvexpError

DEFAULT_NEW_TOKENS = 50
_MARKER = "KVEXPUSERTEXT"


@dataclass(frozen=True, kw_only=True)
class PromptStyle:
    chat_template: bool = True
    # Query-aware compression tokenises the question with the context; Finch, on its own after it.
    question: Literal["uncompressed", "joined", "appended"] = "uncompressed"
    truncate: Literal["right", "middle"] | None = None
    max_context_tokens: int | None = None
    max_new_tokens: int | None = None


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

    def texts(self) -> tuple[str, ...]:
        return tuple(self.text[start:end] for start, end in self.spans)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    context: Encoded  # what is compressed
    n_prefix: int  # the template's tokens at its start
    n_question: int  # the question's at its end
    suffix: str
    question: tuple[int, ...]  # what follows, uncompressed
    max_new_tokens: int
    truncated: int

    @property
    def length(self) -> int:
        return len(self.context.tokens) + len(self.question) + self.max_new_tokens


class _Template(NamedTuple):
    prefix: str
    suffix: str
    trims: bool  # strips whitespace from the start of the user's text


class Prompter:
    def __init__(self, tokenizer: Any, window: int) -> None:
        self.tokenizer, self.window = tokenizer, window
        self._template = cache(self._read_template)
        self._encode = lru_cache(maxsize=8)(self._tokenise)  # rows that share a context come together

    @property
    def start(self) -> str:
        return self._template(False).prefix

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def check(self, row: Row, style: PromptStyle) -> None:
        """Raise what `build` would, without tokenising a row whose bytes show that it fits."""
        template = self._template(style.chat_template)
        text = template.prefix + row.context + row.question + template.suffix + row.answer_prefix
        most = len(text.encode()) + 16
        fits = most + _new_tokens(row, style) <= self.window and most <= (style.max_context_tokens or most)
        if not (fits and row.context):
            self.build(row, style)

    def build(self, row: Row, style: PromptStyle) -> Prompt:
        prefix, suffix, trims = self._template(style.chat_template)
        text = row.context.lstrip() if trims else row.context
        context = self._encode(prefix, text + row.question if style.question == "joined" else text)
        if style.question == "appended":
            context = context.followed_by(self._encode("", row.question))
        asked = row.question if style.question == "uncompressed" else ""
        question = self._encode("", asked, suffix, row.answer_prefix).tokens
        n_tokens, new_tokens = len(context.tokens), _new_tokens(row, style)
        n_prefix = min(n_tokens, len(self._encode(prefix).tokens)) if self._is_chat(style.chat_template) else 0
        n_question = 0
        while n_question < n_tokens and context.spans[-1 - n_question][1] > len(prefix) + len(text):
            n_question += 1

        name = f"row {row.index} (task {row.task})"
        if not n_tokens:
            raise KvexpError(f"{name} has an empty context, and without a chat template there is nothing to prefill")
        room = self.window - len(question) - new_tokens
        excess = max(0, n_tokens - min(room, style.max_context_tokens or room))
        first, last = max(n_prefix, bool(prefix)), n_tokens - n_question  # the text itself; a start token stays
        if excess and (style.truncate is None or excess >= last - first):
            limit = (
                f"the model's window of {self.window} leaves {max(room, 0)} "
                f"beside the question and {new_tokens} new tokens"
                if n_tokens > room
                else f"max_context_tokens is {style.max_context_tokens}"
            )
            advice = "Set truncate=right or truncate=middle to cut it" if excess < last - first else "No cut can fit it"
            raise KvexpError(f"{name} has a context of {n_tokens} tokens, but {limit}. {advice}")
        if excess:
            start = last - excess if style.truncate == "right" else first + (last - first - excess + 1) // 2
            context = context.without(start, start + excess)
        return Prompt(
            context=context,
            n_prefix=n_prefix,
            n_question=n_question,
            suffix=suffix,
            question=question,
            max_new_tokens=new_tokens,
            truncated=excess,
        )

    def _is_chat(self, wanted: bool) -> bool:
        return wanted and self.tokenizer.chat_template is not None

    def _read_template(self, chat: bool) -> _Template:
        if not self._is_chat(chat):
            starts = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
            return _Template(self.tokenizer.bos_token if starts else "", "\n", False)

        def render(content: str) -> str:
            return self.tokenizer.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=False,
                enable_thinking=False,
                date_string="26 Jul 2024",  # Llama 3.1's default; later Llamas would put today's in every prompt
            )

        rendered = render(_MARKER)
        if rendered.count(_MARKER) != 1:
            raise KvexpError(
                "the model's chat template does not hold the user's text once; set model.chat_template=false"
            )
        prefix, suffix = rendered.split(_MARKER)
        return _Template(prefix, suffix, render(f" {_MARKER}") == rendered)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        names = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    def _tokenise(self, *pieces: str) -> Encoded:
        """The pieces are template and user's text in turn. The latter stays text, even if it spells a special token."""
        if not any(self._special.search(piece) for piece in pieces[1::2]):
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


def _new_tokens(row: Row, style: PromptStyle) -> int:
    return style.max_new_tokens or row.max_new_tokens or DEFAULT_NEW_TOKENS
