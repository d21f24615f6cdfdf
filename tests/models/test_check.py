"""The check against the stock model: sound runs pass in every type, and faults do not."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from kvexp.cli.check import check
from kvexp.config import ModelSettings
from kvexp.engine import pages
from kvexp.engine.check import load_checked
from kvexp.errors import KvexpError
from kvexp.models import model, seam
from kvexp.models.source import Source
from tests.support.families import rope
from tests.support.models import SHAPE, byte_tokenizer, random_network, save_model, tiny_config
from tests.support.runs import Lab, make_row, text

DTYPES = "float32", "bfloat16", "float16"


def load(folder, **settings):
    return load_checked(Source(ModelSettings(name=str(folder), **settings), "cpu"))


def ignore_masks(monkeypatch):
    bias_of = pages.bias_of
    monkeypatch.setattr(pages, "bias_of", lambda pairs, keep: bias_of(pairs, torch.ones_like(keep)))


def swap_members(monkeypatch):
    paged = pages._paged
    monkeypatch.setattr(pages, "_paged", lambda members: paged(members[::-1]))


def misplace_decoded_tokens(monkeypatch):
    run = seam.run
    monkeypatch.setattr(seam, "run", lambda net, x, at, *rest: run(net, x, at + 3 * (len(at) == 3), *rest))


def spoil_a_weight(monkeypatch):
    monkeypatch.setattr(model, "pack_linears", lambda network: network.model.layers[1].mlp.up_proj.weight.mul_(-1))


def return_nan(monkeypatch):
    monkeypatch.setattr(seam, "logits", lambda network, hidden: network.lm_head(hidden) * torch.nan)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sound_run_passes_and_a_faulty_one_stops(tiny_folder, dtype):
    assert load(tiny_folder, dtype=dtype).dtype == getattr(torch, dtype)
    for fault in (ignore_masks, swap_members, misplace_decoded_tokens, spoil_a_weight, return_nan):
        with pytest.MonkeyPatch.context() as monkeypatch:
            fault(monkeypatch)
            with pytest.raises(
                KvexpError, match=rf"fails its check on cpu.* where {dtype} allows .* model\.check=false"
            ):
                load(tiny_folder, dtype=dtype)


def test_the_tolerance_follows_the_type_and_the_check_can_be_skipped(tiny_folder, monkeypatch):
    logits = seam.logits
    monkeypatch.setattr(seam, "logits", lambda *given: logits(*given) * 1.01)
    load(tiny_folder, dtype="bfloat16")
    with pytest.raises(KvexpError, match=r"by 0\.01 of their spread"):
        load(tiny_folder)
    assert load(tiny_folder, check=False).forward_passes == 0


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_sound_model_with_huge_attention_logits_passes(tmp_path, dtype):
    """Qwen2.5 has such biases. Stock eager attention overflows on them, or rounds away what tells keys apart."""
    network = random_network(tiny_config("qwen2", **rope("default", rope_theta=1e12)))
    attention = network.model.layers[0].self_attn
    attention.q_proj.bias.data[7::8] = attention.k_proj.bias.data[7::8] = 300
    attention.k_proj.weight.data[3::4] = attention.q_proj.weight.data[3::4] = 0
    network.to(getattr(torch, dtype))
    assert load_checked(Source.of(network, byte_tokenizer())).dtype == getattr(torch, dtype)


def test_a_model_that_overflows_its_type_is_told_from_a_fault(tmp_path):
    with pytest.raises(KvexpError, match=r"not finite in float16; try a wider model\.dtype"):
        load(save_model(tmp_path, "granite", embedding_multiplier=1e6), dtype="float16")


def save_unlisted(folder, model_type, **changes):
    shape = {key: value for key, value in SHAPE.items() if key not in ("head_dim", "num_key_value_heads")}
    return save_model(folder, config=AutoConfig.for_model(model_type, **shape | changes))


@pytest.mark.parametrize(("model_type", "has_rope"), [("cohere", True), ("opt", False)])
def test_an_unlisted_model_runs_with_a_note(tmp_path, caplog, model_type, has_rope):
    """Cohere turns neighbouring channels together and scales its logits; OPT adds its positions to the input."""
    load(save_unlisted(tmp_path, model_type))
    assert f"do not cover the architecture '{model_type}'. It passed" in caplog.text
    specs = ["kvzip_plus", "kvgrad", "rerotated_knorm"]
    *others, [rerotated] = Lab(tmp_path).outcomes(specs, [make_row(text(30))])
    assert all(outcome.result for [outcome] in others)
    assert rerotated.result if has_rope else "not placed by RoPE" in rerotated.error


def test_a_loaded_model_takes_its_scale_from_the_network(tmp_path):
    folder = save_unlisted(tmp_path, "gpt2", scale_attn_weights=False)
    assert load(folder).architecture.scale == 1


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("bloom", {"max_position_embeddings": 99}, "do not each call transformers' attention function once"),
        ("bert", {}, "do not run with kvexp's attention"),
        ("hyperclovax", {"logits_scaling": 2.0}, "differ from the stock model's"),
    ],
)
def test_an_unlisted_model_that_fails_is_refused_with_the_reason(tmp_path, model_type, changes, reason):
    with pytest.raises(KvexpError, match=f"architecture '{model_type}', which kvexp does not handle: .*{reason}"):
        load(save_unlisted(tmp_path, model_type, **changes))


@pytest.mark.parametrize(
    ("extra", "reason"),
    [({"position_bias": torch.zeros(2)}, "the argument 'position_bias'"), ({"sliding_window": 99}, "has window=99")],
)
def test_what_a_layer_gives_its_attention_is_never_dropped(tiny, extra, reason):
    network = tiny.source.network()
    network.model.layers[1].self_attn.register_forward_pre_hook(lambda _, a, k: (a, k | extra), with_kwargs=True)
    with pytest.raises(KvexpError, match=f"layer 1 .*{reason}"):
        tiny.source.load(network)


def test_the_command_reports_both_ways(tmp_path, capsys, monkeypatch):
    shape = {"sliding_window": 40, "max_position_embeddings": 200, "layer_types": ["sliding_attention"] * 2}
    arguments = [f"model.name={save_model(tmp_path, 'ministral', **shape | {'num_hidden_layers': 2})}"]
    check(arguments)
    shown = capsys.readouterr().out
    assert shown.count(" ok\n") == 3 and " 72 tokens" in shown and "batch of 8" in shown and "matches" in shown
    observe = model.observe

    def widened(*given):  # a fault that no short trial shows
        found = observe(*given)
        layers = tuple(replace(layer, window=60) for layer in found.architecture.layers)
        return found._replace(architecture=replace(found.architecture, layers=layers))

    monkeypatch.setattr(model, "observe", widened)
    with pytest.raises(KvexpError, match="does not match the stock model"):
        check(arguments)
    assert capsys.readouterr().out.count("FAILED") == 2


def test_running_out_of_memory_is_one_message(tiny_folder, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(seam, "stock_logits", refuse)
    with pytest.raises(KvexpError, match="runs out of memory"):
        load(tiny_folder)
