"""What gpt-oss has beyond the suite of all families: its real sizes, and its experts' biases."""

import pytest

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.declaration import declare_model
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.engine.loop import EngineLoop
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.dialects import HARMONY
from tests.support.engines import assert_matches, random_prompts, tiny_engine
from tests.support.rank_jobs import greedy, run_requests, run_turns
from tests.support.ranks import start_ranks
from tests.support.real_shapes import config_folder
from tests.support.router_stack import RouterStack
from tests.support.tool_chats import save_tagged_tokenizer

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 32}


@pytest.mark.parametrize(
    ("name", "file_bytes"), [("gpt-oss-20b", 13_761_264_768), ("gpt-oss-120b", 65_248_815_744)]
)
def test_the_weights_take_what_the_published_files_do(name, file_bytes):
    spec = read_config(config_folder(name))
    sinks_in_float32 = 2 * 64 * spec.num_layers
    assert declare_model(spec, spec.part()).weight_bytes(2) == file_bytes + sinks_in_float32


def test_half_the_layers_cache_only_their_window():
    spec = read_config(config_folder("gpt-oss-120b"))
    assert spec.token_bytes(2) == dict.fromkeys((128, None), 18 * 2 * 8 * 64 * 2)


@pytest.mark.parametrize(
    ("tp", "widths"), [(2, [1440] * 2), (4, [736] * 2 + [704] * 2), (8, [384] * 2 + [352] * 6)]
)
def test_ranks_cut_an_expert_between_its_groups_and_one_adds_its_bias(tp, widths):
    spec = read_config(config_folder("gpt-oss-120b"))
    spec.check_layout(layout := Layout(tp=tp))
    parts = [spec.shard(spec.part(layout, rank)).moe for rank in range(tp)]
    assert sorted((each.width for each in parts), reverse=True) == widths
    assert sum(each.down_bias for each in parts) == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp2", "tp4", "tp2xdp2", "tp2+ep"])
def test_biases_count_once_in_other_layouts(tmp_path, layout):
    keys = {"intermediate_size": 160}  # five groups, for up to four ranks
    folder = save_tiny_checkpoint("gpt_oss_mxfp4", tmp_path, **keys)
    prompts = random_prompts([50, 3])
    turns = [[greedy(str(n), prompt, 4) for n, prompt in enumerate(prompts)]]
    with start_ranks(folder, layout, **LIMITS) as ranks:
        for results in ranks.on_leaders(run_turns, [turns] * ranks.layout.dp):
            assert_matches(tiny_model("gpt_oss_mxfp4", **keys), prompts, results)


def test_biases_and_scales_move_with_their_experts(tmp_path):
    """A few tokens, repeated, make a few experts hot. The last prompt then reaches them all."""
    folder = save_tiny_checkpoint("gpt_oss_mxfp4", tmp_path)
    only_those = SamplingParams(temperature=0, logit_bias=((0, 100), (1, 100)))
    hot = [[SequenceRequest("hot", [0] * 30, 24, only_those)]] + [[]] * 28
    prompts, balancing = random_prompts([50]), {"enable_eplb": True, "eplb_step_interval": 8}
    with start_ranks(folder, "dp2+ep", **balancing, **LIMITS) as ranks:
        assert sum(stats.expert_moves for _, stats in ranks.on_leaders(run_requests, [hot] * 2)) > 0
        for results in ranks.on_leaders(run_turns, [[[greedy("all", prompts[0], 3)]]] * 2):
            assert_matches(tiny_model("gpt_oss_mxfp4"), prompts, results)


def test_float16_is_refused(tmp_path):
    folder = save_tiny_checkpoint("gpt_oss_mxfp4", tmp_path)
    with pytest.raises(StartupError, match="overflows in float16"):
        tiny_engine(folder, dtype="float16")


def test_a_copy_without_a_chat_template_chats_in_harmony(tmp_path):
    save_tiny_checkpoint("gpt_oss_mxfp4", tmp_path, vocab_size=288)
    tokenizer = save_tagged_tokenizer(tmp_path, None, *HARMONY)
    engine = tiny_engine(tmp_path, enforce_eager=True)
    biases = {tokenizer.token_to_id("<|channel|>"): 100, ord("a"): 50}
    biases[tokenizer.token_to_id("<|end|>")] = -100
    with RouterStack(tmp_path) as stack:
        stack.add_shard(shard=EngineLoop(engine))
        more = {"thinking_token_budget": 3, "guided_choice": ["yes"]}
        [choice] = stack.chat(logit_bias=biases, max_tokens=60, extra_body=more).choices
    assert (choice.message.reasoning, choice.message.content) == ("aaa", "yes")
