"""The GPU path against the CPU's. `test_gpu_path.py` runs these in a process of their own."""

import copy

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from kvexp.engine.attention import attend
from kvexp.engine.decode import Decoder
from tests.engine.caches import pressed, tokens
from tests.engine.stand_in.device import COUNTS, StandIn, place
from tests.support.models import save_model
from tests.support.runs import PRESETS, Lab, assert_same, make_row, text

ROWS = [make_row(text(70, 1), "Who?", 0, 4), make_row(text(9, 2), "And why not?", 1, 3)]
CUT = "press.compression_interval=2 press.target_size=20"
SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr("kvexp.engine.memory.free_bytes", lambda device: 2**34)
    with StandIn():
        yield


def moved(lab, n_devices):
    """With the last layer, the norm and the head on the last device, as `device_map` would put them."""
    network, twin = lab.source.network(), copy.copy(lab)
    decoder = network.model
    place(network, 0)
    last = [decoder.layers[-1], decoder.norm, network.lm_head]
    for part in [*decoder.layers[:-1], *last] if n_devices > 1 else ():
        index = int(part in last)
        for module in part.modules():
            for name, weight in module._parameters.items():
                module._parameters[name] = None if weight is None else weight.to(f"gpu:{index}")
        add_hook_to_module(part, AlignDevicesHook(torch.device("gpu", index), place_submodules=False))
    twin.model = lab.source.load(network)
    return twin


def specs(needs):
    cutting = [press for press in PRESETS if press.startswith(("decoding", "cam_", "prefill_dec"))]
    presets = [press for press in PRESETS if press != "kvgrad"]  # autograd knows only one of the stand-in's devices
    return [f"{press} {needs[press]} ratio=0.6 {CUT * (press in cutting)}" for press in presets] + [
        f"kvzap_mlp {needs['kvzap_mlp']} press.decoding=true press.threshold=0 press.sliding_window_size=4",
        "decoding_knorm press.protect_prompt=true press.structure_demotion=0.1 " + CUT,
        "kvzip press.chunk_size=30 press.structure_demotion=0.1 fidelity=true",
        "knorm ratio=1",
        "knorm quant.quantiser=FP8",
        "knorm quant.quantiser=TurboQuant quant.exact_layers=0",
        f"decoding_adakv_snapkv {CUT} quant.quantiser=KIVI quant.group_size=4 quant.residual=4",
        f"cam_knorm {CUT} quant.quantiser=FP8 quant.residual=3",
        "adakv_snapkv press.window_size=4 press.structure_demotion=0.1 prefill_chunk=30",
        "snapkv sampling.temperature=0.6 sampling.top_p=0.9",
    ]


@pytest.fixture(scope="module")
def expected(tiny, needs):
    return tiny.grid(specs(needs), ROWS[:1])


def test_every_press_on_two_devices_gives_the_cpus_results(tiny, needs, expected):
    COUNTS.clear()
    for spec, [first], [second] in zip(
        specs(needs), expected, moved(tiny, 2).grid(specs(needs), ROWS[:1]), strict=True
    ):
        print(spec)
        assert_same(first, second)
    assert COUNTS["_scaled_dot_product_efficient_attention"] and not COUNTS["cuDNN"]


def test_a_backward_pass(tiny):
    assert_same(tiny.one("kvgrad", ROWS[0]), moved(tiny, 1).one("kvgrad", ROWS[0]))


@pytest.mark.parametrize(("n_devices", "dtype", "tolerance"), [(1, "bfloat16", 0.4), (2, "float16", 0.05)])
def test_sliding_layers_and_half_precision(tmp_path, n_devices, dtype, tolerance):
    folder = save_model(tmp_path, "qwen2", use_sliding_window=True, **SLIDING)
    fixed = ["no_press", "streaming_llm ratio=0.7", f"decoding_streaming_llm {CUT}"]  # rounding changes no mask
    found = moved(Lab(folder, dtype=dtype), n_devices).grid([*fixed, "kvzip", "adakv_snapkv"], ROWS)
    for narrow, wide in zip(np.ravel(found[:3]), np.ravel(Lab(folder).grid(fixed, ROWS)), strict=True):
        token, logprob = next(iter(wide.first_token_logprobs.items()))
        assert narrow.first_token_logprobs[token] == pytest.approx(logprob, abs=tolerance)


@pytest.mark.parametrize("window", [None, 100])
def test_a_replay_and_a_window_use_the_fused_kernel(tiny, window):
    generator, layer = torch.Generator().manual_seed(0), tiny.model.architecture
    given = [torch.randn(shape, generator=generator) for shape in ((2, 2, 600, 8), (2, 777, 8), (2, 777, 8))]
    expected = attend(layer, *given, causal=True, window=window, visit=lambda tile: None)
    COUNTS.clear()
    found = attend(layer, *(x.to("gpu:0") for x in given), causal=True, window=window)
    assert COUNTS["_scaled_dot_product_efficient_attention"] == 2 and not COUNTS["bmm"]
    torch.testing.assert_close([x.cpu() for x in found], list(expected))


def test_a_step_waits_for_the_device_no_more_often_with_more_contexts(tiny):
    lab, waits = moved(tiny, 1), []
    for n_contexts in (1, 6):
        decoder = Decoder(lab.model)
        decoder.drafter = None
        decoder.admit(
            [pressed(lab, "adakv_snapkv press.window_size=4", tokens(40, n), [5], 9) for n in range(n_contexts)]
        )
        decoder.step()
        COUNTS.clear()
        decoder.step()
        waits.append(COUNTS["syncs"])
    assert 0 < waits[1] == waits[0] <= 6
