"""Hydra's own command line, for its launchers, sweepers and flags. Each job is then a grid of one cell."""

import logging
import math
import shlex
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from kvexp.cli.composer import settings_of
from kvexp.cli.groups import CONF, adopt
from kvexp.cli.session import run_settings
from kvexp.errors import KvexpError, MeaninglessCell


def job(config: DictConfig) -> float:
    """Returns `score/mean`, for a sweeper to maximise; NaN where there is none."""
    own = HydraConfig.get()
    adopt([Path(source.path) for source in own.runtime.config_sources if source.schema == "file"])
    settings = settings_of(config, own.runtime.choices["press"])
    # A launcher may run the job elsewhere.
    settings = settings.model_copy(update={"output_dir": Path(own.runtime.cwd) / settings.output_dir.expanduser()})
    try:
        [run] = run_settings([settings], f"python -m kvexp {shlex.join(own.overrides.task)}").table.to_dict("records")
    except MeaninglessCell as reason:
        if own.mode != RunMode.MULTIRUN:
            raise
        logging.getLogger("kvexp").info("Skipped: %s.", reason)
        return math.nan
    if run["status"] != "complete":
        raise KvexpError(f"run {run['run']} is not complete")
    return float(run.get("score/mean", math.nan))


def launch() -> None:
    hydra.main(str(CONF), "config", version_base="1.3")(job)()
