"""Hold kvexp against the stock model, on the device and in the type that it is about to run in.

Three sequences are fed the same tokens by both. Two share a context, each head hides about half of that, and the last
tokens are decoded as one batch. The stock model goes first, since kvexp then takes its network over.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from kvexp.engine.decode import Decoder, Sequence
from kvexp.engine.feed import feed
from kvexp.engine.memory import is_out_of_memory
from kvexp.engine.pages import SharedCache
from kvexp.errors import KvexpError
from kvexp.models import seam
from kvexp.models.architecture import Architecture, refusal
from kvexp.models.model import Model
from kvexp.models.source import Source

log = logging.getLogger(__name__)

# Of the logits' distance from the stock model's, as a share of their spread. `docs/models.md` has the measurements.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
QUICK_TOKENS = 16
STEPS = 3
_TEXTS = (
    "Mara keeps 417 blue crates; Mara keeps 417 blue crates near the old mill, where the river turns north.",
    "Code 92 opens gate K. Code 92 opens gate K, and the ferry to Orby leaves from there at noon.",
)


@dataclass(frozen=True, eq=False)
class Trial:
    tokens: Tensor  # [sequence, token]
    n_context: tuple[int, ...]  # for each sequence
    keep: dict[int, Tensor]  # for each compressible layer, [sequence, head, token]
    expected: Tensor  # [sequence, step, vocabulary]

    @staticmethod
    def text(source: Source, length: int) -> Tensor:
        encode, start = source.prompter.encode, source.prompter.start
        first, second = ([*encode(start), *islice(cycle(encode(text)), length)][:length] for text in _TEXTS)
        return torch.tensor([first, first, second])

    @staticmethod
    def of(network: Any, source: Source, length: int = QUICK_TOKENS) -> "Trial":
        architecture, tokens = source.architecture, Trial.text(source, length)
        n_context = length - STEPS - 2, length - STEPS - 2, length - STEPS - 5
        drawn = torch.Generator().manual_seed(length)
        keep = {n: torch.rand(3, architecture.heads, length, generator=drawn) < 0.5 for n in architecture.compressible}
        after = torch.arange(length) >= torch.tensor(n_context)[:, None]
        for mask in keep.values():
            mask |= after[:, None]
            mask[..., 0] = True  # without its first token, a model is far more sensitive to rounding

        def hidden(rows: Tensor, number: int) -> Tensor | None:
            layer = architecture.layers[number]
            if (mask := keep.get(number if layer.source is None else layer.source)) is None:
                return None
            return ~mask[rows].repeat_interleave(layer.group, 1)[:, :, None] & after[rows, None, :, None]

        batches = torch.arange(3).split(3 if length == QUICK_TOKENS else 1)  # its attention is quadratic
        expected = [seam.stock_logits(network, tokens[rows], partial(hidden, rows), STEPS) for rows in batches]
        return Trial(tokens, n_context, keep, torch.cat(expected))

    def error(self, model: Model) -> float:
        """The largest over the sequences, of the median over the steps: rounding may pick another expert in one."""
        found = self._decode(model.for_length(self.tokens.shape[1]))
        found, expected = (x - x.mean(-1, keepdim=True) for x in (found, self.expected))
        return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median(1).values.max())

    @torch.no_grad()
    def _decode(self, model: Model) -> Tensor:
        recorded: list[Tensor] = []
        watched = unending(model)
        watched.logits = lambda hidden: recorded.append(model.logits(hidden)) or recorded[-1]  # type: ignore
        texts: dict[Sequence, list[int]] = {}
        for rows in ([0, 1], [2]):
            tokens, n_context = self.tokens[rows[0]].tolist(), self.n_context[rows[0]]
            cache = feed(watched, None, tokens[:n_context])
            masks = (
                {n: cache.layers[n].masked(mask[row, :, :n_context]) for n, mask in self.keep.items()} for row in rows
            )
            shared = SharedCache([cache.replacing(layers) for layers in masks])
            texts |= {
                Sequence(shared, member, tokens[n_context:-STEPS], STEPS + 1): tokens for member in range(len(rows))
            }
        decoder = Decoder(watched)
        decoder.drafter = None  # one row of logits for each sequence
        decoder.admit(list(texts))
        found = torch.full_like(self.expected, torch.nan)
        for step in range(STEPS):
            if len(live := list(decoder.live)) < len(texts):
                break  # logits were not finite
            for sequence in live:
                sequence.tokens[-1] = texts[sequence][step - STEPS]
            decoder.step()
            found[:, step] = recorded[-1][[live.index(sequence) for sequence in texts]].cpu()
        return found


def unending(model: Model) -> Model:
    twin = copy.copy(model)
    twin.end_tokens = frozenset()
    return twin


@contextmanager
def blaming_architecture(architecture: Architecture) -> Iterator[None]:
    """A family that nobody has tried can fail in any way."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise KvexpError(f"model {architecture.name} runs out of memory as it is loaded and checked") from error
        if architecture.is_listed or isinstance(error, KvexpError):
            raise
        reason = f"its layers do not run with kvexp's attention and masks ({type(error).__name__}: {error})"
        raise refusal(architecture.name, architecture.model_type, reason) from error


def load_checked(source: Source) -> Model:
    architecture, network = source.architecture, source.network()
    with blaming_architecture(architecture):
        trial = Trial.of(network, source) if source.settings.check else None
        model = source.load(network)
        if trial is not None and not (error := trial.error(model)) <= TOLERANCES[model.dtype]:
            raise _mismatch(trial, error, model)
    if not architecture.is_listed:
        verdict = "It passed a short check against the stock model" if trial else "Its check was skipped"
        log.warning("kvexp's tests do not cover the architecture '%s'. %s.", architecture.model_type, verdict)
    return model


def _mismatch(trial: Trial, error: float, model: Model) -> KvexpError:
    architecture, dtype = model.architecture, str(model.dtype).removeprefix("torch.")
    if not trial.expected.isfinite().all():
        return KvexpError(f"the logits of model {architecture.name} are not finite in {dtype}; try a wider model.dtype")
    gap = (
        f"its logits under kvexp differ from the stock model's by {error:.2g} of their spread, "
        f"where {dtype} allows {TOLERANCES[model.dtype]}"
    )
    if not architecture.is_listed:
        return refusal(architecture.name, architecture.model_type, gap)
    return KvexpError(
        f"model {architecture.name} fails its check on {model.device}: {gap}. Try a wider model.dtype, and report the "
        "output of `python -m kvexp check` with the same model keys. model.check=false runs it regardless"
    )
