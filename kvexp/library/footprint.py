"""What a policy kept of one context, and the one place that counts its bytes."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kvexp.engine.cache import Cache
from kvexp.engine.rounding import Rounding, Tally
from kvexp.engine.sequence import Sequence
from kvexp.library.prices import Prices
from kvexp.models.model import Model
from kvexp.presses.compression import Compression
from kvexp.presses.quantisers.base import Quantiser


@dataclass(frozen=True, eq=False, kw_only=True)
class Footprint:
    """On the CPU, and with no hold on the cache."""

    model: Model
    keep: Tensor  # [layer, head, context token]
    counts: Tensor  # [layer, head], with pairs that are not the context's
    pair_bytes: Tensor  # [layer], of one kept pair
    n_seen: int  # tokens that an uncompressed cache would hold
    floors: Counter[str]
    demoted: Tensor | None
    pair_share: float  # of each pair's channels
    prefill_pairs: int | None  # the most that a chunked prefill held
    later: Tensor | int = 0  # [layer], of `counts`: pairs that came after the press, and are whole and without a bias
    prices: Prices | None = None  # of a quantised cache
    tally: Tally | None = None

    @staticmethod
    def of(model: Model, compression: Compression) -> "Footprint":
        return Footprint(
            model=model,
            keep=compression.keep.cpu(),
            counts=compression.counts.cpu(),
            pair_bytes=_pair_bytes(model, compression.cache, compression.pair_share),
            n_seen=compression.keep.shape[2],
            floors=compression.floors,
            demoted=None if compression.demoted is None else compression.demoted.cpu(),
            pair_share=compression.pair_share,
            prefill_pairs=compression.peak_pairs,
        )

    def quantised(self, quantiser: Quantiser, rounding: Rounding) -> "Footprint":
        prices = Prices.of(self.model, quantiser, rounding, self.pair_bytes.numpy(), self.pair_share)
        return replace(self, prices=prices, tally=Tally.of(quantiser, self.counts.numpy()))

    @property
    def achieved_ratio(self) -> float:
        possible = self.counts.numel() * self.n_seen
        held = self.pair_share * self.counts.sum(1).double() + (1 - self.pair_share) * self.later
        return 1 - float(held.sum()) / possible if possible else 0.0

    @cached_property
    def share(self) -> Tensor:
        """`[layer, token]`: the share of heads that keep it."""
        return self.keep.sum(1, dtype=torch.float32) / self.keep.shape[1]

    @cached_property
    def nbytes(self) -> int:
        return self._bytes(self.counts.sum(1), [self.tally] if self.tally else [], self.n_seen)

    @property
    def full_bytes(self) -> int:
        """Of an uncompressed 16-bit cache of the same tokens."""
        return self.model.architecture.cache_bytes(self.n_seen, 2)

    @property
    def covered_bytes(self) -> int:
        """The part of `full_bytes` that a ratio acts on."""
        return self.model.architecture.cache_bytes(self.n_seen, 2, self.model.architecture.compressible)

    def peak_bytes(self, sequence: Sequence, n_fed: int) -> int:
        """The most that was held from the prefill until `sequence` had been fed so many tokens."""
        pairs, tallies = (self.counts + n_fed).sum(1), sequence.tallies
        if sequence.evictor is not None:
            pairs = torch.full(pairs.shape, sequence.peak_pairs / len(pairs), dtype=torch.float64)
        elif self.prices:
            tallies = self.prices.while_growing(self.counts.numpy(), n_fed)
        architecture, itemsize = self.model.architecture, self.model.dtype.itemsize
        prefill = architecture.cache_bytes(self.n_seen, itemsize)
        if self.prefill_pairs is not None:
            prefill -= (self.counts.numel() * self.n_seen - self.prefill_pairs) * 2 * architecture.head_dim * itemsize
        return max(prefill, self._bytes(pairs, tallies, self.n_seen + n_fed))

    def after(self, sequence: Sequence, n_fed: int, floors: Counter[str]) -> "Footprint":
        """When its evictor has gone on for `n_fed` more tokens."""
        keep, kept = torch.zeros_like(self.keep), sequence.kept
        for layer, origins in enumerate(kept):
            heads, slots = ((origins >= 0) & (origins < keep.shape[2])).nonzero().T
            keep[layer, heads, origins[heads, slots]] = True
        counts = torch.stack([(origins >= 0).sum(1) for origins in kept])
        held = replace(self, keep=keep, counts=counts, tally=sequence.tallies[-1] if self.prices else None)
        later = torch.stack([(origins >= sequence.start).sum() for origins in kept]).double()
        return replace(held, later=later, n_seen=self.n_seen + n_fed, floors=self.floors + floors)

    def _bytes(self, pairs: Tensor, tallies: list[Tally], n_tokens: int) -> int:
        """With `pairs[layer]` in the compressible layers, or the largest of a quantised cache's `tallies`."""
        architecture, itemsize = self.model.architecture, self.model.dtype.itemsize
        others = [number for number in range(len(architecture.layers)) if number not in architecture.compressible]
        pressed = pairs.minimum(self.counts.sum(1) - self.later)
        exact = pressed * self.pair_bytes + (pairs - pressed) * 2 * architecture.head_dim * itemsize
        compressible = self.prices.most(tallies) if self.prices else float(exact.sum())
        return round(compressible) + architecture.cache_bytes(n_tokens, itemsize, others)


def _pair_bytes(model: Model, cache: Cache, share: float) -> Tensor:
    layers = (cache.layers[number] for number in model.architecture.compressible)
    sizes = [
        share * sum(x.shape[2] * x.itemsize for x in (pairs.keys, pairs.values))
        + (0 if pairs.bias is None else pairs.bias.itemsize)
        for pairs in layers
    ]
    return torch.tensor(sizes, dtype=torch.float64)
