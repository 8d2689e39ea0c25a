"""Each published shape, cut to a few layers, in bfloat16. Run with -s to see the errors."""

import pytest
import torch

from moesaic.engine.engine import Engine
from moesaic.graphs.buckets import Buckets
from tests.support.bf16_error import errors_against_float32, write_cut
from tests.support.engines import assert_no_late_compiles, generate, random_prompts
from tests.support.family import published_configs, tiny_families
from tests.support.real_shapes import loaded, transformers_twin

OUTPUT = 64  # tokens, so that no single near tie between two experts decides an error
CUTS = [
    pytest.param(*case, id=str(case[1])) for case in published_configs() if case[1].layers != ()
]


def check(family, folder, longest, **settings):
    settings |= {"dtype": "bfloat16", "max_num_seqs": 4, "language_model_only": True}
    limits = {"max_model_len": longest + OUTPUT, "kv_cache_tokens": longest + 1024}
    with loaded(folder, **limits, **settings) as holder:
        rank = holder.engine.rank
        model, packed = rank.runner.model, family.packed_experts
        twin = transformers_twin(folder, model, family.twin, packed_experts=packed)
        fp8 = any(each.dtype == torch.float8_e4m3fn for each in model.parameters())
        prompts = random_prompts([longest, longest // 10, 5], holder.engine.info.vocab_size)
        for mode, buckets in {"replayed": holder.engine.buckets, "eager": Buckets()}.items():
            engine = Engine(rank)
            engine.buckets = buckets
            results = generate(engine, prompts, OUTPUT)
            ours, theirs = errors_against_float32(twin, prompts, results, fp8_inputs=fp8)
            print(f"\n{folder.name}, {mode}: ours {ours:.4f}, transformers' own {theirs:.4f}")
            assert theirs < (0.2 if fp8 else 0.1), "the reference is too noisy to judge by"
            assert ours <= (1.5 if fp8 else 2) * theirs
            assert bool(engine.stats().eager_steps) == (mode == "eager")
            assert_no_late_compiles(engine)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "published"), CUTS)
def test_logits_are_within_bf16_error(tmp_path_factory, family, published):
    """The long prompt passes every window, and the 2,048 keys that an indexer selects."""
    folder = write_cut(family, published, tmp_path_factory.mktemp(str(published), numbered=False))
    free, total = torch.cuda.mem_get_info()  # other tests may share the card
    check(family, folder, 2600, max_num_batched_tokens=512, gpu_memory_utilization=free / total / 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({family.name for family, _ in published_configs()}))
def test_so_are_a_tiny_shapes_on_the_cpu(tmp_path, name):
    family = tiny_families()[name]
    family.save(family.model(), tmp_path)
    check(family, tmp_path, 100, max_num_batched_tokens=32, device="cpu")
