"""What the runner hands to the results package. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

TOKEN_CLASSES = ("words", "numbers", "punctuation", "whitespace", "joiners", "template")
POSITION_BINS = 10
# Seconds in these phases are spent once per context, whatever the number of cells.
SHARED_PHASES = ("prefill", "replay")


@dataclass(frozen=True, kw_only=True)
class RowRecord:
    """A dataset row without its context. A run has one for each row and sample."""

    key: str  # hash of the row's content, so its samples share it, and two rows of one dataset may
    index: int  # place in the source dataset, before sampling
    task: str
    context_key: str  # equal for rows that share a context
    question: str
    answers: tuple[str, ...]  # empty for an unlabelled row
    buckets: tuple[str, ...] = ()  # the benchmark's own breakdowns, such as "length/0-4k"
    metric: str = ""  # empty in runs of format 1, which did not record it
    metric_code: str = ""  # hash of the metric's code
    turn: int = 0
    sample: int = 0
    cluster_key: str = ""  # equal for rows that intervals resample together; by default `context_key`
    answer_key: str = ""  # equal for records that one answer serves; by default one for each row and sample

    def __post_init__(self) -> None:
        object.__setattr__(self, "cluster_key", self.cluster_key or self.context_key)
        object.__setattr__(self, "answer_key", self.answer_key or numbered(self.key, self.sample))

    @property
    def score_key(self) -> str:
        return numbered(self.key, self.sample) + self.metric_code


def numbered(key: str, sample: int) -> str:
    return f"{key}/{sample}/" if sample else key


@dataclass(frozen=True, kw_only=True)
class CellRecord:
    """One point of a grid. With the rows that it is asked, it makes one run."""

    key: str  # hash of everything but the row that decides a result
    press: str
    config: dict[str, Any]  # the resolved settings, nested as in `conf/config.yaml`
    baseline_key: str  # key of the uncompressed cell with the same model and prompts; it may never have run
    twin_key: str | None  # key of the same cell without demotion; None when demotion is off
    code: str = ""  # hash of the user's own code in the press, which tells its versions apart; empty if it has none
    parts: dict[str, str] = field(default_factory=dict)  # by class of the press's parts, built-in too: its code's hash
    source: str = ""  # key of the user's files, the press's and the metric's, for `Store.source`
    folder: str = ""  # the working folder, from which relative paths in `config` start


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Where one row's budget went. A kept count is a mean over KV heads, so `kept / tokens` is a keep rate."""

    class_tokens: np.ndarray  # [class]
    class_kept: np.ndarray  # [layer, class]
    position_tokens: np.ndarray  # [position bin]
    position_kept: np.ndarray  # [position bin], mean over layers too
    answer_tokens: int  # context tokens inside an occurrence of a reference; 0 if measured for other references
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

    prediction: str  # without the reasoning
    score: float | None = None  # 0 to 100; None for an unlabelled or a fed row. The driver sets it, and `vote`
    vote: str | None = None  # the final answer in a form that equal answers share; None if it gives none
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
    reasoning: str | None = None
    nll: float | None = None  # mean nats per token of a reference that was fed
    # Runs of format 1 lack these four.
    cut_off: bool | None = None  # by `max_new_tokens`
    peak_cache_bytes: int | None = None
    full_cache_bytes: int | None = None  # of an uncompressed 16-bit cache of the same tokens
    covered_bytes: int | None = None  # the part of those in the layers that a press acts on
    made_with: dict[str, str] = field(default_factory=dict)  # library versions, and `device`
