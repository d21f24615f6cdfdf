"""The pairs that each sequence of a batch has added since its shared cache: its question and its answer so far."""

from torch import Tensor

GROWTH = 16  # tokens; also what CUDA's fused attention wants rows aligned to


class Tails:
    def __init__(self, n_layers: int) -> None:
        self._layers: list[Tensor | None] = [None] * n_layers  # [key or value, slot, head, token, channel]

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self._layers if store is not None)

    def write(
        self, number: int, slots: slice, where: tuple[Tensor, Tensor], length: int, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Put `[slot, head, token, channel]` at the slots and offsets `where`; return the first `length` of `slots`."""
        store = self._layers[number]
        if store is None or store.shape[1] < slots.stop or store.shape[3] < length:
            store = self._layers[number] = _resized(store, keys, slots.stop, length)
        at_slots, at_offsets = (index.to(keys.device) for index in where)
        store[0, at_slots, :, at_offsets] = keys.transpose(1, 2)
        store[1, at_slots, :, at_offsets] = values.transpose(1, 2)
        return store[0, slots, :, :length].flatten(0, 1), store[1, slots, :, :length].flatten(0, 1)

    def read(self, slot: int, length: int) -> list[Tensor]:
        """`[key or value, head, token, channel]` for each layer."""
        return [store[:, slot, :, :length] for store in self._layers if store is not None]

    def move(self, source: int, target: int, length: int) -> None:
        for store in self._layers:
            if store is not None:
                store[:, target, :, :length] = store[:, source, :, :length]

    def clear(self, slot: int) -> None:
        """Masking hides what a sequence leaves behind, unless that is NaN."""
        for store in self._layers:
            if store is not None:
                store[:, slot] = 0


def _resized(old: Tensor | None, like: Tensor, n_slots: int, length: int) -> Tensor:
    """Holds `n_slots` exactly: a pass always includes the last slot in use, so the rest is free to go."""
    if old is not None:
        length = old.shape[3] if old.shape[3] >= length else max(length + GROWTH, old.shape[3] * 5 // 4)
    new = like.new_zeros(2, n_slots, like.shape[1], length + -length % GROWTH, like.shape[3])
    if old is not None:
        new[:, : old.shape[1], :, : old.shape[3]] = old[:, :n_slots]
    return new
