"""Every metric by name, and the score of a row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import fmean

from kvexp.data.catalog import BENCHMARKS
from kvexp.data.metrics import general
from kvexp.data.rows import Row
from kvexp.errors import KvexpError


@dataclass(frozen=True)
class Metric:
    measure: Callable[[str, Row], float]  # 0 to 1; the row has at least one answer, and none is blank
    libraries: tuple[str, ...] = ()  # optional modules that it imports


def _best(compare: Callable[[str, str], float], *libraries: str) -> Metric:
    """The answers are alternatives."""
    return Metric(lambda prediction, row: max(compare(prediction, answer) for answer in row.answers), libraries)


def _share(compare: Callable[[str, str], float]) -> Metric:
    """The answers are parts of one answer."""
    return Metric(lambda prediction, row: fmean(compare(prediction, answer) for answer in row.answers))


GENERAL_METRICS = {
    "contains": _best(general.contains),
    "contains_all": _share(general.contains),
    "exact_match": _best(general.exact_match),
    "f1": _best(general.f1),
    "rouge_l": _best(general.rouge_l),
}
METRICS = GENERAL_METRICS


def metric_for_task(choice: str, task: str) -> str:
    """Resolve `auto` for the user's own rows: RULER's rule for RULER's tasks, and otherwise any answer will do."""
    if choice != "auto":
        return choice
    return "contains_all" if task.startswith("niah") else BENCHMARKS["ruler"].metrics.get(task, "contains")


def require_libraries(metrics: Iterable[str]) -> None:
    for name in metrics:
        for library in METRICS[name].libraries if name in METRICS else ():
            if find_spec(library) is None:
                raise KvexpError(
                    f"the metric {name} needs the library {library}. In the kvexp folder: pip install -e '.[metrics]'"
                )


def score(row: Row, prediction: str) -> float | None:
    """0 to 100, or None for an unlabelled row. An empty reference or prediction never matches."""
    if not row.answers:
        return None
    answers = tuple(answer for answer in row.answers if answer.strip())
    if not answers or not prediction.strip():
        return 0.0
    return 100 * METRICS[row.metric].measure(prediction, replace(row, answers=answers))
