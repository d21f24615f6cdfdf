"""Readers that turn a file into records, each with the place that a message about it should name."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from kvexp.data.formats.delimited import read_delimited
from kvexp.data.formats.jsons import read_json, read_json_lines
from kvexp.data.formats.parquet import read_parquet
from kvexp.data.formats.text import read_blocks
from kvexp.data.formats.workbook import read_workbook
from kvexp.data.limits import MAX_ROWS, TOO_MANY
from kvexp.data.records import Records
from kvexp.data.settings import TableSettings
from kvexp.errors import KvexpError

# With each, the bytes of which every row has one or another.
_READERS: dict[str, tuple[Callable[..., Records], bytes]] = {
    "jsonl": (read_json_lines, b"\n\r"),
    "json": (read_json, b"{"),
    "csv": (read_delimited, b"\n\r"),
    "tsv": (read_delimited, b"\n\r"),
    "parquet": (read_parquet, b""),
    "xlsx": (read_workbook, b""),
}


def open_records(path: str, format: str, settings: TableSettings) -> Callable[[], Records]:
    """Refuses a file past the limits, and gives a function that reads it from the start."""
    reader, marks = _READERS[format]
    read = partial(reader, path, settings)
    most_rows = sum(max(map(block.count, marks), default=0) for block in read_blocks(path))
    if most_rows >= MAX_ROWS and next(islice(read(), MAX_ROWS, None), None):
        raise KvexpError(f"{path}: {TOO_MANY}, blank ones included; split the file")
    return read
