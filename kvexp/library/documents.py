"""A text that the model has read, whole or compressed, and can be asked about."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from kvexp.errors import KvexpError
from kvexp.library import view
from kvexp.library.compression import CompressedCache
from kvexp.library.generation import Answer
from kvexp.library.keywords import changed, checked_text, policy_of, with_press, with_sampling
from kvexp.library.policy import UNCOMPRESSED, Policy, prompt_style
from kvexp.library.reading import Reading
from kvexp.models.prompts import Prompt

History = Sequence[tuple[str, str]]


class Fidelity(NamedTuple):
    kl: float  # mean nats a token
    top1: float  # the share of tokens on which both pick the same


class CachedDocument:
    """What whole and compressed documents have in common."""

    _reading: Reading
    _prompt: Prompt

    @property
    def tokens(self) -> list[str]:
        """Each token's text, the template's first. A character of several tokens goes to the first of them."""
        return view.pieces(self._prompt.context)

    @property
    def keep(self) -> Tensor:
        """`[layer, KV head, token]`, over the layers that presses act on."""
        return self._cache.footprint.keep.clone()

    @property
    def nbytes(self) -> int:
        """Of the kept pairs, and of the layers that are not compressed."""
        return self._cache.footprint.nbytes

    def ask(
        self,
        question: str | Iterable[str],
        max_new_tokens: int | None = None,
        answer_prefix: str = "",
        *,
        history: History = (),
        sampling: str | dict[str, Any] = "greedy",
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        samples: int | None = None,
        **keys: Any,
    ) -> Any:
        """An answer, or with `samples` a list of them. A list of questions is one batch, and gives a list.

        The other keywords are `seed`, `thinking` and `batch_size`.
        """
        if unknown := sorted(set(keys) - {"seed", "thinking", "batch_size"}):
            raise KvexpError(f"{unknown[0]} is not a keyword of ask")
        reading, filters = self._reading, {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        keys |= {"max_new_tokens": max_new_tokens, "samples": 1 if samples is None else samples}
        settings = with_sampling(changed(reading.settings, **keys), sampling, filters, reading.folders)
        fields = {"answer_prefix": checked_text(answer_prefix, "answer_prefix"), "history": _checked_history(history)}
        rows = [reading.row(text, turn=len(fields["history"]), **fields) for text in _texts(question, "a question")]
        answers = [[each.answer for each in some] for some in reading.complete(rows, settings, self._caches)]
        return _shaped(question, [some[0] for some in answers] if samples is None else answers)

    def chat(self, history: History = ()) -> "Chat":
        return Chat(self, list(_checked_history(history)))

    def perplexity(self, continuation: str | Iterable[str], question: str = "") -> Any:
        """Of a text that follows the document, or of an answer to `question`. A list gives a list."""
        reading, question = self._reading, checked_text(question, "the question")
        texts = _texts(continuation, "a continuation")
        rows = [reading.row(question, answers=(text,), metric="perplexity") for text in texts]
        fed = reading.complete(rows, reading.settings, self._caches)
        return _shaped(continuation, [math.exp(each.nll or 0.0) for [each] in fed])

    @property
    def _cache(self) -> CompressedCache:
        raise NotImplementedError

    @property
    def _caches(self) -> dict[Policy, CompressedCache]:
        return {self._reading.policy: self._cache}


class Document(CachedDocument):
    """Holds the whole cache, and every scorer's values once they have been asked for."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._prompt = reading, reading.prompt()
        self._prefilled = reading.prefill(self._prompt)

    def __repr__(self) -> str:
        return f"<Document of {len(self._prompt.context.tokens)} tokens>"

    def compress(self, press: Any, ratio: float | None = None, **options: Any) -> "CompressedDocument":
        """`press` is a preset or a scorer.

        Keywords: its options, `budget`, `quant`, `prefill_chunk`, `seed` and `question`.
        """
        return CompressedDocument(self._reading, self, press, ratio, options)

    @cached_property
    def _cache(self) -> CompressedCache:
        return self._reading.compress(self._prompt, self._prefilled)


class CompressedDocument(CachedDocument):
    """Holds only what was kept, so it outlives its document at no cost."""

    def __init__(
        self, reading: Reading, document: Document | None, press: Any, ratio: float | None, options: dict[str, Any]
    ) -> None:
        question = options.pop("question", None)
        has_ratio = ratio is not None or options.get("budget") is not None
        settings = with_press(reading.settings, press, ratio, options, reading.folders)
        settings = changed(settings, query_aware=question is not None)
        policy = policy_of(settings, reading.model.architecture, has_ratio)
        self._reading = reading = replace(reading, settings=settings, policy=policy)
        self._document = document and weakref.ref(document)
        self._prompt = reading.prompt("" if question is None else checked_text(question, "the question"))
        self._made = None
        if prompt_style(settings, policy.press).question == "uncompressed":
            self._made = reading.compress(self._prompt, document._prefilled if document else None)
        elif question is not None:
            self._made = reading.compress(self._prompt, None)

    @property
    def scores(self) -> Tensor:
        """`[layer, KV head, token]`, after demotion. Protected tokens are kept whatever their score."""
        if self._cache.scores is None:
            raise KvexpError(f"{self._label} ranks no tokens, so it has no scores")
        return self._cache.scores.to("cpu", copy=True)

    @property
    def ratio(self) -> float:
        """The share of the compressible layers' pairs that was removed."""
        return self._cache.footprint.achieved_ratio

    @property
    def floors(self) -> dict[str, int]:
        """How often each floor or fallback of the budget acted."""
        return dict(self._cache.footprint.floors)

    def fidelity(self, question: str | Iterable[str], max_new_tokens: int | None = None) -> Any:
        """How far this cache's predictions are from the whole one's, along the latter's answer. A list gives a list."""
        reading, document = self._reading, self._document and self._document()
        caches = self._caches | ({UNCOMPRESSED: document._cache} if document else {})
        settings = changed(reading.settings, fidelity=True, max_new_tokens=max_new_tokens)
        followed = reading.complete([reading.row(text) for text in _texts(question, "a question")], settings, caches)
        return _shaped(question, [Fidelity(each.kl or 0.0, each.top1 or 0.0) for [each] in followed])

    def __repr__(self) -> str:
        return f"<CompressedDocument {self._summary}>"

    def _repr_html_(self) -> str | None:
        return view.html(self._summary, self.tokens, self._made.footprint) if self._made else None

    @property
    def _label(self) -> str:
        policy = self._reading.policy
        shown = {"press": self._reading.settings.press_name, "ratio": policy.ratio, "budget": policy.pairs}
        shown["quant"] = self._reading.settings.quant.name if policy.press.quantiser else None
        return " ".join(f"{key}={value}" for key, value in shown.items() if value is not None)

    @property
    def _summary(self) -> str:
        if self._made is None:
            return f"{self._label}, compressed with each question"
        floors = "".join(f", floor {name}: {count}" for name, count in self.floors.items())
        kept = f"{1 - self.ratio:.1%} of the pairs of {len(self._made.tokens)} tokens"
        covered = self._made.footprint.covered_bytes / self._made.footprint.full_bytes
        kept += f" (in the layers that hold {covered:.0%} of the cache)" if covered < 1 else ""
        return f"{self._label} keeps {kept}, in {self.nbytes / 2**20:.1f} MiB{floors}"

    @property
    def _cache(self) -> CompressedCache:
        if self._made is None:
            raise KvexpError(f"what {self._label} keeps depends on the question: give it to compress as question=...")
        return self._made

    @property
    def _caches(self) -> dict[Policy, CompressedCache]:
        return {self._reading.policy: self._made} if self._made else {}


class Chat:
    """A conversation on one cache. `history` is its questions and answers, and may be edited."""

    def __init__(self, document: CachedDocument, history: list[tuple[str, str]]) -> None:
        self.document, self.history = document, history

    def ask(self, question: str, max_new_tokens: int | None = None, answer_prefix: str = "", **keys: Any) -> Answer:
        """Takes the keywords of a document's `ask`."""
        if fixed := sorted({"samples", "history"} & set(keys)):
            raise KvexpError(f"{fixed[0]} is not a keyword of a chat, which has one history; ask the document instead")
        question = checked_text(question, "a turn of a chat")
        answer = self.document.ask(question, max_new_tokens, answer_prefix, history=self.history, **keys)
        self.history.append((question, (answer_prefix if answer.reasoning is None else "") + answer))
        return answer


def _texts(given: Any, what: str) -> list[str]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | dict)
    return [checked_text(text, what) for text in (given if is_list else [given])]


def _shaped(given: Any, results: list[Any]) -> Any:
    return results[0] if isinstance(given, str) else results


def _checked_history(history: Any) -> tuple[tuple[str, str], ...]:
    is_list = isinstance(history, list | tuple)
    if not (is_list and all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history)):
        raise KvexpError("history must be a list of (question, answer) pairs")
    return tuple((checked_text(asked, "a question"), checked_text(said, "an answer")) for asked, said in history)
