"""What the runner hands to the results package. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

TOKEN_CLASSES = ("words", "numbers", "punctuation", "whitespace", "joiners", "template")
POSITION_BINS = 10
# Seconds in these phases are spent once per context, whatever the number of cells.
SHARED_PHASES = ("prefill", "replay")


@dataclass(frozen=True, kw_only=True)
class RowRecord:
    """A dataset row without its context."""

    key: str  # hash of the row's content; two rows of one dataset may share it
    index: int  # place in the source dataset, before sampling
    task: str
    context_key: str  # equal for rows that share a context
    question: str
    answers: tuple[str, ...]  # empty for an unlabelled row
    buckets: tuple[str, ...] = ()  # the benchmark's own breakdowns, such as "length/0-4k"


@dataclass(frozen=True, kw_only=True)
class CellRecord:
    """One point of a grid. With the rows that it is asked, it makes one run."""

    key: str  # hash of everything but the row that decides a result
    press: str
    config: dict[str, Any]  # the resolved settings, nested as in `conf/config.yaml`
    baseline_key: str  # key of the uncompressed cell with the same model and prompts; it may never have run
    twin_key: str | None  # key of the same cell without demotion; None when demotion is off


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Where one row's budget went. A kept count is a mean over KV heads, so `kept / tokens` is a keep rate."""

    class_tokens: np.ndarray  # [class]
    class_kept: np.ndarray  # [layer, class]
    position_tokens: np.ndarray  # [position bin]
    position_kept: np.ndarray  # [position bin], mean over layers too
    answer_tokens: int  # context tokens inside an occurrence of a reference answer
    answer_kept: float  # mean over layers too


@dataclass(frozen=True, kw_only=True)
class TokenView:
    """One context token by token, for the report's viewer. Only a few rows of a run carry one."""

    texts: tuple[str, ...]  # joined, they give the context
    heads: np.ndarray  # [token], how many (layer, KV head) pairs kept it
    demoted: tuple[int, ...]  # positions


@dataclass(frozen=True, kw_only=True)
class Result:
    """One cell's outcome on one row."""

    prediction: str
    score: float | None  # 0 to 100; None for an unlabelled row
    context_tokens: int
    truncated_tokens: int
    generated_tokens: int
    kept_per_head: np.ndarray  # [layer, KV head]
    achieved_ratio: float
    cache_bytes: int  # of the kept pairs
    floors: dict[str, int]  # activations by name of the floor or fallback
    first_token_logprobs: dict[int, float]  # the five likeliest, by token id
    seconds: dict[str, float]  # by phase; a context's time is divided among its rows, not among its cells
    usage: Usage
    keep: str | None = None  # base64 of packed bits [layer, KV head, token], with `save_masks`
    kl: float | None = None  # mean nats per token from the uncompressed model, with `fidelity`
    top1: float | None = None  # share of tokens on which both pick the same, with `fidelity`
    view: TokenView | None = None
