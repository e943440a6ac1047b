"""The ways in which models write tool calls and reasoning."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

CALL_ID_CHARS = 9  # Mistral's templates refuse any other length


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    signature: str  # a regular expression that finds the format in a chat template's output
    opener: str
    closer: str = ""
    bare: bool = False  # a reply may also start with the call's object, with no opener
    listed: bool = False  # one opener, then a JSON list of calls
    arguments_key: str = "arguments"
    arguments_marker: str = ""  # if set, a call is its name, this marker and its arguments, and no object
    id_marker: str = ""  # may stand between the name and that marker, before an id of the model's own

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer, self.arguments_marker, self.id_marker) if marker]

    def write(self, functions: list[dict[str, Any]]) -> str:
        """One turn's calls, as a model writes them. Arguments that are text were broken JSON, and stay as they are."""
        calls = []
        for function in functions:
            name, given = function["name"], function["arguments"]
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            if self.arguments_marker:
                calls.append(f"{self.opener}{name}{self.arguments_marker}{arguments}")
            else:
                calls.append(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": {arguments}}}')
        if self.listed:
            return f"{self.opener}[{', '.join(calls)}]"
        if self.closer:
            return "\n".join(f"{self.opener}\n{call}\n{self.closer}" for call in calls)
        return ("; " if self.bare else "").join(calls)


# <tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>, as in Hermes 2 and 3, Qwen2.5, Qwen3 and SmolLM3
HERMES = CallFormat(signature=r'<tool_call>\s*\[?\{\s*"name"', opener="<tool_call>", closer="</tool_call>")
# {"name": "f", "parameters": {...}}, as in Llama 3.1 to 3.3
LLAMA3 = CallFormat(
    signature=r'\{"name": [^,]+, "parameters"', opener="<|python_tag|>", bare=True, arguments_key="parameters"
)
# [TOOL_CALLS][{"name": "f", "arguments": {...}}], as in Mistral 7B v0.3 and Nemo
MISTRAL_LIST = CallFormat(signature=r"\[TOOL_CALLS\]\s*\[", opener="[TOOL_CALLS]", listed=True)
# [TOOL_CALLS]f[ARGS]{...}, as in Mistral's later templates
MISTRAL = CallFormat(
    signature=r"\[TOOL_CALLS\].+\[ARGS\]", opener="[TOOL_CALLS]", arguments_marker="[ARGS]", id_marker="[CALL_ID]"
)
CALL_FORMATS = (HERMES, MISTRAL_LIST, MISTRAL, LLAMA3)


class Thinking(NamedTuple):
    """The markers around reasoning, which comes first in a reply or not at all."""

    opener: str
    closer: str
    opened: bool = False  # the prompt ends with the opener, so the reply starts inside


THINKING_FORMATS = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))
