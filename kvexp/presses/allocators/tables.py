"""Allocators that look each layer's or head's share up."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.models.architecture import Architecture
from kvexp.presses.allocators.base import Allocation, Allocator
from kvexp.presses.budget import Budget
from kvexp.presses.checkpoint import Checkpointed, from_github, short_name, with_shapes
from kvexp.presses.component import Natural, Share
from kvexp.presses.scorers.base import Protected, Scorer
from kvexp.presses.scorers.expected import ExpectedAttention
from kvexp.presses.scores import Scores


class PerLayer(Allocator):
    cuts_in_chunks = True
    compression_ratios: tuple[Share, ...]  # one for each compressible layer, or one for all

    @property
    def uses_ratio(self) -> bool:
        return False

    def bind(self, architecture: Architecture) -> Self:
        if len(self.compression_ratios) not in (1, len(architecture.compressible)):
            raise KvexpError(
                f"press.compression_ratios has {len(self.compression_ratios)} values, "
                f"but {architecture.name} has {len(architecture.compressible)} layers to compress"
            )
        return self

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        counts = torch.tensor([[budget.unless(ratio).kept(scores.n_tokens)] for ratio in self.compression_ratios])
        return Allocation(scores.best(counts), counts.expand(scores.shape[:2]))


class LUKV(Allocator, Checkpointed):
    """https://arxiv.org/abs/2602.08585. A table profiled offline gives every head its own ratio."""

    sink: Natural = 4
    window: Natural = 1

    def prepare(self, scorer: Scorer) -> Scorer:
        if self.checkpoint is None and (scorer, self.sink, self.window) != (ExpectedAttention(epsilon=0.02), 4, 1):
            raise KvexpError(
                "LUKV's published table holds for ExpectedAttention with epsilon=0.02, sink=4 and window=1 alone. "
                "Give another as press.checkpoint=<folder>"
            )
        return scorer

    def files(self, architecture: Architecture) -> Sequence[str]:
        return ("*.npy",)

    def published(self, architecture: Architecture) -> str:
        if short_name(architecture).removeprefix("Meta-") != "Llama-3.1-8B-Instruct":
            raise MeaninglessCell("only Llama-3.1-8B-Instruct has a published table")
        place = "baidu-baige/LU-KV/main/evaluation/curve_data/llama-3.1-8b"
        return from_github(place, ["ea_0.02_sink4_win1_llama_avg_ratio.npy"])

    def read(self, folder: Path, architecture: Architecture) -> dict[str, Tensor]:
        paths = list(folder.glob("*.npy"))
        if len(paths) != 1:
            raise KvexpError(f"it must hold one .npy file, not {len(paths)}")
        table = torch.from_numpy(np.asarray_chkfinite(np.load(paths[0]), np.float32))
        checked = with_shapes({"table": table}, {"table": (99, len(architecture.windows), architecture.heads)})
        return {"table": checked["table"].transpose(0, 1)}

    @staticmethod
    def counts(removed: np.ndarray, n_tokens: int, budget: Budget) -> list[int]:
        """For each head of a layer, from `removed[percent - 1, head]`, in float32."""
        ideal = np.clip(1 - removed[np.clip(budget.nearest_removed(100) - 1, 0, 98)], 0, 1) * np.float32(n_tokens)
        counts = ideal.astype(int)
        total = np.clip(round(ideal.sum()), len(ideal), len(ideal) * n_tokens)
        counts[np.argsort(counts - ideal, kind="stable")[: max(0, total - counts.sum())]] += 1
        return [budget.floored(min(count, n_tokens)) for count in counts.tolist()]

    def allocate(self, scores: Scores, budget: Budget) -> Allocation:
        n_tokens = scores.shape[2]
        tables = (self.weights(layer)["table"].cpu().numpy() for layer in scores.prefilled.context.layers)
        counts = torch.tensor([self.counts(table, n_tokens, budget) for table in tables])
        ends = Protected(self.sink, self.window).within(n_tokens).ranks(n_tokens, budget.floors).to(scores.raw.device)
        protected = scores.protected.maximum(ends)
        return Allocation(replace(scores, protected=protected).best(counts), counts, protected=protected, slack=None)
