"""Attention that future queries are expected to pay, under a Gaussian model of the queries."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.layer import Layer
from kvexp.presses.component import Natural, Positive
from kvexp.presses.scorers.base import Protected, Scorer


def past_queries(layer: Layer, n_sink: int) -> Tensor:
    """`[head, group, query, channel]` before RoPE, without the sinks' unless there are no others."""
    queries = layer.unrotated_queries()
    return queries[:, :, n_sink:] if queries.shape[2] > n_sink else queries


def future_rotation(layer: Layer, n_positions: int) -> Tensor:
    return layer.rope.mean_matrix(layer.next_position, n_positions, layer.keys.shape[2]).to(layer.keys.device)


class ExpectedAttention(Scorer):
    """https://arxiv.org/abs/2510.00636"""

    n_sink: Natural = 4
    n_future_positions: Positive = 512
    use_covariance: bool = True
    use_vnorm: bool = True
    epsilon: float = Field(0.0, ge=0)

    def moments(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """Of the queries before RoPE: mean `[head, group, channel]`, covariance `[head, group, channel, channel]`."""
        queries = past_queries(layer, self.n_sink)
        mean = queries.mean(2)
        centred = queries - mean[:, :, None]
        return mean, centred.mT @ centred / queries.shape[2]

    def score(self, layer: Layer) -> Tensor:
        if layer.n_tokens <= self.n_sink:
            return layer.positions * 0.0
        key = self.model_copy(update={"use_vnorm": True, "epsilon": 0.0})  # neither alters the attention
        scores = layer.once(key, lambda: self._attention(layer))
        if self.use_vnorm:
            scores = (scores + self.epsilon) * layer.values[:, self.n_sink :].float().norm(dim=-1)
        return pad(scores, (self.n_sink, 0))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(sinks=self.n_sink)

    def _attention(self, layer: Layer) -> Tensor:
        mean, covariance = self.moments(layer)
        rotation, scale = future_rotation(layer, self.n_future_positions), layer.model.architecture.scale
        keys = layer.keys[:, self.n_sink :].float()
        logits = (mean @ rotation.T) @ keys.mT * scale
        if self.use_covariance:
            spread = keys[:, None] @ (rotation @ covariance @ rotation.T)
            logits += torch.linalg.vecdot(spread, keys[:, None]) * (scale**2 / 2)
        return logits.softmax(-1).mean(1)
