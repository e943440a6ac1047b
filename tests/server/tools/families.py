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
MARKERS += ["<|tool_call|>", "<|/tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
MARKERS += [
    "<|channel>",
    "<channel|>",
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
]
THINK = ["<think>", "</think>"]


def template(call: str, thinks: bool = False) -> str:
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for message in messages %}{{ message.role }}: {{ message.content }}"
        "{% for call in message.tool_calls or [] %}" + call + "{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}" + ("{# </think> #}" if thinks else "")
    )


XML_CALL = (
    "<tool_call>\n<function={{ call.function.name }}>{{ '\n' }}{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
GEMMA_VALUE = (
    '{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for key, item in v | dictsort %}{{ key }}:{{ write(item) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for item in v %}{{ write(item) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
GEMMA_CALL = "<|tool_call>call:{{ call.function.name }}{{ write(call.function.arguments) }}<tool_call|>"
# Takes its tools as text on the system message, and shows no calls.
PHI = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<end>"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
# Needs each tool's description, shows one call a message, and names a result after the last call.
HARMONY = (
    "{% set last = namespace() %}{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}"
    "{% endfor %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set last.function = m.tool_calls[0].function %}<|start|>assistant to=functions."
    "{{ last.function.name }}<|channel|>commentary json<|message|>{{ last.function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ last.function.name if m.role == 'tool' else m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
WHOLE_TEMPLATES = {
    "qwen_xml": template(XML_CALL),
    "gemma": GEMMA_VALUE + template(GEMMA_CALL) + "{# <channel|> #}",
    "phi": PHI,
    "harmony": HARMONY,
}
FAMILIES = [*CALLS, *WHOLE_TEMPLATES]


def tokenizer_for(family: str, markers: str = "special", thinks: bool = False) -> PreTrainedTokenizerFast:
    """One token a byte. The markers are "special" tokens, ordinary "added" ones, or "spelled" out."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    if markers != "spelled":
        own = [marker for marker in MARKERS if marker != "<channel|>" or family == "gemma"]
        tokenizer.add_tokens(own + THINK * thinks, special_tokens=markers == "special")
    tokenizer.chat_template = WHOLE_TEMPLATES.get(family) or template(CALLS[family], thinks)
    return tokenizer


def tool(name: str, parameters: dict | None = None, **more) -> dict:
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}
