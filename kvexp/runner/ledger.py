"""Which worker holds which tasks, so that a dead worker's tasks are redone, though not for ever."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from kvexp.errors import KvexpError
from kvexp.runner.tasks import Job, Outcome, Task

# After one death a context runs with no other beside it, so the later ones are its own doing.
MOST_DEATHS_OF_CONTEXT = 3
MOST_DEATHS_WITHOUT_RESULT = 3 * MOST_DEATHS_OF_CONTEXT  # of one worker


class Ledger:
    def __init__(self, jobs: Iterator[Job]) -> None:
        self._jobs, self._next = jobs, next(jobs, None)
        self._suspects: deque[Job] = deque()
        self._held: dict[Hashable, dict[tuple[str, str, int], Task]] = defaultdict(dict)
        self._deaths: Counter[str] = Counter()  # by context
        self._fruitless: Counter[Hashable] = Counter()  # deaths by worker, since anyone's last result

    @property
    def is_done(self) -> bool:
        return not (self._next or self._suspects or any(self._held.values()))

    def is_busy(self, worker: Hashable) -> bool:
        return bool(self._held[worker])

    def lend(self, worker: Hashable) -> Job | None:
        """None tells a busy worker to finish what it has, and an idle one that nothing is left for now."""
        held, job = self._held[worker], None
        if self._suspects:
            job = None if held else self._suspects.popleft()
        elif not (held and self._deaths[next(iter(held.values())).row.context_key]):
            job, self._next = self._next, next(self._jobs, None)
        held.update({(task.cell_key, task.row.key, task.sample): task for task in job or ()})
        return job

    def settle(self, worker: Hashable, outcomes: Iterable[Outcome]) -> None:
        self._fruitless.clear()
        held = self._held[worker]
        for outcome in outcomes:
            key = outcome.cell_key, outcome.row_key, outcome.sample
            if outcome.is_final:
                del held[key]
            else:
                held[key] = replace(held[key], partial=outcome.partial)

    def bury(self, worker: Hashable, cause: str) -> list[Outcome]:
        """Take back a dead worker's tasks. Returns failures for those that will not be tried again."""
        self._fruitless[worker] += 1
        if self._fruitless[worker] >= MOST_DEATHS_WITHOUT_RESULT:
            raise KvexpError(f"workers keep dying without a result; the last one: {cause}")
        by_context: dict[str, Job] = defaultdict(list)
        for task in self._held.pop(worker, {}).values():
            by_context[task.row.context_key].append(task)
        failures = []
        for context, job in by_context.items():
            self._deaths[context] += 1
            if self._deaths[context] < MOST_DEATHS_OF_CONTEXT:
                self._suspects.append(job)
                continue
            for task in job:
                row = task.row
                reason = f"row {row.index} (task {row.task}), {self._deaths[context]} workers died on its context"
                failures.append(Outcome(task.cell_key, row.key, None, f"{reason}; the last one: {cause}", task.sample))
        return failures
