"""From settings to rows."""

from collections.abc import Callable, Sequence

from kvexp.data.files import load_file
from kvexp.data.hub import load_benchmark, load_hub
from kvexp.data.metrics import require_metrics
from kvexp.data.rows import Row
from kvexp.data.settings import (
    BenchmarkSettings,
    DatasetSettings,
    FileSettings,
    HubSettings,
    ScoredSettings,
    ShortSettings,
    SyntheticSettings,
)
from kvexp.data.short import load_short
from kvexp.data.synthetic.generate import generate


def load_rows(settings: DatasetSettings, *, seed: int, count_tokens: Callable[[str], int]) -> Sequence[Row]:
    """The selected rows in dataset order, held on disk. Only generated data calls `count_tokens`."""
    if isinstance(settings, ScoredSettings):
        require_metrics([settings.metric])
    match settings:
        case SyntheticSettings():
            return generate(settings, seed=seed, count_tokens=count_tokens)
        case FileSettings():
            return load_file(settings, seed=seed)
        case ShortSettings():
            return load_short(settings, seed=seed)
        case HubSettings():
            return load_hub(settings, seed=seed)
        case BenchmarkSettings():
            return load_benchmark(settings, seed=seed)
    raise TypeError(f"no loader for {type(settings).__name__}")
