"""Caches with masks of a test's own choosing, beneath presses and prompts."""

import random
from dataclasses import replace

import torch

from kvexp.engine.decode import Decoder
from kvexp.engine.pages import SharedCache
from kvexp.engine.prefill import ContextTokens, prefill
from kvexp.engine.sequence import Sequence
from kvexp.presses.budget import Budget
from kvexp.presses.scoring import score_context


def tokens(length, seed=0):
    return random.Random(seed).choices(range(3, 259), k=length)


@torch.no_grad()
def prefilled(model, context):
    return prefill(model, ContextTokens(tokens=tuple(context), texts=(), encode=list), lambda layer: None).cache


def random_masks(model, length, seed):
    """By layer, `[head, token]`. Heads keep very different shares, and some nothing."""
    generator, shape = torch.Generator().manual_seed(seed), model.architecture
    shares = torch.rand(len(shape.compressible), shape.heads, 1, generator=generator) * 1.2 - 0.1
    return dict(
        zip(shape.compressible, torch.rand(*shares.shape[:2], length, generator=generator) < shares, strict=True)
    )


def shared(model, context, masks, **changes):
    cache = prefilled(model, context)
    members = [
        cache.replacing({n: replace(cache.layers[n], **changes).masked(keep) for n, keep in mask.items()})
        for mask in masks
    ]
    return SharedCache(members, context)


def pressed(lab, spec, context, question, max_new_tokens, **options):
    """A sequence under a preset."""
    cell, prompt = (
        lab.cell(spec),
        ContextTokens(tokens=tuple(context), texts=("x",) * len(context), encode=lambda text: tokens(len(text))),
    )
    budget = Budget(cell.settings.ratio or 0.0)
    scored = score_context(lab.model, prompt, cell.press.scorers(budget))
    cache = SharedCache([cell.press.compress(scored, budget).cache])
    return Sequence(cache, 0, question, max_new_tokens, cell.press.start_decoding(scored), **options)


def finish(model, sequences, decoder=None):
    decoder = decoder or Decoder(model)
    decoder.admit(sequences)
    while decoder.live:
        decoder.step()
    assert not [sequence.error for sequence in sequences if sequence.error]
    return sequences
