"""A served model beside transformers on the same checkpoint."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.clients import grpc_client, openai_client
from tests.support.server import Server

TEXT = """The lighthouse stood on a spit of rock at the mouth of the river, and for ninety years
its keepers wrote down every ship that passed. Most entries are short: a name, a flag, a cargo of
timber or salt. In winter, when fog closed the channel for days, the keepers filled the pages with
other things. One drew the birds that rested on the rail. Another copied out recipes for fish soup,
and noted which of them his children refused to eat. The last keeper, a retired teacher of
mathematics, used the margins to predict the tides, and was seldom wrong by more than a minute.
When the lamp was automated, the books went to the town library, where they lay in a cellar until a
student of weather found them. She saw that they held the longest daily record of wind and rain on
that coast, and spent three summers typing them into a computer. Her tables showed that storms now
come earlier in the autumn than they once did, and that the river freezes less often."""


@dataclass
class Served:
    server: Server
    reference: Any
    corpus: list[int]

    @classmethod
    def of(cls, server, model):
        """`model` is a hub name, or the folder of a tiny checkpoint."""
        if isinstance(model, Path):
            corpus = random.Random(0).choices(range(512), k=4400)
        else:
            corpus = AutoTokenizer.from_pretrained(model).encode(" ".join(TEXT.split() * 24))
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        reference.generation_config.eos_token_id = None
        return cls(server, reference, corpus)

    def prompt(self, start, length):
        """Each test has starts of its own, so that it meets no other's cached pages."""
        assert start + length <= len(self.corpus)
        return self.corpus[start : start + length]

    def expected(self, prompts, count):
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        output = self.reference.generate(
            ids, attention_mask=mask, do_sample=False, max_new_tokens=count, pad_token_id=0
        )
        return output[:, width:].tolist()

    def complete(self, prompt, count):
        with openai_client(self.server) as client:
            return client.completions.create(
                model="test",
                prompt=prompt,
                max_tokens=count,
                temperature=0,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )

    def over_http(self, prompt, count):
        return self.complete(prompt, count).choices[0].token_ids

    def over_grpc(self, prompt, count):
        request = pb.GenerateRequest(
            token_ids={"ids": prompt},
            sampling={"temperature": 0},
            max_tokens=count,
            ignore_eos=True,
        )
        with grpc_client(self.server) as stub:
            replies = list(stub.GenerateStream(request))
        return [id_ for reply in replies for choice in reply.choices for id_ in choice.token_ids]

    def steps(self):
        return self.server.metric("moesaic_steps_total")
