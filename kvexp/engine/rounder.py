"""Rounds the pairs that a pass writes, in one call for all its sequences that share a quantiser."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from kvexp.engine.attention import ALIGNMENT, as_bias
from kvexp.engine.paged_attention import Call
from kvexp.engine.pages import on, runs
from kvexp.engine.rounding import KINDS, Rounding, still_exact
from kvexp.engine.sequence import Sequence
from kvexp.engine.tails import Tails
from kvexp.errors import KvexpError
from kvexp.models.model import QKV


class Rounder:
    """For `sequences[indices]`, in passes that feed `counts` tokens to the sequences."""

    def __init__(self, tails: Tails, sequences: list[Sequence], counts: np.ndarray, indices: list[int]) -> None:
        self.tails, self.indices, self.counts = tails, np.array(indices), counts[indices]
        self.sequences = [sequences[index] for index in indices]
        self.roundings: list[Rounding] = [s.rounding for s in self.sequences]  # type: ignore[misc]
        self.quantiser, self.rounds = self.roundings[0].quantiser, self.roundings[0].rounds
        each = zip(*(rounding.scales for rounding in self.roundings), strict=True)
        self.scales = [None if same[0] is None else torch.stack(same, 1) for same in each]  # [layer, sequence, ...]

    def _read_back(self, x: Tensor, kind: int, scale: Tensor | None) -> Tensor:
        try:
            return self.quantiser.read_back(x, KINDS[kind], None if scale is None else scale.to(x.device))
        except KvexpError as error:  # the pass goes on for the other sequences
            for sequence in self.sequences:
                sequence.error = error.with_traceback(None)
            return x


class OnWrite(Rounder):
    """Without a residual."""

    def __init__(self, tails: Tails, sequences: list[Sequence], counts: np.ndarray, indices: list[int]) -> None:
        super().__init__(tails, sequences, counts, indices)
        device, tokens = tails.bias.device, np.flatnonzero(np.isin(runs(counts)[0], indices))
        self._tokens = None if len(indices) == len(sequences) else on(device, tokens)
        self._owners = None if self.counts.max() == 1 else on(device, runs(self.counts)[0])

    def rounded(self, qkv: QKV) -> QKV:
        row = self.tails.rows[qkv.number]
        if not self.rounds[row]:
            return qkv
        return qkv._replace(keys=self._round(qkv.keys, 0, row), values=self._round(qkv.values, 1, row))

    def _round(self, x: Tensor, kind: int, row: int) -> Tensor:
        if (scale := self.scales[kind]) is not None:
            scale = scale[row, :, :, None]
            scale = scale if self._owners is None else scale.index_select(0, self._owners.to(scale.device))
        if self._tokens is None:
            return self._read_back(x, kind, scale)
        tokens = self._tokens.to(x.device)
        return x.index_copy(0, tokens, self._read_back(x.index_select(0, tokens), kind, scale))


class Delayed(Rounder):
    """With a residual. A pass writes exact pairs, and `settle` rounds those that the accepted tokens have pushed out.

    A *window* is a head's last `residual` slots and the pass's. A token must see it as it would if fed alone, so a pass
    of several attends to the window in three versions, of which each token sees one for each slot: key and value
    rounded, the key alone, and neither.
    """

    def __init__(self, tails: Tails, sequences: list[Sequence], counts: np.ndarray, indices: list[int]) -> None:
        super().__init__(tails, sequences, counts, indices)
        self.heads, self.has_windows = tails.bias.shape[2], self.counts.max() > 1
        self._owners = np.arange(len(indices)).repeat(self.heads)  # of the rows: sequence and head
        self._since = np.array([rounding.position for rounding in self.roundings])
        self._exact_then = np.concatenate([rounding.exact for rounding in self.roundings], 2)

    @property
    def askers(self) -> np.ndarray:
        return (self.indices[:, None] * self.heads + np.arange(self.heads)).reshape(-1, 1)

    def begin(self, steps: np.ndarray) -> None:
        """`steps` says which of its sequence's tokens each row of a call is."""
        residual, tails = self.quantiser.residual, self.tails
        positions, lengths = np.array([(s.position, tails.lengths[s]) for s in self.sequences]).T
        self._exact = still_exact(self.quantiser, self._exact_then + (positions - self._since)[self._owners])
        self._width = -(-(residual + int(self.counts.max())) // ALIGNMENT) * ALIGNMENT
        slots = lengths[:, None] + np.minimum(np.arange(self._width) - residual, self.counts[:, None] - 1)
        self._where = tails.slots(self.sequences, slots)  # [row, slot of the window]
        if self.has_windows:
            device, self._steps = tails.bias.device, steps
            self._gather = on(device, self._where.ravel())
            self._previews = [self._due(kind, self.counts - 1, device) for kind in (0, 1)]
            self._visible: tuple[bytes, Tensor] | None = None

    def window(self, number: int) -> Call:
        tails, row, store = self.tails, self.tails.rows[number], self.tails.pairs[number]
        exact = store.flatten(1, 3).index_select(1, self._gather.to(store.device))
        rounded = exact.clone()
        for kind, (places, _, scales, sizes) in enumerate(self._previews):
            if sizes[row]:
                some = slice(sum(sizes[:row]), sum(sizes[: row + 1]))
                index, scale = places[some].to(store.device), None if scales is None else scales[some]
                rounded[kind].index_copy_(0, index, self._read_back(exact[kind].index_select(0, index), kind, scale))
        (keys, values), (rounded_keys, rounded_values) = (x.unflatten(1, self._where.shape) for x in (exact, rounded))
        bias = self._bias(row)
        if not tails.biased.isdisjoint(self.sequences):
            bias = bias + tails.bias[row].take(self._gather).view(-1, 1, 1, 1, self._width)
        keys, values = torch.cat([rounded_keys, rounded_keys, keys], 1), torch.cat([rounded_values, values, values], 1)
        return Call(keys, values, bias.flatten(3).to(store.device))

    def settle(self, accepted: dict[Sequence, int]) -> None:
        counts, device = np.array([accepted[sequence] for sequence in self.sequences]), self.tails.bias.device
        for kind in (0, 1):
            _, slots, scales, sizes = self._due(kind, counts, device)
            stores = [store[kind].flatten(0, 2) for store in self.tails.pairs.values()]
            due = [(store, x.to(store.device)) for store, x in zip(stores, slots.split(sizes), strict=True) if len(x)]
            if due:
                exact = torch.cat([store.index_select(0, index).to(device) for store, index in due])
                rounded = self._read_back(exact, kind, scales).split([size for size in sizes if size])
                for (store, index), x in zip(due, rounded, strict=True):
                    store.index_copy_(0, index, x.to(store.device))

    def _due(self, kind: int, counts: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None, list]:
        """What so many tokens push out: its places in the windows and the tails, its scales, each layer's count."""
        waiting = self._exact + counts[self._owners]
        sizes = (waiting - still_exact(self.quantiser, waiting))[kind] * self.rounds[:, None]
        owners, ranks = runs(sizes.ravel())  # layer and row
        first = np.arange(len(self._owners)) * self._width + self.quantiser.residual - self._exact[kind]
        places = first.ravel()[owners] + ranks
        found, scales = on(device, np.stack([places, self._where.ravel()[places], owners])), self.scales[kind]
        scales = None if scales is None else scales.flatten(0, 2).index_select(0, found[2].to(scales.device))
        return found[0], found[1], scales, sizes.sum(1).tolist()

    def _bias(self, row: int) -> Tensor:
        """`[row, 1, token and group, version, slot]`. Layers mostly have the same."""
        exact, like = self._exact[:, row, :, None], self.tails.bias
        if self._visible is None or self._visible[0] != exact.tobytes():
            own = self.quantiser.residual + self._steps
            keys, values = own - still_exact(self.quantiser, exact + self._steps)  # each token's first exact slot
            bounds = on(like.device, np.stack(np.broadcast_arrays(0, values, keys, own + 1), -1))[:, None, ..., None]
            before = torch.arange(self._width, device=like.device) < bounds
            self._visible = exact.tobytes(), as_bias(before[..., 1:, :] ^ before[..., :-1, :], like.dtype)
        return self._visible[1]


def rounders(tails: Tails, sequences: list[Sequence], counts: np.ndarray) -> tuple[list[OnWrite], list[Delayed]]:
    alike: dict[tuple, list[int]] = defaultdict(list)
    for index, sequence in enumerate(sequences):
        if rounding := sequence.rounding:
            alike[rounding.quantiser, *(x is None or x.shape for x in rounding.scales)].append(index)
    return (
        [OnWrite(tails, sequences, counts, same) for key, same in alike.items() if not key[0].residual],
        [Delayed(tails, sequences, counts, same) for key, same in alike.items() if key[0].residual],
    )
