"""Several sequences' caches at once, for a press that evicts while it decodes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvexp.engine.attention import hidden_logit
from kvexp.engine.batch import CacheGroup
from kvexp.engine.cache import Pairs
from kvexp.engine.pages import on
from kvexp.engine.sequence import Sequence
from kvexp.models.model import QKV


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
        found = defaultdict(list)
        for index, (sequence, key) in enumerate(zip(self.sequences, keys, strict=True)):
            reader = self.group.prefixes.readers.get(sequence)
            if key is not None:
                found[key, reader and reader.pool].append(index)
        return [(same, CacheEditor(self.group, [self.sequences[i] for i in same])) for same in found.values()]

    def rewrite(self, edit: Callable[[int, Pairs], Pairs]) -> None:
        """Give each sequence a cache of its own: `edit(layer, compacted pairs)`. If that raises, nothing changes."""
        layers, counts = {}, []
        for number in self.group.prefixes.numbers:
            pairs = self._read(number).compacted()
            layers[number] = edit(number, pairs).compacted()
            counts.append([pairs.keep.sum(1), layers[number].keep.sum(1)])
        before, after = self._by_sequence(counts)
        self._note_peaks(before)
        self.group.plan = None
        self.group.tails.write(layers, dict(zip(self.sequences, after.max(1).tolist(), strict=True)))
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

    def record(self) -> None:
        """Note in the sequences what they hold at their end."""
        kept = [
            pairs.origins.masked_fill(~pairs.keep, -1).cpu() for pairs in map(self._read, self.group.prefixes.numbers)
        ]
        self._note_peaks(*self._by_sequence([[(origins >= 0).sum(1)] for origins in kept]))
        for index, sequence in enumerate(self.sequences):
            sequence.kept = [origins.unflatten(0, (len(self.sequences), -1))[index] for origins in kept]

    def _read(self, number: int) -> Pairs:
        tails = self.group.tails.read(number, self.sequences)
        if self.sequences[0] not in self.group.prefixes.readers:
            return tails
        return self.group.prefixes.read(number, self.sequences).followed_by(tails)

    def _by_sequence(self, counts: list[list[Tensor]]) -> np.ndarray:
        """From `[layer][which][sequence and head]` to `[which, sequence, layer and head]`, in one transfer."""
        device = counts[0][0].device
        stacked = torch.stack([torch.stack(layer).to(device) for layer in counts], -1).cpu().numpy()
        return stacked.reshape(len(stacked), len(self.sequences), -1)

    def _note_peaks(self, counts: np.ndarray) -> None:
        for sequence, held in zip(self.sequences, counts.sum(1).tolist(), strict=True):
            sequence.peak_pairs = max(sequence.peak_pairs, held)
