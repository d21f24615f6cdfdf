"""Allocators that work through the context piece by piece."""

from collections import Counter
from math import ceil

import torch
from torch import Tensor

from kvexp.engine.layer import Layer
from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.budget import Budget, Ratio
from kvexp.presses.component import Positive
from kvexp.presses.ranking import LAST, top
from kvexp.presses.scorers.base import Protected, Scorer, refuse_replay
from kvexp.presses.scores import Scores


def _best_of_each(priority: Tensor, length: int, budget: Budget) -> tuple[Tensor, int]:
    """The standard budget applied to every chunk, and the count that this makes."""
    pieces = priority.split(length, -1)
    counts = [budget.kept(piece.shape[-1]) for piece in pieces]
    return torch.cat([top(piece, count) for piece, count in zip(pieces, counts, strict=True)], -1), sum(counts)


class PerChunk(Scorer):
    """Runs a scorer on each chunk alone. Sinks and windows then apply to every chunk."""

    scorer: Scorer
    length: int

    @property
    def core(self) -> Scorer:
        return self.scorer.core

    def at(self, ratio: Ratio) -> "PerChunk":
        return self.model_copy(update={"scorer": self.scorer.at(ratio)})

    def score(self, layer: Layer) -> Tensor:
        starts = range(0, layer.n_tokens, self.length)
        return torch.cat([self.scorer.run(layer.span(start, start + self.length)) for start in starts], 1)

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return self.scorer.protects(min(n_tokens, self.length), n_question)

    def protection(self, n_tokens: int, n_question: int, floors: Counter[str]) -> Tensor:
        asked = torch.arange(n_tokens) >= n_tokens - n_question
        return torch.cat([self.scorer.protection(len(a), int(a.sum()), floors) for a in asked.split(self.length)])


class Chunk(Allocator):
    """https://direct.mit.edu/tacl/article/doi/10.1162/tacl_a_00716/125280. Each chunk is scored and cut alone."""

    chunk_length: Positive = 1024

    def prepare(self, scorer: Scorer) -> Scorer:
        refuse_replay(scorer, self)
        return PerChunk(scorer=scorer, length=self.chunk_length)

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        keep, count = _best_of_each(scores.priority, self.chunk_length, budget)
        fits, _ = _best_of_each(scores.protected, self.chunk_length, Budget(budget.ratio))
        n_chunks = ceil(scores.shape[2] / self.chunk_length)  # each rounds on its own
        return Allocation(keep, torch.full(scores.shape[:2], count), protected=scores.protected * fits, slack=n_chunks)


class ChunkBudgets(Allocator):
    """Finch's: scores of the whole context, a budget for each chunk. Protected tokens may draw on any chunk's."""

    chunk_length: Positive | None = None

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        length = self.chunk_length or scores.shape[2]
        chosen, count = _best_of_each(scores.priority, length, budget)
        keep = top(scores.priority.masked_fill(~chosen & (scores.protected == 0), LAST), count)
        return Allocation(keep, torch.full(scores.shape[:2], count), slack=ceil(scores.shape[2] / length))


class BlockByBlock(Allocator):
    """https://arxiv.org/abs/2504.15364. Tokens arrive block by block, and compete with the survivors so far."""

    block_size: Positive = 128

    def prepare(self, scorer: Scorer) -> Scorer:
        refuse_replay(scorer, self)
        return scorer

    def rescorers(self, scorer: Scorer) -> tuple[Scorer, ...]:
        return (scorer,)

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        n_layers, n_heads, n_tokens = scores.shape
        count = budget.kept(n_tokens)
        tokens = torch.arange(n_tokens, device=scores.raw.device).expand(n_heads, -1)
        keep = torch.zeros_like(scores.raw, dtype=torch.bool)
        for row in range(n_layers):
            survivors = tokens[:, :count]
            for start in range(count, n_tokens, self.block_size):
                stop = min(start + self.block_size, n_tokens)
                candidates = torch.cat([survivors, tokens[:, start:stop]], 1)
                survivors = candidates[scores.again(row, candidates, stop).best(count)[0]].view(n_heads, count)
            keep[row].scatter_(1, survivors, True)
        return Allocation(keep, torch.full(scores.shape[:2], count))
