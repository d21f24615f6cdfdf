"""A DataFrame as CSV, Markdown or LaTeX in which text stays text."""

import re
from collections.abc import Callable
from typing import Any

import pandas as pd
from tabulate import tabulate

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]+\s*")
_LATEX = {char: rf"\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "†": r"\dag{}",
}


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gains a leading apostrophe."""

    def defuse(value: Any) -> Any:
        formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if formula else value

    # With CRLF line ends, the csv module quotes a lone carriage return as well as a line feed.
    return table.astype(object).map(defuse).rename(columns=defuse).to_csv(index=False, lineterminator="\r\n")


def to_markdown(table: pd.DataFrame) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word, or a bracket without a link's parenthesis, is not markup.
        return re.sub(r"[\\`*<>|&~$]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    return _tabulate(table, escape, "pipe")


def to_latex(table: pd.DataFrame) -> str:
    """Needs the booktabs package."""

    def escape(text: str) -> str:
        # A leading bracket or star would be read as an argument of the line break before it.
        return "{}" * text.startswith(("[", "*")) + text.translate(str.maketrans(_LATEX))

    text = _tabulate(table, escape, "latex_raw")  # tabulate's booktabs style has its own, weaker, escaping
    for rule in ("toprule", "midrule", "bottomrule"):
        text = text.replace("hline\n", f"{rule}\n", 1)
    return text


def _tabulate(table: pd.DataFrame, escape: Callable[[str], str], style: str) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, float):
            return "" if pd.isna(value) else f"{value:.2f}"
        return "" if value is None else escape(" ".join(str(value).split()))

    cells = [[shown(value) for value in line] for line in table.itertuples(index=False)]
    align = ["right" if pd.api.types.is_numeric_dtype(dtype) else "left" for dtype in table.dtypes]
    headers = [shown(column) for column in table.columns]
    return tabulate(cells, headers, tablefmt=style, disable_numparse=True, colalign=align if cells else None) + "\n"
