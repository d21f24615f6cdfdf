"""Readers that turn a file into records, each with the place that a message about it should name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvexp.data.catalog import FILE_FORMATS
from kvexp.data.delimited import read_delimited
from kvexp.data.records import RecordError
from kvexp.data.settings import FileSettings
from kvexp.data.text import open_text, read_lines
from kvexp.errors import KvexpError

Records = Iterator[tuple[str, Any]]


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise RecordError(f"the key {max(keys, key=keys.count)!r} appears twice in one object")
    return record


# Numbers stay as they are spelled: an answer of 1.10 is not 1.1.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_unique_keys)


def _json_lines(settings: FileSettings) -> Records:
    for number, line in enumerate(read_lines(settings.path, settings.encoding), start=1):
        if not line.strip():
            continue
        where = f"{settings.path}, line {number}"
        try:
            yield where, _JSON.decode(line)
        except json.JSONDecodeError as error:
            raise KvexpError(
                f"{where}, column {error.pos + 1}: not valid JSON ({error.msg.removesuffix(' at')}). "
                "JSON Lines has one whole object on each line; dataset.format=json reads other layouts"
            ) from None
        except (RecordError, RecursionError) as error:
            raise KvexpError(f"{where}: {error}") from None


def _json(settings: FileSettings) -> Records:
    """A list of objects, or objects one after another (`datasets` writes JSON Lines to .json files)."""
    with open_text(settings.path, settings.encoding) as file:
        text = file.read()
    position = number = 0
    while start := re.compile(r"\S").search(text, position):
        try:
            value, position = _JSON.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            where = f"{settings.path}, line {error.lineno}, column {error.colno}"
            raise KvexpError(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
        except (RecordError, RecursionError) as error:
            raise KvexpError(f"{settings.path}: {error}") from None
        for record in value if isinstance(value, list) else [value]:
            number += 1
            yield f"{settings.path}, row {number}", record


def _parquet(settings: FileSettings) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(settings.path, pre_buffer=False, buffer_size=2**20) as file:
            records = (record for batch in file.iter_batches(batch_size=64) for record in batch.to_pylist())
            for number, record in enumerate(records, start=1):
                yield f"{settings.path}, row {number}", record
    except (pyarrow.ArrowException, OSError) as error:
        raise KvexpError(f"{settings.path} cannot be read as Parquet: {error}") from None


def read_records(settings: FileSettings) -> Records:
    readers = {"jsonl": _json_lines, "json": _json, "csv": read_delimited, "tsv": read_delimited, "parquet": _parquet}
    return readers[settings.format or FILE_FORMATS[Path(settings.path).suffix.lower()]](settings)
