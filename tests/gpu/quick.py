"""The pytest plugin that picks the tests of `make test-gpu ARGS=quick`.

The run fails unless they reach every kernel, and every kind of layer in every mode.
"""

import re

import pytest

# Patterns of test names, by path. Those in which a pattern captures the same text share a model,
# so they go to one worker. A family that is added to tests/families/ is picked up by itself.
SELECTION = {
    "tests/parallel/test_layouts.py": [r"granitemoe-dp2\+ep-(flashinfer|collective)"],
    "tests/parallel/test_masks.py": [r"tp2\+ep"],
    "tests/parallel/test_deepseek_and_fp8.py": [r"travel_in_fp8.*flashinfer-dp2"],
    "tests/engine/test_design_rules.py": [r"test_rule_.*(qwen3_5_moe)", "warm_up_missed"],
    "tests/engine/test_speculation.py": [r"every_accepted_count\[(qwen3_5_moe-mtp|qwen3_5-ngram)"],
    "tests/engine/test_text_drafts.py": ["only_those_with_its_salt"],
    "tests/engine/test_narrow_head.py": ["on_a_gpu"],
    "tests/engine/test_drafters.py": ["random_weights"],
    "tests/engine/test_shared_prefixes.py": [r"nested_prefixes.*(qwen3_5_moe|deepseek_v3)-"],
    "tests/engine/test_windows.py": [r"(?:long_texts|second_turn).*(mistral|smollm3)"],
    "tests/engine/test_fp8.py": ["published_checkpoint.*(qwen3_moe|deepseek)", "fp8_cache.*llama"],
    "tests/engine/test_images.py": [
        "images_straddle_them.*qwen(?:2_5|3)_vl",
        "is_never_cut.*gemma4",
    ],
    "tests/engine/test_host_tier.py": ["resumes.*(gpt_oss|nemotron_h)", "under_cancels"],
    "tests/engine/test_grammars.py": ["likeliest_that_the_pattern_allows.*qwen3_moe"],
    "tests/models/test_families.py": [
        r"(?:chunks_beside|a_next_turn)\w+\[(\w+)",
        r"plain_reference.*(deepseek_v4)",
    ],
    "tests/models/test_deepseek_v4.py": ["hit_on_the_host"],
    "tests/models/test_keys.py": ["layers_may_differ"],
    "tests/quant/test_published.py": ["dense_layers.*(awq]|ct-mxfp4)", "in_graphs.*modelopt-mixed"],
    "tests/adapters/test_models.py": ["every_family.*qwen3_next"],
    "tests/checkpoint/test_reading.py": [""],
    "tests/kernels": [""],
}

_missed_by_worker = []


def pytest_configure(config):
    config.args = list(SELECTION)


@pytest.hookimpl(wrapper=True)  # so that xdist sees the groups
def pytest_collection_modifyitems(items):
    chosen = []
    for path, patterns in SELECTION.items():
        tests = [item for item in items if item.nodeid.startswith(path)]
        for pattern in patterns:
            found = [(test, match) for test in tests if (match := re.search(pattern, test.name))]
            if not any(test.get_closest_marker("gpu") for test, _ in found):
                raise pytest.UsageError(f"No GPU test of {path} matches {pattern}.")
            for test, match in found:
                model = match[1] if match.groups() else test.name
                group = re.sub(r"\W", "_", f"{test.path.stem} {model}")
                test.add_marker(pytest.mark.xdist_group(group), append=False)
                chosen.append(test)
    items[:] = chosen
    return (yield)


@pytest.fixture(scope="session", autouse=True)
def _note_what_is_reached(request):
    from tests.support.reach import noting_what_is_reached

    with noting_what_is_reached() as missed:
        yield
    request.config.workeroutput["missed"] = list(missed)


@pytest.fixture(autouse=True)
def _share_the_card():
    import torch

    yield
    torch.cuda.empty_cache()


def pytest_testnodedown(node):
    if "missed" in getattr(node, "workeroutput", ()):  # unless it has crashed
        _missed_by_worker.append(set(node.workeroutput["missed"]))


def pytest_sessionfinish(session):
    if _missed_by_worker and (missed := set.intersection(*_missed_by_worker)):
        print(f"\nNo test of {__name__} reached: {', '.join(sorted(missed))}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
