"""kvpress's ComposedPress: several scorers in turn, each choosing among what the one before has left."""

from typing import Self

import torch
from pydantic import Field, model_validator

from kvexp.errors import KvexpError
from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.budget import Budget, n_kept
from kvexp.presses.component import Share
from kvexp.presses.scorers.base import Scorer, refuse_replay
from kvexp.presses.scores import Scores


class Cascade(Allocator):
    then: tuple[Scorer, ...] = Field(min_length=1)  # after the press's own scorer
    compression_ratios: tuple[Share, ...] | None = None  # one for each stage; None: equal ones that make the ratio

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for scorer in self.then:
            refuse_replay(scorer, self)
            if scorer.query_aware or scorer.at(0.5) != scorer:
                raise KvexpError(f"{type(scorer).__name__} reads the question or the ratio, so it must come first")
        if self.compression_ratios is not None and len(self.compression_ratios) != len(self.then) + 1:
            raise ValueError(f"press.compression_ratios needs {len(self.then) + 1} values, one for each scorer")
        return self

    @property
    def uses_ratio(self) -> bool:
        return self.compression_ratios is None

    def rescorers(self, scorer: Scorer) -> tuple[Scorer, ...]:
        return self.then

    def counts(self, n_tokens: int, budget: Budget) -> list[int]:
        """After each cut. Without ratios of their own the cuts are equal, and end at the standard budget."""
        if self.compression_ratios is None:
            n_stages = len(self.then) + 1
            early = [1 - budget.exact(1) ** (stage / n_stages) for stage in range(1, n_stages)]
            return [*(n_kept(n_tokens, ratio) for ratio in early), budget.kept(n_tokens)]
        counts = [n_tokens]
        for ratio in self.compression_ratios:
            counts.append(budget.floored(Budget(ratio).exact(counts[-1])))
        return counts[1:]

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        n_layers, n_heads, n_tokens = scores.shape
        first, *counts = self.counts(n_tokens, budget)
        tokens = torch.arange(n_tokens, device=scores.raw.device).expand(n_heads, -1)
        keep = scores.best(first)
        protected = torch.zeros_like(keep, dtype=torch.long)  # as the last stage sees them
        for row in range(n_layers):
            for scorer, count in zip(self.then, counts, strict=True):
                survivors = tokens[keep[row]].view(n_heads, -1)
                stage = scores.again(row, survivors, n_tokens, scorer)
                keep[row].scatter_(1, survivors, stage.best(count)[0])
                protected[row].zero_().scatter_(1, survivors, stage.protected.expand_as(survivors))
        return Allocation(keep, torch.full(scores.shape[:2], counts[-1]), protected=protected)
