"""The text that a model's chat template puts around a context."""

import re
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from kvexp.errors import KvexpError
from kvexp.models.encoding import Encoder

DATE = datetime(2024, 7, 26)  # for templates that show today's; it is Llama 3.1's default
# transformers gives a template the clock, and takes no function in its place. A macro of the same name hides it.
_CODES = {f"%{letter}": DATE.strftime(f"%{letter}") for letter in "AaBbcDdeFfHIjMmpSTUuWwXxYyZz"}
_FILTERS = "".join(f"|replace('{code}', '{text}')" for code, text in (_CODES | {"%-d": 26, "%-m": 7}).items())
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}\n"
_MARKER = "KVEXPUSERTEXT"
_SLOT = re.compile(rf"{_MARKER}(\d+)X")
_FIRST = f"{_MARKER}0X"  # stands for the first message


class Frame(NamedTuple):
    """What comes before and after the first message. In each, template and user's text alternate."""

    prefix: tuple[str, ...]
    suffix: tuple[str, ...]  # holds the later turns, and ends where the reply starts
    trims: bool  # strips whitespace from the start of a message


class Template:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.tokenizer = encoder, encoder.tokenizer
        self.exists = self.tokenizer.chat_template is not None
        self.chat = lru_cache(maxsize=64)(self._chat)
        self._holds_once = cache(self._holds)

    @cached_property
    def start(self) -> str:
        """The token that the tokenizer puts before any text, if it does."""
        return self.tokenizer.bos_token if self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id] else ""

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that the template closes the last reply with."""
        with suppress(KvexpError):
            text = self._render(None, ["Hello", _FIRST], reply=False).partition(_FIRST)[2].lstrip()
            return next((n for n in self.encoder.ids(text)[:1] if n in self.tokenizer.added_tokens_decoder), None)
        return None

    def bare(self, system: str | None, later: tuple[str, ...]) -> Frame:
        """Without a template, messages follow each other on lines of their own."""
        prefix = (self.start,) if system is None else (self.start, system, "\n\n")
        return Frame(prefix, ("\n", *(piece for message in later for piece in (message, "\n"))), False)

    def _chat(self, system: str | None, later: tuple[str, ...], thinking: bool) -> Frame:
        """`later` are the replies and questions after the first message. The template sees them, and may alter them."""
        if system is not None and not self._holds_once(_FIRST, "Hello"):
            raise KvexpError("the model's chat template drops the system prompt; put its text in the context instead")
        if later and not self._holds_once(None, "Hello", _FIRST, "Hello"):
            raise KvexpError("the model's chat template drops earlier turns, so it cannot hold a conversation")
        hidden = [""]

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{_MARKER}{len(hidden) - 1}X"

        def masked(text: str) -> str:
            return re.sub(f"{_MARKER}|{self.encoder.special.pattern}", hide, text)

        def pieces(text: str) -> tuple[str, ...]:
            return tuple(hidden[int(piece)] if n % 2 else piece for n, piece in enumerate(_SLOT.split(text)))

        system, turns = system and masked(system), [masked(message) for message in later]
        rendered = self._render(system, [_FIRST, *turns], thinking)
        if rendered.count(_FIRST) != 1:
            raise KvexpError(
                "the model's chat template does not hold the user's text once; set model.chat_template=false"
            )
        prefix, suffix = rendered.split(_FIRST)
        return Frame(pieces(prefix), pieces(suffix), self._render(system, [f" {_FIRST}", *turns], thinking) == rendered)

    def _holds(self, system: str | None, *turns: str) -> bool:
        return _FIRST in self._render(system, list(turns))

    def _render(self, system: str | None, turns: list[str], thinking: bool = False, reply: bool = True) -> str:
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages += [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=_FIXED_CLOCK + self.tokenizer.get_chat_template(),
                add_generation_prompt=reply,
                tokenize=False,
                enable_thinking=thinking,
                thinking=thinking,  # the switch's name in Granite 3 and DeepSeek
                date_string="26 Jul 2024",
            )
        except Exception as error:  # a template is a program, and can raise anything
            what = "the system prompt" if system is not None else "a conversation" if turns[1:] else "a message"
            raise KvexpError(
                f"the model's chat template fails on {what} ({error}). model.chat_template=false feeds the text bare"
            ) from error
