"""KVzap and FastKVzip: what they learn from, and that a run's scorer is the network that was fitted."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy, mse_loss

from kvexp.library.compression import context_tokens
from kvexp.presses.scorers import KVzip
from kvexp.presses.scoring import score_context
from tests.support.naive import Naive


def scores_of(course, number, scorer):
    """`[token, layer, head]`"""
    tokens = context_tokens(course.prompter, course.prompt(number))
    return score_context(course.model, tokens, [scorer]).values(scorer).permute(2, 0, 1)


@pytest.mark.parametrize("press", ["fastkvzip", "kvzap_linear"])
def test_an_example_is_the_stock_models_attention_input_with_that_tokens_score(shop, press):
    trainer, stock, seen = shop.trainer(press, "fit.tokens=50"), Naive(shop.model), []
    for layer in stock.layers:
        layer.input_layernorm.register_forward_hook(lambda _, __, out: seen.append(out[0]))
    stock.logits(list(trainer.course.prompt(3).context.tokens))
    hidden, scores = trainer.read(3)
    distance, positions = torch.cdist(hidden.float().flatten(1), torch.stack(seen, 1).flatten(1)).min(1)
    assert distance.max() < 0.05  # stored in bfloat16
    assert len(set(positions.tolist())) == 50
    wanted = scores_of(trainer.course, 3, KVzip(kvzip_plus_normalization=press != "fastkvzip"))
    wanted[:4] = wanted.amax((0, 2), keepdim=True)  # the sinks
    assert {0, 1, 2, 3} < set(positions.tolist())
    torch.testing.assert_close(scores, wanted[positions])


def test_the_linear_form_is_ridge_regression_on_the_training_contexts_alone(shop):
    trainer = shop.trainer("kvzap_linear", "fit.ridge=30")
    loss = trainer.step(1)
    hidden, scores = (x[:, 1].double().numpy() for x in trainer.joined(map(trainer.read, range(2, 8))))
    x, y = hidden - hidden.mean(0), np.log(scores)
    penalty = 30**0.5 * np.eye(x.shape[1])
    slopes = np.linalg.lstsq(np.vstack([x, penalty]), np.vstack([y - y.mean(0), 0 * penalty[:, :2]]))[0]
    np.testing.assert_allclose(trainer.layers[1]["weight"].detach().T, slopes, atol=1e-5)
    np.testing.assert_allclose(trainer.layers[1]["bias"].detach(), y.mean(0) - hidden.mean(0) @ slopes, atol=1e-5)
    assert loss == pytest.approx(((x @ slopes + y.mean(0) - y) ** 2).mean())


@pytest.mark.parametrize("press", ["fastkvzip", "kvzap_linear", "kvzap_mlp"])
def test_the_scorer_of_a_run_has_the_held_out_loss_that_the_fit_reports(shop, tiny, press):
    job, curves, _ = shop.fit(press, "fit.held_out=0.1")
    course, is_gate = job.course(tiny.model, shop.to), press == "fastkvzip"
    estimates = scores_of(course, 0, tiny.cell(f"{press} press.checkpoint={shop.to}").press.scorer)
    wanted = scores_of(course, 0, KVzip(kvzip_plus_normalization=not is_gate))
    wanted[:4] = wanted.amax((0, 2), keepdim=True)
    loss = binary_cross_entropy(estimates, wanted) if is_gate else mse_loss(estimates, wanted.log())
    assert float(loss) == pytest.approx(curves.held_out[-1][1], rel=2e-3)


def test_an_epoch_has_each_training_token_once(shop):
    trainer = shop.trainer("kvzap_mlp", "fit.tokens=64", "fit.batch_tokens=32")
    everything = trainer.joined(map(trainer.read, range(2, 8)))[1]
    epochs = [torch.cat([trainer.batch(step)[1] for step in range(start, start + 12)]) for start in (0, 12)]
    assert trainer.n_steps == 4 * 12
    assert not torch.equal(*epochs)
    assert all(torch.equal(epoch.sort(0).values, everything.sort(0).values) for epoch in epochs)


def test_a_fit_is_judged_against_each_heads_mean(shop, command):
    trainer = shop.trainer("kvzap_linear", "fit.tokens=40")
    logs = np.log([trainer.read(number)[1].numpy() for number in range(8)])  # [context, token, layer, head]
    assert trainer.baseline_loss(0) == pytest.approx(((logs[:2] - logs[2:].mean((0, 1))) ** 2).mean(), rel=1e-5)
    assert "NOT BELOW" in command("fit", *shop.arguments("fastkvzip", "fit.steps=1"))[1]
