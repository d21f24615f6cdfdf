"""The one path from text to answer: `documents` is its face for users, and `scheduler` for the runner."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvexp.library.loading import LanguageModel


def load(
    model: Any = "smollm2_135m", tokenizer: Any = None, *, config_dir: Path | str | None = None, **keys: Any
) -> "LanguageModel":
    """A preset, a Hub id or a folder, with the `model.*` keys; or a loaded transformers model and its tokenizer.

    >>> kvexp.load("smollm2_135m").prefill(text).compress("kvzip", ratio=0.8).ask("Who signed it?")

    `config_dir` holds presets of your own. Bad input raises `kvexp.errors.KvexpError`.
    """
    from kvexp.library import loading  # here, so that `import kvexp` costs nothing

    return loading.load(model, tokenizer, config_dir, keys)
