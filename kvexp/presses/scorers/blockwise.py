"""Scorers that judge a pair against its neighbours."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.layer import Layer
from kvexp.presses.component import Natural, Positive
from kvexp.presses.ranking import in_chunks
from kvexp.presses.scorers.base import Protected, Scorer

SKETCH = 20  # channels of CUR's random projection


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return torch.where(whole == 0, 0, part / whole)


class LagKV(Scorer):
    """https://arxiv.org/abs/2504.04704. Each block is measured by the range of the next."""

    reads = "cache"
    n_sink: Natural = 4
    lag_size: Positive = 128
    cross_scoring: bool = False

    def score(self, layer: Layer) -> Tensor:
        n_blocks = (layer.n_tokens - self.n_sink) // self.lag_size
        if n_blocks < 2:
            return torch.arange(layer.n_tokens, device=layer.keys.device).expand(layer.keys.shape[:2]) / layer.n_tokens
        scores = (self._spread(layer.keys, n_blocks) + self._spread(layer.values, n_blocks)) / 2
        if not self.cross_scoring:
            scores = scores.argsort(stable=True).argsort() / self.lag_size
        return pad(scores.flatten(1), (self.n_sink, self.protects(layer.n_tokens, 0).window))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        n_blocks, rest = divmod(n_tokens - self.n_sink, self.lag_size)
        if n_blocks < 2:
            return Protected(self.n_sink, floors=("lagkv_recent",))
        return Protected(self.n_sink, self.lag_size + rest)

    def _spread(self, x: Tensor, n_blocks: int) -> Tensor:
        """`[head, block, token]`, without the last block."""
        blocks = x[:, self.n_sink : self.n_sink + n_blocks * self.lag_size].float().unflatten(1, (n_blocks, -1))
        low, high = blocks[:, 1:].amin(2, keepdim=True), blocks[:, 1:].amax(2, keepdim=True)
        return _share(blocks[:, :-1] - low, high - low).std(-1).softmax(-1)


class CUR(Scorer):
    """https://arxiv.org/abs/2509.15038"""

    reads = "cache"
    num_sinks: Natural = 4
    leverage_type: Literal["key", "value", "kv_avg", "kv_product"] = "kv_product"
    use_random_leverage: bool = False
    use_local_approximation: bool = True
    local_window_size: Positive = 16
    seed: Natural = 0

    def score(self, layer: Layer) -> Tensor:
        both = torch.stack([layer.keys, layer.values]).float()
        if self.use_random_leverage:
            sketch = torch.randn(both.shape[-1], SKETCH, generator=layer.generator(self.seed)) / SKETCH**0.5
            both = both @ sketch.to(both.device)
        energy = both.square().sum(-1)
        if self.use_local_approximation:
            blocks = in_chunks(energy, self.local_window_size)
            energy = _share(blocks, blocks.sum(-1, keepdim=True)).flatten(-2)[..., : layer.n_tokens]
        key, value = energy
        scores = {"key": key, "value": value, "kv_avg": (key + value) / 2, "kv_product": key * value}
        return _share(scores[self.leverage_type], scores[self.leverage_type].sum(-1, keepdim=True))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(sinks=self.num_sinks)
