"""Earlier turns, reshaped for templates that would drop or refuse a reply of ours when it is sent back."""

from draftwood.spec.text.messages import Message

MAX_SEARCHED = 256  # calls of one turn, for the one that a result answers


def with_object_arguments(message: Message) -> Message:
    """For a format that has no way to write broken arguments."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        arguments = arguments if isinstance(arguments, dict) else {"INVALID_JSON": arguments}
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def with_text_apart(messages: list[Message]) -> list[Message]:
    """Text beside a call gets a message before it. Gemma 4's template would put it last, and end the model's turn."""
    result = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            result.append({name: value for name, value in message.items() if name != "tool_calls"})
            message = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        result.append(message)
    return result


def as_harmony(messages: list[Message]) -> list[Message]:
    """gpt-oss's template shows one call a message, and names a result after the call just before it."""
    result: list[Message] = []
    waiting: list[Message] = []  # one message for each of a turn's calls that has had no result yet
    for message in messages:
        if message["role"] == "tool":
            if waiting:
                own = message.get("tool_call_id")
                at = next(
                    (at for at, each in enumerate(waiting[:MAX_SEARCHED]) if each["tool_calls"][0]["id"] == own), 0
                )
                result.append(waiting.pop(at))
        else:
            result += waiting
            waiting = []
        reasoning = message.get("reasoning_content")
        if calls := message.get("tool_calls"):
            # It shows either as the reasoning before a call, and refuses both.
            thinking = "\n\n".join(filter(None, [reasoning, message["content"]]))
            waiting = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls]
            waiting[0] |= {"thinking": thinking} if thinking else {}
        else:
            result.append(message | {"thinking": reasoning} if reasoning else message)
    return result + waiting
