"""From a command's arguments to the cells of its grid, all composed before any runs, so that they can share work.

An `experiment` preset may hold a `grid`: the union of its `products`, each with the keys in `common` added.
A key on the command line replaces that key in every product. An option goes to the presets that have it.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvexp.cli.cell import Presets, merge_presets, plain_errors, settings_of
from kvexp.cli.overrides import check_size, parse, read, spellings
from kvexp.config import GROUPS, Settings
from kvexp.errors import KvexpError, did_you_mean, invalid_settings
from kvexp.presets import adopt, check_known, choices

# A key on the command line also replaces these of a preset, which would otherwise win over it or repeat its cells.
_RIVALS = {
    "ratio": ("budget",),
    "budget": ("ratio",),
    "demotion": ("press.structure_demotion", "press.structure_min_repeats", "press.structure_joiners"),
    "model": ("model.name", "model.revision"),
    "dataset": ("dataset.path", "dataset.tasks"),
    "sampling": ("sampling.temperature", "sampling.top_p", "sampling.top_k"),
}


class NeedsHydra(KvexpError):
    """The configuration names a launcher or sweeper, which only Hydra's own command line can drive."""

    def __init__(self) -> None:
        super().__init__("Hydra's launchers and sweepers run from the command line only")


class Axis(NamedTuple):
    override: Override
    values: list[str]
    chooses_preset: bool

    @property
    def key(self) -> str:
        return self.override.key_or_group

    @property
    def lines(self) -> list[str]:
        if not self.override.is_sweep_override():
            return [str(self.override.input_line)]
        return [f"{self.override.get_key_element()}={value}" for value in self.values]


class _Grid(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    common: dict[str, Any] = {}
    products: list[dict[str, Any]] = Field([{}], min_length=1)


def compose_grid(arguments: Sequence[str], folders: Sequence[Path], multirun: bool) -> list[Settings]:
    with plain_errors():
        overrides = [read(argument) for argument in arguments]
        if any(override.is_hydra_override() for override in overrides):
            raise NeedsHydra
        if not multirun and (swept := next((o for o in overrides if o.is_sweep_override()), None)):
            key, value = swept.key_or_group, swept.get_value_string()
            raise KvexpError(
                f"{swept.input_line} has several values. Add -m for a grid, or write {key}=[{value}] for a list"
            )
        sweep = Sweep(overrides, folders)
        if sweep.names_a_plugin:
            raise NeedsHydra
        return sweep.cells()


class Sweep:
    """A grid's products, counted and checked before any is expanded. No cell need have a key in `optional`."""

    def __init__(self, overrides: Sequence[Override], folders: Sequence[Path], optional: Collection[str] = ()) -> None:
        adopt(folders)
        self._names = cache(lambda group: choices(group, folders))
        self._merged = cache(lambda lines: merge_presets(lines, folders))
        self.typed = self._axes(overrides)
        products = list(self._products())
        check_size(sum(math.prod(len(axis.values) for axis in axes) for axes in products), "The product of the values")
        # For each product, each choice of presets with the axes that apply to it.
        self._parts = [list(self._by_presets(axes)) for axes in products]

        given = {axis.key for axis in self.typed}
        _check_used([axis for axis in self.typed if axis.key not in optional], list(itertools.chain(*self._parts)))
        for axes, parts in zip(products, self._parts, strict=True):
            # An experiment's option may be meant for a preset that the command has replaced.
            _check_used([axis for axis in axes if not {axis.key, axis.key.partition(".")[0]} & given], parts)

    @property
    def names_a_plugin(self) -> bool:
        return any(presets.names_a_plugin for presets, _ in itertools.chain(*self._parts))

    def cells(self) -> list[Settings]:
        distinct = {repr(cell): cell for cell in itertools.starmap(settings_of, self._configs())}
        cells, given = list(distinct.values()), {axis.key for axis in self.typed}
        for reference in {cell.reference for cell in cells if cell.reference}:
            check_known("reference", reference, self._names("press"))
        filters = given & {"sampling.top_p", "sampling.top_k"}
        if filters and not given & {"sampling", "sampling.temperature"} and not cells[0].sampling.temperature:
            raise KvexpError(f"{min(filters)} changes nothing in greedy decoding: set sampling.temperature too")
        return cells

    def _configs(self) -> Iterator[tuple[DictConfig, str | None]]:
        for presets, axes in itertools.chain(*self._parts):
            for lines in itertools.product(*(axis.lines for axis in axes)):
                yield presets.overridden([parse(line) for line in lines]), presets.chosen.get("press")

    def _axes(self, overrides: Sequence[Override]) -> list[Axis]:
        """Of two for one key the later wins, and deletions come last."""
        axes = []
        for override in {o.get_key_element(): o for o in sorted(overrides, key=Override.is_delete)}.values():
            group = override.key_or_group
            known = self._names(group)
            axis = Axis(override, spellings(override, known), bool(known) and not isinstance(override.value(), dict))
            if group in GROUPS and axis.chooses_preset and not override.is_delete():
                advice = " For any other model, set model.name." if group == "model" else ""
                for line in axis.lines:
                    check_known(group, str(parse(line).value()), known, advice)
            axes.append(axis)
        return axes

    def _products(self) -> Iterator[list[Axis]]:
        typed = [axis for axis in self.typed if axis.key != "experiment"]
        replaced = {key for axis in typed for key in (axis.key, *_RIVALS.get(axis.key, ()))}
        experiments = [line for axis in self.typed if axis.key == "experiment" for line in axis.lines]
        if not experiments:
            yield typed
        for experiment in experiments:
            try:
                grid = _Grid.model_validate(self._merged((experiment,)).grid or {})
            except ValidationError as error:
                raise KvexpError(f"{experiment}: {invalid_settings(error, 'grid')}") from None
            for product in grid.products:
                own = (read(f"{key}={_spelled(value)}") for key, value in (grid.common | product).items())
                yield self._axes([parse(experiment), *(o for o in own if o.key_or_group not in replaced)]) + typed

    def _by_presets(self, axes: list[Axis]) -> Iterator[tuple[Presets, list[Axis]]]:
        keys = [axis for axis in axes if not axis.chooses_preset]
        added = tuple(f"{axis.key}." for axis in keys if _is_addition(axis))
        for lines in itertools.product(*(axis.lines for axis in axes if axis.chooses_preset)):
            presets = self._merged(lines)
            yield presets, [a for a in keys if _is_addition(a) or presets.has(a.key) or a.key.startswith(added)]


def _is_addition(axis: Axis) -> bool:
    return axis.override.type in (OverrideType.ADD, OverrideType.FORCE_ADD)


def _spelled(value: Any) -> str:
    """A YAML value as the command line has it."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value)


def _check_used(axes: Sequence[Axis], parts: Sequence[tuple[Presets, list[Axis]]]) -> None:
    used = {axis.key for _, applied in parts for axis in applied}
    for key in (axis.key for axis in axes if not axis.chooses_preset and axis.key not in used):
        parent, _, name = key.rpartition(".")
        known = list(dict.fromkeys(other for presets, _ in parts for other in presets.keys_under(parent)))
        owners = list(dict.fromkeys(str(presets.chosen.get(parent)) for presets, _ in parts))
        owner = f"{parent}={','.join(owners)}" if parent in GROUPS else parent or "kvexp"
        listed = f" {'They have' if owners[1:] else 'It has'} {', '.join(known)}."
        hint = did_you_mean(name, known if parent else [*known, *GROUPS])
        raise KvexpError(
            f"{key} is not a setting of {owner}.{hint}{listed if known else f' To add it, write +{key}=...'}"
        )
