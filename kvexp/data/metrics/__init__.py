"""Every metric by name, and the score of a row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from kvexp.data.catalog import BENCHMARKS
from kvexp.data.metrics import boxed, general, infinitebench, longbench, loogle, own
from kvexp.data.rows import Row
from kvexp.errors import KvexpError
from kvexp.sources import code_digest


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
    "boxed": _best(boxed.boxed),
}
METRICS = GENERAL_METRICS | {
    "longbench_f1": _best(longbench.f1),
    "longbench_f1_first_line": _best(longbench.on_first_line(longbench.f1)),
    "longbench_f1_zh": _best(longbench.f1_zh, "jieba"),
    "longbench_rouge": _best(longbench.rouge, "rouge"),
    "longbench_rouge_first_line": _best(longbench.on_first_line(longbench.rouge), "rouge"),
    "longbench_rouge_zh": _best(longbench.rouge_zh, "rouge", "jieba"),
    "longbench_class": Metric(longbench.classification),
    "longbench_number": _best(longbench.number),
    "longbench_code": _best(longbench.code),
    "longbench_v2": _best(longbench.v2_choice),
    "infinitebench_digits": _best(infinitebench.digits),
    "infinitebench_word": _best(infinitebench.word),
    "infinitebench_speaker": _best(infinitebench.speaker),
    "infinitebench_f1_zh": _best(infinitebench.f1_zh),
    "infinitebench_choice": Metric(infinitebench.choice),
    "infinitebench_rouge": _best(infinitebench.rouge_lsum, "rouge_score"),
    "infinitebench_code_run": _best(infinitebench.code_run),
    "infinitebench_code_debug": Metric(infinitebench.code_debug),
    "infinitebench_math_find": _best(infinitebench.math_find),
    "infinitebench_math_calc": Metric(infinitebench.math_calc),
    "loogle_rouge_1": _best(partial(longbench.rouge, variant="rouge-1", statistic="r"), "rouge"),
    "loogle_rouge_2": _best(partial(longbench.rouge, variant="rouge-2", statistic="r"), "rouge"),
    "loogle_rouge_l": _best(partial(longbench.rouge, variant="rouge-l", statistic="r"), "rouge"),
    "loogle_bleu_1": _best(partial(loogle.bleu, order=1), "nltk"),
    "loogle_bleu_4": _best(partial(loogle.bleu, order=4), "nltk"),
    "loogle_cloze": _best(loogle.cloze),
    "loogle_cloze_partial": _best(loogle.cloze_partial),
}


def metric_for_task(choice: str, task: str) -> str:
    """Resolve `auto` for the user's own rows: RULER's rule for RULER's tasks, and otherwise any answer will do."""
    if choice != "auto":
        return choice
    return "contains_all" if task.startswith("niah") else BENCHMARKS["ruler"].metrics.get(task, "contains")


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
    answers = tuple(answer for answer in row.answers if answer.strip())
    if not answers or not prediction.strip():
        return 0.0
    return 100 * METRICS[row.metric].measure(prediction, replace(row, answers=answers))


def final_answer(row: Row, prediction: str) -> str | None:
    """What a sample votes for: equal for two spellings of one answer. None if it gives no answer."""
    if row.metric == "boxed":
        return boxed.last_boxed(prediction)
    return " ".join(prediction.casefold().split()) or None
