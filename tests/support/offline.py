"""Batch files, and scripted shards in place of the processes of `LLM` and `run-batch`."""

import asyncio
import json
from dataclasses import replace

from moesaic.offline import service
from moesaic.rpc.shard_server import ShardServer
from tests.support.scripted_shard import INFO, SECRET, ScriptedShard
from tests.support.toy_tokenizer import END, VOCAB_SIZE, save_toy_tokenizer

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 2**17,
    "vocab_size": VOCAB_SIZE,
}


def save_weightless(folder, **tokenizer):
    """A model for `load_format="dummy"`."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return save_toy_tokenizer(folder, **tokenizer)


def echo(request):
    """A script that repeats the prompt's last letters and ends."""
    return [[*[id_ for id_ in request.prompt_ids[-10:] if id_ < 128][-8:], END]]


def scripted_groups(monkeypatch, **info):
    shard = ScriptedShard(replace(INFO, **info))
    shard.script = echo
    return groups_of(shard, monkeypatch)


def groups_of(shard, monkeypatch):
    """Let a shard in this process stand for every group from now on, and return it."""

    class Group:
        name, secret = "here", SECRET

        def __init__(self, settings, number):
            self._server = ShardServer(shard, SECRET)

        async def start(self):
            return [await self._server.start("127.0.0.1")]

        async def wait_for_fault(self):
            await asyncio.Future()

        async def close(self):
            await self._server.stop(0)

    monkeypatch.setattr(service, "ChildGroup", Group)
    return shard


def completion_line(custom_id, prompt, **body):
    fields = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions"}
    return json.dumps(fields | {"body": {"prompt": prompt, **body}}, ensure_ascii=False)


def write_lines(path, lines):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)
    return path


def read_lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def text_of(result):
    return result["response"]["body"]["choices"][0]["text"]
