"""Hydra composes every cell of a grid before any of them runs, so that they can share their work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from kvexp.cli.groups import CONF, GROUPS, adopt, choices
from kvexp.config import Settings, parse_settings
from kvexp.errors import KvexpError

_PATH_KEYS = ("dataset.path", "dataset.haystack", "model.name", "output_dir", "press.checkpoint", "experiment_name")


class NeedsHydra(KvexpError):
    """The configuration names a launcher or sweeper, which only Hydra's own command line can drive."""


def compose_grid(arguments: Sequence[str], folders: Sequence[Path], multirun: bool) -> list[Settings]:
    adopt(folders)
    paths = ",".join(_quoted(f"file://{folder.resolve()}") for folder in folders)
    search = [f"hydra.searchpath=[{paths}]"] if folders else []
    with _plain_errors(), initialize_config_dir(str(CONF), version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        if folders:  # a glob lists the search path, which an override extends too late
            for folder in folders:
                loader.get_search_path().append("user", f"file://{folder.resolve()}")
            loader = type(loader)(loader.get_search_path())  # type: ignore[call-arg]
        parser = OverridesParser.create(loader)
        overrides = [_parse(parser, argument) for argument in arguments]
        if any(override.key_or_group.startswith("hydra") for override in overrides):
            raise NeedsHydra("Hydra's launchers and sweepers run from the command line only")
        if not multirun and (sweep := next((o for o in overrides if o.is_sweep_override()), None)):
            key, value = sweep.key_or_group, sweep.get_value_string()
            raise KvexpError(
                f"{sweep.input_line} has several values. Add -m for a grid, or write {key}=[{value}] for a list"
            )
        jobs = []
        for experiment in _expand([o for o in overrides if o.key_or_group == "experiment"], folders):
            presets = _compose(search + experiment).hydra.sweeper.params if experiment else None
            given = {override.key_or_group for override in overrides}
            given |= {"ratio"} if "budget" in given else set()
            swept = [parser.parse_override(f"{key}={values}") for key, values in (presets or {}).items()]
            others = [o for o in swept if o.key_or_group not in given] + [
                o for o in overrides if o.key_or_group != "experiment"
            ]
            jobs += [experiment + job for job in _expand(others, folders)]
        return [_settings(search, job) for job in jobs]


def settings_of(config: DictConfig, press_name: str) -> Settings:
    plain: Any = OmegaConf.to_container(config, resolve=True)
    return parse_settings(plain, press_name)


def _settings(search: list[str], job: list[str]) -> Settings:
    config = _compose(search + job)
    press_name = config.hydra.runtime.choices.press
    OmegaConf.set_struct(config, False)
    del config["hydra"]
    return settings_of(config, press_name)


def _compose(overrides: list[str]) -> DictConfig:
    try:
        config = compose("config", overrides, return_hydra_config=True)
    except HydraException as error:
        raise _unknown_key(error, overrides) or error from None
    chosen = config.hydra.runtime.choices
    if (chosen["hydra/launcher"], chosen["hydra/sweeper"]) != ("basic", "basic"):
        raise NeedsHydra("Hydra's launchers and sweepers run from the command line only")
    return config


def _unknown_key(error: HydraException, overrides: list[str]) -> KvexpError | None:
    key = next((o.split("=")[0] for o in overrides if f"Could not override '{o.split('=')[0]}'" in str(error)), None)
    if key is None:
        return None
    config = compose("config", [o for o in overrides if o.split("=")[0] in (*GROUPS, "hydra.searchpath")], True)
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(config, parent) if parent else config
    known = [str(k) for k in node if k != "hydra"] if isinstance(node, DictConfig) else []
    owner = f"{parent}={config.hydra.runtime.choices[parent]}" if parent in GROUPS else parent or "kvexp"
    listed = f" It has {', '.join(known)}." if known else ""
    return KvexpError(
        f"{key} is not a setting of {owner}.{_hint(name, known if parent else [*known, *GROUPS])}{listed}"
    )


def _expand(overrides: list[Override], folders: Sequence[Path]) -> list[list[str]]:
    for override in overrides:
        group = override.key_or_group
        if group in GROUPS and not override.is_delete():
            known = choices(group, folders)
            names = override.sweep_string_iterator() if override.is_sweep_override() else [str(override.value())]
            for name in names:
                if name not in known:
                    advice = " For any other model, set model.name." if group == "model" else ""
                    raise KvexpError(
                        f"{group}={name} is unknown.{_hint(name, known)}{advice} Choose from {', '.join(known)}."
                    )
    return [list(job) for batch in BasicSweeper.split_arguments(overrides, None) for job in batch]


def _hint(name: str, known: list[str]) -> str:
    return "".join(f" Did you mean {close}?" for close in get_close_matches(name.lower(), known, n=1))


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parse(parser: OverridesParser, argument: str) -> Override:
    """Hydra's grammar has no room for the brackets and accents of real file names, so those get quoted."""
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise KvexpError(f"'{argument}' is neither a command nor key=value. See python -m kvexp --help")
    is_path = key in _PATH_KEYS
    try:
        if not (is_path and "," in value and Path(value).exists()):
            return parser.parse_overrides([argument])[0]
    except HydraException:
        if not is_path:
            raise KvexpError(
                f"cannot read {argument}. Quote a value with unusual characters: \"{key}='...'\""
            ) from None
    return parser.parse_overrides([f"{key}={_quoted(value)}"])[0]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise KvexpError(str(error).split("\nConfig search path")[0].strip() or str(error.__cause__)) from error
