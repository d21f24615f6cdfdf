import csv
import io
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from kvexp.results.analysis.runs import analyse
from kvexp.results.report.page import write_report
from kvexp.results.report.table_formats import to_csv, to_latex, to_markdown
from kvexp.results.store.records import TokenView
from kvexp.results.store.store import Store
from tests.results.stand_ins import fill, make_cell, make_result, make_rows

MARKUP = '</script><!--<img src=x onerror="document.title=1">{{ 1 }}'
TASKS = ["a/b (x=1)", "=1+1", MARKUP]
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    cells = [make_cell("no_press"), make_cell(), make_cell(demotion=0.25), make_cell("$\\bad{$ <i>")]
    scores = dict(zip((cell.key for cell in cells), (100, 20, 90, 50), strict=True))
    rows = [replace(row, question=MARKUP, answers=("4.2",), buckets=("length/0-4k",)) for row in make_rows(TASKS, 20)]

    def result(cell, row):
        demoted = (3,) if cell.twin_key else ()
        texts = (MARKUP, " 4", ".2", "!", " 402 14.2 ", "中", "", "क", "ि")  # a byte piece has no text of its own
        view = TokenView(texts=texts, heads=np.array([6, 3, 3, 0, 1, 6, 0, 2, 4]), demoted=demoted)
        return make_result(
            scores[cell.key],
            prediction=f"=A1 {MARKUP}",
            view=view if row.index == 0 else None,
            floors={"empty_layer": 1} if cell.twin_key else {},
            kl=row.index / 100,
            top1=0.5,
        )

    with Store(tmp_path_factory.mktemp("outputs")) as store:
        grid = store.grid(fill(store, cells, rows, result, command=MARKUP))
        write_report(store, grid, analyse(store, grid.runs), store.output_dir / "report.html")
    return store.output_dir / "report.html"


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_report_in_a_browser(report):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())

        assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
        assert page.locator("img.plot").count() == 2
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.title().startswith("kvexp grid")
        assert page.locator("#tasks thead").first.locator("th").all_text_contents()[2:] == TASKS
        assert page.locator("#differences .gain .value").first.text_content() == "+70.0"
        assert page.locator("#floors tr > :last-child").all_text_contents() == ["empty_layer", "60"]

        left, right = page.locator(".pane").all()
        assert left.locator("select").input_value() == "kvzip ratio=0.5"
        assert right.locator("select").input_value() == "kvzip ratio=0.5 demotion=0.25"
        assert right.locator(".tokens").text_content() == f"{MARKUP} 4.2! 402 14.2 中कि"
        assert right.locator(".tokens span").all_text_contents()[-2:] == ["中", "कि"]
        assert right.get_by_text("中").get_attribute("title") == "tokens 5 to 6: kept by 6, 0 of 6 heads"
        assert right.locator(".prediction").text_content() == f"Answer (score 90): =A1 {MARKUP}"
        assert right.locator(".answer").all_text_contents() == [" 4", ".2"]
        assert right.locator(".answer").first.get_attribute("title") == "token 1: kept by 3 of 6 heads"
        assert (left.locator(".demoted").count(), right.locator(".demoted").all_text_contents()) == (0, ["!"])
        left.locator("select").select_option("no_press")
        assert "score 100" in left.locator(".prediction").text_content()

        assert page.locator("#usage-layers td:nth-child(2)").all_text_contents() == ["50.0%", "20.0%", "50.0%"]
        assert page.locator("#usage-tasks td:last-child").all_text_contents() == ["75.0%"] * 3
        page.select_option("#usage-measure", "context")
        assert page.locator("#usage-tasks td:nth-child(3)").all_text_contents() == ["10.0%"] * 3

        page.get_by_role("columnheader", name="Score", exact=True).first.click()
        assert page.locator("#runs .heat .value").all_text_contents() == ["100.0", "90.0", "50.0", "20.0"]
        page.fill("#filter", "kvzip demo")
        assert page.locator("#runs tbody th:visible").all_text_contents() == ["kvzip ratio=0.5 demotion=0.25"]
        assert page.locator("figure:visible").count() == 1
        assert errors == []


def test_the_tables_beside_the_report(report):
    tables = report.with_name("tables")
    differences = pd.read_csv(tables / "differences.csv")
    against_twin = differences[differences["against"] == "twin"]
    assert list(against_twin["task"].fillna("")) == ["", "a/b (x=1)", "'=1+1", MARKUP]
    assert list(against_twin["difference"]) == [70] * 4
    layers = pd.read_csv(tables / "classes_by_layer.csv").query("name == 'no_press' and `class` == 'numbers'")
    assert list(layers["keep_rate"]) == pytest.approx([0.5, 0.2, 0.5])
    assert list(layers["budget_share"]) == pytest.approx([0.1] * 3)
    assert "| +70.0 [" in (tables / "vs_twin.md").read_text()
    assert "conservative bound" in (tables / "vs_twin.md").read_text()
    assert "& 40.0\\% " in (tables / "classes.tex").read_text()


def test_csv_defuses_formulas_and_nothing_else():
    texts = ["=1+1", " @SUM(A1)", "+cmd|x", "- item", "-5", "a=b", 'two\rlines, "quoted"', "007"]
    lines = list(csv.reader(io.StringIO(to_csv(pd.DataFrame({"=text": texts, "number": -1.5})), newline="")))
    assert [line[0] for line in lines] == ["'=text", "'=1+1", "' @SUM(A1)", "'+cmd|x", "'- item", *texts[4:]]
    assert {line[1] for line in lines[1:]} == {"-1.5"}


def test_markdown_renders_every_cell_as_its_text():
    texts = [MARKUP, "a|b", "*a* _b_ `c` ~~d~~", "[a](b) ![c](d)", "a_b __c__", "&amp; \\", "1e5", "007"]
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(to_markdown(pd.DataFrame({"<b>task</b>": texts})))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [
        [("text", text)] for text in ["<b>task</b>", *texts]
    ]


def test_latex_escapes_every_special_character():
    latex = to_latex(pd.DataFrame({"a_b": ["\\input{x} 5% & #1 $~^", "[x] <y>", "a/b (x=1)"], "n": [1, 2, 3]}))
    assert [" ".join(line.split()) for line in latex.splitlines()] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"a\_b & n \\",
        r"\midrule",
        r"\textbackslash{}input\{x\} 5\% \& \#1 \$\textasciitilde{}\textasciicircum{} & 1 \\",
        r"{}[x] \textless{}y\textgreater{} & 2 \\",
        r"a/b (x=1) & 3 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
