"""CSV and TSV. Every cell is text, so `007`, `NA` and `1e5` stay as they are."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from kvexp.data.formats.tables import MAX_TITLE_LINES, find_header, no_header, table_records
from kvexp.data.formats.text import read_lines
from kvexp.data.limits import MAX_ROW_CHARACTERS, TOO_LARGE
from kvexp.data.records import RecordError, Records
from kvexp.data.settings import TableSettings
from kvexp.errors import KvexpError

_DELIMITERS = ",;\t|"
_MAX_HEADER_CHARACTERS = 10_000
_NO_QUOTES = "dataset.quotes=false if quotes are plain text in this file"


def _check(cells: list[str], lines: int, width: int, delimiter: str, quotes: bool | None) -> None:
    if len(cells) != width and any(map(str.strip, cells)):
        raise RecordError(
            f"the row has {len(cells)} cells and the header {width}. "
            f"Put double quotes around any cell that holds {delimiter!r} or a line break"
        )
    # Most programs write TSV unquoted, so a cell may just start with a quote, and another end with one.
    doubtful = delimiter == "\t" and quotes is None and lines > 1 and width > 1
    if doubtful and all(line.count("\t") == width - 1 for line in "\t".join(cells).split("\n") if line.strip()):
        raise RecordError(
            f"a quoted cell joins {lines} lines, each of which is also a whole row. "
            f"Set {_NO_QUOTES}, or dataset.quotes=true if they enclose cells"
        )


def _rows(path: str, settings: TableSettings, skipped: int, header: str) -> Iterator[tuple[str, list[str]]]:
    # Only the header is sniffed: contexts are prose, whose commas and quotes mislead every detector.
    delimiter = max(_DELIMITERS, key=re.sub('"[^"]*"', "", header).count)
    characters = 0

    def lines() -> Iterator[str]:
        nonlocal characters
        for line in islice(read_lines(path, settings.encoding), skipped, None):
            characters += len(line)
            if characters > MAX_ROW_CHARACTERS:
                raise RecordError(TOO_LARGE)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(
        lines(),
        delimiter=delimiter,
        skipinitialspace=header.count(f"{delimiter} ") == header.count(delimiter) > 0,
        quoting=csv.QUOTE_NONE if settings.quotes is False else csv.QUOTE_MINIMAL,
        strict=True,
    )
    before = width = 0
    try:
        for cells in reader:
            width = width or len(cells)
            _check(cells, reader.line_num - before, width, delimiter, settings.quotes)
            yield f"{path}, line {skipped + before + 1}", cells
            before, characters = reader.line_num, 0
    except RecordError as error:
        raise KvexpError(f"{path}, line {skipped + before + 1}: {error}") from None
    except csv.Error as error:
        raise KvexpError(
            f"{path}, line {skipped + before + 1}: not valid CSV ({error}). "
            f'Close every quoted cell and write a quote inside one as "", or set {_NO_QUOTES}'
        ) from None


def read_delimited(path: str, settings: TableSettings) -> Records:
    top = [line[:_MAX_HEADER_CHARACTERS] for line in islice(read_lines(path, settings.encoding), MAX_TITLE_LINES)]
    pieces = [re.split(f'[{_DELIMITERS}"]', line) for line in top]
    skipped = find_header(pieces, settings.columns)
    if skipped is None:
        raise no_header(path, pieces, settings.columns)
    return table_records(_rows(path, settings, skipped, top[skipped]), settings.columns)
