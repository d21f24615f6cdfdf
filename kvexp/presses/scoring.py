"""One prefill for all the scorers of a grid, and each distinct scorer once."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvexp.engine.layer import Layer
from kvexp.engine.memory import is_out_of_memory
from kvexp.engine.prefill import Context, ContextTokens, prefill
from kvexp.errors import KvexpError
from kvexp.models.model import Model
from kvexp.presses.scorers.base import ContextScorer, Scorer


def as_failure(error: Exception, culprit: str) -> KvexpError:
    """A fault in one press's code fails that press alone. Lack of memory concerns the whole batch."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, KvexpError):
        return error
    frame = error.__traceback__
    while frame is not None and frame.tb_next is not None:
        frame = frame.tb_next
    where = f" at {frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}" if frame else ""
    return KvexpError(f"{culprit} raised {type(error).__name__}{where}: {error}")


@dataclass(eq=False)
class Prefilled:
    """A prefilled context with every scorer's values."""

    context: Context = field(init=False)
    seconds: dict[str, float] = field(default_factory=dict)
    _values: dict[Scorer, Tensor] = field(default_factory=dict)
    _failures: dict[Scorer, str] = field(default_factory=dict)

    def values(self, scorer: Scorer) -> Tensor:
        """`[layer, ...]`, in float32."""
        if scorer in self._failures:
            raise KvexpError(self._failures[scorer])
        return self._values[scorer]

    def _attempt(self, scorer: Scorer, work: Callable[[], None]) -> None:
        if scorer not in self._failures:
            try:
                work()
            except Exception as error:
                self._failures[scorer] = str(as_failure(error, type(scorer).__name__))


@torch.no_grad()
def score_context(
    model: Model, prompt: ContextTokens, scorers: Collection[Scorer], keep_queries: bool = False
) -> Prefilled:
    prefilled = Prefilled()
    replaying = [scorer for scorer in scorers if isinstance(scorer, ContextScorer)]
    streamed: dict[Scorer, list[Tensor]] = {scorer: [] for scorer in scorers if scorer not in replaying}

    def visit(layer: Layer) -> None:
        for scorer, found in streamed.items():
            prefilled._attempt(scorer, lambda: found.append(scorer.score(layer).float()))  # noqa: B023 (called at once)

    def finish(scorer: Scorer) -> None:
        if isinstance(scorer, ContextScorer):
            prefilled._values[scorer] = scorer.score_context(prefilled.context, replaying).float()
        else:
            prefilled._values[scorer] = prefilled.context.stack(streamed.pop(scorer))

    began = time.perf_counter()
    prefilled.context = prefill(model, prompt, visit, keep_queries)
    model.synchronize()
    read = time.perf_counter()
    for scorer in scorers:
        prefilled._attempt(scorer, lambda: finish(scorer))  # noqa: B023
    model.synchronize()
    prefilled.seconds = {"prefill": read - began, "replay": time.perf_counter() - read}
    return prefilled
