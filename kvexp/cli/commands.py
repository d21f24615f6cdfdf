"""The commands that read stored results. Each imports what it needs, so that `--help` is quick."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from kvexp.cli.ui import FIRST_PORT, ui
from kvexp.errors import KvexpError

if TYPE_CHECKING:
    from rich.console import Console

    from kvexp.results.store.store import Store

COMMANDS = ("runs", "report", "compare", "export", "ui")


def run_command(argv: list[str]) -> None:
    """`argv` starts with one of `COMMANDS`."""
    # The grid's own spelling, `output_dir=...`, works here too.
    arguments = _parser().parse_args([f"--{word}" if word.startswith("output_dir=") else word for word in argv])
    from rich.console import Console

    from kvexp.results.store.store import Store

    with Store.existing(arguments.output_dir) as store:
        arguments.command(store, arguments, Console(highlight=False))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m kvexp")
    subparsers = parser.add_subparsers(required=True)
    commands = {}
    for name, command in zip(COMMANDS, (_runs, _report, _compare, _export, _ui), strict=True):
        commands[name] = subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        subparser.add_argument("--output-dir", "--output_dir", type=Path, default="outputs", help="default: outputs")
    commands["report"].add_argument("grid", nargs="?", help="a grid's id, or the start of it; default: the last grid")
    commands["compare"].add_argument("a", metavar="A", help="a run's id, or the start of it")
    commands["compare"].add_argument("b", metavar="B", help="the run to subtract from it")
    commands["compare"].add_argument("--format", choices=("csv", "md", "tex"), help="print the table in this format")
    commands["export"].add_argument("runs", metavar="RUN", nargs="+", help="a run's id, or the start of it")
    commands["export"].add_argument("--to", type=Path, help="default: exports/ in the output folder")
    commands["ui"].add_argument("--port", type=int, help=f"default: the first free one from {FIRST_PORT}")
    return parser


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
    from kvexp.results.console import print_summary
    from kvexp.results.publish import publish

    published = publish(store, store.grid(arguments.grid).id, rebuild=True)
    print_summary(published, console)
    if published.problem:
        raise KvexpError("The report is rebuilt, but MLflow is not up to date.")


def _compare(store: "Store", arguments: argparse.Namespace, console: "Console") -> None:
    """Paired differences A - B, by task and overall, on the rows that both runs have."""
    from kvexp.results.analysis.compare import compare
    from kvexp.results.console import print_comparison

    comparison = compare(store, arguments.a, arguments.b)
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
