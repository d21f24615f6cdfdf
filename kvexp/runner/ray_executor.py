"""Workers on Ray, one for each GPU. Each takes whole contexts, and only the driver writes."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from typing import Any

import torch

from kvexp.config import ExecutorSettings
from kvexp.errors import KvexpError
from kvexp.models.source import Source
from kvexp.presses.identity import users_code
from kvexp.runner.cells import Cell
from kvexp.runner.ledger import Ledger
from kvexp.runner.ray_session import ray_session, require_ray
from kvexp.runner.remote import Briefing, RemoteWorker
from kvexp.runner.tasks import Job, Outcome

log = logging.getLogger(__name__)

CORES_PER_WORKER = 4  # unless `workers` is set
SILENT_SECONDS = 120  # before saying that no worker has started


class RayExecutor:
    """Starts Ray only when there is something to compute."""

    def __init__(self, settings: ExecutorSettings) -> None:
        require_ray(settings.address)
        self.settings = settings
        self._stack = ExitStack()
        self._resources: dict[str, float] | None = None

    def accelerator(self) -> str:
        has_gpu = self._cluster().get("GPU") if self.settings.address else torch.cuda.is_available()
        return "cuda" if has_gpu else "cpu"

    def run(self, source: Source, cells: Sequence[Cell], jobs: Iterator[Job]) -> Iterator[list[Outcome]]:
        on_gpu = source.settings.device != "cpu"
        n_workers, needs = self._on_gpus(source) if on_gpu else self._on_cores()
        if needs["num_gpus"] > 1 and source.settings.device_map is None:
            source = copy(source)
            source.settings = source.settings.model_copy(update={"device_map": "auto"})

        from ray import cloudpickle

        cores = needs["num_cpus"]
        briefing = Briefing(
            folder=Path.cwd(),
            code=[code for cell in cells for code in users_code(cell.press)],
            work=cloudpickle.dumps((source, cells)),
            threads=max(1, int(cores)),
            memory_share=1.0 if on_gpu else 1 / n_workers,
        )
        log.info("Starting %d worker%s on Ray.", n_workers, "s" * (n_workers > 1))
        team = _Team(briefing, needs, Ledger(jobs))
        self._stack.callback(team.dismiss)
        yield from team.run(n_workers)
        team.dismiss()

    def close(self) -> None:
        self._stack.close()

    def _cluster(self) -> dict[str, float]:
        if self._resources is None:
            self._stack.enter_context(ray_session(self.settings.address))
            import ray

            self._resources = ray.cluster_resources()
        return self._resources

    def _on_gpus(self, source: Source) -> tuple[int, dict[str, float]]:
        if source.settings.device != "cuda":
            raise KvexpError(f"model.device={source.settings.device}: Ray gives each worker its GPUs, so leave it auto")
        each, gpus = self.settings.gpus_per_worker, int(self._cluster().get("GPU", 0))
        n_workers = self.settings.workers or max(1, gpus // each)
        if n_workers * each > gpus and not self.settings.address:  # a cluster may grow
            raise KvexpError(f"{n_workers} workers with {each} GPUs each need more than this machine's {gpus}")
        return n_workers, {"num_gpus": each, "num_cpus": 0}

    def _on_cores(self) -> tuple[int, dict[str, float]]:
        self._cluster()
        import ray

        cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        n_workers = self.settings.workers or max(1, sum(count // CORES_PER_WORKER for count in cores))
        # The most cores with which all the workers fit; none are reserved where they outnumber the cores.
        fitting = (each for each in range(1, max(cores) + 1) if sum(count // each for count in cores) >= n_workers)
        return n_workers, {"num_gpus": 0, "num_cpus": max(fitting, default=0)}


class _Team:
    """The workers of one model, by number. Each has one call open, or waits for a job."""

    def __init__(self, briefing: Briefing, needs: dict[str, float], ledger: Ledger) -> None:
        import ray

        self._ray, self._briefing, self._ledger = ray, briefing, ledger
        self._class: Any = ray.remote(**needs)(RemoteWorker)  # type: ignore[call-overload]
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}
        self._asking: list[int] = []

    def run(self, n_workers: int) -> Iterator[list[Outcome]]:
        for number in range(n_workers):
            self._start(number)
        patience: float | None = SILENT_SECONDS
        while not self._ledger.is_done:
            ready, _ = self._ray.wait(list(self._calls), timeout=patience)
            patience = None
            if not ready:
                log.info("No worker is ready yet: they are loading the model, or waiting for room on the cluster.")
            for call in ready:
                if outcomes := self._hear(self._calls.pop(call), call):
                    yield outcomes
            self._asking = [number for number in self._asking if not self._answer(number)]

    def dismiss(self) -> None:
        while self._actors:
            self._ray.kill(self._actors.popitem()[1])

    def _start(self, number: int) -> None:
        self._actors[number] = self._class.remote(self._briefing)
        self._calls[self._actors[number].listen.remote()] = number

    def _answer(self, number: int) -> bool:
        """An idle worker is kept waiting while there is no job: another's death may yet bring one."""
        job = self._ledger.lend(number)
        if job is None and not self._ledger.is_busy(number):
            return False
        self._calls[self._actors[number].answer.remote(job)] = number
        return True

    def _hear(self, number: int, call: Any) -> list[Outcome]:
        try:
            report = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            report = error
        if isinstance(report, KvexpError):
            raise report
        if isinstance(report, Exception):
            return self._replace(number, report)
        if report is None:
            self._asking.append(number)
            return []
        self._calls[self._actors[number].listen.remote()] = number
        if isinstance(report, logging.LogRecord):
            logging.getLogger(report.name).handle(report)
            return []
        self._ledger.settle(number, report)
        return report

    def _replace(self, number: int, error: Exception) -> list[Outcome]:
        self._ray.kill(self._actors.pop(number))
        cause = _cause(error)
        failures = self._ledger.bury(number, cause)
        log.warning("Worker %d died (%s). Another takes over its rows.", number, cause)
        self._start(number)
        return failures


def _cause(error: Exception) -> str:
    """Ray's own account fills a screen."""
    text = str(error).strip()
    if "Traceback" in text:
        return text.splitlines()[-1][:300]
    return "Ray stopped it for lack of memory" if "low on memory" in text else "its process was killed or crashed"
