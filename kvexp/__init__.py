"""KV-cache compression experiments: a whole grid of presses on one shared prefill."""

from kvexp.api import load_predictions, load_runs, run

__all__ = ["load_predictions", "load_runs", "run"]
__version__ = "0.1.0"
