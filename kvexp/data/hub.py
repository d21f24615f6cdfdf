"""`dataset=hub` and the published benchmarks, read in place from the memory-mapped tables of `datasets`."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvexp.data.catalog import BENCHMARKS
from kvexp.data.metrics import metric_for_task, require_metrics
from kvexp.data.records import RecordError, find_column, task_of, to_row
from kvexp.data.rows import LazyRows, Row
from kvexp.data.sampling import select
from kvexp.data.settings import BenchmarkSettings, Columns, HubSettings, RulerSettings, ScoredSettings
from kvexp.errors import KvexpError


@dataclass(frozen=True)
class _Part:
    label: str  # for messages
    table: Any  # a datasets.Dataset that yields Arrow, so that no image or audio column is ever decoded
    task: str | None = None  # None: each row names its own


def _open(source: str, label: str, *, split: str, hint: str, **options: str | None) -> Any:
    import datasets

    # Otherwise every load, even of a local folder, is reported to a download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if Path(source).is_dir():
        datasets.disable_progress_bars()
    saved = Path(source, options.get("data_dir") or options.get("name") or "")  # where save_to_disk may have written
    try:
        if (saved / "state.json").is_file():
            table = datasets.load_from_disk(saved)
        elif (saved / "dataset_dict.json").is_file():
            table = datasets.load_from_disk(saved / split)
        else:
            table = datasets.load_dataset(source, split=split, **options)
    except Exception as error:  # the Hub client, fsspec, Arrow and datasets each have their own kinds
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        raise KvexpError(f"{label} cannot be loaded: {' '.join(str(cause).split()).rstrip('.')}. {hint}") from None
    if len(table) == 0:
        raise KvexpError(f"{label} holds no rows")
    return table.with_format("arrow")


def _tasks(part: _Part, columns: Columns) -> Iterator[str]:
    if part.task is not None:
        yield from itertools.repeat(part.task, len(part.table))
        return
    names = part.table.column_names
    try:
        column = find_column(names, columns.task) or find_column(names, columns.task.partition(".")[0])
        if column is None:  # the default task, or the message for a column that was asked for
            yield from itertools.repeat(task_of(dict.fromkeys(names), columns), len(part.table))
            return
        for batch in part.table.select_columns(column).iter(batch_size=10_000):
            yield from (task_of(record, columns) for record in batch.to_pylist())
    except RecordError as error:
        raise KvexpError(f"{part.label}: {error}") from None


def _sample(
    parts: list[_Part],
    settings: ScoredSettings,
    columns: Columns,
    convert: Callable[[dict[str, Any], int, str], Row],
    seed: int,
) -> Sequence[Row]:
    starts = [0, *itertools.accumulate(len(part.table) for part in parts)]

    def fetch(index: int) -> Row:
        number = bisect.bisect_right(starts, index) - 1
        part, place = parts[number], index - starts[number]
        record = part.table[place].to_pylist()[0]
        try:
            return convert(record, index, part.task or task_of(record, columns))
        except RecordError as error:
            raise KvexpError(f"{part.label}, row {place + 1}: {error}") from None

    tasks = itertools.chain.from_iterable(_tasks(part, columns) for part in parts)
    rows = LazyRows(select(tasks, settings, seed=seed, source=parts[0].label), fetch)
    rows[0]  # a missing column shows now
    return rows


def load_hub(settings: HubSettings, *, seed: int) -> Sequence[Row]:
    hint = "Check dataset.path, dataset.subset and dataset.split"
    table = _open(
        settings.path, settings.path, split=settings.split, hint=hint, name=settings.subset, revision=settings.revision
    )

    def convert(record: dict[str, Any], index: int, task: str) -> Row:
        return to_row(record, settings.columns, index=index, task=task, metric=metric_for_task(settings.metric, task))

    return _sample([_Part(settings.path, table)], settings, settings.columns, convert, seed)


def _buckets(benchmark: str, task: str, record: dict[str, Any]) -> tuple[str, ...]:
    if benchmark == "longbench_v2":
        return tuple(f"{column}/{record[column]}" for column in ("difficulty", "length") if record.get(column))
    if task.endswith("_e") and (words := record.get("length")) is not None:
        # LongBench-E calls the last one "8k+", which MLflow does not allow in a metric's name.
        return ("length/0-4k" if words < 4000 else "length/4-8k" if words < 8000 else "length/8k-plus",)
    return ()


def _subsets(settings: BenchmarkSettings, tasks: Iterable[str]) -> list[tuple[str | None, str | None]]:
    """(folder, the task of all its rows) for each table to open."""
    benchmark = BENCHMARKS[settings.name]
    if isinstance(settings, RulerSettings):
        return [(str(settings.length), None)]
    return [(task if benchmark.subset_per_task else benchmark.subset, task) for task in tasks]


def load_benchmark(settings: BenchmarkSettings, *, seed: int) -> Sequence[Row]:
    benchmark = BENCHMARKS[settings.name]
    metrics = {task: own if settings.metric == "auto" else settings.metric for task, own in benchmark.metrics.items()}
    tasks = [task for task in metrics if task in (settings.tasks or set(metrics) - benchmark.on_request)]
    require_metrics(metrics[task] for task in tasks)

    source = settings.path or benchmark.hub_id
    hint = f"dataset.path takes a folder with a copy of {benchmark.hub_id}"
    if benchmark.subset_per_task:
        hint += ", and dataset.tasks the subsets to read"
    parts = []
    for subset, task in _subsets(settings, tasks):
        label = f"{source} (subset {subset})" if subset else source
        table = _open(source, label, split="test", hint=hint, data_dir=subset, revision=settings.revision)
        parts.append(_Part(label, table, task))
    columns = Columns(answer=benchmark.answer_column)

    def convert(record: dict[str, Any], index: int, task: str) -> Row:
        if task not in metrics:
            raise RecordError(f"{task!r} is not a task of {settings.name}; dataset=hub reads other datasets")
        for column in ("context", "question", columns.answer):
            if column not in record:
                raise RecordError(f"no column {column!r}. {hint}")
        # A benchmark is scored whole, so a row with an empty context stays. The mathematical ones may have no other.
        row = to_row(record, columns, index=index, task=task, metric=metrics[task], needs_context=False)
        classes = tuple(record.get("all_classes") or ())
        if row.metric == "longbench_class" and not classes:
            raise RecordError("the metric longbench_class needs the labels in the column 'all_classes'")
        return replace(row, buckets=_buckets(settings.name, task, record), classes=classes)

    return _sample(parts, settings, columns, convert, seed)
