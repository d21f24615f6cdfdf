"""A model for notebooks and scripts."""

from collections.abc import Sequence
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from kvexp.config import ModelSettings, Settings
from kvexp.engine.check import load_checked
from kvexp.errors import KvexpError, invalid_settings
from kvexp.library.documents import CompressedDocument, Document
from kvexp.library.keywords import changed, checked_text
from kvexp.library.policy import UNCOMPRESSED
from kvexp.library.reading import Reading
from kvexp.models.source import Source, local_accelerator
from kvexp.presets import adopt, choices, load_preset, overlaid

QUESTION_ROOM = 1024  # tokens that truncation leaves
_PROMPT_KEYS = ("system", "thinking", "truncate", "max_context_tokens")


class LanguageModel:
    def __init__(self, source: Source, folders: Sequence[Path]) -> None:
        self.settings = Settings.model_validate(
            {"press_name": "no_press", "model": source.settings, "press": {}, "dataset": None}
        )
        self.engine, self.prompter, self.folders = load_checked(source), source.prompter, folders

    def __repr__(self) -> str:
        model = self.settings.model
        return f"<LanguageModel {model.name}, {model.dtype} on {model.device}>"

    def prefill(self, text: str, **prompt: Any) -> Document:
        """Read a text once. The keywords are `system`, `thinking`, `truncate` and `max_context_tokens`."""
        if unknown := sorted(set(prompt) - set(_PROMPT_KEYS)):
            raise KvexpError(f"{unknown[0]} is not a keyword of prefill, which takes {', '.join(_PROMPT_KEYS)}")
        return Document(self._reading(text, prompt))

    def compress(self, text: str, press: Any, ratio: float | None = None, **options: Any) -> CompressedDocument:
        """`prefill(text).compress(press)` in one step, which holds less meanwhile. It takes the keywords of both."""
        prompt = {key: options.pop(key) for key in _PROMPT_KEYS if key in options}
        return CompressedDocument(self._reading(text, prompt), None, press, ratio, options)

    def _reading(self, text: str, prompt: dict[str, Any]) -> Reading:
        text, settings = checked_text(text, "the document"), changed(self.settings, **prompt)
        if settings.truncate and not settings.max_context_tokens:  # or each question would need a cut of its own
            window = self.prompter.window
            settings = changed(settings, max_context_tokens=window - min(QUESTION_ROOM, window // 4))
        return Reading(self.engine, self.prompter, self.folders, text, settings, UNCOMPRESSED)


def load(model: Any, tokenizer: Any, config_dir: Path | str | None, keys: dict[str, Any]) -> LanguageModel:
    folders = [] if config_dir is None else [Path(config_dir).expanduser()]
    adopt(folders)
    for key in {"dtype", "device"} & set(keys):
        keys[key] = str(keys[key]).removeprefix("torch.")
    if isinstance(model, torch.nn.Module):
        if tokenizer is None:
            raise KvexpError("a loaded model needs its tokenizer: kvexp.load(model, tokenizer)")
        if fixed := sorted(set(keys) - {"chat_template", "check"}):
            raise KvexpError(f"{fixed[0]} cannot be set for a model that is loaded already")
        named = {"name": getattr(model, "name_or_path", "") or type(model).__name__}
        return LanguageModel(Source.of(model, tokenizer, _model_settings(named | keys)), folders)
    if not isinstance(model, str | PathLike) or tokenizer is not None:
        raise KvexpError("kvexp.load takes a preset, a Hub id or a folder, or else a loaded model and its tokenizer")
    settings = _model_settings(overlaid(_preset(model, folders), keys))
    return LanguageModel(Source(settings, local_accelerator(), hashed=False), folders)


def _preset(model: str | PathLike, folders: Sequence[Path]) -> dict[str, Any]:
    known, name = choices("model", folders), str(model)
    is_mistyped = "/" not in name and not Path(name).exists() and get_close_matches(name, known)
    return load_preset("model", name, folders) if model in known or is_mistyped else {"name": name}


def _model_settings(keys: dict[str, Any]) -> ModelSettings:
    try:
        return ModelSettings.model_validate(keys)
    except ValidationError as error:
        raise invalid_settings(error, "model") from None
