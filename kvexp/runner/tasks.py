"""What passes between the driver and whatever computes for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvexp.data.rows import Row
from kvexp.models.source import Source
from kvexp.results.store.records import Result
from kvexp.runner.cells import Cell


@dataclass(frozen=True, eq=False)
class Task:
    cell_key: str
    row: Row
    view: bool = False  # keep the context token by token, for the report
    sample: int = 0
    partial: tuple[int, ...] = ()  # the start of the answer, from an earlier `Outcome`
    # Under `history=model`, its own stored answers to the first turns. The worker generates those that are missing.
    replies: tuple[str, ...] = ()


Job = list[Task]  # all on one context, so that they share its prefill


@dataclass(frozen=True)
class Outcome:
    """With neither a result nor an error, it reports progress: `partial` is the answer so far."""

    cell_key: str
    row_key: str
    result: Result | None
    error: str | None = None
    sample: int = 0
    partial: tuple[int, ...] = ()

    @property
    def is_final(self) -> bool:
        return not self.partial


class Executor(Protocol):
    def accelerator(self) -> str:
        """The best device where the work will run: cuda, mps or cpu."""

    def run(self, source: Source, cells: Sequence[Cell], jobs: Iterator[Job]) -> Iterator[list[Outcome]]:
        """One final outcome for every task, as soon as it is known."""

    def close(self) -> None: ...
