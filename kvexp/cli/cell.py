"""One cell's overrides to its settings. Hydra merges the presets once for each choice of them, not once a cell."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from yaml import YAMLError

from kvexp.cli.overrides import quoted
from kvexp.config import CONF, Settings
from kvexp.data.settings import parse_dataset
from kvexp.errors import KvexpError, invalid_settings


class Presets(NamedTuple):
    config: DictConfig  # merged, before any single key is overridden
    chosen: dict[str, str]  # by group
    grid: Any  # an experiment's

    @property
    def names_a_plugin(self) -> bool:
        return (self.chosen["hydra/launcher"], self.chosen["hydra/sweeper"]) != ("basic", "basic")

    def keys_under(self, parent: str) -> list[str]:
        node = OmegaConf.select(self.config, parent) if parent else self.config
        keys = range(len(node)) if isinstance(node, ListConfig) else node if isinstance(node, DictConfig) else ()
        return list(map(str, keys))

    def has(self, key: str) -> bool:
        parent, _, name = key.rpartition(".")
        return name in self.keys_under(parent)

    def overridden(self, overrides: Sequence[Override]) -> DictConfig:
        config = copy.deepcopy(self.config)
        for override in overrides:
            _apply(override, config)
        return config


def merge_presets(choices: Sequence[str], folders: Sequence[Path]) -> Presets:
    """`choices` are `group=preset`."""
    search_path = ",".join(quoted(f"file://{folder.resolve()}") for folder in folders)
    with _own_hydra():
        config = compose("config", [*choices, f"hydra.searchpath=[{search_path}]"], return_hydra_config=True)
    chosen, params = dict(config.hydra.runtime.choices), config.hydra.sweeper.get("params")
    with open_dict(config):
        grid = config.pop("grid", None)
        del config["hydra"]
    if grid is None and params:  # Hydra's own way to keep a single product in a preset
        grid = OmegaConf.create({"common": params})
    return Presets(config, chosen, OmegaConf.to_container(grid) if OmegaConf.is_config(grid) else grid)


def settings_of(config: DictConfig, press_name: str | None) -> Settings:
    """Check one composed configuration."""
    given: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    for group in ("model", "press", "quant", "dataset", "sampling", "executor"):
        if not isinstance(given.get(group), dict) or (group == "press" and press_name is None):
            raise KvexpError(f"{group} must name a preset. See python -m kvexp --help")
    given.pop("demotion", None)  # the press has its values by now
    given |= {"press_name": press_name, "dataset": parse_dataset(given["dataset"])}
    if given.get("budget") is not None:
        given["ratio"] = None
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        raise invalid_settings(error) from None


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise KvexpError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except (HydraException, YAMLError) as error:
        raise KvexpError(str(error).split("\nConfig search path")[0].strip() or str(error.__cause__)) from error


@contextmanager
def _own_hydra() -> Iterator[None]:
    """A launcher's job, or a notebook, has initialised Hydra already, and gets that back."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        if outer is not None:
            GlobalHydra.instance().initialize(outer)


def _apply(override: Override, config: DictConfig) -> None:
    """As Hydra does for `key=`, `+key=`, `++key=` and `~key`."""
    key, value, line = override.key_or_group, override.value(), override.input_line
    if override.package is not None:
        raise KvexpError(f"{line}: {key} is not a group of presets")
    held = OmegaConf.select(config, key) if override.is_delete() or override.is_add() else None
    if override.is_delete():
        if held is None or value not in (None, held):
            raise KvexpError(f"{line}: there is nothing to delete, as {key} is {held}")
        parent, _, name = key.rpartition(".")
        with open_dict(config):
            del (OmegaConf.select(config, parent) if parent else config)[name]
    elif held is not None and not isinstance(value, dict | list):
        raise KvexpError(f"{line}: {key} is a setting already, so leave out the +")
    else:
        OmegaConf.update(config, key, value, force_add=override.is_add() or override.is_force_add())
