"""`python -m kvexp`. Imports as late as it can, so that help and mistakes are answered at once."""

import argparse
import shlex
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from kvexp.cli.commands import COMMANDS, run_command
from kvexp.cli.groups import GROUPS, adopt, choices
from kvexp.config import CONF
from kvexp.errors import KvexpError

USAGE = f"""\
KV-cache compression experiments.

  python -m kvexp press=kvzip press.structure_demotion=0.1      one run
  python -m kvexp -m press=no_press,snapkv,kvzip ratio=0.5,0.9  a grid, on one shared prefill
  python -m kvexp {"|".join(COMMANDS)} --help

  --config-dir FOLDER   add your own presets and presses
  --cfg job             show the composed settings, a press's and a dataset's options among them

Repeating a command resumes it.
"""


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    try:
        sys.exit(_dispatch(sys.argv[1:]))
    except KvexpError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt as stop:
        print(f"\nStopped. Finished rows are stored; to resume, repeat the command:\n  {_command()}", file=sys.stderr)
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))


def _stop(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def _command() -> str:
    return f"python -m kvexp {shlex.join(sys.argv[1:])}".strip()


def _dispatch(arguments: list[str]) -> int:
    if arguments and arguments[0] in COMMANDS:
        run_command(arguments)
        return 0
    parser = argparse.ArgumentParser(prog="python -m kvexp", add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path, action="append", default=[])
    options, rest = parser.parse_known_args(arguments)
    adopt(options.config_dir)
    if options.help:
        print(_help(options.config_dir))
        return 0

    from kvexp.cli.compose import compose_grid
    from kvexp.cli.composer import NeedsHydra

    try:
        if any(argument.startswith("-") for argument in rest):
            raise NeedsHydra
        grid = compose_grid(rest, options.config_dir, options.multirun)
    except NeedsHydra:
        from kvexp.cli.launch import launch

        launch()
        return 0
    from kvexp.cli.session import run_settings

    published = run_settings(grid, _command())
    return int(published.problem is not None or any(published.table["status"] != "complete"))


def _help(folders: Sequence[Path]) -> str:
    groups = (textwrap.fill(f"{g}= {', '.join(choices(g, folders))}", 100, subsequent_indent="    ") for g in GROUPS)
    settings = (CONF / "config.yaml").read_text().split("\n\n")[1:-1]  # between the defaults list and Hydra's own
    return "\n".join([USAGE, *groups, "\nSettings (key=value), with their defaults:\n", *settings])
