"""Joins what a request demands of its reply into one grammar: reasoning, answer and tool calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llguidance._lib import regex_to_lark

from moesaic.core.errors import InvalidRequestError
from moesaic.router.request.generation_request import Constraint
from moesaic.text.calls.layout import Layout
from moesaic.text.calls.reasoning import Thinking
from moesaic.text.chats import Chat, Tool
from moesaic.text.grammar.gbnf import nested_lark
from moesaic.text.grammar.lark import Lark, literal, one_of
from moesaic.text.grammar.loosening import Loosening
from moesaic.text.grammar.schemas import Schema
from moesaic.text.grammar.trial import Problem

_MAX_COMPLEX_TOOLS = 256  # with more, their number is the cause, and trying each would take long


@dataclass(frozen=True, slots=True)
class Grammars:
    """Builds requests' grammars for one model."""

    layout: Layout
    tag_ids: Mapping[str, int]
    problem_with: Callable[[str], Problem | None]

    def is_needed(self, constraint: Constraint | None, chat: Chat | None) -> bool:
        return constraint is not None or (chat is not None and self.layout.needs_grammar(chat))

    def build(self, constraint: Constraint | None, chat: Chat | None, thinking: Thinking) -> str:
        """Write a request's grammar and try it, to refuse a bad one early. It can take seconds."""
        tools = chat.callable_tools if chat else []
        if chat is not None and chat.tool_choice.mode == "required":
            constraint = None
        grammar = self._write(constraint, chat, tools, thinking)
        if not (problem := self.problem_with(grammar)):
            return grammar
        search = Loosening(self._problem_with_schema)
        if constraint is not None:
            constraint = self._usable_constraint(constraint, thinking, search)
            grammar = self._write(constraint, chat, tools, thinking)
            if not (problem := self.problem_with(grammar)):
                return grammar
        if problem.too_complex and len(tools) > _MAX_COMPLEX_TOOLS:
            _refuse_if(problem, "tools")
        usable = [self._usable_tool(each, search) for each in tools]
        grammar = self._write(constraint, chat, usable, thinking)
        _refuse_if(self.problem_with(grammar), "tools")
        return grammar

    def _usable_constraint(
        self, constraint: Constraint, thinking: Thinking, search: Loosening
    ) -> Constraint:
        problem = self.problem_with(self._write(constraint, None, [], thinking))
        if problem and constraint.schema is not None and not constraint.strict:
            trial = self._problem_with_schema
            schema = search.loosened(constraint.schema, trial, problem, mends=False)
            if schema is not None:
                return replace(constraint, schema=schema)
        _refuse_if(problem, constraint.field)
        return constraint

    def _usable_tool(self, tool: Tool, search: Loosening) -> Tool:
        """Return the tool with a schema that can be enforced, loosened unless it is strict."""

        def trial(schema: Mapping[str, Any] | None) -> Problem | None:
            assert self.layout.calls is not None
            lark, tools = Lark(self.tag_ids), [replace(tool, parameters=schema)]
            calls = self.layout.calls.grammar(lark, tools, parallel=False)
            return self.problem_with(lark.grammar(calls))

        if not (problem := trial(tool.parameters)):
            return tool
        if not tool.strict and not (problem.too_complex and search.is_late):
            schema = search.loosened(tool.parameters or {}, trial, problem, mends=True)
            if schema is not None or not problem.too_complex:
                return replace(tool, parameters=schema or {"type": "object"})
        raise InvalidRequestError("tools", f"cannot be enforced: {tool.name}: {problem.cause}")

    def _problem_with_schema(self, schema: Schema) -> Problem | None:
        lark = Lark(self.tag_ids)
        return self.problem_with(lark.grammar(lark.json(schema, strict=False)))

    def _write(
        self,
        constraint: Constraint | None,
        chat: Chat | None,
        tools: Sequence[Tool],
        thinking: Thinking,
    ) -> str:
        lark = Lark(self.tag_ids)
        answer = None if constraint is None else _answer(lark, constraint)
        start = self.layout.reply_grammar(lark, answer, chat, tools, thinking)
        given = repr((constraint, [tool.parameters for tool in tools]))
        # A pattern can spell a tag without holding it.
        has_patterns = (
            bool(constraint and (constraint.regex or constraint.grammar)) or "'pattern" in given
        )
        spells_tags = has_patterns or any(tag in given for tag in self.tag_ids)
        return lark.grammar(start, may_spell_tags=spells_tags)


def _answer(lark: Lark, constraint: Constraint) -> str:
    if constraint.grammar is not None:
        return lark.rule(nested_lark(constraint.field, constraint.grammar))
    if constraint.schema is not None:
        return lark.json(constraint.schema, strict=constraint.strict)
    if constraint.choices is not None:
        return lark.terminal(one_of(map(literal, constraint.choices)))
    return lark.terminal(f"/{regex_to_lark(constraint.regex or '(?:)')}/")


def _refuse_if(problem: Problem | None, field: str) -> None:
    if problem:
        raise InvalidRequestError(field, f"cannot be enforced: {problem.cause}")
