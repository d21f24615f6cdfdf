"""Draws that depend on a seed, a step and the logits, and on nothing else in the batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

CANDIDATES = 128  # sorting the whole vocabulary would take as long as the model does, so start with the likeliest


@dataclass(frozen=True)
class Sampling:
    """The filters act in transformers' order: temperature, top-k, top-p."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    def draw(self, logits: Tensor, seeds: Sequence[int], steps: Sequence[int]) -> Tensor:
        """A token for each row, by Gumbel-max. A token's noise is the same in every cell, which pairs the cells."""
        if self.temperature == 0:
            return logits.argmax(-1)
        tokens, scaled = self.candidates(logits)
        keys = torch.tensor([[seed % 2**63, step] for seed, step in zip(seeds, steps, strict=True)]).to(logits.device)
        bits = _mix(_mix(_mix(keys[:, :1]) + keys[:, 1:]) + tokens)
        uniform = ((bits & (2**23 - 1)) + 0.5) / 2**23
        return tokens.gather(1, (scaled - (-uniform.log()).log()).argmax(-1, keepdim=True))[:, 0]

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """`[row, candidate]`: tokens, and their scaled logits. These are minus infinity where a filter cuts."""
        n_tokens = logits.shape[1]
        scaled = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_p == 1 and not self.top_k:
            return torch.arange(n_tokens, device=logits.device).expand_as(logits), scaled
        count = min(n_tokens, CANDIDATES + (self.top_k or 0))
        while True:
            # By id first, so that equal logits keep one order however many candidates there are.
            tokens = scaled.topk(count, sorted=False).indices.sort().values
            best, order = scaled.gather(1, tokens).sort(descending=True, stable=True)
            kept = best
            if self.top_k:
                kept = best.masked_fill(best < best[:, min(self.top_k, count) - 1, None], -torch.inf)
            shares = (kept - (kept if self.top_k else scaled).logsumexp(-1, keepdim=True)).exp()
            unsure = kept <= best[:, -1:]  # a token that is no candidate may be as likely
            nucleus = kept.masked_fill(shares.cumsum(-1) - shares >= self.top_p, -torch.inf) if self.top_p < 1 else kept
            if count == n_tokens or not (unsure & (kept if self.top_k else nucleus).isfinite()).any():
                return tokens.gather(1, order), nucleus
            count = min(n_tokens, 16 * count)


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's output function, in wrapping int64."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x
