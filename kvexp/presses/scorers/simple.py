"""Scorers that need nothing but the keys, if that."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from kvexp.engine.layer import Layer
from kvexp.presses.component import Natural
from kvexp.presses.scorers.base import Protected, Scorer


class Random(Scorer):
    reads = "cache"
    seed: Natural = 0

    def score(self, layer: Layer) -> Tensor:
        return torch.rand(layer.keys.shape[:2], generator=layer.generator(self.seed))


class Knorm(Scorer):
    """https://arxiv.org/abs/2406.11430"""

    reads = "cache"

    def score(self, layer: Layer) -> Tensor:
        return -layer.keys.float().norm(dim=-1)


class KeyDiff(Scorer):
    """https://arxiv.org/abs/2504.15364"""

    reads = "cache"

    def score(self, layer: Layer) -> Tensor:
        keys = layer.keys.float()
        return -cosine_similarity(keys, normalize(keys, dim=-1).mean(1, keepdim=True), dim=-1)


class StreamingLLM(Scorer):
    """https://arxiv.org/abs/2309.17453"""

    reads = "cache"
    by_position = True
    n_sink: Natural = 4

    def score(self, layer: Layer) -> Tensor:
        return layer.positions.float()

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(sinks=self.n_sink)
