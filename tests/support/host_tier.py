"""Traffic that overflows a tiny cache, and real ranks whose copies run late or fail."""

import random
from collections import Counter, defaultdict

import torch

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.engine.engine import Engine
from moesaic.kernels import ops
from moesaic.runner.copier import Copier
from moesaic.runner.results import PendingResult

SMALL_CACHE = {"kv_cache_tokens": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64}
TIER = {"kv_offloading_size": 1 / 64}


def disturb_copies(index, patch=setattr):
    """A `set_up`. Each rank's copies end at their own pace, and two of rank 1's fail."""
    rng, launch, move = random.Random(index), Copier._launch, ops.move_pages
    made = Counter()

    def late(copier, copy):
        if copier.pools[0].pieces.is_cuda:  # behind a few milliseconds of sleep
            with torch.cuda.stream(copier._stream):
                torch.cuda._sleep(rng.randrange(10**7))
            return launch(copier, copy)
        return lambda: launch(copier, copy)() if rng.random() < 0.3 else None

    def unreliable(device, host, pairs, to_host):
        made[to_host] += not host.is_cuda  # unless it warms up
        if index == 1 and made[to_host] == 3:
            move(device, host, pairs[:, : pairs.shape[1] // 2].contiguous(), to_host)
            raise torch.OutOfMemoryError("in mid-copy")
        move(device, host, pairs, to_host)

    patch(Copier, "_launch", late)
    patch(ops, "move_pages", unreliable)
    patch(PendingResult, "overlaps", True)


def wait_for_memory(rank, _=None):
    rank.copies.copier.memory.wait()


def run_chats(rank, seed):
    """Return the texts of five chats' turns, and the statistics. Some have a cancelled twin."""
    engine, vocab = Engine(rank, adaptive_speculation=False), rank.runner.model.spec.vocab_size
    rng, texts, cancels = random.Random(seed), defaultdict(list), []
    chats = [rng.choices(range(vocab), k=rng.randint(50, 70)) for _ in range(5)]

    def take_turn(chat, turn):
        sampling, salt = SamplingParams(temperature=0), b"salt" * (chat == 0)
        names = [f"{chat} {turn}"] + ["cancelled"] * ((chat + turn) % 5 == 0 and not cancels)
        for name in reversed(names):
            engine.add([SequenceRequest(name, chats[chat][:], 26, sampling, cache_salt=salt)])
        cancels.extend(names[1:])

    for chat in range(len(chats)):
        take_turn(chat, 0)
    while engine.has_work:
        for update in engine.step():
            if update.id == "cancelled":
                continue
            texts[update.id] += update.token_ids
            chat, turn = map(int, update.id.split())
            if update.finish_reason and turn < 2:
                chats[chat] += [*texts[update.id], chat, turn]
                take_turn(chat, turn + 1)
        scheduler = engine.scheduler
        if any(each.request.id == "cancelled" for each in (*scheduler.copying, *scheduler.running)):
            engine.abort([cancels.pop()])
    step = None
    while step != (step := rank.topology.heartbeat.step):  # until its peers are done too
        engine.step()
    return dict(texts), engine.stats()
