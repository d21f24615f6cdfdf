"""`model.config`: changes to a model's config.json, at any depth and in either of transformers' spellings of RoPE."""

import copy
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from kvexp.errors import KvexpError

_OLD_ROPE = ("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor")
_SCALED = "factor", "original_max_position_embeddings"
# What each kind of RoPE reads, besides its base.
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "proportional": ("factor", "partial_rotary_factor"),
    "yarn": (*_SCALED, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": (*_SCALED, "attention_factor", "short_factor", "long_factor"),
    "llama3": (*_SCALED, "low_freq_factor", "high_freq_factor"),
}
# Fields that only training, or the stock `generate`, reads.
_INERT = ("use_cache", "initializer_range", "pretraining_tp", "bos_token_id", "pad_token_id", "router_aux_loss_coef")


def overridden(config: Any, stored: dict[str, Any], changes: dict[str, Any]) -> Any:
    """`config` was built from `stored`. Building anew, rather than setting fields, redoes what depends on them."""
    from transformers import PreTrainedConfig

    text = config.get_text_config()
    section = None if text is config else "text_config"
    # A multimodal model's text fields may be given with or without their section.
    edits = [(key, value) for key, value in changes.items() if key != section]
    if section in changes:
        edits += _mapping(changes[section], section).items()
    known = {field.name for field in fields(text)} - {field.name for field in fields(PreTrainedConfig)}
    known |= set(text.attribute_map) | (set(_OLD_ROPE) if "rope_parameters" in known else set())
    for key, _ in edits:
        if key not in known or key in _INERT or key.endswith("dropout"):
            hint = "set model.dtype" if key.endswith("dtype") else f"{text.model_type} reads no such field when it runs"
            raise KvexpError(f"model.config.{key} would change nothing: {hint}")

    def build(chosen: list[tuple[str, Any]]) -> Any:
        whole = copy.deepcopy(stored)
        own = whole.setdefault(section, {}) if section else whole
        if rope := getattr(text, "rope_parameters", None):
            own["rope_parameters"] = copy.deepcopy(rope)
            for key in _OLD_ROPE:
                own.pop(key, None)
        for key, value in chosen:
            if key == "rope_parameters" or key in _OLD_ROPE:
                _change_rope(own["rope_parameters"], key, value)
            else:
                key = text.attribute_map.get(key, key)
                own[key] = _merged(own.get(key), value)
        return type(config).from_dict(whole)

    result, unchanged = build(edits), _effect(build([]))
    for edit in edits:
        others = [other for other in edits if other is not edit]
        if _effect(result) == unchanged or (others and _builds_to(result, build, others)):
            raise KvexpError(f"model.config.{edit[0]}={edit[1]} would change nothing: the model is the same without it")
    return result


def _builds_to(result: Any, build: Any, edits: list[tuple[str, Any]]) -> bool:
    try:
        return _effect(build(edits)) == _effect(result)
    except Exception:  # the others are not valid without it
        return False


def _effect(config: Any) -> dict[str, Any]:
    text = config.get_text_config()
    found = text.to_dict()
    if "sliding_attention" not in (getattr(text, "layer_types", None) or ["sliding_attention"]):
        found = {key: value for key, value in found.items() if "window" not in key}
    return {key: value for key, value in found.items() if key not in ("use_sliding_window", "max_window_layers")}


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise KvexpError(f"model.config.{key} must be a mapping, such as {{key:value}}")
    return value


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _change_rope(rope: dict[str, Any], key: str, value: Any) -> None:
    for parameters, given in _rope_changes(rope, key, value):
        given = {"rope_type" if name == "type" else name: item for name, item in given.items()}
        old, kind = parameters["rope_type"], given.get("rope_type", parameters["rope_type"])
        if kind not in _ROPE_KEYS:
            raise KvexpError(f"model.config.{key}: rope_type must be one of {', '.join(_ROPE_KEYS)}")
        if kind != old:
            for name in {"type", *_ROPE_KEYS.get(old, ())} - {"partial_rotary_factor"}:
                parameters.pop(name, None)
        if unread := given.keys() - parameters.keys() - set(_ROPE_KEYS[kind]):
            raise KvexpError(f"model.config.{key} would change nothing: RoPE of type {kind} reads no {min(unread)}")
        parameters.update(given)


def _rope_changes(rope: dict[str, Any], key: str, value: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Where each kind of layer has its own RoPE, a change that names none is for the full-attention layers."""
    kinds = {name: parameters for name, parameters in rope.items() if isinstance(parameters, dict)}
    if key == "rope_local_base_freq":
        given = {"sliding_attention": {"rope_theta": value}}
    elif key in ("rope_scaling", "rope_parameters"):
        given = {"rope_type": "default"} if value is None else _mapping(value, key)  # type: ignore[dict-item]
    else:
        given = {key: value}
    yield kinds.get("full_attention", rope), {name: item for name, item in given.items() if name not in kinds}
    for name in given.keys() & kinds.keys():
        yield kinds[name], _mapping(given[name], f"{key}.{name}")
