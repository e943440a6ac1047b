"""Small chat templates and tokenizers that write calls as each model family does."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

OBJECT = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
CALLS = {
    "hermes": "<tool_call>\n" + OBJECT.replace("KEY", "arguments") + "\n</tool_call>",
    "llama3": OBJECT.replace("KEY", "parameters"),
    "mistral_list": "[TOOL_CALLS][" + OBJECT.replace("KEY", "arguments") + "]",
    "mistral": "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}",
}
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
THINK = ["<think>", "</think>"]


def template(call: str, thinks: bool = False) -> str:
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for message in messages %}{{ message.role }}: {{ message.content }}"
        "{% for call in message.tool_calls or [] %}" + call + "{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}" + ("{# </think> #}" if thinks else "")
    )


def tokenizer_for(family: str, markers: str = "special", thinks: bool = False) -> PreTrainedTokenizerFast:
    """One token a byte. The markers are "special" tokens, ordinary "added" ones, or "spelled" out."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    if markers != "spelled":
        tokenizer.add_tokens(MARKERS + THINK * thinks, special_tokens=markers == "special")
    tokenizer.chat_template = template(CALLS[family], thinks)
    return tokenizer


def tool(name: str, parameters: dict | None = None, **more) -> dict:
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}
