"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from moesaic.core.errors import InvalidRequestError
from moesaic.router.api.adapter import ApiRequest, Json, count_messages
from moesaic.router.api.anthropic.replies import MessageReply
from moesaic.router.api.anthropic.tools import AnyTool, Choice, Toolbox
from moesaic.router.api.anthropic.turns import Readables, Turn, content_of
from moesaic.router.api.field_types import Integer, Items, Object, Strings, within
from moesaic.router.api.models import Lack, Model
from moesaic.router.api.options import Generating, Templated
from moesaic.router.api.unsupported import SCHEMA_OUTSIDE_FORMAT, lacking_with
from moesaic.router.request.generation_request import Constraint
from moesaic.router.router import MAX_TOKENIZED, Router
from moesaic.text.chats import MAX_TOOLS, Chat, Message, ToolChoice

_FIELD_NAMES = {"prompt": "messages", "stop": "stop_sequences"}
_AUTO = ToolChoice()


class OutputFormat(Model):
    type: Literal["json_schema"] = "json_schema"
    schema_: Object = Field(alias="schema")


class OutputConfig(Model):
    hints = frozenset({"task_budget"})
    lacking = SCHEMA_OUTSIDE_FORMAT

    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(Templated, Generating):
    """The length of the prompt that /v1/messages would make of the same body."""

    lacking = lacking_with(
        prompt="messages",
        system="system",
        limit="max_tokens",
        stop="stop_sequences",
        format="output_config.format",
    ) | {"parallel_tool_calls": Lack("use tool_choice.disable_parallel_tool_use", True)}

    messages: Items[Turn]
    system: Readables = ""
    tools: Annotated[Items[AnyTool], Field(max_length=MAX_TOOLS)] = ()
    tool_choice: Choice | None = None
    max_tokens: Integer | None = None
    stop_sequences: Strings = ()
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # its older name

    def chat(self) -> Chat:
        choice = self.tool_choice.choice() if self.tool_choice else _AUTO
        toolbox, turns = Toolbox(self.tools, choice.name), list[Message]()
        system = content_of(self.system, "system", toolbox)
        last_user = len(self.messages) - 1
        while last_user > 0 and self.messages[last_user].role != "user":
            last_user -= 1
        for n, turn in enumerate(self.messages):
            messages = turn.messages(n, toolbox)  # its changes to the tools outlast its text
            if turn.clear_at == "never" or n >= last_user:
                turns += messages
        values: Json = {"enable_thinking": False}
        if self.output_config and self.output_config.effort:  # as at Anthropic, it is no switch
            values["reasoning_effort"] = self.output_config.effort
        begun = bool(turns) and turns[-1].role == "assistant" and not turns[-1].tool_calls
        return Chat(
            (Message("system", system), *turns) if system and turns else tuple(turns),
            values | self.template_values(),
            toolbox.tools(),
            choice,
            "open" if begun else "reply",
        )

    def wanted(self) -> Constraint | None:
        if self.output_config and (given := self.output_config.format):
            return Constraint("output_config.format.schema", given.schema_)
        if given := self.output_format:
            return Constraint("output_format.schema", given.schema_)
        return None


class MessageRequest(CountRequest):
    """Anthropic's Messages API."""

    max_tokens: Annotated[Integer, within(1)]


def read_message(body: Json, context: int) -> ApiRequest:
    count_messages(body, "messages", context)
    fields = MessageRequest.read(body)
    if fields.max_tokens < 1:
        raise InvalidRequestError("max_tokens", f"must be at least 1, got {fields.max_tokens}")
    request = fields.request(
        (fields.chat(),),
        fields.stop_sequences,
        fields.wanted(),
        # Agents ask for tens of thousands whatever the context, and Anthropic cuts that to fit.
        default_max_tokens=fields.max_tokens,
        **fields.chat_limits(),
    )
    return ApiRequest(
        request, fields.stream, partial(MessageReply, fields.request_id), _FIELD_NAMES
    )


async def count_tokens(router: Router, body: Json, size: int) -> Json:
    count_messages(body, "messages", MAX_TOKENIZED)
    fields = await router.read(size, partial(CountRequest.read, body))
    chat = await router.read(size, fields.chat)
    encoded = await router.tokenize(
        chat, constraint=fields.wanted(), cache_salt=fields.cache_salt, **fields.pixels()
    )
    return {"input_tokens": len(encoded.ids)}
