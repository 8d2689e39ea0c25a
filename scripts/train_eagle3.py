"""Trains a small EAGLE-3 head with `speculators`' model and loss, on its target's own replies.

    python -m scripts.train_eagle3 FOLDER

It takes a few minutes of one core. The head knows only questions about Python, and is meant for
checks: FOLDER/held_out.json says what the trainer's model drafts at every token of unseen replies.
"""

import argparse
import builtins
import json
import random
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from scripts.speculators_models import import_speculators

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is {} in Python?", "When should I use {} in Python?")
DRAFTS = 3
REPLY_TOKENS = 64
TRAINED, HELD_OUT = 192, 16  # replies
DRAFT_VOCAB = 1024
EPOCHS = 5


class Reply(NamedTuple):
    """A prompt and its greedy reply, with the target's states at every token."""

    prompt_length: int
    token_ids: torch.Tensor
    tapped: torch.Tensor  # [tokens, 3 * hidden]
    last: torch.Tensor  # before the final norm


def tapped_layers(config) -> list[int]:
    return [2, config.num_hidden_layers // 2, config.num_hidden_layers - 3]


def prompts() -> list[list[int]]:
    names = sorted(name for name in dir(builtins) if name[0] != "_")
    questions = [each.format(name) for name in names for each in QUESTIONS]
    chats = [
        [{"role": "system", "content": "Be clear."}, {"role": "user", "content": question}]
        for question in random.Random(0).sample(questions, TRAINED + HELD_OUT)
    ]
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def replies_to(target, prompts: list[list[int]]) -> list[Reply]:
    width, end = max(map(len, prompts)), target.config.eos_token_id
    ids = torch.tensor([[end] * (width - len(each)) + each for each in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(each)] for each in prompts])
    before_norm = []
    hook = target.model.norm.register_forward_pre_hook(lambda _, x: before_norm.append(x[0]))
    output = target.generate(
        ids,
        attention_mask=mask.long(),
        max_new_tokens=REPLY_TOKENS + 1,  # the last one is not run
        do_sample=False,
        output_hidden_states=True,
        return_dict_in_generate=True,
    )
    hook.remove()
    layers, last = tapped_layers(target.config), torch.cat(before_norm, 1)
    steps = [torch.cat([states[n] for n in layers], 2) for states in output.hidden_states]
    replies = []
    for prompt, *row in zip(prompts, output.sequences, torch.cat(steps, 1), last, strict=True):
        text = list(takewhile(lambda token: token != end, row[0][width:-1].tolist()))
        own = slice(width - len(prompt), width + len(text))
        replies.append(Reply(len(prompt), *(each[own] for each in row)))
    return replies


def new_head(target, replies: list[Reply]):
    """Return an untrained head over the replies' commonest tokens."""
    config = target.config
    texts = torch.cat([each.token_ids[each.prompt_length :] for each in replies])
    counts = texts.bincount(minlength=config.vocab_size)
    kept = counts.argsort(descending=True, stable=True)[:DRAFT_VOCAB].sort().values
    layer = LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.hidden_size,
        num_hidden_layers=1,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=config.max_position_embeddings,
        rms_norm_eps=config.rms_norm_eps,
    )
    return import_speculators().Eagle3DraftModel.from_training_args(
        layer,
        t2d=torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, kept, True),
        d2t=kept - torch.arange(DRAFT_VOCAB),
        draft_vocab_size=DRAFT_VOCAB,
        norm_before_residual=True,
        fc_norm=True,
        norm_output=True,
        ttt_steps=DRAFTS,
        target_layer_ids=tapped_layers(config),
        verifier_name_or_path=TARGET,
        draft_attn_impl="sdpa",
    )


def run(head, reply: Reply):
    """Return the head's drafts, loss and metrics. `speculators` pairs the tokens and states."""
    speculators, positions = import_speculators(), torch.arange(len(reply.token_ids))
    batch = speculators.models.eagle3.data.shift_batch(
        {
            "input_ids": reply.token_ids,
            "hidden_states": reply.tapped,
            "verifier_last_hidden_states": reply.last,
            "loss_mask": positions >= reply.prompt_length,
            "lengths": torch.tensor([len(positions)]),
            "position_ids": positions,
        }
    )
    del batch["lengths"]
    batch["document_ids"] = torch.zeros_like(batch["input_ids"])
    loss = speculators.losses.resolve_loss_config("kl_div", "eager")  # its default needs a GPU
    return head(**{k: each[None] for k, each in batch.items()}, ttt_steps=DRAFTS, loss_config=loss)


def train(head, replies: list[Reply]) -> None:
    weights = [each for each in head.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, total_steps=EPOCHS * len(replies), pct_start=0.1, cycle_momentum=False
    )
    for epoch in range(EPOCHS):
        total = 0.0
        for reply in random.Random(epoch).sample(replies, len(replies)):
            _, loss, _ = run(head, reply)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"Epoch {epoch + 1}: loss {total / len(replies):.3f}", flush=True)


@torch.no_grad()
def judge(head, reply: Reply) -> dict[str, list[int]]:
    """Count, after each token of the reply, the drafts that are right before one is wrong."""
    drafts = torch.cat(run(head, reply)[0])[:, reply.prompt_length - 1 :]
    text = reply.token_ids[reply.prompt_length :]
    following = F.pad(text[1:], (0, DRAFTS), value=-1).unfold(0, DRAFTS, 1).T
    right = (drafts + head.d2t[drafts] == following).cumprod(0).sum(0)
    prompt = reply.token_ids[: reply.prompt_length]
    return {"prompt": prompt.tolist(), "reply": text.tolist(), "accepted": right.tolist()}


def main(folder: Path) -> None:
    torch.manual_seed(0)
    target, asked = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32), prompts()
    batches = (asked[first : first + 52] for first in range(0, len(asked), 52))
    replies = [reply for batch in batches for reply in replies_to(target, batch)]
    head = new_head(target, replies[:TRAINED])
    train(head, replies[:TRAINED])
    head.save_pretrained(folder)
    held_out = [judge(head, reply) for reply in replies[TRAINED:]]
    (folder / "held_out.json").write_text(json.dumps(held_out))
    accepted = torch.tensor([count for each in held_out for count in each["accepted"]])
    shares = [f"{(accepted > n).float().mean():.1%}" for n in range(DRAFTS)]
    print("Accepted, by position, over every held-out token:", ", ".join(shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="Where to save the head.")
    main(parser.parse_args().folder)
