"""A tiny model and its MTP head, trained for a few seconds. Random ones would agree on nothing.

In its language most tokens fix the next one. After the others anything may come, so there
the two disagree.
"""

import random
from functools import cache

import torch
import torch.nn.functional as F

from tests.support.checkpoints import LATENTS, tiny_model
from tests.support.family import tiny_families

VOCAB = 48


def sentence(rng, length):
    ids = rng.choices(range(VOCAB), k=3)
    while len(ids) < length:
        ids.append((13 * ids[-1] + 7) % VOCAB if ids[-1] % 5 else rng.randrange(VOCAB))
    return ids[:length]


def sentences(lengths, seed=0):
    rng = random.Random(seed)
    return [sentence(rng, length) for length in lengths]


def save_trained(family, folder):
    return tiny_families()[family].head.save_with_head(*trained(family), folder)


@cache
def trained(family):
    """Return the model and the head."""
    model = tiny_model(family, vocab_size=VOCAB)
    code = tiny_families()[family].head
    head = code.random_head(model)
    own = (
        head[0].parameters()
        if family in LATENTS
        else map(torch.Tensor.requires_grad_, head.values())
    )
    optimizer = torch.optim.Adam([*model.parameters(), *own], lr=1e-2)
    for step in range(60):
        ids = torch.tensor(sentences([24] * 8, seed=step + 1000))
        hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state
        loss = 0
        for ahead in (1, 2, 3):  # the model, then the head on its own results, as it drafts
            loss += F.cross_entropy(model.lm_head(hidden[:, :-1]).mT, ids[:, ahead:])
            if ahead < 3:
                hidden = code.run_head(model, head, hidden[:, :-1], ids[:, ahead:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model, head
