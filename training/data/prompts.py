"""Read prompts, and any answers beside them, as people really save them. Importing this does not import torch."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftwood.spec.errors import UserError
from draftwood.spec.text.tokenizer import Tokenizer
from draftwood.training.data.rows import SUFFIXES, RowError, key_of, read_rows, suffix_of
from draftwood.training.data.traffic import FORMAT_VERSION

# Each is in order of preference.
DIALOGUES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "prompts", "instruction", "question", "query", "problem", "turns", "user", "input", "text")
CONTEXTS = ("input", "context")
ANSWERS = ("answer", "response", "completion", "output", "assistant", "solution")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # up to the turn that is to be answered; empty in captured traffic
    answer: str | None = None  # the file's own answer to that turn
    category: str = ""
    place: str = ""  # its file and line, for messages
    prompt_tokens: list[int] = field(default_factory=list)  # captured traffic has ids in place of text
    answer_tokens: list[int] = field(default_factory=list)

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        """The prompt's token ids. A model with no chat template gets the bare text."""
        if self.prompt_tokens:
            return self.prompt_tokens
        if not tokenizer.chat_template:
            return tokenizer.encode("\n\n".join(message["content"] for message in self.messages))
        try:
            return tokenizer.encode_chat(self.messages)
        except UserError as error:
            raise UserError(f"{self.place}: {error}") from None


def read_conversations(path: str | Path) -> list[Conversation]:
    """Read a file, or every such file in a folder. A bad row raises `UserError` with its line."""
    path = Path(path).expanduser()
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if suffix_of(file) in SUFFIXES and file.name[0] != ".")
    conversations = []
    for file in files:
        try:
            for line, row in read_rows(file, (*DIALOGUES, *PROMPTS)):
                try:
                    conversations.append(_conversation(row, f"{file}: line {line}"))
                except ValueError as error:
                    raise RowError(line, str(error)) from None
        except RowError as error:
            raise UserError(f"{file}: {error}") from None
    if not conversations:
        raise UserError(f"{path} holds no prompts")
    return conversations


def _conversation(row: Any, place: str) -> Conversation:
    if not isinstance(row, dict):
        row = {"prompt": row}
    if isinstance(row.get("body"), dict):  # a line of OpenAI's batch API
        row = row["body"]
    row = {key_of(key): value for key, value in row.items() if value not in (None, "", [])}
    if isinstance(row.get("prompt_tokens"), list):
        return _captured(row, place)
    messages = _messages(row)
    answer = next((row[key] for key in ANSWERS if isinstance(row.get(key), str)), None)
    while messages and messages[-1]["role"] == "assistant":
        answer = messages.pop()["content"] or None
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise ValueError("there is no user message to answer")
    return Conversation(messages, answer and _text(answer), str(row.get("category", "")).strip(), place)


def _messages(row: dict[str, Any]) -> list[Message]:
    key = next((key for key in (*DIALOGUES, *PROMPTS) if key in row), None)
    if key is None:
        raise ValueError(f"there is no prompt; expected one of {', '.join((*DIALOGUES, *PROMPTS))}")
    value = row[key]
    if key in DIALOGUES and isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)  # a table's cell
        except (ValueError, RecursionError):
            raise ValueError(f"{key} is not valid JSON") from None
    if key == "turns" and isinstance(value, list) and isinstance(value[0], str):
        value = value[0]  # later turns depend on answers that are not in the file
    if isinstance(value, list):
        messages = [_message(item) for item in value]
    else:
        extras = [row[extra] for extra in CONTEXTS if extra != key and isinstance(row.get(extra), str)]
        messages = [{"role": "user", "content": "\n\n".join(map(_text, [value, *extras]))}]
    system = row.get("system", row.get("system_prompt"))
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system)})
    return messages


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise ValueError("each message must be an object with a role and content")
    item = {key_of(key): value for key, value in item.items()}
    role = ROLES.get(key_of(item.get("role", item.get("from"))))
    if role is None:
        raise ValueError("a message's role must be system, user, assistant or tool")
    content = next((item[key] for key in ("content", "value", "text") if item.get(key) is not None), None)
    calls = {key: item[key] for key in ("tool_calls", "tool_call_id") if item.get(key)}
    if content is None and not calls:
        raise ValueError(f"a {role} message has no content")
    return {"role": role, "content": _text(content or ""), **calls}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_text(part.get("text") if isinstance(part, dict) else part) for part in content)
    if not isinstance(content, str):
        raise ValueError("a prompt or message must be text")
    # Half of an emoji, left by a tool that cut the text, would stop the tokenizer.
    return content.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _captured(row: dict[str, Any], place: str) -> Conversation:
    version = row.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(f"the capture has format version {version}, and this draftwood reads up to {FORMAT_VERSION}")
    prompt, answer = row["prompt_tokens"], row.get("answer_tokens", [])
    if not isinstance(answer, list) or not all(type(token) is int and token >= 0 for token in prompt + answer):
        raise ValueError("prompt_tokens and answer_tokens must be lists of token ids")
    return Conversation([], None, "traffic", place, prompt, answer)
