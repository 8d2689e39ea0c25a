"""Times a decode step with and without a JSON schema: python -m benchmarks.bench_grammars CONFIG

CONFIG is a folder with a config.json. The weights are random, and the tokenizer is Granite's.
"""

import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from moesaic.bench.engine_driver import load_engine
from moesaic.bench.workload import Workload
from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.core.settings import Settings
from moesaic.text.grammar.lark import Lark
from tests.support.real_shapes import with_a_real_tokenizer

FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "kind": {"enum": ["cat", "dog"]},
}
RECORD = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}


def step_ms(engine, streams, choices, grammar):
    """The mean of the steps in which all streams decode, and of the host's time for masks."""
    prompts = Workload(streams, 1024, 128).prompts(engine.rank.runner.real_tokens)
    sequences = [
        SequenceRequest(str(n), prompt, 128, SamplingParams(seed=n), grammar=grammar)
        for n, prompt in enumerate(prompts)
    ]
    for first in range(0, streams, choices):
        engine.add(sequences[first : first + choices])
    times, masks, spent = [], engine.grammars.masks, []

    def timed_masks(rows):
        began, result = time.perf_counter(), masks(rows)
        spent.append(time.perf_counter() - began)
        return result

    engine.grammars.masks = timed_masks
    while engine.has_work:
        updates = engine.step()
        assert not any(update.grammar_error for update in updates), updates
        times += [time.perf_counter()] * (len(updates) == streams)
    engine.grammars.masks = masks
    steps = [later - earlier for earlier, later in pairwise(times[1:])]
    return 1e3 * statistics.mean(steps), 1e3 * statistics.mean(spent or [0])


def main(config):
    lark = Lark({})
    grammar = lark.grammar(
        lark.json({"type": "array", "items": RECORD, "minItems": 99}, strict=True)
    )
    with tempfile.TemporaryDirectory() as folder:
        with_a_real_tokenizer(config, Path(folder))
        engine = load_engine(
            Settings(
                model=folder, load_format="dummy", language_model_only=True, speculative_tokens=0
            )
        )
        for streams, choices in ((1, 1), (64, 64), (64, 1)):
            (free, _), (guided, masks) = (
                sorted(step_ms(engine, streams, choices, each) for _ in range(3))[1]
                for each in ("", grammar)
            )
            case = f"{streams} streams, {choices} to a request"
            print(f"{case}: {free:.2f} ms, or {guided:.2f} with masks of {masks:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
