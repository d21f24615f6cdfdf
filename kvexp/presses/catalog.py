"""From a preset's keys to a press.

A preset names up to four parts. Each is a class name (`SnapKV`, or `my_module.MyScorer`), or a mapping with `name`
and options for that part alone. Every other key is an option, and goes to each part that has a field of that name.
"""

import importlib
from dataclasses import replace
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from kvexp.config import PressSettings
from kvexp.errors import KvexpError, invalid_settings
from kvexp.models.architecture import Architecture
from kvexp.presses import allocators, decoding, scorers, transforms
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.component import Component
from kvexp.presses.decoding.base import DecodingRule
from kvexp.presses.press import Press
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.transforms.base import Transform

C = TypeVar("C", bound=Component)
PARTS: dict[str, type[Component]] = {
    "scorer": Scorer,
    "allocator": Allocator,
    "transform": Transform,
    "decoding": DecodingRule,
}
_KEYS = {"decoding": "while_decoding"}  # `decoding` is an option of DMS
_BUILT_IN = {Scorer: scorers, Allocator: allocators, Transform: transforms, DecodingRule: decoding}


def build_press(settings: PressSettings, seed: int = 0) -> Press:
    """Checks every option. The press is ready once `bind_press` has shown it the model."""
    given = dict(settings.model_extra or {})
    specs = {part: given.pop(_KEYS.get(part, part), None) for part in PARTS}
    builder = _Builder(given, seed)
    parts: dict[str, Any] = {part: builder.build(spec, PARTS[part]) for part, spec in specs.items() if spec is not None}
    if unused := sorted(set(given) - builder.used):
        raise KvexpError(
            f"press.{unused[0]} is not an option of this press, which has {sorted(builder.offered) or 'none'}"
        )
    if "allocator" in parts and "scorer" not in parts:
        raise KvexpError("press.allocator needs a press.scorer")
    if "decoding" in parts and not parts["decoding"].is_on:
        del parts["decoding"]
    press = Press(
        **parts, structure_demotion=settings.structure_demotion, structure_min_repeats=settings.structure_min_repeats
    )
    if press.scorer is None:
        return press
    if not press.allocator.uses_ratio and press.scorer.at(0.5) != press.scorer:
        raise KvexpError(f"{type(press.scorer).__name__} needs the ratio, which this allocator does not take")
    return replace(press, scorer=press.allocator.prepare(press.scorer))


def bind_press(press: Press, architecture: Architecture) -> Press:
    if press != Press() and not architecture.compressible:
        raise KvexpError(
            f"every layer of {architecture.name} has a sliding window, and those stay uncompressed: there is nothing "
            "to press. `+model.config.sliding_window=null` runs it with full attention"
        )
    return replace(press, **{part: _bound(getattr(press, part), architecture) for part in PARTS})


def _bound(value: Any, architecture: Architecture) -> Any:
    if isinstance(value, tuple):
        return tuple(_bound(item, architecture) for item in value)
    if not isinstance(value, Component):
        return value
    return value.model_copy(update={name: _bound(field, architecture) for name, field in value}).bind(architecture)


class _Builder:
    def __init__(self, options: dict[str, Any], seed: int) -> None:
        self.options, self.seed = options, seed
        self.used: set[str] = set()
        self.offered: set[str] = set()

    def build(self, spec: Any, kind: type[C]) -> C:
        pinned = dict(spec) if isinstance(spec, dict) else {"name": spec}
        cls = _find(pinned.pop("name", None), kind) if kind in _BUILT_IN else kind
        for name, field in cls.model_fields.items():
            nested = _component_type(field.annotation)
            if nested is not None:
                if isinstance(pinned.get(name), list):
                    pinned[name] = tuple(self.build(item, nested) for item in pinned[name])
                elif name in pinned:
                    pinned[name] = self.build(pinned[name], nested)
                continue
            self.offered.add(name)
            if name in self.options and name not in pinned:
                pinned[name] = self.options[name]
                self.used.add(name)
        if "seed" in cls.model_fields and pinned.get("seed") is None:
            pinned["seed"] = self.seed
        try:
            return cls(**pinned)
        except ValidationError as error:
            raise invalid_settings(error, "press") from None


def _component_type(annotation: Any) -> type[Component] | None:
    """For a field that holds a component, or a tuple of them."""
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Component)), None)


def _find(name: Any, kind: type[C]) -> type[C]:
    module_name, _, class_name = str(name).rpartition(".")
    try:
        module = importlib.import_module(module_name) if module_name else _BUILT_IN[kind]
    except Exception as error:  # the user's own code
        raise KvexpError(f"cannot import {module_name} for {name}: {type(error).__name__}: {error}") from error
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, kind)):
        known = sorted(key for key, value in vars(_BUILT_IN[kind]).items() if isinstance(value, type))
        raise KvexpError(f"{name} is not a {kind.__name__}. Give `module.Class`, or one of {', '.join(known)}")
    return found
