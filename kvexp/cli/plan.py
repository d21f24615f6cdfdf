"""`python -m kvexp plan`: a grid's cells, what is stored of them, and the work that is left."""

from typing import TYPE_CHECKING

from kvexp.cli.flags import grid_flags, grid_of
from kvexp.errors import printable

if TYPE_CHECKING:
    from kvexp.runner.estimate import PlannedModel

USAGE = """\
usage: python -m kvexp plan [-m] [--config-dir FOLDER] [key=value ...]

List a grid's cells, what is stored already, and the work left. It takes the grid's own arguments, loads no weights
and stores nothing."""


def plan(arguments: list[str]) -> None:
    if grid_flags(arguments)[0].help:
        print(USAGE)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from kvexp.cli.session import attach_terminal

    grid = grid_of(arguments)
    attach_terminal()
    from kvexp.runner.estimate import estimate

    runs, models = estimate(grid)
    numbers = (Column(header, justify="right", no_wrap=True) for header in ("rows", "stored", "to score", "to answer"))
    names = Column("run", style="dim", no_wrap=True), Column("name", overflow="fold")
    table = Table(*names, *numbers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for run in runs:
        counts = run.rows, run.stored, run.to_score, run.rows - run.stored - run.to_score
        table.add_row(run.id, Text(printable(run.name)), *(f"{count:,}" for count in counts))
    Console().print(table)
    print(f"Cells: {len(runs):,}, of which {sum(run.stored == run.rows for run in runs):,} are complete.")
    for model in models:
        print(printable(_work(model)))
    if not models:
        print("Every answer is stored: no model would be loaded.")


def _work(model: "PlannedModel") -> str:
    settings, about = model.settings, "about " * model.is_sampled
    time = "unknown: the store has no timings of this work, for this model and device"
    if model.seconds is not None:
        time = f"about {_duration(model.seconds)} on one device, at the pace of the stored results"
    return f"""
{settings.name} ({settings.dtype}, {settings.device})
  answers   {model.answers:,}, of {about}{model.new_tokens:,} new tokens at most
  prefills  {about}{model.prefills:,}, of {about}{model.context_tokens:,} tokens in all
  replays   {about}{model.replays:,}
  memory    {_size(model.weight_bytes + 2 * model.cache_bytes)} before activations: {_size(model.weight_bytes)} of \
weights, and twice the longest cache of {_size(model.cache_bytes)}
  time      {time}"""


def _size(n_bytes: int) -> str:
    return f"{n_bytes / 2**30:.1f} GiB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:.1f} MiB"


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
