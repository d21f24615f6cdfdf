"""Hydra's own command line, for its launchers, sweepers and flags. A job is one cell, or an experiment's grid."""

import logging
import math
import os
import shlex
from contextlib import chdir
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from kvexp.cli.compose import compose_grid, plain_errors
from kvexp.cli.composer import settings_of
from kvexp.cli.groups import adopt
from kvexp.cli.session import run_settings
from kvexp.config import CONF
from kvexp.errors import KvexpError, MeaninglessCell


def job(config: DictConfig) -> float:
    """Returns `score/mean`, averaged over the job's runs, for a sweeper to maximise; NaN where there is none."""
    own = HydraConfig.get()
    arguments = list(own.overrides.task)
    paths = (Path(source.path) for source in own.runtime.config_sources if source.schema == "file")
    folders = [path for path in paths if path != CONF]
    with chdir(own.runtime.cwd):  # a launcher may start the job elsewhere
        adopt(folders)
        if "grid" in config:
            grid = compose_grid(arguments, folders, multirun=False, launched=True)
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


def launch() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints our errors itself, with a traceback
    with plain_errors():
        hydra.main(str(CONF), "config", version_base="1.3")(job)()
