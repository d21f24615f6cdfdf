"""A table in the terminal. Every string goes in as printable `Text`, so that a name is never markup or a command."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich import box
from rich import table as rich_table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from kvexp.errors import printable
from kvexp.results.report import wording
from kvexp.results.report.layout import Block, Cell, Table

_NAME_WIDTH = 30  # worth more than an interval; beyond it, names wrap
_SQUEEZE = 12  # what names give up rather than lose the last interval, or have the table continue below
_ID_WIDTH, _GAP = 10, 2
_MARKS = (wording.HIGHER + wording.LOWER, *wording.LEGENDS)
Column = tuple[str, list[Cell]]


def say(console: Console, text: str, style: str = "") -> None:
    """Unbroken, so that a path or a command can be copied."""
    console.print(Text(printable(text), style=style), soft_wrap=True)


def print_table(
    console: Console,
    table: Table,
    *,
    ids: bool = False,
    spare_details: bool = False,
    spare_columns: Sequence[str] = (),
    whole_legend: bool = False,
) -> None:
    """Numbers are never cut: what is spare goes first, and then columns continue below."""
    shown = ""
    for block in table.blocks:
        if block.title:
            say(console, _flat(block.title), "italic")
        names = [_flat(line.name) for line in block.lines]
        room = console.width - _ID_WIDTH * ids - min(_NAME_WIDTH, max(map(cell_len, [block.headers[0], *names])))
        columns = [(header, [line.cells[i] for line in block.lines]) for i, header in enumerate(block.headers[1:])]
        for panel in _panels(_fitted(columns, room, spare_details, spare_columns), room):
            drawn = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            if ids:
                drawn.add_column("run", style="dim", no_wrap=True)
            drawn.add_column(Text("name" if ids else block.headers[0]), overflow="fold")
            for header, _ in panel:
                drawn.add_column(Text(_flat(header)), no_wrap=True, overflow="fold")
            texts = [_texts(cells) for _, cells in panel]
            for line, name, *cells in zip(block.lines, names, *texts, strict=True):
                drawn.add_row(*line.runs[:1] * ids, Text(name), *cells)
            console.print(drawn)
            shown += "".join(text.plain for column in texts for text in column)
    for note in table.legend if table else []:
        marks = next((marks for marks in _MARKS if note.startswith(marks)), "")
        if any(mark in shown for mark in marks) if marks else whole_legend:
            say(console, note, "dim")


def without_details(block: Block) -> Block:
    lines = [replace(line, cells=[replace(cell, detail="") for cell in line.cells]) for line in block.lines]
    return replace(block, lines=lines)


def _fitted(columns: list[Column], room: int, spare_details: bool, spare_columns: Sequence[str]) -> list[Column]:
    def bare(columns: list[Column], place: int) -> list[Column]:
        header, cells = columns[place]
        return [*columns[:place], (header, [replace(cell, detail="") for cell in cells]), *columns[place + 1 :]]

    def detailed() -> list[int]:
        return [i for i, (_, cells) in enumerate(columns) if spare_details and any(cell.detail for cell in cells)]

    def excess() -> int:
        return sum(map(_width, columns)) - room

    while excess() > 0 and len(detailed()) > 1:
        columns = bare(columns, detailed()[-1])
    for header in spare_columns:
        columns = [column for column in columns if column[0] != header or excess() <= 0]
    return bare(columns, detailed()[0]) if excess() > _SQUEEZE and detailed() else columns


def _panels(columns: list[Column], room: int) -> Iterator[list[Column]]:
    panel: list[Column] = []
    for column in columns:
        if panel and sum(map(_width, [*panel, column])) > room + _SQUEEZE:
            yield panel
            panel = []
        panel.append(column)
    yield panel


def _width(column: Column) -> int:
    return _GAP + max(cell_len(column[0]), *(text.cell_len for text in _texts(column[1])))


def _texts(cells: list[Cell]) -> list[Text]:
    digits, marks = max(len(cell.text) for cell in cells), max(len(cell.mark) for cell in cells)
    texts = []
    for cell in cells:
        text = cell.text if cell.prose else f"{cell.text:>{digits}}{cell.mark:<{marks}} {cell.detail}".rstrip()
        texts.append(Text(printable(text), style=("", "green", "red")[cell.tone] + " bold" * cell.best))
    return texts


def _flat(text: str) -> str:
    return printable(text).replace("\n", "\\n")
