"""One `key=value` argument, read by Hydra's grammar, and the values that it sweeps."""

import math
import os
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from kvexp.errors import KvexpError

MAX_CELLS = 10_000
_PATH_KEYS = (
    "dataset.path",
    "dataset.haystack",
    "model.name",
    "output_dir",
    "press.checkpoint",
    "fit.to",
    "experiment_name",
)
_PARSER = OverridesParser.create()


@lru_cache(MAX_CELLS)
def parse(line: str) -> Override:
    return _PARSER.parse_overrides([line])[0]


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def read(argument: str) -> Override:
    """Hydra's grammar has no room for the brackets, accents and commas of file names and prose, so those get quoted."""
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise KvexpError(f"'{argument}' is neither a command nor key=value. See python -m kvexp --help")
    is_prose = key == "system" and " " in value and not value.startswith(("'", '"', "choice("))
    is_file = key in _PATH_KEYS and "," in value and os.path.exists(value)
    try:
        if not (is_prose or is_file):
            return parse(argument)
    except (HydraException, RecursionError):
        if key not in (*_PATH_KEYS, "system"):
            raise KvexpError(
                f"cannot read {argument}. Quote a value with unusual characters: \"{key}='...'\""
            ) from None
    return parse(f"{key}={quoted(value)}")


def spellings(override: Override, presets: Sequence[str]) -> list[str]:
    """Each value that it gives its key, as the command line has it. `presets` are those that a glob may match."""
    sweep = override.value()
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if not override.is_discrete_sweep():
        raise KvexpError(f"{override.input_line} needs a sweeper that samples, such as hydra/sweeper=optuna")
    if isinstance(sweep, RangeSweep):
        found = _range(sweep, str(override.input_line))
    else:
        found = sweep.filter(list(presets)) if isinstance(sweep, Glob) else list(override.sweep_string_iterator())
    if not found:
        raise KvexpError(f"{override.input_line} gives no value")
    return found


def check_size(n_cells: int, what: str) -> None:
    if n_cells > MAX_CELLS:
        count = f"{n_cells:,}" if n_cells < 10**15 else "countless"
        raise KvexpError(f"{what} gives {count} cells, and a grid may have {MAX_CELLS:,}")


def _range(sweep: RangeSweep, line: str) -> list[str]:
    """In decimals. Hydra adds the binary floats, and 0.7000000000000001 keeps a token fewer than 0.7."""
    ends = sweep.start or 0, sweep.stop or 0, sweep.step
    if not sweep.step or any(isinstance(end, float) and not math.isfinite(end) for end in ends):
        raise KvexpError(f"{line} needs finite ends and a step other than 0")
    start, stop, step = (Fraction(f"{end:.15g}" if isinstance(end, float) else end) for end in ends)
    count = math.ceil((stop - start) / step)
    check_size(count, line)
    kind = int if all(isinstance(end, int) for end in ends) else float
    return [str(kind(start + place * step)) for place in range(count)]
