"""The one loop."""

from collections.abc import Iterable, Iterator

import torch

from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import RequestError
from draftwood.spec.outputs import Output, Step, StepStats
from draftwood.spec.runners.eager import Runner, Stopwatch
from draftwood.spec.sampling.grammar import Grammars
from draftwood.spec.scheduling.page_pool import PagePool
from draftwood.spec.scheduling.request import ModelInfo, Request
from draftwood.spec.scheduling.scheduler import Scheduler
from draftwood.spec.scheduling.sequence import Sequence
from draftwood.verify_kernels.interface import KVCache


class Engine:
    def __init__(self, config: EngineConfig, info: ModelInfo, runner: Runner) -> None:
        self.config, self.info, self.runner = config, info, runner
        self.model, self.observers = runner.model, runner.drafter_set.observers
        self.pool = PagePool(info.kv_pages)
        device = runner.kernels.device.type
        self.scheduler = Scheduler(config, self.pool, runner.controller.costs, device, runner.drafter_set.release)
        self.grammars = Grammars(self.model.checkpoint)
        self.sequences: dict[str, Sequence] = {}
        self.caches: list[KVCache] = []  # everything kept under the pool's page numbers: the target's, then drafters'

    @property
    def idle(self) -> bool:
        return not self.sequences

    def add(self, request: Request) -> None:
        self.info.check(request)
        if request.id in self.sequences:
            raise RequestError("a request with this id is already running", "id")
        sequence = Sequence(request, self.info, self.grammars.start(request.grammar) if request.grammar else None)
        if len(sequence.tokens) > self.info.max_model_len:
            raise RequestError("the resumed answer is longer than the context", "prompt")
        self.sequences[request.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, request_id: str) -> None:
        """Forget a request and free its pages. One that has already finished is ignored."""
        if sequence := self.sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> Step:
        stats = StepStats()
        watch = Stopwatch(stats.stage_s)
        plan = self.scheduler.plan()
        watch.lap("plan")
        results = self.runner.run(plan, stats, watch) if plan.decoding or plan.chunks else []
        for sequence, computed, output in results:
            self.scheduler.advance(sequence, computed)
            if output and output.finish:
                self.abort(output.request_id)
        watch.lap("commit")
        stats.running, stats.waiting = len(self.scheduler.running), len(self.scheduler.waiting)
        stats.used_pages, stats.preempted = self.pool.size - self.pool.free, plan.preempted
        stats.dropped, self.runner.drafter_set.dropped = self.runner.drafter_set.dropped, []
        return Step([result.output for result in results if result.output], stats)

    def run(self, requests: Iterable[Request]) -> Iterator[Output]:
        """Each request's whole output, as it finishes. Requests are read only as there is room for them."""
        unread, answers = iter(requests), dict[str, Output]()
        try:
            while True:
                while len(answers) < 2 * self.config.max_num_seqs and (request := next(unread, None)):
                    self.add(request)
                    answers[request.id] = Output(request.id)
                if not answers:
                    return
                for output in self.step().outputs:
                    answers[output.request_id].extend(output)
                    if output.finish:
                        yield answers.pop(output.request_id)
        finally:
            for request_id in answers:
                self.abort(request_id)
