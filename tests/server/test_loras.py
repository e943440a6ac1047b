"""One real server with two adapters, as its clients see it."""

import json
import os
import shutil
import signal

import pytest
from transformers import GenerationConfig

from draftwood import LLM, RequestError
from draftwood.spec.config import EngineConfig
from draftwood.spec.errors import UserError
from draftwood.spec.scheduling.request import Request
from draftwood.spec.text.lora_tokenizers import load_with_loras
from tests.adapters import adapt, lora_modules
from tests.engines import answer, make_engine
from tests.models import CHATML, byte_tokenizer
from tests.server.running import serve, wait_until

CHAT = [{"role": "user", "content": "Which table holds the orders of last week?"}]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    lora_modules(tiny_llama, folder := tmp_path_factory.mktemp("served"), sql={}, chat={"target_modules": ["v_proj"]})
    byte_tokenizer().save_pretrained(folder / "sql")
    own = byte_tokenizer()
    own.chat_template, own.eos_token = f"Be kind.{CHATML}", "<|endoftext|>"
    own.save_pretrained(folder / "chat")
    GenerationConfig(max_new_tokens=3, eos_token_id=7).save_pretrained(folder / "chat")
    return folder


@pytest.fixture(scope="module")
def server(tiny_llama, folder):
    chat = json.dumps({"name": "team/chat", "path": str(folder / "chat"), "base_model_name": "org/base"})
    flags = ["--enable-lora", "--lora-modules", f"sql={folder / 'sql'}", chat, "--max-loras", 2, "--max-lora-rank", 8]
    with serve(tiny_llama, "--served-model-name", "base", *flags, "--capture", folder / "traffic") as server:
        yield server


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_the_list_of_models_names_each_adapter_and_its_parent_but_no_path(server, folder):
    cards = server.http.get("/v1/models")
    assert [(c["id"], c.get("parent")) for c in cards.json()["data"]] == [
        ("base", None),
        ("sql", "base"),
        ("team/chat", "org/base"),
    ]
    assert str(folder) not in cards.text
    assert server.openai.models.retrieve("team/chat").id == "team/chat"


def test_every_route_answers_as_the_adapter_does_when_it_is_the_model(server, folder):
    prompt = post(server, "/tokenize", model="sql", messages=CHAT)["tokens"]
    tokens = answer(make_engine(folder / "sql"), Request(id="", prompt=prompt, max_tokens=8)).tokens
    text = byte_tokenizer().decode(tokens, skip_special_tokens=True)
    chat = server.openai.chat.completions.create(model="sql", messages=CHAT, **GREEDY)
    response = server.openai.responses.create(model="sql", input=CHAT, temperature=0, max_output_tokens=8)
    message = post(server, "/v1/messages", model="sql", messages=CHAT, **GREEDY)
    completion = post(server, "/v1/completions", model="sql", prompt=prompt, **GREEDY)
    assert {chat.model, response.model, message["model"], completion["model"]} == {"sql"}
    texts = chat.choices[0].message.content, response.output_text, message["content"][0]["text"]
    assert {*texts, completion["choices"][0]["text"]} == {text}
    assert post(server, "/generate", model="sql", prompt=prompt, **GREEDY)["text"] == text
    base = server.chat(CHAT, **GREEDY)
    assert (base.model, base.usage.prompt_tokens_details.cached_tokens) == ("base", 0)
    assert base.choices[0].message.content != text

    later = server.openai.responses.create(
        model="team/chat", input="And now?", previous_response_id=response.id, max_output_tokens=2
    )
    assert (later.model, later.usage.input_tokens_details.cached_tokens) == ("team/chat", 0)
    assert server.openai.responses.retrieve(response.id).model == "sql"


def test_python_gives_the_servers_answers(server, tiny_llama, folder):
    modules, names = {"sql": folder / "sql", "team/chat": folder / "chat"}, ["sql", None, "team/chat"]
    llm = LLM(tiny_llama, lora_modules=modules, enable_lora=True, draft="off", threads=1, kv_cache_gb=0.01)
    replies = [post(server, "/v1/chat/completions", model=name, messages=CHAT, **GREEDY) for name in names]
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert [own.text for own in llm.chat([CHAT] * 3, model=names, **GREEDY)] == texts
    assert "".join(llm.stream(CHAT, model="sql", **GREEDY)) == llm.chat(CHAT, model="sql", **GREEDY).text == texts[0]
    for wrong, cause in ((str(folder / "sql"), "has: .*, sql, team/chat"), (names, "3 names for 2 prompts")):
        with pytest.raises(RequestError, match=cause):
            llm.generate(["a", "b"], model=wrong)


def test_an_adapter_has_its_own_template_ends_and_defaults(server):
    tokens = post(server, "/tokenize", model="team/chat", messages=CHAT)["tokens"]
    assert post(server, "/detokenize", tokens=tokens)["prompt"].startswith("Be kind.")
    usage = post(server, "/v1/chat/completions", model="team/chat", messages=CHAT, ignore_eos=True)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(tokens), 3)
    for end in (0, 7):
        body = {"prompt": "a", "logit_bias": {end: 100}, **GREEDY}
        choices = [post(server, "/v1/completions", model=name, **body)["choices"][0] for name in ("sql", "team/chat")]
        assert [choice["finish_reason"] for choice in choices] == ["length", "stop"]
        assert choices[1]["text"] == ""


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/generate", "/tokenize"])
def test_a_request_cannot_name_a_path(server, folder, path):
    body = {"messages": CHAT} | ({} if path == "/tokenize" else GREEDY)
    reply = server.http.post(path, json=body | {"model": str(folder / "sql")})
    assert reply.status_code == 404
    assert "This server has: base, sql, team/chat." in reply.text


def test_metrics_and_captures_name_the_adapter(server, folder):
    def counts():
        return {s.labels["lora_name"]: s.value for s in server.samples() if "lora_generation_tokens" in s.name}

    before = counts()
    post(server, "/v1/completions", model="sql", prompt=[9, 8, 7], ignore_eos=True, **GREEDY)
    assert counts() == before | {"sql": before["sql"] + 8}
    [file] = (folder / "traffic").iterdir()
    wait_until(lambda: '"lora":"sql","prompt_tokens":[9,8,7]' in file.read_text())


def test_requests_keep_their_adapters_across_a_restart(server, tiny_llama, folder):
    body = {"prompt": [5, 6], "temperature": 0, "max_tokens": 500, "ignore_eos": True, "stream": True}
    expected = post(server, "/v1/completions", **body | {"model": "sql", "stream": False})["choices"][0]["text"]
    adapt(tiny_llama, folder / "retrained", seed=9, target_modules=["v_proj"])
    shutil.copy(folder / "retrained/adapter_model.safetensors", folder / "chat")
    os.kill(engine := server.engine_pid(), signal.SIGSTOP)
    with (
        server.http.stream("POST", "/v1/completions", json=body | {"model": "sql"}) as kept,
        server.http.stream("POST", "/v1/completions", json=body | {"model": "team/chat"}) as changed,
    ):
        server.wait_for_load(0, 2)
        [gauge] = [sample.labels for sample in server.samples() if sample.name == "vllm:lora_requests_info"]
        assert gauge == {"max_lora": "2", "running_lora_adapters": "", "waiting_lora_adapters": "sql,team/chat"}
        os.kill(engine, signal.SIGKILL)
        frames = [json.loads(line[6:]) for line in kept.iter_lines() if line.startswith("data: {")]
        assert "".join(frame["choices"][0]["text"] for frame in frames) == expected
        assert '"finish_reason":"length"' in changed.read().decode()  # it had not begun
    assert "files of the adapter team/chat have changed" in server.log()


def test_adapters_share_a_tokenizer_where_they_can_and_may_add_only_padding(tiny_llama, tmp_path):
    modules = lora_modules(tiny_llama, tmp_path, padded={}, one={}, two={})
    config, own = EngineConfig(model=tiny_llama, lora_modules=modules), byte_tokenizer()
    own.add_special_tokens({"pad_token": "[PAD]"})
    own.save_pretrained(tmp_path / "padded")
    own.chat_template = "{{ messages }}"
    for name in ("one", "two"):
        own.save_pretrained(tmp_path / name)
    tokenizers = load_with_loras(config).of_loras
    assert list(tokenizers) == ["one", "two"] and tokenizers["one"] is tokenizers["two"]
    assert not load_with_loras(config, chat_template=CHATML).of_loras
    own.add_tokens(["<sql>"])
    own.save_pretrained(tmp_path / "two")
    with pytest.raises(UserError, match=r"adapter two cannot share .*'<sql>'.* as the model"):
        load_with_loras(config)
