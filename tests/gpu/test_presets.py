"""Every preset and quantiser against the CPU's float32 result, and against the stock model under the same masks."""

import numpy as np
import pytest

from kvexp.presets import choices, load_preset
from tests.support.models import save_model
from tests.support.naive import Naive
from tests.support.runs import PRESETS, Lab, assert_same, make_row, mask_of

# No token repeats, since its keys would have one norm, and each device's rounding would break the tie its own way.
CONTEXT = "".join(map(chr, range(0x4E00, 0x4E00 + 600)))
ROWS = [make_row(CONTEXT, "Who?", 0, 4), make_row(CONTEXT[:150][::-1], "And why?", 1, 3)]
CUT = "press.compression_interval=2 press.target_size=100"
CUTTING = ("decoding", "cam_", "prefill_dec")
OPTIONS = [
    "kvzip_plus press.chunk_size=250 fidelity=true",
    "adakv_snapkv prefill_chunk=200",
    "knorm prefill_chunk=64",
    "snapkv query_aware=true",
    "snapkv sampling.temperature=0.6 sampling.top_p=0.9 sampling.top_k=20",
]
LOGPROBS = {"float16": 0.05, "bfloat16": 0.4}  # as on the CPU, in `test_precision.py`
SAME_PAIRS = {"float16": 0.97, "bfloat16": 0.9}  # two random masks would share 0.52


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("distinct") / "tiny", characters=CONTEXT)


@pytest.fixture(scope="module")
def labs(folder):
    return Lab(folder, device="cpu"), {dtype: Lab(folder, dtype=dtype) for dtype in ("float32", *LOGPROBS)}


@pytest.fixture(scope="module")
def naive(folder):
    return Naive(folder)


def assert_close(found, expected, tolerance):
    token, logprob = next(iter(expected.first_token_logprobs.items()))
    assert found.first_token_logprobs[token] == pytest.approx(logprob, abs=tolerance)


@pytest.mark.parametrize("cell", [*PRESETS, *OPTIONS])
def test_a_press_keeps_and_answers_as_on_the_cpu(labs, naive, needs, cell):
    (cpu, gpus), spec = labs, f"{cell} {needs[cell]} ratio=0.6 {CUT * cell.startswith(CUTTING)}"
    press, [expected] = cpu.cell(spec).press, cpu.grid([spec], ROWS)
    for dtype, lab in gpus.items():
        for row, wide, found in zip(ROWS, expected, lab.grid([spec], ROWS)[0], strict=True):
            if dtype == "float32":
                assert_same(found, wide)
                continue
            assert (mask_of(found) == mask_of(wide)).mean() >= SAME_PAIRS[dtype], dtype
            if found.keep == wide.keep:
                assert_close(found, wide, LOGPROBS[dtype])
            if not (press.transforms or press.decoding or press.prefill_chunk):
                prompt, (token, logprob) = lab.prompt(spec, row), next(iter(found.first_token_logprobs.items()))
                logits = naive.masked_logits(
                    [*prompt.context.tokens, *prompt.question], dict(enumerate(mask_of(found)))
                )
                assert logprob == pytest.approx(float(logits[-1].log_softmax(-1)[token]), abs=LOGPROBS[dtype]), dtype


@pytest.mark.parametrize("quant", sorted(set(choices("quant", [])) - {"none"}))
@pytest.mark.parametrize("press", ["streaming_llm ratio=0.5", f"decoding_streaming_llm {CUT}"])
def test_a_quantiser_moves_the_logits_as_far_as_on_the_cpu(labs, quant, press):
    """The last bit of a pair can flip its code, so what is compared is the divergence over a long reference."""
    options = " ".join(f"quant.{key}={value}" for key, value in load_preset("quant", quant, []).items())
    (cpu, gpus), spec = labs, f"{press} {options} fidelity=true"
    row = make_row(CONTEXT[:300], answers=(CONTEXT[300:],), metric="perplexity", max_new_tokens=None)
    expected = cpu.one(spec, row)
    for dtype, lab in gpus.items():
        found = lab.one(spec, row)
        np.testing.assert_allclose([found.nll, found.kl], [expected.nll, expected.kl], rtol=0.05, err_msg=dtype)
        assert dtype != "float32" or found.cache_bytes == expected.cache_bytes
