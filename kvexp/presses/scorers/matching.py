"""Attention Matching's choice of keys: those that the queries of KVzip's replay attend to most."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvexp.engine.attention import CPU_TILE, GPU_TILE, logits
from kvexp.engine.layer import Layer
from kvexp.engine.prefill import Context
from kvexp.presses.scorers.base import ContextScorer
from kvexp.presses.scorers.kvzip import QueryReader


def logit_blocks(layer: Layer, queries: Tensor, keys: Tensor) -> Iterator[Tensor]:
    """`[query, key]` for some of one head's queries at a time, in float32."""
    rows = max(256, (CPU_TILE if keys.is_cpu else GPU_TILE) // len(keys))
    for some in queries.split(rows) if len(queries) else ():
        yield logits(layer.model.architecture.layers[layer.number], some[None, None], keys[None])[0, 0]


class AttentionRMS(QueryReader):
    """https://arxiv.org/abs/2602.16284. The root mean square of each key's share of the attention on the context."""

    def score_context(self, context: Context, peers: Sequence[ContextScorer]) -> Tensor:
        def score(layer: Layer, queries: Tensor, keys: Tensor) -> Tensor:
            total = torch.zeros(len(keys), device=keys.device)
            for block in logit_blocks(layer, queries, keys):
                total += block.softmax(-1).square_().sum(0)
            return (total / max(1, len(queries))).sqrt()

        per_layer = zip(context.layers, self.queries(context, peers), strict=True)
        return context.stack(
            [torch.stack([score(layer, *head) for head in zip(q, layer.keys, strict=True)]) for layer, q in per_layer]
        )
