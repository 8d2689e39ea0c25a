"""Rules 2 to 5 of docs/architecture.md. Each test fails if its rule is broken."""

import gc
from unittest import mock

import pytest
import torch

from moesaic.core.sequence import SamplingParams
from moesaic.core.step import GraphMode, StepShape
from moesaic.engine.engine import Engine
from moesaic.graphs.buckets import Buckets
from moesaic.kernels import ops
from moesaic.kernels.inputs import Dim
from moesaic.parallel.agree import agree
from moesaic.runner import warmup
from moesaic.runner.buffers import REGISTRY
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import (
    assert_no_late_compiles,
    eager_shape,
    edge_steps,
    generate,
    outputs_of,
    prefill_plan,
    random_prompts,
    start_sequences,
    tiny_engine,
)


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen3_5_moe"])
def rank(request, device_type, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_checkpoint(request.param, folder, max_position_embeddings=4096)
    options = {"max_num_seqs": 260, "max_num_batched_tokens": 2100}
    options["speculative_tokens"] = 2 if request.param == "qwen3_5_moe" else 0
    return tiny_engine(folder, device_type, **options).rank


@pytest.fixture
def engine(rank):
    return Engine(rank)


@pytest.fixture(params=["decode", "mixed"])
def padded_step(engine, request):
    """Five rows in the decode graph of 8, or 13 tokens in the piecewise graph of 16."""
    start_sequences(engine, 5)
    plan = prefill_plan(random_prompts([8] if request.param == "mixed" else []), decodes=5)
    shape = agree(plan, engine.buckets)
    assert shape.num_tokens - plan.num_tokens == 3
    return plan, shape


def assert_same_outputs(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_rule_2_junk_in_every_buffer_changes_nothing(engine, padded_step):
    plan, shape = padded_step
    expected = outputs_of(engine, plan, eager_shape(plan))
    for buffer in engine.rank.runner.buffers.whole:
        buffer.fill_(torch.nan if buffer.is_floating_point() else 3)
    assert_same_outputs(outputs_of(engine, plan, shape), expected)


def test_rule_2_a_smaller_step_pads_every_buffer_again(engine):
    start_sequences(engine, 8)
    for rows in (8, 5):
        engine.rank.runner.launch(prefill_plan([], rows), StepShape(GraphMode.DECODE, 8))
    whole = engine.rank.runner.buffers.whole
    for (name, declared), buffer in zip(REGISTRY.items(), whole, strict=True):
        axis = declared.shape.index(Dim.ROWS if Dim.ROWS in declared.shape else Dim.TOKENS)
        assert (buffer.narrow(axis, 5, 3) == declared.padding).all(), name
    assert whole.slots[:8].tolist() == [0, 1, 2, 3, 4, -1, -1, -1]
    assert whole.seq_lens.dtype == torch.int64


@pytest.mark.parametrize("mode", [GraphMode.EAGER, GraphMode.PIECEWISE, GraphMode.DECODE])
def test_rule_2_every_mode_reads_the_registry(engine, mode):
    start_sequences(engine, 8)
    plan, shape, runner = prefill_plan([], 8), StepShape(mode, 8), engine.rank.runner
    plain, prepare = outputs_of(engine, plan, shape), runner.caches.prepare

    def shift_positions(*args):
        runner.buffers.whole.positions.add_(5)
        prepare(*args)

    with mock.patch.object(runner.caches, "prepare", shift_positions):
        shifted = outputs_of(engine, plan, shape)
    assert (shifted[2] - plain[2]).abs().amax(1).min() > 0.01


def test_rule_3_padding_owns_no_memory(engine, padded_step):
    plan, shape = padded_step
    runner = engine.rank.runner
    states = runner.caches.states
    for part in filter(torch.is_floating_point, states):
        part.normal_()
    pages = [part.flatten(0, 1) for part in runner.caches.pages]
    for part in pages:
        part.normal_()
    runner.slots.state.lengths[[6, -1]] = 9
    before, old_states = ([part.clone() for part in each] for each in (pages, states))
    lengths = runner.slots.state.lengths.clone()
    runner.launch(plan, shape)

    written = [16 * slot + 1 + slot % 3 for slot in range(5)]
    written += range(80, 88) if plan.prefills else []
    for old, new in zip(before, pages, strict=True):
        assert (old != new).flatten(1).any(1).nonzero().flatten().tolist() == written
    for old, new in zip(old_states, states, strict=True):
        changed = (old.view(torch.int32) != new.view(torch.int32)).flatten(2).any(dim=(0, 2))
        owners = changed.nonzero().flatten().tolist()
        # Every row writes its ring. Some write their matrices, and others only their backlog.
        assert set(owners) <= set(plan.slots)
        assert new is not runner.caches.recurrent[0].states.recent or owners == plan.slots
    assert torch.equal(runner.slots.state.lengths[plan.num_rows :], lengths[plan.num_rows :])


def test_rule_3_nan_in_padding_reaches_no_real_row(engine, padded_step):
    plan, shape = padded_step
    model, embed = engine.rank.runner.model, ops.embed
    expected = outputs_of(engine, plan, eager_shape(plan))

    def poison(out, token_ids, _shard):
        embed(out, token_ids, model.embedding, 1.0)
        out[plan.num_tokens :] = torch.nan

    with mock.patch.object(model, "embed", poison):
        assert_same_outputs(outputs_of(engine, plan, shape), expected)


def test_rule_3_warm_up_covers_every_mode(engine):
    generate(engine, random_prompts([2049]), 2)
    generate(engine, random_prompts([3] * 260 + [700, 1, 33]), 3)
    stats = engine.stats()
    assert min(stats.eager_steps, stats.piecewise_steps, stats.decode_graph_steps) > 0
    assert_no_late_compiles(engine)


def test_steps_leave_no_tensor_for_the_garbage_collector(engine):
    """A serving rank seldom runs it, so they would pile up on the device."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        generate(engine, random_prompts([2060, 3, 40]), 3, SamplingParams(top_p=0.9, logprobs=2))
        gc.collect()
        assert not [each for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_rule_3_serving_refuses_a_graph_that_warm_up_did_not_capture(engine):
    start_sequences(engine, 3)
    with pytest.raises(KeyError):
        engine.rank.runner.launch(prefill_plan([], 3), StepShape(GraphMode.DECODE, 3))


@pytest.mark.gpu
def test_rule_3_a_kernel_that_warm_up_missed_is_counted(tmp_path):
    # A process compiles each variant once, so no other test may have this width.
    folder = save_tiny_checkpoint("llama", tmp_path, intermediate_size=104)
    with mock.patch.object(warmup, "_build_kernels"):
        engine = tiny_engine(folder, "cuda", enforce_eager=True)
    assert_no_late_compiles(engine)
    generate(engine, random_prompts([40]), 2)
    with pytest.raises(AssertionError):
        assert_no_late_compiles(engine)


def test_rule_4_graphs_start_from_embeddings(engine, padded_step):
    """Embeddings that belong to no token, as an image's do, reach a replay."""
    plan, shape = padded_step
    model = engine.rank.runner.model
    from_text = outputs_of(engine, plan, shape)
    image = torch.randn(16, model.spec.hidden_size)
    with mock.patch.object(model, "embed", lambda out, *_: out.copy_(image[: len(out)])):
        replayed, eager = (outputs_of(engine, plan, each) for each in (shape, eager_shape(plan)))
    assert_same_outputs(replayed, eager)
    assert torch.equal(replayed[0].cpu(), image[: plan.num_tokens])
    assert (replayed[2] - from_text[2]).abs().amax(1).min() > 0.01
    assert_same_outputs(outputs_of(engine, plan, shape), from_text)


def test_rule_5_a_replay_returns_what_eager_returns_at_every_bucket_edge(engine):
    model, replayed_shapes = engine.rank.runner.model, set()
    for plan, shape in edge_steps(engine):
        with mock.patch.object(model, "forward", wraps=model.forward) as forward:
            actual = outputs_of(engine, plan, shape)
        assert forward.called == (shape.mode is GraphMode.EAGER)
        assert_same_outputs(actual, outputs_of(engine, plan, agree(plan, Buckets())))
        replayed_shapes.add(shape.graph_key)
    captured = {shape.graph_key for shape in engine.buckets.shapes}
    assert replayed_shapes == {*captured, StepShape(GraphMode.EAGER, 2049).graph_key}
