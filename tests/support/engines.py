"""Drives an engine in this process, and keeps the logits behind each token."""

import random
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import torch

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.core.settings import Settings
from moesaic.core.step import (
    MAX_DRAFTS,
    REJECTED,
    DecodeRow,
    GraphMode,
    PageGrant,
    PrefillRow,
    SharedPrefix,
    SlotSetup,
    StepPlan,
    StepShape,
    pages_for,
)
from moesaic.engine.engine import Engine
from moesaic.parallel.agree import agree
from moesaic.scheduling.draft_policy import DraftPolicy

GREEDY = SamplingParams(temperature=0)


@dataclass
class Generation:
    token_ids: list = field(default_factory=list)
    logits: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    step_sizes: list = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: str | None = None


def tiny_engine(folder, device="cpu", **settings):
    defaults = {"dtype": "float32", "kv_cache_tokens": 8192, "gpu_memory_utilization": 0.1}
    defaults["kv_offloading_size"] = 0  # as on the CPU
    settings = defaults | drafts_only_if_named(settings)
    return Engine.load(Settings(model=str(folder), device=device, **settings))


def drafts_only_if_named(settings):
    """Spare a test the default drafts' graphs. `speculative_tokens=None` is the real default."""
    named = any(name.startswith("speculative") for name in settings)
    return settings if named else settings | {"speculative_tokens": 0}


@contextmanager
def ragged_drafts(seed=0):
    """Give each sequence its own number of drafts, anew in every step."""
    rng, counts = random.Random(seed), [0, 0, *range(1, MAX_DRAFTS), *[MAX_DRAFTS] * 6]
    with mock.patch.multiple(
        DraftPolicy,
        vote=lambda *_: rng.choice([0, 2, *[MAX_DRAFTS] * 6]),
        wanted=property(lambda _: rng.choices(counts, k=256)),
    ):
        yield


def random_prompts(lengths, vocab_size=512, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


def generate(engine, prompts, max_tokens, sampling=GREEDY, **options):
    """Run the prompts together. `sampling` is one for all, or a list with one for each."""
    each = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
    requests = [
        SequenceRequest(str(index), prompt, max_tokens, each[index], **options)
        for index, prompt in enumerate(prompts)
    ]
    return run_all(engine, requests)


def run_all(engine, requests):
    runner, results = engine.rank.runner, defaultdict(Generation)
    launch, scale = runner.launch, runner.model.spec.logit_scale

    def keep_logits(plan, shape, masks):
        owners = {sequence.slot: sequence.request.id for sequence in engine.scheduler.running}
        output = launch(plan, shape, masks)
        rows = [row for row, n in zip(plan.decodes, plan.spans, strict=True) for _ in range(n)]
        rows += plan.prefills
        tokens = output.result.wait().token_ids if plan.drafts else [0] * len(rows)
        for row, logits, token in zip(rows, output.logits, tokens, strict=True):
            if getattr(row, "samples", True) and token != REJECTED:
                results[owners[row.slot]].logits.append(logits.float() * scale)
        return output

    engine.add(requests)
    with mock.patch.object(runner, "launch", keep_logits):
        while engine.has_work:
            for update in engine.step():
                result = results[update.id]
                result.token_ids += update.token_ids
                result.step_sizes.append(len(update.token_ids))
                result.prompt_logprobs += update.prompt_logprobs
                result.logprobs += update.logprobs
                result.cached_tokens = update.cached_tokens
                result.finish_reason = update.finish_reason
    for result in results.values():
        del result.logits[len(result.token_ids) :]  # of the tokens that were accepted after its end
    return [results[request.id] for request in requests]


def reference_logits(model, prompt, output):
    """transformers' logits for each token of `output`, given those before it."""
    ids = torch.tensor([[*prompt, *output[:-1]]], device=model.device)
    with torch.no_grad():
        return model(ids, use_cache=False, logits_to_keep=len(output)).logits[0].float()


def assert_matches(reference, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_logits(reference, prompt, result.token_ids)
        torch.testing.assert_close(torch.stack(result.logits).cpu(), expected, atol=5e-4, rtol=0)
        assert result.token_ids == expected.argmax(1).tolist()


def assert_no_late_compiles(engine):
    if engine.rank.runner.device.type == "cuda":  # the CPU compiles nothing
        assert engine.stats().late_compiles == 0


def prefill_plan(prompts, decodes=0):
    """Prompts in fresh slots and pages, after decodes of the one-page sequences before them."""
    prefills, grants, page = [], [], decodes
    for slot, prompt in enumerate(prompts, decodes):
        prefills.append(PrefillRow(slot, 0, prompt, True))
        grants.append(PageGrant(slot, 0, range(page, page := page + pages_for(len(prompt)))))
    setups = [SlotSetup(row.slot, GREEDY, 0, row.token_ids, (), row.slot) for row in prefills]
    return StepPlan(
        decodes=tuple(map(DecodeRow, range(decodes))),
        prefills=tuple(prefills),
        setups=tuple(setups),
        grants=tuple(grants),
    )


def eager_shape(plan):
    return StepShape(GraphMode.EAGER, plan.num_tokens)


def start_sequences(engine, count):
    """Leave `count` short sequences in the first slots, each on the page of its slot's number."""
    prompts = random_prompts([1 + slot % 3 for slot in range(count)], engine.info.vocab_size)
    plan = prefill_plan(prompts)
    engine.rank.runner.launch(plan, eager_shape(plan))


def outputs_of(engine, plan, shape):
    """Run a step, return copies of its tensors, and undo its advance so that it can run again."""
    runner = engine.rank.runner
    state = [runner.slots.state.lengths, runner.slots.state.next_tokens]
    state += [part[:, : plan.num_rows] for part in runner.caches.states]
    before = [part.clone() for part in state]
    tensors = [tensor.clone() for tensor in runner.launch(plan, shape)[:3]]
    for part, old in zip(state, before, strict=True):
        part.copy_(old)
    return tensors


def edge_steps(engine):
    """Yield (plan, shape) for a full step of each bucket, and for one with a token more."""
    capacity, buckets = engine.rank.memory.capacity, engine.buckets
    for rows in sorted({size + extra for size in buckets.decode for extra in (0, 1)}):
        if rows <= capacity.max_sequences:
            start_sequences(engine, rows)
            plan = prefill_plan([], decodes=rows)
            yield plan, agree(plan, buckets)
    for rows in (size for size in buckets.verify if size <= capacity.max_sequences):
        start_sequences(engine, rows)  # they share nothing, but are planned as if they did
        plan = replace(prefill_plan([], decodes=rows), prefixes=(SharedPrefix(range(rows), 0),))
        yield plan, agree(plan, buckets)
    for tokens in sorted({size + extra for size in buckets.piecewise for extra in (0, 1)}):
        if tokens <= capacity.max_step_tokens:
            decodes = tokens % 3  # mixed steps too
            start_sequences(engine, 2)
            lengths = [2, tokens - decodes - 2]
            plan = prefill_plan(random_prompts(lengths, engine.info.vocab_size, tokens), decodes)
            yield plan, agree(plan, buckets)


@contextmanager
def never_waiting(engine):
    """Fail any launch that waits for the GPU. Yields the plans launched so far."""
    launch, plans = engine.rank.runner.launch, []

    def checked(plan, shape, masks):
        plans.append(plan)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(plan, shape, masks)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with mock.patch.object(engine.rank.runner, "launch", checked):
        yield plans
