"""The page, in a browser."""

import base64
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from kvexp.results.analysis.intervals import paired
from kvexp.results.analysis.runs import analyse
from kvexp.results.report.page import write_report
from kvexp.results.store.records import TokenView
from kvexp.results.store.store import Store
from tests.results.stand_ins import VERSIONS, fill, make_cell, make_result, make_rows

MARKUP = '</script><!--<img src=x onerror="document.title=1">{{ 1 }}'
TASKS = ["a/b (x=1)", "=1+1", MARKUP]
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
TEXTS = (MARKUP, " 4", ".2", "!", " 402 14.2 ", "中", "", "क", "ि")  # a byte piece has no text of its own
PLAIN, DEMOTED = "kvzip ratio=0.9", "kvzip ratio=0.9 demotion=0.25"
LOST = (7, 44, 230)  # the rows on which demotion does worse; the last lies in a second chunk


def written(store, grid):
    write_report(store, grid, analyse(store, grid.runs), store.output_dir / "report.html")
    return store.output_dir / "report.html"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    cells = [make_cell("no_press"), make_cell(ratio=0.9), make_cell(ratio=0.9, demotion=0.25)]
    cells += [make_cell("kvzip_plus", 0.9), make_cell("snapkv", 0.95), make_cell("$\\bad{$ <i>")]
    scores = dict(zip((cell.key for cell in cells), (100, 20, 90, 30, 40, 50), strict=True))
    rows = [replace(row, question=MARKUP, answers=("4.2",), buckets=("length/0-4k",)) for row in make_rows(TASKS, 80)]

    def result(cell, row):
        view = TokenView(texts=TEXTS, heads=np.array([6, 3, 3, 0, 1, 6, 0, 2, 4]), demoted=(3,) * bool(cell.twin_key))
        return make_result(
            0 if cell.twin_key and row.index in LOST else scores[cell.key],
            np.array([[400, 600], [100, 300], [500, 500]]) // (2 if cell.press == "snapkv" else 1),
            prediction=f"=A1 {MARKUP} {scores[cell.key]} says {row.index}.",
            view=view if row.index in (0, 44) else None,
            floors={"empty_layer": 1} if cell.twin_key else {},
            kl=row.index / 100,
            top1=0.5,
        )

    with Store(tmp_path_factory.mktemp("outputs")) as store:
        return written(store, store.grid(fill(store, cells, rows, result, command=MARKUP)))


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def blank(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "request", lambda request: request.url.startswith(("data:", "file:", "blob:")) or faults.append(request.url)
    )
    yield page
    page.close()
    assert faults == []


def settle(page):
    page.evaluate("Promise.all([showPair(), showRows(), showViewer()])")
    return page


@pytest.fixture
def page(blank, report):
    blank.goto(report.as_uri())
    return settle(blank)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def chosen(page, selector):
    return texts(page, f"{selector} option:checked")


def test_tables_figures_and_the_viewer(page, report):
    assert page.title().startswith("kvexp grid")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    for link in page.locator("a[download]").all():
        content = base64.b64decode(link.get_attribute("href").partition(",")[2])
        assert content == (report.with_name("figures") / link.get_attribute("download")).read_bytes()
    assert page.locator("a[download]").count() == 6
    assert texts(page, "#scores thead th")[2:] == TASKS
    assert texts(page, "#vs_twin .gain .value")[0] == "+68.9"
    assert texts(page, "#floors tr > :last-child") == ["empty_layer", "240"]

    assert chosen(page, ".pane") == [DEMOTED, PLAIN]
    assert texts(page, "#viewer-row option") == [f"{TASKS[0]} #44 (A lost)", f"{TASKS[0]} #0 (A won)"]
    assert "2 of A's 240 rows" in page.text_content("#viewer-sample")
    left, right = page.locator(".pane").all()
    assert left.locator(".tokens").text_content() == "".join(TEXTS)
    assert texts(left, ".tokens span")[-2:] == ["中", "कि"]
    assert left.get_by_text("中").get_attribute("title") == "tokens 5 to 6: kept by 6, 0 of 6 heads"
    assert left.locator(".prediction").text_content() == f"Answer (score 0): =A1 {MARKUP} 90 says 44."
    assert texts(left, ".answer") == [" 4", ".2"]
    assert (texts(left, ".demoted"), texts(right, ".demoted")) == (["!"], [])
    right.locator("select").select_option(label="no_press")
    assert "score 100" in settle(page).locator(".prediction").last.text_content()

    assert texts(page, "#usage-layers td:nth-child(2)") == ["50.0%", "20.0%", "50.0%"]
    assert texts(page, "#usage-tasks td:last-child") == ["75.0%"] * 3
    page.select_option("#usage-measure", "context")
    assert texts(page, "#usage-tasks td:nth-child(3)") == ["10.0%"] * 3
    page.locator("#runs").get_by_role("columnheader", name="score", exact=True).click()
    assert texts(page, "#runs .heat .value") == ["100.0", "88.9", "50.0", "40.0", "30.0", "20.0"]


def test_budget_maps_share_a_scale_and_give_values_on_hover(page):
    canvas = page.locator("#maps figure", has_text="snapkv").locator("canvas")
    size = canvas.bounding_box()
    canvas.hover(position={"x": size["width"] / 2, "y": size["height"] * 0.75})
    assert page.text_content("#tip") == "layer 1, head 1: 150.0 pairs, 15.0% of the context"
    pixel = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
    other = page.locator("#maps canvas").first  # it keeps 300 in layer 1, as snapkv does in layer 0
    assert canvas.evaluate(pixel, [0, 1]) == other.evaluate(pixel, [1, 1]) != canvas.evaluate(pixel, [1, 1])


def test_any_row_can_be_found_and_filtered_to_those_lost(page):
    assert page.text_content("#rows-count") == "1 to 10 of 240"
    page.select_option("#rows-outcome", "lost")
    assert [int(text.rpartition("#")[2]) for text in texts(settle(page), "#rows tbody th p")] == list(LOST)
    page.fill("#rows-search", "SAYS 230")
    assert texts(settle(page), "#rows td:last-child p") == [f"=A1 {MARKUP} 20 says 230."]
    page.get_by_role("button", name="every run").click()
    page.wait_for_selector(".every")
    assert texts(page, ".every b") == [f"score {score}.0" for score in (100, 20, 0, 30, 40, 50)]
    page.select_option("#run-b", label="no_press")
    assert texts(settle(page), "#pair-table tbody tr:first-child td")[:4] == ["240", "88.9", "100.0", "-11.1"]


def test_the_pages_statistics_equal_pythons(page):
    rng, cases, expected = np.random.default_rng(0), [], []
    for _ in range(120):
        count, tasks, levels = rng.choice([1, 4, 8, 14, 40, 300]), rng.choice([1, 2, 5]), rng.choice([1, 4, 97])
        contexts = rng.choice([np.arange(count), rng.integers(count // 2 + 1, size=count)])
        rows = [
            replace(row, task=str(row.index % tasks), cluster_key=str(context))
            for row, context in zip(make_rows(["a"], count), contexts, strict=True)
        ]
        b, fresh = 100 * rng.integers(levels + 1, size=(2, count)) / levels
        a, scale = np.where(rng.random(count) < rng.choice([0, 0.2, 1]), fresh, b), rng.choice(["score", "unbounded"])
        lines = [{"task": r.task, "context": r.cluster_key, "a": a[r.index], "b": b[r.index]} for r in rows]
        cases.append([lines, str(scale)])
        expected.append(paired(rows, a, b, scale)["mean"])
    found = page.evaluate("cases => cases.map(([rows, scale]) => paired(rows, scale))", cases)
    for theirs, ours in zip(found, expected, strict=True):
        numbers = [theirs["value"], *(theirs["ends"] or [None] * 2), theirs["p"], theirs["wins"], theirs["a"]]
        assert numbers == pytest.approx([ours[key] for key in ("value", "low", "high", "p", "wins", "first")], abs=1e-6)


def test_the_filter_matches_values_exactly_and_does_not_scroll(page):
    page.click("nav a[href='#cost']")
    page.click("#filter")
    top = page.evaluate("scrollY")
    page.keyboard.type("ratio=")  # every run has one, so nothing is hidden
    page.keyboard.press("Home")
    assert page.evaluate("scrollY") == top > 1000
    for text, names in {
        "kvzip demotion=0": [PLAIN],
        "ratio=0.9": [PLAIN, DEMOTED, "kvzip_plus ratio=0.9"],
        "kvzip, snapkv": [PLAIN, DEMOTED, "snapkv ratio=0.95"],
        "ratio=.95,0 model=tiny": ["no_press", "snapkv ratio=0.95"],
        "plus": ["kvzip_plus ratio=0.9"],
        "kvzip demo": [DEMOTED],
    }.items():
        page.fill("#filter", text)
        assert texts(page, "#runs tbody th:visible") == names
    assert page.locator("#maps figure:visible").count() == 1


def test_back_restores_the_choices_together_with_what_they_show(page, report):
    page.fill("#filter", "snapkv")
    page.locator(".pane select").first.select_option(label="snapkv ratio=0.95")
    page.select_option("#usage-run", label="no_press")
    page.select_option("#rows-task", label="=1+1")
    page.uncheck("#intervals")

    def shown():
        parts = [
            "option:checked",
            ".prediction",
            "#runs tbody th:visible",
            "#rows",
            "#usage-layers",
            ".interval:visible",
        ]
        return [texts(settle(page), part) for part in parts]

    before = shown()
    page.goto(report.with_name("figures").joinpath("score.svg").as_uri())
    page.go_back()
    assert shown() == before and "40 says 44" in before[1][0]


def test_links_and_answers_work_in_a_sandboxed_frame_like_mlflows(blank, report):
    blank.set_content("<iframe sandbox='allow-scripts' width=1000 height=600></iframe>")
    show = "html => document.querySelector('iframe').src = URL.createObjectURL(new Blob([html], {type: 'text/html'}))"
    blank.evaluate(show, report.read_text(encoding="utf-8"))
    frame = blank.frame_locator("iframe")
    frame.locator("#rows-outcome").select_option("lost")
    frame.get_by_text("1 to 3 of 3").wait_for()
    frame.locator("nav a[href='#viewer']").click()
    assert 0 < frame.locator("#viewer").evaluate("section => section.getBoundingClientRect().top") < 100


@pytest.fixture(scope="module")
def mixed_report(tmp_path_factory):
    """Two datasets, one with many tasks, and a run that failed."""
    datasets = {"wide": make_rows([f"task{i}x" for i in range(24)], 1), "narrow": make_rows(["other"], 2)}
    runs = [
        (make_cell(press, dataset={"name": name}), rows)
        for name, rows in datasets.items()
        for press in ("no_press", "kvzip", "tova")
    ]
    with Store(tmp_path_factory.mktemp("outputs")) as store:
        for cell, rows in runs[:-1]:
            fill(store, [cell], rows, lambda cell, row: make_result(100 - 10 * len(row.task) * (cell.press == "kvzip")))
        store.fail(runs[-1][0].key, datasets["narrow"][0], f"it broke {MARKUP}")
        return written(store, store.grid(store.add_grid("", runs, VERSIONS)))


def test_several_datasets_and_a_failed_run(blank, mixed_report):
    blank.goto(mixed_report.as_uri())
    assert texts(settle(blank), "#main h4") == ["tiny, wide", "tiny, narrow"]
    assert texts(blank, "#main .value")[3:] == ["100.0", "50.0", "failed"]
    assert blank.locator(".plot").count() == 2
    [warning] = texts(blank, ".warning")
    assert "tova ratio=0.5 dataset=narrow" in warning and f"it broke {MARKUP}" in warning
    blank.select_option("#run-a", label="kvzip ratio=0.5 dataset=narrow")
    blank.select_option("#run-b", label="kvzip ratio=0.5 dataset=wide")
    assert "no scored row in common" in settle(blank).text_content("#pair-note")
    assert texts(blank, "#rows td:last-child") == ["This run was not asked this row."] * 2


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_printing_keeps_every_column(blank, mixed_report):
    blank.goto(mixed_report.as_uri())
    pdf = settle(blank).pdf(format="A4", margin=dict.fromkeys(("left", "right"), "1cm"))
    text = subprocess.run(["pdftotext", "-", "-"], input=pdf, capture_output=True).stdout.decode()
    scores = text[text.index("Scores by task") : text.index("Paired differences")]
    assert len(set(re.findall(r"task\d+x", scores))) == 24


def test_the_tables_beside_the_report(report):
    tables = report.with_name("tables")
    differences = pd.read_csv(tables / "differences.csv")
    against_twin = differences[differences["against"] == "twin"]
    assert list(against_twin["task"].fillna("")) == ["", "a/b (x=1)", "'=1+1", MARKUP]
    assert list(against_twin["difference"]) == pytest.approx([70 - 90 * lost / 80 for lost in (1, 2, 0, 1)])
    layers = pd.read_csv(tables / "classes_by_layer.csv").query("name == 'no_press' and `class` == 'numbers'")
    assert list(layers["keep_rate"]) == pytest.approx([0.5, 0.2, 0.5])
    assert list(layers["budget_share"]) == pytest.approx([0.1] * 3)
    assert "+68.9↑ [" in (tables / "vs_twin.md").read_text()
    assert "conservative bound" in (tables / "vs_twin.md").read_text()
    assert "40.0\\% " in (tables / "classes.tex").read_text()
