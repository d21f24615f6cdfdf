"""What kvpress 0.5.5 keeps and answers on one prompt, with the real SmolLM2-135M."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from kvexp.runner.tasks import Task
from tests.support.runs import make_row, mask_of, unpack

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "smollm2_135m.json").read_text())
CASES = {" ".join([c["press"], *c["overrides"], f"ratio={c['ratio']}"]): c for c in REFERENCE["cases"]}


@pytest.fixture(scope="module")
def row():
    fields = dict(REFERENCE["row"])
    return make_row(answers=tuple(fields.pop("answer")), **fields)


@pytest.fixture(scope="module")
def results(smollm, row):
    cells = {spec: smollm.cell(spec) for spec in CASES}
    job = [Task(cell.key, row, view=True) for cell in cells.values()]
    outcomes = {o.cell_key: o for batch in smollm.worker(list(cells.values())).run(iter([job])) for o in batch}
    assert not [outcome.error for outcome in outcomes.values() if outcome.error]
    return {spec: outcomes[cell.key].result for spec, cell in cells.items()}


def differ_in_ties_alone(ours, theirs, n_sink=4, block=32):
    """LagKV's scores are ranks within blocks, so each block has one token at the cut, and those all tie."""
    differences = (ours != theirs)[..., n_sink:]
    return np.add.reduceat(differences, range(0, differences.shape[-1], block), -1, int).max() <= 1


def test_context_tokens(smollm, row):
    assert list(smollm.prompt("no_press", row).context.tokens) == REFERENCE["context_token_ids"]


@pytest.mark.parametrize("spec", CASES)
def test_matches_kvpress(results, spec, smollm, row, monkeypatch):
    case, result = CASES[spec], results[spec]
    assert result.context_tokens == case["context_tokens"]
    assert result.kept_per_head.tolist() == case["kept_per_head"]
    if case["keep"] is not None:
        ours = mask_of(result)
        theirs = unpack(case["keep"], ours.shape)
        assert differ_in_ties_alone(ours, theirs) if case["press"] == "lagkv" else (ours == theirs).mean() >= 0.995
    if case["press"] == "lagkv":  # so many ties can change the answer, so break them as kvpress did
        monkeypatch.setattr("kvexp.presses.press.select", lambda *_: torch.from_numpy(theirs))
        result = replace(smollm.one(spec, row), view=result.view)
    assert list(result.view.demoted) == case.get("demoted_positions", [])
    assert result.prediction == case["prediction"]
    token, logprob = next(iter(case["first_token_logprobs"].items()))
    assert np.isclose(result.first_token_logprobs[int(token)], logprob, atol=0.02)
