"""Keeps one model busy: prefills the next context whenever the batch has room, and decodes otherwise."""

import gc
import logging
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from kvexp.engine import decode
from kvexp.engine.memory import free_bytes, is_out_of_memory
from kvexp.models.model import Model
from kvexp.models.prompts import Prompt, Prompter
from kvexp.models.source import Source, local_accelerator
from kvexp.runner.plan import Cell
from kvexp.runner.tasks import Job, Outcome
from kvexp.runner.unit import Request, Unit

log = logging.getLogger(__name__)

# No further context is opened once a kill would lose about this much work.
SECONDS_AT_RISK = 24.0
MEMORY_SHARE = 0.6  # of what is free at the start; the rest is for activations
# Beyond these, a larger batch takes more memory and no less time.
MOST_SEQUENCES = {"cpu": 64, "mps": 128, "cuda": 1024}


class LocalExecutor:
    def accelerator(self) -> str:
        return local_accelerator()

    def run(self, source: Source, cells: Sequence[Cell], jobs: Iterator[Job]) -> Iterator[list[Outcome]]:
        return Worker(source.load(), source.prompter, cells).run(jobs)

    def close(self) -> None:
        pass


class Worker:
    def __init__(self, model: Model, prompter: Prompter, cells: Sequence[Cell]) -> None:
        self.model, self.prompter = model, prompter
        self.cells = {cell.key: cell for cell in cells}
        sizes = [cell.settings.batch_size for cell in cells if cell.settings.batch_size]
        self.most_sequences = min(sizes, default=MOST_SEQUENCES[model.device.type])
        self.most_bytes = free_bytes(model.device) * MEMORY_SHARE
        shape = model.architecture
        self._token_bytes = 2 * len(shape.windows) * shape.heads * shape.head_dim * model.dtype.itemsize
        self._seconds_per_token = 0.0
        self._decoder = decode.Decoder(model)
        self._queue: deque[Unit] = deque()  # not prefilled yet
        self._open: list[Unit] = []
        self._bundles: deque[list[decode.Sequence]] = deque()  # of the newest open unit, not in the batch yet

    def run(self, jobs: Iterator[Job]) -> Iterator[list[Outcome]]:
        """A job is drawn only when the one before it has been prefilled."""
        while True:
            if not self._queue and (job := next(jobs, None)):
                self._queue.extend(self._units(job))
            if not (self._queue or self._open):
                return
            opening = bool(self._queue) and self._has_room_for(self._queue[0])
            try:
                with torch.no_grad():
                    outcomes = self._open_next() if opening else self._decode()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                outcomes = None  # recovery waits until the traceback has let go of its tensors
            if outcomes is None:
                outcomes = self._recover_opening() if opening else self._recover_decoding()
                gc.collect()
            if outcomes:
                yield outcomes

    def _units(self, job: Job) -> list[Unit]:
        prompts: dict[tuple, Prompt] = {}
        units: dict[tuple, Unit] = {}
        for task in job:
            cell = self.cells[task.cell_key]
            if (task.row.key, cell.style) not in prompts:
                prompts[task.row.key, cell.style] = self.prompter.build(task.row, cell.style)
            prompt = prompts[task.row.key, cell.style]
            long = self.model.architecture.is_long(prompt.length)
            key = prompt.context.tokens, prompt.n_prefix, prompt.n_question, prompt.suffix, long
            units.setdefault(key, Unit([], long)).requests.append(Request(task, cell, prompt))
        return list(units.values())

    def _has_room_for(self, unit: Unit) -> bool:
        if not self._open:
            return True
        if self._bundles or unit.alone or self._open[0].alone or unit.long != self._open[0].long:
            return False
        live = self._decoder.live
        n_sequences = len(live) + min(len(unit.requests), self.most_sequences // 2)
        at_risk = sum(other.seconds_at_risk for other in self._open) + self._seconds_per_token * unit.n_tokens
        # The context's cache and a compacted copy of it.
        needed = self._bytes(live) + 2 * unit.n_tokens * self._token_bytes
        fits = len(live) < self.most_sequences and n_sequences <= self.most_sequences and needed <= self.most_bytes
        return fits and at_risk <= SECONDS_AT_RISK

    def _bytes(self, sequences: list[decode.Sequence]) -> int:
        """What these would hold at most. Every tail is as long as the longest."""
        longest = max(len(sequence.question) + sequence.max_new_tokens for sequence in sequences)
        shared = {sequence.shared for sequence in sequences}
        return len(sequences) * longest * self._token_bytes + sum(cache.nbytes for cache in shared)

    def _open_next(self) -> list[Outcome]:
        unit = self._queue[0]
        n_tokens = unit.n_tokens
        if n_tokens * self._token_bytes > free_bytes(self.model.device) and self.model.device.type != "cuda":
            raise MemoryError  # the system would kill the process rather than refuse it the memory
        bundles, failures = unit.start(self.model, self.prompter)
        self._queue.popleft()
        self._seconds_per_token = unit.seconds / n_tokens
        self._bundles.extend(bundles)
        self._open += [unit] * bool(bundles)
        return failures

    def _decode(self) -> list[Outcome]:
        live, entering = self._decoder.live, list[decode.Sequence]()
        while self._bundles:
            batch = live + entering + self._bundles[0]
            if (live or entering) and (len(batch) > self.most_sequences or self._bytes(batch) > self.most_bytes):
                break
            entering += self._bundles.popleft()
        outcomes = []
        for sequence in self._decoder.admit(entering) if entering else self._decoder.step():
            unit = next(unit for unit in self._open if unit.owns(sequence))
            outcomes += unit.finish(sequence, self.model, self.prompter)
        self._open = [unit for unit in self._open if unit.is_running]
        return outcomes

    def _recover_opening(self) -> list[Outcome]:
        unit = self._queue[0]
        if self._open:
            unit.alone = True
            return []
        self._queue.popleft()
        cells = list(dict.fromkeys(request.cell for request in unit.requests))
        first = set(cells[: len(cells) // 2])
        return self._split(unit, [r for r in unit.requests if r.cell in first])

    def _recover_decoding(self) -> list[Outcome]:
        units, n_live = [unit for unit in self._open if unit.requests], len(self._decoder.live)
        self._decoder, self._open = decode.Decoder(self.model), []
        self._bundles.clear()
        smaller = max(1, min(n_live, self.most_sequences) // 2)
        if len(units) == 1 and (n_live <= 1 or smaller == self.most_sequences):
            return self._split(units[0], units[0].requests[: len(units[0].requests) // 2])
        log.info("Out of memory with %d sequences; going on with %d at most.", n_live, smaller)
        self.most_sequences = smaller
        self._queue.extendleft(Unit(unit.requests, unit.long, unit.alone) for unit in reversed(units))
        return []

    def _split(self, unit: Unit, first: list[Request]) -> list[Outcome]:
        """Retry `first` and the rest apart. With nothing left to split off, the unit cannot fit."""
        if not first:
            reason = f"out of memory on {self.model.device}, even alone, with a context of {unit.n_tokens} tokens"
            return [request.failure(reason) for request in unit.requests]
        taken = set(first)
        rest = [request for request in unit.requests if request not in taken]
        self._queue.extendleft(Unit(requests, unit.long, alone=True) for requests in (rest, first))
        return []
