"""Attention over pages: each page is attended alone, and a query's pages are merged by their log-sum-exps.

A *block* is one page under one sequence's queries. The index arithmetic is done once for all layers that are laid out
alike, so a layer costs the same few operators however many sequences and contexts there are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kvexp.engine.attention import attend_fused
from kvexp.engine.pages import on, runs
from kvexp.models.architecture import LayerSpec
from kvexp.models.model import QKV


class Call(NamedTuple):
    keys: Tensor  # [page, slot, channel]
    values: Tensor
    bias: Tensor  # broadcasts against [page, reader, token and group, slot]


class Routing:
    """Which queries go to each block, and which blocks come back to each query."""

    def __init__(self, layer: LayerSpec, counts: np.ndarray, askers: Sequence[np.ndarray], like: Tensor) -> None:
        """`counts` are each sequence's tokens in the pass.

        For each call, `askers[page, reader]` is `sequence * heads + head`, or -1 where nobody reads that block.
        """
        heads, group, device, width = layer.heads, layer.group, like.device, counts.max()
        self.layer, self.shapes, self.n_rows = layer, [x.shape for x in askers], int(width * group)
        asker = np.concatenate([x.ravel() for x in askers])
        # Blocks have rows for the longest sequence; a shorter one repeats its last token.
        tokens = (counts.cumsum() - counts)[:, None] + np.minimum(np.arange(width), counts[:, None] - 1)
        rows = (tokens[:, None, :, None] * heads + np.arange(heads)[:, None, None]) * group + np.arange(group)
        self.gather = on(device, rows.reshape(-1, self.n_rows))[on(device, np.maximum(asker, 0))].flatten()

        order = asker.argsort(kind="stable")[(asker < 0).sum() :]
        owners, ranks = runs(np.bincount(asker[order]))
        table = np.full((len(counts) * heads, ranks.max() + 1), len(asker))  # after the last block comes an empty one
        table[owners, ranks] = order
        sequences, places = runs(counts)
        first_rows = on(device, table.reshape(len(counts), heads, 1, -1) * self.n_rows)[on(device, sequences)]
        within = on(device, places[:, None, None, None] * group + np.arange(group)[:, None])
        self.table = (first_rows + within).flatten(0, 2)  # [token and head and group, block]
        self.bags = torch.arange(0, self.table.numel(), self.table.shape[1], device=device)
        self.empty = like.new_zeros(self.n_rows, layer.head_dim), torch.full([self.n_rows], -torch.inf, device=device)

    def attend(self, qkv: QKV, calls: Sequence[Call]) -> Tensor:
        n_channels, sizes = self.layer.head_dim, [pages * readers * self.n_rows for pages, readers in self.shapes]
        gathered = qkv.queries.reshape(-1, n_channels).index_select(0, self.gather).split(sizes)
        outputs, lses = [], []
        for queries, (n_pages, n_readers), (keys, values, bias) in zip(gathered, self.shapes, calls, strict=True):
            output, lse = attend_fused(self.layer, queries.view(n_pages, n_readers, -1, n_channels), keys, values, bias)
            outputs.append(output.reshape(-1, n_channels))
            lses.append(lse.flatten())
        logits = torch.cat([*lses, self.empty[1]]).take(self.table)
        if qkv.sinks is None:
            shares = logits.softmax(-1)
        else:
            sinks = qkv.sinks.float().expand(len(qkv.queries), -1, -1).reshape(-1, 1)
            shares = torch.cat([logits, sinks], 1).softmax(-1)[:, :-1]
        pieces = torch.cat([*outputs, self.empty[0]])
        weights = shares.to(pieces.dtype).flatten()
        merged = embedding_bag(self.table.flatten(), pieces, self.bags, per_sample_weights=weights, mode="sum")
        return merged.view(qkv.queries.shape)
