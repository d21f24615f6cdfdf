"""R-KV: a pair is worth the attention that it gets, less how much its key repeats others."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import max_pool1d, normalize, pad

from kvexp.engine.attention import logits
from kvexp.engine.layer import Layer
from kvexp.presses.component import Positive, Share
from kvexp.presses.scorers.base import Protected, Scorer

COSINES_AT_ONCE = 2**22  # keeps memory linear in the cache


class RKV(Scorer):
    """https://github.com/Zefan-Cai/R-KV"""

    window_size: Positive = 8
    kernel_size: Positive = 7
    mix_lambda: Share = 0.1  # the weight of attention
    similarity_threshold: float = Field(0.5, ge=-1, le=1)

    def score(self, layer: Layer) -> Tensor:
        n_scored = layer.n_tokens - self.ends(layer.n_tokens).window
        if not n_scored:
            return layer.positions * 0.0
        found = logits(layer.model.architecture, layer.queries[:, :, -self.window_size :], layer.keys[:, :n_scored])
        importance = found.amax(1).softmax(-1).mean(1)
        pooled = max_pool1d(importance, self.kernel_size, stride=1, padding=self.kernel_size // 2)[:, :n_scored]
        mixed = self.mix_lambda * pooled - (1 - self.mix_lambda) * self._redundancy(layer.keys)[:, :n_scored]
        return pad(mixed, (0, layer.n_tokens - n_scored))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(window=self.window_size)

    def _redundancy(self, keys: Tensor) -> Tensor:
        units, (n_heads, n_tokens, _) = normalize(keys.float(), dim=-1), keys.shape
        columns, total = torch.arange(n_tokens, device=keys.device), torch.zeros(keys.shape[:2], device=keys.device)
        height = max(1, COSINES_AT_ONCE // (n_heads * n_tokens))
        for start in range(0, n_tokens, height):
            cosines = units[:, start : start + height] @ units.mT
            cosines.diagonal(start, 1, 2).zero_()
            # Of the keys that one repeats, the latest is not held against it.
            latest = ((cosines > self.similarity_threshold) * columns.int()).amax(-1, keepdim=True)
            total += cosines.scatter_(2, latest.long(), 0).sum(1)
        return (total / n_tokens).softmax(-1)
