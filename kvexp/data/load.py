"""From settings to rows."""

from collections.abc import Callable, Sequence

from kvexp.data.files import load_file
from kvexp.data.hub import load_benchmark, load_hub
from kvexp.data.metrics import require_metrics
from kvexp.data.passages import load_text
from kvexp.data.practice import load_practice
from kvexp.data.rows import Row
from kvexp.data.settings import (
    BenchmarkSettings,
    DatasetSettings,
    FileSettings,
    HubSettings,
    PracticeSettings,
    ScoredSettings,
    ShortSettings,
    SyntheticSettings,
    TextSettings,
)
from kvexp.data.short import load_short
from kvexp.data.synthetic.generate import generate
from kvexp.errors import KvexpError


def load_rows(
    settings: DatasetSettings, *, seed: int, count_tokens: Callable[[str], int], window: int | None = None
) -> Sequence[Row]:
    """The selected rows in dataset order, held on disk.

    Only rows that are made to a length call `count_tokens`, and a length past the model's `window` makes none.
    """
    if isinstance(settings, ScoredSettings):
        require_metrics([settings.metric])
    if isinstance(settings, SyntheticSettings | TextSettings) and window and settings.length > window:
        raise KvexpError(
            f"dataset.length={settings.length} is past the model's window of {window} tokens. "
            "Lower it, or set truncate=right or truncate=middle"
        )
    match settings:
        case SyntheticSettings():
            return generate(settings, seed=seed, count_tokens=count_tokens)
        case TextSettings():
            return load_text(settings, seed=seed, count_tokens=count_tokens)
        case FileSettings():
            return load_file(settings, seed=seed)
        case ShortSettings():
            return load_short(settings, seed=seed)
        case PracticeSettings():
            return load_practice(settings, seed=seed, count_tokens=count_tokens)
        case HubSettings():
            return load_hub(settings, seed=seed)
        case BenchmarkSettings():
            return load_benchmark(settings, seed=seed)
    raise TypeError(f"no loader for {type(settings).__name__}")
