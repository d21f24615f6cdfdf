"""The `dataset` node of the configuration, checked before anything is loaded."""

import codecs
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from kvexp.data.catalog import (
    BENCHMARKS,
    FILE_FORMATS,
    ONE_NEEDLE_TASKS,
    PRACTICE_TASKS,
    RULER_LENGTHS,
    SHORT_TASKS,
    SYNTHETIC_TASKS,
    TURNS_TASK,
    format_of,
)
from kvexp.data.limits import MAX_GENERATED_ROWS, MAX_GENERATED_TOKENS, MAX_LENGTH, MAX_ROWS
from kvexp.data.metrics.registry import GENERAL_METRICS, METRICS
from kvexp.errors import KvexpError, did_you_mean, invalid_settings


def check_tasks(asked: Iterable[str], known: Collection[str], source: str) -> None:
    for task in asked:
        if task not in known:
            hint = did_you_mean(task, known)
            listed = ", ".join(list(known)[:40]) + (", ..." if len(known) > 40 else "")
            raise KvexpError(f"dataset.tasks: {source} has no task {task!r}.{hint} Its tasks are {listed}")


def _as_list(value: Any) -> Any:
    """`dataset.tasks=vt` means `dataset.tasks=[vt]`, and so does a quoted list with commas."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _existing_file(path: str) -> str:
    file = Path(path).expanduser()
    if file.is_dir():
        raise ValueError("is a folder, not a file (dataset=hub reads a folder of data files)")
    if not file.is_file():
        hint = " (dataset=hub reads a Hub dataset)" if path.count("/") == 1 and not file.suffix else ""
        raise ValueError(f"no such file{hint}")
    return str(file)


def _existing_folder(path: str) -> str:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise ValueError("is not a folder" if folder.exists() else "no such folder")
    return str(folder)


def _existing_path(path: str) -> str:
    return _existing_folder(path) if Path(path).expanduser().is_dir() else _existing_file(path)


def _relative_pattern(pattern: str) -> str:
    if not pattern or Path(pattern).is_absolute() or re.search(r"[^/]\*\*|\*\*[^/]|\.\.", pattern):
        raise ValueError("write a pattern inside the folder, such as '*.txt'")
    return pattern


def _hub_id_or_folder(path: str) -> str:
    """Anything that is not shaped like `owner/name` is a local path, and is never sent to the Hub."""
    if Path(path).expanduser().is_file():
        raise ValueError("is a file, which dataset=file reads")
    return path if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) else _existing_folder(path)


def _known_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise ValueError("is not a text encoding that Python knows") from None
    return name


File = Annotated[str, AfterValidator(_existing_file)]
Folder = Annotated[str, AfterValidator(_existing_folder)]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Depth = Annotated[float, Field(ge=0, le=1)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


class DatasetSettings(_Frozen):
    name: str
    tasks: Annotated[tuple[str, ...] | None, BeforeValidator(_as_list)] = None
    limit: int | None = Field(None, ge=1, le=MAX_ROWS)  # rows per task
    fraction: float | None = Field(None, gt=0, le=1)  # of each task's rows

    @field_validator("tasks")
    @classmethod
    def _some_tasks(cls, tasks: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if tasks == ():
            raise ValueError("name at least one task, or use null for all")
        return tasks and tuple(dict.fromkeys(tasks))


class SyntheticSettings(DatasetSettings):
    limit: int = Field(2, ge=1, le=MAX_GENERATED_ROWS)
    length: Length = 1024  # tokens of prompt plus answer
    haystack: File | None = None
    encoding: Encoding = "utf-8"  # of the haystack
    depths: Annotated[tuple[Depth, ...] | None, BeforeValidator(_as_list)] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_tasks(self.tasks or (), (*SYNTHETIC_TASKS, TURNS_TASK), "synthetic")
        each = (len(self.depths or [0]) if task in ONE_NEEDLE_TASKS else 1 for task in self.tasks or SYNTHETIC_TASKS)
        rows = round(self.limit * (self.fraction or 1)) * sum(each)
        if rows > MAX_GENERATED_ROWS or rows * self.length > MAX_GENERATED_TOKENS:
            raise ValueError(
                f"dataset.limit={self.limit} asks for {rows:,} rows of {self.length:,} tokens. At most "
                f"{MAX_GENERATED_ROWS:,} rows and {MAX_GENERATED_TOKENS:,} tokens are generated"
            )
        if self.depths and not set(self.tasks or SYNTHETIC_TASKS) & set(ONE_NEEDLE_TASKS):
            raise ValueError(f"dataset.depths applies only to the tasks {', '.join(ONE_NEEDLE_TASKS)}")
        return self


class ShortSettings(DatasetSettings):
    @model_validator(mode="after")
    def _check(self) -> Self:
        check_tasks(self.tasks or (), SHORT_TASKS, "short")
        return self


class PracticeSettings(DatasetSettings):
    limit: int = Field(1000, ge=1, le=MAX_GENERATED_ROWS // 10)  # contexts per task, each with several questions
    length: int = Field(1024, ge=64, le=2**15)

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_tasks(self.tasks or (), PRACTICE_TASKS, "practice")
        return self


class ScoredSettings(DatasetSettings):
    metric: str = "auto"

    @field_validator("metric", mode="before")
    @classmethod
    def _known_metric(cls, metric: Any) -> str:
        if isinstance(metric, str) and (
            metric in ("auto", "none", "perplexity", *METRICS) or re.fullmatch(r"\w+(\.\w+)+", metric)
        ):
            return metric
        raise ValueError(
            f"choose auto, none, perplexity, {', '.join(GENERAL_METRICS)}, a benchmark's own metric, "
            "or yours as module.function"
        )


class TextSettings(ScoredSettings):
    path: Annotated[str, AfterValidator(_existing_path)]
    pattern: Annotated[str, AfterValidator(_relative_pattern)] = "*"  # of the files in a folder, at any depth
    length: Length = 1024  # tokens of context
    continuation: Length = 128
    metric: str = "perplexity"
    encoding: Encoding = "utf-8"

    @field_validator("metric")
    @classmethod
    def _has_references(cls, metric: str) -> str:
        if metric == "none":
            raise ValueError("the continuation is the reference; choose perplexity, or a metric such as rouge_l")
        return "perplexity" if metric == "auto" else metric


class Columns(_Frozen):
    """The source's name for each field. A dot reaches into an object or a list: `answers.text`."""

    context: str | None = "context"  # None: the rows have none
    question: str | None = "question"
    answer: str = "answer"
    task: str = "task"
    system: str = "system"
    answer_prefix: str = "answer_prefix"
    max_new_tokens: str = "max_new_tokens"


class TableSettings(ScoredSettings):
    """How the user's own records are read, from a file or from the Hub."""

    layout: Literal["auto", "plain"] = "auto"  # plain: no published layout is recognised
    each: str | None = None  # the path to a list that holds the rows
    encoding: Encoding = "utf-8"
    quotes: bool | None = None  # whether they enclose cells; None: yes, but an ambiguous TSV file is refused
    columns: Columns = Field(default_factory=Columns)


class FileSettings(TableSettings):
    path: File
    format: Literal["jsonl", "json", "csv", "tsv", "parquet", "xlsx"] | None = None  # None: from the extension
    sheet: str | None = None  # None: the only one with rows

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.format is None and format_of(self.path) is None:
            raise ValueError(
                f"dataset.path={self.path}: the extension is none of {', '.join(FILE_FORMATS)}, with or without .gz. "
                "Save the file in one of these formats, name its format with dataset.format, or use dataset=text"
            )
        return self


class HubSettings(TableSettings):
    path: Annotated[str, AfterValidator(_hub_id_or_folder)]
    subset: str | None = None
    split: str = "test"
    revision: str | None = None


class BenchmarkSettings(ScoredSettings):
    path: Folder | None = None  # a local copy of the Hub repository
    revision: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_tasks(self.tasks or (), BENCHMARKS[self.name].metrics, self.name)
        return self


class RulerSettings(BenchmarkSettings):
    length: int = 4096

    @model_validator(mode="after")
    def _published_length(self) -> Self:
        if self.path is None and self.length not in RULER_LENGTHS:
            raise ValueError(
                f"dataset.length={self.length}: ruler is published at {', '.join(map(str, RULER_LENGTHS))} tokens; "
                "dataset=synthetic takes any length"
            )
        return self


_KINDS: dict[str, type[DatasetSettings]] = {
    "synthetic": SyntheticSettings,
    "short": ShortSettings,
    "practice": PracticeSettings,
    "file": FileSettings,
    "hub": HubSettings,
    "text": TextSettings,
    **dict.fromkeys(BENCHMARKS, BenchmarkSettings),
    "ruler": RulerSettings,
}


def parse_dataset(config: dict) -> DatasetSettings:
    name = config.get("name")
    if not isinstance(name, str) or name not in _KINDS:
        raise KvexpError(f"dataset.name={name}: choose one of {', '.join(_KINDS)}")
    # YAML has no way to leave a required key out and still let the command line set it.
    given = {key: value for key, value in config.items() if not (key == "path" and value in (None, "???"))}
    try:
        return _KINDS[name].model_validate(given)
    except ValidationError as error:
        raise invalid_settings(error, "dataset") from None
