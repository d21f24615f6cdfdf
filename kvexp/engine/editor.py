"""Several sequences' caches at once, for a press that evicts while it decodes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.attention import hidden_logit
from kvexp.engine.batch import CacheGroup
from kvexp.engine.cache import Pairs
from kvexp.engine.pages import on
from kvexp.engine.rounding import Rounding, right_aligned, stacked
from kvexp.engine.sequence import Sequence
from kvexp.models.model import QKV

MOST_SLOTS = 2**15  # edited at once; an edit copies a shared cache for each of its readers


class Fed(NamedTuple):
    """What a pass fed to some sequences."""

    qkvs: dict[int, QKV]  # by layer; of the whole pass, in which every token is a sequence
    rows: list[range]  # each sequence's tokens there


@dataclass(frozen=True)
class CacheEditor:
    """Over the compressible layers. Pairs are `[sequence and head, slot]`."""

    group: CacheGroup
    sequences: list[Sequence]

    def split(self, keys: Iterable[Hashable]) -> list[tuple[list[int], "CacheEditor"]]:
        """The sequences that have equal keys and can be rewritten together, with their indices. None skips one."""
        found, slots = defaultdict(list), Counter[Hashable]()
        for index, (sequence, key) in enumerate(zip(self.sequences, keys, strict=True)):
            reader = self.group.prefixes.readers.get(sequence)
            if key is not None:
                kind = key, reader and reader.pool
                found[kind, slots[kind] // MOST_SLOTS].append(index)
                slots[kind] += self.group.tails.lengths[sequence] + (sequence.start if reader else 0)
        return [(same, CacheEditor(self.group, [self.sequences[i] for i in same])) for same in found.values()]

    def rewrite(self, edit: Callable[[int, Pairs], Pairs]) -> None:
        """Give each sequence a cache of its own: `edit(layer, compacted pairs)`. If that raises, nothing changes."""
        layers, counts, origins, roundings = {}, [], [], self._roundings()
        for number in self.group.prefixes.numbers:
            pairs = self._read(number).compacted()
            layers[number] = self._stored(number, pairs, edit(number, pairs), roundings).compacted()
            counts.append([pairs.keep.sum(1), layers[number].keep.sum(1)])
            origins += [_origins(pairs), _origins(layers[number])] if roundings else []
        before, after = self._by_sequence(counts)
        self._note_peaks(before)
        lengths = after.max(1)
        if roundings:
            self._tally(origins[::2], roundings)
            for index, kept in self._own(origins[1::2], roundings).items():
                self.sequences[index].rounding = roundings[index].keeping(kept)
            layers, lengths = self._aligned(layers, after, roundings)
        self.group.plan = None
        self.group.tails.write(layers, dict(zip(self.sequences, lengths.tolist(), strict=True)))
        for sequence in self.sequences:
            self.group.prefixes.readers.pop(sequence, None)

    def hide(self, starts: list[int], evicted: Tensor) -> None:
        """Mask pairs without a copy. `evicted[layer, sequence, head, token]` counts from `starts[sequence]`."""
        tails = self.group.tails
        for _, caches in self.split(s in self.group.prefixes.readers or None for s in self.sequences):
            caches.rewrite(lambda _, pairs: pairs)
        pages, owners = tails.pages_of(self.sequences)
        device, length = pages.device, tails.page_length
        ranks = np.array([rank for sequence in self.sequences for rank in tails.tables[sequence]])
        filled = np.array([tails.lengths[sequence] for sequence in self.sequences])[owners] - ranks * length
        places = tails.labels[:, pages, :, :, 1] - on(device, np.array(starts)[owners] - 1)[:, None, None]
        hit = pad(evicted.to(device), (1, 1))[:, on(device, owners)].gather(3, places.clamp_(0, evicted.shape[3] + 1))
        hit &= on(device, np.arange(length) < filled[:, None])[:, None]
        tails.bias[:, pages] = tails.bias[:, pages].masked_fill_(hit, hidden_logit(tails.bias.dtype))
        tails.biased.update(self.sequences)
        # A residual has no gaps.
        ends = np.array(starts) + evicted.shape[3]
        for _, caches in self.split(
            _reaches_residual(*both) or None for both in zip(self.sequences, ends.tolist(), strict=True)
        ):
            caches.rewrite(lambda _, pairs: pairs)

    def record(self) -> None:
        """Note in the sequences what they hold at their end."""
        kept = [_origins(self._read(number)) for number in self.group.prefixes.numbers]
        self._tally(kept, self._roundings())
        self._note_peaks(*self._by_sequence([[(origins >= 0).sum(1)] for origins in kept]))
        for index, sequence in enumerate(self.sequences):
            sequence.kept = [origins.unflatten(0, (len(self.sequences), -1))[index] for origins in kept]

    def _read(self, number: int) -> Pairs:
        tails = self.group.tails.read(number, self.sequences)
        if self.sequences[0] not in self.group.prefixes.readers:
            return tails
        return self.group.prefixes.read(number, self.sequences).followed_by(tails)

    def _roundings(self) -> dict[int, Rounding]:
        """Of the quantised sequences, by index."""
        return {index: s.rounding.at(s.position) for index, s in enumerate(self.sequences) if s.rounding}

    def _stored(self, number: int, before: Pairs, after: Pairs, roundings: dict[int, Rounding]) -> Pairs:
        if after.values is before.values or not roundings:
            return after
        values, heads = after.values.clone(), self.group.layer.heads
        for index, rounding in roundings.items():
            own = slice(index * heads, (index + 1) * heads)
            values[own] = rounding.merged(number, *(pairs.map(itemgetter(own)) for pairs in (before, after)))
        return replace(after, values=values)

    def _aligned(
        self, layers: dict[int, Pairs], counts: np.ndarray, roundings: dict[int, Rounding]
    ) -> tuple[dict[int, Pairs], np.ndarray]:
        """So that all heads of a sequence with a residual end together. Also gives the tails' lengths."""
        residuals = np.zeros(len(counts), int)
        residuals[list(roundings)] = [rounding.quantiser.residual for rounding in roundings.values()]
        lengths = np.maximum(counts.max(1), residuals)
        ends = np.where(residuals[:, None] > 0, lengths[:, None], counts)
        if (ends == counts).all():
            return layers, lengths
        by_layer = (x.reshape(-1, len(layers)).T for x in (counts, ends))
        return {n: right_aligned(layers[n], *both) for n, *both in zip(layers, *by_layer, strict=True)}, lengths

    def _own(self, origins: list[Tensor], roundings: dict[int, Rounding]) -> dict[int, np.ndarray]:
        """Each quantised sequence's `[layer, head, slot]`."""
        split = np.split(stacked([x.numpy() for x in origins]), len(self.sequences), 1) if roundings else []
        return {index: split[index] for index in roundings}

    def _tally(self, origins: list[Tensor], roundings: dict[int, Rounding]) -> None:
        for index, held in self._own(origins, roundings).items():
            self.sequences[index].tallies.append(roundings[index].keeping(held).tally((held >= 0).sum((1, 2))))

    def _by_sequence(self, counts: list[list[Tensor]]) -> np.ndarray:
        """From `[layer][which][sequence and head]` to `[which, sequence, head and layer]`, in one transfer."""
        device = counts[0][0].device
        every = torch.stack([torch.stack(layer).to(device) for layer in counts], -1).cpu().numpy()
        return every.reshape(len(every), len(self.sequences), -1)

    def _note_peaks(self, counts: np.ndarray) -> None:
        for sequence, held in zip(self.sequences, counts.sum(1).tolist(), strict=True):
            sequence.peak_pairs = max(sequence.peak_pairs, held)


def _origins(pairs: Pairs) -> Tensor:
    return pairs.origins.masked_fill(~pairs.keep, -1).cpu()


def _reaches_residual(sequence: Sequence, end: int) -> bool:
    """Whether a pair from before position `end` may be exact."""
    rounding = sequence.rounding
    return bool(rounding and rounding.quantiser.residual and rounding.at(sequence.position).marks.min() < end)
