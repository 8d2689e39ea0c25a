"""schemathesis sends what the spec allows and what it does not, to a real engine."""

import json
import sys
from pathlib import Path

import pytest

from moesaic.engine.loop import EngineLoop
from moesaic.router.api.http import create_app
from moesaic.router.api.routes import absent_routes
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine
from tests.support.router_stack import RouterStack
from tests.support.tool_chats import save_tagged_tokenizer
from tests.support.tools import run

# A client's own deadline gives a 504, and another model's name would hide all other fields.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body.pop("timeout", None)
        if isinstance(case.body.get("model"), str):
            del case.body["model"]
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    size = save_tagged_tokenizer(folder).get_vocab_size()
    save_tiny_checkpoint("llama", folder, vocab_size=size, max_position_embeddings=160)
    with RouterStack(folder) as stack:
        stack.add_shard(shard=EngineLoop(tiny_engine(folder, enforce_eager=True)))
        yield stack


def test_the_spec_lists_every_route(stack):
    paths = json.loads(stack.request("/openapi.json")[1])["paths"]
    assert {*paths, "/openapi.json"} == {
        route.path_format for route in create_app(stack.router).routes
    } - {route.path for route in absent_routes(stack.router)}


@pytest.mark.parametrize(
    ("phases", "examples"),
    [("fuzzing", 10), pytest.param("coverage,fuzzing", 300, marks=pytest.mark.slow)],
)
@pytest.mark.timeout(3000)
def test_no_request_gets_a_server_error(stack, tmp_path, monkeypatch, phases, examples):
    (tmp_path / "hooks.py").write_text(HOOKS)
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", str(tmp_path / "hooks.py"))
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    options = f"--phases={phases}", f"--max-examples={examples}", f"--checks={checks}", "--seed=1"
    command = Path(sys.executable).with_name("schemathesis"), "run", f"{stack.url}/openapi.json"
    print(
        run(
            *command, *options, "--suppress-health-check=all", "--request-timeout=120", cwd=tmp_path
        )
    )
    assert stack.metric("moesaic_requests_total", outcome="error") == 0  # as within a stream
    assert stack.metric("moesaic_requests_total", outcome="ok") > 0
    assert stack.metric("moesaic_requests_total", outcome="invalid") > 0
