"""What the suites know of a family. Each file of tests/families/ lists its own in `FAMILIES`."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
import transformers

SHARED = {
    "vocab_size": 512,
    "max_position_embeddings": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


@dataclass(frozen=True)
class Published:
    """A real config: a folder of shared/model-configs."""

    name: str
    # The layers that a GPU compares with transformers. Each list with an entry a layer is cut to
    # them. None keeps all, and () leaves the config out of that test.
    layers: tuple[int, ...] | None = None
    changes: Mapping = field(default_factory=dict)  # for that test. None removes a key.
    label: str = ""  # tells two cuts of one config apart
    keys: Mapping | None = None  # if there is no such folder: where it differs from transformers'

    def __str__(self):
        return f"{self.name}-{self.label}" if self.label else self.name


@dataclass(frozen=True, eq=False)
class Family:
    """A tiny model of a family. Override the methods where its checkpoints are unusual."""

    name: str
    keys: Mapping  # those that differ from `SHARED`
    model_type: str | None = None  # transformers', if it is not `name`
    published: tuple[Published, ...] = ()
    # Its MTP head's `random_head(model)`, `run_head(model, head, hidden, next_ids)`
    # and `save_with_head(model, head, folder)`.
    head: ModuleType | None = None
    packed_experts: bool = False  # in a real shape's reference, where they take 16-bit inputs
    quick_layouts: tuple[str, ...] = ("tp2", "dp2+ep")  # the others are tested as `slow`

    def __str__(self):
        return self.name

    def config(self, keys):
        return transformers.AutoConfig.for_model(self.model_type or self.name, **keys)

    def build(self, config):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def randomize(self, model, spread):
        return randomize(model, spread=spread)

    def save(self, model, folder):
        """Write the model, and its MTP head, with the publisher's tensor names."""
        if self.head:
            self.head.save_with_head(model, self.head.random_head(model), folder)
        else:
            model.save_pretrained(folder)

    def run_head(self, model, head, hidden, next_ids, drafted):
        """The last `drafted` hidden states are the head's own."""
        return self.head.run_head(model, head, hidden, next_ids)

    def states_for_head(self, model, token_ids):
        return model.get_decoder()(token_ids, use_cache=False).last_hidden_state

    def head_hidden(self, head, states):
        """What the output head reads of the MTP head's own states."""
        return states

    def twin(self, folder):
        """transformers' text model for a config, whose tensors have our first names."""
        return text_model(folder)

    def model(self, spread=0.2, **overrides):
        model = self.build(self.config(deepcopy(SHARED | self.keys | overrides))).eval()
        return model if spread is None else self.randomize(model, spread)


@cache
def tiny_families():
    files = sorted(Path(__file__).parents[1].glob("families/*.py"))
    modules = [import_module(f"tests.families.{file.stem}") for file in files]
    return {each.name: each for module in modules for each in module.FAMILIES}


def published_configs():
    return [(family, each) for family in tiny_families().values() for each in family.published]


def text_model(folder):
    """Return transformers' text model for a config, without weights."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def randomize(model, offset_norms=False, spread=0.2):
    """transformers starts norms at one and biases at zero, which would hide a mix-up of either."""
    generator = torch.Generator().manual_seed(0)
    biases = [each for each in model.named_buffers() if each[0].endswith("correction_bias")]
    for name, weight in [*model.named_parameters(), *biases]:
        from_zero = offset_norms and "linear_attn" not in name and "visual" not in name
        mean = float(("norm" in name or "ln_q" in name) and not from_zero)
        mean -= 3 * name.endswith("A_log")  # or a state would be forgotten within a few tokens
        weight.data.normal_(mean, spread, generator=generator)
    return model
