"""The thorough form of the load-time check: longer trials, and timings."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from kvexp.engine.check import QUICK_TOKENS, TOLERANCES, Trial, blaming_architecture, unending
from kvexp.engine.decode import Decoder
from kvexp.engine.feed import feed
from kvexp.engine.pages import SharedCache
from kvexp.engine.sequence import Sequence
from kvexp.models.model import Model
from kvexp.models.source import Source

BATCHES = 1, 8
TIMED_STEPS = 6


class Checkup(NamedTuple):
    device: torch.device
    tolerance: float
    errors: dict[int, float]  # by length
    rates: dict[str, tuple[float, float]]  # tokens a second: kvexp's and the stock model's


@torch.no_grad()
def checkup(source: Source) -> Checkup:
    network, architecture = source.network(), source.architecture
    usual, reach = (600, 1024) if network.device.type == "cpu" else (2048, 4096)
    # Past a page of the cache, and past each window and LongRoPE's switch that the stock model's memory allows.
    edges = [edge + 32 for edge in (*architecture.windows, architecture.long_after) if edge and edge <= reach]
    usual = min(usual, architecture.max_tokens - 2 * TIMED_STEPS)
    lengths = sorted({QUICK_TOKENS, usual, *(min(edge, architecture.max_tokens) for edge in edges)})
    tokens = Trial.text(source, usual)[0].tolist()
    with blaming_architecture(architecture):
        stock = _stock_seconds(network, tokens)
        trials = {length: Trial.of(network, source, length) for length in lengths}
        model = source.load(network)
        errors = {length: trial.error(model) for length, trial in trials.items()}
    ours = _our_seconds(unending(model.for_length(usual)), tokens)
    work = {f"prefill of {usual:,} tokens": usual} | {f"decoding after it, batch of {n}": n for n in BATCHES}
    rates = {name: (n / a, n / b) for (name, n), a, b in zip(work.items(), ours, stock, strict=True)}
    return Checkup(model.device, TOLERANCES[model.dtype], errors, rates)


def _stock_seconds(network: Any, tokens: list[int]) -> list[float]:
    """Of a prefill, and of a step in each batch."""
    inputs = torch.tensor([tokens], device=network.device)
    prefill = partial(network, inputs, use_cache=True, logits_to_keep=1)
    seconds = [_fastest(prefill, 2, network.device)]
    for n in BATCHES:
        cache = prefill().cache
        cache.reorder_cache(inputs.new_zeros(n))
        step = partial(network, inputs[:, -1:].expand(n, 1), cache=cache, use_cache=True)
        seconds.append(_fastest(step, TIMED_STEPS, network.device))
    return seconds


def _our_seconds(model: Model, tokens: list[int]) -> list[float]:
    prefill = partial(feed, model, None, tokens)
    seconds, cache = [_fastest(prefill, 2, model.device)], prefill()
    for n in BATCHES:
        decoder = Decoder(model)
        decoder.drafter = None
        decoder.admit([Sequence(SharedCache([cache]), 0, tokens[-1:], 2 * TIMED_STEPS) for _ in range(n)])
        seconds.append(_fastest(decoder.step, TIMED_STEPS, model.device) if decoder.live else torch.nan)
    return seconds


def _fastest(work: Callable[[], Any], repeats: int, device: torch.device) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)
