"""How a quantised cache is rounded, and how far that has come.

Without a residual, a pair is rounded as it is written. With one, each head's latest pairs are exact, and a token sees
them as they were before its own joined. They fill the last slots of a tail, in which any gaps come before them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.cache import Cache, Pairs, kept_first, take
from kvexp.engine.pages import SharedCache, on
from kvexp.errors import GuardError
from kvexp.models.architecture import Architecture

Kind = Literal["keys", "values"]
KINDS: tuple[Kind, Kind] = "keys", "values"


class Quantiser(Protocol):
    """See `kvexp.presses.Quantiser`."""

    @property
    def residual(self) -> int: ...
    @property
    def key_group(self) -> int: ...
    def rounded_layers(self, architecture: Architecture) -> list[int]: ...
    def calibrate(self, x: Tensor, kind: Kind) -> Tensor | None: ...
    def read_back(self, x: Tensor, kind: Kind, scale: Tensor | None = None) -> Tensor: ...


class Tally(NamedTuple):
    """What a cache holds, by compressible layer. It is all that its bytes depend on."""

    pairs: np.ndarray
    exact_keys: np.ndarray
    exact_values: np.ndarray
    groups: np.ndarray  # of keys; one stays while any of its keys does

    @staticmethod
    def of(quantiser: Quantiser, counts: np.ndarray) -> "Tally":
        """For `counts[..., layer, head]`, where no rounded pair has been evicted."""
        keys, values = still_exact(quantiser, np.stack([counts, counts]))
        groups = (counts - keys) // quantiser.key_group * (quantiser.key_group > 1)
        return Tally(*(x.sum(-1) for x in (counts, keys, values, groups)))


def still_exact(quantiser: Quantiser, waiting: np.ndarray) -> np.ndarray:
    """Of `waiting[kind, ...]` exact pairs. Values leave one at a time, and grouped keys all at once."""
    exact = np.minimum(waiting, quantiser.residual)
    if quantiser.key_group > 1:
        exact[0] = waiting[0] % quantiser.residual
    return exact


@dataclass(frozen=True, eq=False)
class Rounding:
    """A cache's state at `position`. All that follows is arithmetic, until pairs are evicted."""

    quantiser: Quantiser
    numbers: tuple[int, ...]  # the compressible layers, which the arrays run over
    rounds: np.ndarray  # [layer]: whether it is rounded at all
    scales: tuple[Tensor | None, ...]  # by kind, [layer, head, channel or 1]
    scale_bytes: int
    position: int
    exact: np.ndarray  # [kind, layer, head]: how many of the latest pairs
    latest: np.ndarray  # [layer, head, residual]: their origins, after -1 where a head has fewer
    starts: np.ndarray  # of the groups of keys, ascending, as `_tagged` origins

    def at(self, position: int) -> "Rounding":
        """Once the tokens before `position` have been fed."""
        size, residual, count = self.quantiser.key_group, self.quantiser.residual, position - self.position
        new = np.broadcast_to(np.arange(self.position, position), (*self.latest.shape[:2], count))
        origins, exact = np.concatenate([self.latest, new], 2), still_exact(self.quantiser, self.exact + count)
        starts = _group_starts(origins, residual - self.exact[0], residual + count - exact[0], size)
        starts = np.union1d(self.starts, starts)
        return replace(self, position=position, exact=exact, latest=origins[..., count:], starts=starts)

    @property
    def marks(self) -> np.ndarray:
        """`[kind, layer, head]`: the origin from which pairs are exact."""
        origins = np.pad(self.latest, ((0, 0), (0, 0), (0, 1)), constant_values=self.position)
        return np.take_along_axis(origins[None], self.quantiser.residual - self.exact[..., None], 3)[..., 0]

    def keeping(self, origins: np.ndarray) -> "Rounding":
        """When only `origins[layer, head, slot]` are left, with -1 where there is no pair."""
        latest = _last(origins, self.quantiser.residual)
        live = np.unique(np.searchsorted(self.starts, _tagged(origins)[self._is_grouped(origins)], "right")) - 1
        return replace(self, exact=(latest >= self.marks[..., None]).sum(3), latest=latest, starts=self.starts[live])

    def tally(self, pairs: np.ndarray) -> Tally:
        """With `pairs[layer]`."""
        groups = np.bincount((self.starts >> 32) // self.exact.shape[2], minlength=len(pairs))
        return Tally(pairs, *self.exact.sum(2), groups)  # type: ignore[call-arg]

    def merged(self, number: int, before: Pairs, after: Pairs) -> Tensor:
        """`after.values`. One that an edit has changed is a new value, and is stored as the old one was."""
        row, device = self.numbers.index(number), after.values.device
        if not self.rounds[row] or not before.keep.shape[1]:
            return after.values
        places = torch.searchsorted(before.origins.masked_fill(~before.keep, 2**31), after.origins.contiguous())
        old = take(before.values, places.clamp_(max=before.keep.shape[1] - 1))
        changed = (after.values != old).any(2) & (after.origins < on(device, self.marks[1, row, :, None]))
        scale = None if self.scales[1] is None else self.scales[1][row, :, None].to(device)
        return torch.where(changed[..., None], self.quantiser.read_back(after.values, "values", scale), after.values)

    def _is_grouped(self, origins: np.ndarray) -> np.ndarray:
        return (origins >= 0) & (origins < self.marks[0, ..., None]) & (self.quantiser.key_group > 1)


def right_aligned(pairs: Pairs, counts: np.ndarray, ends: np.ndarray) -> Pairs:
    """Move the first `counts[head]` slots so that they end at `ends[head]`. The other slots are empty."""
    slots = np.arange(ends.max()) - (ends - counts)[:, None]
    index = on(pairs.keys.device, np.where((slots >= 0) & (slots < counts[:, None]), slots, pairs.keep.shape[1]))
    return pairs.map(lambda x: take(pad(x, (0, 0) * (x.ndim - 2) + (0, 1)), index))


def rounded_cache(
    members: Sequence[Cache], tokens: Sequence[int], quantiser: Quantiser, architecture: Architecture, has_text: bool
) -> SharedCache:
    """With a residual, what is exact depends on the mask, so there can be only one member.

    Without `has_text`, the context is a template's few tokens, and a scale from those would clip the later ones.
    """
    assert len(members) == 1 or not quantiser.residual
    numbers, rounded, residual = architecture.compressible, quantiser.rounded_layers(architecture), quantiser.residual
    scales: dict[int, list[Tensor | None]] = {}
    recent: dict[int, Pairs] = {}
    origins: list[np.ndarray] = []

    def stored(number: int, same: Sequence[Pairs]) -> Sequence[Pairs]:
        if number not in numbers:
            return same
        whole = same[0]
        if number in rounded and has_text and whole.keep.shape[1]:
            scales[number] = [quantiser.calibrate(getattr(whole, kind), kind) for kind in KINDS]
        pairs = whole.masked(torch.stack([member.keep for member in same]).any(0))
        counts = np.array(pairs.keep.sum(1).tolist())
        index = kept_first(pairs.keep, int(counts.max()))
        pairs = pairs.compacted()
        if number in rounded:
            pairs = _round(pairs, counts, quantiser, scales.get(number, [None, None]))
            if (pairs.unsound() & pairs.keep).any():
                raise GuardError(f"layer {number}: a quantised key or value is not finite")
        if not residual:
            return [pairs.masked(member.keep.gather(1, index)) for member in same]
        origins.append(pairs.origins.masked_fill(~pairs.keep, -1).cpu().numpy())
        recent[number] = right_aligned(pairs, counts, np.full_like(counts, residual))
        slots = torch.arange(index.shape[1], device=index.device)
        return [pairs.masked(slots < on(index.device, counts[:, None] - residual))]

    cache = SharedCache(members, tokens, stored)
    held = stacked(origins) if origins else np.zeros((len(numbers), architecture.heads, 0), int)
    counts = (held >= 0).sum(2)
    exact = still_exact(quantiser, np.stack([counts, counts]))
    cache.recent = recent
    cache.rounding = Rounding(
        quantiser=quantiser,
        numbers=numbers,
        rounds=np.isin(numbers, rounded),
        scales=tuple(_table([scales.get(n, [None, None])[kind] for n in numbers], architecture) for kind in (0, 1)),
        scale_bytes=sum(scale.nbytes for both in scales.values() for scale in both if scale is not None),
        position=cache.position,
        exact=exact,
        latest=_last(held, residual),
        starts=_group_starts(held, np.zeros_like(counts), counts - exact[0], quantiser.key_group),
    )
    return cache


def stacked(origins: Sequence[np.ndarray]) -> np.ndarray:
    """`[layer, head, slot]`, from layers of different lengths."""
    width = max(x.shape[1] for x in origins)
    return np.stack([np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=-1) for x in origins])


def _round(pairs: Pairs, counts: np.ndarray, quantiser: Quantiser, scales: list[Tensor | None]) -> Pairs:
    """`pairs` are compacted, so groups form over the survivors."""
    stops, found = counts - still_exact(quantiser, np.stack([counts, counts])), {}
    for kind, scale, stop in zip(KINDS, scales, stops, strict=True):
        x, longest = getattr(pairs, kind), int(stop.max())
        found[kind] = quantiser.read_back(x[:, :longest], kind, scale)
        if quantiser.residual:
            if stop.min() < longest:
                is_due = torch.arange(longest, device=x.device) < on(x.device, stop[:, None])
                found[kind] = torch.where(is_due[..., None], found[kind], x[:, :longest])
            found[kind] = torch.cat([found[kind], x[:, longest:]], 1)
    return replace(pairs, **found)


def _table(scales: list[Tensor | None], architecture: Architecture) -> Tensor | None:
    given = [scale for scale in scales if scale is not None]
    if not given:
        return None
    shape = torch.broadcast_shapes((architecture.heads, 1, 1), *(scale.shape for scale in given))
    one = given[0].new_ones(())
    return torch.stack([(one if x is None else x).to(one.device, torch.float32).expand(shape)[:, 0] for x in scales])


def _last(origins: np.ndarray, count: int) -> np.ndarray:
    ordered = np.sort(np.pad(origins, ((0, 0), (0, 0), (count, 0)), constant_values=-1), 2, kind="stable")
    return ordered[..., origins.shape[2] :].copy()


def _tagged(origins: np.ndarray) -> np.ndarray:
    """So that all layers and heads sort in one array."""
    layers, heads, _ = origins.shape
    return origins + (np.arange(layers * heads, dtype=np.int64).reshape(layers, heads, 1) << 32)


def _group_starts(origins: np.ndarray, first: np.ndarray, stop: np.ndarray, size: int) -> np.ndarray:
    """Of the groups that fill each head's slots from `first` to `stop`."""
    if size == 1:
        return np.zeros(0, np.int64)
    places = np.arange(origins.shape[2]) - first[..., None]
    return _tagged(origins)[(places >= 0) & (places < (stop - first)[..., None]) & (places % size == 0)]
