from dataclasses import replace

from kvexp.results.analysis.naming import dataset_name, differing, metric_part, run_names
from tests.results.stand_ins import make_cell


def names(*cells):
    return [name for name, _ in run_names(cells)]


def test_a_name_gives_press_amount_and_demotion():
    by_budget = make_cell("tova", ratio=None, budget=64)
    cells = (make_cell("no_press"), make_cell(ratio=0.9375, demotion=0.25), by_budget)
    assert names(*cells) == ["no_press", "kvzip ratio=0.9375 demotion=0.25", "tova budget=64"]
    assert [series for _, series in run_names(cells)] == ["no_press", "kvzip demotion=0.25", "tova"]


def test_a_press_without_a_ratio_makes_a_curve_along_its_own_setting():
    cells = [make_cell("kvzap_mlp", None, options={"threshold": threshold}) for threshold in (-4.0, 0.0)]
    cells += [make_cell("decoding_knorm", None, options={"target_size": 64, "target_compression_ratio": None})]
    assert run_names([*cells, make_cell("mine", None)]) == [
        ("kvzap_mlp threshold=-4", "kvzap_mlp"),
        ("kvzap_mlp threshold=0", "kvzap_mlp"),
        ("decoding_knorm target_size=64", "decoding_knorm"),
        ("mine", "mine"),
    ]


def test_an_option_is_named_only_for_the_press_in_which_it_varies():
    cells = [make_cell("snapkv", options={"window": size}) for size in (8, 64)]
    cells += [make_cell("kvzip", options={"window": 8}, batch_size=4, output_dir="elsewhere")]
    assert names(*cells) == ["snapkv ratio=0.5 window=8", "snapkv ratio=0.5 window=64", "kvzip ratio=0.5"]
    assert differing(cells) == ["press.window"]


def test_a_setting_that_only_some_cells_have_makes_a_curve_of_its_own():
    cells = [make_cell("snapkv"), make_cell("snapkv", options={"transform": "ThinK"}), make_cell("kvzip")]
    assert [series for _, series in run_names(cells)] == ["snapkv", "snapkv transform=ThinK", "kvzip"]
    assert differing(cells) == ["press.transform"]


def test_a_setting_that_is_off_is_left_out_and_a_quantiser_is_always_named():
    cells = [make_cell(options={"chunk": size}, quant={"name": "fp8"}, margin=size) for size in (None, 128)]
    assert names(*cells) == ["kvzip ratio=0.5 quant=fp8", "kvzip ratio=0.5 quant=fp8 chunk=128"]


def test_a_setting_that_follows_from_another_is_left_out():
    cells = [make_cell(model="a"), make_cell(model="b"), make_cell("finch", model="b", query_aware=True)]
    assert names(*cells) == ["kvzip ratio=0.5 model=a", "kvzip ratio=0.5 model=b", "finch ratio=0.5 model=b"]


def test_runs_on_different_datasets_are_told_apart():
    cell = make_cell()
    datasets = [{"name": "ruler", "length": 4096}, {"name": "ruler", "length": 8192}, {"name": "file", "path": "a"}]
    assert names(*(replace(cell, config=cell.config | {"dataset": dataset}) for dataset in datasets)) == [
        "kvzip ratio=0.5 dataset=ruler dataset.length=4096",
        "kvzip ratio=0.5 dataset=ruler dataset.length=8192",
        "kvzip ratio=0.5 dataset=file",
    ]


def test_a_dataset_goes_by_its_benchmark_or_its_file():
    datasets = [{"name": "ruler", "length": 4096, "path": "copy"}, {"name": "file", "path": "data/rows.csv"}]
    assert [dataset_name(make_cell(dataset=dataset)) for dataset in datasets] == ["ruler 4096", "rows.csv"]


def test_ordinary_task_names_stay_as_they_are():
    tasks = ["niah_multikey_3", "repobench-p", "2wikimqa", "xquad.zh", "中文"]
    assert [metric_part(task) for task in tasks] == tasks
