"""Evicted pairs are really freed, and nothing is quadratic in the context."""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvexp.engine.decode import Decoder
from tests.support.checkpoints import overrides, save_checkpoints
from tests.support.models import SHAPE, save_model
from tests.support.runs import PRESETS, Lab, make_row, text


def live_bytes():
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_mkldnn)
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    shape = {"head_dim": 64, "num_key_value_heads": 4, "num_attention_heads": 4, "max_position_embeddings": 8192}
    return Lab(save_model(tmp_path_factory.mktemp("wide"), **shape))


@pytest.mark.parametrize(
    "spec",
    ["knorm", "adakv_snapkv", "kvzip", "knorm press.allocator=Global", "pyramidkv press.beta=2", "merging_knorm"],
)
def test_one_cell_holds_little_more_than_the_kept_pairs(wide, spec, monkeypatch):
    """Counts every tensor in the process, so a forgotten reference to the whole cache shows."""
    held, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda self: held.append(live_bytes()) or step(self))
    gc.collect()
    gc.disable()  # freeing must not wait for the cycle collector
    try:
        before = live_bytes()
        result = wide.one(f"{spec} ratio=0.75", make_row(text(2400), max_new_tokens=2))
    finally:
        gc.enable()
    assert result.cache_bytes <= held[0] - before <= 1.25 * result.cache_bytes


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and not x.is_mkldnn:
                self.numel = max(self.numel, x.untyped_storage().nbytes() // x.itemsize)
        return result


def test_no_press_builds_a_whole_attention_matrix(tmp_path):
    shape = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    lab = Lab(save_model(tmp_path / "tiny", max_position_embeddings=8192, **shape))
    needs = overrides(save_checkpoints(tmp_path / "checkpoints", SHAPE | shape), 2)
    needs["attention_matching"] = "budget=600"  # its least squares are quadratic in the keys that it keeps
    with Largest() as largest:
        lab.grid([f"{press} {needs[press]}" for press in PRESETS], [make_row(text(6000), max_new_tokens=2)])
    assert 6000 * 32 <= largest.numel < 6000**2 / 8
