"""The score of a row, the answer that it votes for, and what a stored score depends on."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from kvexp.data.metrics import own
from kvexp.data.metrics.registry import METRICS
from kvexp.data.rows import Row
from kvexp.errors import KvexpError
from kvexp.sources import code_digest


def require_metrics(metrics: Iterable[str]) -> None:
    """Refuse a metric that could not run, before anything is downloaded or computed."""
    for name in metrics:
        if "." in name:
            own.find(name)
        for library in METRICS[name].libraries if name in METRICS else ():
            if find_spec(library) is None:
                raise KvexpError(
                    f"the metric {name} needs the library {library}. In the kvexp folder: pip install -e '.[metrics]'"
                )


def identity(metric: str) -> str:
    """Changes whenever the metric may score differently: with its code, and with its libraries' versions."""
    return f"{metric}:{own.identity(metric) if '.' in metric else _built_in_identity(metric)}"


@cache
def _built_in_identity(metric: str) -> str:
    libraries = METRICS[metric].libraries if metric in METRICS else ()
    return "+".join([_code_digest(), *map(version, libraries)])


@cache
def _code_digest() -> str:
    return code_digest(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))


def score(row: Row, prediction: str) -> float | None:
    """0 to 100, or None for an unlabelled or fed row. A user's metric that fails raises a KvexpError."""
    if not row.answers or row.is_fed:
        return None
    if "." in row.metric:  # it sees blanks too: an empty reply may be the right one
        return 100 * own.measure(prediction, row)
    row = _without_blanks(row)
    return 100 * METRICS[row.metric].measure(prediction, row) if row.answers and prediction.strip() else 0.0


def final_answer(row: Row, prediction: str) -> str | None:
    """What a sample votes for: equal for two spellings of one answer. None if it gives no answer."""
    row = _without_blanks(row)
    vote = METRICS[row.metric].vote if row.metric in METRICS and row.answers else None
    return (vote(prediction, row) if vote else " ".join(prediction.casefold().split())) or None


def _without_blanks(row: Row) -> Row:
    return replace(row, answers=tuple(answer for answer in row.answers if answer.strip()))
