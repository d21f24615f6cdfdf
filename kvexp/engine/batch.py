"""One forward pass for many sequences, over many shared caches."""

from collections import defaultdict

import numpy as np
from torch import Tensor

from kvexp.engine.cache import Pairs
from kvexp.engine.pages import SharedCache, on, runs
from kvexp.engine.plan import Plan
from kvexp.engine.prefixes import Prefixes
from kvexp.engine.sequence import Sequence
from kvexp.engine.tails import Tails
from kvexp.models.architecture import LayerSpec
from kvexp.models.model import QKV, Model
from kvexp.models.seam import States


class CacheGroup:
    """The batch's pairs in the layers that have one shape and window."""

    def __init__(self, layer: LayerSpec, numbers: list[int], like: SharedCache) -> None:
        keys = {number: like.layers[number].keys for number in numbers}
        self.layer, self.prefixes = layer, Prefixes(numbers, keys[numbers[0]].is_cpu)
        self.tails = Tails({n: x.device for n, x in keys.items()}, layer.heads, layer.head_dim, keys[numbers[0]].dtype)
        self.plan: Plan | None = None  # of the last pass; whatever moves a page drops it

    def add(self, sequences: list[Sequence]) -> None:
        self.plan = None
        self.prefixes.add(sequences)
        numbers, by_length = self.prefixes.numbers, defaultdict[int, dict](dict)
        for sequence in sequences:
            if sequence.shared and numbers[0] in (recent := sequence.shared.recent):
                by_length[recent[numbers[0]].keep.shape[1]][sequence] = recent
        for length, same in by_length.items():
            layers = {number: Pairs.stacked([recent[number] for recent in same.values()]) for number in numbers}
            self.tails.write(layers, dict.fromkeys(same, length))

    def begin(self, sequences: list[Sequence], counts: np.ndarray, positions: np.ndarray) -> Plan:
        tails, plan, window = self.tails, self.plan, self.layer.window
        self.plan, before = None, (list(tails.owners), tails.page_length)
        lengths = {sequence: tails.lengths.setdefault(sequence, 0) for sequence in sequences}
        if window is not None:
            tails.release({sequence: range(n - window, n) for sequence, n in lengths.items()})
        tails.reserve({sequence: lengths[sequence] + int(n) for sequence, n in zip(sequences, counts, strict=True)})
        moved = before != (tails.owners, tails.page_length)
        if plan is None or moved or plan.sequences != sequences or (plan.counts != counts).any():
            plan = Plan(self.layer, self.prefixes, tails, list(sequences), counts)
        plan.begin(positions)
        self.plan = plan
        return plan

    def tidy(self) -> None:
        """Let go of the shared pairs that nobody reads any more, once that repays a copy."""
        readers, window = self.prefixes.readers, self.layer.window
        for sequence in [s for s in readers if s.n_fed >= window] if window is not None else ():
            del readers[sequence]
            self.plan = None
        if self.prefixes.is_wasteful:
            self.plan = None
            self.prefixes.repack()


class Batch:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.groups: list[CacheGroup] = []

    @property
    def nbytes(self) -> int:
        return sum(group.prefixes.nbytes + group.tails.nbytes for group in self.groups)

    def add(self, sequences: list[Sequence]) -> None:
        """Takes their caches over: one that nothing else holds is freed layer by layer, as it is copied."""
        self.groups = self.groups or self._new_groups(sequences[0].shared)
        for group in self.groups:
            group.add(sequences)
        for sequence in sequences:
            sequence.shared = None
        for group in self.groups:
            group.prefixes.repack()

    def remove(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.state = {}
        for group in self.groups if sequences else ():
            group.plan = None
            group.tails.remove(sequences)
            for sequence in sequences:
                group.prefixes.readers.pop(sequence, None)
        if not any(group.tails.lengths or group.prefixes.readers for group in self.groups):
            self.groups = []

    def feed(self, fed: dict[Sequence, list[int]], qkvs: dict[int, QKV] | None = None) -> Tensor:
        """The final hidden state `[token, width]` of every token, in order. `qkvs` collects each layer's inputs.

        The network sees each token as a sequence of its own, so nothing is padded. No pair counts until `accept`.
        """
        model, sequences, counts = self.model, list(fed), np.array([len(tokens) for tokens in fed.values()])
        owners, places = runs(counts)
        positions = np.array([sequence.position for sequence in sequences])[owners] + places
        plans: dict[int, Plan] = {}
        for group in self.groups:
            plans |= dict.fromkeys(group.prefixes.numbers, group.begin(sequences, counts, positions))

        def attention(qkv: QKV) -> Tensor:
            if qkvs is not None:
                qkvs[qkv.number] = qkv
            source = model.architecture.layers[qkv.number].source
            number = qkv.number if source is None else source
            return plans[number].attend(qkv, number)

        inputs = on(model.device, np.stack([np.concatenate(list(fed.values())), positions])[..., None])
        states = States([sequence.state for sequence in sequences], counts.tolist())
        hidden = model.run(inputs[0], inputs[1], attention, states)
        assert hidden is not None
        for sequence, state in zip(sequences, states.rows, strict=True):
            sequence.state = state
        return hidden[:, 0]

    def accept(self, counts: dict[Sequence, int]) -> None:
        """Keep so many of the tokens that each was last fed."""
        for group in self.groups:
            assert group.plan is not None
            group.plan.settle(counts)
        for sequence, count in counts.items():
            sequence.n_fed += count
            for group in self.groups:
                group.tails.lengths[sequence] += count

    def _new_groups(self, like: SharedCache | None) -> list[CacheGroup]:
        assert like is not None, "a sequence enters one batch, once"
        numbers = defaultdict(list)
        for number, layer in enumerate(self.model.architecture.layers):
            if layer.kind in ("full", "sliding"):
                numbers[layer].append(number)
        return [CacheGroup(layer, same, like) for layer, same in numbers.items()]
