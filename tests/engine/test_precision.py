"""Half precision, on the CPU and on any accelerator that is present."""

import numpy as np
import pytest

from kvexp.models.source import local_accelerator
from tests.support.runs import PRESETS, Lab, make_row, text

ROWS = [make_row(text(1), max_new_tokens=3), make_row(text(260, 1), max_new_tokens=3)]


@pytest.mark.parametrize("device", dict.fromkeys(["cpu", local_accelerator()]))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.05), ("bfloat16", 0.4)])
def test_every_press_runs_and_the_logits_stay_close_to_float32(tiny, tiny_folder, needs, device, dtype, tolerance):
    lab = Lab(tiny_folder, dtype=dtype, device=device)
    fixed = ["no_press", "streaming_llm ratio=0.7", "knorm ratio=1"]  # masks that rounding cannot change
    grid = lab.grid(fixed + [f"{press} {needs[press]} ratio=0.9" for press in PRESETS], ROWS)
    assert np.isfinite([list(result.first_token_logprobs.values()) for results in grid for result in results]).all()
    for narrow, wide in zip(np.ravel(grid[:3]), np.ravel(tiny.grid(fixed, ROWS)), strict=True):
        token, logprob = next(iter(wide.first_token_logprobs.items()))
        assert narrow.first_token_logprobs[token] == pytest.approx(logprob, abs=tolerance)
