"""Turns a chat into the values that a template reads, with all of the client's text quoted."""

import json
from dataclasses import dataclass, replace
from typing import Any

from moesaic.router.chats import Chat, Message, ToolCall
from moesaic.router.quoting import TokenQuoter
from moesaic.router.tools.format import ToolFormat

Values = dict[str, Any]

_INSTRUCTION = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, reply in this form:\n{example}"
)
_EXAMPLE = ToolCall("", "function_name", {"argument_name": "value"})


@dataclass(frozen=True, slots=True)
class TemplateInputs:
    """What a template cannot render is written into the messages' text."""

    quoter: TokenQuoter
    tool_format: ToolFormat | None
    lists_tools: bool
    writes_calls: bool
    as_parts: bool  # Idefics3's published templates render a plain string as nothing

    def values(self, chat: Chat, end_marker: str = "") -> tuple[list[Values], list[Values] | None]:
        """Return the messages, the last with `end_marker` after its text, and the tools."""
        tools = self.quoter.quote_all([tool.definition for tool in chat.tools])
        messages = [self._message(message) for message in chat.messages]
        _append(messages[-1], end_marker)
        if tools and not self.lists_tools and self.tool_format:
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            text = _INSTRUCTION.format(tools=listed, example=self.tool_format.write([_EXAMPLE]))
            if messages[0]["role"] == "system":
                _append(messages[0], "\n\n" + text)
            else:
                messages.insert(0, {"role": "system", "content": [_text(text)]})
        for message in () if self.as_parts else messages:
            if all(part["type"] == "text" for part in message["content"]):
                message["content"] = "".join(part["text"] for part in message["content"])
        return messages, tools or None

    def _message(self, message: Message) -> Values:
        quoter, is_result = self.quoter, message.role == "tool"
        # A tool's result is nobody's instruction, so not even a tag such as <tool_call> counts.
        content = [
            _text(quoter.quote(part, tags_too=is_result))
            if isinstance(part, str)
            else {"type": "image"}
            for part in message.parts
        ]
        role = "system" if message.role == "developer" else message.role  # OpenAI's newer name
        values: Values = {"role": role, "content": content}
        for name, text in (
            ("name", message.name),
            ("tool_call_id", message.tool_call_id),
            ("reasoning_content", message.reasoning),
        ):
            if text is not None:
                values[name] = quoter.quote(text)
        calls = [
            replace(call, name=quoter.quote(call.name), arguments=quoter.quote_all(call.arguments))
            for call in message.tool_calls
        ]
        if calls and not self.writes_calls and self.tool_format:
            _append(values, "\n" * bool(message.content) + self.tool_format.write(calls))
        elif calls:
            values["tool_calls"] = [
                {
                    "id": quoter.quote(call.id),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in calls
            ]
        if is_result and not self.lists_tools:
            wrapped = [_text("<tool_response>\n"), *content, _text("\n</tool_response>")]
            return {"role": "user", "content": wrapped}
        return values


def _text(text: str) -> Values:
    return {"type": "text", "text": text}


def _append(message: Values, text: str) -> None:
    if message["content"] and (last := message["content"][-1])["type"] == "text":
        last["text"] += text
    elif text:
        message["content"].append(_text(text))
