"""Turns a chat into the values that a template reads, with all of the client's text quoted."""

import json
from typing import Any

from moesaic.text.calls.format import CallSyntax
from moesaic.text.chat_template import ChatTemplate
from moesaic.text.chats import Chat, Message, ToolCall
from moesaic.text.dialects.choosing import is_harmony, knows_tools, lists_tools
from moesaic.text.efforts import Efforts
from moesaic.text.quoting import TokenQuoter
from moesaic.text.template_abilities import (
    earlier_calls,
    keeps_system_for_the_end,
    needs_alternation,
    needs_whole_tools,
    refuses_system,
    takes_late_system,
)

Values = dict[str, Any]


class TemplateInputs:
    """Fits chats to one template. What it cannot render is written into the messages' text."""

    def __init__(
        self,
        template: ChatTemplate,
        quoter: TokenQuoter,
        tool_format: CallSyntax | None,
        *,
        as_parts: bool,
    ) -> None:
        self.template, self.quoter, self.tool_format = template, quoter, tool_format
        self.as_parts = as_parts  # Idefics3's published templates render a plain string as nothing
        self.lists_tools = template.needs_tools or lists_tools(template.source)
        self._takes_results = template.needs_tools or knows_tools(template.source)
        self._takes_late_system = takes_late_system(template)
        self._keeps_system_for_the_end = keeps_system_for_the_end(template)
        self._refuses_system = refuses_system(template)
        self._needs_whole_tools = needs_whole_tools(template)
        self._needs_alternation = needs_alternation(template)
        self._reads_thinking = is_harmony(template.source)
        self.efforts = Efforts(template.source)
        self._calls = earlier_calls(template, tool_format)

    def values(self, chat: Chat, end_marker: str = "") -> tuple[list[Values], list[Values] | None]:
        """Return the messages, the last with `end_marker` after its text, and the tools."""
        tools = self.quoter.quote_all([tool.definition for tool in chat.tools if tool.listed])
        for tool in tools if self._needs_whole_tools else ():
            tool["function"].setdefault("description", "")
            tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
        given = self.tool_format.fitted(chat.messages) if self.tool_format else chat.messages
        messages = [self._message(message) for message in given]
        _append(messages[-1], end_marker)
        if not self._takes_late_system:
            messages = _with_one_system_message(messages)
        if tools and not self.lists_tools and self.tool_format:
            text = self.tool_format.instruction(tools)
            if messages[0]["role"] == "system":
                _append(messages[0], "\n\n" + text)
            else:
                messages.insert(0, {"role": "system", "content": [_text(text)]})
        if self._keeps_system_for_the_end and messages[-1]["role"] != "user":
            messages = _with_system_in_the_last_question(messages)
        if self._refuses_system:
            messages = [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
        if self._needs_alternation:
            messages = _alternating(messages)
        for message in () if self.as_parts else messages:
            if all(part["type"] == "text" for part in message["content"]):
                message["content"] = "".join(part["text"] for part in message["content"])
        return messages, tools or None

    def _message(self, message: Message) -> Values:
        quoter, is_result = self.quoter, message.role == "tool"
        # Tags such as <tool_call> are for the application and the model to write.
        tags_too = message.role in ("user", "tool")
        content = [
            _text(quoter.quote(part, tags_too=tags_too))
            if isinstance(part, str)
            else {"type": "image"}
            for part in message.parts
        ]
        role = "system" if message.role == "developer" else message.role  # OpenAI's newer name
        values: Values = {"role": role, "content": content}
        for name, text in (("name", message.name), ("tool_call_id", message.tool_call_id)):
            if text is not None:
                values[name] = quoter.quote(text, tags_too=True)
        if message.reasoning is not None:
            values["reasoning_content"] = quoter.quote(message.reasoning)
            # Templates made from OpenAI's have this name, and refuse it beside a preamble.
            if self._reads_thinking and not (message.content and message.tool_calls):
                values["thinking"] = values["reasoning_content"]
        calls = [
            ToolCall(
                id=quoter.quote(call.id, tags_too=True),
                name=quoter.quote(call.name, tags_too=True),
                arguments=quoter.quote_all(call.arguments, tags_too=True),
            )
            for call in message.tool_calls
        ]
        if len(calls) > self._calls.most and self.tool_format:
            gap = self.tool_format.after_text * bool(message.content)
            _append(values, gap + self.tool_format.write(calls))
        elif calls:
            values["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": self._arguments(call.arguments)},
                }
                for call in calls
            ]
        if is_result and not self._takes_results:
            wrapped = [_text("<tool_response>\n"), *content, _text("\n</tool_response>")]
            return {"role": "user", "content": wrapped}
        return values

    def _arguments(self, arguments: object) -> object:
        as_text = self._calls.arguments_as_text
        return json.dumps(arguments, ensure_ascii=False) if as_text else arguments


def _with_one_system_message(messages: list[Values]) -> list[Values]:
    """Join the leading system messages. A later one becomes a user's, which keeps the prefix."""
    kept = messages[:1]
    for message in messages[1:]:
        if message["role"] == kept[-1]["role"] == "system":
            kept[-1]["content"] += [_text("\n\n"), *message["content"]]
        else:
            kept.append(message | {"role": "user"} if message["role"] == "system" else message)
    return kept


def _with_system_in_the_last_question(messages: list[Values]) -> list[Values]:
    questions = [each for each in messages if each["role"] == "user"]
    if messages[0]["role"] != "system" or not questions:
        return messages
    questions[-1]["content"][:0] = [*messages[0]["content"], _text("\n\n")]
    return messages[1:]


def _alternating(messages: list[Values]) -> list[Values]:
    """Join neighbouring messages of the user, and those of the assistant that have no calls.

    The user speaks first, if only with no text. Gemma 3 puts the system message in that turn.
    """
    first = int(messages[0]["role"] == "system")
    if first == len(messages) or messages[first]["role"] == "assistant":
        messages = [*messages[:first], {"role": "user", "content": []}, *messages[first:]]
    kept = messages[:1]
    for message in messages[1:]:
        has_calls = "tool_calls" in message or "tool_calls" in kept[-1]
        if message["role"] == kept[-1]["role"] != "tool" and not has_calls:
            kept[-1]["content"] += [_text("\n\n"), *message["content"]]
        else:
            kept.append(message)
    return kept


def _text(text: str) -> Values:
    return {"type": "text", "text": text}


def _append(message: Values, text: str) -> None:
    if message["content"] and (last := message["content"][-1])["type"] == "text":
        last["text"] += text
    elif text:
        message["content"].append(_text(text))
