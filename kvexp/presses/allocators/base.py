"""An allocator turns scores and a budget into a mask."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from kvexp.presses.budget import Budget
from kvexp.presses.component import Component
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scores import Scores


@dataclass(frozen=True)
class Allocation:
    keep: Tensor  # [layer, head, token], before floors
    # The declared budget, which the guards compare with the mask, so never count it from the mask. Its shape says
    # what shares it: [layer, head], [layer], or a scalar for the whole model. None where the count is an outcome.
    quota: Tensor | None
    at_least: int = 0  # a floor for every head
    protected: Tensor | None = None  # the protected tokens that fit, where the quota's shape does not tell
    # By how many pairs a head, on average, the quota may miss the ratio. None where the method promises no ratio.
    slack: int | None = 1


class Allocator(Component):
    fixed_count: ClassVar[bool] = True  # the number of pairs kept does not depend on the scores
    # It takes its budget from `scores.n_tokens`, and so suits `prefill_chunk`. Each class must say so for itself.
    cuts_in_chunks: ClassVar[bool] = False

    @property
    def uses_ratio(self) -> bool:
        """False where its own options decide what it keeps."""
        return True

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        raise NotImplementedError

    def prepare(self, scorer: Scorer) -> Scorer:
        """The scorer to run in the prefill. Refuse one that does not suit."""
        return scorer

    def rescorers(self, scorer: Scorer) -> tuple[Scorer, ...]:
        """The scorers that `allocate` passes to `Scores.again`, so that what they read is held."""
        return ()
