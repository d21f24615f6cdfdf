import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from kvexp.data.settings import parse_dataset
from kvexp.errors import KvexpError

ROOT = Path(__file__).parents[2]
PRESETS = sorted((ROOT / "conf" / "dataset").glob("*.yaml"))


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_a_preset_lists_every_setting_at_its_default(preset, tmp_path):
    config = OmegaConf.to_container(OmegaConf.load(preset))
    (tmp_path / "rows.csv").touch()
    file = {"path": str(tmp_path / "rows.csv")}
    path = {"file": file, "text": file, "hub": {"path": "owner/name"}}.get(preset.stem, {})
    settings = parse_dataset(config | path)
    assert settings.model_dump() == config | path
    assert {settings} == {parse_dataset({"name": preset.stem} | path)}
    assert {"name", "tasks", "limit", "fraction"} <= set(config)


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("synthetic", {"name": "sinthetic"}, "dataset.name=sinthetic: choose one of synthetic"),
        ("synthetic", {"lenght": 5}, "dataset.lenght is not a setting"),
        ("synthetic", {"limit": 0}, "dataset.limit=0"),
        ("synthetic", {"limit": None}, "dataset.limit=None"),
        ("synthetic", {"fraction": 50}, "dataset.fraction=50"),
        ("synthetic", {"fraction": float("nan")}, "dataset.fraction=nan"),
        ("synthetic", {"tasks": []}, "at least one task"),
        ("synthetic", {"tasks": ["niah_singel_1"]}, "Did you mean niah_single_1"),
        ("synthetic", {"depths": [50]}, "dataset.depths.0=50"),
        ("synthetic", {"depths": [0.5], "tasks": "cwe"}, "applies only to"),
        ("synthetic", {"haystack": "absent.txt"}, "dataset.haystack=absent.txt: no such file"),
        ("synthetic", {"encoding": "rot13"}, "not a text encoding"),
        ("file", {}, "dataset.path must be set"),
        ("file", {"path": "absent.jsonl"}, "dataset.path=absent.jsonl: no such file"),
        ("file", {"path": "rajpurkar/squad"}, "dataset=hub reads a Hub dataset"),
        ("file", {"path": ROOT}, "is a folder"),
        ("file", {"path": Path(__file__)}, "the extension is none of"),
        ("file", {"columns": {"label": "x"}}, "dataset.columns.label is not a setting"),
        ("hub", {"path": "./absent"}, "no such folder"),
        ("hub", {"path": Path(__file__)}, "dataset=file reads"),
        ("synthetic", {"limit": 10**9}, "dataset.limit=1000000000: .* 100000"),
        ("synthetic", {"limit": 50_000}, "400,000 rows .* At most 100,000 rows"),
        ("synthetic", {"limit": 5000, "length": 10**6}, "5,000,000,000 tokens are generated"),
        ("synthetic", {"length": 10**7}, "dataset.length=10000000: .* 2097152"),
        ("ruler", {"limit": 10**9}, "dataset.limit=1000000000: .* 1000000"),
        ("text", {"path": ROOT, "pattern": "/*"}, "a pattern inside the folder"),
        ("ruler", {"length": 5000}, "published at 4096, 8192, 16384"),
        ("ruler", {"metric": "bleu"}, "dataset.metric=bleu: choose auto"),
        ("longbench", {"tasks": "narrativeqa_e"}, "has no task 'narrativeqa_e'"),
        ("loogle", {"path": "absent"}, "no such folder"),
    ],
)
def test_bad_settings_name_their_cause(dataset_settings, preset, overrides, message):
    with pytest.raises(KvexpError, match=message):
        dataset_settings(preset, **overrides)


@pytest.mark.parametrize("tasks", ["vt,cwe", "vt, cwe", ["vt", "cwe", "vt"]])
def test_tasks_are_a_list_however_they_are_typed(dataset_settings, tasks):
    assert dataset_settings("synthetic", tasks=tasks).tasks == ("vt", "cwe")


def test_settings_and_generated_rows_need_no_heavy_library():
    code = """
import sys
from kvexp.data.load import load_rows
from kvexp.data.settings import parse_dataset
load_rows(parse_dataset({"name": "synthetic"}), seed=0, count_tokens=lambda text: len(text) // 4)
print(*{"torch", "transformers", "datasets", "pandas", "pyarrow", "numpy", "jieba"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.split() == []
