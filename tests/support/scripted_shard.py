"""A Shard that says what a test tells it to."""

from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

from moesaic.core.sequence import FinishReason, SequenceUpdate, TokenLogprobs
from moesaic.core.shard import ShardInfo, ShardStats
from tests.support.toy_tokenizer import VOCAB_SIZE

SECRET = "between us"
INFO = ShardInfo(
    architecture="ToyForCausalLM",
    vocab_size=VOCAB_SIZE,
    max_model_len=128,
    max_num_seqs=8,
    cache_tokens=1024,
    eos_token_ids=(2, 9),
    dtype="float32",
    device="cpu",
)


def scored(token_id, count):
    """The sampled token has -0.5. The likeliest are "A", "B", ..., at -1, -2, ..."""
    return TokenLogprobs(-0.5, tuple((ord("A") + rank, -1.0 - rank) for rank in range(count)))


class ScriptedShard:
    """`script(request)` lists a sequence's steps, each a token or a list of tokens.

    Like the engine, it ends a sequence at a stop token or at max_tokens. One that outlives its
    script stays open until `step` ends it or it is aborted.
    """

    def __init__(self, info=INFO):
        self.info = info
        self._thread = ThreadPoolExecutor(1)
        self.reset()

    def reset(self):
        self.stats = ShardStats()
        self.script = lambda request: []
        self.score = scored
        self.cached_tokens = 0
        self.queue_seconds, self.preemptions = 0.0, 0  # told with a sequence's first tokens
        self.submitted = []
        self.commands, self.before_command = [], lambda command: None
        self.aborted = []
        self.open = {}
        self._lengths = {}

    def say(self, *steps):
        self.script = lambda request: steps

    def start(self, on_step, on_failure):
        self._on_step, self._on_failure = on_step, on_failure

    def watch(self, on_state):
        self._on_state = on_state

    def command(self, command):
        return self._thread.submit(self._obey, command)

    def _obey(self, command):
        self.commands.append(command)
        self.before_command(command)
        if command.verb == "apply":
            self._on_state(command.state)
        return ""

    def submit(self, requests):
        for request in requests:
            request.check(self.info.vocab_size, self.info.max_model_len)
        self.open |= {request.id: request for request in requests}
        self.submitted += requests
        for step in zip_longest(*map(self.script, requests)):
            self.step({r.id: t for r, t in zip(requests, step, strict=True) if t is not None})

    def abort(self, ids):
        self.aborted += ids
        for id_ in ids:
            self.open.pop(id_, None)

    def step(self, tokens_by_id):
        updates = [
            self._update(request, [tokens] if isinstance(tokens, int) else tokens)
            for id_, tokens in tokens_by_id.items()
            if (request := self.open.get(id_))
        ]
        self._thread.submit(self._on_step, updates)

    def end_all(self):
        updates = [SequenceUpdate(id_, (), (), FinishReason.ABORT) for id_ in self.open]
        self.open = {}
        self._thread.submit(self._on_step, updates)

    def fail(self, error):
        self._thread.submit(self._on_failure, error)

    def _update(self, request, tokens):
        waits = {"queue_seconds": self.queue_seconds, "preemptions": self.preemptions}
        told = {} if request.id in self._lengths else waits
        length = self._lengths[request.id] = self._lengths.get(
            request.id, len(request.output_ids)
        ) + len(tokens)
        reason = None
        if request.stop_token_ids.intersection(tokens):
            reason = FinishReason.STOP
        elif length >= request.max_tokens:
            reason = FinishReason.LENGTH
        if reason:
            self.open.pop(request.id, None)
        count = request.sampling.logprobs
        logprobs = () if count is None else tuple(self.score(token, count) for token in tokens)
        return SequenceUpdate(
            request.id, tuple(tokens), logprobs, reason, self.cached_tokens, **told
        )
