"""What kvpress keeps and answers on the tiny model, for presses that need checkpoints, and for further options."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support.models import save_model
from tests.support.runs import Lab, make_row, mask_of, unpack

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "tiny.json").read_text())
CASES = {case["cell"]: case for case in REFERENCE["cases"]}


@pytest.fixture(scope="module")
def results(tmp_path_factory, needs):
    tiny = Lab(save_model(tmp_path_factory.mktemp("models") / "tiny", characters=REFERENCE["row"]["context"]))
    specs = [f"{press} {needs[press]} {rest}" for press, _, rest in (cell.partition(" ") for cell in CASES)]
    with patch("torch.rand", lambda shape, generator: torch.full(shape, 0.5)):  # CAM's draws, as recorded
        grid = tiny.grid(specs, [make_row(**REFERENCE["row"])])
    return {cell: result for cell, [result] in zip(CASES, grid, strict=True)}


@pytest.mark.parametrize("cell", CASES)
def test_matches_kvpress(results, cell):
    case, result = CASES[cell], results[cell]
    if "decoding" not in cell and "cam_" not in cell:  # those report the cache at the end of the answer
        assert result.kept_per_head.tolist() == case["kept_per_head"]
    if case["keep"] is not None:
        ours = mask_of(result)
        assert (ours != unpack(case["keep"], ours.shape)).sum() == 0
    assert list(map(str, result.first_token_logprobs)) == list(case["first_token_logprobs"])
    np.testing.assert_allclose(
        list(result.first_token_logprobs.values()), list(case["first_token_logprobs"].values()), atol=1e-3
    )
    assert result.prediction == case["prediction"]
