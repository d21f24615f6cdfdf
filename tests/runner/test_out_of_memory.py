"""The allocator's refusal is simulated where kvexp calls the network."""

import pytest
import torch

from kvexp.models.model import Model
from tests.support.runs import text


@pytest.fixture
def limit(monkeypatch):
    """`limit(fits)` refuses every forward pass of a number of tokens that does not fit, and lists them."""
    run = Model.run

    def limit(fits):
        refused = []

        def limited(self, inputs, *arguments, **options):
            if not fits(inputs.shape[0] * inputs.shape[1]):
                refused.append(inputs.shape)
                raise torch.OutOfMemoryError("CUDA out of memory")
            return run(self, inputs, *arguments, **options)

        monkeypatch.setattr(Model, "run", limited)
        return refused

    return limit


def test_the_batch_shrinks_until_it_fits(job, limit, no_mlflow, capsys):
    job.run()
    expected = job.answers()
    refused = limit(lambda tokens: tokens <= 50)  # a context, or seven questions
    table = job.run("model.check=false", f"output_dir={job.folder / 'small'}")
    assert 0 < len(refused) < 10 and "Out of memory with" in capsys.readouterr().err
    assert set(table["status"]) == {"complete"} and job.answers(job.folder / "small") == expected


def test_a_row_that_cannot_fit_is_named_and_its_cell_is_not_complete(job, limit):
    job.rows[2]["context"] = text(900)
    job.write_rows()
    limit(lambda tokens: tokens < 900)
    table = job.run()
    assert set(table["status"]) == {"failed"} and set(table["rows/finished"]) == {5}
    assert table["score/mean"].isna().all() and job.statuses() == ["FAILED"] * 4
    assert all("row 2 (task default), out of memory" in message for message in table["message"])

    limit(lambda tokens: True)
    job.log.write_text("")
    assert set(job.run()["status"]) == {"complete"} and job.statuses() == ["FINISHED"] * 4
    assert len(job.seen()) == 1
