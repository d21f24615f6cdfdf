"""One cell's overrides to its settings. Hydra merges the presets once for each choice of them, not once a cell."""

import copy
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic import ValidationError

from kvexp.cli.groups import GROUPS
from kvexp.config import CONF, Settings
from kvexp.data.settings import parse_dataset
from kvexp.errors import KvexpError, invalid_settings


class NeedsHydra(KvexpError):
    """The configuration names a launcher or sweeper, which only Hydra's own command line can drive."""

    def __init__(self) -> None:
        super().__init__("Hydra's launchers and sweepers run from the command line only")


class Presets(NamedTuple):
    config: DictConfig  # merged, before any single key is overridden
    chosen: dict[str, str]  # by group
    grid: Any  # an experiment's


class Composer:
    """Has a loader of its own, so it also works inside a Hydra job or a notebook that has initialised Hydra."""

    def __init__(self, folders: Sequence[Path], launched: bool = False) -> None:
        version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(str(CONF))
        for folder in folders:
            search_path.prepend("user", f"file://{folder.resolve()}", anchor=SearchPathQuery(provider="schema"))
        self._loader, self._launched = ConfigLoaderImpl(search_path), launched
        parser = OverridesParser.create(self._loader)
        self.parse = cache(lambda line: parser.parse_overrides([line])[0])
        self.options = cache(self._loader.get_group_options)
        self.presets = cache(self._presets)

    def chooses_preset(self, override: Override) -> bool:
        return bool(self.options(override.key_or_group)) and not isinstance(override.value(), dict)

    def settings(self, lines: Sequence[str], optional: Collection[str] = ()) -> Settings:
        """A key in `optional` is left out where the chosen presets lack it."""
        overrides = [self.parse(line) for line in lines]
        presets = self.presets(tuple(str(o.input_line) for o in overrides if self.chooses_preset(o)))
        config = copy.deepcopy(presets.config)
        for override in (o for o in overrides if not self.chooses_preset(o)):
            try:
                ConfigLoaderImpl._apply_overrides_to_config([override], config)
            except ConfigCompositionException as error:
                if not str(error).startswith("Could not override"):
                    raise
                if override.key_or_group not in optional:
                    raise _unknown_key(override.key_or_group, config, presets.chosen) from None
        return settings_of(config, presets.chosen.get("press"))

    def _presets(self, lines: tuple[str, ...]) -> Presets:
        config = self._loader.load_configuration("config", list(lines), RunMode.RUN)
        chosen, params = dict(config.hydra.runtime.choices), config.hydra.sweeper.get("params")
        if not self._launched and (chosen["hydra/launcher"], chosen["hydra/sweeper"]) != ("basic", "basic"):
            raise NeedsHydra
        with open_dict(config):
            grid = config.pop("grid", None)
            del config["hydra"]
        if grid is None and params:  # Hydra's own way to keep a single product in a preset
            grid = OmegaConf.create({"common": params})
        return Presets(config, chosen, OmegaConf.to_container(grid) if OmegaConf.is_config(grid) else grid)


def settings_of(config: DictConfig, press_name: str | None) -> Settings:
    """Check one composed configuration."""
    given: Any = OmegaConf.to_container(config, resolve=True)
    for group in ("model", "press", "dataset", "sampling", "executor"):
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


def hint(name: str, known: Sequence[str]) -> str:
    return "".join(f" Did you mean {close}?" for close in get_close_matches(name.lower(), known, n=1))


def _unknown_key(key: str, config: DictConfig, chosen: dict[str, str]) -> KvexpError:
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(config, parent) if parent else config
    known = [str(other) for other in node] if isinstance(node, DictConfig) else []
    owner = f"{parent}={chosen[parent]}" if parent in GROUPS else parent or "kvexp"
    listed = f" It has {', '.join(known)}." if known else f" To add it, write +{key}=..."
    return KvexpError(f"{key} is not a setting of {owner}.{hint(name, known if parent else [*known, *GROUPS])}{listed}")
