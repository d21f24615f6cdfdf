"""JSON Lines and JSON, both read a row at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from kvexp.data.formats.text import open_text, read_lines
from kvexp.data.limits import MAX_JSON_CHARACTERS
from kvexp.data.records import RecordError, Records
from kvexp.data.settings import TableSettings
from kvexp.errors import KvexpError

_BLOCK = 2**20
_VISIBLE = re.compile(r"[^\s\ufeff]")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise RecordError(f"the key {twice!r} appears twice in one object")
    return record


# Numbers stay as they are spelled: an answer of 1.10 is not 1.1.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_unique_keys)


def read_json_lines(path: str, settings: TableSettings) -> Records:
    for number, line in enumerate(read_lines(path, settings.encoding), start=1):
        where = f"{path}, line {number}"
        try:
            yield where, _JSON.decode(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            raise KvexpError(
                f"{where}, column {error.pos + 1}: not valid JSON ({error.msg.removesuffix(' at')}). "
                "JSON Lines has one whole object on each line; dataset.format=json reads other layouts"
            ) from None
        except (RecordError, RecursionError) as error:
            raise KvexpError(f"{where}: {error}") from None


class _Window:
    """The part of a file that is being decoded. It grows until it holds a whole value."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.position = file, "", 0
        self.lines = self.columns = 0  # before `text`

    def _advance(self) -> bool:
        done, rest = self.text[: self.position], self.text[self.position :]
        if len(rest) > MAX_JSON_CHARACTERS:
            raise RecordError(f"one JSON value may hold at most {MAX_JSON_CHARACTERS:,} characters; use JSON Lines")
        more = self.file.read(min(max(_BLOCK, 7 * len(rest)), MAX_JSON_CHARACTERS + 1 - len(rest)))
        if more:
            self.lines += done.count("\n")
            self.columns = len(done.rpartition("\n")[2]) + (0 if "\n" in done else self.columns)
            self.text, self.position = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space; "" at the end."""
        while not (found := _VISIBLE.search(self.text, self.position)):
            self.position = len(self.text)
            if not self._advance():
                return ""
        self.position = found.start()
        return found[0]

    def skip(self, character: str) -> bool:
        there = self.peek() == character
        self.position += there
        return there

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.position = _JSON.raw_decode(self.text, self.position)
                return value
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if not (cut_short and self._advance()):
                    raise


def _values(window: _Window) -> Iterator[Any]:
    """A list of objects, or objects one after another (`datasets` writes JSON Lines to .json files)."""
    while window.peek():
        if not window.skip("["):
            yield from _transposed(window.value())
            continue
        while not window.skip("]"):
            yield window.value()
            if not window.skip(",") and window.peek() != "]":
                raise json.JSONDecodeError("Expecting ',' or ']'", window.text, window.position)


def _transposed(value: Any) -> list[Any]:
    """Unless told otherwise, pandas writes {column: {row number: cell}}."""
    columns = list(value.values()) if isinstance(value, dict) else []
    alike = columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns)
    if not (alike and all(map(str.isdigit, columns[0]))):
        return [value]
    return [{name: column[row] for name, column in value.items()} for row in columns[0]]


def read_json(path: str, settings: TableSettings) -> Records:
    with open_text(path, settings.encoding) as file:
        window, number = _Window(file), 0
        try:
            for number, record in enumerate(_values(window), start=1):
                yield f"{path}, row {number}", record
        except json.JSONDecodeError as error:
            column = error.colno + (window.columns if error.lineno == 1 else 0)
            where = f"{path}, line {window.lines + error.lineno}, column {column}"
            raise KvexpError(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})") from None
        except (RecordError, RecursionError) as error:
            raise KvexpError(f"{path}, row {number + 1}: {error}") from None
        except MemoryError:
            raise KvexpError(f"{path}, row {number + 1}: the value does not fit in memory; use JSON Lines") from None
