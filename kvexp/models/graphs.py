"""Decoding passes as CUDA graphs: launching a layer's small kernels takes far longer than running them.

What lies between two attention calls is recorded. Attention itself runs as usual, so a recording serves any caches.
"""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvexp.models import seam

SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512)  # tokens; a pass is padded to the next
RECORD_AT = 2  # a size's second pass, so that the load-time check holds a recording against the stock model

Attend = Callable[[seam.Call], Tensor | None]


class Graphs:
    """For passes in which every token is a sequence, through a decoder without recurrent layers."""

    def __init__(self, decoder: Any) -> None:
        self._decoder, self._modules, self._weights = decoder, list(decoder.modules()), list(decoder.parameters())
        is_quantised = any(not weight.is_floating_point() or weight.itemsize == 1 for weight in self._weights)
        self._can_record = len({weight.device for weight in self._weights}) == 1 and not is_quantised
        self._addresses: list[int] = []
        self._uses = Counter[int]()
        self.recordings: dict[int, Recording] = {}  # by size

    def recording(self, n_tokens: int) -> "Recording | None":
        """None where the pass has to run as it is."""
        if not self._can_record or n_tokens > SIZES[-1] or seam.has_hooks(self._modules):
            return None
        if (addresses := [weight.data_ptr() for weight in self._weights]) != self._addresses:
            self._addresses, self.recordings = addresses, {}  # a borrowed network's owner has replaced a weight
        size = next(size for size in SIZES if size >= n_tokens)
        self._uses[size] += 1
        if size not in self.recordings and self._uses[size] >= RECORD_AT:
            with torch.inference_mode(False), torch.no_grad(), _aside(self._weights[0].device):
                self._record(size)
        return self.recordings.get(size)

    def _record(self, size: int) -> None:
        recording = Recording(self._decoder, size, self._weights[0].device)
        if recording.rehearse():
            # Only one runs at a time, so they share the memory of their temporaries.
            recording.record(next((other.graphs[0].pool() for other in self.recordings.values()), None))
            self.recordings[size] = recording
        else:
            self._can_record = False


class Recording:
    def __init__(self, decoder: Any, size: int, device: torch.device) -> None:
        self._decoder = decoder
        self._inputs, self._positions = torch.zeros(2, size, 1, dtype=torch.long, device=device)
        self._attended: dict[torch.Size, Tensor] = {}  # where the next graph reads the attention output
        self._calls: list[seam.Call] = []
        self.graphs: list[torch.cuda.CUDAGraph] = []  # one before each call, and one after the last

    def rehearse(self) -> bool:
        """Lets the libraries set themselves up. False if the network waits for the device, as some experts do."""

        def attend(call: seam.Call) -> Tensor:
            return self._attended.setdefault(call.query.shape, call.query.new_zeros(call.query.shape))

        try:
            with _waiting_refused():
                self._run(attend)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return False
        return True

    def record(self, pool: Any) -> None:
        def begin() -> None:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self.graphs[0].pool() if self.graphs else pool, capture_error_mode="thread_local")
            self.graphs.append(graph)

        def attend(call: seam.Call) -> Tensor:
            self.graphs[-1].capture_end()
            self._calls.append(call._replace(options={}))
            begin()
            return self._attended[call.query.shape]

        with _without_collection():
            begin()
            try:
                self._hidden = self._run(attend)
            finally:
                self.graphs[-1].capture_end()

    def replay(self, inputs: Tensor, positions: Tensor, attend: Attend) -> Tensor | None:
        """The next replay of any size overwrites what `attend` is given."""
        n_tokens = len(inputs)
        self._inputs[:n_tokens], self._positions[:n_tokens] = inputs, positions
        for graph, call in zip(self.graphs, self._calls, strict=False):
            graph.replay()
            query, key, value, hidden = (x[:n_tokens] for x in (call.query, call.key, call.value, call.hidden))
            output = attend(seam.Call(call.module, query, key, value, hidden, call.options))
            if output is None:
                return None
            self._attended[call.query.shape][:n_tokens] = output
        self.graphs[-1].replay()
        return self._hidden[:n_tokens].clone()

    def _run(self, attend: Attend) -> Any:
        return seam.run(self._decoder, self._inputs, self._positions, attend, seam.States([], []))


@cache  # cuBLAS keeps a workspace for each stream
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """The default stream cannot be recorded."""
    torch.accelerator.synchronize(device)
    try:
        with torch.cuda.stream(_side_stream(device)):
            yield
    finally:
        torch.accelerator.synchronize(device)


@contextmanager
def _waiting_refused() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing another model's graphs would spoil a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
