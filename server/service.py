"""The state that routes share, and admission: which requests get in, and until when."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

from draftwood.server.call import Call
from draftwood.server.draft_control import DraftControl
from draftwood.server.engine_client.backend import Backend
from draftwood.server.health import Health, unavailable
from draftwood.server.http.connections import BodyBudget
from draftwood.server.http.context import RequestContext
from draftwood.server.preparation import Workers
from draftwood.server.protocol.api_dialect import BodyRoute
from draftwood.server.protocol.bodies import Body, Generation
from draftwood.server.protocol.choice import Choice
from draftwood.server.protocol.errors import CLIENT_LEFT, ApiError
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.server.settings import CaptureTraffic, ServerConfig
from draftwood.server.telemetry.dashboard.monitor import Monitor
from draftwood.server.telemetry.lora_metrics import LoraMetrics
from draftwood.server.telemetry.metrics import Metrics, Timings
from draftwood.spec.outputs import StepStats
from draftwood.spec.scheduling.request import ModelInfo
from draftwood.training.learning.host import LearningHost

T = TypeVar("T")

MIN_PREPARING = 16  # requests that may be in preparation, however short the queue is


class Service:
    def __init__(
        self,
        config: ServerConfig,
        backend: Backend,
        capture: CaptureTraffic | None = None,
        learning: LearningHost | None = None,
    ) -> None:
        self.config, self.backend, self._capture = config, backend, capture
        self.started = int(time.time())
        self.health = Health(backend, self._count_admitted)
        self.metrics = Metrics(config.served_model_name[0], self._count_admitted)
        if loras := [module.name for module in config.lora_modules]:
            most = config.max_loras or len(loras)
            self.metrics.loras = LoraMetrics(config.served_model_name[0], loras, most, self._unfinished)
        self.monitor = Monitor(model=config.served_model_name[0], wandb_project=config.wandb, advisor=config.advisor)
        self.drafts = DraftControl(backend, self.metrics, self.monitor, learning)
        self.bodies = BodyBudget()
        self._processor: InputProcessor | None = None
        self._lora_processors: dict[str, InputProcessor] = {}
        self._calls: set[Call] = set()
        self._unadmitted: set[RequestContext] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self._preparing, self._coding = Workers(), Workers()

    def open(self, processor: InputProcessor) -> None:
        self._lora_processors = {
            name: processor.for_lora(name, self.config.sampling_defaults) for name in processor.info.loras
        }
        self._processor, self.health.loaded = processor, True

    def on_ready(self, info: ModelInfo) -> None:
        self.health.note_progress()
        self.metrics.on_ready(info)
        self.monitor.start(info)
        self.drafts.on_ready(info)
        self._publish_load()

    def on_step(self, stats: StepStats) -> None:
        self.health.note_progress()
        self.metrics.on_step(stats)
        self.monitor.on_step(stats)
        asyncio.get_running_loop().call_soon(self._publish_load)  # once the step's outputs have been delivered

    @property
    def processor(self) -> InputProcessor:
        if self._processor is None:
            raise unavailable("loading")
        return self._processor

    def check_room(self, choices: int = 1) -> None:
        """An idle server takes any one request, or a large batch could never get in."""
        self.health.check()
        admitted = self._count_admitted()
        if admitted and admitted + choices > self.config.places:
            raise queue_full()

    def name_for(self, model: str | None) -> str:
        names = self.config.model_names
        if model and model not in names:
            message = f"That model does not exist. This server has: {', '.join(names)}."
            raise ApiError(404, message, "model", "model_not_found")
        return model or names[0]

    def processor_for(self, model: str | None) -> InputProcessor:
        """A request's `model` is only ever looked up among the names that the server was started with."""
        return self._lora_processors.get(self.name_for(model)) or self.processor

    def bind(self, route: BodyRoute, body: Body) -> Callable[[], Any]:
        """The route's work for this body, to give to `prepare`. HTTP requests and a batch's rows both start here."""
        return partial(route.handler, body, self.processor_for(body.model), self.name_for(body.model))

    @asynccontextmanager
    async def before_admission(self, context: RequestContext) -> AsyncIterator[None]:
        """Around each wait of a request that is not in the engine yet. It raises why the request ended meanwhile."""
        self._unadmitted.add(context)
        try:
            with self._deadline(context, context.interrupt):
                async with context.interruptible():
                    yield
        finally:
            self._unadmitted.remove(context)

    async def prepare(self, work: Callable[[], T], size_bytes: int = 0, slow: bool = False) -> T:
        """Templates, tokens and grammars. Bodies that wait for a thread hold memory, so their queue has a bound."""
        if self._preparing.jobs >= max(self.config.places, MIN_PREPARING):
            raise queue_full()
        return await self._preparing.run(work, size_bytes, slow)

    async def off_loop(self, work: Callable[[], T], size_bytes: int = 0) -> T:
        """Decoding and encoding JSON, which never queue behind preparation."""
        return await self._coding.run(work, size_bytes)

    @contextmanager
    def admit(self, choices: list[Choice], body: Generation, context: RequestContext) -> Iterator[Call]:
        """However the block is left, the engine holds nothing of this call afterwards."""
        self.check_room(len(choices))
        if not self._count_admitted():
            self.health.note_progress()
        call = Call(self.backend, self.metrics, choices, body.stream, context.start_s)
        self._calls.add(call)
        self._idle.clear()
        self._publish_load()
        context.timeout_s = body.timeout
        try:
            with self._deadline(context, call.fail):
                yield call
        finally:
            call.fail(ApiError(CLIENT_LEFT, "The client left."))
            self._calls.remove(call)
            self._publish_load()
            if not self._calls:
                self._idle.set()
            context.timings = call.timings()
            if call.error:
                context.status = call.error.status
            else:
                self._record(call, context.timings)

    async def drain(self) -> None:
        """Refuse new requests, and wait for the others, up to the deadline."""
        self._stop_admitting()
        try:
            await asyncio.wait_for(self._idle.wait(), self.config.drain_timeout_s)
        except TimeoutError:
            self.fail_all()

    def fail_all(self) -> None:
        self._stop_admitting()
        for call in self._calls:
            call.fail(ApiError(503, "The server shut down before this response was complete.", code="draining"))

    def _stop_admitting(self) -> None:
        self.health.draining = True
        for context in self._unadmitted:
            context.interrupt(unavailable("draining"))

    @contextmanager
    def _deadline(self, context: RequestContext, on_late: Callable[[ApiError], None]) -> Iterator[None]:
        if not (limit_s := min(filter(None, (context.timeout_s, self.config.request_timeout_s)), default=None)):
            yield
            return
        late = ApiError(408, f"The request passed its deadline of {limit_s:g} s.", "timeout", "deadline_exceeded")
        timer = asyncio.get_running_loop().call_later(context.start_s + limit_s - time.monotonic(), on_late, late)
        try:
            yield
        finally:
            timer.cancel()

    def _count_admitted(self) -> int:
        return sum(len(call.unfinished) for call in self._calls)

    def _unfinished(self) -> list[Choice]:
        return [choice for call in self._calls for choice in call.unfinished]

    def _publish_load(self) -> None:
        self.monitor.on_load(self.metrics.load())
        self.drafts.set_busy(bool(self._calls))

    def _record(self, call: Call, timings: Timings) -> None:
        self.metrics.on_request(timings, call.choices)
        self.monitor.on_request(timings.first_token_s or 0.0, timings.token_s, timings.queue_s)
        for choice in call.choices:
            if self._capture and choice.request.cache_salt is None:  # a salt marks its text as private
                self._capture(choice.request.prompt, choice.tokens, choice.request.lora)


def queue_full() -> ApiError:
    return ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
