"""The pairs that a sequence holds alone: its question, its answer so far, and whatever its evictor has left."""

import numpy as np
import torch
from torch import Tensor

from kvexp.engine.attention import ALIGNMENT, hidden_logit
from kvexp.engine.cache import Pairs
from kvexp.engine.pages import as_pairs, bias_of, labels_of, on
from kvexp.engine.sequence import Sequence

PAGE = 256  # slots; while every tail is shorter, so are the pages
GROWTH = 1.25


class Tails:
    """For layers of one shape. A page holds the same slots of all their heads, and the pages in use have no gaps."""

    def __init__(self, devices: dict[int, torch.device], heads: int, head_dim: int, dtype: torch.dtype) -> None:
        first = next(iter(devices.values()))
        self.rows = {number: row for row, number in enumerate(devices)}
        # [key or value, page, head, slot, channel]
        self.pairs = {n: torch.zeros(2, 0, heads, 0, head_dim, dtype=dtype, device=d) for n, d in devices.items()}
        self.labels = torch.zeros(len(devices), 0, heads, 0, 2, dtype=torch.int32, device=first)  # [layer, page, ...]
        self.bias = torch.zeros(len(devices), 0, heads, 0, dtype=dtype, device=first)
        self.biased: set[Sequence] = set()  # whose bias may be other than 0
        self.lengths: dict[Sequence, int] = {}
        self.tables: dict[Sequence, dict[int, int]] = {}  # by a page's rank in the tail, its number here
        self.owners: list[tuple[Sequence, int]] = []  # by number, the sequence and the rank

    @property
    def page_length(self) -> int:
        return self.bias.shape[3]

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self._stores())

    def reserve(self, lengths: dict[Sequence, int]) -> None:
        """Make room for tails of these lengths."""
        length = self.page_length
        if length < min(PAGE, longest := max(lengths.values())):
            length = min(PAGE, -(-int(max(longest + 1, GROWTH * length)) // ALIGNMENT) * ALIGNMENT)
        used = len(self.owners)
        for sequence, needed in lengths.items():
            table = self.tables.setdefault(sequence, {})
            for rank in range(next(reversed(table), -1) + 1, -(-needed // length)):
                table[rank] = len(self.owners)
                self.owners.append((sequence, rank))
        n_pages, capacity = len(self.owners), self.bias.shape[1]
        if length != self.page_length or n_pages > capacity or 2 * n_pages < capacity:
            self._resize(used, int(n_pages * GROWTH) if length == PAGE == self.page_length else n_pages, length)
        elif n_pages > used:
            for store in self._stores():  # hiding would not cancel a NaN that a failed sequence left
                store[:, used:n_pages] = 0

    def release(self, kept: dict[Sequence, range]) -> None:
        """Free each sequence's pages that hold none of these slots. The last pages move into the gaps."""
        freed = set()
        for sequence, slots in kept.items():
            table, length = self.tables.get(sequence, {}), self.page_length
            for rank in [r for r in table if not max(r * length, slots.start) < min((r + 1) * length, slots.stop)]:
                freed.add(table.pop(rank))
        used = len(self.owners) - len(freed)
        gaps = sorted(page for page in freed if page < used)
        movers = [page for page in range(used, len(self.owners)) if page not in freed]
        for gap, mover in zip(gaps, movers, strict=True):
            sequence, rank = self.owners[gap] = self.owners[mover]
            self.tables[sequence][rank] = gap
        del self.owners[used:]
        for store in self._stores() if gaps else ():
            targets, sources = on(store.device, np.array([gaps, movers]))
            store.index_copy_(1, targets, store.index_select(1, sources))

    def remove(self, sequences: list[Sequence]) -> None:
        self.release(dict.fromkeys(sequences, range(0)))
        for sequence in sequences:
            self.tables.pop(sequence, None)
            self.lengths.pop(sequence, None)
            self.biased.discard(sequence)

    def read(self, number: int, sequences: list[Sequence]) -> Pairs:
        """`[sequence and head, slot]`"""
        lengths, device = np.array([self.lengths[sequence] for sequence in sequences]), self.pairs[number].device
        slots = np.arange(lengths.max())
        beyond = on(device, (slots >= lengths[:, None]).repeat(self.bias.shape[2], 0))
        where = self.slots(sequences, np.minimum(slots, lengths[:, None] - 1))
        keys, values, labels, bias = (
            x.flatten(0, 2).index_select(0, on(x.device, where.ravel())).unflatten(0, where.shape).to(device)
            for x in self._parts(number)
        )
        return as_pairs(keys, values, labels, bias.masked_fill_(beyond, hidden_logit(bias.dtype)))

    def write(self, layers: dict[int, Pairs], lengths: dict[Sequence, int]) -> None:
        """Replace the tails by the first slots of `layers`, which hold the sequences' heads in order."""
        sequences, width = list(lengths), max(lengths.values())
        self.release({sequence: range(length) for sequence, length in lengths.items()})
        self.reserve(lengths)
        self.lengths |= lengths
        counts = np.array(list(lengths.values()))[:, None]
        real = (np.arange(width) < counts).repeat(self.bias.shape[2], 0)
        where = self.slots(sequences, np.minimum(np.arange(width), counts - 1))
        self.bias[:, self.pages_of(sequences)[0]] = 0
        for number, pairs in layers.items():
            self._hide(number, where[:, pairs.keep.shape[1] :])
            slots = real[:, : pairs.keep.shape[1]]
            targets, sources = where[:, : slots.shape[1]][slots], np.flatnonzero(slots)
            given = pairs.keys, pairs.values, labels_of(pairs), bias_of(pairs, pairs.keep)
            for store, x in zip(self._parts(number), given, strict=True):
                chosen = x.flatten(0, 1) if slots.all() else x.flatten(0, 1).index_select(0, on(x.device, sources))
                store.flatten(0, 2).index_copy_(0, on(store.device, targets), chosen.to(store.device))
        pages, owners = self.pages_of(sequences)
        uneven = self.bias[:, pages].ne(0).any(3).any(2).any(0).cpu().numpy()
        self.biased = (self.biased - set(sequences)) | {sequences[owner] for owner in owners[uneven]}

    def pages_of(self, sequences: list[Sequence]) -> tuple[Tensor, np.ndarray]:
        """Their pages, and for each the index of its sequence."""
        pages, owners = np.array([(p, i) for i, s in enumerate(sequences) for p in self.tables[s].values()]).T
        return on(self.bias.device, pages), owners

    def _hide(self, number: int, slots: np.ndarray) -> None:
        bias = self.bias[self.rows[number]]
        bias.view(-1).index_fill_(0, on(bias.device, slots.ravel()), hidden_logit(bias.dtype))

    def slots(self, sequences: list[Sequence], slots: np.ndarray) -> np.ndarray:
        """`[sequence and head, slot]`: where slots `[sequence, slot]` of the tails lie among all pages and heads."""
        (ranks, places), heads = np.divmod(slots, self.page_length), self.bias.shape[2]
        pages = np.stack([np.array(list(self.tables[s].values()))[r] for s, r in zip(sequences, ranks, strict=True)])
        where = (pages[:, None] * heads + np.arange(heads)[:, None]) * self.page_length + places[:, None]
        return where.reshape(-1, slots.shape[1])

    def _parts(self, number: int) -> tuple[Tensor, ...]:
        return *self.pairs[number], self.labels[self.rows[number]], self.bias[self.rows[number]]

    def _stores(self) -> list[Tensor]:
        return [*self.pairs.values(), self.labels, self.bias]

    def _resize(self, used: int, n_pages: int, length: int) -> None:
        def resized(old: Tensor) -> Tensor:
            new = old.new_zeros(len(old), n_pages, old.shape[2], length, *old.shape[4:])
            new[:, :used, :, : old.shape[3]] = old[:, :used]
            return new

        for number in self.pairs:
            self.pairs[number] = resized(self.pairs[number])
        self.labels, self.bias = resized(self.labels), resized(self.bias)
