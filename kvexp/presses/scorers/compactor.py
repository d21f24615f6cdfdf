"""Compactor and its two halves. https://arxiv.org/abs/2507.08143"""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from kvexp.engine.layer import Layer
from kvexp.errors import KvexpError
from kvexp.presses.budget import Ratio
from kvexp.presses.component import Natural, Positive
from kvexp.presses.scorers.base import Protected, Scorer

RIDGE = 0.01


def _standardised(x: Tensor) -> Tensor:
    """Over heads and tokens together."""
    return (x - x.mean()) / x.std(correction=int(x.numel() > 1)).clamp(min=1e-6)


class Leverage(Scorer):
    """How much of an outlier a key is, from a random sketch of the keys before RoPE."""

    reads = "cache"
    sketch_dimension: Positive = 48
    seed: Natural = 0

    def score(self, layer: Layer) -> Tensor:
        keys, width = layer.unrotated_keys(), self.sketch_dimension
        sketch = torch.randn(len(keys), keys.shape[2], width, generator=layer.generator(self.seed)) / width**0.5
        x = (keys - keys.mean(1, keepdim=True)) @ sketch.to(keys.device)
        # Rounding can make a small eigenvalue negative, which would stop a Cholesky factorisation.
        sizes, axes = (part.to(x.device) for part in torch.linalg.eigh((x.mT @ x).cpu()))  # MPS has no kernel
        return _standardised(((x @ axes).square() / (sizes.clamp(min=0) + RIDGE)[:, None]).sum(-1))


class NonCausalAttn(Scorer):
    """The attention that a token gets within its chunk, with no causal mask and no scale."""

    needs_own_queries = True
    chunk_size: Positive = 256

    def score(self, layer: Layer) -> Tensor:
        if not layer.has_own_queries:
            raise KvexpError("NonCausalAttn needs every token's query, so it cannot run while decoding")
        # The method pads a short last chunk with zeros, which take part in the softmax.
        queries, keys = (
            pad(x.float(), (0, 0, 0, -layer.n_tokens % self.chunk_size)).split(self.chunk_size, -2)
            for x in (layer.queries, layer.keys)
        )
        received = [(q.flatten(1, 2) @ k.mT).softmax(-1).sum(1) for q, k in zip(queries, keys, strict=True)]
        attention = torch.cat(received, 1)[:, : layer.n_tokens] / layer.queries.shape[1]
        return _standardised(avg_pool1d(attention * layer.values.float().norm(dim=-1), 3, stride=1, padding=1))


class Compactor(Scorer):
    needs_own_queries = True
    sink_size_start: Natural = 8
    sink_size_end: Natural = 4
    chunk_size: Positive = 256
    sketch_dimension: Positive = 48
    blending: float | None = None  # the weight of leverage; None: the ratio
    seed: Natural = 0

    def at(self, ratio: Ratio) -> Self:
        return self if self.blending is not None else self.model_copy(update={"blending": float(ratio)})

    def for_chunk(self, is_first: bool, is_last: bool) -> Self:
        ends = {"sink_size_start": self.sink_size_start * is_first, "sink_size_end": self.sink_size_end * is_last}
        return self.model_copy(update=ends)

    def score(self, layer: Layer) -> Tensor:
        start, window, _ = self.ends(layer.n_tokens)
        stop = layer.n_tokens - window
        if stop <= start:
            return layer.positions * 0.0

        def halves() -> tuple[Tensor, Tensor]:
            inner = layer.span(start, stop)
            leverage = Leverage(sketch_dimension=self.sketch_dimension, seed=self.seed)
            return leverage.score(inner), NonCausalAttn(chunk_size=self.chunk_size).score(inner)

        leverage, attention = layer.once(self.model_copy(update={"blending": None}), halves)
        return pad((self.blending or 0) * leverage + attention, (start, window))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(self.sink_size_start, self.sink_size_end)
