"""Have the engine answer prompts, and record its answers."""

from collections.abc import Iterator
from dataclasses import replace

from draftwood.spec.datasets.conversation import Conversation
from draftwood.spec.engine import Engine
from draftwood.spec.errors import RequestError, UserError
from draftwood.spec.scheduling.request import Request
from draftwood.training.data.jobs import OWN_PROMPT_TOKENS, Jobs
from draftwood.training.data.recorder import MAX_PAGE_BYTES, Recorder
from draftwood.training.data.shards import Example

SHORTEST_CUT_TOKENS = 16


class Capture:
    def __init__(self, engine: Engine, jobs: Jobs, aux_layers: tuple[int, ...]) -> None:
        self.engine, self.jobs = engine, jobs
        self.running: dict[str, int] = {}  # each request's job
        self._asked: dict[str, list[int]] = {}  # the prompts that the target is still writing
        self.recorder = Recorder(aux_layers, len(aux_layers) * engine.model.architecture.hidden_size)
        self._openings: set[tuple[int, ...]] = set()  # that are computed once, and whose states the recorder keeps
        self._recordings = self.recorder.recordings.values()
        engine.observers.append(self.recorder)

    @property
    def has_room(self) -> bool:
        """Whether another job can run to its end without one being preempted and computed again."""
        recipe, info = self.jobs.recipe, self.engine.info
        own = sum(len(each.features) - each.request.max_cached_tokens + info.page_tokens for each in self._recordings)
        tokens = own + sum(map(len, {_opening(each.request) for each in self._recordings}))
        return len(self.running) < recipe.running_requests and tokens < 0.9 * info.kv_pages * info.page_tokens

    @property
    def tokens_under_way(self) -> int:
        return sum(len(recording.labels) for recording in self._recordings)

    @property
    def bytes_under_way(self) -> int:
        """The most that the running jobs will store."""
        recipe = self.jobs.recipe
        unwritten = 2 * OWN_PROMPT_TOKENS + recipe.max_answer_tokens  # with a template around the prompt
        rows = len(self._asked) * unwritten + sum(len(recording.features) for recording in self._recordings)
        return rows * (2 * self.recorder.width + 6 * recipe.label_tokens + 4)

    @property
    def worth_keeping(self) -> list[str]:
        """The running requests that are far enough along to be trained on as they are."""
        return [each.request.id for each in self._recordings if len(each.labels) >= SHORTEST_CUT_TOKENS]

    def start(self, job: int) -> None:
        if job < len(self.jobs.given):
            self._answer(job, self.jobs.given[job])
        else:
            self.engine.add(request := self.jobs.ask(job))
            self.running[request.id], self._asked[request.id] = job, []

    def step(self) -> Iterator[tuple[int, Example]]:
        """Run the engine for one step, and yield the jobs that it finished."""
        for output in self.engine.step().outputs:
            if output.error:
                raise UserError(f"the target failed on a prompt: {output.error}")
            if (name := output.request_id) in self._asked:
                self._asked[name] += output.tokens
                if output.finish:
                    self._answer(job := self.running.pop(name), self.jobs.written(job, self._asked.pop(name)))
            else:
                self.recorder.add_labels(output)
                if output.finish:
                    yield from self._finish(name)

    def stop(self) -> list[tuple[int, Example]]:
        """End every job, and leave the engine idle. Returns what there is of those worth keeping."""
        for name in self.running:
            self.engine.abort(name)
        self.engine.observers.remove(self.recorder)
        return [finished for name in self.worth_keeping for finished in self._finish(name)]

    def _finish(self, name: str) -> Iterator[tuple[int, Example]]:
        job = self.running.pop(name)
        if example := self.recorder.finish(name).example(self.jobs.recipe.label_tokens):
            yield job, example

    def _answer(self, job: int, conversation: Conversation) -> None:
        positions = min(self.jobs.recipe.max_positions, self.engine.info.max_model_len)
        request, answer_start = self.jobs.answer(job, conversation, positions)
        request = self._with_room_for_opening(request)
        try:
            self.engine.add(request)
        except RequestError as error:
            raise UserError(f"{conversation.place}: {error}") from None
        rows = len(request.prompt) + request.max_tokens
        self.recorder.start(request, answer_start, 0, rows, request.max_cached_tokens)
        self.running[request.id] = job

    def _with_room_for_opening(self, request: Request) -> Request:
        """Once the recorder can keep no more openings, a request with a new one computes it for itself."""
        if (opening := _opening(request)) not in self._openings:
            if 2 * self.recorder.width * (len(opening) + sum(map(len, self._openings))) > MAX_PAGE_BYTES:
                return replace(request, max_cached_tokens=0, cache_salt=request.id)
            self._openings.add(opening)
        return request


def _opening(request: Request) -> tuple[int, ...]:
    """What comes before the user's words. SmolLM3's is longer than most questions."""
    return tuple(request.prompt[: request.max_cached_tokens])
