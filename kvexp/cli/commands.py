"""The commands other than a grid. Each imports what it needs, so that `--help` is quick."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from kvexp.cli import manage
from kvexp.cli.check import check
from kvexp.cli.fit import fit
from kvexp.cli.plan import plan
from kvexp.cli.ui import FIRST_PORT, ui
from kvexp.errors import KvexpError

if TYPE_CHECKING:
    from rich.console import Console

    from kvexp.results.store.store import Store

COMMANDS = ("plan", "check", "fit", "runs", "report", "compare", "export", "ui", "rerun", "delete", "merge")
_TAKE_SETTINGS = {"plan": plan, "check": check, "fit": fit}
_RUN = "a run's id, or the start of it"


def run_command(argv: list[str]) -> None:
    """`argv` starts with one of `COMMANDS`."""
    name, *words = argv
    if name in _TAKE_SETTINGS:
        _TAKE_SETTINGS[name](words)
        return
    # The grid's own spelling, `output_dir=...`, works here too.
    words = [f"--{word}" if word.startswith("output_dir=") else word for word in words]
    arguments = _parsers()[name].parse_intermixed_args(words)
    from rich.console import Console

    from kvexp.results.store.store import Store

    if name == "merge":  # the one that may start a store
        arguments.command(arguments, Console(highlight=False))
        return
    with Store.existing(arguments.output_dir) as store:
        arguments.command(store, arguments, Console(highlight=False))


def _parsers() -> dict[str, argparse.ArgumentParser]:
    commands = {}
    for command in _runs, _report, _compare, _export, _ui, manage.rerun, manage.delete, manage.merge:
        name = command.__name__.removeprefix("_")
        commands[name] = parser = argparse.ArgumentParser(prog=f"python -m kvexp {name}", description=command.__doc__)
        parser.set_defaults(command=command)
        parser.add_argument("--output-dir", "--output_dir", type=Path, default="outputs", help="default: outputs")
    commands["report"].add_argument("grid", nargs="?", help="a grid's id, or the start of it; default: the last grid")
    commands["report"].add_argument("--to", type=Path, help="write it here, and nothing to the output folder or MLflow")
    commands["compare"].add_argument("a", metavar="A", help=f"{_RUN}; or a press, as in 'snapkv window_size=8'")
    commands["compare"].add_argument("b", metavar="B", help="the run or press to subtract from it")
    commands["compare"].add_argument(
        "--by", choices=("ratio", "bytes"), default="ratio", help="what two presses' runs are paired by; default: ratio"
    )
    commands["compare"].add_argument(
        "--by-task", action=argparse.BooleanOptionalAction, help="a line for each task; default: for two runs alone"
    )
    commands["compare"].add_argument("--format", choices=("csv", "md", "tex"), help="print the table in this format")
    commands["export"].add_argument("runs", metavar="RUN", nargs="+", help=_RUN)
    commands["export"].add_argument("--to", type=Path, help="default: exports/ in the output folder")
    commands["ui"].add_argument("--port", type=int, help=f"default: the first free one from {FIRST_PORT}")
    commands["rerun"].add_argument("run", metavar="RUN", help=_RUN)
    commands["rerun"].add_argument(
        "changes", metavar="key=value", nargs="*", default=[], help="where a file is now, or the device"
    )
    commands["rerun"].add_argument("--to", type=Path, help="default: reruns/ in the output folder")
    commands["rerun"].add_argument("-y", "--yes", action="store_true", help="run the user's code without asking")
    commands["delete"].add_argument("runs", metavar="RUN", nargs="+", help=_RUN)
    commands["merge"].add_argument("folders", metavar="FOLDER", nargs="+", type=Path, help="an output folder to copy")
    return commands


def _runs(store: "Store", arguments: argparse.Namespace, console: "Console") -> None:
    """List the stored runs, each under the last grid that held it."""
    from kvexp.results.analysis.runs import analyse
    from kvexp.results.console import print_runs, say

    members = defaultdict(set)
    for run, grid_id in store.latest_grids().items():
        members[grid_id].add(run)
    if not members:
        say(console, f"{store.output_dir} holds no runs yet.")
    for grid_id, runs in members.items():
        grid = store.grid(grid_id)
        say(console, f"Grid {grid.id}: {grid.command}", "bold")
        print_runs([analysis for analysis in analyse(store, grid.runs) if analysis.run.id in runs], console)
        console.print()


def _report(store: "Store", arguments: argparse.Namespace, console: "Console") -> None:
    """Rebuild a grid's report.html and tables from the store, and bring MLflow up to date."""
    from kvexp.results.console import print_summary, say
    from kvexp.results.publish import publish, write_elsewhere

    if arguments.to:
        say(console, f"Report: {write_elsewhere(store, store.grid(arguments.grid), arguments.to)}")
        return
    published = publish(store, store.grid(arguments.grid).id, rebuild=True)
    print_summary(published, console)
    if published.problem:
        raise KvexpError("The report is rebuilt, but MLflow is not up to date.")


def _compare(store: "Store", arguments: argparse.Namespace, console: "Console") -> None:
    """Paired differences A - B, of two runs or of two presses at each ratio, on the rows that both have."""
    from kvexp.results.analysis.compare import compare
    from kvexp.results.console import print_comparison

    comparison = compare(store, arguments.a, arguments.b, by=arguments.by, by_task=arguments.by_task)
    if arguments.format is None:
        print_comparison(comparison, console)
    else:
        from kvexp.results.report.paper_tables import comparison_table

        sys.stdout.write(comparison_table(comparison, arguments.format))


def _export(store: "Store", arguments: argparse.Namespace, console: "Console") -> None:
    """Write runs as kvpress's predictions.csv, metrics.json and config.yaml."""
    from kvexp.results.console import say
    from kvexp.results.export import export

    for run in arguments.runs:
        for folder in export(store, run, arguments.to or store.output_dir / "exports"):
            say(console, str(folder))


def _ui(store: "Store", arguments: argparse.Namespace, console: "Console") -> None:
    """Open MLflow on the output folder, for this machine only."""
    ui(store.output_dir, arguments.port, console)
