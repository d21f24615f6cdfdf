import io
import json
import socket
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import yaml
from rich.console import Console

import kvexp
from kvexp.cli.commands import run_command
from kvexp.errors import KvexpError
from kvexp.results.analysis.runs import analyse
from kvexp.results.console import print_runs
from tests.results.stand_ins import VERSIONS, fill, make_cell, make_result, make_rows, scored


@pytest.fixture
def command(store, capsys):
    def run(*words):
        run_command([*words, "--output-dir", str(store.output_dir)])
        return capsys.readouterr().out

    return run


def one_run(store, cell, rows, scores):
    return store.grid(fill(store, [cell], rows, scored({cell.key: scores}))).runs[0].id


def test_runs_lists_every_grid_and_report_rebuilds_one(store, command):
    first = fill(store, [make_cell("no_press")], make_rows(), command="first command")
    fill(store, [make_cell("[bold]tova")], make_rows(), command="second command")
    listing = command("runs")
    assert listing.index("first command") < listing.index("no_press") < listing.index("[bold]tova ratio=0.5")
    report = store.output_dir / "reports" / first / "report.html"
    assert f"Report: {report}" in command("report", first[:5])
    report.write_text("spoilt")
    assert f"ui --output-dir {store.output_dir}" in command("report", first)
    assert "first command" in report.read_text()
    assert "[bold]tova" in command("report")


def test_compare_pairs_the_common_rows(store, command):
    rows = make_rows(["needle", "=words"], 3)
    a = one_run(store, make_cell(), rows[:5], [0, 100, 100, 100, 0, 0])
    b = one_run(store, make_cell("tova", model="other"), rows[:0:-1], [0, 0, 50, 100, 100, 100])
    table = pd.read_csv(io.StringIO(command("compare", a, b[:6], "--format", "csv")))
    assert table[["task", "rows", "a", "b", "difference"]].values.tolist() == [
        ["needle", 2, 100, 25, 75],
        ["'=words", 2, 50, 100, -50],
        ["mean of tasks", 4, 75, 62.5, 12.5],
    ]
    shown = command("compare", a, b)
    assert "tova ratio=0.5 model=other  (4 of its 5 rows are paired)" in shown
    assert "+12.5" in shown and "conservative bound" in shown
    assert " +12.5 [" in command("compare", a, b, "--format", "md")


def test_compare_takes_press_names_in_the_command_and_in_python(store, command):
    cells = [make_cell(press, ratio) for press in ("mine", "kvzip") for ratio in (0.5, 0.9)]
    fill(store, cells, make_rows(), lambda cell, row: make_result(100 * cell.config["ratio"] * (cell.press == "mine")))
    table = kvexp.compare("mine", "kvzip", store.output_dir)
    assert list(table["difference"]) == pytest.approx([50, 90])
    shown = pd.read_csv(io.StringIO(command("compare", "mine", "kvzip", "--by-task", "--format", "csv")))
    assert list(shown["difference"]) == pytest.approx([50] * 3 + [90] * 3)


def test_mistakes_get_one_clear_message(store, command, tmp_path):
    with pytest.raises(KvexpError, match="holds no runs yet"):
        command("report")
    a = one_run(store, make_cell(), make_rows(["a"], 1), [100])
    b = one_run(store, make_cell(), make_rows(["b"], 1), [100])
    [unfinished] = store.grid(store.add_grid("", [(make_cell("tova"), make_rows())], VERSIONS)).runs
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, message in [
            (("compare", a, "0000"), "There is no run '0000'"),
            (("compare", a, ""), "starts several run ids"),
            (("compare", a, b), "no scored row in common"),
            (("export", unfinished.id), "not complete.*6 of 6 rows have no result"),
            (("report", "0000"), "There is no grid '0000'"),
            (("ui", "--port", str(taken.getsockname()[1])), "Cannot listen on port"),
        ]:
            with pytest.raises(KvexpError, match=message):
                command(*words)
    with pytest.raises(KvexpError, match=r"no results in .*typo"):
        run_command(["runs", f"output_dir={tmp_path / 'typo'}"])
    assert not (tmp_path / "typo").exists()


def test_export_writes_the_leaderboards_layout(store, command):
    dataset = {"name": "ruler", "length": 4096, "fraction": 0.1}
    plain, demoted = (make_cell(ratio=0.875, demotion=d, model="Qwen/Qwen3-8B", dataset=dataset) for d in (0.0, 0.25))

    def result(cell, row):
        return make_result(100 * (row.index < 4), prediction=["@Override", "=a\rb"][min(row.index, 1)])

    ids = [run.id for run in store.grid(fill(store, [plain, demoted], make_rows(["vt", "cwe"], 3), result)).runs]
    first, second, again = map(Path, command("export", *ids, ids[0]).splitlines())
    assert first == again == store.output_dir / "exports" / "ruler__4096__Qwen--Qwen3-8B__kvzip__0.88__fraction0.100"
    assert second.name == f"{first.name}__{ids[1]}"
    metrics = json.loads((first / "metrics.json").read_text())
    assert metrics == {"cwe": {"string_match": 33.33}, "vt": {"string_match": 100}}
    config = yaml.safe_load((first / "config.yaml").read_text())
    expected = {"dataset": "ruler", "data_dir": "4096", "press_name": "kvzip", "compression_ratio": 0.875}
    assert expected.items() <= config.items()
    predictions = pd.read_csv(first / "predictions.csv")
    assert predictions[["task", "answer", "predicted_answer", "compression_ratio"]].values.tolist()[:2] == [
        ["vt", "['1000']", "@Override", 0.875],
        ["vt", "['1001']", "=a\rb", 0.875],
    ]


def test_export_does_not_pass_a_quantised_run_off_as_the_baseline(store, command):
    run = one_run(store, make_cell("no_press", 0, quant={"name": "kivi2"}), make_rows(["a"], 1), [100])
    folder = Path(command("export", run).strip())
    assert folder.name == "synthetic__tiny__no_press__0.00__quant_kivi2"
    assert "quant='kivi2'" in yaml.safe_load((folder / "config.yaml").read_text())["press_init_command"]


def test_export_names_a_threshold_run_by_its_threshold_and_gives_the_achieved_ratio(store, command):
    run = one_run(store, make_cell("kvzap_mlp", None, options={"threshold": -4}), make_rows(["a"], 1), [100])
    folder = Path(command("export", run).strip())
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert folder.name == "synthetic__tiny__kvzap_mlp__-4.00"
    assert (config["threshold"], config["compression_ratio"]) == (-4, pytest.approx(0.6))


@pytest.mark.parametrize(
    ("dataset", "task", "buckets", "folder", "metrics"),
    [
        ("longbench", "qasper", (), "longbench__qasper", 50),
        ("longbench_e", "lcc_e", ("length/0-4k", "length/8k-plus"), "longbench-e__lcc_e", {"0-4k": 100, "8k+": 0}),
        ("longbench_v2", "v2", ("a/easy", "a/hard"), "longbench-v2__0shot", {"average": 0.5, "easy": 1, "hard": 0}),
        ("infinitebench", "passkey", (), "infinitebench__passkey", 0.5),
        ("loogle", "longdep_qa", (), "loogle__longdep_qa", {"longdep_qa": {"rouge-l": 0.5}}),
        ("aime25", "aime25", (), "aime25", {"correct": 1, "answered": 0, "accuracy": 0.5, "total": 2}),
        ("file", "mine", (), "file", {"mine": {"score": 50}}),
    ],
)
def test_export_follows_each_benchmarks_shape(store, command, tmp_path, dataset, task, buckets, folder, metrics):
    rows = [replace(row, buckets=buckets[row.index : row.index + 1]) for row in make_rows([task], 2)]
    run = one_run(store, make_cell(ratio=None, budget=400, dataset={"name": dataset}), rows, [100, 0])
    command("export", run, "--to", str(tmp_path / "out"))
    assert json.loads((tmp_path / "out" / f"{folder}__tiny__kvzip__0.60" / "metrics.json").read_text()) == metrics


@pytest.mark.parametrize("width", [80, 120])
def test_a_table_of_150_cells_fits_the_terminal_uncut(store, width):
    presses = ["expected_attention", "kvzip", "snapkv", "tova", "knorm"]
    cells = [make_cell(p, r, d) for p in presses for r in [i / 16 for i in range(1, 16)] for d in (0.0, 0.25)]

    def result(cell, row):
        floors = {"empty_layer": 7} if cell is cells[0] else {}
        return make_result(100 * (cell.press == "no_press"), floors=floors, kl=1.0)

    grid = store.grid(fill(store, [make_cell("no_press"), *cells], make_rows(["needle"], 1), result))
    console = Console(width=width, file=io.StringIO())
    print_runs(analyse(store, grid.runs), console)
    text = console.file.getvalue()
    assert max(map(len, text.splitlines())) <= width
    assert "…" not in text
    assert all(run.id in text for run in grid.runs)
    assert (text.count(" -100.0 "), text.count("demotion=0.25")) == (150, 75)
    assert "expected_attention ratio=0.0625: empty_layer ×7" in text
