"""/v1/chat/completions."""

from draftwood.server.protocol.base import Json, OpenAIFormat
from draftwood.server.protocol.bodies import ChatBody
from draftwood.server.protocol.choice import Choice, Progress
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.server.protocol.logprobs import chat_logprobs, prompt_logprobs
from draftwood.server.tools import Delta
from draftwood.spec.errors import RequestError


class ChatFormat(OpenAIFormat[ChatBody]):
    id_prefix, whole_object, frame_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def translate(self, processor: InputProcessor) -> list[Choice]:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.max_tokens == 0:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        text = processor.render(body)
        reply = processor.dialect.reply(
            text,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=body.response_format,
        )
        self._parsers = [reply.parser() for _ in range(body.n)]
        return processor.choices(
            body,
            [processor.encode(text, "messages")],
            n=body.n,
            chat=True,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
            grammar=reply.grammar,
        )

    def whole(self) -> Json:
        return super().whole() | self._prompt_logprobs(self.totals[0])

    def frames(self, progress: Progress) -> list[Json]:
        frames = super().frames(progress)
        if progress.first and progress.index == 0:
            frames[0] |= self._prompt_logprobs(progress)
        return frames

    def whole_choice(self, total: Progress) -> Json:
        message: Json = {"role": "assistant", "content": None, "refusal": None} | as_openai(self._parse(total))
        for call in message.get("tool_calls") or ():
            del call["index"]
        if "tool_calls" not in message:
            message["content"] = message["content"] or ""
        logprobs, finish = self._logprobs(total), self._finish(total)
        return {"index": total.index, "message": message, "logprobs": logprobs, "finish_reason": finish}

    def frame_choices(self, progress: Progress) -> list[Json]:
        delta, logprobs, choices = as_openai(self._parse(progress)), self._logprobs(progress), []
        if progress.first:  # with the first token: an earlier frame would fake the time to it
            delta = {"role": "assistant", "content": ""} | delta
        if delta or logprobs:
            choices.append({"index": progress.index, "delta": delta, "logprobs": logprobs, "finish_reason": None})
        if finish := self._finish(progress):
            choices.append({"index": progress.index, "delta": {}, "logprobs": None, "finish_reason": finish})
        return choices

    def _parse(self, progress: Progress) -> Delta:
        parser = self._parsers[progress.index]
        delta = parser.feed(progress.text)
        return delta + parser.finish() if progress.finish else delta

    def _finish(self, progress: Progress) -> str | None:
        return "tool_calls" if progress.finish == "stop" and self._parsers[progress.index].called else progress.finish

    def _logprobs(self, progress: Progress) -> Json | None:
        return chat_logprobs(self.choices[progress.index], progress) if self.body.logprobs else None

    def _prompt_logprobs(self, progress: Progress) -> Json:
        count = self.body.prompt_logprobs
        return {} if count is None else {"prompt_logprobs": prompt_logprobs(self.choices[0], progress, count)}


def as_openai(delta: Delta) -> Json:
    fields: Json = {}
    if delta.content:
        fields["content"] = delta.content
    if delta.reasoning:  # clients are split between the two names
        fields["reasoning_content"] = fields["reasoning"] = delta.reasoning
    if delta.calls:
        fields["tool_calls"] = [call.as_openai() for call in delta.calls]
    return fields
