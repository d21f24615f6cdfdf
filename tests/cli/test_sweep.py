"""Grids, presets that hold several products, and users' own folders."""

import random
import time
from decimal import Decimal

import pytest
from hydra import compose, initialize_config_dir

from kvexp.cli.cell import settings_of
from kvexp.cli.overrides import read, spellings
from kvexp.cli.sweep import compose_grid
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


def test_an_ablation_leaves_the_other_presses_and_datasets_alone(grid):
    cells = grid("press=no_press,kvzip,own_narrow press.window_size=8,16")
    assert [point[::2] for point in points(cells)] == [
        ("no_press", None),
        ("kvzip", None),
        ("own_narrow", 8),
        ("own_narrow", 16),
    ]
    cells = grid("dataset=synthetic,aime25 dataset.length=256,512")
    assert [(s.dataset.name, getattr(s.dataset, "length", None)) for s in cells] == [
        ("synthetic", 256),
        ("synthetic", 512),
        ("aime25", None),
    ]


def test_a_range_gives_the_floats_as_they_would_be_typed(grid):
    assert [s.ratio for s in grid("ratio=range(0.1,1,0.1)")] == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    assert [s.press.structure_demotion for s in grid("press.structure_demotion=range(0,0.9,0.3)")] == [0, 0.3, 0.6]
    assert [s.ratio for s in grid("ratio=sort(range(0.7,0.4,-0.1))")] == [0.5, 0.6, 0.7]
    assert [s.seed for s in grid("seed=range(3)")] == [0, 1, 2]
    draw = random.Random(0)
    for _ in range(50):
        start, step, count = Decimal(draw.randint(-999, 999)) / 1000, Decimal(draw.randint(1, 99)) / 100, 7
        values = spellings(read(f"x=range({start:f},{start + count * step:f},{step:f})"), [])
        assert list(map(float, values)) == [float(start + place * step) for place in range(count)]


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("ratio=range(0,1,0.00001)", "100,000"),
        ("ratio=shuffle(range(0,1,1e-300))", "countless"),
        ("seed=range(1000000000000)", "1,000,000,000,000"),
        ("seed=range(1000) ratio=range(0,1,0.001) max_new_tokens=range(1,1001)", "1,000,000,000"),
        ("experiment=union seed=range(2000)", "14,000"),
    ],
)
def test_an_absurd_grid_is_refused_before_it_is_expanded(grid, line, count):
    start = time.process_time()
    with pytest.raises(KvexpError, match=f"gives {count} cells, and a grid may have 10,000"):
        grid(line)
    assert time.process_time() - start < 2


def test_sampling_and_prompts(grid):
    cells = grid("sampling=greedy,reasoning sampling.top_k=20,50 samples=4 thinking=true")
    assert [tuple(s.sampling.model_dump().values()) for s in cells] == [(0, 1, None), (0.6, 0.95, 20), (0.6, 0.95, 50)]
    assert {(s.samples, s.thinking) for s in cells} == {(4, True)}
    for text in ("Be brief, and kind", "Réponds!", "Don't say (much)"):
        assert [s.system for s in compose_grid([f"system={text}"], [], multirun=True)] == [text]
    assert [s.system for s in compose_grid(["system='Be brief','Be kind'"], [], True)] == ["Be brief", "Be kind"]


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
    fixed += ["++seed=3", "+model.config.rope={a:1}", "model.config.rope.a=2", "sampling={temperature:0.5}"]
    jobs = [(press, ratio) for press in ("snapkv", "adakv_snapkv") for ratio in (0.1, 0.2)]
    with initialize_config_dir(str(CONF), version_base="1.3"):
        together = compose_grid(["press=snapkv,adakv_snapkv", "ratio=0.1,0.2", *fixed], [], True)
        assert together == [settings_of(compose("config", [f"press={p}", f"ratio={r}", *fixed]), p) for p, r in jobs]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("experiment=typo", "press.window is not a setting of press=knorm"),
        ("experiment=misshapen", "experiment=misshapen: grid.product is not a setting"),
        ("experiment=union press.nothing=1", "press.nothing is not a setting"),
        ("press=knorm,snapkv press.windows=1", "not a setting of press=knorm,snapkv. Did you mean window_size"),
        ("ratio=range(0,1,0)", "a step other than 0"),
        ("ratio=range(0,inf,1)", "finite ends"),
        ("ratio=range(1,0,0.1)", "gives no value"),
        ("+ratio=0.1", "ratio is a setting already"),
        ("~budget", "nothing to delete"),
        ("ratio=???", "ratio: Missing"),
        ("reference=kvzipp", "reference=kvzipp is unknown. Did you mean kvzip"),
        ("sampling.top_p=0.9", "changes nothing in greedy decoding"),
        ("sampling.temperature=-1", "sampling.temperature=-1"),
        ("sampling=reasoning sampling.top_p=0", "sampling.top_p=0"),
        ("samples=1000000", "samples=1000000: input should be less than or equal to 4096"),
        ("history=mine", "history=mine"),
        ("margin=0", "margin=0"),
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
