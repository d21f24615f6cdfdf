"""One sequence's cache, for a press that evicts while it decodes."""

from dataclasses import dataclass

from torch import Tensor

from kvexp.engine.batch import Batch
from kvexp.engine.cache import Cache, Pairs
from kvexp.engine.shared import SharedCache


@dataclass(frozen=True)
class CacheEditor:
    batch: Batch
    slot: int

    def read(self) -> Cache:
        """The shared pairs and the sequence's tail, as one cache. It is a copy, so ask only when it is needed."""
        seat, batch = self.batch.seats[self.slot], self.batch
        tails = batch.tails.read(self.slot, seat.length)
        later = [Pairs.whole(keys, values, seat.shared.position) for keys, values in tails]
        return seat.shared.member(seat.member).followed_by(later, batch.model.architecture.windows)

    def write(self, cache: Cache) -> None:
        seat = self.batch.seats[self.slot]
        seat.shared, seat.member, seat.length = SharedCache([cache], editable=True), 0, 0
        seat.has_own_cache = True

    def hide(self, start: int, evicted: dict[int, Tensor]) -> None:
        """Mask tokens without a copy. `evicted[layer]` is `[head, token]`, for those that entered from `start` on."""
        seat = self.batch.seats[self.slot]
        if not seat.has_own_cache or start + next(iter(evicted.values())).shape[1] > seat.shared.position:
            self.write(self.read())
        for number, mask in evicted.items():
            seat.shared.hide(number, start, mask)
