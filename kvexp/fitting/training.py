"""The loop over a trainer's steps, which saves as it goes and takes up where it was saved."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from kvexp.errors import KvexpError
from kvexp.fitting.trainer import Trainer

SAVE_SECONDS = 20
POINTS = 100  # of the training curve
CHECKS = 5  # of the held-out loss, after the one at the start


@dataclass
class Curves:
    """Each point is the number of steps done, and a loss."""

    training: list[tuple[int, float]] = field(default_factory=list)  # the mean since the point before
    held_out: list[tuple[int, float]] = field(default_factory=list)
    baseline: list[tuple[int, float]] = field(default_factory=list)  # one point: the held-out loss to beat


class Training:
    def __init__(self, trainer: Trainer, file: Path) -> None:
        self.trainer, self.file = trainer, file
        self.done, self.curves, self._recent = 0, Curves(), list[float]()
        if file.exists():
            self._load()

    def steps(self) -> Iterator[None]:
        """Yields after each step."""
        trainer, n_steps, saved = self.trainer, self.trainer.n_steps, time.monotonic()

        def is_due(count: int) -> bool:
            return self.done * count // n_steps > (self.done - 1) * count // n_steps

        if not self.curves.held_out:
            self.curves.held_out.append((0, self._finite(trainer.held_out_loss())))
            self.curves.baseline.append((0, trainer.baseline_loss(self.curves.held_out[0][1])))
        while self.done < n_steps:
            self._recent.append(self._finite(trainer.step(self.done)))
            self.done += 1
            if is_due(POINTS):
                self.curves.training.append((self.done, sum(self._recent) / len(self._recent)))
                self._recent = []
            if is_due(CHECKS):
                self.curves.held_out.append((self.done, self._finite(trainer.held_out_loss())))
            if time.monotonic() - saved >= SAVE_SECONDS or self.done == n_steps:
                self._save()
                saved = time.monotonic()
            yield

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            self.file.unlink(missing_ok=True)  # these steps lead nowhere, and would bar a fit with other settings
            advice = "Lower fit.learning_rate" if self.done else "The model overflows in this model.dtype"
            raise KvexpError(f"the loss is {loss} after {self.done} steps. {advice}")
        return loss

    def _save(self) -> None:
        state = {"done": self.done, "curves": asdict(self.curves), "recent": self._recent}
        state["parameters"] = {name: x.detach() for name, x in self.trainer.parameters.items()}
        state["stateful"] = [part.state_dict() for part in self.trainer.stateful]
        with self.file.with_suffix(".partial").open("wb") as partial:
            torch.save(state, partial)
            partial.flush()
            os.fsync(partial.fileno())
        Path(partial.name).replace(self.file)

    @torch.no_grad()
    def _load(self) -> None:
        try:
            state = torch.load(self.file, map_location="cpu", weights_only=True)
        except Exception as error:  # what a damaged file raises depends on where it is cut
            raise KvexpError(f"{self.file} is damaged. Delete it to start the steps again") from error
        self.done, self.curves, self._recent = state["done"], Curves(**state["curves"]), state["recent"]
        for name, parameter in self.trainer.parameters.items():
            parameter.copy_(state["parameters"][name])
        for part, own in zip(self.trainer.stateful, state["stateful"], strict=True):
            part.load_state_dict(own)
