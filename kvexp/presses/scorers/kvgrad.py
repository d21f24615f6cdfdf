"""KVgrad: KVzip's replay, with each query weighted by how much the model's output depends on it."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from kvexp.engine.gradients import replay_with_gradients
from kvexp.engine.prefill import Context
from kvexp.engine.replay import attend_near
from kvexp.errors import KvexpError
from kvexp.models.architecture import Architecture
from kvexp.presses.component import Natural, Positive
from kvexp.presses.scorers.base import ContextScorer, Protected
from kvexp.presses.scorers.kvzip import Peaks, chunk_replays


class KVgrad(ContextScorer):
    """https://openreview.net/forum?id=cg1wTCJjjk"""

    n_sink: Natural = 4
    chunk_size: Positive = 512

    def bind(self, architecture: Architecture) -> Self:
        if architecture.softcap is not None:
            raise KvexpError(f"KVgrad has no backward pass for the soft-capped attention of {architecture.name}")
        return self

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(sinks=self.n_sink)

    def score_context(self, context: Context, peers: Sequence[ContextScorer]) -> Tensor:
        scores = torch.zeros(context.shape, device=context.model.device)
        for chunk, tokens in chunk_replays(context.prompt, self.chunk_size):
            replayed = replay_with_gradients(context, tokens)
            for row, layer in enumerate(context.layers):
                qkv, sensitivity = replayed[layer.number]
                peaks = Peaks(qkv, chunk, [sensitivity])
                attend_near(layer, qkv, chunk, self.n_sink, peaks.visit)
                effect = peaks.values[0] * layer.span(chunk.start, chunk.stop).output_norms(2)
                scores[row, :, chunk.start : chunk.stop] = effect.amax(1)
        return scores
