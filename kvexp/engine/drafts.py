"""Guesses at how greedy answers go on. One pass checks them, so a wrong guess costs time and changes nothing."""

from dataclasses import dataclass

from kvexp.engine.sequence import Sequence

NGRAMS = (8, 4, 2)  # the longest that has occurred before is continued
LONGEST = 12
# A pass costs as much as this many more tokens would: it reads the weights, whatever it is fed.
PASS_COST = {"cpu": 24, "mps": 64, "cuda": 256}


@dataclass
class _Record:
    """How often a guessed token was right. Earlier guesses count for less and less."""

    right: float = 1.5
    tried: float = 2.0


class Drafter:
    """Continues an n-gram of the context, the question or the answer so far."""

    def __init__(self, device_type: str) -> None:
        self._pass_cost = PASS_COST.get(device_type, PASS_COST["cuda"])
        self._records: dict[Sequence, _Record] = {}
        self._guesses: dict[Sequence, list[int]] = {}

    def propose(self, sequences: list[Sequence]) -> list[list[int]]:
        """Tokens that are likelier to be right than they are dear, compared with the pass that they may save."""
        self._guesses = {sequence: _guess(sequence) for sequence in sequences}
        self._records = {sequence: self._records.get(sequence) or _Record() for sequence in sequences}
        least = len(sequences) / (len(sequences) + self._pass_cost)
        drafts = []
        for sequence, guess in self._guesses.items():
            chance = self._records[sequence].right / self._records[sequence].tried
            drafts.append([token for place, token in enumerate(guess, 1) if chance**place > max(least, 0.2)])
        return drafts

    def learn(self, sequence: Sequence, new_tokens: list[int]) -> None:
        """Also from a guess that was not worth feeding."""
        record = self._records[sequence]
        for guessed, token in zip(self._guesses[sequence], new_tokens, strict=False):
            record.right, record.tried = 0.9 * record.right + (guessed == token), 0.9 * record.tried + 1


def _guess(sequence: Sequence) -> list[int]:
    # An evictor may act after any token, and sampled answers seldom repeat.
    if sequence.evictor is not None or sequence.sampling is not None:
        return []
    own = "".join(map(chr, sequence.question + sequence.tokens))  # as text, for its fast search
    count = min(LONGEST, sequence.max_new_tokens - len(sequence.tokens) - 1)
    for n in NGRAMS:
        if (found := own.rfind(own[-n:], 0, -1)) >= 0:
            return list(map(ord, (own[found + n :][:count] * count)[:count]))  # a loop goes round again
        if (found := sequence.context_text.rfind(own[-n:])) >= 0:
            return list(map(ord, sequence.context_text[found + n : found + n + count]))
    return []
