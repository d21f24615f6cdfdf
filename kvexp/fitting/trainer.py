"""What a job needs of a method, and what the methods share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from kvexp.fitting.texts import Text
from kvexp.models.architecture import Architecture
from kvexp.models.model import Model
from kvexp.models.prompts import Prompt, Prompter, PromptStyle
from kvexp.presses.press import Press


@dataclass(frozen=True, eq=False, kw_only=True)
class Course:
    """All that a trainer is given."""

    model: Model
    prompter: Prompter
    style: PromptStyle
    press: Press
    recipe: Mapping[str, Any]
    seed: int
    texts: Sequence[Text]  # the first `n_held` are held out
    n_held: int
    folder: Path  # for examples

    def file(self, number: int) -> Path:
        return self.folder / f"{number}.safetensors"

    def missing(self, numbers: range) -> list[int]:
        return [number for number in numbers if not _is_whole(self.file(number))]

    def prompt(self, number: int) -> Prompt:
        return self.prompter.build(self.texts[number].asked[0], self.style)

    def store(self, number: int, tensors: Mapping[str, Tensor]) -> None:
        partial = self.file(number).with_suffix(".partial")
        save_tensors(tensors, partial)
        partial.replace(self.file(number))


class Trainer:
    """Step `n` depends on the parameters, the optimiser and `n` alone, so that a fit can resume at any step."""

    loss_name: str
    baseline_name: str
    parameters: dict[str, Tensor]
    stateful: tuple[Any, ...] = ()  # optimisers and the like, with `state_dict` and `load_state_dict`

    def __init__(self, course: Course) -> None:
        self.course, self.recipe = course, course.recipe

    @staticmethod
    def examples_of(press: Press, recipe: Mapping[str, Any]) -> Any:
        """What decides the examples, beside model and texts. Fits that agree on it share them."""
        raise NotImplementedError

    @staticmethod
    def example_bytes(architecture: Architecture, recipe: Mapping[str, Any], n_tokens: int) -> int:
        """On disk, for a context of this length."""
        raise NotImplementedError

    def prepare(self) -> Iterator[int]:
        """Write the examples that are missing. Yields how many more texts are done."""
        raise NotImplementedError

    @property
    def n_steps(self) -> int:
        raise NotImplementedError

    def step(self, number: int) -> float:
        """Returns the training loss."""
        raise NotImplementedError

    def held_out_loss(self) -> float:
        raise NotImplementedError

    def baseline_loss(self, untrained: float) -> float:
        """The held-out loss that a fit must beat to be of use."""
        return untrained

    def save(self, folder: Path) -> None:
        """In the published layout."""
        raise NotImplementedError


def _is_whole(path: Path) -> bool:
    """A power cut can leave a file short."""
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Not by `save_file`, whose files only their owner can read."""
    path.write_bytes(save({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, {"format": "pt"}))


def in_epochs[T](items: Sequence[T], place: int, seed: int) -> T:
    """Item `place` of an endless run that goes through all the items in a new order each time."""
    epoch, offset = divmod(place, len(items))
    return items[_order(len(items), epoch, seed)[offset]]


@lru_cache(2)
def _order(size: int, epoch: int, seed: int) -> list[int]:
    return Random(f"{seed}/{epoch}").sample(range(size), size)


def cosine(step: int, n_steps: int, warm_up: int = 0) -> float:
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / max(1, n_steps - warm_up))) / 2
