"""Scorers that predict future queries from past ones."""

from pathlib import Path

import torch
from pydantic import Field
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import normalize, pad

from kvexp.engine.layer import Layer
from kvexp.models.architecture import Architecture
from kvexp.presses.checkpoint import Checkpointed, by_layer, hub_id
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
        n_sink = self.ends(layer.n_tokens).sinks
        if layer.n_tokens <= n_sink:
            return layer.positions * 0.0
        key = self.model_copy(update={"use_vnorm": True, "epsilon": 0.0})  # neither alters the attention
        scores = layer.once(key, lambda: self._attention(layer, n_sink))
        if self.use_vnorm:
            scores = (scores + self.epsilon) * layer.values[:, n_sink:].float().norm(dim=-1)
        return pad(scores, (n_sink, 0))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(sinks=self.n_sink)

    def _attention(self, layer: Layer, n_sink: int) -> Tensor:
        mean, covariance = self.moments(layer)
        rotation, scale = future_rotation(layer, self.n_future_positions), layer.model.architecture.scale
        keys = layer.keys[:, n_sink:].float()
        logits = (mean @ rotation.T) @ keys.mT * scale
        if self.use_covariance:
            spread = keys[:, None] @ (rotation @ covariance @ rotation.T)
            logits += torch.linalg.vecdot(spread, keys[:, None]) * (scale**2 / 2)
        return logits.softmax(-1).mean(1)


class ExpectedAttentionStats(ExpectedAttention, Checkpointed):
    """With the queries' moments measured beforehand, on other text."""

    reads = "cache"
    stats_folder: str | None = None  # kvpress's name for `checkpoint`
    # With `n_sink`, these name the published statistics.
    dataset_name: str = "kmfoda/booksum"
    num_samples: Positive = 100
    sample_seq_len: Positive = 1000

    @property
    def given(self) -> str | None:
        return super().given or self.stats_folder

    def published(self, architecture: Architecture) -> str:
        parts = hub_id(architecture), self.dataset_name, self.num_samples, self.sample_seq_len, self.n_sink
        return "alessiodevoto/exp_att_stats_" + "_".join(map(str, parts)).replace("/", "_")

    def read(self, folder: Path, architecture: Architecture) -> dict[str, Tensor]:
        shape = architecture.heads * architecture.group, architecture.head_dim
        shapes = {"query_mean": shape, "query_cov": (*shape, architecture.head_dim)}
        tensors = by_layer(load_file(folder / "model.safetensors"), shapes, architecture)
        return {name: tensor.unflatten(1, (architecture.heads, -1)) for name, tensor in tensors.items()}

    def moments(self, layer: Layer) -> tuple[Tensor, Tensor]:
        stored = self.weights(layer)
        return stored["query_mean"][layer.heads], stored["query_cov"][layer.heads]


class Cap(Scorer):
    """https://arxiv.org/abs/2604.25975. The leverage of each value, among those that future queries will read."""

    tau: float = 5.0
    n_sink: Natural = 4
    n_future_positions: Positive = 512
    epsilon: float = Field(1e-6, ge=0)

    def score(self, layer: Layer) -> Tensor:
        n_sink = self.ends(layer.n_tokens).sinks
        if layer.n_tokens <= n_sink:
            return layer.positions * 0.0
        query = past_queries(layer, self.n_sink).mean(2) @ future_rotation(layer, self.n_future_positions).T
        keys, values = layer.keys[:, n_sink:].float(), layer.values[:, None, n_sink:].float()
        cosines = (normalize(query, dim=-1) @ normalize(keys, dim=-1).mT).clamp(-1, 1)
        weights = (self.tau * (cosines - cosines.amax(-1, keepdim=True))).exp()  # [head, group, token]
        capacity = (values * (weights + self.epsilon)[..., None]).mT @ values
        inverse = torch.linalg.inv_ex(capacity + torch.eye(values.shape[-1], device=values.device)).inverse
        return pad((weights * torch.linalg.vecdot(values @ inverse, values)).mean(1), (n_sink, 0))

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(sinks=self.n_sink)
