"""Every built-in metric by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from kvexp.data.metrics import boxed, general, infinitebench, longbench, loogle, match, qa, scbench
from kvexp.data.rows import Row


@dataclass(frozen=True)
class Metric:
    measure: Callable[[str, Row], float]  # 0 to 1; the row has at least one answer, and none is blank
    libraries: tuple[str, ...] = ()  # modules that it imports
    vote: Callable[[str, Row], str | None] | None = None  # the answer that a prediction gives; None: all of it


def _best(compare: Callable[[str, str], float], *libraries: str) -> Metric:
    """The answers are alternatives."""
    return Metric(lambda prediction, row: max(compare(prediction, answer) for answer in row.answers), libraries)


def _share(compare: Callable[[str, str], float]) -> Metric:
    """The answers are parts of one answer."""
    return Metric(lambda prediction, row: fmean(compare(prediction, answer) for answer in row.answers))


def _voting(metric: Metric, extract: Callable[[str], str | None]) -> Metric:
    return replace(metric, vote=lambda prediction, _: extract(prediction))


GENERAL_METRICS = {
    "match": Metric(match.match, vote=match.final_answer),
    "contains": _best(general.contains),
    "contains_all": _share(general.contains),
    "exact_match": _best(general.exact_match),
    "f1": _best(general.f1),
    "rouge_l": _best(general.rouge_l),
    "boxed": _voting(_best(boxed.boxed, "math_verify"), boxed.boxed_answer),
    "last_number": _voting(_best(boxed.same_last_number), boxed.last_number),
}
METRICS = GENERAL_METRICS | {
    "squad_f1": _best(qa.squad_f1),
    "hotpotqa_f1": _best(qa.hotpotqa_f1),
    "longbench_f1": _best(longbench.f1),
    "longbench_f1_first_line": _best(longbench.on_first_line(longbench.f1)),
    "longbench_f1_zh": _best(longbench.f1_zh, "jieba"),
    "longbench_rouge": _best(longbench.rouge, "rouge"),
    "longbench_rouge_first_line": _best(longbench.on_first_line(longbench.rouge), "rouge"),
    "longbench_rouge_zh": _best(longbench.rouge_zh, "rouge", "jieba"),
    "longbench_class": Metric(longbench.classification),
    "longbench_number": _best(longbench.number),
    "longbench_code": _best(longbench.code),
    "longbench_v2": _voting(_best(longbench.v2_choice), longbench.v2_stated),
    "infinitebench_digits": _best(infinitebench.digits),
    "infinitebench_word": _best(infinitebench.word),
    "infinitebench_speaker": _best(infinitebench.speaker),
    "infinitebench_f1_zh": _best(infinitebench.f1_zh),
    "infinitebench_choice": Metric(infinitebench.choice, vote=match.final_answer),
    "infinitebench_rouge": _best(infinitebench.rouge_lsum, "rouge_score"),
    "infinitebench_code_run": _best(infinitebench.code_run),
    "infinitebench_code_debug": Metric(infinitebench.code_debug, vote=match.final_answer),
    "infinitebench_math_find": _best(infinitebench.math_find),
    "infinitebench_math_calc": Metric(infinitebench.math_calc),
    "loogle_rouge_1": _best(partial(longbench.rouge, variant="rouge-1", statistic="r"), "rouge"),
    "loogle_rouge_2": _best(partial(longbench.rouge, variant="rouge-2", statistic="r"), "rouge"),
    "loogle_rouge_l": _best(partial(longbench.rouge, variant="rouge-l", statistic="r"), "rouge"),
    "loogle_bleu_1": _best(partial(loogle.bleu, order=1), "nltk"),
    "loogle_bleu_4": _best(partial(loogle.bleu, order=4), "nltk"),
    "loogle_cloze": _best(loogle.cloze),
    "loogle_cloze_partial": _best(loogle.cloze_partial),
    "scbench_value": _best(scbench.value),
    "scbench_choice": Metric(infinitebench.opening_choice, vote=match.final_answer),
    "scbench_function": Metric(scbench.function, ("nltk",)),
}
