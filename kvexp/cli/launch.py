"""Hydra's own command line, for its launchers, sweepers and flags. A job is one cell, or an experiment's grid."""

import argparse
import logging
import math
import os
import shlex
import sys
from collections.abc import Collection, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import OverrideType
from hydra.types import RunMode
from omegaconf import DictConfig

from kvexp.cli.cell import plain_errors, settings_of
from kvexp.cli.overrides import read
from kvexp.cli.session import run_settings
from kvexp.cli.sweep import Sweep
from kvexp.config import CONF, GROUPS
from kvexp.environment import environment
from kvexp.errors import FULL_ERROR, KvexpError, MeaninglessCell
from kvexp.presets import adopt

# With one of these, the sweep is not a plain product of the presets in the folders given.
_OWN_RULES = ("-", "hydra/sweeper=", "hydra.searchpath=")


def launch(arguments: Sequence[str], folders: Sequence[Path], multirun: bool) -> None:
    users = {FULL_ERROR: os.environ.get(FULL_ERROR, "0")}
    options: list[str] = []

    def task(config: DictConfig) -> float:
        with environment(users):
            return job(config, options)

    # Without the variable, Hydra prints our errors itself, with a traceback.
    with plain_errors(), environment({FULL_ERROR: "1"}):
        if not any(argument.startswith(_OWN_RULES) for argument in arguments):
            arguments, options = _spelled_out(arguments, folders)
        typed = sys.argv[1:]
        sys.argv[1:] = [*["-m"] * multirun, *(f"--config-dir={folder}" for folder in folders), *arguments]
        parser: Any = argparse.ArgumentParser
        parser._check_help = lambda *_: None  # it rejects a help text of Hydra 1.3's that is no `str`
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(task)()
        finally:
            del parser._check_help
            sys.argv[1:] = typed


def _spelled_out(arguments: Sequence[str], folders: Sequence[Path]) -> tuple[list[str], list[str]]:
    """Hold Hydra's sweeper to a grid's rules: its size, ranges in decimals, and options for the presets with them.

    Hydra refuses an option that one preset lacks, so each is forced on all, and returned for the jobs to sort out.
    """
    overrides = [read(argument) for argument in arguments]
    lines = [str(override.input_line) for override in overrides if override.is_hydra_override()]
    options = []
    for axis in Sweep([override for override in overrides if not override.is_hydra_override()], folders).typed:
        line = str(axis.override.input_line)
        if axis.override.is_range_sweep():
            line = f"{axis.override.get_key_element()}={','.join(axis.values)}"
        if axis.override.type == OverrideType.CHANGE and axis.key.startswith(tuple(f"{g}." for g in GROUPS)):
            options.append(axis.key)
            line = f"++{line}"
        lines.append(line)
    return lines, options


def job(config: DictConfig, options: Collection[str]) -> float:
    """Returns `score/mean`, averaged over the job's runs, for a sweeper to maximise; NaN where there is none."""
    own = HydraConfig.get()
    forced = tuple(f"++{key}=" for key in options)
    arguments = [line.removeprefix("++") if line.startswith(forced) else line for line in own.overrides.task]
    paths = (Path(source.path) for source in own.runtime.config_sources if source.schema == "file")
    folders = [path for path in paths if path != CONF]
    with chdir(own.runtime.cwd):  # a launcher may start the job elsewhere
        adopt(folders)
        if "grid" in config or options:
            grid = Sweep([read(argument) for argument in arguments], folders, options).cells()
        else:
            grid = [settings_of(config, own.runtime.choices.get("press"))]
        command = shlex.join(["python", "-m", "kvexp", *arguments, *(f"--config-dir={path}" for path in folders)])
        try:
            published = run_settings(grid, command)
        except MeaninglessCell as reason:
            if own.mode != RunMode.MULTIRUN:
                raise
            logging.getLogger("kvexp").info("Skipped: %s.", reason)
            return math.nan
    for run in published.table.itertuples():
        if run.status != "complete":
            raise KvexpError(f"{run.name}: {run.message}")
    return float(published.table["score/mean"].mean(skipna=False))
