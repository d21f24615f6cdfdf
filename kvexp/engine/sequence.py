"""One answer in the making."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from kvexp.engine.pages import SharedCache
from kvexp.engine.rounding import Tally
from kvexp.engine.sampling import Sampling
from kvexp.errors import KvexpError

if TYPE_CHECKING:
    from kvexp.engine.editor import CacheEditor, Fed


class Evictor(Protocol):
    """Compresses one sequence's cache while it decodes."""

    @property
    def kind(self) -> Hashable:
        """Sequences whose evictors are of one kind are handled together."""

    @property
    def room(self) -> int:
        """How many tokens of an answer may be fed before it has to act."""

    def after_pass(self, evictors: list[Any], fed: "Fed", caches: "CacheEditor") -> None:
        """Acts for all `evictors` of this kind, whose sequences `fed` and `caches` list in the same order."""


@dataclass(eq=False)
class Sequence:
    shared: SharedCache | None  # None once a batch has taken its pairs over
    member: int
    question: list[int]
    max_new_tokens: int
    evictor: Evictor | None = None
    leader: "Sequence | None" = None  # forced to the same tokens; this one measures how far it is from the leader
    _: KW_ONLY
    sampling: Sampling | None = None  # None is greedy
    seed: int = 0
    tokens: list[int] = field(default_factory=list)  # the answer so far
    forced: bool = False  # `tokens` is the whole answer, to be measured and not continued

    first_logprobs: dict[int, float] = field(default_factory=dict, init=False)
    nll: float = field(default=0.0, init=False)  # this and the next two are summed over forced tokens
    divergence: float = field(default=0.0, init=False)
    agreements: int = field(default=0, init=False)
    seconds: dict[str, float] = field(default_factory=lambda: {"question": 0.0, "decode": 0.0}, init=False)
    error: KvexpError | None = field(default=None, init=False)
    # Under an evictor, at the end: `[head, slot]` origins for each compressible layer, with -1 where there is no pair.
    kept: list[Tensor] = field(default_factory=list, init=False)
    peak_pairs: int = field(default=0, init=False)
    tallies: list[Tally] = field(default_factory=list, init=False)  # if quantised too: before each cut, and at the end

    n_fed: int = field(default=0, init=False)  # of the question and the answer

    def __post_init__(self) -> None:
        assert self.shared is not None
        self.tokens = list(self.tokens)
        self.start = self.shared.position
        self.state = self.shared.state  # of the recurrent layers, after `n_fed` tokens
        self.rounding = self.shared.rounding  # as of the last eviction
        self.cache_key, self.context_text = self.shared.key, self.shared.text

    @property
    def position(self) -> int:
        """Of the next token to feed."""
        return self.start + self.n_fed
