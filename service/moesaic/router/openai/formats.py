"""Reads what a reply must match, in OpenAI's spelling and in vLLM's."""

from moesaic.core.errors import InvalidRequestError
from moesaic.router.json_values import parse_object
from moesaic.router.request import Constraint
from moesaic.router.web.fields import Fields
from moesaic.router.web.options import read_strings


def read_constraint(body: Fields) -> Constraint | None:
    outputs = body.nested("structured_outputs")
    given = [
        read_format(body.nested("response_format"), "json_schema"),
        *_read_vllms(outputs, ""),
        *_read_vllms(body, "guided_"),  # its older names
    ]
    if outputs.take("json_object", bool):
        given.append(Constraint.any_object(outputs.path("json_object")))
    outputs.finish()
    if len(found := list(filter(None, given))) > 1:
        raise InvalidRequestError(found[1].field, f"cannot go with {found[0].field}")
    return found[0] if found else None


def read_format(wanted: Fields, under: str | None = None) -> Constraint | None:
    """Chats have the schema's fields under a key of their own, and responses do not."""
    kind, constraint = wanted.choose("type", "text", "json_object", "json_schema"), None
    if kind == "json_object":
        constraint = Constraint.any_object(wanted.name)
    elif kind == "json_schema":
        inner = wanted.nested(under) if under else wanted
        schema, strict = inner.require("schema", dict), bool(inner.take("strict", bool))
        constraint = Constraint(inner.path("schema"), schema, strict=strict)
        inner.finish(["name", "description"])
    wanted.finish()
    return constraint


def _read_vllms(fields: Fields, prefix: str) -> list[Constraint]:
    found = []
    if (schema := fields.take_any(name := prefix + "json")) is not None:
        if not isinstance(schema, dict):
            schema = parse_object(fields.path(name), schema if isinstance(schema, str) else "0")
        found.append(Constraint(fields.path(name), schema))
    if (regex := fields.take(name := prefix + "regex", str)) is not None:
        found.append(Constraint(fields.path(name), regex=regex))
    if fields.peek(name := prefix + "choice") is not None:
        found.append(Constraint(fields.path(name), choices=read_strings(fields, name)))
    return found
