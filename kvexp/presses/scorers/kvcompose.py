"""KVCompose's scores: the attention that a second copy of the context pays to the first."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from kvexp.engine.attention import Tile
from kvexp.engine.layer import Layer
from kvexp.engine.prefill import Context
from kvexp.engine.replay import attend_with_focus, replay
from kvexp.models.model import QKV
from kvexp.presses.scorers.base import ContextScorer

Aggregate = Literal["max", "mean"]


def aggregate(x: Tensor, how: Aggregate, dim: int) -> Tensor:
    return x.amax(dim) if how == "max" else x.mean(dim)


class KVCompose(ContextScorer):
    """https://arxiv.org/abs/2509.05165"""

    agg_task: Aggregate = "max"
    agg_group: Aggregate = "mean"
    add_mean_across_heads: bool = True
    add_v_norm: bool = False

    def score_context(self, context: Context, peers: Sequence[ContextScorer]) -> Tensor:
        attention = context.once((KVCompose, self.agg_task), lambda: self._replay(context))
        scores = aggregate(attention, self.agg_group, 2)
        if self.add_v_norm:
            scores = scores * context.stack([layer.values.float().norm(dim=-1) for layer in context.layers])
        return scores + scores.mean(1, keepdim=True) if self.add_mean_across_heads else scores

    def _replay(self, context: Context) -> Tensor:
        """`[layer, head, group, token]`"""
        per_layer = []

        def read(layer: Layer, qkv: QKV) -> Tensor:
            received = torch.zeros(qkv.queries.shape[1:4], device=layer.keys.device)
            per_layer.append(received)

            def visit(tile: Tile, factor: Tensor) -> None:
                weights, so_far = tile.weights.mul_(factor[..., None]), received[tile.heads]
                if self.agg_task == "max":
                    torch.maximum(so_far, weights.amax(2), out=so_far)
                else:
                    so_far += weights.sum(2) / layer.n_tokens

            return attend_with_focus(layer, qkv, range(layer.n_tokens), 0, visit)

        replay(context, context.prompt.tokens, read)
        return context.stack(per_layer)
