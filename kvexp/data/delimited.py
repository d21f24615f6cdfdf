"""CSV and TSV. Every cell is text, so `007`, `NA` and `1e5` stay as they are."""

import ast
import csv
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kvexp.data.records import RecordError, find_column, plain_name
from kvexp.data.settings import FileSettings
from kvexp.data.text import MAX_ROW_CHARACTERS, TOO_LARGE, read_lines
from kvexp.errors import KvexpError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50
_MAX_HEADER_CHARACTERS = 10_000
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""


def _find_header(settings: FileSettings) -> tuple[int, str]:
    """The first line that names two of the expected columns. Whatever stands above it is a title."""
    expected = {plain_name(column) for column in settings.columns.model_dump().values()}
    others = []
    for number, line in enumerate(itertools.islice(read_lines(settings.path, settings.encoding), _MAX_TITLE_LINES)):
        line = line[:_MAX_HEADER_CHARACTERS]
        if len(expected & set(map(plain_name, re.split(f'[{_DELIMITERS}"]', line)))) >= 2:
            return number, line
        if line.strip():
            others.append(line.strip()[:120])
    if not others:
        raise KvexpError(f"{settings.path} holds no rows")
    columns = settings.columns
    raise KvexpError(
        f"{settings.path}: no header names the columns {columns.context!r}, {columns.question!r} and "
        f"{columns.answer!r}; the file starts with {others[0]!r}. Add a header, or give your names to "
        "dataset.columns.context, dataset.columns.question and dataset.columns.answer"
    )


def _answer_cell(cell: str) -> str | list[str]:
    """A list of quoted strings, as JSON, Python or NumPy print it, is several answers. `[1, 2]` is one."""
    if not re.fullmatch(rf"\s*\[\s*(?:{_QUOTED}\s*+,?\s*+)*+\]\s*", cell):
        return cell
    with suppress(ValueError):
        return json.loads(cell)
    try:
        # Item by item, because NumPy prints no commas and Python would join the strings.
        return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    except (ValueError, SyntaxError):
        raise RecordError(f"the answer {cell[:60]} looks like a list, but has a bad escape or line break") from None


def read_delimited(settings: FileSettings) -> Iterator[tuple[str, Any]]:
    skipped, header_line = _find_header(settings)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    where = f"{settings.path}, line {skipped + 1}"
    try:
        # Only the header is sniffed: contexts are prose, whose commas and quotes mislead every detector.
        dialect = csv.Sniffer().sniff(header_line, _DELIMITERS)
        lines = itertools.islice(read_lines(settings.path, settings.encoding), skipped, None)
        reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=dialect.skipinitialspace, strict=True)
        header = next(reader)
        found = {field: find_column(header, column) for field, column in settings.columns}
        while True:
            where = f"{settings.path}, line {skipped + reader.line_num + 1}"
            cells = next(reader, None)
            if cells is None:
                return
            if cells == header or not any(cell.strip() for cell in cells):  # joined files repeat their header
                continue
            if len(cells) != len(header):
                raise RecordError(
                    f"the row has {len(cells)} cells and the header {len(header)}. "
                    f"Put double quotes around any cell that holds {dialect.delimiter!r} or a line break"
                )
            record: dict[str, Any] = dict(zip(header, cells, strict=True))
            if (answer := found["answer"]) is not None:
                record[answer] = _answer_cell(record[answer])
            yield where, record
    except RecordError as error:
        raise KvexpError(f"{where}: {error}") from None
    except csv.Error as error:
        hint = TOO_LARGE if "limit" in str(error) else 'close every quoted cell, and write a quote inside one as ""'
        raise KvexpError(f"{where}: not valid CSV ({error}); {hint}") from None
