import gzip
import json
import sys

import pytest

from tests.server.batch.samples import answers, request, requests
from tests.server.openai_schema import validate


def test_each_route_answers_in_the_batch_format(batch):
    message = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
    batch.write(
        request("chat", model="m"),
        request(7, url="/chat/completions"),
        {"custom_id": "text", "method": "POST", "url": "/v1/completions", "body": {"prompt": ["a", "b"], "n": 2}},
        {"custom_id": "response", "method": "POST", "url": "/v1/responses", "body": {"input": "Hi"}},
        {"custom_id": "anthropic", "params": message},
    )
    assert batch.run() == 0
    rows = batch.results()
    assert [row["custom_id"] for row in rows] == ["chat", "7", "text", "response", "anthropic"]
    assert len({row["id"] for row in rows}) == 5
    for row in rows:
        assert list(row) == ["id", "custom_id", "response", "error"] and row["error"] is None
        assert list(row["response"]) == ["status_code", "request_id", "body"] and row["response"]["status_code"] == 200
    chat, azure, text, response, anthropic = (row["response"]["body"] for row in rows)
    assert [validate(body)["choices"][0]["message"]["content"] for body in (chat, azure)] == ["say chat", "say 7"]
    assert [choice["text"] for choice in validate(text)["choices"]] == list("aabb")
    assert response["output"][0]["content"][0]["text"] == anthropic["content"][0]["text"] == "Hi"


BAD_ROWS = [
    ('{"custom_id": "cut", "method": "POST", "body": {"messages": [', "cut", 400, "invalid_json_line"),
    ("zebra", None, 400, "invalid_json_line"),
    ("[" * 100_000, None, 400, "invalid_json_line"),
    (request("r0", "zebra"), "r0", 400, "duplicate_custom_id"),
    (request(None, "zebra"), None, 400, "invalid_custom_id"),
    (request(["a"], "zebra"), None, 400, "invalid_custom_id"),
    (request("get") | {"method": "GET"}, "get", 400, "invalid_method"),
    (request("embed", url="/v1/embeddings"), "embed", 404, "invalid_url"),
    (request("empty") | {"body": None}, "empty", 400, "invalid_body"),
    (request("other", model="gpt-4o"), "other", 404, "model_not_found"),
    (request("long", "zebra" * 200), "long", 400, "context_length_exceeded"),
    (request("huge", "zebra " * 1_500_000), "huge", 413, "body_too_large"),
    (request("stream", stream=True), "stream", 400, "invalid_request_error"),
    (request("nan", temperature=float("nan")), "nan", 400, "invalid_request_error"),
    ({"custom_id": "nothing", "note": "zebra"}, "nothing", 400, "invalid_prompt"),
]


def test_a_bad_row_gets_its_own_error_which_quotes_no_prompt(batch, caplog):
    batch.write(request("r0"), *(row for row, *_ in BAD_ROWS), request("r1"))
    assert batch.run() == 0
    first, *failed, last = batch.results()
    found = [(row["custom_id"], row["response"]["status_code"], row["error"]["code"]) for row in failed]
    assert found == [tuple(expected) for _, *expected in BAD_ROWS]
    assert [row["error"]["line"] for row in failed] == list(range(2, len(BAD_ROWS) + 2))
    assert all(validate(row["response"]["body"])["error"]["message"] == row["error"]["message"] for row in failed)
    assert (first["error"], last["error"]) == (None, None)
    assert "zebra" not in batch.output.read_text() + caplog.text
    assert f"{len(BAD_ROWS)} of {len(BAD_ROWS) + 2} rows failed; the first is line 2" in caplog.text


def test_a_broken_first_line_or_byte_costs_only_its_row(batch):
    batch.write('{"custom_id": "a", "bo', *requests(2), request("latin", "cafX"))
    batch.input.write_bytes(batch.input.read_bytes().replace(b"X", b"\xe9"))
    assert batch.run() == 0
    assert batch.texts() == [("a", "invalid_json_line"), *answers(2), ("latin", "invalid_json_line")]


def test_a_batch_with_no_good_row_fails(batch):
    batch.write(request("a", model="gpt-4o"))
    assert batch.run() == 1 and "every row failed" in batch.complaint
    batch.write()
    assert "holds no requests" in batch.refuses()


ROWS = [request("a", "café\u2028au lait"), request("b", "two\nlines")]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "data",
    [
        ("\ufeff" + LINES.replace("}\n", "}\r\n\r\n")).encode(),
        LINES.replace("}\n", "}\r").encode(),
        LINES.encode("utf-16"),
        gzip.compress(LINES.rstrip().encode()),
        f"```jsonl\n# mine\n{LINES}```\n".encode(),
        json.dumps(ROWS, indent=2).encode(),
        "[\n{},\n{}\n]".format(*map(json.dumps, ROWS)).encode(),
        "\n".join(json.dumps(row, indent=0) for row in ROWS).encode(),
    ],
    ids=range(8),
)
def test_requests_are_read_however_they_were_saved(batch, data):
    batch.input.write_bytes(data)
    assert batch.run() == 0
    assert batch.texts() == [("a", "café\u2028au lait"), ("b", "two\nlines")]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "One\n\nTwo, three\n", [("row-1", "S|One"), ("row-2", "S|Two, t")]),
        ("a.csv", "id;Prompt;max_tokens;answer\n7;One;3.0;x\n8;Two;;y\n", [("7", "S|O"), ("8", "S|Two")]),
        ("a.yaml", "- prompt: One\n  system: Own\n", [("row-1", "Own|One")]),
        (
            "a.jsonl",
            '{"prompt": "One", "url": "u", "stop": "n"}\n{"pro\n',
            [("row-1", "S|O"), (None, "invalid_json_line")],
        ),
    ],
)
def test_plain_prompts_take_the_flags_and_their_own_columns(batch, name, text, expected):
    batch.input = batch.input.with_name(name)
    batch.input.write_text(text)
    assert batch.run("--system", "S", "--max-tokens", 8, "--seed", 5, "--temperature", 0.5) == 0
    assert batch.texts() == expected
    assert {(each.sampling.seed, each.sampling.temperature) for each in batch.engine.asked} == {(5, 0.5)}


def test_a_chat_with_tools_keeps_them_and_loses_its_last_answer(batch):
    turns = [
        {"from": "human", "value": "Time?"},
        {"from": "function_call", "value": '{"name": "now", "arguments": {}}'},
    ]
    turns += [{"from": "observation", "value": "Noon"}, {"from": "gpt", "value": "It is noon."}]
    batch.write({"conversations": turns, "tools": [{"name": "now"}]})
    assert batch.run() == 0
    [(_, prompt)] = batch.texts()
    assert '"now"' in prompt and "Noon" in prompt and "It is" not in prompt


def test_raw_prompts_come_from_standard_input(batch, monkeypatch):
    batch.input.write_text("Once upon\n")
    with batch.input.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        batch.input = "-"
        assert batch.run("--raw") == 0
    assert batch.results()[0]["response"]["body"]["choices"][0]["text"] == "Once upon"


def test_a_flag_that_would_be_ignored_is_refused_and_vllms_are_taken(batch):
    batch.write(*requests(1))
    assert "--max-tokens has no effect" in batch.refuses("--max-tokens", 5)
    assert "--response-role: not supported" in batch.refuses("--response-role", "user")
    (config := batch.model / "batch.yaml").write_text("seed: 0\nmax_log_len: 5\nenable-force-include-usage: true")
    assert batch.run("--config", config, "--response_role", "assistant", "--enable-prompt-tokens-details") == 0


def test_only_a_window_of_choices_is_in_the_engine(batch):
    batch.write(*requests(30), request("many", n=20), *(request(f"n{number}", n=3) for number in range(9)))
    opened = []
    batch.on_answer = lambda engine: opened.append(len(engine.open) + 1)
    assert batch.run("--max-num-seqs", 2) == 0
    assert (batch.engine.most_open, len(opened)) == (20, 77) and sum(count > 4 for count in opened) == 16
