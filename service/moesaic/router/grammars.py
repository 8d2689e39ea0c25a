"""Joins what a request demands of its reply into one grammar: reasoning, answer and tool calls."""

from collections.abc import Mapping

from llguidance import LLMatcher
from llguidance._lib import regex_to_lark

from moesaic.core.errors import InvalidRequestError
from moesaic.router.chats import Chat
from moesaic.router.request import MAX_CONSTRAINT_CHARS, Constraint
from moesaic.router.tools.format import ToolFormat
from moesaic.router.tools.lark import ANY_TEXT, Lark, literal, one_of
from moesaic.router.tools.reply_parser import END_THINK, THINK, Thinking

_MAX_ERROR_CHARS = 300


def field_to_blame(constraint: Constraint | None) -> str:
    return constraint.field if constraint else "tools"


def needs_grammar(constraint: Constraint | None, chat: Chat | None) -> bool:
    if chat is None or constraint is not None:
        return constraint is not None
    return chat.tool_choice.mode == "required" or any(tool.strict for tool in chat.callable_tools)


def build_grammar(
    constraint: Constraint | None,
    chat: Chat | None,
    thinking: Thinking,
    tool_format: ToolFormat | None,
    tag_ids: Mapping[str, int],
) -> str:
    """Compiles it too, to refuse a bad one before any reply begins. That can take a second."""
    lark, options = Lark(tag_ids), []
    required = chat is not None and chat.tool_choice.mode == "required"
    if constraint is not None and not required:
        options.append(_answer(lark, constraint))
        _check(lark.grammar(options[0]), constraint.field)
    if chat is not None and tool_format is not None and (tools := chat.callable_tools):
        parallel = chat.tool_choice.parallel and chat.tool_choice.name is None
        calls = lark.rule(tool_format.grammar(lark, tools, parallel=parallel))
        opener, free = tool_format.openers[0], not options and not required
        if not tool_format.needs_opener:
            options += [f"{lark.tag(opener)}? {calls}", *["/[^{](?s:.*)/"] * free]
        elif free:
            options += [f"{lark.text_through(opener)} {calls}", ANY_TEXT]
        else:
            options.append(f"{lark.tag(opener)} {calls}")
        _check(lark.grammar(one_of(options)), "tools")
    start = one_of(options)
    if thinking is not Thinking.NO:
        thought = lark.text_through(END_THINK) + " " + literal("\n\n")
        if thinking is Thinking.MAY_BEGIN:
            thought = f"({lark.tag(THINK)} {thought})?"
        start = f"{thought} {start}"
    return lark.grammar(start)


def _answer(lark: Lark, constraint: Constraint) -> str:
    if constraint.schema is not None:
        return lark.json(constraint.schema, strict=constraint.strict)
    if constraint.choices is not None:
        return lark.terminal(one_of(map(literal, constraint.choices)))
    return lark.terminal(f"/{regex_to_lark(constraint.regex or '(?:)')}/")


def _check(grammar: str, field: str) -> None:
    if len(grammar) > 2 * MAX_CONSTRAINT_CHARS:
        raise InvalidRequestError(field, f"is over {MAX_CONSTRAINT_CHARS} characters")
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        # It goes on to quote our grammar, which the client has never seen.
        lines = messages[0].partition("): ")[2].splitlines() or messages[0].splitlines()
        cause = next((line for line in lines if line.startswith("error: ")), lines[0])
        cause = cause.removeprefix("error: ")[:_MAX_ERROR_CHARS]
        raise InvalidRequestError(field, f"cannot be enforced: {cause}")
