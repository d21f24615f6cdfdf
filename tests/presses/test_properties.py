"""Any press on any small shape keeps the contract."""

import random

import pytest

from tests.support.checkpoints import overrides, save_checkpoints
from tests.support.models import SHAPE, save_model
from tests.support.runs import BARE, PRESETS, Lab, make_row, text

SMALL = {"window_size": 5, "chunk_length": 7, "chunk_size": 16, "block_size": 9, "lag_size": 6, "n_recent": 3}
SMALL |= {"compression_interval": 2, "target_size": 3, "sliding_window_size": 2, "threshold": 0.5, "decoding": "true"}


@pytest.mark.parametrize("seed", range(6))
def test_no_guard_fires(tmp_path, seed):
    draw = random.Random(seed)
    n_layers, heads = draw.randint(1, 4), draw.randint(1, 3)
    shape = {"num_hidden_layers": n_layers, "num_key_value_heads": heads}
    shape["num_attention_heads"] = heads * draw.randint(1, 3)
    shape["hidden_size"] = 8 * shape["num_attention_heads"]
    lab = Lab(save_model(tmp_path / "tiny", draw.choice(["llama", "qwen3"]), seed, **shape))
    needs = overrides(save_checkpoints(tmp_path / "checkpoints", SHAPE | shape), n_layers)

    specs = []
    for press in PRESETS:
        spec = f"{press} {needs[press]}"
        cell = lab.cell(spec)
        options = [f"press.{key}={value}" for key, value in SMALL.items() if key in cell.settings.press.model_extra]
        options += [BARE, "query_aware=true"]
        if not all(scorer.by_position for scorer in cell.press.rankers):
            options += ["press.structure_demotion=0.2 press.structure_min_repeats=2"]
        amount = draw.choice([f"ratio={draw.random()}", f"ratio={1 - draw.random() ** 4 / 5}", "budget=3"])
        specs.append(" ".join([spec, amount, *(option for option in options if draw.random() < 0.5)]))
    rows = [make_row(text(draw.randint(1, most), seed), max_new_tokens=4) for most in (4, 20, 130)]

    for spec, results in zip(specs, lab.grid(specs, rows), strict=True):
        for result in results:
            assert result.kept_per_head.sum(1).min() >= 1, spec
