"""The shipped experiments and model presets."""

from dataclasses import replace

import pytest

import kvexp
from kvexp.cli.sweep import compose_grid
from kvexp.presets import choices
from kvexp.runner.cells import meaningful, plan_cells
from kvexp.runner.tasks import Task
from tests.support.checkpoints import FOLDERS
from tests.support.runs import PRESETS, make_row, text


def cells_of(experiment):
    return plan_cells(compose_grid([f"experiment={experiment}"], [], multirun=False))


def test_the_floor_sweep_has_every_press_that_downloads_nothing(job, no_mlflow):
    runs = kvexp.run(
        *("experiment=floor_sweep", "dataset.tasks=[tokens_1,tokens_4]", "dataset.limit=1", "ratio=0.99"),
        *(f"model.name={job.settings['model.name']}", f"output_dir={job.output}", "max_new_tokens=2"),
    )
    assert set(runs["press"]) == set(PRESETS) - set(FOLDERS) - {"duo_attention_on_the_fly"}
    assert set(runs["status"]) == {"complete"}
    assert (runs.set_index("press")["guards/floor_activations"][["no_press", "knorm"]] == [0, 2]).all()


def test_the_leaderboard():
    cells = cells_of("leaderboard")
    assert {(c.settings.model.name, c.settings.dataset.name, c.settings.dataset.length) for c in cells} == {
        ("Qwen/Qwen3-8B", "ruler", 4096)
    }
    assert len({cell.key for cell in cells}) == 1 + 4 * (14 + 2 + 2 + 4)
    assert {c.settings.press_name for c in cells if c.settings.query_aware} == {
        "snapkv",
        "adakv_snapkv",
        "finch",
        "chunkkv",
    }


def test_the_leaderboard_skips_duo_attention_for_a_model_without_a_pattern(tiny):
    architecture = replace(tiny.source.architecture, name="Qwen/Qwen3-8B")
    cells = [cell for cell in cells_of("leaderboard") if cell.settings.press_name in ("knorm", "duo_attention")]
    bound = meaningful(lambda cell: cell.on(tiny.source.settings, architecture), cells)
    assert len(cells) == 8 and [cell.settings.press_name for cell in bound] == ["knorm"] * 4


def test_the_published_study(tiny, needs):
    grid = compose_grid(["experiment=structure_demotion", needs["restorekv_plus"]], [], multirun=False)
    assert [(s.press_name, s.model.name, s.ratio, s.press.structure_demotion) for s in grid] == [
        ("restorekv_plus", "Qwen/Qwen3-8B", 0.9375, factor) for factor in (0, 0.25)
    ]
    cells, row = (
        [cell.on(tiny.source.settings, tiny.source.architecture) for cell in plan_cells(grid)],
        make_row(text(398)),
    )
    outcomes = [o for some in tiny.worker(cells).run(iter([[Task(cell.key, row) for cell in cells]])) for o in some]
    assert [outcome.result.achieved_ratio for outcome in outcomes] == [0.9375] * 2


def test_the_reasoning_experiment(job, no_mlflow):
    grid = [cell.settings for cell in cells_of("reasoning")]
    protocols = {(s.dataset.name, s.thinking, s.sampling.temperature, s.samples, s.max_new_tokens) for s in grid}
    assert protocols == {("aime25", True, 0.6, 8, 32768)}
    assert [s.press.model_extra.get("protect_prompt") for s in grid] == [None, *[True] * 12]

    del job.settings["press"], job.settings["ratio"]
    small = "dataset.limit=1", "samples=2", "thinking=false", "press.target_size=16", "press.compression_interval=2"
    runs = job.run("experiment=reasoning", *small)
    assert list(runs["status"]) == ["complete"] * 5
    assert list(kvexp.load_predictions(runs["run"][1], job.output)["sample"]) == [0, 1]


@pytest.mark.parametrize("group", ["model", "sampling", "demotion", "executor"])
def test_every_preset_composes(group):
    assert len(compose_grid([f"{group}=glob(*)"], [], multirun=True)) == len(choices(group, [])) > 1
