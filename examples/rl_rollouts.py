"""Trains SmolLM2 against the letter e, by REINFORCE on rollouts from a server on this machine.

    export MOESAIC_ADMIN_KEYS=sesame
    moesaic serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --enable-sleep-mode &
    python rl_rollouts.py http://127.0.0.1:8000

The server sleeps while the trainer works, and gets the weights as a folder. With --broadcast it
gets them over NCCL or gloo. After each update, its logprobs must equal the trainer's.
"""

import argparse
import os
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import requests
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("url")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--device", default="cpu", help="to broadcast to a GPU, another GPU")
parser.add_argument("--broadcast", action="store_true")
parser.add_argument("--tolerance", type=float, default=1e-3, help="for a server in float32")
args = parser.parse_args()

client = requests.Session()
client.headers["Authorization"] = f"Bearer {os.environ['MOESAIC_ADMIN_KEYS']}"
background = ThreadPoolExecutor(1)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-5)


def post(path, **body):
    reply = client.post(args.url + path, json=body, timeout=600)
    if not reply.ok:
        sys.exit(f"{path}: {reply.text}")
    return reply.json()


def roll_out(seed):
    """The prompt is always the same, so a stale entry of the prefix cache would show."""
    chat = [{"role": "user", "content": "Describe a cat."}]
    sampling = {"n": 8, "max_tokens": 16, "ignore_eos": True, "temperature": 1, "seed": seed}
    return post(
        "/v1/chat/completions", messages=chat, logprobs=True, return_token_ids=True, **sampling
    )


def logprobs_of(reply):
    """Return the trainer's, as [rollouts, tokens]."""
    outputs = torch.tensor([each["token_ids"] for each in reply["choices"]], device=args.device)
    prompts = outputs.new_tensor(reply["prompt_token_ids"]).expand(len(outputs), -1)
    ids = torch.cat([prompts, outputs[:, :-1]], 1)
    logits = model(ids, use_cache=False, logits_to_keep=outputs.shape[1]).logits
    return logits.log_softmax(2).gather(2, outputs[..., None])[..., 0]


def reward(choice):
    text = choice["message"]["content"] or "e"
    return 1 - text.lower().count("e") / len(text)


def join_server():
    """Return a process group in which this is rank 0, and the server's ranks are the others."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    size = 1 + client.get(f"{args.url}/get_world_size", timeout=600).json()["world_size"]
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    info = {"master_address": host, "master_port": port, "world_size": size}
    joined = background.submit(post, "/init_weight_transfer_engine", init_info=info)
    store = dist.TCPStore(host, port, size, is_master=True, master_listen_fd=listener.detach())
    kind = dist.ProcessGroupGloo if args.device == "cpu" else dist.ProcessGroupNCCL
    group = kind(store, 0, size)
    group.allreduce([torch.zeros(1, device=args.device)]).wait()
    joined.result()
    return group


def broadcast_weights(group, version):
    tensors = {name: each.detach() for name, each in model.named_parameters()}
    info = {
        "names": list(tensors),
        "dtype_names": ["float32"] * len(tensors),
        "shapes": [each.shape for each in tensors.values()],
    }
    post("/start_weight_update")
    received = background.submit(post, "/update_weights", update_info=info)
    for tensor in tensors.values():
        group.broadcast(tensor, 0).wait()
    received.result()
    post("/finish_weight_update", weight_version=version)


def save_weights(version):
    """Keep the folder until the next update has returned, since a replaced group reads it."""
    folder = tempfile.TemporaryDirectory()
    model.save_pretrained(folder.name)
    post("/update_weights", update_info={"path": folder.name}, weight_version=version)
    return folder


group = join_server() if args.broadcast else None
for step in range(args.steps + 1):
    reply = roll_out(step)
    choices, ours = reply["choices"], logprobs_of(reply)
    theirs = [[token["logprob"] for token in each["logprobs"]["content"]] for each in choices]
    gap = (ours - ours.new_tensor(theirs)).abs().max().item()
    rewards = ours.new_tensor([reward(each) for each in choices])
    print(f"{reply['weight_version']}: reward {rewards.mean():.3f}, logprobs differ by {gap:.1e}")
    if not gap <= args.tolerance:
        sys.exit("The server does not have the trainer's weights.")
    if step == args.steps:
        break

    if group is None:
        post("/sleep", level=2)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    (-advantages[:, None] * ours).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        print(f"  a step moves them by {(logprobs_of(reply) - ours).abs().max():.1e}", flush=True)
    if group is None:
        served = save_weights(f"step-{step + 1}")
        post("/wake_up")
    else:
        broadcast_weights(group, f"step-{step + 1}")

if group is None:  # the last folder goes with this process
    post("/collective_rpc", method="reload_weights")
else:
    post("/shutdown_weight_transfer_engine")
