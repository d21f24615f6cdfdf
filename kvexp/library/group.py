"""The requests that share one prefill: from their prompts to sequences, and from ended sequences to completions."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from kvexp.engine.sampling import Sampling
from kvexp.engine.sequence import Sequence
from kvexp.library.compression import CompressedCache, compress_prompt
from kvexp.library.footprint import Footprint
from kvexp.library.generation import Answer, Completion, Failure, GenerationRequest
from kvexp.library.policy import UNCOMPRESSED, Policy
from kvexp.models.model import Model
from kvexp.models.prompts import Prompt, Prompter
from kvexp.presses.decoding.base import Eviction

Bundle = list[Sequence]  # they enter the batch together
# Memory is reserved for this many new tokens, or twice those so far: most answers end far short of a high limit.
RESERVED_TOKENS = 1024


@dataclass(eq=False)
class _Running:
    """For fidelity, a follower is fed the uncompressed answer, once there is one."""

    request: GenerationRequest
    prompt: Prompt
    footprint: Footprint
    seconds: defaultdict[str, float]
    caches: dict[Policy, CompressedCache]  # emptied as soon as no further sequence needs them
    answer: Sequence | None = None
    uncompressed: Sequence | None = None
    follower: Sequence | None = None
    awaited: set[Sequence] = field(default_factory=set)
    error: str | None = None


class PrefixGroup:
    def __init__(self, model: Model, prompter: Prompter) -> None:
        self.model, self.prompter = model, prompter
        self.prompts: dict[GenerationRequest, Prompt] = {}  # of the requests that have not finished
        self.alone = False  # its prefill ran out of memory beside a batch
        self.cache_bytes: dict[object, int] = {}  # by cache, since groups may share one
        self._resumed: dict[GenerationRequest, tuple[int, ...]] = {}
        self._running: dict[GenerationRequest, _Running] = {}
        self._readers: dict[Sequence, list[_Running]] = {}  # of the sequences that have not ended

    @property
    def n_tokens(self) -> int:
        return len(next(iter(self.prompts.values())).context.tokens)

    @property
    def unmade(self) -> list[Policy]:
        """The policies that need a prefill."""
        lacking = (p for request in self.prompts for p in request.policies if p not in self._held(request))
        return list(dict.fromkeys(lacking))

    @property
    def prefill_bytes(self) -> int:
        """The cache that its prefill holds, and a compacted copy of that."""
        n, chunks = self.n_tokens, {policy: policy.press.prefill_chunk for policy in self.unmade}
        longest = max(min(n, policy.budget(n).kept(n) + chunk) if chunk else n for policy, chunk in chunks.items())
        return 2 * self.model.architecture.cache_bytes(longest, self.model.dtype.itemsize)

    def partials(self) -> dict[GenerationRequest, tuple[int, ...]]:
        """Each unfinished request's answer so far."""
        partials = {request: self._resumed.get(request, request.partial) for request in self.prompts}
        for request, running in self._running.items():
            if running.answer is not None and not request.row.is_fed:
                partials[request] = tuple(running.answer.tokens)
        return partials

    def again(self, requests: list[GenerationRequest]) -> "PrefixGroup":
        """A group that starts anew on these, from their answers so far."""
        group, partials = PrefixGroup(self.model, self.prompter), self.partials()
        group.prompts = {request: self.prompts[request] for request in requests}
        group._resumed = {request: partials[request] for request in requests}
        return group

    def reserved_bytes(self, sequence: Sequence) -> int:
        """What it may come to hold beside the shared cache. Under an evictor, that is a cache of its own."""
        reader, architecture = self._readers[sequence][0], self.model.architecture
        n_tokens = len(sequence.question) + min(sequence.max_new_tokens, max(RESERVED_TOKENS, 2 * len(sequence.tokens)))
        n_queries, itemsize = 0, self.model.dtype.itemsize
        if sequence.evictor is not None and (rule := reader.request.policy.press.decoding):
            n_queries, n_tokens = min(n_tokens, rule.most_queries), rule.most_pairs(reader.footprint.n_seen + n_tokens)
        queries = architecture.cache_bytes(n_queries, itemsize, architecture.compressible) * architecture.group // 2
        return architecture.cache_bytes(n_tokens, itemsize) + queries

    def start(self, most_followers: int) -> tuple[list[Bundle], list[Failure]]:
        made = compress_prompt(self.model, self.prompter, next(iter(self.prompts.values())), self.unmade)
        partials = self.partials()
        n_copies = 1 + any(request.fidelity or request.keeps_caches for request in self.prompts)  # with the batch's
        n_sharing = Counter(request.policy for request in self.prompts)
        failures, sequences = [], dict[tuple, Sequence]()
        for request, prompt in self.prompts.items():
            caches: dict[Policy, Any] = {policy: made.get(policy) for policy in request.policies} | self._held(request)
            if reason := next((cache for cache in caches.values() if isinstance(cache, str)), None):
                failures.append(Failure(request, reason))
                continue
            self.cache_bytes |= {cache.shared.key: n_copies * cache.shared.nbytes for cache in caches.values()}
            own, share = caches[request.policy], (request.policy in made) / n_sharing[request.policy]
            seconds = defaultdict(float, {phase: value * share for phase, value in own.seconds.items()})
            running = self._running[request] = _Running(request, prompt, own.footprint, seconds, caches)
            if not (request.row.is_fed and request.fidelity):
                running.answer = self._generate(sequences, running, request.policy, partials[request])
            if request.fidelity and not request.row.is_fed:
                running.uncompressed = self._generate(sequences, running, UNCOMPRESSED, ())
            if not (request.fidelity or request.keeps_caches):
                caches.clear()
        bundles = [[sequence] for sequence in sequences.values()]
        fed: dict[tuple, list[_Running]] = {}
        for running in self._running.values():
            if running.answer is None:
                fed.setdefault((running.prompt.question, running.prompt.reference), []).append(running)
        for (_, reference), some in fed.items():
            bundles += self._follow(some, list(reference), most_followers)
        self.prompts = {request: self.prompts[request] for request in self._running}
        return bundles, failures

    def finish(self, sequence: Sequence, most_followers: int) -> tuple[list[Bundle], list[Completion | Failure]]:
        """The sequences and the completions that waited only for this one."""
        readers = self._readers.pop(sequence)
        for reader in readers:
            reader.awaited.remove(sequence)
            if sequence.error is not None:
                reader.error = reader.error or str(sequence.error)
            for phase, value in sequence.seconds.items():
                reader.seconds[phase if sequence is reader.answer else "fidelity"] += value / len(readers)
        led = [reader for reader in readers if reader.uncompressed is sequence and not reader.error]
        bundles = self._follow(led, sequence.tokens, most_followers)
        done = [self._complete(reader) for reader in readers if not reader.awaited]
        for output in done:
            del self.prompts[output.request], self._running[output.request]
        return bundles, done

    def _held(self, request: GenerationRequest) -> dict[Policy, CompressedCache]:
        prompt = self.prompts[request]
        return {policy: cache for policy, cache in request.caches.items() if cache.serves(prompt, self.model)}

    def _generate(
        self, sequences: dict[tuple, Sequence], running: _Running, policy: Policy, partial: tuple[int, ...]
    ) -> Sequence:
        """Requests that would get the same tokens get the same sequence."""
        request, prompt, cache = running.request, running.prompt, running.caches[policy]
        options: dict[str, Any] = {}
        if request.row.is_fed:
            options, partial = {"forced": True}, prompt.reference
        elif request.sampling.temperature:
            options = {"sampling": Sampling(**dict(request.sampling)), "seed": request.noise}
        key = _source(cache), prompt.question, prompt.max_new_tokens, prompt.reference, *options.values()
        if key not in sequences:
            sequences[key] = _sequence(cache, prompt.question, prompt.max_new_tokens, **options)
        sequence = sequences[key]
        sequence.tokens = max(sequence.tokens, list(partial), key=len)
        return self._read(sequence, running)

    def _follow(self, readers: list[_Running], tokens: list[int], most_followers: int) -> list[Bundle]:
        """Feeds `tokens` to each reader's cache, beside the uncompressed one."""
        bundles: list[Bundle] = []
        followers: dict[tuple, Sequence] = {}
        for reader in readers:
            cache, question = reader.caches[reader.request.policy], reader.prompt.question
            if _source(cache) not in followers:
                if not bundles or len(bundles[-1]) > most_followers:
                    whole = reader.caches[UNCOMPRESSED]
                    bundles.append([_sequence(whole, question, len(tokens), tokens=list(tokens), forced=True)])
                leader = bundles[-1][0]
                bundles[-1].append(_sequence(cache, question, len(tokens), leader, tokens=list(tokens), forced=True))
                followers[_source(cache)] = bundles[-1][-1]
                self._read(leader, reader)
            reader.follower = self._read(followers[_source(cache)], reader)
            reader.answer = reader.answer or reader.follower
            if not reader.request.keeps_caches:
                reader.caches.clear()
        return bundles

    def _read(self, sequence: Sequence, reader: _Running) -> Sequence:
        if sequence not in reader.awaited:
            reader.awaited.add(sequence)
            self._readers.setdefault(sequence, []).append(reader)
        return sequence

    def _complete(self, running: _Running) -> Completion | Failure:
        request, prompt, sequence, follower = running.request, running.prompt, running.answer, running.follower
        if running.error or sequence is None:
            return Failure(request, str(running.error))
        footprint, evictor, is_fed = running.footprint, sequence.evictor, request.row.is_fed
        n_fed = len(prompt.question) + len(sequence.tokens) - 1
        peak = footprint.peak_bytes(sequence, n_fed)
        if isinstance(evictor, Eviction):
            footprint = footprint.after(sequence, n_fed, evictor.floors)
        text = self.prompter.decode(sequence.tokens)
        reasoning, text = (None, text) if is_fed else self.prompter.split(text, prompt)
        answer = Answer(text)
        answer.reasoning, answer.token_ids = reasoning, list(sequence.tokens)
        answer.cut_off = not is_fed and sequence.tokens[-1] not in self.model.end_tokens
        answer.first_token_logprobs, answer.keep, answer.peak_cache_bytes = (
            sequence.first_logprobs,
            footprint.keep,
            peak,
        )
        return Completion(
            request=request,
            prompt=prompt,
            answer=answer,
            footprint=footprint,
            seconds=dict(running.seconds),
            nll=sequence.nll / len(sequence.tokens) if is_fed else None,
            kl=None if follower is None else follower.divergence / len(follower.tokens),
            top1=None if follower is None else follower.agreements / len(follower.tokens),
            caches=running.caches,
        )


def _source(cache: CompressedCache) -> tuple:
    """Equal for caches that give the same answers."""
    return cache.shared, cache.member, id(cache.evictor)


def _sequence(
    cache: CompressedCache, question: tuple[int, ...], n_new: int, leader: Sequence | None = None, **options: Any
) -> Sequence:
    evictor = None if cache.evictor is None else cache.evictor.fork()
    return Sequence(cache.shared, cache.member, list(question), n_new, evictor, leader, **options)
