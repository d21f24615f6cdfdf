"""One cell's cache: keys and values, often shared with other cells, and a mask of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvexp.models.seam import State


def take(x: Tensor, index: Tensor) -> Tensor:
    """Rows `index[head, n]` of `x[head, token, ...]`."""
    offsets = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, (index + offsets).flatten()).unflatten(0, index.shape)


def kept_first(keep: Tensor, length: int) -> Tensor:
    """`[head, length]`: each head's kept slots in order, then as many of the others as it takes."""
    return keep.byte().argsort(dim=-1, descending=True, stable=True)[..., :length]


@dataclass(frozen=True, eq=False)
class Pairs:
    """One layer. Slots are in time order."""

    keys: Tensor  # [head, slot, channel]
    values: Tensor
    keep: Tensor  # [head, slot]
    positions: Tensor  # [head, slot], as the keys are rotated
    origins: Tensor  # [head, slot], the positions that the tokens entered at
    bias: Tensor | None = None  # [head, slot], added to the logits of these keys

    @staticmethod
    def whole(keys: Tensor, values: Tensor, start: int = 0) -> "Pairs":
        positions = torch.arange(start, start + keys.shape[1], device=keys.device).expand(keys.shape[:2])
        return Pairs(
            keys,
            values,
            torch.ones(1, dtype=torch.bool, device=keys.device).expand(keys.shape[:2]),
            positions,
            positions,
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Pairs":
        """With one change to the heads or slots of every tensor."""
        return replace(self, **{name: change(x) for name, x in vars(self).items() if x is not None})

    def masked(self, keep: Tensor) -> "Pairs":
        return replace(self, keep=keep.to(self.keys.device))

    def unsound(self) -> Tensor:
        """`[head, slot]`: where a key or value is NaN or infinite."""
        return ~(self.keys.sum(-1, dtype=torch.float32) + self.values.sum(-1, dtype=torch.float32)).isfinite()

    def followed_by(self, later: "Pairs") -> "Pairs":
        return Pairs.stacked([self, later], 1)

    @staticmethod
    def stacked(every: list["Pairs"], axis: int = 0) -> "Pairs":
        def part(pairs: Pairs, name: str) -> Tensor:
            x = getattr(pairs, name)
            return pairs.keys.new_zeros(pairs.keep.shape) if x is None else x

        names = {name for pairs in every for name, x in vars(pairs).items() if x is not None}
        return Pairs(**{name: torch.cat([part(pairs, name) for pairs in every], axis) for name in names})

    def last(self, count: int) -> "Pairs":
        return self.map(lambda x: x[:, max(0, x.shape[1] - count) :].contiguous())

    def compacted(self) -> "Pairs":
        """Without the slots that no head needs. A head that keeps fewer ends in masked ones."""
        counts = self.keep.sum(1).tolist()
        if min(counts) == self.keep.shape[1]:
            return self
        index = kept_first(self.keep, max(counts))
        return self.map(lambda x: take(x, index))


@dataclass(frozen=True, eq=False)
class Cache:
    # Every layer of the model. A sliding one holds only what it can still see; a shared or recurrent one, no pairs.
    layers: tuple[Pairs, ...]
    position: int  # of the next token
    state: State = field(default_factory=dict)  # of the recurrent layers

    def replacing(self, layers: dict[int, Pairs]) -> "Cache":
        return replace(self, layers=tuple(layers.get(number, pairs) for number, pairs in enumerate(self.layers)))

    def followed_by(self, later: "Cache", windows: tuple[int | None, ...]) -> "Cache":
        joined = (pairs.followed_by(more) for pairs, more in zip(self.layers, later.layers, strict=True))
        layers = (pairs if w is None else pairs.last(w - 1) for pairs, w in zip(joined, windows, strict=True))
        return replace(later, layers=tuple(layers))
