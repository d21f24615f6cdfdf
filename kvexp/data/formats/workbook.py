"""Excel's `.xlsx`. A cell is read as the text that was typed into it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from kvexp.data.formats.tables import MAX_TITLE_LINES, find_header, no_header, table_records
from kvexp.data.formats.text import open_bytes
from kvexp.data.limits import MAX_WHOLE_FILE
from kvexp.data.records import Records
from kvexp.data.settings import FileSettings
from kvexp.errors import KvexpError

_FULL_CELL = 32_767


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime | datetime.time):
        return str(value).removesuffix(" 00:00:00").removesuffix(":00")
    if not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel shows 15 digits
    return digits.zfill(len(cell.number_format)) if re.fullmatch("0+", cell.number_format) else digits


def _top(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # some programs write wrong ones
    return [[*map(_text, cells)] for cells in islice(sheet.iter_rows(), MAX_TITLE_LINES)]


def _choose(path: str, book: Any, settings: FileSettings) -> tuple[Any, int]:
    """The sheet with the rows, and the number of titles above its header."""
    sheets = [sheet for sheet in book.worksheets if settings.sheet in (None, sheet.title)]
    if not sheets:
        raise KvexpError(f"dataset.sheet={settings.sheet}: {path} has the sheets {', '.join(book.sheetnames)}")
    found = [(sheet, find_header(_top(sheet), settings.columns)) for sheet in sheets]
    tables = [(sheet, skipped) for sheet, skipped in found if skipped is not None]
    if not tables:
        raise no_header(path, _top(sheets[0]), settings.columns)
    if len(tables) > 1:
        names = ", ".join(sheet.title for sheet, _ in tables)
        raise KvexpError(f"{path} has rows in the sheets {names}; choose one with dataset.sheet")
    return tables[0]


def _rows(path: str, sheet: Any, skipped: int) -> Iterator[tuple[str, list[str]]]:
    width = 0
    for number, cells in enumerate(islice(sheet.iter_rows(), skipped, None), start=skipped + 1):
        where, width = f"{path}, row {number}", width or len(cells)
        texts = [*map(_text, cells[:width])]
        for cell, text in zip(cells, texts, strict=False):
            if cell.data_type == "e" and text:
                raise KvexpError(f"{where}: the cell {cell.coordinate} holds Excel's error {text}")
            if isinstance(cell.value, str) and len(cell.value) == _FULL_CELL:
                raise KvexpError(
                    f"{where}: the cell {cell.coordinate} has {_FULL_CELL:,} characters, where Excel cuts longer "
                    "text off. Keep long texts in CSV or JSON Lines"
                )
        yield where, texts + [""] * (width - len(texts))


def read_workbook(path: str, settings: FileSettings) -> Records:
    import openpyxl

    with open_bytes(path) as file:
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_WHOLE_FILE:
                raise KvexpError(f"{path}: a workbook may unpack to at most {MAX_WHOLE_FILE:,} bytes; save it as CSV")
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                yield from table_records(_rows(path, *_choose(path, book, settings)), settings.columns)
        except KvexpError:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl each have their own kinds
            raise KvexpError(f"{path} cannot be read as an Excel workbook: {error}") from None
