"""`dataset=hub` and the published benchmarks, found and fetched by `datasets`."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvexp.data.catalog import BENCHMARKS, format_of
from kvexp.data.convert import map_columns, task_of, to_rows
from kvexp.data.files import keep, load_records, read_record
from kvexp.data.formats import open_records
from kvexp.data.layouts import recognise
from kvexp.data.layouts.base import Reading
from kvexp.data.limits import MAX_ROWS, TOO_MANY
from kvexp.data.metrics import require_metrics
from kvexp.data.records import Record, RecordError, Records, find_column, unnest
from kvexp.data.rows import Row, spool
from kvexp.data.sampling import select
from kvexp.data.settings import BenchmarkSettings, Columns, DatasetSettings, HubSettings, RulerSettings
from kvexp.errors import KvexpError


@dataclass(frozen=True)
class _Part:
    label: str  # for messages
    table: Any  # a datasets.Dataset that yields Arrow, so that no image or audio column is ever decoded
    task: str | None = None  # None: each row names its own

    def records(self) -> Records:
        records = (record for batch in self.table.iter(batch_size=16) for record in batch.to_pylist())
        return ((f"{self.label}, row {number}", record) for number, record in enumerate(records, start=1))


@contextmanager
def _datasets(source: str, label: str, hint: str) -> Iterator[Any]:
    import datasets

    # Otherwise every load, even of a local folder, is reported to a download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if Path(source).is_dir():
        datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # the Hub client, fsspec, Arrow and datasets each have their own kinds
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        raise KvexpError(f"{label} cannot be loaded: {' '.join(str(cause).split()).rstrip('.')}. {hint}") from None


def _saved(source: str, subset: str | None, split: str) -> Path | None:
    """Where `save_to_disk` wrote the table, if it did."""
    folder = Path(source, subset or "")
    if (folder / "state.json").is_file():
        return folder
    return folder / split if (folder / "dataset_dict.json").is_file() else None


def _open(source: str, label: str, *, split: str, hint: str, **options: str | None) -> Any:
    with _datasets(source, label, hint) as datasets:
        saved = _saved(source, options.get("data_dir") or options.get("name"), split)
        table = datasets.load_from_disk(saved) if saved else datasets.load_dataset(source, split=split, **options)
    if len(table) == 0:
        raise KvexpError(f"{label} holds no rows")
    return table.with_format("arrow")


def _text_files(settings: HubSettings, hint: str) -> list[tuple[str, str]]:
    """The split's CSV or JSON files with their formats. `datasets` would guess types, and make 7 of 007."""
    if _saved(settings.path, settings.subset, settings.split):
        return []
    with _datasets(settings.path, settings.path, hint) as datasets:
        builder = datasets.load_dataset_builder(settings.path, name=settings.subset, revision=settings.revision)
        split = settings.split.partition("[")[0].partition("+")[0]
        names = list((builder.config.data_files or {}).get(split, ()))
        formats = [format_of(name) or "" for name in names]
        if not names or not set(formats) <= {"csv", "tsv", "json", "jsonl"}:
            return []
        if split != settings.split:
            raise ValueError("a split of CSV or JSON files cannot be sliced or joined; use dataset.limit")
        return list(zip(datasets.DownloadManager().download(names), formats, strict=True))


def _tasks(part: _Part, column: str) -> Iterator[str]:
    name = find_column(part.table.column_names, column) or find_column(
        part.table.column_names, column.partition(".")[0]
    )
    if part.task is not None or name is None:
        yield from itertools.repeat(part.task or task_of({}, Reading()), len(part.table))
        return
    columns = Columns(task=column)
    for batch in part.table.select_columns(name).iter(batch_size=10_000):
        yield from (task_of(map_columns(record, columns), Reading()) for record in batch.to_pylist())


def _sample(
    parts: list[_Part],
    settings: DatasetSettings,
    task_column: str,
    convert: Callable[[Record, int, _Part], list[Row]],
    seed: int,
) -> Iterator[tuple[str, list[Row]]]:
    """Only the tasks of a table are read through, so a sample of a large one is quick."""
    starts = [0, *itertools.accumulate(len(part.table) for part in parts)]
    where = parts[0].label
    try:
        if starts[-1] > MAX_ROWS and not (settings.tasks or settings.limit or settings.fraction):
            raise RecordError(f"{TOO_MANY}; set dataset.limit")
        tasks = itertools.chain.from_iterable(_tasks(part, task_column) for part in parts)
        for index in select(tasks, settings, seed=seed, source=where):
            number = bisect.bisect_right(starts, index) - 1
            part, place = parts[number], index - starts[number]
            where = f"{part.label}, row {place + 1}"
            yield where, convert(part.table[place].to_pylist()[0], index, part)
    except RecordError as error:
        raise KvexpError(f"{where}: {error}") from None


def load_hub(settings: HubSettings, *, seed: int) -> Sequence[Row]:
    hint = "Check dataset.path, dataset.subset and dataset.split"
    source = f"{settings.path}/{settings.subset}" if settings.subset else settings.path
    if readers := [open_records(path, format, settings) for path, format in _text_files(settings, hint)]:
        return load_records(lambda: (item for read in readers for item in read()), settings, seed=seed, source=source)
    table = _open(
        settings.path, settings.path, split=settings.split, hint=hint, name=settings.subset, revision=settings.revision
    )
    part = _Part(settings.path, table)
    _, first = next(part.records())
    try:
        flat = next(unnest(first, settings.each, settings.columns), None) is first
        quick = flat and "task" not in recognise(map_columns(first, settings.columns), source).fields
    except RecordError:
        quick = False  # reading it through words the error, or passes over it under dataset.layout=plain
    if not quick:
        return load_records(part.records, settings, seed=seed, source=source)

    def convert(record: Record, index: int, part: _Part) -> list[Row]:
        return read_record(record, settings, index=index, source=source)[1]

    return keep(_sample([part], settings, settings.columns.task, convert, seed))


def _subsets(settings: BenchmarkSettings, tasks: Iterable[str]) -> list[tuple[str | None, str | None]]:
    """(folder, the task of all its rows) for each table to open."""
    benchmark = BENCHMARKS[settings.name]
    if isinstance(settings, RulerSettings):
        return [(str(settings.length), None)]
    return [(task if benchmark.subset_per_task else benchmark.subset, task) for task in tasks]


def load_benchmark(settings: BenchmarkSettings, *, seed: int) -> Sequence[Row]:
    benchmark = BENCHMARKS[settings.name]
    tasks = [
        task for task in benchmark.metrics if task in (settings.tasks or set(benchmark.metrics) - benchmark.on_request)
    ]
    if settings.metric == "auto":
        require_metrics(benchmark.metrics[task] for task in tasks)

    source = settings.path or benchmark.hub_id
    hint = f"dataset.path takes a folder with a copy of {benchmark.hub_id}"
    if benchmark.subset_per_task:
        hint += ", and dataset.tasks the subsets to read"
    parts = []
    for subset, task in _subsets(settings, tasks):
        label = f"{source} (subset {subset})" if subset else source
        where = {"data_dir" if benchmark.prepared else "name": subset}
        parts.append(
            _Part(label, _open(source, label, split="test", hint=hint, revision=settings.revision, **where), task)
        )
    columns = Columns()

    def convert(record: Record, index: int, part: _Part) -> list[Row]:
        task = part.task or task_of(record, Reading())
        if task not in benchmark.metrics:
            raise RecordError(f"{task!r} is not a task of {settings.name}; dataset=hub reads other datasets")
        for column in benchmark.columns:
            if column not in record:
                raise RecordError(f"no column {column!r}. {hint}")
        reading = Reading(metric=benchmark.metrics[task]) if benchmark.prepared else recognise(record, task)
        return to_rows(record, reading, columns, index=index, task=task, metric=settings.metric)

    # A benchmark is scored whole, so its empty contexts and answers pass without a word.
    return spool(row for _, rows in _sample(parts, settings, "task", convert, seed) for row in rows)
