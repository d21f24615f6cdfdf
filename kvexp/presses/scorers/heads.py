"""Scorers that judge whole heads or layers: which of them need only the sinks and the recent tokens."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from kvexp.engine.attention import logits
from kvexp.engine.layer import Layer
from kvexp.engine.prefill import Context, prefill
from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.models.architecture import Architecture
from kvexp.presses.checkpoint import Checkpointed, by_layer, from_github, short_name
from kvexp.presses.component import Natural, Positive, Share
from kvexp.presses.scorers.base import ContextScorer, Protected, Scorer

# The models that DuoAttention's authors trained patterns for: their folder, and the longest context in training.
_PATTERNS = {
    "Llama-2-7B-32K-Instruct": ("Llama-2-7B-32K-Instruct", 32000),
    "Llama-3-8B-Instruct-Gradient-1048k": ("Llama-3-8B-Instruct-Gradient-1048k", 32000),
    "Llama-3-8B-Instruct-Gradient-4194k": ("Llama-3-8B-Instruct-Gradient-4194k", 32000),
    "Llama-3.1-8B-Instruct": ("Meta-Llama-3.1-8B-Instruct", 128000),
    "Meta-Llama-3.1-8B-Instruct": ("Meta-Llama-3.1-8B-Instruct", 128000),
    "Mistral-7B-Instruct-v0.2": ("Mistral-7B-Instruct-v0.2", 32000),
    "Mistral-7B-Instruct-v0.3": ("Mistral-7B-Instruct-v0.3", 32000),
}
PROBE_LENGTH = 500  # positions over which a head's reach is measured


class DuoAttention(Scorer, Checkpointed):
    """https://arxiv.org/abs/2410.10819. Every token has its head's trained score."""

    reads = "cache"
    by_position = True
    sink_size: Natural | None = None  # None: the checkpoint's
    recent_size: Natural | None = None

    def files(self, architecture: Architecture) -> Sequence[str]:
        return "config.json", "full_attention_heads.tsv"

    def published(self, architecture: Architecture) -> str:
        if short_name(architecture) not in _PATTERNS:
            raise MeaninglessCell("none is published (duo_attention_on_the_fly needs none)")
        folder, length = _PATTERNS[short_name(architecture)]
        run = f"lr%3D0.02-reg%3D0.05-ctx%3D1000_{length}-multi_passkey10"
        return from_github(f"mit-han-lab/duo-attention/main/attn_patterns/{folder}/{run}", self.files(architecture))

    def read(self, folder: Path, architecture: Architecture) -> dict[str, Tensor]:
        config = json.loads((folder / "config.json").read_bytes())
        table = torch.from_numpy(np.loadtxt(folder / "full_attention_heads.tsv", delimiter="\t", ndmin=2)).clamp(0, 1)
        sizes = {name: torch.tensor(int(config[name])).expand(len(table)) for name in ("sink_size", "recent_size")}
        return by_layer({"table": table}, {"table": (architecture.heads,)}, architecture) | sizes

    def bind(self, architecture: Architecture) -> Self:
        bound = super().bind(architecture)
        stored = self.read(bound.folder, architecture)
        return bound.model_copy(update={name: int(stored[name][0]) for name, size in bound if size is None})

    def score(self, layer: Layer) -> Tensor:
        return self.weights(layer)["table"][layer.heads, None].expand(layer.keys.shape[:2])

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(self.sink_size or 0, self.recent_size or 0)


class DuoAttentionOnTheFly(ContextScorer):
    """Scores a head by how far back its mean query attends among copies of its mean key, on sample texts."""

    by_position = True
    sink_size: Natural = 128
    recent_size: Natural = 256
    dataset_name: str = "kmfoda/booksum"  # a Hub id or a folder, with a `train` split and the column `chapter`
    num_samples: Positive = 50
    texts: tuple[str, ...] = Field((), repr=False)  # `bind` samples them

    def bind(self, architecture: Architecture) -> Self:
        from datasets import load_dataset

        try:
            chapters = load_dataset(self.dataset_name, split="train").select_columns("chapter").to_pandas()
            texts = tuple(chapters.sample(self.num_samples, random_state=42)["chapter"])
        except Exception as error:  # `datasets` lets its readers' and its HTTP library's errors through
            raise KvexpError(f"cannot sample {self.num_samples} chapters of {self.dataset_name}: {error}") from error
        return self.model_copy(update={"texts": texts})

    def score_context(self, context: Context, peers: Sequence[ContextScorer]) -> Tensor:
        return context.model.loaded(self, lambda: self._calibrate(context))[..., None].expand(context.shape)

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(self.sink_size, self.recent_size)

    def _calibrate(self, context: Context) -> Tensor:
        """`[layer, head]`"""
        model, prompt = context.model, context.prompt
        reaches: list[Tensor] = []
        for text in self.texts:
            tokens = tuple(prompt.encode(prompt.start + text))[: model.architecture.max_tokens]
            sample = replace(prompt, tokens=tokens, n_question=0)
            prefill(model.for_length(len(tokens)), sample, lambda layer: reaches.append(_reach(layer)))
        return context.stack(reaches).unflatten(0, (len(self.texts), -1)).mean(0)


def _reach(layer: Layer) -> Tensor:
    positions = torch.arange(PROBE_LENGTH, device=layer.keys.device)
    query = layer.rope.apply(layer.unrotated_queries().mean(2, keepdim=True), positions[-1:])
    keys = layer.rope.apply(layer.unrotated_keys().mean(1, keepdim=True).expand(-1, PROBE_LENGTH, -1), positions)
    return logits(layer.model.architecture, query, keys).softmax(-1).cumsum(-1).mean((1, 2, 3))


class SimLayerKV(Scorer):
    """https://arxiv.org/abs/2410.13846. Negative in a lazy layer: one that attends to little but both ends."""

    by_position = True
    lazy_threshold: Share = 0.9
    n_last: Positive = 1
    n_recent: Natural = 1024
    n_initial: Natural = 4

    def score(self, layer: Layer) -> Tensor:
        stop = layer.n_tokens - self.n_last
        if self.lazy_threshold == 1 or stop <= self.n_initial + self.n_recent:
            return layer.positions * 0.0
        weights = layer.attention(self.n_last).mean((0, 1, 2))
        ends = weights[: self.n_initial].sum() + weights[stop - self.n_recent : stop].sum()
        return (self.lazy_threshold - ends).expand(layer.keys.shape[:2])

    def protects(self, n_tokens: int, n_question: int) -> Protected:
        return Protected(self.n_initial, max(0, self.n_recent - self.n_last))
