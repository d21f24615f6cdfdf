"""What each thing that a quantised cache holds would take, if it were packed."""

from dataclasses import dataclass

import numpy as np

from kvexp.engine.rounding import Rounding, Tally
from kvexp.models.model import Model
from kvexp.presses.quantisers.base import Quantiser


@dataclass(frozen=True, eq=False)
class Prices:
    quantiser: Quantiser
    each: np.ndarray  # [field of a tally, layer]
    scale_bytes: int

    @staticmethod
    def of(model: Model, quantiser: Quantiser, rounding: Rounding, pair_bytes: np.ndarray, share: float) -> "Prices":
        """`pair_bytes[layer]` is of an exact pair with its bias, of whose channels `share` are left."""
        head_dim, itemsize = model.architecture.head_dim, model.dtype.itemsize
        key_dim = max(0, round((2 * share - 1) * head_dim)) if quantiser.keeps_zero_channels else head_dim
        key, value = quantiser.nbytes("keys", key_dim), quantiser.nbytes("values", head_dim)
        bias = pair_bytes - share * 2 * head_dim * itemsize
        extras = key_dim * itemsize - key, head_dim * itemsize - value, quantiser.group_bytes(key_dim)
        pairs = np.where(rounding.rounds, key + value + bias, pair_bytes)
        return Prices(quantiser, np.stack([pairs, *(x * rounding.rounds for x in extras)]), rounding.scale_bytes)

    def most(self, tallies: list[Tally]) -> float:
        """The bytes of the largest."""
        return float((np.array(tallies) * self.each).sum((1, 2)).max()) + self.scale_bytes

    def while_growing(self, counts: np.ndarray, n_fed: int) -> list[Tally]:
        """The last few tallies on the way to `n_fed` more pairs a head: a cache shrinks when its keys are rounded."""
        steps = np.arange(max(0, n_fed - self.quantiser.residual), n_fed + 1)
        return list(map(Tally._make, zip(*Tally.of(self.quantiser, counts + steps[:, None, None]), strict=True)))
