"""The flags of a command that takes a grid's arguments."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from kvexp.config import Settings
from kvexp.presets import adopt


def grid_flags(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """`help`, `multirun` and `config_dir`, and the other arguments."""
    parser = argparse.ArgumentParser(prog="python -m kvexp", add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path, action="append", default=[])
    flags, rest = parser.parse_known_args(arguments)
    adopt(flags.config_dir)
    return flags, rest


def grid_of(arguments: Sequence[str]) -> list[Settings]:
    from kvexp.cli.sweep import compose_grid

    flags, rest = grid_flags(arguments)
    return compose_grid(rest, flags.config_dir, flags.multirun)
