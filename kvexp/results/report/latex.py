"""A table as LaTeX that needs only booktabs and fits a 5.5-inch text block.

It sets its own type size, so that its width is known here. Columns that do not fit continue in a panel below.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvexp.errors import printable
from kvexp.results.report.layout import Block, Cell, Table

WIDTH = 5.5 * 72.27 - 2  # this and every length below are in points
_SIZE, _SMALL_SIZE, _GAP = 8, 7, 8
_NAME_WIDTH, _PROSE_WIDTH, _LEGEND_WIDTH, _HEADER_WIDTH = 155, 165, 250, 76
_LINES_A_PAGE = 52  # which leaves room for the legend in 9 inches
# Ems of Computer Modern at these sizes, rounded up. Times is narrower.
_EMS = dict.fromkeys(" ", 0.39) | dict.fromkeys(".,:;[]il!'", 0.33) | dict.fromkeys("fjtrs-()I", 0.46)
_EMS |= dict.fromkeys("0123456789acegoz/_*$†‡↑↓◆{}\\", 0.57) | dict.fromkeys("bdhknpquvxy", 0.61)
_EMS |= dict.fromkeys("MWÆæŒœ", 1.1)
_WIDEST_OTHER = 0.9
_SYMBOLS = {char: rf"\{char}" for char in "&%$#_{}"} | {
    "\\": r"$\backslash$",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': "''",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "◆": r"$\diamond$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}
_TRANSLATION = str.maketrans(_SYMBOLS)
_LETTERS = "ßæÆøØœŒłŁ"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u0327"  # those that pdflatex sets in any font encoding


@dataclass(frozen=True, kw_only=True)
class _Column:
    span: int  # of TeX's columns
    header: str
    cells: list[str]
    under: list[str]  # what stands on a line of its own under each cell
    width: float
    heights: list[int]  # in lines: the header's, then each cell's


def to_latex(table: Table) -> str:
    """One box, with its legend; a table taller than a page is several, with a paragraph break between."""
    panels = [panel for block in table.blocks for panel in _panels(block)]
    width = min(WIDTH, max(_LEGEND_WIDTH, *(width for _, width, _ in panels)))
    pages: list[list[str]] = []
    room = 0
    for text, _, height in panels:
        if height > room:
            pages, room = [*pages, []], _LINES_A_PAGE
        pages[-1].append(text)
        room -= height
    if table.legend:
        pages[-1].append(rf"\parbox{{{width:.0f}pt}}{{\raggedright {_wrapping(' '.join(table.legend))}}}")
    start = rf"\noindent{{\fontsize{{{_SIZE}}}{{10}}\selectfont\setlength{{\tabcolsep}}{{{_GAP / 2:g}pt}}%"
    boxes = [
        "\n".join([start, r"\begin{tabular}{@{}c@{}}", "\\\\ \\noalign{\\medskip}\n".join(page), r"\end{tabular}}%"])
        for page in pages
    ]
    return "% Needs \\usepackage{booktabs}.\n" + "\n\\par\\medskip\n".join(boxes) + "\n"


def _panels(block: Block) -> Iterator[tuple[str, float, int]]:
    """Each with its width, and its height in lines. Intervals go under their values before columns go below."""
    groups = _column_groups(block, stacked=False)
    if len(groups) > 1 and any(cell.detail for line in block.lines for cell in line.cells):
        groups = _column_groups(block, stacked=True)
    for columns in groups:
        width = _total(columns)
        top, *heights = map(max, *(column.heights for column in columns))
        top += len(_lines(block.title, width)) + 2  # and the rules
        lines = []
        for i in range(len(block.lines)):
            lines.append(" & ".join(column.cells[i] for column in columns) + r" \\")
            if any(column.under[i] for column in columns):
                under = [rf"\multicolumn{{{c.span}}}{{c}}{{{c.under[i]}}}" for c in columns[1:]]
                lines[i] += "[-2pt]\n& " + " & ".join(under) + r" \\[1pt]"
                heights[i] += 1
        title = r"\itshape " + _boxed(block.title, width, "b")
        head = [
            rf"\begin{{tabular}}{{@{{}}{' '.join('l' if c.span == 1 else 'r@{}l' for c in columns)}@{{}}}}",
            *[rf"\multicolumn{{{sum(c.span for c in columns)}}}{{@{{}}l@{{}}}}{{{title}}} \\"] * bool(block.title),
            r"\toprule",
            " & ".join(column.header for column in columns) + r" \\",
            r"\midrule",
        ]
        step = max(1, (_LINES_A_PAGE - top) // max(heights))
        for i in range(0, len(lines), step):
            text = "\n".join([*head, *lines[i : i + step], r"\bottomrule", r"\end{tabular}"])
            yield text, width, top + sum(heights[i : i + step])


def _column_groups(block: Block, stacked: bool) -> list[list[_Column]]:
    """Each fits the width, and starts with the names."""
    names = _words(block.headers[0], [line.name for line in block.lines], _NAME_WIDTH)
    groups = [[names]]
    for header, *cells in zip(block.headers[1:], *(line.cells for line in block.lines), strict=True):
        prose = any(cell.prose for cell in cells)
        column = _words(header, [c.text for c in cells], _PROSE_WIDTH) if prose else _numbers(header, cells, stacked)
        if _total([*groups[-1], column]) > WIDTH:
            groups.append([names])
        groups[-1].append(column)
    return groups


def _total(columns: Sequence[_Column]) -> float:
    return sum(column.width + _GAP for column in columns)


def _words(header: str, texts: list[str], most: float) -> _Column:
    texts = [header, *texts]
    header, *cells = (_boxed(text, most, "t") for text in texts)
    width, heights = min(max(map(_width, texts)), most), [len(_lines(text, most)) for text in texts]
    return _Column(span=1, header=header, cells=cells, under=[""] * len(cells), width=width, heights=heights)


def _numbers(header: str, cells: list[Cell], stacked: bool) -> _Column:
    """Two columns, so that the digits line up whatever follows them."""
    small = [rf"{{\fontsize{{{_SMALL_SIZE}}}{{10}}\selectfont {_signed(c.detail)}}}" * bool(c.detail) for c in cells]
    details = [_width(cell.detail.replace("-", "+"), _SMALL_SIZE) + 2 * bool(cell.detail) for cell in cells]
    numbers = max(_width(cell.text.replace("-", "+")) * (1.1 if cell.best else 1) for cell in cells)
    numbers += max(_width(cell.mark) + detail * (not stacked) for cell, detail in zip(cells, details, strict=True))
    lines = _lines(header, max(numbers, *details, _HEADER_WIDTH))
    width = max(numbers, *details, *map(_width, lines))
    # TeX puts all the excess of a wider heading or interval after the numbers, so half of it is put before them.
    indent = rf"\hspace{{{(width - numbers) / 2:.0f}pt}}" * (width - numbers > 6)
    texts = []
    for cell, detail in zip(cells, small, strict=True):
        value = rf"\textbf{{{_signed(cell.text)}}}" if cell.best else _signed(cell.text)
        texts.append(f"{indent}{value} & {_escaped(cell.mark)}" + rf"\,{detail}" * bool(detail and not stacked))
    header = _escaped(lines[0]) if len(lines) == 1 else r"\shortstack{" + r"\\ ".join(map(_escaped, lines)) + "}"
    return _Column(
        span=2,
        header=rf"\multicolumn{{2}}{{c}}{{{header}}}",
        cells=texts,
        under=[detail * stacked for detail in small],
        width=width,
        heights=[len(lines), *[1] * len(cells)],
    )


def _plain(text: str) -> str:
    """pdflatex stops at a character that it has no glyph for, so such a one is written as its code point."""

    def known(char: str) -> bool:
        base, *marks = list(unicodedata.normalize("NFD", char))
        accented = base.isascii() and char < "\u0100" and all(mark in _ACCENTS for mark in marks)
        return accented or char in _SYMBOLS or char in _LETTERS

    text = unicodedata.normalize("NFC", printable(" ".join(text.split())))
    return text if text.isascii() else "".join(char if known(char) else f"[U+{ord(char):04X}]" for char in text)


def _width(text: str, size: int = _SIZE) -> float:
    return size * sum(_EMS.get(char, _WIDEST_OTHER) for char in _plain(text))


def _escaped(text: str) -> str:
    # A leading bracket or star would be read as an argument of the line break before it.
    plain = _plain(text)
    return "{}" * plain.startswith(("[", "*")) + plain.translate(_TRANSLATION).replace("--", "-{}-")


def _signed(text: str) -> str:
    return re.sub(r"[+-](?=\d)", r"$\g<0>$", _escaped(text))


def _pieces(text: str) -> list[str]:
    """Between which a line may break: after a separator, or failing that anywhere."""
    return re.findall(r"[^_/=, -]{0,16}.", text)


def _lines(text: str, width: float) -> list[str]:
    lines = [""]
    for piece in _pieces(_plain(text)):
        if lines[-1] and _width(lines[-1] + piece) > width:
            lines.append("")
        lines[-1] += piece
    return lines


def _boxed(text: str, width: float, place: str) -> str:
    """As it is, if it fits on a line."""
    wrapped = rf"\parbox[{place}]{{{width:.0f}pt}}{{\raggedright {_wrapping(text)}\strut}}"
    return _escaped(text) if _width(text) <= width else wrapped


def _wrapping(text: str) -> str:
    words = [_pieces(word) if len(word) > 18 else [word] for word in _plain(text).split()]
    return " ".join(r"\allowbreak{}".join(map(_escaped, pieces)) for pieces in words)
