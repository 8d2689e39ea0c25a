"""What `moesaic serve` prints once it is ready. Its commands must work as they are pasted."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from moesaic.cluster.local.ports import reachable_host
from moesaic.core.json_files import read_optional_json
from moesaic.core.settings import Settings
from moesaic.router.chat_template import read_template_source


def banner(settings: Settings, model_folder: Path, seconds: float) -> str:
    url = f"http://{reachable_host(settings.host)}:{settings.port}"
    prompt = _example_prompt(model_folder)
    request = {"model": settings.model_name, **prompt, "max_tokens": 64}
    chats = "messages" in prompt
    route = "/v1/chat/completions" if chats else "/v1/completions"
    chat = f"\n  {_own_command()} chat --url {url}\n" if chats else ""
    return f"""
Serving {settings.model_name}, ready in {seconds:.1f} s

  HTTP  http://{settings.host}:{settings.port}
  gRPC  {settings.host}:{settings.grpc_port}

Try it:

  curl {url}{route} -H 'Content-Type: application/json' \\
    -d {shlex.quote(json.dumps(request))}
{chat}"""


def _example_prompt(folder: Path) -> dict[str, object]:
    if not (folder / "tokenizer.json").exists():
        return {"prompt": [1, 2, 3], "return_token_ids": True}
    if read_template_source(folder, read_optional_json(folder / "tokenizer_config.json")) is None:
        return {"prompt": "Once upon a time"}
    return {"messages": [{"role": "user", "content": "Hello!"}]}


def _own_command() -> str:
    script = Path(sys.executable).with_name("moesaic")
    if not script.exists():
        return shlex.join([sys.executable, "-m", "moesaic"])
    return "moesaic" if shutil.which("moesaic") == str(script) else shlex.quote(str(script))
