"""A cell's key changes with all that decides its results, and with nothing else."""

import shutil

import pytest

from kvexp.cli.sweep import compose_grid
from kvexp.models.source import Source
from kvexp.runner import cells


@pytest.fixture
def key(tiny_folder):
    def key(line=""):
        [settings] = compose_grid([f"model.name={tiny_folder}", "press=snapkv", *line.split()], [], multirun=False)
        source = Source(settings.model, "cpu")
        return cells.Cell.of(settings).on(source.settings, source.architecture).key

    return key


def test_each_ingredient_changes_the_key(key):
    lines = [
        "",
        "model.dtype=bfloat16",
        "model.chat_template=false",
        "+model.config.rms_norm_eps=0.1",
        "press=adakv_snapkv",
        "press=adakv_snapkv press.alpha_safeguard=0.3",
        "press.window_size=8",
        "press.structure_demotion=0.25",
        "press.structure_demotion=0.25 press.structure_min_repeats=2",
        "press=random",
        "press=random seed=1",
        "ratio=0.6",
        "budget=10",
        "prefill_chunk=16",
        "query_aware=true",
        "max_new_tokens=3",
        "truncate=right",
        "max_context_tokens=100",
        "fidelity=true",
        "save_masks=true",
        "sampling=reasoning",
        "sampling=reasoning seed=1",
        "sampling=reasoning sampling.top_p=0.5",
        "sampling=reasoning sampling.top_k=3",
        "sampling=reasoning sampling.temperature=2",
        "thinking=true",
        "system=Brief",
        "history=model",
        "quant=int4",
        "quant=kivi4",
        "quant=kivi4 quant.value_bits=2",
    ]
    assert len({key(line) for line in lines}) == len(lines)


def test_what_decides_nothing_leaves_the_key(key):
    operational = "batch_size=2 output_dir=elsewhere experiment_name=other recompute=true executor=ray"
    operational += " samples=4 reference=snapkv margin=1 model.check=false"
    assert key(f"{operational} seed=1 model.dtype=float32 press.structure_min_repeats=2 dataset=short") == key()
    assert key("press=no_press ratio=0.9 demotion=structure") == key("press=no_press")


def test_a_model_is_known_by_its_files_and_not_by_its_place(key, tiny_folder, tmp_path):
    copy = shutil.copytree(tiny_folder, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    keys = [key(f"model.name={copy}")]
    assert keys == [key()]
    for name in ("model.safetensors", "tokenizer.json", "config.json", "generation_config.json", "chat_template.jinja"):
        with (copy / name).open("ab") as file:
            file.write(b" ")
        keys.append(key(f"model.name={copy}"))
    assert len(set(keys)) == 6


def test_a_new_version_of_the_engine_changes_the_key(key, monkeypatch):
    before = key()
    monkeypatch.setattr(cells, "RESULTS_VERSION", cells.RESULTS_VERSION + 1)
    assert key() != before
