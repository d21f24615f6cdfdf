"""Where one pass reads and writes, in layers of one shape. It serves the next pass too, if no page has moved."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvexp.engine.attention import ALIGNMENT, as_bias
from kvexp.engine.paged_attention import Call, Routing
from kvexp.engine.pages import Pages, on, runs
from kvexp.engine.prefixes import Pool, Prefixes
from kvexp.engine.rounder import rounders
from kvexp.engine.sequence import Sequence
from kvexp.engine.tails import Tails
from kvexp.models.architecture import LayerSpec
from kvexp.models.model import QKV


class _Span(NamedTuple):
    """The part of a pool that a pass reads."""

    pool: Pool
    caches: slice
    readers: slice
    sequences: np.ndarray  # [cache, reader]: an index into the pass's sequences, or -1

    def pages(self, layer: Pages) -> slice:
        first = int(layer.starts[self.caches.start, 0])
        return slice(first, first + int(layer.spans[self.caches].sum()))

    def askers(self, layer: Pages) -> np.ndarray:
        caches, heads = np.divmod(runs(layer.spans[self.caches].ravel())[0], layer.spans.shape[1])
        return np.maximum(-1, self.sequences[caches] * layer.spans.shape[1] + heads[:, None])


class Plan:
    def __init__(
        self, layer: LayerSpec, prefixes: Prefixes, tails: Tails, sequences: list[Sequence], counts: np.ndarray
    ) -> None:
        self.layer, self.tails, self.sequences, self.counts = layer, tails, sequences, counts
        self._spans = _spans(prefixes, sequences)
        own = sorted((page, i, rank) for i, s in enumerate(sequences) for rank, page in tails.tables[s].items())
        self._pages, self._owners, self._ranks = np.array(own).T
        first, stop = int(self._pages[0]), int(self._pages[-1]) + 1
        self._chosen: slice | Tensor = slice(first, stop)
        if stop - first > len(own):  # other sequences' pages lie between, so these are copied out
            self._chosen = on(tails.bias.device, self._pages)
        self._on_write, self._delayed = rounders(tails, sequences, counts) if layer.window is None else ([], [])
        self._windowed = [rounder for rounder in self._delayed if rounder.has_windows]
        self._routings: dict[tuple, Routing] = {}
        self._layers: dict[int, tuple[Routing, list[tuple[_Span, Call]]]] = {}

    def begin(self, positions: np.ndarray) -> None:
        """For a pass whose tokens have these positions, and follow the tails as they are."""
        tails, heads, length = self.tails, self.layer.heads, self.tails.page_length
        lengths = np.array([tails.lengths[sequence] for sequence in self.sequences])
        owners, places = runs(self.counts)
        ranks, slots = np.divmod(lengths[owners] + places, length)
        pages = np.array([tails.tables[self.sequences[i]][rank] for i, rank in zip(owners, ranks, strict=True)])
        self._targets = ((pages[:, None] * heads + np.arange(heads)) * length + slots[:, None]).ravel()
        self._width = min(length, -(-int((lengths + self.counts).max()) // ALIGNMENT) * ALIGNMENT)
        self._steps = np.arange(self.counts.max()).repeat(self.layer.group if self.counts.max() > 1 else 1)
        last_seen = lengths[:, None] + self._steps
        for rounder in self._delayed:
            rounder.begin(self._steps)
        for rounder in self._windowed:  # the rest of these tails is attended in its window
            last_seen[rounder.indices] = lengths[rounder.indices, None] - rounder.quantiser.residual - 1
        self._last_seen = (last_seen[self._owners] - self._ranks[:, None] * length).repeat(heads, 0)
        self._first_positions = positions[places == 0]
        self._biased = not tails.biased.isdisjoint(self.sequences)
        self._by_device: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._windows: dict[tuple[Pool, torch.device], Tensor] = {}
        device = tails.labels.device
        labels = on(device, positions.repeat(heads).astype(np.int32))[:, None]
        tails.labels.flatten(1, 3)[:, on(device, self._targets)] = labels

    def attend(self, qkv: QKV, number: int) -> Tensor:
        """Over the pairs of layer `number`, which the pass's own join unless they are another layer's."""
        store, device, width = self.tails.pairs[number], qkv.keys.device, self._width
        if device not in self._by_device:
            self._by_device[device] = on(device, self._targets), self._causal_bias(store)
        targets, bias = self._by_device[device]
        if number == qkv.number:
            for rounder in self._on_write:
                qkv = rounder.rounded(qkv)
            store[0].flatten(0, 2).index_copy_(0, targets, qkv.keys.flatten(0, 2))
            store[1].flatten(0, 2).index_copy_(0, targets, qkv.values.flatten(0, 2))
        if self._biased:
            evicted = self.tails.bias[self.tails.rows[number], self._chosen, :, :width]
            bias = bias + evicted.flatten(0, 1)[:, None, None].to(device)
        chosen = self._chosen if isinstance(self._chosen, slice) else self._chosen.to(device)
        keys, values = store[:, chosen, :, :width].flatten(1, 2)
        if number not in self._layers:
            self._layers[number] = self._route(number, store)
        routing, shared = self._layers[number]
        calls = [call if self.layer.window is None else self._slide(span, number, call) for span, call in shared]
        return routing.attend(qkv, [Call(keys, values, bias), *calls, *(x.window(number) for x in self._windowed)])

    def settle(self, accepted: dict[Sequence, int]) -> None:
        """So many of each sequence's tokens in the pass stay."""
        for rounder in self._delayed:
            rounder.settle(accepted)

    def _causal_bias(self, like: Tensor) -> Tensor:
        slots, last = torch.arange(self._width, device=like.device), on(like.device, self._last_seen)[:, None, :, None]
        window = self.layer.window
        return as_bias(slots <= last if window is None else (slots <= last) & (slots > last - window), like.dtype)

    def _slide(self, span: _Span, number: int, call: Call) -> Call:
        """Each token of the pass sees another part of a sliding layer's pages, and the same in all such layers."""
        key = span.pool, call.keys.device
        if key not in self._windows:
            pages = span.pool.layers[number]
            starts = self._first_positions[span.askers(pages) // self.layer.heads]  # [page, reader]
            edges = on(key[1], starts[..., None] + self._steps - self.layer.window)[..., None]
            self._windows[key] = call.bias + as_bias(
                pages.labels[span.pages(pages), None, None, :, 1] > edges, call.bias.dtype
            )
        return call._replace(bias=self._windows[key])

    def _route(self, number: int, like: Tensor) -> tuple[Routing, list[tuple[_Span, Call]]]:
        layers = [(span, span.pool.layers[number]) for span in self._spans]
        key = like.device, *(pages.spans.tobytes() for _, pages in layers)
        layers = [(span, pages) for span, pages in layers if pages.spans[span.caches].any()]
        if key not in self._routings:
            own = (self._owners[:, None] * self.layer.heads + np.arange(self.layer.heads)).reshape(-1, 1)
            askers = [own, *(span.askers(pages) for span, pages in layers), *(x.askers for x in self._windowed)]
            self._routings[key] = Routing(self.layer, self.counts, askers, like)
        calls = []
        for span, pages in layers:
            some, bias = span.pages(pages), pages.bias if len(pages.bias) == 1 else pages.bias[span.readers]
            calls.append((span, Call(pages.keys[some], pages.values[some], bias[:, some].transpose(0, 1)[:, :, None])))
        return self._routings[key], calls


def _spans(prefixes: Prefixes, sequences: list[Sequence]) -> list[_Span]:
    by_pool = defaultdict(list)
    for index, sequence in enumerate(sequences):
        if reader := prefixes.readers.get(sequence):
            by_pool[reader.pool].append((reader.cache, reader.index, index))
    spans = []
    for pool, entries in by_pool.items():
        caches, readers, indices = np.array(entries).T
        table = np.full((np.ptp(caches) + 1, np.ptp(readers) + 1), -1)
        table[caches - caches.min(), readers - readers.min()] = indices
        some_caches, some_readers = (slice(int(x.min()), int(x.max()) + 1) for x in (caches, readers))
        spans.append(_Span(pool, some_caches, some_readers, table))
    return spans
