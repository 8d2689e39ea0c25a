"""Real clients that keep a service busy, and remember all that they received."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.clients import grpc_client, openai_client
from tests.support.server import wait_until

PROMPT = list(range(3, 43))
TOKENS = 4


class Traffic:
    """One client for each way to ask. Each keeps its connection, and none retries."""

    def __init__(self, client, stub, key, model):
        self.answers, self.errors = [], []  # an answer is a tuple of token ids
        self.stopping = threading.Event()
        self._client, self._stub, self._model = client, stub, model
        self._metadata = [("authorization", f"Bearer {key}")]
        self.ways = (self._whole, self._streamed, self._grpc, self._grpc_streamed)

    def repeat(self, way):
        while not self.stopping.wait(0.05):
            try:
                self.answers.append(tuple(way()))
            except Exception as error:
                self.errors.append(f"{way.__name__}: {error!r}")

    def wait_for_more(self, count=8):
        wanted = len(self.answers) + count
        wait_until(lambda: self.errors or len(self.answers) >= wanted)

    def _complete(self, **options):
        # With a salt, a reply is drafted from the ones before it.
        extra = {"return_token_ids": True, "ignore_eos": True, "cache_salt": "traffic"}
        return self._client.completions.create(
            model=self._model,
            prompt=PROMPT,
            max_tokens=TOKENS,
            temperature=0,
            extra_body=extra,
            **options,
        )

    def _whole(self):
        return self._complete().choices[0].token_ids

    def _streamed(self):
        return [id_ for chunk in self._complete(stream=True) for id_ in chunk.choices[0].token_ids]

    def _call(self, method):
        request = pb.GenerateRequest(
            token_ids={"ids": PROMPT},
            max_tokens=TOKENS,
            sampling={"temperature": 0},
            ignore_eos=True,
        )
        return method(request, metadata=self._metadata, timeout=120)

    def _grpc(self):
        return self._call(self._stub.Generate).choices[0].token_ids

    def _grpc_streamed(self):
        replies = self._call(self._stub.GenerateStream)
        return [id_ for reply in replies for each in reply.choices for id_ in each.token_ids]


@contextmanager
def traffic(service, model, key="unused"):
    """No request may fail."""
    with openai_client(service, key) as client, grpc_client(service) as stub:
        load = Traffic(client, stub, key, model)
        with ThreadPoolExecutor() as pool:
            for way in load.ways:
                pool.submit(load.repeat, way)
            try:
                yield load
            finally:
                load.stopping.set()
    assert load.errors == [], load.errors


class LongStream:
    """Reads a stream that outlasts the test. `end` holds why it ended, if it did."""

    def __init__(self, service, max_tokens):
        body = {"prompt": [1], "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
        self.tokens, self.end, self._closing = 0, None, False
        connection = service.send("POST", "/v1/completions", body | {"return_token_ids": True})
        self._thread = threading.Thread(target=self._read, args=(connection,), daemon=True)
        self._thread.start()
        self.goes_on(1)

    def _read(self, connection):
        line = b""
        try:
            with closing(connection):
                for line in filter(bytes.strip, connection.getresponse()):
                    if line.startswith(b":") and not self._closing:
                        continue  # a keep-alive
                    if self._closing or b'"choices"' not in line:
                        return
                    self.tokens += len(json.loads(line[6:])["choices"][0]["token_ids"])
        finally:
            self.end = line or "cut"

    def goes_on(self, tokens):
        wanted = self.tokens + tokens
        wait_until(lambda: self.end or self.tokens >= wanted)
        assert self.end is None

    def close(self):
        self._closing = True
        self._thread.join()
