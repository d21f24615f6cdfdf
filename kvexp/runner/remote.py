"""A worker in a process of its own. It asks for each job when it has room, and reports outcomes as they finish."""

import logging
import os
import pickle
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue

import torch

from kvexp.engine.check import load_checked
from kvexp.errors import KvexpError
from kvexp.runner.tasks import Job, Outcome
from kvexp.runner.worker import Worker
from kvexp.sources import Code

# None asks for a job.
Report = list[Outcome] | logging.LogRecord | Exception | None


@dataclass(frozen=True, kw_only=True)
class Briefing:
    folder: Path  # the driver's working folder
    code: Sequence[Code]
    work: bytes  # the source and the cells, pickled: they can be read only once `code` can be imported
    threads: int | None  # None leaves the number that the scheduler set
    memory_share: float  # of the machine's, for a worker without a GPU of its own


class RemoteWorker:
    """Computes in a thread, so that it does not stand still while the driver stores its outcomes."""

    def __init__(self, briefing: Briefing) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._reports: SimpleQueue[Report] = SimpleQueue()
        threading.Thread(target=self._work, args=[briefing], daemon=True).start()

    def listen(self) -> Report:
        return self._reports.get()

    def answer(self, job: Job | None) -> Report:
        self._jobs.put(job)
        return self.listen()

    def _ask(self) -> Job | None:
        self._reports.put(None)
        return self._jobs.get()

    def _work(self, briefing: Briefing) -> None:
        log = logging.getLogger("kvexp")
        log.handlers, log.propagate = [QueueHandler(self._reports)], False
        log.setLevel(logging.INFO)
        try:
            if briefing.folder.is_dir():
                os.chdir(briefing.folder)
            if briefing.threads:
                torch.set_num_threads(briefing.threads)
            install(briefing.code)
            source, cells = pickle.loads(briefing.work)
            worker = Worker(load_checked(source), source.prompter, cells, briefing.memory_share)
            while True:
                for outcomes in worker.run(iter(self._ask, None)):
                    self._reports.put(outcomes)
        except KvexpError as error:
            self._reports.put(error)
        except BaseException:  # a CUDA fault, say: this process is of no further use, but a new one may be
            self._reports.put(RuntimeError(traceback.format_exc()))


def install(code: Sequence[Code]) -> None:
    """Make a user's modules importable: from a copy, if this machine lacks them or they were edited since."""
    copies: dict[Path, dict[str, bytes]] = {}
    for root, files in code:
        copies.setdefault(root, {}).update(files)
    for root, files in copies.items():
        if all((root / name).is_file() and (root / name).read_bytes() == text for name, text in files.items()):
            sys.path.append(str(root))
            continue
        copy = Path(tempfile.mkdtemp(prefix="kvexp-code-"))
        for name, text in files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(text)
        sys.path.insert(0, str(copy))
