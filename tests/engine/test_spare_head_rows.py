"""An output layer may have more rows than the tokenizer has ids. These are Qwen's sizes."""

from unittest import mock

import torch
from tokenizers import Tokenizer, models

from moesaic.core.sequence import SamplingParams
from tests.support.checkpoints import save_hybrid, tiny_model
from tests.support.engines import GREEDY, generate, reference_logits, tiny_engine
from tests.support.plain_head import draft_logits, random_head

ROWS, IDS, SPARE = 151_936, 151_665, 151_800


def test_the_row_with_the_largest_logit_is_never_drafted_sampled_or_listed(tmp_path):
    model = tiny_model("qwen3_5", vocab_size=ROWS, hidden_size=16, tie_word_embeddings=False)
    head, prompt = random_head(model), [1, 2, 3]
    with torch.no_grad():  # whatever the sign of a hidden state, one of the two wins
        model.lm_head.weight[SPARE] *= 1000
        model.lm_head.weight[SPARE + 1] = -model.lm_head.weight[SPARE]
    assert reference_logits(model, prompt, [0]).argmax() in (SPARE, SPARE + 1)
    assert draft_logits(model, head, prompt, 1).argmax() in (SPARE, SPARE + 1)
    save_hybrid(model, head, tmp_path)
    vocabulary = {str(id_): id_ for id_ in range(IDS)}
    Tokenizer(models.WordLevel(vocabulary, "0")).save(str(tmp_path / "tokenizer.json"))
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "language_model_only": True}
    engine = tiny_engine(tmp_path, speculative_tokens=3, adaptive_speculation=False, **options)
    runner, drafted = engine.rank.runner, []
    draft = runner._draft

    def keep_drafts(plan, *rest):
        draft(plan, *rest)
        for row in plan.decodes:
            drafted.extend(runner.slots.state.next_tokens[row.slot, 1:].tolist())

    with mock.patch.object(runner, "_draft", keep_drafts):
        greedy, seeded = generate(engine, [prompt] * 2, 4, [GREEDY, SamplingParams(logprobs=5)])
    listed = [id_ for logprobs in seeded.logprobs for id_, _ in logprobs.top]
    assert len(listed) == 20
    assert len(drafted) >= 18
    assert max(drafted + listed + seeded.token_ids) < IDS
    real = reference_logits(model, prompt, greedy.token_ids)[:, :IDS]
    assert greedy.token_ids == real.argmax(1).tolist()
