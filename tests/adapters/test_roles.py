"""Adapters on prefill and decode groups. A page is of use only under the adapter that made it."""

import pytest

from tests.support.admin import ADMIN
from tests.support.engines import random_prompts
from tests.support.roles import EAGER, around_loans, roles_here, split, transfers
from tests.support.trainer import assert_logprobs_of

[PROMPT] = random_prompts([100], 256)
LORA = {"enable_lora": True}


def load(stack, folder):
    body = {"lora_name": "mine", "lora_path": str(folder), "load_inplace": True}
    stack.do("/v1/load_lora_adapter", body)


def check(stack, reference, **fields):
    assert_logprobs_of(reference, PROMPT, stack.sample(PROMPT, **fields)["choices"][0])


def test_an_adapter_changes_between_two_groups(llama):
    with roles_here(llama.root / "base", **LORA) as (stack, _, decode):
        load(stack, llama.root / "wide")
        check(stack, llama.models[""])
        check(stack, llama.models["wide"], model="mine")
        assert transfers(stack, decode) == (2, 0)

        with around_loans(after=lambda: load(stack, llama.root / "few")):
            [choice] = stack.sample(PROMPT, model="mine", cache_salt="replaced")["choices"]
        assert_logprobs_of(llama.models["wide"], PROMPT, choice, end=1)
        assert_logprobs_of(llama.models["few"], PROMPT, choice, start=1)

        body = {"prompt": PROMPT, "model": "mine", "cache_salt": "gone", "ignore_eos": True}
        with around_loans(after=lambda: stack.do("/v1/unload_lora_adapter", {"lora_name": "mine"})):
            status, text = stack.request("/v1/completions", body, ADMIN)
        assert status == 404
        assert "adapter" in text


@pytest.mark.slow
def test_the_groups_split_an_adapter_differently(llama):
    with split(llama.root / "base", ["tp2", "tp1"], **EAGER | LORA) as (stack, _, decode):
        load(stack, llama.root / "wide")
        check(stack, llama.models["wide"], model="mine")
        assert transfers(stack, decode) == (1, 0)
