"""Every cell of a grid is composed before any of them runs, so that they can share their work.

An `experiment` preset may hold a `grid`: the union of its `products`, each with the keys in `common` added.
A key on the command line replaces that key in every product.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from yaml import YAMLError

from kvexp.cli.composer import Composer, NeedsHydra, hint
from kvexp.cli.groups import GROUPS, adopt
from kvexp.config import Settings
from kvexp.errors import KvexpError, invalid_settings

_PATH_KEYS = ("dataset.path", "dataset.haystack", "model.name", "output_dir", "press.checkpoint", "experiment_name")
# A key on the command line also replaces these of a preset, which would otherwise win over it or repeat its cells.
_RIVALS = {
    "ratio": ("budget",),
    "budget": ("ratio",),
    "demotion": ("press.structure_demotion", "press.structure_min_repeats"),
    "model": ("model.name", "model.revision"),
    "dataset": ("dataset.path", "dataset.tasks"),
}


class _Grid(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    common: dict[str, Any] = {}
    products: list[dict[str, Any]] = Field([{}], min_length=1)


def compose_grid(
    arguments: Sequence[str], folders: Sequence[Path], multirun: bool, *, launched: bool = False
) -> list[Settings]:
    """`launched` says that this is a launcher's job already."""
    adopt(folders)
    with plain_errors():
        composer = Composer(folders, launched)
        overrides = [_parse(composer, argument) for argument in arguments]
        if any(override.is_hydra_override() for override in overrides):
            raise NeedsHydra
        if not multirun and (sweep := next((o for o in overrides if o.is_sweep_override()), None)):
            key, value = sweep.key_or_group, sweep.get_value_string()
            raise KvexpError(
                f"{sweep.input_line} has several values. Add -m for a grid, or write {key}=[{value}] for a list"
            )
        typed = [o for o in overrides if o.key_or_group != "experiment"]
        cells: dict[str, Settings] = {}
        for experiment in _expand(composer, [o for o in overrides if o.key_or_group == "experiment"]):
            for product, optional in _overridden(_products(composer, experiment), typed):
                for lines in _expand(composer, product):
                    settings = composer.settings(experiment + lines, optional)
                    cells.setdefault(repr(settings), settings)
        return list(cells.values())


def _products(composer: Composer, experiment: list[str]) -> list[list[Override]]:
    try:
        grid = _Grid.model_validate((composer.presets(tuple(experiment)).grid or {}) if experiment else {})
    except ValidationError as error:
        raise KvexpError(f"{experiment[0]}: {invalid_settings(error, 'grid')}") from None
    return [
        [_parse(composer, f"{key}={_spelled(value)}") for key, value in (grid.common | product).items()]
        for product in grid.products
    ]


def _spelled(value: Any) -> str:
    """A YAML value as the command line has it."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value)


def _overridden(products: list[list[Override]], typed: list[Override]) -> Iterator[tuple[list[Override], set[str]]]:
    """Each product under the command line, and the keys that its cells may lack."""
    given = {override.key_or_group for override in typed}
    replaced = given | {rival for key in given for rival in _RIVALS.get(key, ())}
    named = {override.key_or_group for product in products for override in product}
    for product in products:
        own = {override.key_or_group for override in product}
        # Options meant for a preset that the command has replaced, and options meant for another product.
        optional = {key for key in own - given if key.partition(".")[0] in given} | (given & named - own)
        yield [o for o in product if o.key_or_group not in replaced] + typed, optional


def _expand(composer: Composer, overrides: list[Override]) -> list[list[str]]:
    for override in overrides:
        group = override.key_or_group
        if group in GROUPS and not override.is_delete() and composer.chooses_preset(override):
            known = composer.options(group)
            names = list(override.sweep_string_iterator()) if override.is_sweep_override() else [str(override.value())]
            for name in (name for name in names if name not in known):
                advice = " For any other model, set model.name." if group == "model" else ""
                raise KvexpError(
                    f"{group}={name} is unknown.{hint(name, known)}{advice} Choose from {', '.join(known)}."
                )
        if override.is_sweep_override() and not override.is_discrete_sweep():
            raise KvexpError(f"{override.input_line} needs a sweeper that samples, such as hydra/sweeper=optuna")
        if override.is_sweep_override() and next(iter(override.sweep_string_iterator()), None) is None:
            raise KvexpError(f"{override.input_line} gives no value")
    deletions = [str(override.input_line) for override in overrides if override.is_delete()]
    [jobs] = BasicSweeper.split_arguments([o for o in overrides if not o.is_delete()], None)
    return [job + deletions for job in jobs]


def _parse(composer: Composer, argument: str) -> Override:
    """Hydra's grammar has no room for the brackets and accents of real file names, so those get quoted."""
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise KvexpError(f"'{argument}' is neither a command nor key=value. See python -m kvexp --help")
    is_path = key in _PATH_KEYS
    try:
        if not (is_path and "," in value and Path(value).exists()):
            return composer.parse(argument)
    except HydraException:
        if not is_path:
            raise KvexpError(
                f"cannot read {argument}. Quote a value with unusual characters: \"{key}='...'\""
            ) from None
    return composer.parse(f"{key}={QuotedString(value, Quote.single).with_quotes()}")


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise KvexpError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except (HydraException, YAMLError) as error:
        raise KvexpError(str(error).split("\nConfig search path")[0].strip() or str(error.__cause__)) from error
