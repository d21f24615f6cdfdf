"""KV-cache compression experiments: a whole grid of presses on one shared prefill."""

from kvexp.api import compare, load_predictions, load_runs, run
from kvexp.library import load

__all__ = ["compare", "load", "load_predictions", "load_runs", "run"]
__version__ = "0.2.0"
