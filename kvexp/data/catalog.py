"""What the built-in datasets consist of. Facts only, so that settings can be checked without loading anything."""

from dataclasses import dataclass
from pathlib import PurePath

FILE_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}

SYNTHETIC_TASKS = (
    "niah_single_1",
    "niah_multikey_1",
    "niah_multikey_3",
    "niah_multivalue",
    "niah_multiquery",
    "vt",
    "cwe",
    "fwe",
)
TURNS_TASK = "niah_turns"  # runs only when named
ONE_NEEDLE_TASKS = SYNTHETIC_TASKS[:3]

PRACTICE_TASKS = ("manual", "source", "records", "notes")
SHORT_TASKS = tuple(f"tokens_{n}" for n in (1, 2, 3, 4, 5, 8, 16, 32, 64))


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    hub_id: str
    metrics: dict[str, str]  # by task
    subset: str | None = None
    subset_per_task: bool = False
    on_request: frozenset[str] = frozenset()  # tasks that run only when named
    columns: tuple[str, ...] = ("context", "question", "answer")
    prepared: bool = True  # its rows come with their prompts, in one folder for each subset


def _by_task(**tasks_of_metric: str) -> dict[str, str]:
    return {task: metric for metric, tasks in tasks_of_metric.items() for task in tasks.split()}


_RULER = _by_task(
    contains_all="niah_single_1 niah_single_2 niah_single_3 niah_multikey_1 niah_multikey_2 niah_multikey_3 "
    "niah_multivalue niah_multiquery vt cwe fwe",
    contains="qa_1 qa_2",
)
_LONGBENCH = _by_task(
    longbench_f1="narrativeqa qasper multifieldqa_en hotpotqa 2wikimqa musique",
    longbench_f1_first_line="triviaqa",
    longbench_f1_zh="multifieldqa_zh",
    longbench_rouge="gov_report qmsum multi_news",
    longbench_rouge_first_line="samsum",
    longbench_rouge_zh="dureader vcsum",
    longbench_class="trec lsht",
    longbench_number="passage_count passage_retrieval_en passage_retrieval_zh",
    longbench_code="lcc repobench-p",
)
_CHINESE = frozenset(("multifieldqa_zh", "dureader", "vcsum", "lsht", "passage_retrieval_zh"))
_NOT_IN_LONGBENCH_E = _CHINESE | {"narrativeqa", "musique", "qmsum"}
_LONGBENCH_E = {f"{task}_e": metric for task, metric in _LONGBENCH.items() if task not in _NOT_IN_LONGBENCH_E}
_INFINITEBENCH = _by_task(
    infinitebench_digits="passkey number_string",
    infinitebench_word="kv_retrieval",
    infinitebench_speaker="longdialogue_qa_eng",
    longbench_f1="longbook_qa_eng",
    infinitebench_f1_zh="longbook_qa_chn",
    infinitebench_choice="longbook_choice_eng",
    infinitebench_rouge="longbook_sum_eng",
    infinitebench_code_run="code_run",
    infinitebench_code_debug="code_debug",
    infinitebench_math_find="math_find",
    infinitebench_math_calc="math_calc",
)
_LOOGLE = _by_task(loogle_rouge_l="shortdep_qa longdep_qa longdep_summarization", loogle_cloze="shortdep_cloze")
_SCBENCH = _by_task(
    scbench_value="scbench_kv scbench_prefix_suffix",
    contains_all="scbench_vt",
    scbench_function="scbench_repoqa scbench_repoqa_and_kv",
    infinitebench_speaker="scbench_qa_eng scbench_many_shot",
    infinitebench_f1_zh="scbench_qa_chn",
    scbench_choice="scbench_choice_eng",
    infinitebench_math_find="scbench_mf",
    infinitebench_rouge="scbench_summary scbench_summary_with_needles",
)

BENCHMARKS = {
    "ruler": Benchmark(hub_id="simonjegou/ruler", metrics=_RULER),
    "longbench": Benchmark(
        hub_id="Xnhyacinth/LongBench",
        metrics=_LONGBENCH | _LONGBENCH_E,
        subset_per_task=True,
        on_request=_CHINESE.union(_LONGBENCH_E),
        columns=("context", "question", "answers"),
    ),
    "longbench_e": Benchmark(
        hub_id="Xnhyacinth/LongBench",
        metrics=_LONGBENCH_E,
        subset_per_task=True,
        columns=("context", "question", "answers"),
    ),
    "longbench_v2": Benchmark(
        hub_id="simonjegou/LongBench-v2", metrics={"longbench_v2": "longbench_v2"}, subset="0shot"
    ),
    "infinitebench": Benchmark(hub_id="MaxJeblick/InfiniteBench", metrics=_INFINITEBENCH, subset_per_task=True),
    "loogle": Benchmark(hub_id="simonjegou/loogle", metrics=_LOOGLE, subset_per_task=True),
    "aime25": Benchmark(hub_id="alessiodevoto/aime25", metrics={"aime25": "boxed"}),
    "math500": Benchmark(hub_id="alessiodevoto/math500", metrics={"math500": "boxed"}),
    "scbench": Benchmark(
        hub_id="microsoft/SCBench", metrics=_SCBENCH, subset_per_task=True, columns=("multi_turns",), prepared=False
    ),
}
RULER_LENGTHS = (4096, 8192, 16384)
_TASK_METRICS = {task: metric for benchmark in BENCHMARKS.values() for task, metric in benchmark.metrics.items()}


def metric_of_task(task: str) -> str | None:
    """A benchmark's task keeps its rule, wherever its rows come from."""
    return "contains_all" if task.startswith("niah") else _TASK_METRICS.get(task)


def format_of(path: str) -> str | None:
    return FILE_FORMATS.get(PurePath(path.lower().removesuffix(".gz")).suffix)
