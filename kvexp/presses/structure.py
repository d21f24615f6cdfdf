"""Which tokens are structure (punctuation and whitespace that repeat), and their demotion.

The method is Satyajeeth Suresh Kannan's: https://github.com/NVIDIA/kvpress/pull/288.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor


def _is_content(character: str) -> bool:
    return unicodedata.category(character)[0] in "LNM"  # letters, digits, combining marks


@lru_cache(maxsize=2**16)
def _kind(text: str) -> str:
    categories = {unicodedata.category(character)[0] for character in text}
    if categories & {"L", "M"}:
        return "words"
    return "numbers" if "N" in categories else "punctuation" if text.strip() else "whitespace"


def token_kinds(texts: Sequence[str]) -> list[str]:
    """words, numbers, punctuation, whitespace or joiners, from the text that each token covers.

    A joiner has no whitespace and stands between letters or digits, as in a UUID, `3.14`, `10:30` or `1,000`.
    """
    kinds = [_kind(text) for text in texts]
    for i in range(1, len(texts) - 1):
        before, after = texts[i - 1][-1:], texts[i + 1][:1]
        tight = kinds[i] == "punctuation" and not any(character.isspace() for character in texts[i])
        if tight and before and after and _is_content(before) and _is_content(after):
            kinds[i] = "joiners"
    return kinds


def structural(tokens: Sequence[int], texts: Sequence[str], span: range, min_repeats: int) -> Tensor:
    """`[token]`: the structural positions within `span`, which starts after the chat prefix and the sinks."""
    kinds = token_kinds(texts[: span.stop])
    counts = Counter(tokens[span.start : span.stop])
    mask = torch.zeros(len(tokens), dtype=torch.bool)
    mask[[i for i in span if kinds[i] in ("punctuation", "whitespace") and counts[tokens[i]] >= min_repeats]] = True
    return mask


def scaled(values: Tensor, factor: Tensor | float) -> Tensor:
    """A negative score is divided, so that a smaller factor never ranks a token higher."""
    return torch.where(values < 0, values / factor, values * factor)
