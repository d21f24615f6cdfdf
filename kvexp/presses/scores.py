"""What an allocator is given: one scorer's values on one context, adjusted, with the protected tokens first."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kvexp.engine.cache import take
from kvexp.errors import KvexpError
from kvexp.presses.adjusters.base import scaled
from kvexp.presses.guards import check_scores
from kvexp.presses.ranking import LAST, priorities, top
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import Prefilled


class Progress(NamedTuple):
    """Of a prefill that evicts as it goes."""

    origins: Tensor  # [layer, head, slot]
    n_read: int
    n_tokens: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Scores:
    scorer: Scorer
    raw: Tensor  # [layer, head, token]
    numbers: tuple[int, ...]  # of these layers in the model
    protected: Tensor  # broadcasts against `raw`; see `Protected.ranks`
    factors: Tensor | None = None  # the adjusters'; broadcasts against `raw`
    valid: Tensor | None = None  # after an earlier cut, heads may differ in length
    floors: Counter[str] = field(default_factory=Counter)  # that acted on the protected tokens
    source: Prefilled | None = None  # None while decoding, when the uncompressed context is gone
    progress: Progress | None = None

    @property
    def prefilled(self) -> Prefilled:
        if self.source is None:
            raise KvexpError("this allocator needs the prefilled context, so it cannot run while decoding")
        return self.source

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.raw.shape[0], self.raw.shape[1], self.raw.shape[2]

    @property
    def n_tokens(self) -> int:
        """What the budget is a share of."""
        return self.shape[2] if self.progress is None else self.progress.n_tokens

    @property
    def ages(self) -> Tensor:
        """Broadcasts against `raw`: 1 for the latest token."""
        if self.progress is None:
            return torch.arange(self.shape[2], 0, -1, device=self.raw.device)
        return self.progress.n_read - self.progress.origins

    @cached_property
    def demoted(self) -> Tensor | None:
        return None if self.factors is None else (self.factors < 1) & (self.protected == 0)

    @cached_property
    def values(self) -> Tensor:
        return self.raw if self.factors is None else scaled(self.raw, torch.where(self.protected > 0, 1, self.factors))

    @cached_property
    def priority(self) -> Tensor:
        """Distinct integers, larger to keep sooner. Select with `ranking.top`."""
        priority = priorities(self.values, self.protected)
        return priority if self.valid is None else priority.masked_fill(~self.valid, LAST)

    def best(self, count: int | Tensor) -> Tensor:
        """A mask of each head's `count` best. A tensor of counts broadcasts against `[layer, head]`."""
        keep = top(self.priority, count)
        return keep if self.valid is None else keep & self.valid

    def topped(self) -> Tensor:
        """The values with protected tokens above every other of their layer, for allocators that add scores up."""
        protected = self.protected > 0
        highest = self.values.masked_fill(protected, -torch.inf).amax((1, 2), keepdim=True).nan_to_num(neginf=0)
        return torch.where(protected, highest + 1, self.values)

    def again(self, row: int, index: Tensor, next_position: int, scorer: Scorer | None = None) -> "Scores":
        """Layer `row` scored anew, as if the tokens `index[head, n]`, ascending, were all there is."""
        scorer = scorer or self.scorer
        whole = self.prefilled.context.layers[row]
        layer = whole.subset(index.to(whole.keys.device), next_position)
        raw = take(self.prefilled.values(scorer)[row], index) if scorer.reads == "hidden" else scorer.run(layer)
        raw = raw.to(index.device)[None]
        check_scores(raw, (1, *index.shape), (layer.number,))
        return replace(
            self,
            scorer=scorer,
            raw=raw,
            numbers=(layer.number,),
            protected=scorer.protection(layer.n_tokens, layer.n_question, Counter()).to(index.device),
            factors=None if self.factors is None else self.factors[index][None],
        )
