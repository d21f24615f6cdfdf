"""Continuous batching: prefills as many contexts as fit, decodes them as one batch, and refills it as it drains."""

import gc
import logging
from collections import deque
from collections.abc import Iterable
from itertools import chain

import torch

from kvexp.engine.decode import Decoder
from kvexp.engine.memory import is_out_of_memory
from kvexp.engine.sequence import Sequence
from kvexp.errors import KvexpError
from kvexp.library.capacity import Capacity
from kvexp.library.generation import Completion, Failure, GenerationRequest
from kvexp.library.group import Bundle, PrefixGroup
from kvexp.models.heap import return_freed_memory
from kvexp.models.model import Model
from kvexp.models.prompts import Prompt, Prompter

log = logging.getLogger(__name__)

# Each admission repacks the batch, so sequences enter in large groups: below this load, and this many steps apart.
REFILL_LOAD, REFILL_STEPS = 0.75, 8
TRIM_BYTES = 2**24  # a change of the batch's size by this much leaves gaps that are worth returning

Outputs = list[Completion | Failure]


class Scheduler:
    def __init__(
        self, model: Model, prompter: Prompter, batch_size: int | None = None, memory_share: float = 1.0
    ) -> None:
        self.model, self.prompter = model, prompter
        self.capacity = Capacity(model, batch_size, memory_share)
        self._decoder = Decoder(model)
        self._waiting: deque[PrefixGroup] = deque()  # not prefilled yet
        self._ready: deque[Bundle] = deque()  # not in the batch yet
        self._groups: dict[Sequence, PrefixGroup] = {}  # of the sequences that are ready or live
        self._finished: Outputs = []  # not handed out yet
        self._steps_to_refill = 0

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting or self._finished)

    @property
    def is_idle(self) -> bool:
        return not (self.has_waiting or self._groups)

    def add(self, requests: Iterable[GenerationRequest]) -> None:
        """Requests that are added together share their prefills and, where they can, their answers."""
        prompts: dict[tuple, Prompt] = {}
        groups: dict[tuple, PrefixGroup] = {}
        homes: dict[tuple, PrefixGroup] = {}
        for request in requests:
            asked = request.row.prompt_key, request.style
            if asked not in prompts:
                try:
                    prompt = prompts[asked] = self.prompter.build(request.row, request.style)
                except KvexpError as error:
                    self._finished.append(Failure(request, str(error)))
                    continue
                model = self.model.for_length(prompt.length)
                prefix = prompt.context.tokens, prompt.n_prefix, prompt.n_question, prompt.suffix, model
                homes[asked] = groups.setdefault(prefix, PrefixGroup(model, self.prompter))
            homes[asked].prompts[request] = prompts[asked]
        for group in groups.values():  # one whose caches are made already holds memory, so it goes first
            self._waiting.insert(len(self._waiting) if group.unmade else 0, group)

    def run(self, requests: list[GenerationRequest]) -> Outputs:
        self.add(requests)
        outputs: dict[GenerationRequest, Completion | Failure] = {}
        while not self.is_idle:
            outputs |= {output.request: output for output in self.step()}
        return [outputs[request] for request in requests]

    def partials(self) -> dict[GenerationRequest, tuple[int, ...]]:
        """The answers so far."""
        groups = chain(dict.fromkeys(self._groups.values()), self._waiting)
        return {request: tokens for group in groups for request, tokens in group.partials().items() if tokens}

    @torch.no_grad()
    def step(self) -> Outputs:
        """One prefill, one admission, or one token for each live sequence. Returns the requests that it finished."""
        if not self._finished:
            self._advance()
        finished, self._finished = self._finished, []
        return finished

    def _advance(self) -> None:
        refilling = self._is_time_to_refill()
        prefilling = refilling and bool(self._waiting) and self._has_room_for(self._waiting[0])
        entering = self._take_ready() if refilling and not prefilling else []
        n_sequences = len(self._decoder.live) + len(entering)
        try:
            return self._prefill() if prefilling else self._decode(entering)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Only now has the traceback let go of its tensors.
        self._finished += self._recover_prefill() if prefilling else self._recover_batch(n_sequences)
        gc.collect()

    def _is_time_to_refill(self) -> bool:
        live = self._decoder.live
        if not live:
            return True
        if self._steps_to_refill > 0 or not (self._waiting or self._ready):
            return False
        return self.capacity.load(len(live), self._reserved(live)) <= REFILL_LOAD

    def _reserved(self, sequences: Iterable[Sequence]) -> int:
        """With the caches of all that is prefilled."""
        caches = {key: size for group in set(self._groups.values()) for key, size in group.cache_bytes.items()}
        return sum(caches.values()) + sum(self._groups[sequence].reserved_bytes(sequence) for sequence in sequences)

    def _has_room_for(self, group: PrefixGroup) -> bool:
        if not self._groups:
            return True
        if group.alone or group.model is not self._decoder.model:
            return False
        if not group.unmade:
            return True
        return self.capacity.load(len(self._groups) + 1, self._reserved(self._groups) + group.prefill_bytes) <= 1

    def _prefill(self) -> None:
        group = self._waiting[0]
        bundles, failures = group.start(self._most_followers)
        self._waiting.popleft()
        if not self._groups:
            self._decoder = Decoder(group.model)
        self._groups |= dict.fromkeys(chain(*bundles), group)
        self._ready.extend(bundles)
        self._finished += failures

    @property
    def _most_followers(self) -> int:
        return max(1, int(self.capacity.most_sequences * (1 - REFILL_LOAD)) - 1)

    def _take_ready(self) -> list[Sequence]:
        live, entering = self._decoder.live, list[Sequence]()
        n_bytes = self._reserved(live)
        while self._ready:
            bundle = self._ready[0]
            n_bytes += sum(self._groups[sequence].reserved_bytes(sequence) for sequence in bundle)
            if (live or entering) and self.capacity.load(len(live) + len(entering) + len(bundle), n_bytes) > 1:
                break
            entering += self._ready.popleft()
        return entering

    def _decode(self, entering: list[Sequence]) -> None:
        decoder, held = self._decoder, self._decoder.nbytes
        if len(decoder.live) > 1 and held > self.capacity.most_held:
            raise MemoryError  # answers have outgrown their reservations
        ended = decoder.admit(entering) if entering else decoder.step()
        if self.model.device.type == "cpu" and abs(decoder.nbytes - held) > TRIM_BYTES:
            return_freed_memory()
        self._steps_to_refill = REFILL_STEPS if entering else (self._steps_to_refill - 1) % REFILL_STEPS
        self.capacity.note_ended(len(ended))
        for sequence in ended:
            bundles, finished = self._groups[sequence].finish(sequence, self._most_followers)
            group = self._groups.pop(sequence)
            self._groups |= dict.fromkeys(chain(*bundles), group)
            self._ready.extendleft(bundles)
            self._finished += finished

    def _recover_prefill(self) -> Outputs:
        group = self._waiting.popleft()
        if self._groups:
            self._retry(group, list(group.prompts), alone=True)
            return []
        policies = list(dict.fromkeys(request.policy for request in group.prompts))
        first = policies[: len(policies) // 2]
        return self._split(group, [request for request in group.prompts if request.policy in first])

    def _recover_batch(self, n_sequences: int) -> Outputs:
        """Drops the batch with its caches. Each answer goes on from where it was, after a new prefill."""
        groups = [group for group in dict.fromkeys(self._groups.values()) if group.prompts]
        was_least = self.capacity.most_sequences == 1
        self._decoder, self._groups = Decoder(self.model), {}
        self._ready.clear()
        if len(groups) == 1 and (n_sequences <= 1 or was_least):
            return self._split(groups[0], list(groups[0].prompts)[: len(groups[0].prompts) // 2])
        self.capacity.shrink(n_sequences)
        log.info("Out of memory with %d sequences; going on with %d.", n_sequences, self.capacity.most_sequences)
        for group in reversed(groups):
            self._retry(group, list(group.prompts), alone=was_least)
        return []

    def _split(self, group: PrefixGroup, first: list[GenerationRequest]) -> Outputs:
        """Retry `first` and the rest apart. With nothing left to split off, the group cannot fit."""
        if not first:
            reason = f"out of memory on {self.model.device}, even alone, with a context of {group.n_tokens} tokens"
            return [Failure(request, reason) for request in group.prompts]
        taken = set(first)
        for requests in ([request for request in group.prompts if request not in taken], first):
            self._retry(group, requests, alone=True)
        return []

    def _retry(self, group: PrefixGroup, requests: list[GenerationRequest], alone: bool) -> None:
        self._waiting.appendleft(group.again(requests))
        self._waiting[0].alone = alone
