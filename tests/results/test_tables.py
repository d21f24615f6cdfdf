import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from kvexp.results.analysis.compare import compare
from kvexp.results.analysis.points import group
from kvexp.results.console import print_comparison, print_summary
from kvexp.results.publish import Published
from kvexp.results.report.curves import write_figures
from kvexp.results.report.latex import to_latex
from kvexp.results.report.layout import Block, Cell, Line, Table
from kvexp.results.report.paper_tables import comparison_table, write_tables
from kvexp.results.report.table_formats import to_csv, to_markdown
from tests.results.stand_ins import make_rows
from tests.results.studies import cell, right, study

MARKUP = '</script><!--<img src=x onerror="document.title=1">{{ 1 }}'
AWKWARD = [
    "\\input{x} 5% & #1 $~^_",
    "[x] <y> | --",
    "中文 é ą þ «",
    "\x1b]0;x\x07\nb",
    "W" * 70,
    "*",
    "long words " * 12,
]


def of_names(names):
    return Table([Block("", ["<b>task</b>", "n"], [Line(name, [Cell("1")]) for name in names])])


def test_the_main_table_marks_the_best_and_what_is_significant(store, tmp_path):
    counts = {("no_press", 0): 20, ("kvzip", 0.5): 18, ("kvzip", 0.9): 6, ("mine", 0.5): 12, ("mine", 0.9): 16}
    counts |= {("tova", 0.5): 18, ("tova", 0.9): 0}
    analyses = study(
        store, make_rows(["a"], 20), [(cell(*k, reference="kvzip"), right(n, 20)) for k, n in counts.items()]
    )
    write_tables(analyses, group(analyses), tmp_path)
    text = (tmp_path / "main.md").read_text()
    assert [[word.strip() for word in line.split("|")[1:-1]] for line in text.splitlines() if line[:2] == "| "] == [
        ["press / ratio", "0.5", "0.9"],
        ["no_press", "100.0", "100.0"],
        ["kvzip", "**90.0**", "30.0"],
        ["mine", "60.0", "**80.0**↑"],  # 6 losses are significant alone, but not among four tests
        ["tova", "**90.0**", "0.0"],
    ]
    assert "kvzip at the same ratio" in text and "[" not in text
    assert "**80.0**↑ [56.3, 94.3]†" in (tmp_path / "main_intervals.md").read_text()
    exact = pd.read_csv(tmp_path / "main.csv").query("press == 'mine'")
    assert exact[["ratio", "score", "difference", "best"]].values.tolist() == [
        [0.5, 60, -30, False],
        [0.9, 80, 50, True],
    ]
    assert list(exact["p_holm"]) == pytest.approx([3 * 2 / 2**6, 4 * 2 / 2**10])

    analyses = study(store, make_rows(["a"], 20), [(cell(*key), right(n, 20)) for key, n in counts.items()])
    write_tables(analyses, group(analyses), tmp_path)
    assert "30.0↓" in (tmp_path / "main.md").read_text()
    assert not (tmp_path / "vs_reference.tex").exists()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_every_latex_table_compiles_and_fits_the_text_block(store, tmp_path):
    rows = [replace(row, metric="my_metric") for row in make_rows([*AWKWARD, "niah_multikey_3"], 1)]
    presses = [("kvzip", r / 12) for r in range(1, 12)] + [(name, 0.5) for name in AWKWARD] + [("no_press", 0)]
    outcomes = [(cell(*key, reference="kvzip"), right(i % 9, 8)) for i, key in enumerate(presses)]
    analyses = study(store, rows, outcomes, kl=0.25, top1=0.5, full_cache_bytes=1000, floors={"protected_only": 1})
    write_tables(analyses, group(analyses), tmp_path)
    (tmp_path / "pair.tex").write_text(
        comparison_table(compare(store, analyses[14].run.id, analyses[15].run.id), "tex")
    )
    names = sorted(path.name for path in tmp_path.glob("*.tex"))
    body = (
        "".join(rf"\input{{{name}}}\clearpage " for name in names) + r"\sbox0{\input{main_bytes.tex}}\noindent\usebox0"
    )
    preamble = r"\documentclass[12pt]{article}\usepackage{booktabs}\textwidth=5.5in\textheight=9in"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace").stdout
    assert "Output written" in log, log[-2000:]
    assert re.findall("Overfull.*", log) == []
    assert {"main.tex", "main_by_task_intervals.tex", "scores.tex", "vs_reference.tex", "safe_ratios.tex"} < {*names}


def test_latex_keeps_text_as_text_and_prints_its_legend():
    line = Line("\\input{x} 5% & #1 中é", [Cell("-1.5", "↓", "[-2.0, +1.0]†", best=True)])
    latex = to_latex(Table([Block("", ["a_b", "n"], [line])], "Why."))
    assert r"$\backslash$input\{x\} 5\% \& \#1 [U+4E2D]é & \textbf{$-$1.5} & $\downarrow$" in latex
    assert re.search(r"^\\parbox.* Why\. \$\\dagger\$ A conservative bound", latex, re.MULTILINE)


def test_csv_defuses_formulas_and_nothing_else():
    texts = ["=1+1", " @SUM(A1)", "+cmd|x", "- item", "-5", "a=b", 'two\rlines, "quoted"', "007"]
    lines = list(csv.reader(io.StringIO(to_csv(pd.DataFrame({"=text": texts, "number": -1.5})), newline="")))
    assert [line[0] for line in lines] == ["'=text", "'=1+1", "' @SUM(A1)", "'+cmd|x", "'- item", *texts[4:]]
    assert {line[1] for line in lines[1:]} == {"-1.5"}


def test_markdown_renders_every_cell_as_its_text():
    texts = [MARKUP, "a|b", "*a* _b_ `c` ~~d~~", "[a](b) ![c](d)", "a_b __c__", "&amp; \\", "1e5", "007"]
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(to_markdown(of_names(texts)))
    cells = [token.children for token in tokens if token.type == "inline"][::2]
    assert [[(part.type, part.content) for part in one] for one in cells] == [
        [("text", text)] for text in ["<b>task</b>", *texts]
    ]


def test_a_press_keeps_its_colour_and_a_curve_shows_beneath_an_equal_one(store, tmp_path):
    colours = {}

    def drawn(*presses):
        cells = [cell(press, ratio) for press in presses for ratio in (0.25, 0.75)]
        analyses = study(
            store, make_rows(["a"], 4), [(one, right(int(4 - 3 * one.config["ratio"]), 4)) for one in cells]
        )
        [[picture]] = write_figures(group(analyses), tmp_path / "figures", colours).values()
        strokes = re.findall(r"stroke: (#\w+);[^\"]* stroke-width: ([\d.]+)", picture.files["svg"].decode())
        widths = pd.DataFrame(strokes).astype({1: float}).groupby(0, sort=False)[1].max()
        return dict(widths[widths > 1])

    both, alone = drawn("kvzip", "mine"), drawn("mine")
    beneath, above = both
    assert list(alone) == [above] and both[beneath] >= both[above] + 1.5
    assert (tmp_path / "figures" / "score.png").read_bytes().startswith(b"\x89PNG")
    assert b"/Type3" not in (tmp_path / "figures" / "score.pdf").read_bytes()


def printed(show, what, width=80, height=24):
    console = Console(width=width, height=height, file=io.StringIO())
    show(what, console)
    return console.file.getvalue()


def summary(store, analyses, **size):
    folder = store.output_dir.relative_to(store.output_dir.parent)
    fields = {"grid_id": "", "table": None, "link": None, "problem": None}
    return printed(print_summary, Published(output_dir=folder, analyses=analyses, report=folder, **fields), **size)


def test_the_summary_leads_with_safe_ratios_and_names_metrics_and_a_window_that_fills_the_budget(store):
    rows = [replace(row, metric={"a": "f1", "b": "match"}[row.task]) for row in make_rows("ab", 30)]
    swallowed = [{"score": 0, "floors": {"protected_only": 30} if i < 7 else {}} for i in range(60)]
    outcomes = [(cell("no_press"), [100] * 60), (cell("snapkv"), [100] * 60), (cell("snapkv", 0.8), swallowed)]
    text = summary(store, study(store, rows, outcomes))
    assert text.splitlines()[1] == "  snapkv: ratio=0.5 (ratio=0.8 loses 100.0 points)"
    assert "Metrics: f1 (a); match (b)." in text
    assert "window fills the budget on 7 rows of snapkv ratio=0.8" in text and " 0.0‡" in text


@pytest.mark.parametrize(("covered", "said"), [(250, True), (1000, False)])
def test_the_summary_says_how_much_of_a_hybrids_cache_a_ratio_covers(store, covered, said):
    analyses = study(store, make_rows(["a"], 1), [(cell(), [0])], full_cache_bytes=1000, covered_bytes=covered)
    assert (f"the layers that hold {covered // 10}% of the cache" in summary(store, analyses)) == said


def test_the_summary_of_a_large_grid_fits_the_screen(store):
    cells = [cell("no_press"), *(cell(f"press_number_{i}", ratio) for i in range(45) for ratio in (0.5, 0.95, 0.99))]
    outcomes = [(one, [i % 100]) for i, one in enumerate(cells)]
    analyses = study(store, make_rows(["a"], 1), outcomes, floors={"budget": 1, "protected_only": 1})
    text = summary(store, analyses)
    assert sum(len(line) // 81 + 1 for line in text.splitlines()) <= 24
    assert re.search(r"press_number_32 +97.0‡ +98.0‡ +99.0‡", text) and "of 46 lines" in text
    assert "of 46 lines" not in summary(store, analyses, height=70)


def test_control_characters_stay_text_in_the_terminal(store):
    name = "a\x1b[2Jb\x9b\r\u202e"
    rows = [replace(row, metric=name + row.task) for row in make_rows([name, "b"], 1)]
    analyses = study(store, rows, [(cell("no_press"), [100, 0]), (cell(name), [0, 0])], floors={name: 1})
    comparison = compare(store, *(analysis.run.id for analysis in analyses))
    texts = [summary(store, analyses, width=200), printed(print_comparison, comparison, width=200)]
    for text in (*texts, comparison_table(comparison, "md")):
        assert "x1b[2Jb" in text and not set(text) & set("\x1b\x9b\r\u202e")
