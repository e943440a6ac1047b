import pytest

from tests.server import scripted as scripted_engine
from tests.server.running import serve

# ChatML, with tools in the Hermes format and reasoning as Qwen3 has it.
TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{{ greeting }}"
    "{% for message in messages %}{% if message.content == 'forbidden' %}{{ raise_exception('Not that.') }}{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def scripted():
    """The front end over an engine that says what it is told. It runs 4 requests at once and queues 4."""
    flags = ["--served-model-name", "org/name", "--served-model-name", "alias", "--chat-template", TEMPLATE]
    flags += ["--max-num-seqs", 4, "--max-queue", 4]
    with serve(scripted_engine.MODEL, *flags, key="secret", command=scripted_engine.COMMAND) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The real engine, on a random model whose tokens are bytes."""
    from tests.models import tiny_model  # imports torch, which most of these tests can do without

    folder = tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=768)
    with serve(folder, "--chat-template", TEMPLATE, "--served-model-name", "tiny", "--tree-rows", 4) as server:
        yield server
