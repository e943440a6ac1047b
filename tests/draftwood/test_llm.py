import io
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

import draftwood
from draftwood.cli import main
from tests.models import SMALL, byte_tokenizer, their_logits, tiny_model
from tests.server.conftest import TEMPLATE
from tests.server.tools.families import tool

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


def test_n_gives_a_list_for_each_prompt_whose_seeds_count_up(llm):
    for ask, prompt in ((llm.chat, HI), (llm.generate, "One")):
        singles = [ask(prompt, max_tokens=8, seed=seed).token_ids for seed in (5, 6, 7)]
        assert [answer.token_ids for answer in ask(prompt, max_tokens=8, seed=5, n=3)] == singles
        batch = ask([prompt, prompt], max_tokens=8, seed=5, n=1)
        assert [[answer.token_ids for answer in answers] for answers in batch] == [singles[:1]] * 2


def test_logprobs_are_those_of_transformers(llm, folder):
    prompt = byte_tokenizer().apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    for ask, given in ((llm.chat, HI), (llm.generate, prompt)):
        answer = ask(given, logprobs=True, top_logprobs=2, **GREEDY)
        best = their_logits(folder, torch.tensor(prompt + answer.token_ids)).log_softmax(-1).topk(2).values
        ours = [[other["logprob"] for other in entry["top_logprobs"]] for entry in answer.logprobs]
        torch.testing.assert_close(torch.tensor(ours), best[len(prompt) - 1 : -1], atol=1e-3, rtol=0)
        assert (
            bytes(byte for entry in answer.logprobs for byte in entry["bytes"]).decode(errors="replace") == answer.text
        )
        assert ask(given, **GREEDY).logprobs is None


def test_a_chat_reasons_calls_a_tool_and_takes_its_own_message_back(folder):
    thinker = draftwood.LLM(folder, chat_template=TEMPLATE, **LIGHT)
    zone = {"properties": {"zone": {"const": "UTC"}}, "required": ["zone"], "additionalProperties": False}
    asked = {"tools": [tool("time", zone)], "reasoning_effort": "none", "temperature": 0}
    answer = thinker.chat(HI, tool_choice=tool("time"), **asked)
    [call] = answer.tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("time", {"zone": "UTC"})
    assert (answer.finish_reason, answer.content, answer.text[:11]) == ("tool_calls", "", "<tool_call>")
    history = [*HI, answer.message, {"role": "tool", "tool_call_id": call["id"], "content": "Noon."}]
    assert thinker.chat(history, max_tokens=1, **asked).prompt_tokens > answer.prompt_tokens + len(
        '{"zone": "UTC"}Noon.'
    )
    begun = [*HI, {"role": "assistant", "content": "<think>So"}]
    thought = thinker.chat(
        begun, continue_final_message=True, logit_bias={byte_tokenizer().encode("x")[0]: 100}, **GREEDY
    )
    assert (thought.reasoning, thought.content) == ("x" * 20, "")
    assert json.loads(thinker.chat(HI, guided_json=zone | {"type": "object"}).text) == {"zone": "UTC"}


def test_a_stream_of_tokens_says_who_proposed_each(llm):
    pieces, sources = zip(*llm.stream_tokens(HI, **GREEDY), strict=True)
    assert ("".join(pieces), len(sources)) == (llm.chat(HI, **GREEDY).text, 20)
    assert set(sources) <= {"target", "lookup"}
    with pytest.raises(draftwood.RequestError, match="n is not supported in a stream"):
        llm.stream_tokens(HI, n=2)


def test_a_bad_word_is_never_written(llm):
    [x], [y] = map(byte_tokenizer().encode, "xy")
    options = {"logit_bias": {x: 100, y: 50}, "temperature": 0, "max_tokens": 6}
    assert llm.generate("One", **options).text == "xxxxxx"
    assert llm.generate("One", bad_words=["xxx"], **options).text == "xxyxxy"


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
        ("a", {"n": 0}, "n"),
        ("a", {"top_logprobs": 2}, "top_logprobs"),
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


def test_a_bad_row_names_its_index_and_does_not_cost_the_others(llm):
    for ask, good, long in ((llm.generate, "One", "a" * 600), (llm.chat, HI, [HI[0] | {"content": "a" * 600}])):
        with pytest.raises(draftwood.RequestError, match=r"^index 1 \(and 1 more of 4\): .*context length") as caught:
            ask([good, long, None, good], **GREEDY)
        error, expected = pickle.loads(pickle.dumps(caught.value)), ask(good, **GREEDY)
        assert (error.index, error.code, error.results[::3]) == (1, "context_length_exceeded", [expected] * 2)
        bad, answers = ask([None, good], n=2, return_exceptions=True, **GREEDY)
        assert isinstance(bad, draftwood.RequestError) and answers == [expected] * 2
        with pytest.raises(draftwood.RequestError, match=r"^temperature"):  # no row is to blame
            ask([good, good], temperature=-1, return_exceptions=True)


def test_a_row_that_the_engine_refuses_does_not_cost_the_others(llm, monkeypatch):
    def add(request, add=llm._engine.add):
        if request.prompt == [40]:
            raise draftwood.RequestError("no room", "prompt")
        add(request)

    monkeypatch.setattr(llm._engine, "add", add)
    with pytest.raises(draftwood.BatchError, match=r"^index 0: no room") as caught:
        llm.generate([[40], "One"], **GREEDY)
    assert caught.value.results[1] == llm.generate("One", **GREEDY) and llm._engine.idle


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
