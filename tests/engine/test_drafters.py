"""EAGLE-3, DFlash and DSpark give `speculators`' logits, and change no text."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.engine.engine import Engine
from moesaic.graphs.buckets import Buckets
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.drafters import (
    Design,
    Drafter,
    assert_drafts_match,
    keeping_logits,
    run_with_rounds,
    save_config,
    sliding,
)
from tests.support.engines import (
    GREEDY,
    assert_no_late_compiles,
    generate,
    random_prompts,
    run_all,
    tiny_engine,
)
from tests.support.family import tiny_families
from tests.support.guided import text_of
from tests.support.toy_tokenizer import VOCAB_SIZE, save_toy_tokenizer
from tests.support.vision import (
    TEXT_ONLY,
    picture,
    request_for,
    save_vision_checkpoint,
    transformers_forward,
    transformers_inputs,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # speculators'

LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 3, "kv_cache_tokens": 128}
NARROW = {"draft_vocab_size": 450}
# Random drafters agree with their targets where the noise, which they share, decides most.
HOT = SamplingParams(temperature=6, seed=1, frequency_penalty=0.5)
EAGLE, DFLASH = Design("eagle3", keys=NARROW), Design("dflash")
DSPARK = Design("dspark", keys=NARROW)


class Served:
    """A target with a drafter, and without."""

    def __init__(self, family, design, folder, device="cpu", sizes=None, **options):
        target = tiny_model(family, **sizes or {})
        tiny_families()[family].save(target, folder / "target")
        self.drafter = Drafter(design, target)
        named = {"speculative_model": self.drafter.save(folder / "drafter")}
        self.rank = tiny_engine(folder / "target", device, **LIMITS | named | options).rank
        plain = LIMITS | options | {"speculative_tokens": 0, "enforce_eager": True}
        self.plain = tiny_engine(folder / "target", device, **plain).rank

    def run(self, requests, **checks):
        engine = Engine(self.rank, adaptive_speculation=False)
        results, rounds = run_with_rounds(engine, requests)
        expected = run_all(Engine(self.plain, prefix_caching=False), requests)
        assert [each.token_ids for each in results] == [each.token_ids for each in expected]
        for each in zip(requests, results, rounds, strict=True):
            assert_drafts_match(self.drafter, *each, **checks)
        assert_no_late_compiles(engine)
        return results, engine.stats()


@pytest.fixture(autouse=True)
def _keeping_logits():
    with keeping_logits():
        yield


def requests_of(lengths, max_tokens=14):
    """A greedy one, and then seeded ones."""
    return [
        SequenceRequest(str(n), prompt, max_tokens, replace(HOT, seed=n) if n else GREEDY)
        for n, prompt in enumerate(random_prompts(lengths))
    ]


def accepted_counts(results):
    return Counter(size - 1 for result in results for size in result.step_sizes[1:-1])


@pytest.mark.parametrize(
    ("family", "design"),
    [("qwen3_5_moe", EAGLE), ("llama", DFLASH), ("qwen3", DSPARK)],
    ids=["eagle3", "dflash", "dspark"],
)
def test_in_graphs_with_chunks_prefix_hits_and_preemption(tmp_path, device_type, family, design):
    served = Served(family, design, tmp_path, device_type)
    requests = requests_of([1, 66, 15], 40)
    requests.append(SequenceRequest("fork", requests[1].prompt_ids[:65], 12, HOT))
    with ExitStack() as stack:  # only replays can run
        for module in served.rank.runner.drafter.model.modules():
            stack.enter_context(mock.patch.object(module, "forward", None))
        results, stats = served.run(requests)
    assert results[-1].cached_tokens > 0
    assert stats.preemptions > 0
    assert accepted_counts(results).keys() >= {0, 1, 2}


QWEN_LAYER = {"model_type": "qwen3", "attention_bias": True}
YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 4.0}
YARN["original_max_position_embeddings"] = 8
MROPE = {"rope_type": "default", "rope_theta": 900.0, "mrope_section": [4, 6, 6]}
DESIGNS = {
    "eagle3-specforge": Design("eagle3", "specforge", (1, 2, 3), NARROW),
    "eagle3-specforge-default-taps": Design("eagle3", "specforge", None, own_embedding=True),
    "eagle3.1": Design(
        "eagle3",
        taps=(8, 3),
        keys={"fc_norm": True, "norm_output": True, "norm_before_residual": True},
        layer=QWEN_LAYER,
    ),
    "eagle3-gpt-oss": Design(
        "eagle3", taps=None, keys={"norm_before_fc": True}, layer={"rope_parameters": YARN}
    ),
    "dflash-specforge": Design("dflash", "specforge", (2, 5, 8), {"block_size": 16}),
    "dflash-windows": Design("dflash", keys=NARROW, layer=sliding(9, "sliding", "full")),
    "dflash-two-way-windows": Design(
        "dflash",
        keys={"sliding_window_non_causal": True, "sample_from_anchor": True},
        layer=sliding(9, "sliding", "sliding"),
    ),
    "dspark-specforge": Design("dspark", "specforge", (1, 4, 7)),
    "dspark-gated": Design(
        "dspark", keys={"markov_head_type": "gated"}, layer={"rope_parameters": MROPE}
    ),
    "dspark-rnn": Design("dspark", keys={"markov_head_type": "rnn", "sample_from_anchor": False}),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_each_layout_and_option(tmp_path, name):
    sizes = {"num_hidden_layers": 8}
    served = Served("qwen3", DESIGNS[name], tmp_path, sizes=sizes, enforce_eager=True)
    served.run(requests_of([33, 2], 20 if name == "dflash-specforge" else 10))
    assert served.rank.runner.model.spec.drafter.model.unknown_keys == ()
    assert served.rank.runner.model.spec.drafter.own_embedding == DESIGNS[name].own_embedding


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_with_random_weights_graphs_draft_what_eager_steps_do(tmp_path, device_type, method):
    target = save_tiny_checkpoint("llama", tmp_path / "target")
    options = LIMITS | {"load_format": "dummy", "adaptive_speculation": False}
    drafter, requests = save_config(method, tmp_path / "drafter"), requests_of([5, 40, 17], 20)
    plain = tiny_engine(target, device_type, enforce_eager=True, **options)
    replaying = tiny_engine(target, device_type, speculative_model=drafter, **options)
    eager = Engine(replaying.rank, adaptive_speculation=False)
    eager.buckets = Buckets()
    for each in zip(*(run_all(e, requests) for e in (replaying, eager, plain)), strict=True):
        assert each[0].token_ids == each[1].token_ids == each[2].token_ids
        assert each[0].step_sizes == each[1].step_sizes
    assert min(replaying.stats().accepted) > 0
    assert_no_late_compiles(replaying)


def test_fewer_drafts_shorten_the_block(tmp_path):
    design = Design("dflash", keys={"block_size": 8})
    served = Served("llama", design, tmp_path, speculative_tokens=2, enforce_eager=True)
    served.drafter.model.block_size = 3
    served.run(requests_of([20]))


@pytest.mark.parametrize("family", ["gemma4_moe", "granite", "nemotron_h", "deepseek_v3"])
def test_other_kinds_of_target(tmp_path, family):
    layers = tiny_model(family).config.get_text_config().num_hidden_layers
    design = replace(EAGLE, taps=(0, layers // 2, layers))
    Served(family, design, tmp_path, enforce_eager=True).run(requests_of([40, 3], 8))


def test_a_target_of_windows_alone_limits_the_drafter_to_its_window(tmp_path):
    served = Served("mistral", DFLASH, tmp_path, enforce_eager=True)
    limited = {"keys": {"sliding_window_non_causal": True}, "layer": sliding(23, *["sliding"] * 2)}
    served.drafter = Drafter(replace(DFLASH, **limited), served.drafter.target)
    served.run(requests_of([90, 20]))


@pytest.mark.parametrize(
    ("design", "window"),
    [
        (Design("eagle3", layer=QWEN_LAYER | sliding(9, "sliding")), 9),
        (Design("dspark", "specforge", (1, 2), layer=sliding(9, "sliding", "sliding")), 8),
    ],
    ids=["eagle3", "specforge"],
)
def test_a_window_that_moves_with_each_draft(tmp_path, design, window):
    """`speculators` holds a window still over a round, so only the first drafts are the same."""
    served = Served("llama", design, tmp_path, enforce_eager=True)
    served.drafter.model.sliding_window = window
    served.run(requests_of([30]), compared=1)


@pytest.mark.parametrize(("family", "design"), [("qwen3_5", EAGLE), ("qwen2_5_vl", DFLASH)])
def test_images(tmp_path, family, design):
    folder = tmp_path / "target"
    target, chat = save_vision_checkpoint(family, folder), [["See ", picture(90, 100), " now"]]
    drafter = Drafter(replace(design, keys={}), target)
    options = {"speculative_model": drafter.save(tmp_path / "drafter"), "enforce_eager": True}
    engine = tiny_engine(folder, adaptive_speculation=False, max_num_batched_tokens=72, **options)
    request = request_for(folder, chat, "0", 10, TEXT_ONLY)
    [result], [rounds] = run_with_rounds(engine, [request])

    def run_target():
        inputs = transformers_inputs(folder, chat)
        expected = transformers_forward(target, inputs, result.token_ids).logits[0]
        actual = torch.stack(result.logits)
        torch.testing.assert_close(actual, expected[:, : actual.shape[1]], atol=1e-3, rtol=0)

    # Only the logits are compared, since its bias against some tokens steers the drafts too.
    assert_drafts_match(drafter, replace(request, sampling=HOT), result, rounds, run_target)


@pytest.mark.parametrize("design", [EAGLE, DSPARK], ids=["eagle3", "dspark"])
def test_a_quantised_target_with_an_fp8_cache(tmp_path, design):
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8", "enforce_eager": True}
    served = Served("qwen3_moe", design, tmp_path, **options)
    prompts, engine = random_prompts([20]), Engine(served.rank, adaptive_speculation=False)
    [result], [plain] = (generate(e, prompts, 24, HOT) for e in (engine, Engine(served.plain)))
    assert result.token_ids == plain.token_ids
    assert max(result.step_sizes) > 1


@pytest.mark.parametrize("design", [EAGLE, DFLASH], ids=["eagle3", "dflash"])
def test_grammars(tmp_path, design):
    model, target = tiny_model("llama", vocab_size=VOCAB_SIZE), tmp_path / "target"
    model.save_pretrained(target)
    save_toy_tokenizer(target)
    drafter = Drafter(replace(design, keys={}), model)
    named = {"speculative_model": drafter.save(tmp_path / "drafter"), "adaptive_speculation": False}
    engines = (tiny_engine(target, **LIMITS, **each) for each in (named, {"enforce_eager": True}))
    request = SequenceRequest("0", [5, 6, 7], 40, HOT, grammar="start: /[ -~]{60}/")
    [result], [plain] = (run_all(each, [request]) for each in engines)
    assert all(" " <= character <= "~" for character in text_of(result.token_ids))
    assert result.token_ids == plain.token_ids
    assert max(result.step_sizes) > 1


def test_a_step_past_the_largest_graph_still_gives_it_every_token(tmp_path):
    sizes = {"max_position_embeddings": 4096}
    room = {"max_num_batched_tokens": 2200, "kv_cache_tokens": 2200, "enforce_eager": True}
    Served("llama", DFLASH, tmp_path, sizes=sizes, **room).run(requests_of([2100], 6))
