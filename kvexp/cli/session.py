"""Run composed settings with a terminal attached: notes and progress on stderr, the table on stdout."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from kvexp.config import Settings
from kvexp.errors import printable
from kvexp.results.mlflow.address import without_secrets

if TYPE_CHECKING:
    from kvexp.results.publish import Published

log = logging.getLogger("kvexp")


class _Notes(logging.Handler):
    """Prints above the progress bar, and never reads the text as markup."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        text = printable(without_secrets(record.getMessage()))
        self.console.print(text, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


def attach_terminal() -> Console:
    """From here on kvexp's notes go to the console that this returns."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    console = Console(stderr=True)
    log.handlers, log.propagate = [_Notes(console)], False
    log.setLevel(logging.INFO)
    return console


def run_settings(grid: Sequence[Settings], command: str, summary: bool = True) -> "Published":
    console = attach_terminal()
    from kvexp.results.console import print_summary
    from kvexp.runner.grid import run_grid

    published = run_grid(grid, command, console)
    if summary:
        print_summary(published, Console())
    elif published.problem:
        log.warning("%s", published.problem)
    return published
