"""The caches that a batch's sequences start from, each held once however many read it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvexp.engine.cache import Pairs
from kvexp.engine.pages import Choice, Pages, pack
from kvexp.engine.sequence import Sequence

READING_COST = 4  # fetching a pair takes about as long as this many readers' arithmetic on it
REPACK_BELOW = 0.85  # of the work that the pools were packed for
# A cache joins a pool if it has more than this share of its readers. On a CPU a call is cheap, and idle rows are not.
CPU_POOL_SHARE, GPU_POOL_SHARE = 0.75, 0.25


@dataclass(eq=False)
class Pool:
    """Caches with about as many readers each. One call serves a pool, and computes for the most that any has."""

    layers: dict[int, Pages]

    @cached_property
    def sizes(self) -> list[float]:
        """Each cache's bytes."""
        pages = self.layers.values()
        return sum(x.spans.sum(1) * (x.nbytes / max(1, len(x.keys))) for x in pages).tolist()  # type: ignore[union-attr]


class Reader(NamedTuple):
    pool: Pool
    cache: int
    index: int  # type: ignore[assignment]  # among that cache's readers


class Prefixes:
    def __init__(self, numbers: list[int], on_cpu: bool) -> None:
        self.numbers = numbers  # of the layers
        self.readers: dict[Sequence, Reader] = {}
        self._packed_work, self._pool_share = 0.0, CPU_POOL_SHARE if on_cpu else GPU_POOL_SHARE

    @property
    def nbytes(self) -> int:
        """Without the caches that have lost their readers, which go before anything is added."""
        return round(sum(pool.sizes[cache] for pool, cache in self._by_cache()))

    def add(self, sequences: list[Sequence]) -> None:
        """They can be fed after `repack`."""
        caches = {sequence.cache_key: sequence.shared for sequence in sequences}
        pools = {key: Pool({n: cache.layers[n] for n in self.numbers}) for key, cache in caches.items() if cache}
        for sequence in (*self.readers, *sequences):  # a cache that gains readers is not held twice
            if sequence.cache_key in pools:
                self.readers[sequence] = Reader(pools[sequence.cache_key], 0, sequence.member)

    def read(self, number: int, sequences: list[Sequence]) -> Pairs:
        """`[sequence and head, slot]`, for readers of one pool."""
        pools, caches, indices = zip(*(self.readers[sequence] for sequence in sequences), strict=True)
        return pools[0].layers[number].read(np.array(caches), np.array(indices))

    @property
    def is_wasteful(self) -> bool:
        return self._work() < REPACK_BELOW * self._packed_work

    def repack(self) -> None:
        """Layer by layer, so that the old pages and the new are never both whole."""
        classes: dict[float, dict[Pool, dict[int, list[Sequence]]]] = defaultdict(lambda: defaultdict(dict))
        by_cache, widths, width = self._by_cache(), {}, math.inf
        for count in sorted(map(len, by_cache.values()), reverse=True):
            widths[count] = width = width if count > self._pool_share * width else count
        for (pool, cache), sequences in sorted(by_cache.items(), key=lambda item: item[0][1]):
            classes[widths[len(sequences)]][pool][cache] = sequences
        plans = {Pool({}): self._plan(sources) for sources in classes.values()}
        for number in self.numbers:
            old = {pool: pool.layers.pop(number) for pool in {source for plan in plans.values() for source in plan}}
            for pool, plan in plans.items():
                pool.layers[number] = pack([Choice(old[source], *chosen) for source, chosen in plan.items()])
        for pool, sources in zip(plans, classes.values(), strict=True):
            for cache, sequences in enumerate(same for caches in sources.values() for same in caches.values()):
                self.readers |= {sequence: Reader(pool, cache, index) for index, sequence in enumerate(sequences)}
        self._packed_work = self._work()

    def _plan(self, sources: dict[Pool, dict[int, list[Sequence]]]) -> dict[Pool, tuple[np.ndarray, np.ndarray]]:
        """For each old pool, the caches and readers of a `Choice`. Readers with one mask need one bias."""
        every = [sequences for caches in sources.values() for sequences in caches.values()]
        alike = all(sequence.member == same[0].member for same in every for sequence in same)
        width = 1 if alike else max(map(len, every))
        return {
            pool: (
                np.array(list(caches)),
                np.array([np.resize([self.readers[s].index for s in same], width) for same in caches.values()]),
            )
            for pool, caches in sources.items()
        }

    def _by_cache(self) -> dict[tuple[Pool, int], list[Sequence]]:
        found = defaultdict(list)
        for sequence, reader in self.readers.items():
            found[reader.pool, reader.cache].append(sequence)
        return found

    def _work(self) -> float:
        return sum(pool.sizes[cache] * (len(same) + READING_COST) for (pool, cache), same in self._by_cache().items())
