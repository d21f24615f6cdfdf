"""Whole models in half precision against the stock ones, and a GPU that runs out of memory."""

import logging

import pytest
import torch

from kvexp.cli.check import check
from kvexp.config import ModelSettings
from kvexp.engine.check import TOLERANCES, Trial
from kvexp.models.source import Source
from tests.support.families import FAMILIES
from tests.support.models import save_model
from tests.support.runs import DEVICE, Lab, assert_same, make_row, text

HALVES = "bfloat16", "float16"
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 128}
WIDE |= {"initializer_range": 0.05, "max_position_embeddings": 8192}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", HALVES)
def test_a_family_equals_the_stock_model_over_several_pages(tmp_path, family, dtype):
    model_type, changes = FAMILIES[family]
    folder = save_model(tmp_path, model_type, **changes)
    source = Source(ModelSettings(name=str(folder), dtype=dtype), DEVICE)
    network = source.network()
    trials = [Trial.of(network, source, length) for length in (16, 1100)]
    model = source.load(network)
    assert max(trial.error(model) for trial in trials) <= TOLERANCES[model.dtype]


@pytest.mark.parametrize("dtype", [*HALVES, "float32"])
def test_the_check_command_passes_on_heads_of_full_size(tmp_path, capsys, dtype):
    check([f"model.name={save_model(tmp_path, 'qwen3', **WIDE)}", f"model.dtype={dtype}"])
    shown = capsys.readouterr().out
    assert "cuda (" in shown and "2,048 tokens" in shown and "kvexp matches the stock model" in shown


def test_a_batch_that_runs_out_of_memory_goes_on_with_the_same_answers(tmp_path, caplog):
    lab = Lab(save_model(tmp_path, "qwen3", **WIDE | {"num_hidden_layers": 8, "num_key_value_heads": 8}))
    rows = [make_row(text(1000, n), index=n) for n in range(16)]  # 63 MiB each
    [expected] = lab.grid(["no_press"], rows)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    log = logging.getLogger("kvexp.library.scheduler")
    log.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, log.name):
            [found] = lab.grid(["no_press"], rows)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        log.removeHandler(caplog.handler)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)
    assert "Out of memory" in caplog.text
