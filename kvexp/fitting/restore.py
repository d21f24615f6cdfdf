"""RestoreKV: restore tokens and an adapter learn to bring a cut cache's predictions back to the whole one's."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from kvexp.config import SamplingSettings
from kvexp.engine.gradients import feed_with_gradients
from kvexp.engine.memory import room_for_cache
from kvexp.engine.prefill import Context
from kvexp.errors import KvexpError
from kvexp.fitting.questions import questions_on
from kvexp.fitting.trainer import Course, Trainer, cosine, in_epochs, save_tensors
from kvexp.library.compression import compress, context_tokens
from kvexp.library.generation import Failure, GenerationRequest
from kvexp.library.policy import UNCOMPRESSED
from kvexp.library.scheduler import Scheduler
from kvexp.models.architecture import Architecture
from kvexp.models.linear import pack_transposes
from kvexp.models.model import Model
from kvexp.presses.budget import Budget
from kvexp.presses.identity import identity
from kvexp.presses.press import Press
from kvexp.presses.scorers.base import Scorer
from kvexp.presses.scoring import Prefilled, score_context

KEPT = 0.025, 0.25  # the range of the share of the cache that a step keeps
FIRST_EMBEDDINGS = "\n\nRemember all of the text above."
TOGETHER = 8  # the most contexts whose replies are one batch
HELD_BYTES = 2**32  # of caches between steps, and at most a quarter of the free memory; the others are prefilled again


def _adaptable(model: Model) -> list[str]:
    """The projections of attention and of the MLPs. A router's would change which experts run."""
    inside = set(model.decoder.layers.modules())
    linear = (name for name, part in model.network.named_modules() if isinstance(part, nn.Linear) and part in inside)
    return [name for name in linear if not {"gate", "router", "shared_expert_gate"} & set(name.split("."))]


class RestoreTrainer(Trainer):
    """An example is a context's scores and, for each question, its tokens and the final states along its reply."""

    loss_name, baseline_name = "symmetric KL", "untrained restore tokens"

    def __init__(self, course: Course) -> None:
        from peft import LoraConfig, get_peft_model

        super().__init__(course)
        model, rank = course.model, self.recipe["rank"]
        assert course.press.scorer is not None
        self.scorer: Scorer = course.press.scorer
        self.evicting = replace(course.press, transforms=())
        self._room = min(HELD_BYTES, room_for_cache(model) // 4)
        pack_transposes(model.network, self._room)
        self.adapted = model.fork()
        torch.manual_seed(course.seed)
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=_adaptable(self.adapted))
        self.wrapper: Any = get_peft_model(self.adapted.network, config).eval()
        first = course.prompter.encode(FIRST_EMBEDDINGS)
        tokens = torch.tensor(first, device=model.device)[torch.arange(self.recipe["restore_tokens"]) % len(first)]
        self.embeddings = model.decoder.get_input_embeddings()(tokens).float().requires_grad_()
        self.parameters = {name: x for name, x in self.wrapper.named_parameters() if x.requires_grad}
        self.parameters["restore_embeddings"] = self.embeddings
        self.optimiser = torch.optim.AdamW(self.parameters.values(), self.recipe["learning_rate"], fused=True)
        self.schedule = LambdaLR(self.optimiser, lambda step: cosine(step, self.n_steps, self.recipe["warm_up"]))
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=model.dtype == torch.float16)
        self.stateful = self.optimiser, self.schedule, self.scaler
        self._contexts: dict[int, Context] = {}
        pairs = [(text, question) for text in range(len(course.texts)) for question in range(self.recipe["questions"])]
        n_held = course.n_held * self.recipe["questions"]
        self.held_out, self.training = pairs[:n_held], pairs[n_held:]

    @staticmethod
    def examples_of(press: Press, recipe: Mapping[str, Any]) -> Any:
        return identity(press.scorer), recipe["questions"], recipe["reply_tokens"]

    @staticmethod
    def example_bytes(architecture: Architecture, recipe: Mapping[str, Any], n_tokens: int) -> int:
        scores = len(architecture.compressible) * architecture.heads * n_tokens
        return 4 * (scores + recipe["questions"] * recipe["reply_tokens"] * architecture.width)

    @property
    def n_steps(self) -> int:
        return self.recipe["steps"]

    def prepare(self) -> Iterator[int]:
        model, numbers = self.course.model, range(len(self.course.texts))
        largest = model.architecture.cache_bytes(self.course.style.max_context_tokens or 1, model.dtype.itemsize)
        size = max(1, min(TOGETHER, room_for_cache(model) // 4 // largest))
        for group in (numbers[start : start + size] for start in numbers[::size]):
            if self.course.missing(group):
                self._write(group)
            yield len(group)

    @torch.no_grad()
    def _write(self, group: range) -> None:
        course, requests, scored = self.course, [], {}
        for number in group:
            scored[number] = prefilled = self._prefill(number, self.scorer)
            [cache] = compress(prefilled, [UNCOMPRESSED]).values()
            if isinstance(cache, str):
                raise KvexpError(cache)
            prompt, rng = prefilled.context.prompt, Random(f"{course.seed}/{number}")
            text = course.prompter.decode(list(prompt.tokens[prompt.n_prefix :]))
            shared: dict[str, Any] = {"style": course.style, "policy": UNCOMPRESSED, "caches": {UNCOMPRESSED: cache}}
            rows = questions_on(course.texts[number].asked, text, self.recipe["questions"], rng)
            requests += [GenerationRequest(row=row, sampling=SamplingSettings(), **shared) for row in rows]
        replies = iter(Scheduler(course.model, course.prompter).run(requests))
        for number, prefilled in scored.items():
            tensors, context = {"scores": prefilled.values(self.scorer)}, prefilled.context
            for question, reply in zip(range(self.recipe["questions"]), replies, strict=False):
                if isinstance(reply, Failure):
                    raise KvexpError(reply.reason)
                fed = [*reply.prompt.question, *reply.answer.token_ids[:-1]]
                hidden = feed_with_gradients(context.model, context.cache, fed)[1][len(reply.prompt.question) - 1 :]
                tensors |= {f"fed.{question}": torch.tensor(fed), f"hidden.{question}": hidden}
            course.store(number, tensors)

    def _prefill(self, number: int, *scorers: Scorer) -> Prefilled:
        course = self.course
        prompt = course.prompt(number)
        model = course.model.for_length(prompt.length)
        prefilled = score_context(model, context_tokens(course.prompter, prompt), scorers)
        size = model.architecture.cache_bytes(len(prompt.context.tokens), model.dtype.itemsize)
        if size <= self._room:
            self._contexts[number], self._room = prefilled.context, self._room - size
        return prefilled

    def loss(self, number: int, question: int, share: float) -> Tensor:
        context = replace(self._contexts.get(number) or self._prefill(number).context, memo={})
        model, whole, windows = context.model, context.cache, context.model.architecture.windows
        example = load_file(self.course.file(number), str(model.device))
        prefilled = Prefilled.of(context, {self.scorer: example["scores"]}, 0.0)
        budget = Budget(1 - share).reserving(len(self.embeddings), context.n_tokens)
        # A budget that the restore tokens use up still leaves each layer a pair, where ratio 1 would not.
        cut = self.evicting.compress(prefilled, replace(budget, ratio=min(budget.ratio, 1 - 1e-9))).cache
        cut = cut.replacing({n: cut.layers[n].compacted() for n in model.architecture.compressible})

        adapted = self.adapted.for_length(model.architecture.max_tokens * (model is not self.course.model))
        restored, _ = feed_with_gradients(adapted, whole, self.embeddings.to(model.dtype))
        wanted = example[f"hidden.{question}"]
        _, hidden = feed_with_gradients(model, cut.followed_by(restored, windows), example[f"fed.{question}"])
        own, teacher = (model.logits(states).log_softmax(-1) for states in (hidden[-len(wanted) :], wanted))
        return ((own.exp() - teacher.exp()) * (own - teacher)).sum(-1).mean() / 2

    def step(self, number: int) -> float:
        seed = self.course.seed
        loss = self.loss(*in_epochs(self.training, number, seed), Random(f"{seed}/share/{number}").uniform(*KEPT))
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self.parameters.values(), 1.0, foreach=True)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.schedule.step()
        return float(loss.detach())

    @torch.no_grad()
    def held_out_loss(self) -> float:
        rng = Random(self.course.seed)
        return sum(float(self.loss(*pair, rng.uniform(*KEPT))) for pair in self.held_out) / len(self.held_out)

    def save(self, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        # peft shortens the names, and `up_proj` would then mean a model's routed experts too when it is loaded.
        config = replace(self.wrapper.active_peft_config, target_modules=_adaptable(self.course.model))
        replace(config, base_model_name_or_path=None).save_pretrained(folder)  # which is a path on this machine
        adapter = get_peft_model_state_dict(self.wrapper, save_embedding_layers=False)
        save_tensors(adapter, folder / "adapter_model.safetensors")
        save_tensors({"restore_embeddings": self.embeddings}, folder / "restore_embeddings.safetensors")
