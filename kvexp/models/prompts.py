"""From a row to tokens, as kvpress builds them, so that scores compare with its leaderboard.

The context is the chat template's prefix plus the text. The question, later turns and answer prefix follow.
"""

import hashlib
import logging
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any, Literal

from kvexp.data.rows import Row
from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.models import reasoning
from kvexp.models.encoding import Encoded, Encoder
from kvexp.models.templates import Frame, Template

log = logging.getLogger(__name__)
DEFAULT_NEW_TOKENS = 50
DEFAULT_THINKING_TOKENS = 4096  # or a quarter of a small window


@dataclass(frozen=True, kw_only=True)
class PromptStyle:
    chat_template: bool = True
    # Query-aware compression tokenises the first question with the context; Finch, on its own after it.
    question: Literal["uncompressed", "joined", "appended"] = "uncompressed"
    truncate: Literal["right", "middle"] | None = None
    max_context_tokens: int | None = None
    max_new_tokens: int | None = None
    thinking: bool = False
    system: str | None = None  # replaces each row's own


@dataclass(frozen=True, kw_only=True)
class Prompt:
    context: Encoded  # what is compressed
    n_prefix: int  # the template's tokens at its start
    n_question: int  # the question's at its end
    suffix: str  # the template's text between the first message and a reply that comes at once
    question: tuple[int, ...]  # what follows the context, uncompressed
    max_new_tokens: int
    truncated: int
    reference: tuple[int, ...] = ()  # of a row whose answer is fed
    thinks: bool = False  # the reply starts with reasoning
    opened: str = ""  # the tag that starts it, where the prompt has written that already

    @property
    def length(self) -> int:
        return len(self.context.tokens) + len(self.question) + self.max_new_tokens


class Prompter:
    def __init__(self, tokenizer: Any, window: int) -> None:
        self.tokenizer, self.window = tokenizer, window
        self._encoder = Encoder(tokenizer)
        self._template = Template(self._encoder)
        self._tell = cache(log.warning)  # each note once

    @property
    def start(self) -> str:
        return self._template.start

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokenizer's and the template's. A fine-tune's configuration often names only its base model's."""
        ends = self.tokenizer.eos_token_id, self._template.end_of_turn if self._template.exists else None
        return frozenset(token for token in ends if token is not None)

    def encode(self, text: str) -> list[int]:
        return self._encoder.ids(text)

    def decode(self, tokens: list[int]) -> str:
        """Without special tokens, but for those that `split` needs."""
        tokens = list(tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens)
        specials = self._encoder.specials
        shown = [n for n in tokens if n not in specials or reasoning.is_tag(specials[n])]
        return self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    def split(self, reply: str, prompt: Prompt) -> tuple[str | None, str]:
        """The reasoning in a decoded reply, or None, and the answer."""
        thought, answer = reasoning.split(prompt.opened + reply, prompt.thinks)
        if thought and not prompt.thinks:
            self._tell("This model thinks unasked. Only what follows its reasoning is scored: mind max_new_tokens.")
        return thought, answer

    def fingerprint(self, style: PromptStyle) -> str:
        """Of the template as it renders, which the model's files alone do not decide."""
        frame, thinks = self._frame(style, style.system, ())
        return hashlib.sha256(repr((*frame, thinks, sorted(self.end_tokens))).encode()).hexdigest()[:16]

    def check(self, row: Row, style: PromptStyle) -> None:
        """Raise what `build` would, without tokenising a row whose bytes show that it fits."""
        frame, first, lead, thinks = self._parts(row, style)
        most = 16 + sum(len(text.encode()) for text in (*frame.prefix, row.context, first, *frame.suffix, lead))
        fits = most + self._new_tokens(row, style, thinks) <= self.window and most <= (style.max_context_tokens or most)
        if row.is_fed or not (fits and row.context):
            self.build(row, style)

    def build(self, row: Row, style: PromptStyle) -> Prompt:
        (prefix, suffix, trims), first, lead, thinks = self._parts(row, style)
        name = f"row {row.index} (task {row.task})" if row.task else "the document"
        reference = "".join(row.answers[:1]) if row.is_fed else ""
        if self._encoder.is_far_beyond("".join((*prefix, first, *suffix, lead, reference)), self.window):
            raise KvexpError(f"{name} exceeds the model's window of {self.window} tokens even without its context")
        text = row.context.lstrip() if trims else row.context
        first = first.lstrip() if trims and not text else first
        text, skipped = self._shortened(text, style, name)

        question: tuple[int, ...] = ()
        if _continues(row):
            context = self._encoder.pieces(*prefix, text + reference)
            context, fed = context.cut(context.count_after(len(context.text) - len(reference)))
        else:
            context = self._encoder.pieces(*prefix, text + first if style.question == "joined" else text)
            if style.question == "appended":
                context = context.followed_by(self._encoder.pieces("", first))
            asked = self._encoder.pieces("", first * (style.question == "uncompressed"), *suffix, lead + reference)
            asked, fed = asked.cut(asked.count_after(len(asked.text) - len(reference)))
            question = asked.tokens
            if not context.tokens:  # a prefill needs a token
                (context, _), question = asked.cut(max(0, len(question) - 1)), question[1:]
        if not question and context.tokens:  # and so does the pass that predicts the first of the reply
            context, question = context.cut(1)
        if not context.tokens:
            raise KvexpError(f"{name} is empty, and without a chat template there is nothing to prefill")
        if row.is_fed and not fed:
            raise KvexpError(f"{name} has no reference to measure the perplexity of")

        n_tokens, new_tokens = len(context.tokens), len(fed) or self._new_tokens(row, style, thinks)
        is_chat = self._is_chat(style) and not _continues(row)
        n_prefix = min(n_tokens, len(self._encoder.pieces(*prefix).tokens)) if is_chat or prefix[1:] else 0
        n_question = context.count_after(sum(map(len, prefix)) + len(text)) if style.question != "uncompressed" else 0
        room = self.window - len(question) - new_tokens
        excess = max(0, n_tokens - min(room, style.max_context_tokens or room))
        start, stop = max(n_prefix, any(prefix)), n_tokens - n_question  # the text itself; a start token stays
        if excess and (style.truncate is None or excess >= stop - start):
            limit = (
                f"the model's window of {self.window} leaves {max(room, 0)} "
                f"beside the question and {new_tokens} new tokens"
                if n_tokens > room
                else f"max_context_tokens is {style.max_context_tokens}"
            )
            advice = _CUT if excess < stop - start else "No cut can fit it"
            raise KvexpError(f"{name} has a context of {n_tokens + skipped} tokens, but {limit}. {advice}")
        if excess:
            start = stop - excess if style.truncate == "right" else start + (stop - start - excess + 1) // 2
            context = context.without(start, start + excess)
        plain = self._template.chat(None, (), False).suffix[-1] if is_chat else "\n"
        return Prompt(
            context=context,
            n_prefix=n_prefix,
            n_question=n_question,
            suffix=plain + reasoning.skipping(plain),
            question=question,
            max_new_tokens=new_tokens,
            truncated=excess + skipped,
            reference=fed,
            thinks=thinks,
            opened=reasoning.opened_by(suffix[-1]) if thinks else "",
        )

    def thinks(self, style: PromptStyle) -> bool:
        """Whether replies start with reasoning, and so without their answer prefix."""
        return self._frame(style, None, ())[1]

    def _is_chat(self, style: PromptStyle) -> bool:
        if style.chat_template and not self._template.exists:
            self._tell("This model has no chat template, so the text is fed bare.")
        return style.chat_template and self._template.exists

    def _frame(self, style: PromptStyle, system: str | None, later: tuple[str, ...]) -> tuple[Frame, bool]:
        """And whether the reply starts with reasoning."""
        if not self._is_chat(style):
            if style.thinking:
                raise MeaninglessCell("thinking=true is a switch of the chat template, and the text is fed without one")
            return self._template.bare(system, later), False
        plain = self._template.chat(None, (), False)
        always = bool(reasoning.skipping(plain.suffix[-1]))
        if style.thinking and not always and self._template.chat(None, (), True) == plain:
            raise MeaninglessCell("thinking=true would change nothing: the model's chat template has no such switch")
        if always and not style.thinking:
            self._tell("This model always thinks. Only what follows its reasoning is scored: mind max_new_tokens.")
        return self._template.chat(system, later, style.thinking), style.thinking or always

    def _parts(self, row: Row, style: PromptStyle) -> tuple[Frame, str, str, bool]:
        """The frame, the first question, the start of the reply, and whether that is reasoning."""
        system = row.system if style.system is None else style.system
        if row.is_fed and style.thinking:
            raise KvexpError("perplexity feeds the reference in place of a reply, so thinking=true cannot apply")
        if _continues(row):
            return self._template.bare(system, ())._replace(suffix=("",)), "", "", False
        first, *later = chain(*row.history, [row.question])
        frame, thinks = self._frame(style, system, tuple(later))
        if row.is_fed and thinks:
            suffix = *frame.suffix[:-1], frame.suffix[-1] + reasoning.skipping(frame.suffix[-1])
            return frame._replace(suffix=suffix), first, row.answer_prefix, False
        # An answer prefix would stand where the reasoning starts.
        return frame, first, "" if thinks else row.answer_prefix, thinks

    def _shortened(self, text: str, style: PromptStyle, name: str) -> tuple[str, int]:
        """A huge text without its middle, which no cut would keep, and how many tokens that had."""
        if not self._encoder.is_far_beyond(text, self.window):
            return text, 0
        if style.truncate is None:
            raise KvexpError(
                f"{name} is too long: its context of {len(text):,} characters exceeds "
                f"the model's window of {self.window} tokens. {_CUT}"
            )
        return self._encoder.ends(text, self.window)

    def _new_tokens(self, row: Row, style: PromptStyle, thinks: bool) -> int:
        default = min(DEFAULT_THINKING_TOKENS, self.window // 4) if thinks else DEFAULT_NEW_TOKENS
        return style.max_new_tokens or row.max_new_tokens or default


_CUT = "Set truncate=right or truncate=middle to cut it"


def _continues(row: Row) -> bool:
    """The reference is more of the context, not a reply to it."""
    return row.is_fed and not (row.question or row.history or row.answer_prefix)
