"""What is kept of a response, and what can be done with it."""

import openai
import pytest

from draftwood.server.protocol.errors import ApiError
from draftwood.server.protocol.responses import store as store_module
from draftwood.server.protocol.responses.store import ENTRY_BYTES, ResponseStore, Stored
from tests.server.protocol.agents import chat_prompt_tokens
from tests.server.scripted import say


def test_a_response_can_be_fetched_until_it_is_deleted(scripted):
    responses = scripted.openai.responses
    made = responses.create(input="Hi")
    assert responses.retrieve(made.id) == made
    assert scripted.http.delete(f"/v1/responses/{made.id}").json()["deleted"] is True
    for action in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            action(made.id)


def test_with_store_false_nothing_is_kept(scripted):
    responses = scripted.openai.responses
    made = responses.create(input="Hi", store=False)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(made.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(input="And?", previous_response_id=made.id)
    assert (refusal.value.param, refusal.value.code) == ("previous_response_id", "previous_response_not_found")
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].id names no stored item"):
        responses.create(input=[{"type": "item_reference", "id": made.output[0].id}])


def test_a_chain_carries_the_conversation_but_not_the_instructions_and_outlives_its_start(scripted):
    responses = scripted.openai.responses
    first = responses.create(input="One", instructions="Speak only of the sea.", extra_body=say("Uno"))
    second = responses.create(input="Two", previous_response_id=first.id, extra_body=say("Dos"))
    responses.delete(first.id)
    third = responses.create(input="Three", previous_response_id=second.id)
    texts = ["One", "Uno", "Two", "Dos", "Three"]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    assert third.usage.input_tokens == chat_prompt_tokens(scripted, messages)
    assert (
        responses.input_tokens.count(input="Three", previous_response_id=second.id).input_tokens
        == third.usage.input_tokens
    )


@pytest.mark.parametrize("reference", [{"type": "item_reference"}, {}])
def test_a_reference_stands_for_its_item(scripted, reference):
    responses = scripted.openai.responses
    [item] = responses.create(input="Hi", extra_body=say("A long enough answer.")).output
    question = {"role": "user", "content": "Hi"}
    counts = [
        responses.create(input=[question, earlier, question]).usage.input_tokens
        for earlier in (item, reference | {"id": item.id})
    ]
    assert counts[0] == counts[1]


def test_references_cannot_multiply_a_request_past_the_limit_of_a_body(scripted):
    [item] = scripted.openai.responses.create(input="Hi", extra_body=say("word " * 400, step=400)).output
    with pytest.raises(openai.BadRequestError, match="over the limit of 8388608 bytes"):
        scripted.openai.responses.create(input=[{"id": item.id}] * 10_000)


def test_a_full_store_drops_what_was_used_longest_ago_and_refuses_what_could_never_fit():
    stored = Stored(b"[]", b'{"output":[]}')
    store = ResponseStore(2 * stored.size_bytes)
    assert store.put("a", stored) and store.put("b", stored)
    store.conversation("a")
    assert store.put("c", stored)
    assert not store.put("d", Stored(b" " * 2 * ENTRY_BYTES, b"{}"))
    assert store.response("a") == store.response("c") == {"output": []}
    for gone in "bd":
        with pytest.raises(ApiError):
            store.response(gone)
    assert not ResponseStore(0).put("a", stored)


def test_a_response_expires(monkeypatch):
    monkeypatch.setattr(store_module, "KEEP_S", 0)
    store = ResponseStore(1 << 20)
    store.put("a", Stored(b"[]", b"{}"))
    with pytest.raises(ApiError):
        store.response("a")
