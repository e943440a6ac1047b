"""Which sequences run in the next step, on which pages, and how many of their prompt tokens."""

import time
from bisect import bisect, bisect_left, insort
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from draftwood.spec.config import EngineConfig
from draftwood.spec.scheduling.costs import StepCosts
from draftwood.spec.scheduling.page_pool import PagePool, pages_for
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.verify_kernels.batch import MAX_TREE_ROWS, PAGE_TOKENS

# Sequences are served in order of a due time. Each handicap is finite, so nobody starves.
PRIORITY_S = 5.0  # for each level of priority
PROMPT_TOKEN_S = 0.001
MAX_PRIORITY = 20
LOOK_PAST = 8  # waiting sequences that may overtake one that does not fit yet
PATIENCE_S = 30.0  # and for how long past its due time
LORA_PATIENCE_S = 2.0  # the same for other adapters, past one that waits because of `max_loras`
STALL = 5.0  # unless a limit is set, prompts may make a step this many times longer for running streams
STALL_FLOOR_S = 0.15
STAGED_CHUNK = 2.0  # in a pipeline, a prompt's chunk takes this many times as long as one row
LEAST_CHUNK = 4  # prompts make progress under any limit
DEFAULT_STEP_ROWS = {"cpu": 384, "cuda": 4096}


class Chunk(NamedTuple):
    sequence: Sequence
    size: int  # how many of its pending tokens


@dataclass
class Plan:
    """Each sequence has a slot to spare after its rows, where a drafter may keep what it knows of the next token."""

    decoding: dict[Sequence, int] = field(default_factory=dict)  # and the most rows that its tree may have
    chunks: list[Chunk] = field(default_factory=list)
    preempted: int = 0
    ahead: frozenset[Sequence] = frozenset()  # those of `decoding` that are still in the step before

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.decoding, *(chunk.sequence for chunk in self.chunks)]

    @property
    def prompt_rows(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


def due_s(sequence: Sequence) -> float:
    priority = min(max(sequence.request.priority, -MAX_PRIORITY), MAX_PRIORITY)
    return sequence.arrived_s + priority * PRIORITY_S + len(sequence.request.prompt) * PROMPT_TOKEN_S


class Scheduler:
    def __init__(
        self, config: EngineConfig, pool: PagePool, costs: StepCosts, device: str, release: Callable[[Sequence], None]
    ) -> None:
        self.config, self.pool, self.costs, self.release = config, pool, costs, release
        self.step_rows = config.max_step_rows or DEFAULT_STEP_ROWS[device]
        self.most_sequences = min(config.max_num_seqs, pool.most_sequences, pool.most_tree_rows)
        self.waiting: list[Sequence] = []  # both in order of due time
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=due_s)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.release(sequence)
        self.pool.shrink(sequence, 0)

    def plan(
        self, in_flight: Collection[Sequence] = (), groups: int = 1, started: int = 0, after: Plan | None = None
    ) -> Plan:
        """The running sequences take turns in that many groups, of which `started` are in flight and left alone.

        `after` is a step in flight to plan ahead of. Its trees go on in this step, from wherever their walks will end.
        """
        ahead = {s: rows for s, rows in after.decoding.items() if s.wanted > 1 and not s.ended} if after else {}

        def ready() -> list[Sequence]:
            return [sequence for sequence in self.running if sequence in ahead or sequence not in in_flight]

        # Where pages are short, the steps in flight must end first. They give back the pages that their trees took.
        if in_flight and not all(self.make_room_for(sequence, ahead.get(sequence, 0)) for sequence in ready()):
            return Plan()
        plan = Plan(preempted=0 if in_flight else self.make_room(), ahead=frozenset(ahead))
        if not plan.preempted:
            self.admit()
        if ahead and self.waiting and len(self.running) < self.most_sequences:
            return Plan()
        group, chunk_rows = self.next_group(ready(), groups, started)
        prompts = []
        for sequence in group:
            if sequence.decoding:
                plan.decoding[sequence] = self.lend_rows(sequence, sequence.computed + ahead.get(sequence, 0))
            else:
                self.share_prefix(sequence, self.pool.known_pages(sequence))  # a twin may have got further meanwhile
                prompts.append(sequence)
        if prompts:
            plan.chunks = self.cut(prompts, min(self.prompt_budget(prompts, list(plan.decoding)), chunk_rows))
        return plan

    def next_group(self, ready: list[Sequence], groups: int, started: int) -> tuple[list[Sequence], int]:
        """Which of these go in the next step, and the most rows for their prompts.

        A pipeline runs at the pace of its longest step. So the groups get about equal rows, and prompts go in chunks
        that are only just large enough to be efficient.
        """
        if groups == 1 or len(self.running) == 1:
            return ready, self.step_rows
        limit_s = STAGED_CHUNK * self.costs.seconds(1)
        most = max(bisect(range(self.step_rows), limit_s, key=self.costs.seconds), LEAST_CHUNK)
        rows = {sequence: min(sequence.pending, most) for sequence in self.running}
        share = min(sum(rows.values()) / groups, sum(map(rows.__getitem__, ready)) / max(groups - started, 1))
        ready = sorted(ready, key=lambda sequence: sequence.decoding)  # decoding rows come last, to even it out
        group = ready[: bisect_left(list(accumulate(map(rows.__getitem__, ready))), share) + 1]
        return group, sum(rows[sequence] for sequence in group if not sequence.decoding)

    def advance(self, sequence: Sequence, count: int, in_flight: bool = False) -> None:
        """That many more tokens have their keys in place. The tree's spare pages go back, unless a step uses them."""
        sequence.computed += count
        self.pool.publish(sequence, sequence.computed - count)
        if not in_flight:
            self.pool.shrink(sequence, pages_for(len(sequence.tokens) + 1))

    def make_room(self) -> int:
        """Give each running sequence pages for its tokens, sending the last in line back to wait if need be."""
        preempted = 0
        for sequence in self.running:  # the list shrinks from its end meanwhile
            while sequence.pages and not self.make_room_for(sequence):
                last = self.running[-1]
                self.remove(last)
                last.computed = 0
                self.add(last)
                preempted += 1
        return preempted

    def make_room_for(self, sequence: Sequence, unseen: int = 0) -> bool:
        return self.pool.grow(sequence, pages_for(len(sequence.tokens) + unseen + 1))

    def admit(self) -> None:
        at, reach, now_s = 0, LOOK_PAST, time.monotonic()
        loras, loras_wait = {sequence.lora_id for sequence in self.running}, False
        while at < min(len(self.waiting), reach) and len(self.running) < self.most_sequences:
            sequence = self.waiting[at]
            if sequence.lora_id and (loras_wait or not self.may_share_a_step(loras | {sequence.lora_id})):
                loras_wait |= now_s > due_s(sequence) + LORA_PATIENCE_S
                at, reach = at + 1, reach + 1
                continue
            known, pages = self.pool.known_pages(sequence), pages_for(len(sequence.tokens) + 1)
            taken = pages - sum(self.pool.holders[page] > 0 for page in known)
            if taken + len(self.running) > self.pool.free:  # leave each running sequence a page to grow into
                if now_s > due_s(sequence) + PATIENCE_S:
                    return
                at += 1
                continue
            if sequence.started_s is None:
                sequence.started_s = now_s
            self.share_prefix(sequence, known)
            self.pool.grow(sequence, pages)
            insort(self.running, self.waiting.pop(at), key=due_s)
            loras.add(sequence.lora_id)

    def may_share_a_step(self, lora_ids: set[int]) -> bool:
        return self.config.max_loras is None or len(lora_ids - {0}) <= self.config.max_loras

    def share_prefix(self, sequence: Sequence, pages: list[int]) -> None:
        if pages:
            before = sequence.computed
            self.pool.share(sequence, pages)
            if not sequence.sampler.output:
                sequence.cached_tokens = min(sequence.cached_tokens + sequence.computed - before, sequence.computed)

    def lend_rows(self, sequence: Sequence, root: int) -> int:
        """Trees use pages that nobody needs, so they never cause a preemption. The root is at `root` or before."""
        wanted = pages_for(root + MAX_TREE_ROWS + 1)
        self.pool.grow(sequence, min(wanted, len(sequence.pages) + self.pool.free))
        share = self.pool.most_tree_rows // len(self.running)
        return min(MAX_TREE_ROWS, share, len(sequence.pages) * PAGE_TOKENS - root - 1)

    def prompt_budget(self, prompts: list[Sequence], decoding: list[Sequence]) -> int:
        """The most prompt rows that keep the step short enough for the running streams."""
        if not decoding:
            return self.step_rows
        keys, prompt_keys = sum(s.computed for s in decoding), max(s.computed for s in prompts)
        if self.config.max_token_latency_ms:
            limit_s = 0.85 * self.config.max_token_latency_ms / 1000  # drafting and sampling take the rest
        else:
            limit_s = max(STALL * self.costs.seconds(len(decoding), keys, keys), STALL_FLOOR_S)
        rows = self.step_rows
        while rows > LEAST_CHUNK:
            row_keys = keys + rows * (prompt_keys + rows // 2)
            if self.costs.seconds(len(decoding) + rows, keys + prompt_keys, row_keys) <= limit_s:
                break
            rows = max(rows * 7 // 8, LEAST_CHUNK)
        return rows

    def cut(self, prompts: list[Sequence], budget: int) -> list[Chunk]:
        """Half the rows go to the first in line and the rest to the shortest, so a long prompt blocks nobody."""
        limits = {sequence: self.pool.chunk_limit(sequence) for sequence in prompts}
        counts = {prompts[0]: min(limits[prompts[0]], budget // 2)}
        budget -= counts[prompts[0]]
        for sequence in sorted(prompts, key=lambda s: s.pending - counts.get(s, 0)):
            more = min(limits[sequence] - counts.get(sequence, 0), budget)
            counts[sequence], budget = counts.get(sequence, 0) + more, budget - more
        return [Chunk(sequence, count) for sequence, count in counts.items() if count]
