"""From a preset's keys to a press.

A preset names its parts. Each is a class name (`SnapKV`, or `my_module.MyScorer`), or a mapping with `name` and options
for that part alone; from Python, also a class or an instance. Every other key is an option.
"""

import importlib
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, get_args

from pydantic import ValidationError

from kvexp.config import PressSettings, QuantSettings, Settings
from kvexp.errors import KvexpError, invalid_settings
from kvexp.models.architecture import Architecture
from kvexp.presses import adjusters, allocators, decoding, quantisers, scorers, transforms
from kvexp.presses.adjusters.base import Adjuster
from kvexp.presses.adjusters.demotion import StructureDemotion
from kvexp.presses.allocators.base import Allocator
from kvexp.presses.checkpoint import Checkpointed
from kvexp.presses.chunked import check_chunks
from kvexp.presses.component import Component
from kvexp.presses.decoding.base import DecodingRule
from kvexp.presses.options import Draft, hand_out
from kvexp.presses.press import Press
from kvexp.presses.quantisers.base import Quantiser
from kvexp.presses.scorers import kvpress
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import FAULTS, as_failure, blaming
from kvexp.presses.transforms.base import Transform

# By a preset's key: the field of `Press`, and what it holds.
PARTS: dict[str, tuple[str, type[Component]]] = {
    "scorer": ("scorer", Scorer),
    "adjuster": ("adjusters", Adjuster),
    "allocator": ("allocator", Allocator),
    "transform": ("transforms", Transform),
    "while_decoding": ("decoding", DecodingRule),  # `decoding` is an option of DMS
}
_SEVERAL = (Adjuster, Transform)
_BUILT_IN = {Scorer: scorers, Adjuster: adjusters, Allocator: allocators, Transform: transforms, DecodingRule: decoding}
_BUILT_IN[Quantiser] = quantisers
_ALIASES = {"Block": "BlockByBlock", "Composed": "Cascade", "Composite": "CompositeTokens"}


def press_of(settings: Settings) -> Press:
    """All that a cell does to its cache, without the parts that cannot act."""
    try:
        press = build_press(settings.press, settings.seed, settings.prefill_chunk).effective(settings.ratio)
    except KvexpError as error:
        raise type(error)(f"press={settings.press_name}: {error}") from None
    return replace(press, quantiser=build_quantiser(settings.quant, settings.seed))


def build_quantiser(settings: QuantSettings, seed: int = 0) -> Quantiser | None:
    options = dict(settings.model_extra or {})
    if settings.quantiser is None:
        if options:
            raise KvexpError(f"quant.{min(options)} needs a quantiser: set quant= or quant.quantiser")
        return None
    draft = _draft("quantiser", settings.quantiser, Quantiser, [])
    draft.options |= options
    return _build(draft, seed, "quant")


def build_press(settings: PressSettings, seed: int = 0, prefill_chunk: int | None = None) -> Press:
    """Checks every option. The press is ready once `bind_press` has shown it the model."""
    options = dict(settings.model_extra or {})
    drafts: list[Draft] = []
    drafted = {}
    for key, (name, kind) in PARTS.items():
        if (spec := options.pop(key, None)) is not None:
            drafted[name] = _draft(key, spec, kind, drafts, several=kind in _SEVERAL)
    hand_out(options, drafts)
    parts = {name: _build(draft, seed) for name, draft in drafted.items()}
    if "allocator" in parts and "scorer" not in parts:
        raise KvexpError("press.allocator needs a press.scorer")
    if "decoding" in parts and not parts["decoding"].is_on:
        del parts["decoding"]
    if settings.structure_demotion:
        demotion = StructureDemotion(
            factor=settings.structure_demotion,
            min_repeats=settings.structure_min_repeats,
            joiners=settings.structure_joiners,
        )
        parts["adjusters"] = demotion, *parts.get("adjusters", ())
    press = Press(**parts, prefill_chunk=prefill_chunk)
    if late := [transform for transform in press.transforms[1:] if transform.reads_evicted]:
        raise KvexpError(f"{late[0].title} reads the evicted pairs, so it must be the first of press.transform")
    if press.scorer is None:
        return press
    with blaming("the press"):
        if prefill_chunk is not None:
            check_chunks(press)
        if not press.allocator.uses_ratio and press.scorer.at(0.5) != press.scorer:
            raise KvexpError(f"{press.scorer.title} needs the ratio, which this allocator does not take")
        return replace(press, scorer=press.allocator.prepare(press.scorer))


def bind_press(press: Press, architecture: Architecture) -> Press:
    if press != Press() and not architecture.compressible:
        raise KvexpError(
            f"every layer of {architecture.name} has a sliding window, and those stay uncompressed: there is nothing "
            "to press. `+model.config.sliding_window=null` runs it with full attention"
        )
    try:
        return replace(press, **{f.name: _bound(getattr(press, f.name), architecture) for f in fields(press)})
    except KvexpError:
        raise
    except FAULTS as error:
        return replace(press, fault=str(as_failure(error, "the press")))


def checkpointed_parts(value: Any) -> Iterator[Checkpointed]:
    """Of a press, at any depth."""
    if isinstance(value, Checkpointed):
        yield value
    if isinstance(value, Press | Component):
        value = tuple(vars(value).values())
    for item in value if type(value) is tuple else ():
        yield from checkpointed_parts(item)


def _bound(value: Any, architecture: Architecture) -> Any:
    if type(value) is tuple:
        return tuple(_bound(item, architecture) for item in value)
    if not isinstance(value, Component):
        return value
    return value.model_copy(update={name: _bound(field, architecture) for name, field in value}).bind(architecture)


def _draft(key: str, spec: Any, kind: type[Component], drafts: list[Draft], several: bool = False) -> Any:
    """Appends to `drafts` every part that `spec` names, its inner ones too."""
    if several:
        return tuple(_draft(key, item, kind, drafts) for item in (spec if isinstance(spec, list | tuple) else [spec]))
    options = dict(spec) if isinstance(spec, dict) else {"name": spec}
    named = options.pop("name", None)
    if isinstance(named, kind):
        drafts.append(Draft(key, type(named), dict(named), options, named))
        return drafts[-1]
    if kind is Scorer and not isinstance(named, type) and kvpress.is_scorer(type(named)):
        return kvpress.KvpressScorer.of(named)
    cls = _find(named, kind) if kind in _BUILT_IN else kind
    if not issubclass(cls, Component):
        drafts.append(Draft(key, cls, kvpress.defaults(cls), options))
        return drafts[-1]
    inner = {name: part for name, field in cls.model_fields.items() if (part := _component_type(field.annotation))}
    draft = Draft(key, cls, {name: f.default for name, f in cls.model_fields.items() if name not in inner}, options)
    drafts.append(draft)
    for name in (name for name in inner if options.get(name) is not None):
        many = isinstance(options[name], list | tuple)
        options[name] = _draft(f"{key}.{name}", options[name], inner[name], drafts, many)
    return draft


def _build(draft: Any, seed: int, group: str = "press") -> Any:
    if type(draft) is tuple:
        return tuple(_build(item, seed) for item in draft)
    if not isinstance(draft, Draft):
        return draft
    options = {name: _build(value, seed) for name, value in draft.options.items()}
    if draft.instance is not None:
        if not options:
            return draft.instance
        options = dict(draft.instance) | options
    if "seed" in draft.defaults and options.get("seed") is None:
        options["seed"] = seed
    with blaming(draft.cls.__name__):
        try:
            part = draft.cls(**options)
        except ValidationError as error:
            raise invalid_settings(error, group) from None
    return part if isinstance(part, Component) else kvpress.KvpressScorer.of(part, options)


def _component_type(annotation: Any) -> type[Component] | None:
    """For a field that holds a component, or a tuple of them."""
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Component)), None)


def _find(name: Any, kind: type[Component]) -> type:
    found = name
    if isinstance(name, str):
        module_name, _, class_name = _ALIASES.get(name, name).rpartition(".")
        try:
            module = importlib.import_module(module_name) if module_name else _BUILT_IN[kind]
        except Exception as error:  # the user's own code
            raise KvexpError(f"cannot import {module_name} for {name}: {type(error).__name__}: {error}") from error
        found = getattr(module, class_name, None)
    if not (isinstance(found, type) and (issubclass(found, kind) or (kind is Scorer and kvpress.is_scorer(found)))):
        known = sorted(key for key, value in vars(_BUILT_IN[kind]).items() if isinstance(value, type))
        raise KvexpError(f"{name} is not a {kind.__name__}. Give `module.Class`, or one of {', '.join(known)}")
    return found
