"""The one loop."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch

from draftwood.spec.accounting import count_tokens, note_conditions, time_forward
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import RequestError
from draftwood.spec.outputs import Output, Step, StepStats
from draftwood.spec.runners.base import Result, Runner, RunnerOutput, timed
from draftwood.spec.sampling.grammar import Grammars
from draftwood.spec.sampling.thinking import Reasoning
from draftwood.spec.scheduling.page_pool import PagePool
from draftwood.spec.scheduling.request import ModelInfo, Request
from draftwood.spec.scheduling.scheduler import Plan, Scheduler
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.spec.scheduling.state_pool import StatePool
from draftwood.spec.speculation.draft_model import DraftModel
from draftwood.verify_kernels.interface import KVCache


class Engine:
    def __init__(self, config: EngineConfig, info: ModelInfo, runner: Runner, draft: DraftModel | None = None) -> None:
        self.config, self.info, self.runner, self.draft = config, info, runner, draft
        self.model, self.drafter_set = runner.model, runner.controller.drafter_set
        self.observers = self.drafter_set.observers
        model = self.model
        self.pool = (
            StatePool(info.kv_pages, model.state_slots, model.copy_state)
            if model.recurrences
            else PagePool(info.kv_pages)
        )
        device = self.model.kernels.device.type
        self.scheduler = Scheduler(config, self.pool, runner.controller.costs, device, self.drafter_set.release)
        self.grammars = Grammars(self.model.checkpoint)
        self.sequences: dict[str, Sequence] = {}
        self.started: deque[tuple[Plan, Callable[[], RunnerOutput]]] = deque()  # the oldest first

    @property
    def caches(self) -> list[KVCache]:
        """Everything kept under the pool's page numbers."""
        return [*self.model.caches, *([self.draft.cache] if self.draft and self.draft.cache else [])]

    @property
    def idle(self) -> bool:
        return not (self.sequences or self.started)

    def add(self, request: Request) -> None:
        self.info.check(request)
        if request.id in self.sequences:
            raise RequestError("a request with this id is already running", "id")
        grammar = self.grammars.start(request.grammar, request.grammar_prefix) if request.grammar else None
        budget = request.thinking_budget
        reasoning = Reasoning(budget, self.model.checkpoint.tokenizer.token_bytes) if budget else None
        sequence = Sequence(request, self.info, grammar, reasoning)
        if len(sequence.tokens) > self.info.max_model_len:
            raise RequestError("the resumed output is longer than the context", "prompt")
        self.sequences[request.id] = sequence
        self.scheduler.add(sequence)

    @property
    def in_flight(self) -> set[Sequence]:
        return {sequence for plan, _ in self.started for sequence in plan.sequences}

    def abort(self, request_id: str) -> None:
        """Forget a request, and free its pages as soon as no step uses them. One that has finished is ignored."""
        if sequence := self.sequences.pop(request_id, None):
            sequence.ended = True
            if sequence not in self.in_flight:
                self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> Step:
        """Start as many steps as the runner can have in flight, and finish the oldest."""
        stats, most = StepStats(), self.runner.max_in_flight
        while len(self.started) < most or (len(self.started) == most and self.runner.plans_ahead()):
            with timed(stats.stage_s, "plan"):
                after = self.started[-1][0] if len(self.started) == most else None
                plan = self.scheduler.plan(self.in_flight, most, len(self.started), after)
            stats.preempted += plan.preempted
            if not (plan.decoding or plan.chunks):
                break
            self.started.append((plan, self.runner.execute(plan)))
        outputs = self.finish(*self.started.popleft(), stats) if self.started else []
        stats.plain_s += sum(stats.stage_s.values())
        stats.running, stats.waiting = len(self.scheduler.running), len(self.scheduler.waiting)
        stats.used_pages = self.pool.size - self.pool.free
        stats.dropped, self.drafter_set.dropped = self.drafter_set.dropped, []
        return Step(outputs, stats)

    def finish(self, plan: Plan, wait: Callable[[], RunnerOutput], stats: StepStats) -> list[Output]:
        ran, controller = wait(), self.runner.controller
        stats.stage_s |= ran.stage_s
        with timed(stats.stage_s, "draft"):
            self.drafter_set.commit([result.commit for result in ran.results], ran.aux_states)
        with timed(stats.stage_s, "commit"):
            paths = [result.path for result in ran.results if result.path]
            controller.learn(paths)
            count_tokens(stats, paths, plan.chunks)
            note_conditions(stats, controller.costs, paths)
            saved_s = time_forward(controller.costs, ran, paths, plan.chunks)
            for path in paths:
                path[0].tree.dispose()
            outputs = self.commit(plan, ran.results)
        if self.drafter_set.drafters:  # the host and the device draft at the same time
            saved_s -= max(stats.stage_s["draft"], ran.device_draft_s)
        stats.plain_s = saved_s
        return outputs

    def commit(self, plan: Plan, results: list[Result]) -> list[Output]:
        outputs, in_flight = [], self.in_flight
        for (sequence, _, rows), output, _ in results:
            self.scheduler.advance(sequence, len(rows), sequence in in_flight)
            if output and self.sequences.get(output.request_id) is sequence:  # or it was aborted in flight
                outputs.append(output)
                if output.finish:
                    self.sequences.pop(output.request_id).ended = True
        for sequence in plan.sequences:
            if sequence.ended and sequence not in in_flight:
                self.scheduler.remove(sequence)
        return outputs

    def run(self, requests: Iterable[Request]) -> Iterator[Output]:
        """Each request's whole output, as it finishes. Requests are read only as there is room for them."""
        unread, outputs = iter(requests), dict[str, Output]()
        try:
            while True:
                while len(outputs) < 2 * self.config.max_num_seqs and (request := next(unread, None)):
                    self.add(request)
                    outputs[request.id] = Output(request.id)
                if not (outputs or self.started):
                    return
                for output in self.step().outputs:
                    outputs[output.request_id].extend(output)
                    if output.finish:
                        yield outputs.pop(output.request_id)
        finally:
            for request_id in outputs:
                self.abort(request_id)
