import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

import draftwood
from draftwood.cli import main
from tests.models import SMALL, byte_tokenizer, tiny_model

LIGHT = {"threads": 1, "kv_cache_gb": 0.05}
GREEDY = {"temperature": 0, "max_tokens": 20}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    return draftwood.LLM(folder, **LIGHT)


def test_a_chat_is_answered_as_transformers_answers_it(llm, folder):
    prompt = byte_tokenizer().apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([prompt]), max_new_tokens=20)
    answer = llm.chat(HI, **GREEDY)
    assert (answer.token_ids, answer.prompt_tokens) == (expected[0, len(prompt) :].tolist(), len(prompt))
    assert answer.text == byte_tokenizer().decode(answer.token_ids, skip_special_tokens=True)


def test_batches_streams_and_threads_give_the_answers_of_single_calls(llm):
    prompts, options = ["One", "Two", [40, 41]], {"max_tokens": 20, "seed": 5}
    expected = [llm.generate(prompt, **options).text for prompt in prompts]
    assert [answer.text for answer in llm.generate(prompts, **options)] == expected
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, **options).text, prompts)) == expected
    streams = [llm.stream(prompt, **options) for prompt in prompts]
    starts = [next(stream) for stream in streams]
    assert [start + "".join(stream) for start, stream in zip(starts, streams, strict=True)] == expected
    assert [answer.text for answer in llm.chat([HI, HI], **options)] == ["".join(llm.stream(HI, **options))] * 2
    assert llm.generate([]) == []


def test_closing_a_stream_ends_its_request(llm):
    stream = llm.stream("One", ignore_eos=True)
    next(stream)
    stream.close()
    llm.generate("Two", max_tokens=1)
    assert llm._engine.idle


def test_stops_and_biases_take_python_values(llm):
    [token] = byte_tokenizer().encode("x")
    answer = llm.generate("One", logit_bias={token: 100}, stop=("xxx",), include_stop_str_in_output=True)
    assert (answer.text, answer.finish_reason) == ("xxx", "stop")


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"temprature": 1}, "temprature"),
        ("a", {"stream": True}, "stream"),
        ("a" * 600, {}, "prompt"),
        ("\ud800", {}, "prompt"),
        (5, {}, "prompt"),
        (["a", ""], {}, "prompt"),
    ],
)
def test_a_bad_request_names_its_field(llm, prompt, options, field):
    with pytest.raises(draftwood.RequestError) as caught:
        llm.generate(prompt, **options)
    assert caught.value.field == field


@pytest.mark.parametrize("settings", [{"quantize": "int3"}, {"threads": "two"}, {"drafts": "off"}])
def test_a_bad_setting_is_named(folder, settings):
    with pytest.raises(draftwood.UserError, match=next(iter(settings))):
        draftwood.LLM(folder, **settings)


def test_an_answer_runs_past_the_drafts_context_limit(llm, folder, tmp_path):
    tiny_model(tmp_path, max_position_embeddings=32)
    drafted = draftwood.LLM(folder, draft=tmp_path, tree_rows=4, **LIGHT)
    for prompt, tokens in (("a" * 20, 40), ("ab" * 255, 2)):
        options = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
        answer = drafted.generate(prompt, **options)
        assert (answer.token_ids, answer.finish_reason) == (llm.generate(prompt, **options).token_ids, "length")
        assert len(answer.token_ids) == tokens


def test_acceptance_returns_after_a_load_spike():
    llm = draftwood.LLM(SMALL, draft="lookup", quantize="int8", **LIGHT)

    def drafted_share():
        sources = llm.generate("a b c d e f " * 3 + "a", temperature=0, max_tokens=120).sources[60:]
        return 1 - sources.count("target") / len(sources)

    before = drafted_share()
    llm.generate([f"{number} of" for number in range(64)], temperature=5, max_tokens=8, seed=0, top_k=0, top_p=1)
    assert min(before, drafted_share()) > 0.4


def test_the_generate_command_prints_the_answer(llm, folder, capsys, monkeypatch):
    command = ["generate", folder, "--threads", "1", "--kv-cache-gb", "0.05", "--max-tokens", "20"]
    assert main([*command, "--prompt", "Hi"]) == 0
    assert capsys.readouterr().out == llm.chat(HI, **GREEDY).text + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfHi\r\n")))
    assert main([*command, "--raw"]) == 0
    assert capsys.readouterr().out == llm.generate("Hi", **GREEDY).text + "\n"


def test_importing_the_package_loads_nothing_heavy():
    check = "import sys, draftwood; assert not {'torch', 'transformers', 'msgspec', 'litestar'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
