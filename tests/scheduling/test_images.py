"""Seeded simulations of prompts with images, against a toy device with a toy tower."""

import random
from collections import Counter, defaultdict, deque
from dataclasses import replace

import pytest

from moesaic.cache.sizing import most_pages_held
from moesaic.core.sequence import Image, SequenceRequest
from moesaic.core.step import PAGE_SIZE, Capacity, ImageCapacity, PageGroup, pages_for
from moesaic.core.vision_config import Scaling, VisionConfig
from moesaic.scheduling.scheduler import Scheduler
from tests.support.toy_device import VOCAB, ToyDevice, expected_output

DEPTH, MARKER = 5, 7
VISION = VisionConfig(MARKER, 1, 2, Scaling(4, 160), 0, (0,) * 3, (1,) * 3, DEPTH, 64, 1, 1)


def embedding(patches, token):
    return 1000 * patches[0] + token


class SeeingDevice(ToyDevice):
    """A wrong, stale or half-made embedding fails it, or changes the token that it samples."""

    def __init__(self, rng, hybrid, windows):
        super().__init__(rng, hybrid, windows)
        self.embeddings, self.in_tower, self.layers_done = {}, [], 0

    def prompt_of(self, setup):
        text = super().prompt_of(setup)
        for image in setup.images:  # a digest's second byte is the shade
            text[image.start : image.end] = [
                embedding(image.digest[1:], n) for n in range(image.tokens)
            ]
        return text

    def run(self, plan):
        if plan.encode:
            self.encode(*plan.encode)
        tokens = [None] * plan.num_decode_rows + [t for row in plan.prefills for t in row.token_ids]
        for step_token, first, end, pages in plan.merges:
            for at, token in enumerate(range(first, end), step_token):
                assert tokens[at] == MARKER
                tokens[at] = self.embeddings[pages[token // PAGE_SIZE], token % PAGE_SIZE]
        merged = iter(tokens[plan.num_decode_rows :])
        rows = [r._replace(token_ids=[next(merged) for _ in r.token_ids]) for r in plan.prefills]
        return super().run(replace(plan, prefills=tuple(rows)))

    def encode(self, first_layer, end_layer, images):
        if first_layer == 0:
            self.in_tower, self.layers_done = images, 0
        assert self.layers_done == first_layer < end_layer
        self.layers_done = end_layer
        for image, pages in self.in_tower if end_layer == DEPTH else ():
            for token in range(image.tokens):
                cell = pages[token // PAGE_SIZE], token % PAGE_SIZE
                self.embeddings[cell] = embedding(image.patches, token)


def random_request(rng, name):
    """Return it, and the same request with embeddings for its images. Few kinds, so many repeat."""
    ids, seen, images = [], [], []
    for _ in range(rng.randint(1, 4)):
        if rng.random() < 0.4:
            text = random.Random(rng.randrange(2)).choices(range(VOCAB), k=rng.choice([1, 20]))
            ids, seen = ids + text, seen + text
        else:
            tokens, shade = rng.choice([1, 6, 17, 40]), rng.randint(1, 3)
            images.append(Image(len(ids), 1, tokens, bytes([tokens, shade] * 8), bytes([shade])))
            ids += [MARKER] * tokens
            seen += [embedding([shade], token) for token in range(tokens)]
    request = SequenceRequest(name, ids, rng.randint(1, 30), images=images)
    return request, replace(request, prompt_ids=seen)


def simulate(seed, hybrid, window, whole):
    rng = random.Random(seed)
    rows, step_patches = rng.choice([1, 3, 8]), rng.choice([8, 70, 400])
    vision = replace(VISION, seen_whole=whole)
    images = ImageCapacity(vision, 40, step_patches, pages_for(rng.choice([40, 100, 999])))
    step = rng.choice([40, 50, 200] if whole else [rows, 30, 200])
    least = min(most_pages_held(window, step), 12) if window else 12
    group = PageGroup(rng.choice([least, 20, 90]), window)
    capacity = Capacity(rows, step, 192, (group,), hybrid * (rows + 4), 2, images)
    scheduler = Scheduler(
        capacity, prefix_caching=seed % 3 > 0, graph_tokens=(8 + 8 * whole) * (seed % 5)
    )
    device = SeeingDevice(rng, hybrid, [window])
    expected, outputs, ended = {}, defaultdict(list), {}
    in_flight, seen = deque(), Counter()
    for _ in range(20_000):
        if len(expected) < 30 and rng.random() < 0.3:
            request, merged = random_request(
                random.Random(seed + rng.randrange(12)), str(len(expected))
            )
            expected[request.id] = expected_output(merged)
            scheduler.add(request)
        if scheduler.running and rng.random() < 0.02:
            ended[victim := rng.choice(scheduler.running).request.id] = "abort"
            scheduler.abort(victim)
        if plan := scheduler.plan(rng.randint(0, 2)):
            assert not whole or {merge.end for merge in plan.merges} <= {1, 6, 17, 40}
            if plan.encode:
                first, end, encoded = plan.encode
                patches = 4 * sum(image.tokens for image, _ in encoded)
                assert patches <= step_patches or (len(encoded) == 1 and end - first < DEPTH)
                seen["beside decodes"] += first > 0 and bool(plan.decodes)
            in_flight.append(device.run(plan))
        if in_flight and (not plan or len(in_flight) > seed % 2):
            for update in scheduler.commit(in_flight.popleft()):
                outputs[update.id] += update.token_ids
                seen["prefix hits"] += update.cached_tokens > 0
                if update.finish_reason:
                    ended[update.id] = "length"
        if len(ended) == 30 and not scheduler.has_work:
            break
    assert ended.keys() == expected.keys()
    for name, tokens in expected.items():
        assert outputs[name] == (tokens[: len(outputs[name])] if ended[name] == "abort" else tokens)
    planner = scheduler.images
    pages = planner._blank + [page for own in planner._cache.values() for page in own]
    assert sorted(pages) == list(range(images.num_pages))
    return seen + Counter(preemptions=scheduler.preemptions, hits=planner.hits)


@pytest.mark.parametrize(
    ("hybrid", "window", "whole"),
    [(False, None, False), (True, None, False), (False, 20, False), (False, 70, True)],
)
def test_every_sequence_sees_its_own_images(hybrid, window, whole):
    seen = sum((simulate(seed, hybrid, window, whole) for seed in range(60)), Counter())
    assert seen.keys() == {"beside decodes", "prefix hits", "preemptions", "hits"}


def test_two_prompts_that_have_filled_a_windows_pool_between_them_both_end():
    """The text begins while the image is encoded, and then neither has pages to go on."""
    images = ImageCapacity(VISION, 40, 8, 3)
    capacity = Capacity(2, 32, 512, (PageGroup(14, 160),), images=images)
    scheduler = Scheduler(capacity, prefix_caching=False)
    device, ended = SeeingDevice(random.Random(0), False, [160]), []
    image = Image(0, 1, 40, bytes([40, 1] * 8), bytes([1]))
    scheduler.add(SequenceRequest("image", [MARKER] * 400, 1, images=[image]))
    scheduler.add(SequenceRequest("text", [1] * 400, 1))
    for plan in iter(scheduler.plan, None):
        ended += [update.id for update in scheduler.commit(device.run(plan))]
    assert (ended, scheduler.preemptions) == (["image", "text"], 1)
