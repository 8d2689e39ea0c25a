"""Ties the results in a chat to the calls that they answer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from moesaic.text.chats import Message, ToolCall


def _nine_characters(name: str, number: int) -> str:
    return f"c{number:08d}"  # Mistral's templates take no other length


def renumbered(
    messages: Iterable[Message], id_of: Callable[[str, int], str] = _nine_characters
) -> Iterator[Message]:
    """Give each call an id of its own, from its name and its place in the chat. Results follow."""
    numbers = count()
    waiting: dict[str, deque[str]] = {}  # our ids by the client's, which may repeat
    answered: set[str] = set()
    for message in messages:
        if message.tool_calls:
            calls = [
                ToolCall(id_of(c.name, next(numbers)), c.name, c.arguments)
                for c in message.tool_calls
            ]
            waiting |= {given.id: deque() for given in message.tool_calls}
            for given, call in zip(message.tool_calls, calls, strict=True):
                waiting[given.id].append(call.id)
            waiting[""] = deque(call.id for call in calls)  # for results that name no call
            yield _linked(message, message.name, tuple(calls), message.tool_call_id)
        elif message.role == "tool" and (ids := waiting.get(message.tool_call_id or "")):
            while len(ids) > 1 and ids[0] in answered:
                ids.popleft()
            answered.add(ids[0])
            yield _linked(message, message.name, (), ids[0])
        else:
            yield message


def in_call_order(messages: Iterable[Message]) -> Iterator[Message]:
    """Put results right after their calls, and name them, for a prompt that shows no ids.

    No two calls may have the same id.
    """
    results: dict[str | None, list[Message]] = {}
    others: list[Message] = []
    for message in messages:
        results |= {call.id: [] for call in message.tool_calls}
        is_answer = message.role == "tool" and message.tool_call_id in results
        (results[message.tool_call_id] if is_answer else others).append(message)
    for message in others:
        yield message
        for call in message.tool_calls:
            for result in results[call.id]:
                yield _linked(result, call.name, (), call.id)


def _linked(
    message: Message, name: str | None, calls: tuple[ToolCall, ...], call_id: str | None
) -> Message:
    # dataclasses.replace would take a tenth of the router's time for a turn of a long chat.
    return Message(message.role, message.content, name, message.reasoning, calls, call_id)
