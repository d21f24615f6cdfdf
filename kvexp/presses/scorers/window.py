"""Scorers that read the attention that queries have paid."""

import torch
from pydantic import field_validator
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from kvexp.engine.layer import Layer
from kvexp.presses.component import Positive
from kvexp.presses.scorers.base import Protected, Scorer


class SnapKV(Scorer):
    """https://arxiv.org/abs/2404.14469"""

    window_size: Positive = 64
    kernel_size: Positive = 5

    @field_validator("kernel_size")
    @classmethod
    def _is_odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError("must be odd")
        return size

    def score(self, layer: Layer) -> Tensor:
        window = self.ends(layer.n_tokens).window
        if layer.n_tokens <= window:
            return layer.positions * 0.0
        weights = layer.attention(window)[..., :-window].mean(2)
        pooled = avg_pool1d(weights, self.kernel_size, stride=1, padding=self.kernel_size // 2)
        return pad(pooled.mean(1), (0, window))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(window=self.window_size)


class TOVA(Scorer):
    """https://arxiv.org/abs/2401.06104"""

    def score(self, layer: Layer) -> Tensor:
        return layer.attention(1).mean((0, 1, 2)).expand(layer.keys.shape[:2])

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(window=1)


class ObservedAttention(Scorer):
    """After https://arxiv.org/abs/2306.14048: the mean attention from the queries that can see a token."""

    def score(self, layer: Layer) -> Tensor:
        earlier = torch.searchsorted(layer.query_positions.contiguous(), layer.positions.contiguous())
        return layer.received_attention() / (layer.queries.shape[2] - earlier).clamp(min=1)


class Finch(Scorer):
    """https://direct.mit.edu/tacl/article/doi/10.1162/tacl_a_00716/125280"""

    query_aware = True
    normalize_scores: bool = True

    def score(self, layer: Layer) -> Tensor:
        window = max(1, layer.n_question)
        weights = layer.attention(window)
        if self.normalize_scores:  # a later query spreads its attention over more keys
            weights *= layer.query_positions[:, None, -window:, None]
        return weights.mean((1, 2))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(window=max(1, n_question), floors=() if n_question else ("window",))
