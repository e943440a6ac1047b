"""A route's format with no server around it, and an engine that writes the tokens it is given."""

from draftwood.server.protocol.bodies import ChatBody, CompletionBody
from draftwood.server.protocol.chat import ChatFormat
from draftwood.server.protocol.completions import CompletionFormat
from draftwood.server.protocol.input_processor import InputProcessor
from draftwood.server.protocol.json_body import convert
from draftwood.spec.outputs import Logprobs, Output
from draftwood.spec.scheduling.request import ModelInfo


def processor_for(tokenizer, max_model_len=512):
    eos = frozenset({tokenizer.hf.eos_token_id})
    sizes = {"vocab_size": len(tokenizer.hf), "max_model_len": max_model_len, "kv_pages": 100, "page_tokens": 16}
    return InputProcessor(tokenizer, ModelInfo(**sizes, eos_tokens=eos, sampling_defaults={}, backend="", draft=""))


def translate(processor, **body):
    if "messages" in body:
        return ChatFormat(convert(body, ChatBody), processor, "")
    return CompletionFormat(convert(body, CompletionBody), processor, "")


def answer(processor, tokens, step=None, **body):
    """The first choice of the reply. With `step`, its parts in a stream of that many tokens a step."""
    reply, parts = translate(processor, **body), []
    [choice] = reply.choices
    for start in range(0, len(tokens), step or len(tokens)):
        output = Output("", tokens=(new := tokens[start : start + (step or len(tokens))]))
        output.sources, output.logprobs = ["target"] * len(new), [Logprobs(-1.0, [(token, -1.0)]) for token in new]
        output.prompt_logprobs = [Logprobs(-2.0, [(token, -2.0)]) for token in choice.request.prompt[1:]]
        output.finish = "stop" if start + len(new) == len(tokens) else None
        progress = choice.read(output)
        parts += reply.frame_choices(progress) if step else []
        if progress.finish:
            break
    return parts if step else reply.whole()["choices"][0]
