"""Guesses at how greedy answers go on. One pass checks them, so a wrong guess costs time and changes nothing."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from kvexp.engine.prefixes import READING_COST
from kvexp.engine.sequence import Sequence
from kvexp.models.model import Model

NGRAMS = (8, 4, 2)  # the longest that has occurred before is continued
LONGEST = 12
# A pass costs as much as this many more tokens would: it reads the weights, whatever it is fed.
PASS_COST = {"cpu": 24, "mps": 64, "cuda": 256}
ATTENTION_COST = 1.7  # of its arithmetic, beside that of the weights
MOST_SEARCHED = 2**21  # tokens of contexts in a step; more would take longer than the step


@dataclass
class _Record:
    """How often a guessed token was right. Earlier guesses count for less and less."""

    right: float = 1.5
    tried: float = 2.0


class Drafter:
    """Continues an n-gram of the context, the question or the answer so far. Costs are in tokens fed."""

    def __init__(self, model: Model) -> None:
        self._pass_cost = PASS_COST.get(model.device.type, PASS_COST["cuda"])
        linears = (module for module in model.network.modules() if isinstance(module, nn.Linear))
        weights = sum(linear.in_features * linear.out_features for linear in linears)
        channels = sum(x.heads * x.group * x.head_dim for x in model.architecture.layers if x.window is None)
        self._pair_cost = ATTENTION_COST * 2 * channels / weights  # of one token's attention to one other
        self._records: dict[Sequence, _Record] = {}
        self._guesses: dict[Sequence, list[int]] = {}

    def propose(self, sequences: list[Sequence]) -> list[list[int]]:
        """The drafts that promise the most tokens for their cost. Attention computes the longest for everyone."""
        n = len(sequences)
        searches = sum(len(sequence.context_text) for sequence in sequences) <= MOST_SEARCHED
        # A larger batch is bound by arithmetic, which a draft does not save.
        self._guesses = {s: _guess(s, searches) if n <= 2 * self._pass_cost else [] for s in sequences}
        self._records = {sequence: self._records.get(sequence) or _Record() for sequence in sequences}
        attention = self._pair_cost * sum(sequence.position for sequence in sequences)
        reading = self._pair_cost * READING_COST * sum({s.cache_key: s.start for s in sequences}.values())
        plain = self._pass_cost + reading + n + attention
        places = np.arange(1, LONGEST + 1)
        chances = np.array([[record.right / record.tried] for record in self._records.values()]) ** places
        worth = (places <= np.array([[len(guess)] for guess in self._guesses.values()])) & (chances > n / plain)
        rates = (n + (chances * worth).sum(0).cumsum()) / (plain + worth.sum(0).cumsum() + attention * places)
        lengths = worth[:, : np.argmax([n / plain, *rates])].sum(1)
        return [guess[:length] for guess, length in zip(self._guesses.values(), lengths, strict=True)]

    def learn(self, sequence: Sequence, new_tokens: list[int]) -> None:
        """Also from a guess that was not worth feeding."""
        record = self._records[sequence]
        for guessed, token in zip(self._guesses[sequence], new_tokens, strict=False):
            record.right, record.tried = 0.9 * record.right + (guessed == token), 0.9 * record.tried + 1


def _guess(sequence: Sequence, searches_context: bool) -> list[int]:
    # An evictor may act after any token, and sampled answers seldom repeat.
    if sequence.evictor is not None or sequence.sampling is not None:
        return []
    own = "".join(map(chr, sequence.question + sequence.tokens))  # as text, for its fast search
    count = min(LONGEST, sequence.max_new_tokens - len(sequence.tokens) - 1)
    for n in NGRAMS:
        if (found := own.rfind(own[-n:], 0, -1)) >= 0:
            return list(map(ord, (own[found + n :][:count] * count)[:count]))  # a loop goes round again
        if searches_context and (found := sequence.context_text.rfind(own[-n:])) >= 0:
            return list(map(ord, sequence.context_text[found + n : found + n + count]))
    return []
