"""Run composed settings with a terminal attached: notes and progress on stderr, the table on stdout."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from kvexp.config import Settings

if TYPE_CHECKING:
    from kvexp.results.publish import Published


class _Notes(logging.Handler):
    """Prints above the progress bar, and never reads the text as markup."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        self.console.print(record.getMessage(), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


def run_settings(grid: Sequence[Settings], command: str, summary: bool = True) -> "Published":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from kvexp.results.console import print_summary
    from kvexp.runner.grid import run_grid

    console, log = Console(stderr=True), logging.getLogger("kvexp")
    log.handlers, log.propagate = [_Notes(console)], False
    log.setLevel(logging.INFO)
    published = run_grid(grid, command, console)
    if summary:
        print_summary(published, Console())
    elif published.problem:
        log.warning("%s", published.problem)
    return published
