"""The soak's clients. Every request is greedy or seeded, so each has one right answer."""

import asyncio
import json
import random
import time
import uuid
from collections import Counter

import aiohttp

PROMPTS = [
    "Write a Python function that reverses a linked list.",
    "Explain to a child why the sky is blue.",
    "List five rivers, each with its country and an emoji.",
    "Translate into Japanese: The train leaves at noon, and the ferry an hour later.",
    "A farmer has 17 sheep and buys 3 dozen more. How many has she now? Show your work.",
    "Summarise this: " + "The harbour froze in January, so the boats stayed in and the crews mended nets. " * 10,
]
TOWN = {"type": "object", "properties": {"town": {"type": "string"}, "about": {"type": "string"}}, "required": ["town"]}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 0.7, "seed": 2, "stop": ["\n\n\n", "the end."], "frequency_penalty": 0.3},
    {"temperature": 0, "response_format": {"type": "json_schema", "json_schema": {"name": "town", "schema": TOWN}}},
]
QUESTIONS = [
    {"messages": [{"role": "user", "content": prompt}], "max_tokens": 48, **settings}
    for prompt in PROMPTS
    for settings in SETTINGS
]
BAD_BODIES = [
    b"",
    b'{"messages": [{"role": "user", "con',
    b"\xff\xfe{}",
    b"[" * 5000,
    b'{"messages": "hello"}',
    json.dumps(QUESTIONS[0] | {"temperature": "nan"}).encode(),
    json.dumps(QUESTIONS[0] | {"logit_bias": {"99999999": 1}}).encode(),
    json.dumps(QUESTIONS[0] | {"response_format": {"type": "json_schema", "json_schema": {"schema": 1}}}).encode(),
]
PATH = "/v1/chat/completions"


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, model: str):
        self.session, self.model, self.rng = session, model, random.Random(0)
        self.answers = {}  # by question: (text, finish reason, tokens), as first given
        self.finished = []  # (time, tokens) of each right answer
        self.outcomes, self.faults = Counter(), Counter()
        self.longest_pause_s = 0.0  # between two parts of a stream

    async def ask(self, question: int | None = None, stream: bool = False) -> None:
        question = self.rng.randrange(len(QUESTIONS)) if question is None else question
        stream = (
            {"stream": True, "stream_options": {"include_usage": True}} if stream or self.rng.random() < 0.7 else {}
        )
        # With a salt of its own, no request is made cheap by an earlier one's prefix.
        body = QUESTIONS[question] | stream | {"model": self.model, "cache_salt": uuid.uuid4().hex}
        try:
            async with self.session.post(PATH, json=body) as response:
                if response.status in (429, 503):
                    self.outcomes[f"refused with {response.status}"] += 1
                    return
                response.raise_for_status()
                answer = _streamed(await self._read(response)) if stream else _whole(await response.json())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            self.faults[f"a request failed: {type(error).__name__} {str(error)[:100]}"] += 1
            return
        if self.answers.setdefault(question, answer) != answer:
            self.faults[f"question {question} got another answer"] += 1
            return
        self.outcomes["answered"] += 1
        self.finished.append((time.monotonic(), answer[2]))

    async def hang_up(self, within_s: float) -> None:
        """Leave at a random moment: in the queue, in prefill or in mid-answer."""
        try:
            await asyncio.wait_for(self.ask(), self.rng.uniform(0, within_s))
        except TimeoutError:
            self.outcomes["hung up"] += 1

    async def send_bad_body(self) -> None:
        body = self.rng.choice(BAD_BODIES).replace(b'{"messages"', b'{"model": "%s", "messages"' % self.model.encode())
        try:
            async with self.session.post(PATH, data=body, headers={"Content-Type": "application/json"}) as response:
                tally = self.outcomes if response.status in (400, 429, 503) else self.faults
                tally[f"bad body got {response.status}"] += 1
        except (aiohttp.ClientError, TimeoutError) as error:
            self.faults[f"a bad body got no reply: {type(error).__name__}"] += 1

    async def _read(self, response: aiohttp.ClientResponse) -> str:
        parts, last = [], None
        async for part in response.content.iter_any():
            now = time.monotonic()
            self.longest_pause_s, last = max(self.longest_pause_s, now - (last or now)), now
            parts.append(part)
        return b"".join(parts).decode()

    def goodput(self, start: float, end: float) -> float:
        """Tokens a second, of right answers that ended in that time."""
        return sum(tokens for at, tokens in self.finished if start <= at < end) / (end - start)


def _whole(body: dict) -> tuple[str, str, int]:
    (choice,) = body["choices"]
    return choice["message"]["content"] or "", choice["finish_reason"], body["usage"]["completion_tokens"]


def _streamed(text: str) -> tuple[str, str, int]:
    *events, done = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    frames = [json.loads(event) for event in events]
    if done != "[DONE]" or any("error" in frame for frame in frames):
        raise ValueError(f"the stream ended with {[*events, done][-2:]}")
    choices = [choice for frame in frames for choice in frame["choices"]]
    content = "".join(choice["delta"].get("content") or "" for choice in choices)
    return content, choices[-1]["finish_reason"], frames[-1]["usage"]["completion_tokens"]
