"""What the gates learn from: tokens' hidden states with their KVzip scores, in one file for each context."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kvexp.engine.layer import Layer
from kvexp.engine.prefill import prefill
from kvexp.fitting.trainer import Trainer, in_epochs
from kvexp.library.compression import context_tokens
from kvexp.models.architecture import Architecture
from kvexp.presses.press import Press
from kvexp.presses.scorers.kvzip import KVzip

TEACHERS = {"kvzip": KVzip(), "kvzip_plus": KVzip(kvzip_plus_normalization=True)}  # one replay gives both
PIECE = 8  # tokens that are read together; a file has them in random order


class SampleTrainer(Trainer):
    """Hidden states are `[token, layer, width]` and scores `[token, layer, head]`, over the compressible layers."""

    teacher: str

    @staticmethod
    def examples_of(press: Press, recipe: Mapping[str, Any]) -> Any:
        return recipe["tokens"]

    @staticmethod
    def example_bytes(architecture: Architecture, recipe: Mapping[str, Any], n_tokens: int) -> int:
        each = 2 * architecture.width + 4 * len(TEACHERS) * architecture.heads
        return min(recipe["tokens"], n_tokens) * len(architecture.compressible) * each

    def prepare(self) -> Iterator[int]:
        missing = self.course.missing(range(len(self.course.texts)))
        yield len(self.course.texts) - len(missing)
        for number in missing:
            self.course.store(number, self._sample(number))
            yield 1

    @torch.no_grad()
    def _sample(self, number: int) -> dict[str, Tensor]:
        course, n_sink = self.course, KVzip().n_sink
        prompt = course.prompt(number)
        n_tokens, hidden = len(prompt.context.tokens), []
        generator = torch.Generator().manual_seed(hash((course.seed, number)))
        # KVzip scores no token of the template, and keeps the sinks by rule. KVzap has no such rule: it must learn it.
        first = max(n_sink, prompt.n_prefix)
        drawn = first + torch.randperm(max(0, n_tokens - first), generator=generator)
        chosen = torch.cat([torch.arange(min(n_sink, n_tokens)), drawn])[: self.recipe["tokens"]]
        chosen = chosen[torch.randperm(len(chosen), generator=generator)]

        def keep(layer: Layer) -> None:
            hidden.append(layer.hidden[chosen].to("cpu", torch.bfloat16))

        context = prefill(course.model.for_length(prompt.length), context_tokens(course.prompter, prompt), keep)
        tensors = {"hidden": torch.stack(hidden, 1)}
        for name, teacher in TEACHERS.items():
            scores = teacher.score_context(context, list(TEACHERS.values())).cpu()
            highest = scores.amax((1, 2), keepdim=True)
            tensors[name] = torch.where(chosen < n_sink, highest, scores[:, :, chosen]).permute(2, 0, 1)
        return tensors

    def read(self, number: int, index: Any = slice(None)) -> tuple[Tensor, Tensor]:
        with safe_open(self.course.file(number), "pt") as file:
            return file.get_slice("hidden")[index].clone(), file.get_slice(self.teacher)[index].clone()

    def joined(self, parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        hidden, scores = (torch.cat(tensors).to(self.course.model.device) for tensors in zip(*parts, strict=True))
        return hidden, scores

    @property
    def training(self) -> range:
        return range(self.course.n_held, len(self.course.texts))

    @cached_property
    def pieces(self) -> list[tuple[int, slice]]:
        def size(number: int) -> int:
            with safe_open(self.course.file(number), "pt") as file:
                return file.get_slice("hidden").get_shape()[0]

        return [(n, slice(start, start + PIECE)) for n in self.training for start in range(0, size(n), PIECE)]

    @property
    def pieces_a_step(self) -> int:
        return min(len(self.pieces), -(-self.recipe["batch_tokens"] // PIECE))

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        places = range(step * self.pieces_a_step, (step + 1) * self.pieces_a_step)
        return self.joined(self.read(*in_epochs(self.pieces, place, self.course.seed)) for place in places)
