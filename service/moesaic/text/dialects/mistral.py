"""Mistral's formats. Its earlier models write a JSON list, and its later ones name[ARGS]{...}."""

from collections.abc import Iterable, Sequence

from moesaic.text.calls.cursor import Reading
from moesaic.text.calls.format import BARE_NAME, Calls, ToolFormat, arguments_schema
from moesaic.text.calls.history import in_call_order, renumbered
from moesaic.text.calls.json_arguments import read_arguments
from moesaic.text.calls.reasoning import ThinkTags
from moesaic.text.calls.values import to_json
from moesaic.text.chats import TOOL_NAME, Message, Tool, ToolCall
from moesaic.text.dialects.json_calls import Untagged, list_grammar, read_objects, write_list
from moesaic.text.grammar.lark import Lark, one_of

CALLS, ARGUMENTS, _ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
_ANY_ID = "[a-zA-Z0-9]{9}"
_THINKING_OFF = '"reasoning_effort": "none"}[/MODEL_SETTINGS]'

THINK = ThinkTags(
    "[THINK]", "", "[/THINK]", anywhere=True, allowed=lambda prompt: _THINKING_OFF not in prompt
)


class Mistral(ToolFormat):
    """The format of Mistral Small 3.2 and later, in which every call has the opener."""

    openers, closer = (CALLS,), "}"
    inner_tags = (ARGUMENTS, _ID)
    after_text = after_reasoning = ""

    def fitted(self, messages: Sequence[Message]) -> Iterable[Message]:
        return in_call_order(renumbered(messages))

    def read(self, calls: Calls) -> Reading[None]:
        cursor, out = calls.cursor, calls.out
        yield from cursor.skip(CALLS)
        if (yield from cursor.next_of("[", "{")):
            yield from read_objects(calls)
            return
        yield from cursor.skip_space()
        name = yield from cursor.run(BARE_NAME)
        if (yield from cursor.skip(_ID)):
            yield from cursor.run(BARE_NAME)
        has_tag = yield from cursor.skip(ARGUMENTS)
        if not TOOL_NAME.fullmatch(name) or not (has_tag or name in calls.tools):
            return
        follows = yield from cursor.next_of("{", CALLS)
        if follows == "{":
            yield from cursor.skip_space()
            out.begin_call(name)
            if (yield from read_arguments(cursor, out.add_arguments, calls.shape_of(name))):
                out.end_call()
        elif has_tag and (follows or (follows == "" and cursor.turn_ended)):
            out.add_call(name, "{}")
        else:
            return
        cursor.mark_used()

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        head = lark.rule(f"({lark.tag(_ID)} /{_ANY_ID}/)? {lark.tag(ARGUMENTS)}")
        options = (
            f'"{tool.name}" {head} {lark.json(arguments_schema(tool), strict=tool.strict)}'
            for tool in tools
        )
        call = lark.rule(one_of(options))
        return call + f" ({lark.tag(CALLS)} {call})*" * parallel

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "".join(CALLS + call.name + ARGUMENTS + to_json(call.arguments) for call in calls)


class MistralList(Mistral, Untagged):
    """The format of Mistral 7B, Mixtral 8x22B, Nemo and Small 3: one list of all the calls."""

    bare_opener, closer = '\n[{"name"', "}]"

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        own_id = f'/, "id": "{_ANY_ID}"/?'
        return f'" "? {list_grammar(lark, tools, parallel=parallel, last=own_id)}'

    def write(self, calls: Sequence[ToolCall]) -> str:
        return CALLS + write_list(calls)
