"""Times a decode rank's read of a prompt's pages: python -m benchmarks.bench_transfers

The pages are Qwen3-30B-A3B's, and the prefill shard is another process on this machine.
"""

import multiprocessing
import random
import time

import torch

from moesaic.core.layout import Layout
from moesaic.core.loans import Loan
from moesaic.core.step import PAGE_SIZE
from moesaic.models.spec import Part
from moesaic.runner.host_memory import HostMemory
from moesaic.runner.page_layout import Heads, Piece
from moesaic.runner.transport import Transport

TOKENS, ROUNDS = 4096, 5
PIECES = [Piece(PAGE_SIZE, (Heads(4, 128 * 2),))] * 2 * 48
PAGES, PAGE_BYTES = TOKENS // PAGE_SIZE, len(PIECES) * PAGE_SIZE * 4 * 128 * 2


def rank_of(tp, rank):
    memory = HostMemory([(PAGES, PAGE_BYTES // tp)], torch.device("cpu"))
    memory.start_pinning(lambda: False)
    memory.wait()
    return Transport(memory, [PIECES], Part(layout=Layout(tp), rank=rank), "127.0.0.1")


def lend(pipe, tp):
    ranks = [rank_of(tp, rank) for rank in range(tp)]
    pipe.send([each.memory for each in ranks])
    pipe.recv()


def read(transport, loan):
    began = time.perf_counter()
    transport.start(loan, [random.sample(range(PAGES), PAGES)])
    while not (outcomes := transport.outcomes()):
        time.sleep(0.001)
    assert outcomes == [True]
    return time.perf_counter() - began


def main():
    processes = multiprocessing.get_context("spawn")
    for their_tp, own_tp in ((1, 1), (2, 1), (1, 2)):
        ours, theirs = processes.Pipe()
        (lender := processes.Process(target=lend, args=(theirs, their_tp), daemon=True)).start()
        transport = rank_of(own_tp, 0)
        loan = Loan(ours.recv(), [random.sample(range(PAGES), PAGES)])
        used = time.process_time()
        seconds = min(read(transport, loan) for _ in range(ROUNDS))
        used = (time.process_time() - used) / ROUNDS
        rate = PAGES * PAGE_BYTES / own_tp / seconds / 1e9
        print(
            f"tp{their_tp} to tp{own_tp}: {TOKENS} tokens in {seconds * 1e3:.0f} ms, "
            f"{rate:.1f} GB/s a rank, with {used * 1e3:.0f} ms of its CPU"
        )
        ours.send(None)
        lender.join()


if __name__ == "__main__":
    main()
