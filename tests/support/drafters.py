"""Tiny random drafters as `speculators`' own torch models, saved in its layout or SpecForge's."""

import json
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from moesaic.runner.model_drafters import _ModelDrafter
from scripts.speculators_models import FOLDER, import_speculators
from tests.support.engines import run_all
from tests.support.family import SHARED, randomize

CLASSES = {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}
_TAPS = {"eagle3": "eagle_aux_hidden_state_layer_ids"}


def speculators():
    if not FOLDER.exists():
        pytest.skip("speculators is not installed. Run `make tools`.")
    return import_speculators()


def sliding(window, *kinds):
    """Keys for layers that are each "sliding" or "full"."""
    types = [f"{kind}_attention" for kind in kinds]
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": types}


@dataclass(frozen=True)
class Design:
    method: str
    layout: str = "speculators"
    taps: tuple | None = (0, 1, 2)  # as `speculators` counts. None is EAGLE-3's default.
    keys: dict = field(default_factory=dict)  # of `speculators`' config
    layer: dict = field(default_factory=dict)
    own_embedding: bool = False


class Drafter:
    """A drafter for one of transformers' models."""

    def __init__(self, design, target):
        self.design, self.target, config = design, target, target.config.get_text_config()
        eagle, library = design.method == "eagle3", speculators()
        layer = {
            "model_type": "llama" if eagle else "qwen3",
            "num_hidden_layers": 1 if eagle else 2,
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "intermediate_size": 80,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "max_position_embeddings": 32,  # published ones are below their targets' too
            "rms_norm_eps": 1e-3,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        }
        layer = transformers.AutoConfig.for_model(**layer | design.layer)
        layer._attn_implementation = "eager"
        keys = {"draft_vocab_size": config.vocab_size}
        keys |= {} if eagle else {"block_size": 4, "mask_token_id": 7}
        keys |= {"markov_rank": 16} if design.method == "dspark" else {}
        keys[_TAPS.get(design.method, "aux_hidden_state_layer_ids")] = design.taps
        proposals = [library.proposals.GreedyTokenProposalConfig(speculative_tokens=4)]
        keys["speculators_config"] = library.SpeculatorsConfig(
            algorithm=design.method,
            proposal_methods=proposals,
            default_proposal_method="greedy",
            verifier=library.VerifierConfig(name_or_path=None, architectures=[]),
        )
        kind = getattr(library.models, f"{CLASSES[design.method]}DraftModel")
        config = kind.config_class(transformer_layer_config=layer, **keys | design.keys)
        self.model = model = randomize(kind(config)).eval().requires_grad_(False)
        self.token_ids = torch.arange(layer.vocab_size)  # of its logits
        if model.use_draft_vocab:
            order = torch.randperm(layer.vocab_size, generator=torch.Generator().manual_seed(0))
            self.token_ids = order[: model.draft_vocab_size].sort().values
            model.t2d[self.token_ids] = True
            model.d2t.copy_(self.token_ids - torch.arange(model.draft_vocab_size))
        elif not eagle:
            model.lm_head.weight.copy_(target.lm_head.weight.detach())
        table = target.get_input_embeddings().weight.detach()
        model.embed_tokens.weight.copy_(table.flip(0) if design.own_embedding else table)

    def save(self, folder):
        if self.design.layout == "speculators":
            self.model.save_pretrained(folder)
            return str(folder)
        design, config = self.design, self.model.config
        keys = config.transformer_layer_config.to_diff_dict()
        outputs = design.taps and [tap - 1 for tap in design.taps]
        left_out = ("verifier_",) + ("embed_tokens",) * (not design.own_embedding)
        if design.method == "eagle3":
            keys |= {"architectures": ["LlamaForCausalLMEagle3"]}
            keys |= {"draft_vocab_size": config.draft_vocab_size}
            keys |= {"eagle_config": {_TAPS["eagle3"]: outputs}} if outputs else {}
        else:
            left_out += ("lm_head",)
            own = {"mask_token_id": config.mask_token_id, "target_layer_ids": outputs}
            if design.method == "dspark":
                own |= {"projector_type": "dspark", "markov_rank": config.markov_rank}
            keys |= {"architectures": [f"{CLASSES[design.method]}DraftModel"], "dflash_config": own}
            keys |= {"block_size": config.block_size}
            keys["num_target_layers"] = self.target.config.get_text_config().num_hidden_layers
        only_layer = "midlayer." if design.method == "eagle3" else "layers.0."
        tensors = {
            name.replace("layers.0.", only_layer): tensor
            for name, tensor in self.model.state_dict().items()
            if not name.startswith(left_out)
        }
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(keys))
        save_file(tensors, folder / "model.safetensors")
        return str(folder)

    @torch.no_grad()
    def tapped(self, run_target):
        """Return the target's states, as it reads them, while `run_target` runs over a text."""
        decoder, states = self.target.get_decoder(), defaultdict(list)
        final_norm = getattr(decoder, "norm_f", None) or decoder.norm
        hooks = [
            module.register_forward_pre_hook(lambda _, x, n=n: states[n].append(x[0][0].clone()))
            for n, module in enumerate([*decoder.layers, final_norm])
        ]
        run_target()
        for hook in hooks:
            hook.remove()
        layers = len(decoder.layers)
        taps = self.design.taps or (2, layers // 2, layers - 3)
        return torch.cat([torch.cat(states[n]) for n in taps], 1)

    @torch.no_grad()
    def logits(self, text, tapped, drafts):
        """Return the logits behind each of the drafts that follow a text."""
        model, anchor, models = self.model, len(text) - 1, speculators().models
        ids = torch.tensor([[*text, *drafts, *[0] * 20]])
        states = F.pad(tapped[:anchor], (0, 0, 0, ids.shape[1] - anchor))[None]
        if self.design.method == "eagle3":
            found = []
            hook = model.lm_head.register_forward_hook(lambda _, __, y: found.append(y))
            model(states[:, :-1], ids[:, 1:], torch.zeros_like(ids[:, 1:]), ttt_steps=len(drafts))
            hook.remove()
            return torch.cat(found)[:, anchor - 1]
        anchors, last = torch.arange(ids.shape[1])[None] == anchor, states[..., : model.hidden_size]
        core = getattr(models, self.design.method).core
        with mock.patch.object(core, "compute_metrics", return_value=(0, {})) as metrics:
            model(states, ids, anchors, last, torch.zeros_like(ids), max_anchors=1)
        return metrics.call_args.args[0][0, 1 - model.config.sample_from_anchor :][: len(drafts)]


def save_config(method, folder, head_dim=32):
    """Write a drafter for a tiny model, to load at random. It needs no `speculators`."""
    keys = SHARED | {"architectures": [f"{CLASSES[method]}DraftModel"], "head_dim": head_dim}
    keys |= {"target_layer_ids": [0, 1], "draft_vocab_size": 450}
    keys |= (
        {"num_hidden_layers": 1} if method == "eagle3" else {"block_size": 4, "mask_token_id": 7}
    )
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(keys))
    return str(folder)


class Round(NamedTuple):
    length: int  # of the text that it starts from
    drafts: list
    logits: list


@contextmanager
def keeping_logits():
    """Engines that load in here copy their drafters' logits to `kept`, in their graphs too."""
    set_up, pick = _ModelDrafter.__init__, _ModelDrafter._pick

    def set_up_with_room(self, own, target, capacity, *rest):
        set_up(self, own, target, capacity, *rest)
        self.kept = target.embedding.new_zeros((capacity.max_drafting, self._logits_width))

    def keep_and_pick(self, logits, ctx):
        self.kept[: len(logits)].copy_(logits)
        pick(self, logits, ctx)

    with mock.patch.multiple(_ModelDrafter, __init__=set_up_with_room, _pick=keep_and_pick):
        yield


def run_with_rounds(engine, requests):
    """Return the results, and each request's rounds of drafting."""
    runner, rounds = engine.rank.runner, defaultdict(list)
    run, state = runner._run, runner.slots.state

    def run_and_note(work, inputs, *rest):
        before = inputs.draft_index.tolist()
        run(work, inputs, *rest)
        owners = {sequence.slot: sequence.request.id for sequence in engine.scheduler.running}
        for row, (slot, index) in enumerate(zip(inputs.slots.tolist(), before, strict=True)):
            if slot in owners and inputs.draft_index[row] > index:
                if index == 0:
                    rounds[owners[slot]].append(Round(int(state.lengths[slot]) + 1, [], []))
                rounds[owners[slot]][-1].drafts.append(int(state.next_tokens[slot, index + 1]))
                rounds[owners[slot]][-1].logits.append(runner.drafter.kept[row].cpu().clone())

    with mock.patch.object(runner, "_run", run_and_note):
        return run_all(engine, requests), [rounds[request.id] for request in requests]


def assert_drafts_match(drafter, request, result, rounds, run_target=None, compared=None):
    """Compare some rounds' logits with `speculators`'. `compared` limits a round's drafts."""
    text = [*request.prompt_ids, *result.token_ids]
    tapped = drafter.tapped(run_target or (lambda: drafter.target(torch.tensor([text]))))
    rounds = [each for each in rounds if each.length + len(each.drafts) < len(text)]
    assert rounds
    for length, drafts, logits in rounds[:: max(len(rounds) // 4, 1)]:
        expected = drafter.logits(text[:length], tapped, drafts)[:compared]
        actual = torch.stack(logits)[:compared, : expected.shape[1]]
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
        if request.sampling.temperature == 0:
            assert drafts[:compared] == drafter.token_ids[expected.argmax(1)].tolist()
