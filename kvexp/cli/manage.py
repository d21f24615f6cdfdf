"""The commands that repeat, remove and join stored runs."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kvexp.errors import KvexpError

if TYPE_CHECKING:
    from rich.console import Console

    from kvexp.results.store.store import Run, Store

SHORTEST_ID = 4  # to delete by


def rerun(store: "Store", arguments: Namespace, console: "Console") -> None:
    """Compute a run again from its record, in another folder, and say whether the answers are the same."""
    import yaml

    from kvexp.cli.session import attach_terminal
    from kvexp.results.console import print_summary, say
    from kvexp.results.store.database import writing_to

    run, folder = store.run(arguments.run), arguments.to or store.output_dir / "reruns"
    if bare := [word for word in arguments.changes if "=" not in word]:
        raise KvexpError(f"rerun takes one run, and '{bare[0]}' is not key=value.")
    changes = {
        key: yaml.safe_load(value) if value == "null" or key == "batch_size" else value
        for key, _, value in (word.partition("=") for word in arguments.changes)
    }
    folder = folder.expanduser().resolve()
    if folder == store.output_dir:
        raise KvexpError("A rerun needs another folder. To replace results, repeat their command with recompute=true.")
    source = folder / "source" / run.id
    with writing_to(folder):
        store.write_source(run, source)
    if not arguments.yes:
        _confirm(run, [source / name for name in store.source(run)], console)
    notes = attach_terminal()
    from kvexp.runner.rerun import rerun

    done = rerun(store, run, folder, source, changes, notes)
    print_summary(done.published, console)
    text = f"{done.same_answers:,} of {done.compared:,} answers and {done.same_scores:,} scores are as in run {run.id}."
    say(console, text, "green" if done.same_answers == done.same_scores == done.compared else "yellow")
    if done.published.problem or not done.published.analyses[0].progress.complete:
        raise KvexpError("The rerun is not complete.")


def _confirm(run: "Run", files: list[Path], console: "Console") -> None:
    """A store may be someone else's, and its record can name any code."""
    from kvexp.results.console import say

    config = run.cell.config
    named = list(_dotted_names([config["press"], config.get("quant"), config["dataset"].get("metric")]))
    if not (named or files):
        return
    say(console, f"Run {run.id} uses code that is not kvexp's: {', '.join(named)}", "bold")
    for file in files:
        say(console, f"  {file}")
    if not files:
        say(console, "Its source is not stored, so it is imported from the working folder or PYTHONPATH.")
    console.print("Run it? [y/N] ", end="", markup=False)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise KvexpError("Nothing was run. Answer y, or add --yes, if you trust this code.")


def _dotted_names(value: object) -> Iterator[str]:
    """Every `module.name` in some settings."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "checkpoint"]
    if isinstance(value, list):
        yield from (name for item in value for name in _dotted_names(item))
    elif isinstance(value, str) and "." in value:
        yield value


def delete(store: "Store", arguments: Namespace, console: "Console") -> None:
    """Remove runs, with the answers that no other run reads. Their MLflow runs go to its trash."""
    from kvexp.results.console import say
    from kvexp.results.mlflow.backend import publishing_lock
    from kvexp.results.mlflow.tracking import forget
    from kvexp.results.store.database import writing_to
    from kvexp.results.store.delete import delete

    if short := [word for word in arguments.runs if len(word) < SHORTEST_ID]:
        raise KvexpError(f"'{short[0]}' is too short to delete by: give at least {SHORTEST_ID} letters of a run's id.")
    runs = {run.id: run for run in map(store.run, arguments.runs)}
    with writing_to(store.output_dir), publishing_lock(store.output_dir):
        forget(store.output_dir, list(runs))  # first: once the runs are gone, the command cannot be repeated
        n_answers = delete(store, list(runs.values()))
    say(console, f"Deleted {', '.join(runs)}, and {n_answers:,} answers that no other run reads.")
    say(console, "Reports and exports stay as they were written; `python -m kvexp report GRID` makes one anew.")


def merge(arguments: Namespace, console: "Console") -> None:
    """Copy the runs of other output folders into this one. They stay as they are, and so does what is here."""
    from contextlib import ExitStack

    from kvexp.results.console import say
    from kvexp.results.publish import publish
    from kvexp.results.store.merge import merge
    from kvexp.results.store.store import Store

    with ExitStack() as stack:
        sources = [stack.enter_context(Store.existing(folder)) for folder in arguments.folders]
        target, grids = stack.enter_context(Store(arguments.output_dir)), list[str]()
        if any(source.output_dir == target.output_dir for source in sources):
            raise KvexpError(f"{target.output_dir} is the folder to merge into. Name another with --output-dir.")
        for source in sources:
            merged = merge(source, target)
            grids += merged.grids
            say(console, f"{source.output_dir}: {merged.new_runs:,} new runs, {merged.new_answers:,} new answers.")
            if merged.conflicts:
                kept = f"{target.output_dir} keeps its own"
                say(console, f"  {merged.conflicts:,} answers are in both and differ: {kept}.", "yellow")
        for grid in dict.fromkeys(grids):
            published = publish(target, grid)
            say(console, f"Report: {published.report}")
            if published.problem:
                raise KvexpError(published.problem)
