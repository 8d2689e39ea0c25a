"""What `moesaic serve` prints once it is ready. Its commands must work as they are pasted."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from moesaic.checkpoint.config import config_for
from moesaic.checkpoint.pooling import pools
from moesaic.checkpoint.tokenizer_files import tokenizer_file
from moesaic.cluster.local.ports import reachable_host
from moesaic.core.settings import Settings
from moesaic.host.ports import address
from moesaic.router.api.keys import CLIENT_KEY_VARIABLE, ApiKeys
from moesaic.text.chat_template import read_templates


def banner(settings: Settings, model_folder: Path, seconds: float) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{address(reachable_host(settings.host), settings.port)}"
    route, fields = _example(settings, model_folder)
    request, chats = {"model": settings.model_name, **fields}, "messages" in fields
    chat = f"\n  {_own_command()} chat --url {shlex.quote(url)}\n" if chats else ""
    key = note = ""
    if ApiKeys().required:
        key = f' -H "Authorization: Bearer ${CLIENT_KEY_VARIABLE}"'
        note = f", with a key in {CLIENT_KEY_VARIABLE}"
    return f"""
Serving {settings.model_name}, ready in {seconds:.1f} s

  HTTP  {scheme}://{address(settings.host, settings.port)}
  gRPC  {address(settings.host, settings.grpc_port)}

Try it{note}:

  curl {shlex.quote(url + route)} -H 'Content-Type: application/json'{key} \\
    -d {shlex.quote(json.dumps(request))}
{chat}"""


def _example(settings: Settings, folder: Path) -> tuple[str, dict[str, object]]:
    """Return a route that this model answers, and a request's fields."""
    if not pools(settings, folder):
        prompt = _example_prompt(folder, has_template=settings.chat_template is not None)
        route = "/v1/chat/completions" if "messages" in prompt else "/v1/completions"
        return route, prompt | {"max_tokens": 64}
    pooling, has_tokenizer = config_for(settings, folder).pooling, tokenizer_file(folder)
    assert pooling is not None
    if pooling.classifies and pooling.size == 1 and has_tokenizer:
        return "/v1/rerank", {"query": "Where is Paris?", "documents": ["In France.", "Cats purr."]}
    route = "/classify" if pooling.classifies else "/v1/embeddings"
    return route, {"input": "Hello!" if has_tokenizer else [1, 2, 3]}


def _example_prompt(folder: Path, *, has_template: bool) -> dict[str, object]:
    if tokenizer_file(folder) is None:
        return {"prompt": [1, 2, 3], "return_token_ids": True}
    if not has_template and read_templates(folder).default is None:
        return {"prompt": "Once upon a time"}
    return {"messages": [{"role": "user", "content": "Hello!"}]}


def _own_command() -> str:
    script = Path(sys.executable).with_name("moesaic")
    if not script.exists():
        return shlex.join([sys.executable, "-m", "moesaic"])
    return "moesaic" if shutil.which("moesaic") == str(script) else shlex.quote(str(script))
