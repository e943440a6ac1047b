"""The tokenizer's routes, as vLLM has them and lm-eval uses them."""

from litestar import get, post
from litestar.types import ASGIApp

from draftwood.server.http.responses import JsonAnswer
from draftwood.server.http.routes.reading import HttpRequest, prepare, read_json, service_of
from draftwood.server.protocol.base import Json
from draftwood.server.protocol.bodies import DetokenizeBody, TokenizeBody, check_prompt_or_messages
from draftwood.server.protocol.expansion import check_chars
from draftwood.server.protocol.logprobs import spell
from draftwood.server.service import Service
from draftwood.spec.errors import RequestError


@post("/tokenize", status_code=200, summary="Turn a prompt or a chat into token ids", opt={"body": TokenizeBody})
async def tokenize(request: HttpRequest) -> ASGIApp:
    service, body = service_of(request), await read_json(request, TokenizeBody)
    return JsonAnswer(service, await prepare(request, body, lambda: to_tokens(service, body)))


@post("/detokenize", status_code=200, summary="Turn token ids into text", opt={"body": DetokenizeBody})
async def detokenize(request: HttpRequest) -> ASGIApp:
    service, body = service_of(request), await read_json(request, DetokenizeBody)
    return JsonAnswer(service, await prepare(request, body, lambda: to_text(service, body)))


@get("/tokenizer_info", summary="The special tokens and the chat template")
async def tokenizer_info(request: HttpRequest) -> Json:
    processor = service_of(request).processor
    hf = processor.tokenizer.hf
    return {name: getattr(hf, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")} | {
        "tokenizer_class": type(hf).__name__,
        "chat_template": processor.tokenizer.chat_template,
        "model_max_length": processor.info.max_model_len,
    }


def to_tokens(service: Service, body: TokenizeBody) -> Json:
    processor = service.processor_for(body.model)
    check_prompt_or_messages(body)
    if body.prompt is None:
        tokens, opening = processor.chat_tokens(body), processor.tokenizer.encode("", bool(body.add_special_tokens))[:1]
        tokens = tokens if tokens[:1] == opening else opening + tokens
    else:
        tokens = processor.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    spelled = [spell(processor.tokenizer, token) for token in tokens] if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": processor.info.max_model_len,
        "tokens": tokens,
        "token_strs": spelled,
    }


def to_text(service: Service, body: DetokenizeBody) -> Json:
    processor = service.processor_for(body.model)
    vocab_size = processor.info.vocab_size
    if max(body.tokens, default=0) >= vocab_size:
        raise RequestError(f"tokens holds a token id outside 0 to {vocab_size - 1}", "tokens")
    check_chars(processor.text_bytes(body.tokens), "tokens", "as text")
    return {"prompt": processor.tokenizer.decode(body.tokens, skip_special_tokens=False)}


HANDLERS = [tokenize, detokenize, tokenizer_info]
