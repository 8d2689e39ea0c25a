"""Finds out what a chat template can render, by trying it."""

import sys
from typing import Any, NamedTuple

from moesaic.text.calls.format import CallSyntax
from moesaic.text.chat_template import ChatTemplate, Objects
from moesaic.text.chats import Tool, ToolCall

# Kimi's template writes only the id, and Mistral's takes only one of nine characters.
_CALL = ToolCall("trialcall", "trialcall", {})
_USER, _ANSWER = ({"role": role, "content": "Hi"} for role in ("user", "assistant"))
_SYSTEM = {"role": "system", "content": "trialrules"}
_RESULT = {"role": "tool", "content": "Hi", "tool_call_id": _CALL.id}


class EarlierCalls(NamedTuple):
    """How a template takes the calls of an assistant's message."""

    most: int  # in a message
    arguments_as_text: bool = False


def takes_late_system(template: ChatTemplate) -> bool:
    lates = [_USER, _SYSTEM], [_USER, _ANSWER, _SYSTEM, _USER]
    shows_late = all(_shows_system(template, each) for each in lates)
    return shows_late or not _shows_system(template, [_SYSTEM, _USER])


def keeps_system_for_the_end(template: ChatTemplate) -> bool:
    """Whether it drops the system message unless the user's is the last, as Mistral 7B's does."""
    answered = template.tried([_SYSTEM, _USER, _ANSWER])
    is_dropped = answered is not None and _SYSTEM["content"] not in answered
    return is_dropped and _shows_system(template, [_SYSTEM, _USER])


def _shows_system(template: ChatTemplate, messages: Objects) -> bool:
    return _SYSTEM["content"] in (template.tried(messages) or "")


def needs_alternation(template: ChatTemplate) -> bool:
    return _refuses(template, [_USER, _USER])


def refuses_system(template: ChatTemplate) -> bool:
    return _refuses(template, [_SYSTEM, _USER])


def needs_whole_tools(template: ChatTemplate) -> bool:
    """Whether it fails on a tool that has no description or no parameters."""
    return _refuses(template, [_USER], [Tool("trial").definition])


def _refuses(template: ChatTemplate, messages: Objects, tools: Objects | None = None) -> bool:
    return template.tried(messages, tools) is None and template.tried([_USER]) is not None


def earlier_calls(template: ChatTemplate, tool_format: CallSyntax | None) -> EarlierCalls:
    if "tool_calls" not in template.source:
        return EarlierCalls(0)
    if (text := template.tried([_USER, _calling({}, 2)])) is not None:
        # The first DeepSeek-V3 drops the calls of a message whose content is a string.
        return EarlierCalls(sys.maxsize if _CALL.name in text else 0)
    two_rounds = [_USER, *[_calling("{}", 2), _RESULT, _RESULT] * 2]
    if tool_format and (text := template.tried(two_rounds)) is not None:
        # The first R1 opens only the first round of a chat.
        is_sound = text.count(tool_format.write([_CALL, _CALL])) == 2
        return EarlierCalls(sys.maxsize if is_sound else 0, arguments_as_text=True)
    return EarlierCalls(int(_CALL.name in (template.tried([_USER, _calling({}, 1)]) or "")))


def _calling(arguments: object, count: int) -> dict[str, Any]:
    function = {"name": _CALL.name, "arguments": arguments}
    call = {"id": _CALL.id, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}
