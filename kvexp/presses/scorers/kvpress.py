"""Any object with kvpress's `score(module, hidden_states, keys, values, attentions, kwargs)`, as a scorer."""

import copy
import inspect
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Self

import torch
from pydantic import InstanceOf
from torch import Tensor

from kvexp.engine.layer import Layer
from kvexp.errors import KvexpError
from kvexp.presses.budget import Ratio
from kvexp.presses.component import Component
from kvexp.presses.scorers.base import Scorer

log = logging.getLogger(__name__)
RATIO = "compression_ratio"
_NOT_SCORING = {"__init__", "__post_init__", "__repr__", "__eq__", "__annotate_func__", "compress", "forward_hook"}


def is_scorer(cls: type) -> bool:
    if issubclass(cls, Component) or not callable(getattr(cls, "score", None)):
        return False
    try:
        inspect.signature(cls.score).bind(*range(6 + inspect.isfunction(inspect.getattr_static(cls, "score"))))  # type: ignore[attr-defined]
    except TypeError:
        return False
    return True


def defaults(cls: type) -> dict[str, Any]:
    """Its options. The ratio is the cell's."""
    return {name: given.default for name, given in inspect.signature(cls).parameters.items() if name != RATIO}


@dataclass(frozen=True)
class Wrapped:
    cls: type
    state: str  # tells two objects of the class apart
    instance: Any = field(compare=False, repr=False)


class KvpressScorer(Scorer):
    wrapped: InstanceOf[Wrapped]
    ratio: float | None = None

    @classmethod
    def of(cls, instance: Any, options: dict[str, Any] | None = None) -> Self:
        """`options` are those that it was built from, if they are known."""
        if options and RATIO in options:
            raise KvexpError(f"press.scorer.{RATIO} is not an option: give ratio=")
        if sum("compress" in vars(base) for base in type(instance).__mro__) > 2:  # BasePress's and ScorerPress's
            log.warning(
                "%s has a compress method of its own, which is not run: only score is.", type(instance).__name__
            )
        state = _state(instance) if options is None else repr(sorted(options.items()))
        return cls(wrapped=Wrapped(type(instance), state, _copy(instance, None)))

    @property
    def title(self) -> str:
        return self.wrapped.cls.__name__

    def at(self, ratio: Ratio) -> Self:
        return self.model_copy(update={"ratio": float(ratio)}) if _reads_ratio(self.wrapped.instance) else self

    def score(self, layer: Layer) -> Tensor:
        def prepared() -> Any:
            press = _copy(self.wrapped.instance, self.ratio)
            if hasattr(press, "post_init_from_model"):
                press.post_init_from_model(layer.model.network)
            return press

        press = layer.model.loaded(self, prepared)
        try:
            scores = press.score(*_arguments(layer.copy(), None))
        except (AssertionError, AttributeError, TypeError) as error:
            if layer.hidden is None:
                raise KvexpError(f"{self.title} failed where only the cache is left to score: {error!r}") from error
            # kvpress has attention weights under eager attention alone. They are quadratic, so they come second.
            scores = press.score(*_arguments(layer.copy(), layer.attention(layer.n_tokens).flatten(0, 1)[None]))
        return scores[0] if isinstance(scores, Tensor) and scores.ndim == 3 else scores


def _arguments(layer: Layer, attentions: Tensor | None) -> tuple:
    decoder, dtype = layer.model.decoder, layer.keys.dtype
    module = copy.copy(layer.model.attention_module(layer.number))
    vars(module)["rotary_emb"] = getattr(decoder, "rotary_emb", None)  # as kvpress sets it, but on a copy
    positions = (layer.positions if layer.query_positions is None else layer.query_positions)[:1]
    frequencies = layer.rope.frequencies
    if not len(frequencies):  # a layer without RoPE turns by no angle
        frequencies = torch.zeros(layer.keys.shape[2] // 2)
    angles = (positions[..., None] * frequencies.to(positions.device)).repeat(1, 1, 2)
    hidden = None if layer.hidden is None else layer.hidden[None]
    kwargs = {
        "hidden_states": hidden,
        "position_embeddings": tuple((x * layer.rope.gain).to(dtype) for x in (angles.cos(), angles.sin())),
        "position_ids": positions,
        "cache_position": positions[0],
        "attention_mask": None,
    }
    attentions = None if attentions is None else attentions.to(dtype)
    return module, hidden, layer.keys[None], layer.values[None], attentions, kwargs


def _inner(instance: Any) -> dict[str, Any]:
    """The scorers that it wraps."""
    return {name: value for name, value in getattr(instance, "__dict__", {}).items() if is_scorer(type(value))}


def _copy(instance: Any, ratio: float | None) -> Any:
    """Where no ratio is expected to matter it is None, so that reading it fails rather than misleads."""
    twin = copy.copy(instance)
    for name, value in _inner(instance).items():
        vars(twin)[name] = _copy(value, ratio)
    if RATIO in getattr(twin, "__dict__", {}):
        vars(twin)[RATIO] = ratio
    return twin


def _state(value: Any) -> str:
    if is_scorer(type(value)):
        held = getattr(value, "__dict__", {})
        return repr([type(value), {name: _state(item) for name, item in held.items() if name != RATIO}])
    return repr(value) + (f" at {id(value)}" if isinstance(value, Tensor | torch.nn.Module) else "")


def _reads_ratio(instance: Any) -> bool:
    """Few scorers do, and the others run once for all ratios."""

    def names(code: CodeType) -> Iterator[Any]:
        yield from code.co_names
        for constant in code.co_consts:
            yield from names(constant) if isinstance(constant, CodeType) else [constant]

    members = (m for base in type(instance).__mro__ for name, m in vars(base).items() if name not in _NOT_SCORING)
    functions = (inspect.unwrap(getattr(member, "fget", member)) for member in members)
    own = any(RATIO in names(function.__code__) for function in functions if inspect.isfunction(function))
    return own or any(map(_reads_ratio, _inner(instance).values()))
