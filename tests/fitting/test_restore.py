"""RestoreKV's loss and its gradient, against the stock model under peft."""

from random import Random

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import DynamicCache

from kvexp.fitting.questions import questions_on
from tests.support.families import FAMILIES
from tests.support.models import save_model
from tests.support.naive import Naive
from tests.support.runs import Lab, make_row, mask_of, text


def stock_loss(naive, folder, context, fed, n_reply, keep):
    """The loss, and the restore embeddings that it depends on. `keep[layer]` is `[KV head, context token]`."""
    teacher = naive.logits([*context, *fed])[-n_reply:].log_softmax(-1)
    embeddings = load_file(folder / "restore_embeddings.safetensors")["restore_embeddings"].requires_grad_()
    adapted, cache = PeftModel.from_pretrained(naive.network, folder), DynamicCache()
    with adapted.disable_adapter():
        adapted(torch.tensor([context]), cache=cache)
    adapted(inputs_embeds=embeddings[None], cache=cache)

    def hide(module, args, kwargs):
        mask = kwargs["attention_mask"].repeat(1, 4, 1, 1)
        evicted = ~torch.as_tensor(keep[module.layer_idx]).repeat_interleave(2, 0)
        mask[0, :, :, : len(context)].masked_fill_(evicted[:, None], -torch.inf)
        return args, kwargs | {"attention_mask": mask}

    for number in keep:
        naive.layers[number].self_attn.register_forward_pre_hook(hide, with_kwargs=True)
    with adapted.disable_adapter():
        own = adapted(torch.tensor([fed]), cache=cache).logits[0, -n_reply:].log_softmax(-1)
    both = (torch.kl_div(a, b, log_target=True).sum(-1).mean() for a, b in ((own, teacher), (teacher, own)))
    return sum(both) / 2, embeddings


@pytest.mark.parametrize("family", ["llama", "granite 4", "gemma2, soft-capped", "gpt_oss"])
def test_the_loss_and_its_gradient_are_the_stock_models_under_the_mask_of_a_run(shop, tmp_path, family):
    shop.model = save_model(tmp_path / "model", FAMILIES[family][0], **FAMILIES[family][1])
    trainer, lab = shop.trainer("restorekv_plus", "fit.contexts=3"), Lab(shop.model)
    for step in range(3):  # the adapter starts as nothing
        trainer.step(step)
    trainer.save(shop.to)
    course, example = trainer.course, load_file(trainer.course.file(1))
    context = list(course.prompt(1).context.tokens)
    run = f"restorekv_plus ratio=0.8 press.checkpoint={shop.to} truncate=right max_context_tokens=160"
    keep = dict(zip(lab.model.architecture.compressible, mask_of(lab.one(run, course.texts[1].asked[0])), strict=True))

    fed, n_reply = example["fed.0"].tolist(), len(example["hidden.0"])
    wanted, embeddings = stock_loss(Naive(shop.model), shop.to, context, fed, n_reply, keep)
    loss = trainer.loss(1, 0, share=0.2)
    torch.testing.assert_close(loss, wanted, rtol=1e-3, atol=1e-4)
    [own], [stock] = torch.autograd.grad(loss, trainer.embeddings), torch.autograd.grad(wanted, embeddings)
    assert (own - stock).norm() < 1e-2 * stock.norm()


def test_the_reply_is_the_models_own_and_fitting_leaves_the_model_as_it_was(shop):
    trainer = shop.trainer("restorekv", "fit.contexts=3")
    course, example = trainer.course, load_file(trainer.course.file(2))
    before = {name: x.clone() for name, x in course.model.network.state_dict().items()}
    context = course.prompt(2).context.tokens
    fed, n_reply = example["fed.1"].tolist(), len(example["hidden.1"])
    assert Naive(shop.model).logits([*context, *fed])[-n_reply:-1].argmax(-1).tolist() == fed[1 - n_reply :]
    trainer.step(0)
    torch.testing.assert_close(dict(course.model.network.state_dict()), before, rtol=0, atol=0)


def test_contexts_that_do_not_fit_in_memory_are_prefilled_again_to_the_same_weights(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("kvexp.fitting.restore.pack_transposes", lambda *given: None)  # they have the same bound
    shop.fit("restorekv", "fit.steps=6")
    held, shop.to = shop.weights(), tmp_path / "again"
    monkeypatch.setattr("kvexp.fitting.restore.HELD_BYTES", 0)
    shop.fit("restorekv", "fit.steps=6")
    assert shop.weights() == held


@pytest.mark.parametrize("context", ["a", "字" * 300, text(300)])
def test_any_text_gets_its_questions(context):
    own = [make_row(context, f"Question {n}?") for n in range(9)]
    for asked, n_own in ((own, 4), (own[:1], 1), ([make_row(context, "")], 0)):
        rows = questions_on(asked, context, 8, Random(0))
        assert (len(rows), sum(row in own for row in rows)) == (8, n_own)
        assert all(row.question.strip() and row.answer_prefix in context for row in rows)
        assert any(row.answer_prefix for row in rows)
