"""`python -m kvexp`. Imports as late as it can, so that help and mistakes are answered at once."""

import gc
import os
import shlex
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from kvexp.cli.commands import COMMANDS, run_command
from kvexp.cli.flags import grid_flags
from kvexp.config import CONF, GROUPS
from kvexp.errors import FULL_ERROR, KvexpError, printable, trace
from kvexp.presets import choices
from kvexp.results.mlflow.address import without_secrets

USAGE = f"""\
KV-cache compression experiments.

  python -m kvexp press=kvzip press.structure_demotion=0.1      one run
  python -m kvexp -m press=no_press,snapkv,kvzip ratio=0.5,0.9  a grid, on one shared prefill
  python -m kvexp {"|".join(COMMANDS)} --help

  --config-dir FOLDER   add your own presets and presses
  --cfg job             show the composed settings, a press's and a dataset's options among them

Repeating a command resumes it. {FULL_ERROR}=1 adds tracebacks to errors.
"""


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    sys.path.append(os.getcwd())  # for a user's press or metric: `python -m` has it, the `kvexp` script does not
    # Imports leave a million objects that never die. Each full collection walks them all.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    try:
        sys.exit(_dispatch(sys.argv[1:]))
    except KvexpError as error:
        _fail(f"Error: {error}{trace(error)}")
    except KeyboardInterrupt as stop:
        text = f"\nStopped. Finished work is stored; to resume, repeat the command:\n  {_command()}"
        _fail(text, 128 + (stop.args[0] if stop.args else signal.SIGINT))
    except BrokenPipeError:  # `head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it flushes at exit
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        where = trace(error) or f"\nSet {FULL_ERROR}=1 to see where."
        _fail(f"Unexpected {type(error).__name__}: {error}{where}")


def _fail(text: str, status: int = 1) -> NoReturn:
    print(printable(without_secrets(text)), file=sys.stderr)
    sys.exit(status)


def _stop(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def _command() -> str:
    return f"python -m kvexp {shlex.join(sys.argv[1:])}".strip()


def _dispatch(arguments: list[str]) -> int:
    if arguments and arguments[0] in COMMANDS:
        run_command(arguments)
        return 0
    options, rest = grid_flags(arguments)
    if options.help:
        print(_help(options.config_dir))
        return 0

    from kvexp.cli.sweep import NeedsHydra, compose_grid

    try:
        if any(argument.startswith("-") for argument in rest):
            raise NeedsHydra
        grid = compose_grid(rest, options.config_dir, options.multirun)
    except NeedsHydra:
        from kvexp.cli.launch import launch

        launch(rest, options.config_dir, options.multirun)
        return 0
    from kvexp.cli.session import run_settings
    from kvexp.results.mlflow import companion

    with companion.started(grid[0].output_dir):
        published = run_settings(grid, _command())
    return int(published.problem is not None or any(published.table["status"] != "complete"))


def _help(folders: Sequence[Path]) -> str:
    groups = (textwrap.fill(f"{g}= {', '.join(choices(g, folders))}", 100, subsequent_indent="    ") for g in GROUPS)
    settings = (CONF / "config.yaml").read_text().split("\n\n")[1:-1]  # between the defaults list and Hydra's own
    return "\n".join([USAGE, *groups, "\nSettings (key=value), with their defaults:\n", *settings])
