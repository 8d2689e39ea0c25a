"""How often a drafter's 4-bit copy of a trained output projection picks what the whole one does.

    python -m benchmarks.bench_narrow_head [MODEL]

The model writes on from each prompt. Both projections get its hidden states and the same noise.
"""

import argparse

import torch
import transformers

from moesaic.runner.narrow_head import NarrowHead

PROMPTS = {
    "English": "The history of the railway began when",
    "German": "Die Geschichte der Eisenbahn begann, als",
    "Chinese": "铁路的历史始于",
    "Python": "def merge_sorted(first, second):",
}
TEXTS, TOKENS, TEMPERATURE = 4, 64, 0.7


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    name = parser.parse_args().model
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    whole, scale = model.lm_head.weight.data, getattr(model.config, "logits_scaling", 1)
    narrow = NarrowHead(whole)
    torch.manual_seed(0)
    for language, prompt in PROMPTS.items():
        ids = torch.tensor([tokenizer.encode(prompt)] * TEXTS)
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        texts = model.generate(ids, do_sample=True, temperature=TEMPERATURE, **lengths)  # type: ignore[misc]
        hidden = model.model(texts).last_hidden_state[:, -TOKENS:].flatten(0, 1) / scale
        exact = hidden @ whole.T
        narrow(rough := torch.empty_like(exact), hidden)
        gumbel = -torch.empty_like(exact).exponential_().log()
        greedy, sampled = (
            ((rough + noise).argmax(1) == (exact + noise).argmax(1)).float().mean()
            for noise in (0 * gumbel, TEMPERATURE * gumbel)
        )
        print(f"{language:<8} {len(exact)} tokens: greedy {greedy:.1%}, sampled {sampled:.1%}")


if __name__ == "__main__":
    main()
