"""Grids, presets that hold several products, and users' own folders."""

import pytest
from hydra import compose, initialize_config_dir

from kvexp.cli.compose import compose_grid
from kvexp.cli.composer import settings_of
from kvexp.config import CONF
from kvexp.errors import KvexpError

PRESETS = {
    "experiment/union": """\
# @package _global_
seed: 7
grid:
  common: {model: qwen3_8b, dataset: ruler, dataset.length: 8192, dataset.tasks: [vt, cwe], max_new_tokens: null}
  products:
    - press: knorm,
        keydiff
      ratio: 0.25, 0.5
    - press: snapkv
      press.window_size: 8, 16
    - press: knorm
      ratio: 0.25
      query_aware: true
""",
    "experiment/params": "# @package _global_\nhydra: {sweeper: {params: {press: 'knorm,tova', ratio: '0.1,0.2'}}}",
    "experiment/typo": "# @package _global_\ngrid: {products: [{press: knorm, press.window: '1,2'}]}",
    "experiment/misshapen": "# @package _global_\ngrid: {product: [{press: knorm}]}",
    "press/own_narrow": "defaults: [snapkv, _self_]\nwindow_size: 4",
    "press/own_wide": "defaults: [snapkv, _self_]\nwindow_size: ${seed}",
}


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my presets")
    for name, text in PRESETS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.yaml").write_text(text)
    return lambda line, multirun=True: compose_grid(line.split(), [folder], multirun)


def points(cells):
    return [(s.press_name, s.ratio, s.press.model_extra.get("window_size"), s.query_aware) for s in cells]


@pytest.mark.parametrize("multirun", [False, True])
def test_a_preset_is_the_union_of_its_products(grid, multirun):
    cells = grid("experiment=union", multirun)
    assert points(cells) == [
        *((press, ratio, None, False) for press in ("knorm", "keydiff") for ratio in (0.25, 0.5)),
        ("snapkv", 0.5, 8, False),
        ("snapkv", 0.5, 16, False),
        ("knorm", 0.25, None, True),
    ]
    common = {(s.model.name, s.dataset.length, s.dataset.tasks, s.seed) for s in cells}
    assert common == {("Qwen/Qwen3-8B", 8192, ("vt", "cwe"), 7)}


def test_the_command_line_replaces_a_presets_values(grid):
    cells = grid("experiment=union ratio=0.9 model=smollm2_360m dataset=short seed=1")
    assert len(cells) == 5
    assert {(s.ratio, s.model.name, s.dataset.name, s.seed) for s in cells} == {
        (0.9, "HuggingFaceTB/SmolLM2-360M-Instruct", "short", 1)
    }
    assert {(s.ratio, s.budget) for s in grid("experiment=union budget=64")} == {(None, 64)}


def test_an_option_goes_only_to_the_presses_that_have_it(grid):
    expected = [("tova", 0.25, None, False), ("tova", 0.5, None, False), ("tova", 0.25, None, True)]
    assert points(grid("experiment=union press=tova")) == expected
    assert [window for _, _, window, _ in points(grid("experiment=union press.window_size=32"))] == [
        *[None] * 4,
        32,
        None,
    ]


def test_hydras_sweeper_params_are_one_product(grid):
    assert [point[:2] for point in points(grid("experiment=params ratio=0.3"))] == [("knorm", 0.3), ("tova", 0.3)]


def test_the_demotion_preset(grid):
    cells = grid("experiment=structure_demotion press=kvzip", multirun=False)
    assert [(s.press.structure_demotion, s.ratio, s.model.name, s.dataset.name, s.dataset.length) for s in cells] == [
        (factor, 0.9375, "Qwen/Qwen3-8B", "ruler", 4096) for factor in (0, 0.25)
    ]


def test_a_glob_finds_the_users_presets_and_interpolation_sees_each_cell(grid):
    cells = grid("press=glob(own_*) seed=5,6")
    assert [(s.press_name, s.press.model_extra["window_size"]) for s in cells] == [
        ("own_narrow", 4),
        ("own_narrow", 4),
        ("own_wide", 5),
        ("own_wide", 6),
    ]


def test_cells_equal_those_that_hydra_composes_one_by_one():
    fixed = ["demotion=structure", "+model.config.sliding_window=null", "dataset.tasks=[vt,cwe]", "~press.kernel_size"]
    jobs = [(press, ratio) for press in ("snapkv", "adakv_snapkv") for ratio in (0.1, 0.2)]
    with initialize_config_dir(str(CONF), version_base="1.3"):
        singly = [settings_of(compose("config", [f"press={p}", f"ratio={r}", *fixed]), p) for p, r in jobs]
        assert compose_grid(["press=snapkv,adakv_snapkv", "ratio=0.1,0.2", *fixed], [], True) == singly


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("experiment=typo", "press.window is not a setting of press=knorm"),
        ("experiment=misshapen", "experiment=misshapen: grid.product is not a setting"),
        ("experiment=union press.nothing=1", "press.nothing is not a setting"),
        ("press=glob(nothing*)", "gives no value"),
        ("ratio=interval(0,1)", "needs a sweeper"),
    ],
)
def test_mistakes(grid, line, message):
    with pytest.raises(KvexpError, match=message):
        grid(line)


def test_a_users_preset_cannot_take_a_built_in_name(tmp_path):
    (tmp_path / "press").mkdir()
    (tmp_path / "press" / "knorm.yaml").write_text("scorer: KeyDiff")
    with pytest.raises(KvexpError, match="name of a built-in preset"):
        compose_grid([], [tmp_path], False)
