import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwood.spec.errors import UserError
from draftwood.training.data.prompts import read_conversations

ASK, REPLY = 'Où est "la gare", ici?', "À gauche."
USER, ASSISTANT = {"role": "user", "content": ASK}, {"role": "assistant", "content": REPLY}
QUOTED = '"Où est ""la gare"", ici?"'


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_conversations(folder / name)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ASSISTANT]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ASK}]}, ASSISTANT]},
        {"conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": REPLY}]},
        {"instruction": ASK, "input": "", "output": REPLY},
        {"Prompt": ASK, "Completion": REPLY},
        {"turns": [ASK, "and then?"], "answer": REPLY},
        {"custom_id": "1", "body": {"messages": [USER, ASSISTANT]}},
        [USER, ASSISTANT],
    ],
)
@pytest.mark.parametrize(
    "save",
    [
        lambda row: f"{json.dumps(row)}\r\n\r\n{json.dumps(row)}",
        lambda row: json.dumps([row, row], indent=2),
        lambda row: json.dumps({"data": [row, row]}, ensure_ascii=False).encode("utf-16"),
        lambda row: gzip.compress(json.dumps([row, row]).encode("utf-8-sig")),
    ],
)
def test_every_kind_of_json_row_gives_the_same_conversation(tmp_path, row, save):
    assert [(c.messages, c.answer) for c in read(tmp_path, "p.json", save(row))] == [([USER], REPLY)] * 2


@pytest.mark.parametrize(
    "content",
    [
        f"prompt,answer,category\n{QUOTED},{REPLY},travel\n",
        f"sep=;\r\nQuestion ; Response;Category\r\n{QUOTED};{REPLY};travel\r\n;;\r\n".encode("cp1252"),
        f"My export\n\nid\tprompt\tanswer\tcategory\n1\t{QUOTED}\t{REPLY}\ttravel\n".encode("utf-16"),
    ],
)
def test_tables_are_read_as_spreadsheets_save_them(tmp_path, content):
    assert [(c.messages, c.answer, c.category) for c in read(tmp_path, "p.csv", content)] == [([USER], REPLY, "travel")]


def test_plain_text_has_a_prompt_on_each_line_even_if_it_opens_with_a_bracket(tmp_path):
    conversations = read(tmp_path, "p.txt", "[draft] one\r\n\r\ntwo, three\n")
    assert [c.messages[0]["content"] for c in conversations] == ["[draft] one", "two, three"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a")).filter(str.strip), min_size=1))
def test_any_text_survives_a_table(tmp_path_factory, texts):
    csv.writer(table := io.StringIO()).writerows([("id", "prompt"), *enumerate(texts)])
    conversations = read(tmp_path_factory.mktemp("table"), "p.csv", table.getvalue())
    assert [c.messages[0]["content"] for c in conversations] == texts


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "secret\n', "line 3: this row is not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"title": "secret"}', "line 2: there is no prompt"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": 7}\n]', "line 3: a prompt or message must be text"),
        ("p.json", '{"data": [\n{"prompt": "a"},\n\n{"prompt": 7}]}', "line 4: a prompt"),
        ("p.json", '[\n{"prompt": "a"},\n', "ends inside its array"),
        ("p.jsonl", '{"messages": [{"role": "secret", "content": "a"}]}', "line 1: a message's role"),
        ("p.jsonl", '{"prompt_tokens": [1], "format_version": 2}', "format version 2"),
        ("p.json", "[" * 100_000, "too deeply nested"),
        ("p.csv", 'prompt,answer\n"a\nb",c\nsecret,b,c\n', "line 4: 3 cells under 2 headings"),
        ("p.csv", 'prompt,answer\na,b\n"secret,b\nc,d\n', "line 3: a quote is out of place"),
        ("p.csv", "a,b\nsecret,2\n", "no heading says which column"),
        ("p.xlsx", b"PK\x03\x04", "not a text file"),
        ("p.txt", "\n \n", "holds no prompts"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_row_is_named_by_its_line_and_never_quoted(tmp_path, name, content, fault):
    with pytest.raises(UserError, match=fault) as error:
        read(tmp_path, name, content)
    assert "secret" not in str(error.value).replace(str(tmp_path), "")
