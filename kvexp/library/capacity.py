"""How much a batch may hold."""

from torch import nn

from kvexp.engine.memory import room_for_cache
from kvexp.models.model import Model

# Beyond these, a larger batch takes more memory and no less time.
MOST_SEQUENCES = {"cpu": 128, "mps": 128, "cuda": 1024}
CPU_CACHES_PER_WEIGHTS, LEAST_CPU_BYTES = 3, 2**30  # by then a step's time goes to the caches, not to the weights
# Of the memory that is free at the start: what is reserved for caches, and what they may outgrow that to.
RESERVED_SHARE, HELD_SHARE = 0.6, 0.8


class Capacity:
    """The limit on sequences halves when memory runs out, and doubles again once a batch has gone well."""

    def __init__(self, model: Model, batch_size: int | None, memory_share: float) -> None:
        room = room_for_cache(model) * memory_share
        self.most_reserved, self.most_held = room * RESERVED_SHARE, room * HELD_SHARE
        if model.device.type == "cpu" and batch_size is None:
            linears = (module for module in model.network.modules() if isinstance(module, nn.Linear))
            weights = sum(linear.in_features * linear.out_features for linear in linears) * model.dtype.itemsize
            self.most_reserved = min(self.most_reserved, max(LEAST_CPU_BYTES, CPU_CACHES_PER_WEIGHTS * weights))
        self.most_sequences = self._ceiling = batch_size or MOST_SEQUENCES.get(model.device.type, MOST_SEQUENCES["mps"])
        self._n_ended = 0  # since the limit changed
        self._patience = 1  # batches to end before it grows; longer after each attempt that failed
        self._has_grown = False

    def load(self, n_sequences: int, n_bytes: int) -> float:
        """1 is full."""
        return max(n_sequences / self.most_sequences, n_bytes / max(1, self.most_reserved))

    def shrink(self, n_sequences: int) -> None:
        self._patience *= 4 if self._has_grown else 1
        self.most_sequences, self._n_ended = max(1, min(n_sequences, self.most_sequences) // 2), 0
        self._has_grown = False

    def note_ended(self, n_sequences: int) -> None:
        self._n_ended += n_sequences
        if self.most_sequences < self._ceiling and self._n_ended >= self._patience * self.most_sequences:
            self._patience = 1 if self._has_grown else self._patience
            self.most_sequences, self._n_ended = min(self._ceiling, 2 * self.most_sequences), 0
            self._has_grown = True
