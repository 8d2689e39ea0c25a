"""Names what gave each result, so that a resumed run cannot mix two models unasked."""

from collections.abc import Mapping
from hashlib import blake2b

# With the model's files, these settings decide what it answers.
SHAPING = {
    *("hf_overrides", "chat_template", "default_chat_template_kwargs", "generation_config"),
    *("override_generation_config", "tool_call_parser", "quantization", "load_format"),
    *("max_image_tokens", "min_pixels", "max_pixels", "runner", "convert", "pooler_config"),
}


class Identity:
    def __init__(self, model: object, adapters: Mapping[str, str]) -> None:
        """`adapters` has digests by name. Each counts only for the lines that ask for it."""
        self._base = _tag(model)
        self._adapted = {name: _tag((model, digest)) for name, digest in adapters.items()}

    def tag(self, request_model: str) -> str:
        return self._adapted.get(request_model, self._base)


def _tag(value: object) -> str:
    return blake2b(repr(value).encode(), digest_size=6).hexdigest()
