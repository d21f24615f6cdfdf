"""`quant=` as users reach it: in a grid, and in the library."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, QuantizedCache

import kvexp
from kvexp.cli.sweep import compose_grid
from kvexp.engine.tails import Tails
from kvexp.errors import KvexpError
from kvexp.library.compression import compress_prompt
from kvexp.presses import Quantiser
from kvexp.presses.identity import users_digest
from kvexp.runner.cells import Cell
from tests.quantisers.reference import Blur
from tests.support.models import save_model
from tests.support.runs import BARE, Lab, assert_same, make_row, mask_of, spy_on_compressions, text

ROW = make_row(text(75, 1), "Who keeps it?", 0, 8)
FP8, INT4 = "quant.quantiser=FP8", "quant.quantiser=Integers quant.key_bits=4 quant.value_bits=4"
KIVI = "quant.quantiser=KIVI quant.key_bits=4 quant.value_bits=4"
BLUR = "quant.quantiser=tests.quantisers.reference.Blur quant.group=3 quant.residual=6"
CUT = "press.compression_interval=3 press.target_size=30"


@pytest.fixture(scope="module")
def document(tiny_folder):
    return kvexp.load(tiny_folder).prefill(text(90, 4))


def test_fp8_is_transformers_fp8_cache(tiny, tiny_folder):
    network, prompt = AutoModelForCausalLM.from_pretrained(tiny_folder), tiny.prompt("no_press", ROW)
    cache, result = QuantizedCache("fp8", network.config), tiny.one(f"no_press {FP8}", ROW)
    network(torch.tensor([prompt.context.tokens]), cache=cache)
    fed, answer, first = list(prompt.question), [], None
    for _ in range(result.generated_tokens):
        logprobs = network(torch.tensor([fed]), cache=cache).logits[0, -1].detach().log_softmax(-1)
        first, fed = logprobs if first is None else first, [int(logprobs.argmax())]
        answer += fed
    theirs = {token: float(first[token]) for token in result.first_token_logprobs}
    assert result.first_token_logprobs == pytest.approx(theirs, abs=1e-4)
    assert result.prediction == tiny.source.prompter.decode(answer)
    assert tiny.one("no_press", ROW).first_token_logprobs != pytest.approx(theirs, abs=1e-2)


def test_kivi_after_a_press_is_the_references_with_its_bytes(tiny, reference):
    spec = f"adakv_snapkv press.window_size=4 ratio=0.4 {KIVI}"
    result, prompt, quantiser = tiny.one(spec, ROW), tiny.prompt(spec, ROW), tiny.cell(spec).press.quantiser
    given = quantiser, [0, 1, 2], list(prompt.context.tokens), dict(enumerate(mask_of(result)))
    logprobs = reference.logprobs(*given, prompt.question)[-1]
    theirs = {token: float(logprobs[token]) for token in result.first_token_logprobs}
    assert result.first_token_logprobs == pytest.approx(theirs, abs=1e-3)
    reference.logprobs(*given, [])
    assert result.cache_bytes == reference.nbytes()


def test_the_peak_is_the_most_that_a_growing_cache_held(tiny, reference):
    spec, row = f"no_press {BARE} {BLUR}", make_row("Hi", text(29), max_new_tokens=1)
    result, prompt = tiny.one(spec, row), tiny.prompt(spec, row)
    reference.logprobs(tiny.cell(spec).press.quantiser, [0, 1, 2], list(prompt.context.tokens), {}, prompt.question)
    assert result.peak_cache_bytes == max(reference.history) > reference.history[-1]


def test_bytes_count_exact_layers_sliding_layers_scales_and_biases(tiny, tmp_path):
    row, turbo = make_row(text(40)), "quant.quantiser=TurboQuant quant.key_bits=3 quant.exact_layers=1"
    specs = [f"no_press {turbo}", f"knorm {FP8}", f"attention_matching {INT4}", f"think {FP8}", f"think {INT4}"]
    found = [result.cache_bytes for [result] in tiny.grid([f"{spec} {BARE}" for spec in specs], [row])]
    assert found == [80 * (2 * 64 + 3 + 2 + 4 + 4), 120 * 16 + 6 * 4, 120 * (8 + 8 + 4), 240 * 12 + 6 * 4, 240 * 16]
    sliding = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    lab = Lab(save_model(tmp_path, "ministral", **sliding))
    assert lab.one(f"no_press {BARE} {INT4}", row).cache_bytes == 80 * 16 + 2 * 2 * 11 * 64


def test_quantisers_share_the_prefill_the_press_and_a_cache(tiny, monkeypatch):
    presses = ["kvzip ratio=0.5", "kvzip ratio=0.8", "snapkv press.window_size=4"]
    policies = [tiny.cell(f"{press} {quant}").policy for quant in ("", FP8, INT4, KIVI) for press in presses]
    prompt, compressions, passes = tiny.prompt("kvzip", ROW), spy_on_compressions(monkeypatch), []
    for some in (policies[:3], policies):
        before = tiny.model.forward_passes
        caches = compress_prompt(tiny.model, tiny.source.prompter, prompt, some)
        passes.append(tiny.model.forward_passes - before)
    assert passes[0] == passes[1] and len(compressions) == 2 * len(presses)
    assert len({cache.shared for cache in caches.values()}) == 1 + 1 + 1 + len(presses)


def test_every_kind_of_press_gives_in_a_grid_what_it_gives_alone(tiny, needs):
    presses = [
        *("no_press", "knorm ratio=1", "rerotated_knorm", "merging_knorm", f"restorekv {needs['restorekv']}"),
        *("attention_matching", "keydiff prefill_chunk=20", f"cam_knorm {CUT}", f"decoding_adakv_snapkv {CUT}"),
        f"kvzap_mlp {needs['kvzap_mlp']} press.decoding=true press.threshold=0 press.sliding_window_size=4",
    ]
    specs = [f"{press} {quant} fidelity=true" for press in presses for quant in (BLUR, BLUR.split()[0])]
    grid = tiny.grid(specs, [ROW, make_row("A", "Why?", 1, 3)])
    for spec, [result, _] in list(zip(specs, grid, strict=True))[::2]:
        alone = tiny.one(spec.removesuffix("fidelity=true"), ROW)
        assert_same(result, alone)
        assert (result.cache_bytes, result.peak_cache_bytes) == (alone.cache_bytes, alone.peak_cache_bytes)
    assert all(result.kl > 1e-3 for result, _ in grid)


def test_a_value_that_cam_has_merged_into_is_rounded_again(tiny, monkeypatch):
    written, write = [], Tails.write
    monkeypatch.setattr(Tails, "write", lambda *given: written.append(given[1][0]) or write(*given))
    tiny.one(f"cam_streaming_llm {CUT} quant.quantiser=Integers quant.value_bits=1", ROW)
    assert written and {len(value.unique()) for pairs in written for value in pairs.values.flatten(0, 1)} == {2}


def test_presets_are_an_axis_and_a_quantised_cell_is_not_the_baseline(tiny):
    line = "press=no_press quant=none,fp8,kivi2,turboquant3 quant.key_bits=3,4"
    cells = [
        Cell.of(s).on(tiny.source.settings, tiny.source.architecture) for s in compose_grid(line.split(), [], True)
    ]
    records = [cell.record() for cell in cells]
    assert [r.config["quant"]["name"] for r in records] == ["none", "fp8", *["kivi2"] * 2, *["turboquant3"] * 2]
    assert len({r.key for r in records}) == 6 and {r.baseline_key for r in records} == {records[0].key}
    assert {r.config["ratio"] for r in records} == {0}
    assert cells[2].label == "press=no_press quant=kivi2"
    assert users_digest(tiny.cell(f"knorm {BLUR}").press) and not users_digest(cells[1].press)


def test_the_library_takes_presets_options_and_classes(document):
    half, n_tokens = document.compress("snapkv", ratio=0.5), len(document.tokens)
    small = document.compress("snapkv", ratio=0.5, quant="kivi4")
    assert small.keep.equal(half.keep) and small.nbytes < half.nbytes and "quant=kivi4" in repr(small)
    mixed = document.compress("no_press", quant={"name": "int4", "key_bits": 8})
    assert mixed.nbytes == 6 * n_tokens * (8 + 4 + 4 + 4)
    assert document.compress("no_press", quant=Blur).nbytes == 6 * n_tokens * 8
    assert document.compress("no_press", quant="none").nbytes == document.nbytes
    kls = [document.compress("no_press", quant=name).fidelity("Who?", 8).kl for name in ("int8", "int4")]
    assert 0 < kls[0] < kls[1] / 10
    chat = small.chat()
    assert chat.ask("Who?", 4) == small.ask("Who?", 4) and math.isfinite(small.perplexity("the mill"))


@pytest.mark.parametrize("context", ["", "A", "a" * 70])
def test_short_and_constant_contexts_stay_finite(tiny, context):
    turbo = "quant.quantiser=TurboQuant quant.exact_layers=0"
    specs = [f"{press} {quant}" for press in ("no_press", "knorm") for quant in (FP8, INT4, KIVI, turbo)]
    for [result] in tiny.grid(specs, [make_row(context, max_new_tokens=2)]):
        assert all(map(math.isfinite, result.first_token_logprobs.values()))


def test_a_templates_few_tokens_set_no_scale(tiny):
    [[calibrated], [unit]] = tiny.grid([f"no_press {FP8}", f"no_press {FP8} quant.calibrated=false"], [make_row("")])
    assert_same(calibrated, unit)


class Faulty(Quantiser):
    fault: str

    def round(self, x, kind):
        if self.fault == "whole":
            return x / x.abs().max()
        if self.fault == "late" and x.ndim == 4:  # a pass's pairs, not the context's
            raise ValueError("too late")
        return {"shape": x[..., 1:], "nan": x * math.nan}.get(self.fault, x)

    def nbytes(self, kind, head_dim):
        return None if self.fault == "bytes" else 1


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        ("int3", "quant=int3 is unknown"),
        (4, "4 is not a Quantiser"),
        ({"name": "int4", "key_bits": 0}, "quant.key_bits"),
        ({"name": "fp8", "key_bits": 4}, "quant.key_bits"),
        ({"name": "none", "residual": 4}, "quant.residual needs a quantiser"),
        ({"name": "kivi2", "residual": 48}, "whole groups of 32"),
        (Faulty(fault="whole"), "would depend on its batch"),
        (Faulty(fault="shape"), "shape"),
        (Faulty(fault="bytes"), "bytes as numbers"),
        (Faulty(fault="nan"), "layer 0: a quantised key or value is not finite"),
    ],
)
def test_bad_quantisers_are_refused(document, quant, message):
    with pytest.raises(KvexpError, match=message):
        document.compress("knorm", quant=quant)


def test_a_quantiser_that_fails_while_decoding_fails_alone(tiny):
    [[failed], [sound]] = tiny.outcomes([f"knorm quant.quantiser={__name__}.Faulty quant.fault=late", "knorm"], [ROW])
    assert "quant=Faulty" in failed.error and "too late" in failed.error
    assert_same(sound.result, tiny.one("knorm", ROW))
