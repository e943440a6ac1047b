"""Splits a reply into reasoning, content and tool calls while it streams.

Only markers, a call's punctuation and the white space beside them are dropped. Text that starts like a call and turns
out not to be one is content.
"""

import json
import re
import secrets
import string
from collections.abc import Mapping

from draftwood.server.tools.arguments import pass_gemma, pass_xml
from draftwood.server.tools.cursor import Cursor, Read
from draftwood.server.tools.delta import CallDelta, Delta
from draftwood.server.tools.fields import Schema
from draftwood.spec.text.formats import CALL_ID_CHARS, HARMONY, CallFormat, Thinking

CALL_KEYS = ("name", "arguments", "parameters", "id", "type")
MAX_TRIED_OPENERS = 32  # each trial reads the rest of the reply
HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")  # of a message in harmony
MESSAGE_ENDS = ["<|end|>", "<|start|>", "<|channel|>"]


class ReplyParser:
    def __init__(
        self,
        calls: CallFormat | None = None,
        thinking: Thinking | None = None,
        tools: Mapping[str, Schema] | None = None,
    ) -> None:
        self._tools = tools or {}
        self._cursor = Cursor()
        self._news = Delta()
        self._call_count = 0
        self._has_content = self._cut_short = False
        self._space = ""  # held back, because a marker may follow it
        read = self._messages if calls is HARMONY or (thinking and thinking.header_end) else self._reply
        self._reading = read(calls, thinking) if calls or thinking else None

    @property
    def called(self) -> bool:
        return self._call_count > 0

    def feed(self, text: str) -> Delta:
        if self._reading is None:
            return Delta(content=text)
        self._cursor.text += text
        next(self._reading, None)
        news, self._news = self._news, Delta()
        return news

    def finish(self, cut_short: bool = False) -> Delta:
        """Whatever was still held back. `cut_short` says that the model had not ended its turn."""
        self._cursor.ended, self._cut_short = True, cut_short
        return self.feed("")

    def _reply(self, form: CallFormat | None, thinking: Thinking | None) -> Read[None]:
        cursor = self._cursor
        if thinking and ((yield from cursor.take(thinking.opener)) or thinking.opened):
            yield from cursor.take_while(str.isspace)
            yield from self._reasoning(thinking.closer, form)
            yield from cursor.take(thinking.closer)
            yield from cursor.take_while(str.isspace)
            self._space = ""
        if form and form.bare:
            yield from self._calls_or_content(form, marked=False)
        while (yield from cursor.pass_until([form.opener] if form else [], self._add_content)):
            assert form
            yield from self._calls_or_content(form, marked=True)
        if not self.called:
            self._news.content += self._space

    def _messages(self, form: CallFormat | None, thinking: Thinking | None) -> Read[None]:
        """Harmony: each message's header says whether it is reasoning, a call, or text for the user."""
        cursor, header = self._cursor, "<|channel|>analysis" if thinking and thinking.opened else ""
        spoken = set()
        while (yield from cursor.peek()):
            start = cursor.at
            for marker in HEADER_STARTS if start or (thinking and not thinking.opened) else HEADER_STARTS[:2]:
                if (yield from cursor.take(marker)):
                    yield from cursor.pass_until(["<|message|>"], lambda text: None)
                    header = cursor.text[start : cursor.at]
                    if not (yield from cursor.take("<|message|>")):
                        return
                    break
            if form and (recipient := re.search(r"to=functions\.([\w.-]+)", header)):
                self._start_call(recipient[1])
                yield from cursor.pass_json(self._add_arguments)
                yield from cursor.take_while(str.isspace)
            elif not (yield from cursor.sees("<|end|>")):
                sink = self._add_reasoning if "<|channel|>analysis" in header else self._add_content
                self._space = "\n" if sink in spoken else ""
                spoken.add(sink)
                yield from cursor.pass_until(MESSAGE_ENDS, sink)
            if (yield from cursor.take("<|end|>")):
                self._space = ""
            header = ""
        if self._add_content in spoken and not self.called:
            self._news.content += self._space

    def _reasoning(self, closer: str, form: CallFormat | None) -> Read[None]:
        """Read up to the closer. A model that never writes it may still end its turn with a call, so that waits."""
        cursor = self._cursor
        while (yield from cursor.pass_until([closer, form.opener] if form else [closer], self._add_reasoning)):
            if not form or (yield from cursor.sees(closer)):
                return
            start = cursor.at
            yield from cursor.take(form.opener)
            begun = form.name_prefix or "{"
            if form.arguments_marker or (yield from cursor.take(begun)) or (yield from cursor.take("[")):
                closed = yield from cursor.pass_until([closer], lambda text: None)
                if not closed and not self._cut_short:
                    cursor.at = self._first_whole_call(form, start)
                self._add_reasoning(cursor.text[start : cursor.at])
                return
            self._add_reasoning(cursor.text[start : cursor.at])

    def _first_whole_call(self, form: CallFormat, start: int) -> int:
        """The opener from which the finished text holds only whole calls of offered tools, or else its end."""
        text = self._cursor.text
        for opener in list(re.compile(re.escape(form.opener)).finditer(text, start))[-MAX_TRIED_OPENERS:]:
            trial = ReplyParser(form, None, self._tools)
            rest = trial.feed(text[opener.start() :]) + trial.finish()
            whole = all(call.name in self._tools and _is_json(call.arguments) for call in rest.calls)
            if rest.calls and whole and not rest.content.startswith(form.opener):
                return opener.start()
        return len(text)

    def _calls_or_content(self, form: CallFormat, marked: bool) -> Read[None]:
        """Read the calls that follow one opener."""
        cursor = self._cursor
        unused = cursor.at  # no call has accounted for the text from here on
        if marked:
            yield from cursor.take(form.opener)
        listed = marked and (yield from cursor.take("["))
        while (yield from self._call(form, marked)):
            unused = cursor.at
            if not ((yield from cursor.take(",")) or (yield from cursor.take(";"))):
                if listed:
                    yield from cursor.take("]")
                yield from cursor.take(form.closer)
                return
        self._add_content(cursor.text[unused : cursor.at])

    def _call(self, form: CallFormat, marked: bool) -> Read[bool]:
        cursor = self._cursor
        if (yield from cursor.take("{")):
            return (yield from self._call_object(marked))
        if not (form.arguments_marker or (yield from cursor.take(form.name_prefix))):
            return False
        yield from cursor.take_while(str.isspace)
        name = yield from cursor.take_while(lambda char: char.isalnum() or char in "_-.")
        if form.syntax == "xml" and name and (yield from cursor.take(">")):
            self._start_call(name)
            yield from pass_xml(cursor, self._add_arguments, self._tools.get(name, {}))
            return True
        if form.syntax == "gemma" and name and (yield from cursor.sees("{")):
            self._start_call(name)
            yield from pass_gemma(cursor, self._add_arguments)
            return True
        if name and (yield from cursor.take(form.id_marker)):
            yield from cursor.take_while(str.isalnum)
        if not name or not ((yield from cursor.take(form.arguments_marker)) or (yield from cursor.sees("{"))):
            return False
        self._start_call(name)
        yield from cursor.pass_json(self._add_arguments)
        return True

    def _call_object(self, marked: bool) -> Read[bool]:
        """Read an object's members. Arguments stream if the name came first, as it nearly always does."""
        cursor = self._cursor
        name, arguments, streamed = None, "null", False
        while key := (yield from self._key()):
            if key == "name" and name is None:
                name = _unquote((yield from cursor.take_json()))
                if not name or not (marked or name in self._tools):
                    return False  # with no marker, only a tool's name tells a call from an answer in JSON
            elif key in ("arguments", "parameters") and not streamed:
                yield from cursor.take_while(str.isspace)
                if name and (yield from cursor.sees("{")):
                    self._start_call(name)
                    yield from cursor.pass_json(self._add_arguments)
                    streamed = True
                else:
                    arguments = yield from cursor.take_json()
            else:
                yield from cursor.take_json()
            yield from cursor.take(",")
        closed = yield from cursor.take("}")
        if name and closed and not streamed:
            self._start_call(name)
            self._add_arguments("{}" if arguments == "null" else _unquote(arguments) or arguments)
        return streamed or bool(name and closed)

    def _key(self) -> Read[str | None]:
        cursor = self._cursor
        start = cursor.at
        if (yield from cursor.take('"')):
            key = yield from cursor.take_while(str.isalpha)
            if key in CALL_KEYS and (yield from cursor.take('"')):
                yield from cursor.take(":")
                return key
        cursor.at = start
        return None

    def _add_reasoning(self, text: str) -> None:
        self._news.reasoning += self._release(text)

    def _add_content(self, text: str) -> None:
        text = self._release(text.lstrip() if self.called and not self._has_content else text)
        self._news.content += text
        self._has_content |= bool(text)

    def _release(self, text: str) -> str:
        """All that has come, but for white space at its end."""
        text = self._space + text
        released = text.rstrip()
        self._space = text[len(released) :]
        return released

    def _start_call(self, name: str) -> None:
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_CHARS))
        self._news.add_call(CallDelta(self._call_count, id=call_id, name=name))
        self._call_count += 1
        if not self._has_content:
            self._space = ""

    def _add_arguments(self, text: str) -> None:
        self._news.add_call(CallDelta(self._call_count - 1, text))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _unquote(value: str) -> str | None:
    """The text of a JSON string, or None for anything else."""
    try:
        return json.loads(value).encode().decode() if value.startswith('"') else None
    except ValueError:  # encoding refuses half a surrogate pair, which no response could carry
        return None
