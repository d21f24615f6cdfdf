"""One text on one model: what a document needs in order to be compressed and asked, without any cache."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvexp.config import Settings
from kvexp.data.rows import Row
from kvexp.engine.memory import is_out_of_memory
from kvexp.errors import KvexpError
from kvexp.library.compression import CompressedCache, compress, compress_prompt, prefill
from kvexp.library.generation import Completion, Failure, GenerationRequest
from kvexp.library.policy import Policy, prompt_style
from kvexp.library.scheduler import Scheduler
from kvexp.models.model import Model
from kvexp.models.prompts import Prompt, Prompter
from kvexp.presses.scoring import Prefilled


@dataclass(frozen=True, eq=False)
class Reading:
    model: Model
    prompter: Prompter
    folders: Sequence[Path]  # of the user's presets
    text: str
    settings: Settings
    policy: Policy

    def row(self, question: str, **fields: Any) -> Row:
        blank: dict[str, Any] = {"answer_prefix": "", "answers": (), "max_new_tokens": None, "metric": "none"}
        return Row(index=0, task="", context=self.text, question=question, **blank | fields)

    def prompt(self, question: str = "") -> Prompt:
        style = prompt_style(self.settings, self.policy.press)
        return self.prompter.build(self.row(question, max_new_tokens=1), style)

    def prefill(self, prompt: Prompt) -> Prefilled:
        with self._fitting(prompt):
            return prefill(self.model.for_length(prompt.length), self.prompter, prompt, None)

    def compress(self, prompt: Prompt, prefilled: Prefilled | None) -> CompressedCache:
        model, policies = self.model.for_length(prompt.length), [self.policy]
        with self._fitting(prompt):
            if prefilled is None or self.policy.press.prefill_chunk:
                [cache] = compress_prompt(model, self.prompter, prompt, policies, with_scores=True).values()
            else:
                [cache] = compress(prefilled, policies, with_scores=True).values()
        if isinstance(cache, str):
            raise KvexpError(f"press={self.settings.press_name}: {cache}")
        return cache

    def complete(
        self, rows: list[Row], settings: Settings, caches: Mapping[Policy, CompressedCache]
    ) -> list[list[Completion]]:
        """`[row][sample]`, from one batch."""
        style = prompt_style(settings, self.policy.press)
        shared: dict[str, Any] = {"sampling": settings.sampling, "seed": settings.seed, "fidelity": settings.fidelity}
        requests = [
            GenerationRequest(row=row, style=style, policy=self.policy, sample=sample, caches=caches, **shared)
            for row in rows
            for sample in range(settings.samples)
        ]
        completions = []
        for output in Scheduler(self.model, self.prompter, settings.batch_size).run(requests):
            if isinstance(output, Failure):
                raise KvexpError(output.reason)
            completions.append(output)
        return [completions[start : start + settings.samples] for start in range(0, len(requests), settings.samples)]

    @contextmanager
    def _fitting(self, prompt: Prompt) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            n_tokens = len(prompt.context.tokens)
            raise KvexpError(f"out of memory on {self.model.device}, with a document of {n_tokens} tokens") from None
