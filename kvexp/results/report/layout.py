"""A table as the page, the terminal, Markdown and LaTeX all take it."""

from dataclasses import dataclass, field

from kvexp.results.analysis.intervals import Difference, Estimate
from kvexp.results.analysis.values import Measure
from kvexp.results.report import wording


@dataclass(frozen=True)
class Cell:
    text: str = ""
    mark: str = ""  # symbols that the legend explains
    detail: str = ""  # an interval or a spread, in small type
    best: bool = False
    tone: int = 0  # 1 for a significant change for the better, -1 for the worse
    heat: float | None = None  # from 0 to 1, for the page's shading
    prose: bool = False  # words, which stand on the left and may wrap


@dataclass(frozen=True)
class Line:
    name: str
    cells: list[Cell]
    runs: list[str] = field(default_factory=list)  # ids, for the page's filter


@dataclass(frozen=True)
class Block:
    title: str
    headers: list[str]  # the first stands over the names
    lines: list[Line]

    def without_empty_columns(self) -> "Block":
        kept = [i for i in range(len(self.headers) - 1) if any(line.cells[i] != Cell() for line in self.lines)]
        lines = [Line(line.name, [line.cells[i] for i in kept], line.runs) for line in self.lines]
        return Block(self.title, [self.headers[0], *(self.headers[i + 1] for i in kept)], lines)


class Table:
    """False if there is nothing in it."""

    def __init__(self, blocks: list[Block], *notes: str) -> None:
        self.blocks = [block for block in map(Block.without_empty_columns, blocks) if len(block.headers) > 1]
        marks = {
            char for block in self.blocks for line in block.lines for c in line.cells for char in c.mark + c.detail
        }
        self.notes = list(filter(None, notes))
        self.legend = [*self.notes, *(f"{m} {text}" for m, text in wording.LEGENDS.items() if m in marks)]

    def __bool__(self) -> bool:
        return bool(self.blocks)


def estimate_cell(found: Estimate | None, measure: Measure) -> Cell:
    if not found:
        return Cell()
    heat = found["value"] / 100 if measure.scale == "score" else None
    return Cell(wording.number(found["value"], measure.digits), "", wording.interval(found, measure.digits), heat=heat)


def difference_cell(found: Difference | None, measure: Measure) -> Cell:
    if not found:
        return Cell()
    text, arrow = wording.number(found["value"], measure.digits, signed=True), wording.arrow(found)
    return Cell(text, arrow, wording.interval(found, measure.digits, signed=True), tone=tone(arrow, measure))


def tone(arrow: str, measure: Measure) -> int:
    return {wording.HIGHER: 1, wording.LOWER: -1, "": 0}[arrow] * measure.sign
