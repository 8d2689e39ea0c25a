"""Measures how many text drafts a trained model accepts, beside those of plain prompt lookup.

    python -m benchmarks.bench_text_drafts ibm-granite/granite-3.1-1b-a400m-instruct replies.json

Drafts change no reply, so the replies are generated once, kept in the file, and replayed for each
rule. With --engine-drafts, the engine drafts while it generates, and its own steps are shown too.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import transformers

from benchmarks.text_workloads import Chat, chats
from moesaic.checkpoint.hub import locate_model
from moesaic.core.sequence import SamplingParams
from moesaic.core.settings import Settings
from moesaic.core.step import MAX_DRAFTS
from moesaic.engine.engine import Engine
from moesaic.kernels.reference.text_drafts import continuation
from moesaic.kernels.text_inputs import END_OF_REPLY
from tests.support.engines import generate, tiny_engine

Rule = Callable[[list[int]], list[int]]  # from a text to its drafts


@dataclass(frozen=True, slots=True)
class Exchange:
    workload: str
    prompt: list[int]
    reply: list[int]
    engine_steps: int = 0  # after the prompt's, if the engine drafted


def prompt_lookup(text: list[int], most: int) -> list[int]:
    """Copy what followed the latest match of the last 4, 3, 2 or 1 tokens."""
    letters = "".join(map(chr, text))
    for size in (4, 3, 2, 1):
        if (start := letters.rfind(letters[-size:], 0, -1)) >= 0:
            return (text[start + size :] * most)[:most]
    return text[-1:] * most


def suffix_decoding(text: list[int], most: int) -> list[int]:
    return continuation(np.array(text), most)


def replay(exchanges: Sequence[Exchange], rule: Rule, *, salted: bool) -> tuple[int, int]:
    """Return the steps after the prompts', and their drafts. With a salt, they run in turn."""
    earlier, steps, drafted = list[int](), 0, 0
    for each in exchanges:
        done = 1
        while done < len(each.reply):
            drafts = rule(earlier + each.prompt + each.reply[:done])
            pairs = zip(drafts, each.reply[done:], strict=False)
            done += 1 + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            steps, drafted = steps + 1, drafted + len(drafts)
        earlier += [*each.reply, END_OF_REPLY] if salted else []
    return steps, drafted


def report(exchanges: Sequence[Exchange]) -> Iterator[str]:
    rules = {
        f"{name}, up to {most}": (partial(rule, most=most), salted)
        for name, rule, salted in (
            ("Prompt lookup", prompt_lookup, False),
            ("Suffix decoding", suffix_decoding, False),
            ("With a cache salt", suffix_decoding, True),
        )
        for most in (4, MAX_DRAFTS)
    }
    for workload in dict.fromkeys(each.workload for each in exchanges):
        own = [each for each in exchanges if each.workload == workload]
        tokens = sum(len(each.reply) - 1 for each in own)
        yield f"{workload}: {len(own)} replies, {tokens} tokens after their first"
        for name, (rule, salted) in rules.items():
            steps, drafted = replay(own, rule, salted=salted)
            yield (
                f"  {name:28}{steps:6} steps{tokens / steps:6.2f} tokens a step"
                f"{drafted / steps:6.1f} drafts a step"
            )
        if steps := sum(each.engine_steps for each in own):
            yield f"  {'The engine':28}{steps:6} steps{tokens / steps:6.2f} tokens a step"


def answer(
    engine: Engine, asked: Sequence[Chat], prompts: list[list[int]], max_tokens: int
) -> list[Exchange]:
    sampling = [
        SamplingParams(temperature=chat.temperature, top_k=20, top_p=0.8, seed=seed)
        for seed, chat in enumerate(asked)
    ]
    ends, drafts = frozenset(engine.info.eos_token_ids), engine.rank.memory.capacity.max_drafts
    results = generate(engine, prompts, max_tokens, sampling, stop_token_ids=ends)
    return [
        Exchange(chat.workload, prompt, each.token_ids, len(each.step_sizes) - 1 if drafts else 0)
        for chat, prompt, each in zip(asked, prompts, results, strict=True)
    ]


def _generate(args: argparse.Namespace) -> list[Exchange]:
    folder = locate_model(Settings(model=args.model), with_weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = [chat for chat in chats() if chat.workload.startswith(args.workload)]
    prompts = tokenizer.apply_chat_template(
        [[{"role": "user", "content": chat.text}] for chat in asked], add_generation_prompt=True
    )["input_ids"]
    options = {"max_model_len": 1024, "max_num_seqs": 32, "kv_cache_tokens": 20000}
    options |= {"speculative_tokens": args.engine_drafts, "adaptive_speculation": False}
    engine = tiny_engine(
        folder,
        args.device,
        dtype="bfloat16",
        enforce_eager=True,
        **options,
        speculative_method="ngram",
    )
    return answer(engine, asked, prompts, 320)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("replies", type=Path, help="generated unless this file exists")
    parser.add_argument("--workload", default="", help="only those whose names begin so")
    parser.add_argument("--engine-drafts", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if not args.replies.exists():
        args.replies.write_text(json.dumps(list(map(asdict, _generate(args)))))
    print(*report([Exchange(**each) for each in json.loads(args.replies.read_text())]), sep="\n")


if __name__ == "__main__":
    main()
