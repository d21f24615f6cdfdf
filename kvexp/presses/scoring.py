"""One prefill for all the scorers of a context, and each distinct scorer once."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvexp.engine.layer import Layer
from kvexp.engine.memory import is_out_of_memory
from kvexp.engine.prefill import Context, ContextTokens, prefill
from kvexp.errors import KvexpError, trace
from kvexp.models.model import Model
from kvexp.presses.scorers.base import ContextScorer, Scorer

FAULTS = Exception, SystemExit  # what a user's code may raise


def as_failure(error: BaseException, culprit: str) -> KvexpError:
    """A fault in one press's code fails that press alone. Lack of memory concerns the whole batch."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, KvexpError):
        return error
    frame = error.__traceback__
    while frame is not None and frame.tb_next is not None:
        frame = frame.tb_next
    where = f" at {frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}" if frame else ""
    return KvexpError(f"{culprit} raised {type(error).__name__}{where}: {error}{trace(error)}")


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except KvexpError:
        raise
    except FAULTS as error:
        raise as_failure(error, culprit) from error


@dataclass(eq=False)
class Prefilled:
    """A prefilled context with every scorer's values."""

    context: Context = field(init=False)
    seconds: dict[str, float] = field(default_factory=lambda: {"prefill": 0.0, "replay": 0.0})
    _values: dict[Scorer, Tensor] = field(default_factory=dict)
    _failures: dict[Scorer, str] = field(default_factory=dict)

    @staticmethod
    def of(context: Context, values: dict[Scorer, Tensor], seconds: float) -> "Prefilled":
        """With values that were computed elsewhere."""
        prefilled = Prefilled({"prefill": seconds, "replay": 0.0}, values)
        prefilled.context = context
        return prefilled

    def values(self, scorer: Scorer) -> Tensor:
        """`[layer, ...]`, in float32."""
        self.add([scorer])
        if scorer in self._failures:
            raise KvexpError(self._failures[scorer])
        return self._values[scorer]

    @torch.no_grad()
    def add(self, scorers: Collection[Scorer], keep_queries: bool = False) -> None:
        """Run the scorers that have not run yet. If they read what the prefill did not hold, it is made again."""
        context = self.context
        new = [scorer for scorer in scorers if scorer not in self._values and scorer not in self._failures]
        keep_queries = keep_queries and any(layer.queries is None for layer in context.layers)
        if not (new or keep_queries):
            return
        held = all(layer.queries is not None and layer.hidden is not None for layer in context.layers)
        enough = held or all(isinstance(s, ContextScorer) or s.core.reads == "cache" for s in new)

        def walk(visit: Callable[[Layer], None]) -> None:
            if enough and not keep_queries:
                for layer in context.layers:
                    visit(replace(layer))  # a copy, so that what its scorers share is freed
                return
            again = prefill(context.model, context.prompt, visit, keep_queries)
            if keep_queries:
                both = zip(context.layers, again.layers, strict=True)
                self.context = replace(context, layers=tuple(replace(old, queries=new.queries) for old, new in both))

        self._score(context.model, new, walk)

    def _score(
        self, model: Model, scorers: Collection[Scorer], walk: Callable[[Callable[[Layer], None]], None]
    ) -> None:
        """`walk(visit)` shows every compressible layer to `visit`."""
        replaying = [scorer for scorer in scorers if isinstance(scorer, ContextScorer)]
        streamed: dict[Scorer, list[Tensor]] = {scorer: [] for scorer in scorers if scorer not in replaying}

        def visit(layer: Layer) -> None:
            for scorer, found in streamed.items():
                self._attempt(scorer, lambda: found.append(scorer.run(layer)))  # noqa: B023 (called at once)

        def finish(scorer: Scorer) -> None:
            if isinstance(scorer, ContextScorer):
                self._values[scorer] = scorer.score_context(self.context, replaying).float()
            else:
                self._values[scorer] = self.context.stack(streamed.pop(scorer))

        began = time.perf_counter()
        walk(visit)
        model.synchronize()
        read = time.perf_counter()
        for scorer in dict.fromkeys(scorers):
            self._attempt(scorer, lambda: finish(scorer))  # noqa: B023
        model.synchronize()
        self.seconds["prefill"] += read - began
        self.seconds["replay"] += time.perf_counter() - read

    def _attempt(self, scorer: Scorer, work: Callable[[], None]) -> None:
        if scorer not in self._failures:
            try:
                work()
            except FAULTS as error:
                self._failures[scorer] = str(as_failure(error, scorer.title))


@torch.no_grad()
def score_context(
    model: Model,
    prompt: ContextTokens,
    scorers: Collection[Scorer] = (),
    keep_queries: bool = False,
    keep_hidden: bool = False,
) -> Prefilled:
    """With queries and hidden states both kept, no scorer that is added later needs another prefill."""
    prefilled = Prefilled()

    def walk(visit: Callable[[Layer], None]) -> None:
        prefilled.context = prefill(model, prompt, visit, keep_queries, keep_hidden)

    prefilled._score(model, scorers, walk)
    return prefilled
