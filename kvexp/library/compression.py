"""One prefill, compressed under every policy, in as few caches as will serve them."""

import logging
import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvexp.engine.cache import Cache
from kvexp.engine.memory import room_for_cache
from kvexp.engine.pages import SharedCache
from kvexp.engine.prefill import ContextTokens
from kvexp.engine.rounding import rounded_cache
from kvexp.errors import KvexpError, trace
from kvexp.library.footprint import Footprint
from kvexp.library.policy import Policy
from kvexp.models.model import Model
from kvexp.models.prompts import Prompt, Prompter
from kvexp.presses.budget import Budget
from kvexp.presses.chunked import compress_in_chunks
from kvexp.presses.compression import Compression
from kvexp.presses.decoding.base import Eviction
from kvexp.presses.press import Press
from kvexp.presses.scorers.base import ContextScorer
from kvexp.presses.scoring import Prefilled, score_context

log = logging.getLogger(__name__)

HELD_INPUTS_SHARE = 0.5  # of the free memory


@dataclass(frozen=True, eq=False, kw_only=True)
class CompressedCache:
    """Policies whose caches came out equal have the same `shared` and `member`."""

    tokens: tuple[int, ...]  # of the context
    shared: SharedCache
    member: int
    footprint: Footprint
    evictor: Eviction | None  # never run: each sequence takes a fork
    scores: Tensor | None
    seconds: dict[str, float]  # by phase, the shared ones that this policy needed among them

    def serves(self, prompt: Prompt, model: Model) -> bool:
        return self.footprint.model is model and self.tokens == prompt.context.tokens


def prefill(model: Model, prompter: Prompter, prompt: Prompt, policies: Collection[Policy] | None) -> Prefilled:
    """Without `policies`, it holds the queries and hidden states that later scorers read, if there is room."""
    architecture, n_tokens = model.architecture, len(prompt.context.tokens)
    needed, room = architecture.cache_bytes(n_tokens, model.dtype.itemsize), room_for_cache(model)
    _require(model, needed, room)
    context = context_tokens(prompter, prompt)
    if policies is None:
        layers = (architecture.layers[number] for number in architecture.compressible)
        inputs = sum(architecture.width + layer.heads * layer.group * layer.head_dim for layer in layers)
        fits = needed + inputs * n_tokens * model.dtype.itemsize <= room * HELD_INPUTS_SHARE
        return score_context(model, context, (), keep_queries=fits, keep_hidden=fits)
    scorers = dict.fromkeys(scorer for policy in policies for scorer in policy.press.scorers(policy.budget(n_tokens)))
    return score_context(model, context, scorers, keep_queries=any(policy.press.holds_queries for policy in policies))


def compress_prompt(
    model: Model, prompter: Prompter, prompt: Prompt, policies: Collection[Policy], with_scores: bool = False
) -> dict[Policy, CompressedCache | str]:
    """A policy that evicts during its prefill shares none, and goes first, while no whole cache is held."""
    chunked = [policy for policy in policies if policy.press.prefill_chunk]
    caches: dict[Policy, CompressedCache | str] = {}
    if chunked:
        context = context_tokens(prompter, prompt)
        caches = _share(context, chunked, lambda press, b: compress_in_chunks(press, model, context, b), with_scores)
    if whole := [policy for policy in policies if policy not in chunked]:
        caches |= compress(prefill(model, prompter, prompt, whole), whole, with_scores)
    return caches


def compress(
    prefilled: Prefilled, policies: Collection[Policy], with_scores: bool = False
) -> dict[Policy, CompressedCache | str]:
    """For each policy, a cache or the reason why there is none."""
    prompt = prefilled.context.prompt
    return _share(prompt, policies, lambda press, budget: (prefilled, press.compress(prefilled, budget)), with_scores)


def context_tokens(prompter: Prompter, prompt: Prompt) -> ContextTokens:
    return ContextTokens(
        tokens=prompt.context.tokens,
        texts=prompt.context.texts(),
        n_prefix=prompt.n_prefix,
        n_question=prompt.n_question,
        suffix=prompt.suffix,
        start=prompter.start,
        encode=prompter.encode,
    )


@torch.no_grad()
def _share(
    prompt: ContextTokens,
    policies: Collection[Policy],
    make: Callable[[Press, Budget], tuple[Prefilled, Compression]],
    with_scores: bool,
) -> dict[Policy, CompressedCache | str]:
    caches: dict[Policy, CompressedCache | str] = {}
    made: dict[Hashable, tuple[Cache, dict[str, Any]]] = {}  # once for all quantisers
    groups: dict[Hashable, dict[bytes, Cache]] = {}  # caches over the same tensors, by mask
    found: dict[Hashable, dict[Policy, dict[str, Any]]] = {}
    for policy in policies:
        press, quantiser = policy.press.unquantised, policy.press.quantiser
        if (key := (press, policy.ratio, policy.pairs)) not in made:
            try:
                made[key] = _pressed(press, policy.budget(len(prompt.tokens)), make, with_scores)
            except KvexpError as error:
                caches[policy] = _reason(error)
                continue
        cache, parts = made[key]
        mask = _mask(cache)
        tensors: Hashable = _identity(cache), quantiser, mask if quantiser and quantiser.residual else None
        members = groups.setdefault(tensors, {})
        members.setdefault(mask, cache)
        found.setdefault(tensors, {})[policy] = parts | {"member": list(members).index(mask)}
    for number, (tensors, members) in enumerate(groups.items()):
        if number:  # each takes a copy of its own
            model = next(iter(found[tensors].values()))["footprint"].model
            held = sum(pairs.keys.nbytes + pairs.values.nbytes for pairs in next(iter(members.values())).layers)
            _require(model, 2 * held, room_for_cache(model))
        try:
            caches |= _stored(prompt, list(members.values()), found[tensors])
        except KvexpError as error:
            caches |= dict.fromkeys(found[tensors], _reason(error))
    return {policy: caches[policy] for policy in policies}


def _pressed(
    press: Press, budget: Budget, make: Callable[[Press, Budget], tuple[Prefilled, Compression]], with_scores: bool
) -> tuple[Cache, dict[str, Any]]:
    began = time.perf_counter()
    prefilled, compression = make(press, budget)
    parts: dict[str, Any] = {
        "evictor": press.start_decoding(prefilled),
        "footprint": Footprint.of(prefilled.context.model, compression),
        "scores": compression.scores if with_scores else None,
    }
    seconds = prefilled.seconds | {"compress": time.perf_counter() - began}
    if press.prefill_chunk:  # its prefill is inside that time
        seconds["compress"] -= seconds["prefill"]
    if not any(isinstance(scorer, ContextScorer) for scorer in press.scorers(budget)):
        seconds["replay"] = 0.0
    return compression.cache, parts | {"seconds": seconds}


def _stored(
    prompt: ContextTokens, members: list[Cache], found: dict[Policy, dict[str, Any]]
) -> dict[Policy, CompressedCache]:
    """For policies with one quantiser, or none."""
    began, (first, parts) = time.perf_counter(), next(iter(found.items()))
    if (quantiser := first.press.quantiser) is None:
        shared = SharedCache(members, prompt.tokens)
    else:
        has_text = len(prompt.tokens) > prompt.n_prefix
        shared = rounded_cache(members, prompt.tokens, quantiser, parts["footprint"].model.architecture, has_text)
    share = (time.perf_counter() - began) / len(found)
    for parts in found.values():
        if quantiser and shared.rounding:
            parts["footprint"] = parts["footprint"].quantised(quantiser, shared.rounding)
        parts["seconds"] = parts["seconds"] | {"compress": parts["seconds"]["compress"] + share}
    return {policy: CompressedCache(tokens=prompt.tokens, shared=shared, **parts) for policy, parts in found.items()}


def _require(model: Model, n_bytes: int, room: int) -> None:
    if n_bytes > room and model.device.type != "cuda":
        raise MemoryError  # the system would kill the process rather than refuse it the memory


def _reason(error: KvexpError) -> str:
    if traceback := trace(error):
        log.warning("%s%s", error, traceback)
    return str(error)


def _identity(part: Any) -> Hashable:
    """Of all that a cache holds but its masks. Tensors are told apart by address, so they must be kept alive."""
    if isinstance(part, tuple):
        return tuple(map(_identity, part))
    if hasattr(part, "__dataclass_fields__"):
        return tuple(_identity(getattr(part, field.name)) for field in fields(part) if field.name != "keep")
    return part if isinstance(part, int) else id(part)


def _mask(cache: Cache) -> bytes:
    masks = [pairs.keep.flatten() for pairs in cache.layers]
    return np.packbits(torch.cat([mask.to(masks[0].device) for mask in masks]).cpu().numpy()).tobytes()
