"""An OpenAI-compatible server in a thread, where a token is half a word and faults come on request."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web

TEMPLATE_TOKENS = 10
CONTEXT_TOKENS = 1000


class Mock:
    def __init__(self):
        self.bodies, self.open, self.most_open = [], 0, 0
        self.gather = 1  # answers are held until this many requests have been open at once
        self.key = None
        self.url = ""

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.Response(status=401)
        return web.json_response({"data": [{"id": "mock", "max_model_len": CONTEXT_TOKENS}]})

    async def answer(self, request):
        self.bodies.append(body := await request.json())
        fault = body.get("fault")
        if fault == "busy":
            return web.json_response({"error": {"message": "the queue is full"}}, status=429)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        while self.most_open < self.gather:
            await asyncio.sleep(0.01)
        text = body.get("prompt") or body["messages"][-1]["content"]
        words = text if isinstance(text, list) else text.split()
        piece = {"text": "a\u2028b"} if "prompt" in body else {"delta": {"content": "a\u2028b"}}
        usage = {"prompt_tokens": TEMPLATE_TOKENS + 2 * len(words), "completion_tokens": body["max_tokens"]}
        frames = [{"choices": [{"delta": {"role": "assistant"}}]}, {"choices": [piece]}, {"choices": [piece]}]
        ending = [{"choices": [{"delta": {}, "finish_reason": "length"}]}, {"choices": [], "usage": usage}]
        frames += {"cut": [], "error": [{"error": {"message": "no"}}], "odd": [7], "mute": ending[:1]}.get(
            fault, ending
        )
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for frame in frames:
            await response.write(f": ping\r\n\r\ndata: {json.dumps(frame, ensure_ascii=False)}\r\n\r\n".encode())
        self.open -= 1
        return response


@contextmanager
def mock_server():
    mock, app, loop = Mock(), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/v1/models", mock.models)
    app.router.add_post("/v1/chat/completions", mock.answer)
    app.router.add_post("/v1/completions", mock.answer)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
