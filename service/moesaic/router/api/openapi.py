"""Describes the routes as OpenAPI, from the requests' models and the handlers' docstrings."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema
from starlette.routing import Route

from moesaic import __version__
from moesaic.router.api.adapter import Json
from moesaic.router.api.models import Model


class ErrorDetail(BaseModel):
    message: str
    type: str


class Error(BaseModel):
    error: ErrorDetail


class _Generator(GenerateJsonSchema):
    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """A union's schema, without the choice that `ByType` adds to refuse other types."""
        choices = [each for each in schema["choices"].values() if each["type"] != "function-plain"]
        return self.get_flattened_anyof([self.generate_inner(each) for each in choices])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def describe_routes(routes: Sequence[Route], bodies: Mapping[str, Sequence[type[Model]]]) -> Json:
    """Build the OpenAPI document. `bodies` has the models that each POST route takes."""
    models: list[type[BaseModel]] = [Error]
    models += (model for each in bodies.values() for model in each)
    references, definitions = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    error = _json(references[Error, "validation"])
    failure = {"description": "An error that names its cause.", "content": error}
    paths = {}
    for route in routes:
        answer: Json = {"description": "The answer."}
        operation: Json = {"responses": {"200": answer, "default": failure}}
        taken, posts = bodies.get(route.path, ()), "POST" in (route.methods or ())
        if posts:
            schemas = [references[model, "validation"] for model in taken]
            content = _json({"anyOf": schemas} if schemas[1:] else schemas[0])
            operation["requestBody"] = {"required": True, "content": content}
            answer["content"] = _json({"type": "object"})
            if "stream" in taken[0].names:
                answer["content"]["text/event-stream"] = {}
        if route.path == "/health":
            operation["security"] = []
            operation["responses"]["503"] = {"description": "No shard is ready."}
        operation["summary"] = (taken[0] if taken else route.endpoint).__doc__ or ""
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ]
        paths[route.path_format] = {"post" if posts else "get": operation}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Moesaic",
            "version": __version__,
            "description": "The fields that change a reply. A null counts as absent. Replies have "
            "the shapes of OpenAI's and Anthropic's APIs.",
        },
        "security": [{}, {"bearer": []}, {"apiKey": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
            "schemas": definitions["$defs"],
        },
    }


def _json(schema: JsonSchemaValue) -> Json:
    return {"application/json": {"schema": schema}}
