"""The library's keywords become the command's settings, and so pass the same checks."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvexp.config import Settings
from kvexp.errors import KvexpError, invalid_settings
from kvexp.library.policy import Policy
from kvexp.models.architecture import Architecture
from kvexp.presets import load_preset, overlaid
from kvexp.presses.catalog import bind_press, press_of
from kvexp.presses.press import Press

log = logging.getLogger(__name__)

_CELL_KEYS = ("budget", "prefill_chunk", "seed")  # keywords of `compress` that are not options of the press


def changed(settings: Settings, **keys: Any) -> Settings:
    try:
        return Settings.model_validate(dict(settings) | keys)
    except ValidationError as error:
        raise invalid_settings(error) from None


def checked_text(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise KvexpError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KvexpError(f"{what} is not valid Unicode at character {error.start}") from None
    return str(text)


def with_press(
    settings: Settings, press: Any, ratio: float | None, options: dict[str, Any], folders: Sequence[Path]
) -> Settings:
    """`press` is a preset's name or keys, or a scorer."""
    keys = {key: options.pop(key) for key in _CELL_KEYS if key in options}
    if "quant" in options:
        keys["quant"] = _quant_keys(options.pop("quant"), folders)
    if ratio is not None and keys.get("budget") is not None:
        raise KvexpError("give ratio or budget, not both")
    if isinstance(press, str):
        name, preset = press, load_preset("press", press, folders)
    elif press is None:
        raise KvexpError('the press must be a preset or a scorer; "no_press" keeps everything')
    else:
        name, preset = type(press).__name__, press if isinstance(press, dict) else {"scorer": press}
    if "demotion" in options:
        preset = preset | load_preset("demotion", options.pop("demotion"), folders)
    if keys.get("budget") is not None or ratio is not None:
        keys["ratio"] = ratio
    elif own := getattr(press, "compression_ratio", None):  # a kvpress object's
        keys["ratio"] = own
    return changed(settings, press_name=name, press=overlaid(preset, options), **keys)


def _quant_keys(quant: Any, folders: Sequence[Path]) -> dict[str, Any]:
    """From a preset's name, a mapping of that `name` and options, a preset's own keys, or a quantiser."""
    given = {"name": quant} if isinstance(quant, str) else quant if isinstance(quant, dict) else {"quantiser": quant}
    return given if "quantiser" in given else overlaid(load_preset("quant", str(given.get("name")), folders), given)


def policy_of(settings: Settings, architecture: Architecture, has_ratio: bool) -> Policy:
    press = press_of(settings)
    try:
        press = bind_press(press, architecture)
    except KvexpError as error:
        raise KvexpError(f"press={settings.press_name}: {error}") from None
    if has_ratio and not press.uses_ratio and press.unquantised != Press():
        log.warning("press=%s takes no ratio or budget: its own options decide what it keeps.", settings.press_name)
    return Policy.of(settings, press)


def with_sampling(settings: Settings, sampling: Any, filters: dict[str, Any], folders: Sequence[Path]) -> Settings:
    preset = sampling if isinstance(sampling, dict) else load_preset("sampling", str(sampling), folders)
    given = {key: value for key, value in filters.items() if value is not None}
    if given and "temperature" not in given and not preset.get("temperature"):
        raise KvexpError("top_p and top_k need a temperature above 0")
    return changed(settings, sampling=preset | given)
