"""Attention Matching: a bias and a value for each kept key, so that attention gives what the whole context gave."""

import math
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from kvexp.engine.cache import Cache, Pairs
from kvexp.engine.layer import Layer
from kvexp.models.linear import product
from kvexp.presses.budget import Budget
from kvexp.presses.component import Positive
from kvexp.presses.scorers.kvzip import QueryReader
from kvexp.presses.scorers.matching import logit_blocks
from kvexp.presses.scoring import Prefilled
from kvexp.presses.transforms.base import Transform

WEIGHTS = math.exp(-3), math.exp(3)  # the range of a key's weight, whose logarithm is its bias
GRADIENT_STEPS = 2
POWER_STEPS = 16


class AttentionMatching(Transform):
    """https://arxiv.org/abs/2602.16284. Every layer's queries come from the uncompressed model."""

    reads_evicted = follows_eviction = True
    chunk_size: Positive = 2048
    max_queries: Positive = 50000
    ridge: float = Field(1e-4, gt=0)  # holds weights to 1 and values to their own, where the queries say too little

    def apply(self, cache: Cache, prefilled: Prefilled, budget: Budget) -> Cache:
        context, reader = prefilled.context, QueryReader(chunk_size=self.chunk_size, max_queries=self.max_queries)
        per_layer = zip(context.layers, reader.queries(context), strict=True)
        return cache.replacing({layer.number: self.fit(layer, q, cache.layers[layer.number]) for layer, q in per_layer})

    def fit(self, layer: Layer, queries: Tensor, pairs: Pairs) -> Pairs:
        """`queries` are `[head, query, channel]`, and `pairs` the whole context under its mask."""
        kept = pairs.compacted()
        values, bias = kept.values.clone(), kept.values.new_zeros(kept.keep.shape)
        for head, count in enumerate(kept.keep.sum(1).tolist()):
            if 0 < count < pairs.keep.shape[1] and queries.shape[1]:
                keys, old, index = pairs.keys[head], pairs.values[head].float(), pairs.keep[head].nonzero()[:, 0]
                bias[head, :count], outputs = self._bias(layer, queries[head], keys, old, index)
                values[head, :count] = self._values(
                    layer, queries[head], keys[index], old[index], bias[head, :count], outputs
                )
        return replace(kept, values=values, bias=bias)

    def _bias(
        self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, index: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The kept keys take over the attention's mass. Also returns the whole context's outputs."""
        fit, outputs = _LeastSquares(), []
        for block in logit_blocks(layer, queries, keys):
            weights = block.sub_(block.amax(-1, keepdim=True)).exp_()
            mass, own = weights.sum(-1, keepdim=True), weights[:, index]
            fit.add(own, mass - own.sum(-1, keepdim=True))
            outputs.append(product(weights[None], values.T[None])[0] / mass)
        weight, step = (1 + fit.solve(self.ridge)).clamp(*WEIGHTS), 1 / fit.curvature()
        for _ in range(GRADIENT_STEPS):
            weight = (weight - step * (fit.gram @ (weight - 1) - fit.moment)).clamp(*WEIGHTS)
        return weight[:, 0].log(), outputs

    def _values(
        self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, outputs: list[Tensor]
    ) -> Tensor:
        fit = _LeastSquares()
        for some, wanted in zip(queries.split([len(block) for block in outputs]), outputs, strict=True):
            [block] = logit_blocks(layer, some, keys)
            shares = block.add_(bias).softmax(-1)
            fit.add(shares, wanted - product(shares[None], values.T[None])[0])
        return values + fit.solve(self.ridge)


class _LeastSquares:
    """Of `inputs @ x = targets`, from the normal equations, so that memory does not grow with the rows."""

    gram: Tensor
    moment: Tensor

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        columns = inputs.T.contiguous()[None]
        gram, moment = product(columns, columns)[0], product(columns, targets.T[None])[0]
        if hasattr(self, "gram"):
            gram, moment = gram.add_(self.gram), moment.add_(self.moment)
        self.gram, self.moment = gram, moment

    def solve(self, ridge: float) -> Tensor:
        sizes = self.gram.diagonal()
        damping = ridge * (sizes + sizes.mean()) + 1e-20
        return torch.linalg.solve(self.gram + damping.diag(), self.moment)

    def curvature(self) -> Tensor:
        """The largest eigenvalue, by power iteration: no entry is negative, so ones are a good start."""
        vector = torch.ones_like(self.moment)
        for _ in range(POWER_STEPS):
            vector = self.gram @ (vector / vector.norm().clamp(min=1e-20))
        return vector.norm().clamp(min=1e-20)
