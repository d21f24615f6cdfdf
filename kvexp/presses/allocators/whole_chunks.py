"""Allocators that rank chunks rather than tokens, alike for all heads of a layer."""

import math
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.allocators.ranked import TopK
from kvexp.presses.budget import Budget
from kvexp.presses.component import Positive
from kvexp.presses.ranking import LAST, in_chunks, priorities, top
from kvexp.presses.scores import Scores


def _chunk_sizes(scores: Scores, length: int) -> Tensor:
    return in_chunks(torch.ones(scores.shape[2], dtype=torch.long, device=scores.raw.device), length).sum(-1)


class ChunkKV(Allocator):
    """https://arxiv.org/abs/2502.00299. Whole chunks stay or go."""

    fixed_count = False  # the short last chunk may or may not be among them
    chunk_length: Positive = 20

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        n_tokens, length = scores.shape[2], self.chunk_length
        if n_tokens < length:
            return TopK().allocate(scores, budget)
        sizes = _chunk_sizes(scores, length)
        means = in_chunks(scores.values.sum(1, keepdim=True), length).sum(-1) / sizes
        protected = in_chunks(scores.protected, length).amax(-1)
        count = budget.kept(len(sizes))
        chosen = top(priorities(means, protected), count)
        fitting = protected * top(protected, count)  # a protected token protects its whole chunk
        keep, fits = (x.repeat_interleave(length, -1)[..., :n_tokens] for x in (chosen, fitting))
        quota = count * length - chosen[..., -1] * (length - sizes[-1])
        # The count of chunks truncates, and the last may be short.
        return Allocation(keep.expand(scores.shape), quota.expand(scores.shape[:2]), protected=fits, slack=2 * length)


class EntropyGatedChunkKV(Allocator):
    """A good chunk whose score comes from a few tokens gives only those."""

    chunk_length: Positive = 10
    low_entropy_chunk_length: Positive = 4

    @model_validator(mode="after")
    def _is_shorter(self) -> Self:
        if self.low_entropy_chunk_length >= self.chunk_length:
            raise ValueError("press.low_entropy_chunk_length must be below press.chunk_length")
        return self

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        n_tokens, length = scores.shape[2], self.chunk_length
        count, sizes = budget.kept(n_tokens), _chunk_sizes(scores, length)
        values = scores.topped().sum(1, keepdim=True)
        means = in_chunks(values, length).sum(-1) / sizes  # [layer, 1, chunk]
        entropies = _entropies(in_chunks(values, length), sizes)
        peaked = (means >= means.median(-1, keepdim=True)[0]) & (entropies < entropies.median(-1, keepdim=True)[0])
        wanted = torch.where(peaked, sizes.clamp(max=self.low_entropy_chunk_length), sizes)
        order = priorities(means).argsort(descending=True)
        before = (wanted.gather(-1, order).cumsum(-1) - wanted.gather(-1, order)).gather(-1, order.argsort())
        priority = priorities(values, scores.protected)
        taken = top(in_chunks(priority, length, LAST), (count - before).clamp(min=0).minimum(wanted))
        # Protected tokens come first, then those taken; the best of the others fill what is left.
        first = taken.flatten(-2)[..., :n_tokens] | (scores.protected > 0)
        keep = top(priority.argsort().argsort() + first * n_tokens, count)
        return Allocation(keep.expand(scores.shape), torch.full(scores.shape[:2], count))


def _entropies(chunks: Tensor, sizes: Tensor) -> Tensor:
    """From 0, where one token has all of a chunk's score, to 1."""
    real = torch.arange(chunks.shape[-1], device=chunks.device) < sizes[:, None]
    shifted = (chunks - chunks.amin(-1, keepdim=True).clamp(max=0)) * real
    shares = shifted / (shifted.sum(-1, keepdim=True) + 1e-8)
    entropies = -(shares * (shares + 1e-8).log()).sum(-1) / sizes.log().clamp(min=math.log(2))
    return entropies.clamp(0, 1) * (sizes > 1)
