"""CSV and Markdown in which text stays text."""

import re
from typing import Any

import pandas as pd
from tabulate import tabulate

from kvexp.errors import printable
from kvexp.results.report.layout import Cell, Table

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]+\s*")
# An underscore inside a word, or a bracket without a link's parenthesis, is not markup.
_MARKUP = re.compile(r"[\\`*<>|&~$]|\](?=\()|(?<![^\W_])_|_(?![^\W_])")


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gains a leading apostrophe."""

    def defuse(value: Any) -> Any:
        formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if formula else value

    # With CRLF line ends, the csv module quotes a lone carriage return as well as a line feed.
    return table.astype(object).map(defuse).rename(columns=defuse).to_csv(index=False, lineterminator="\r\n")


def to_markdown(table: Table) -> str:
    def shown(cell: Cell) -> str:
        text = f"**{_escaped(cell.text)}**" if cell.best else _escaped(cell.text)
        return f"{text}{cell.mark} {cell.detail}".rstrip()

    parts = []
    for block in table.blocks:
        lines = [[_escaped(line.name), *map(shown, line.cells)] for line in block.lines]
        columns = zip(*(line.cells for line in block.lines), strict=True)
        align = ["left", *("left" if any(cell.prose for cell in column) else "right" for column in columns)]
        parts += [f"**{_escaped(block.title)}**"] * bool(block.title.strip())
        parts.append(tabulate(lines, list(map(_escaped, block.headers)), "pipe", disable_numparse=True, colalign=align))
    return "\n\n".join([*parts, _escaped(" ".join(table.legend))]).rstrip() + "\n"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(text.split())))
