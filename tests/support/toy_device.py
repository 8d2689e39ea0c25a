"""Follows a scheduler's plans, and samples a hash of the pages that it reads."""

from collections import defaultdict

from moesaic.core.step import PAGE_SIZE, REJECTED, StepResult

VOCAB = 40


def next_token(context):
    return hash(tuple(context)) % VOCAB


def expected_output(request):
    tokens = list(request.prompt_ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt_ids) :]


class ToyDevice:
    """A wrong, stale or unwritten page or state fails it, or changes the token that it samples."""

    def __init__(self, rng, hybrid):
        self.cache, self.lengths, self.last, self.own_state = {}, {}, {}, {}
        self.tables, self.states, self.rng, self.hybrid = defaultdict(list), {}, rng, hybrid

    def cell(self, slot, position):
        return self.tables[slot][position // PAGE_SIZE], position % PAGE_SIZE

    def context(self, slot, length):
        return [self.cache[self.cell(slot, at)] for at in range(length)]

    def run(self, plan):
        for slot, first, pages in plan.grants:
            self.tables[slot][first:] = pages
        for each in plan.admissions:
            self.own_state[each.slot] = each.state
            self.states[each.state] = [] if each.snapshot is None else self.states[each.snapshot]
        rows = [(slot, self.lengths[slot], [self.last[slot]]) for (slot,) in plan.decodes]
        rows += [row[:3] for row in plan.prefills]
        assert len({slot for slot, *_ in rows}) == len(rows)
        written = [self.own_state[slot] for slot, *_ in rows] + [s.state for s in plan.snapshots]
        assert not self.hybrid or len(set(written)) == len(written)
        for slot, start, tokens in rows[len(plan.decodes) :]:
            for position, token in enumerate(tokens, start):
                self.cache[self.cell(slot, position)] = token
        sampled = []
        for index, (slot, start, tokens) in enumerate(rows):
            drafts = plan.drafts if index < len(plan.decodes) else 0
            if start >= len(self.tables[slot]) * PAGE_SIZE:  # it has run past its end
                sampled += [0] + [REJECTED] * drafts
                continue
            text = self.context(slot, start)
            assert not self.hybrid or self.states[self.own_state[slot]] == text
            sampled += self.extend(plan, slot, [*text, *tokens], start, drafts)
        return StepResult(sampled, {})

    def extend(self, plan, slot, text, start, drafts):
        accepted, known = self.rng.randint(0, drafts), len(text)
        for index in range(drafts):
            text.append((next_token(text) + (index >= accepted)) % VOCAB)
        for position in range(start, min(len(text), len(self.tables[slot]) * PAGE_SIZE)):
            self.cache[self.cell(slot, position)] = text[position]
        for snapshot in plan.snapshots:
            if snapshot.slot == slot and start < snapshot.length <= len(text):
                self.states[snapshot.state] = text[: snapshot.length]
        self.lengths[slot] = length = known + accepted
        self.states[self.own_state[slot]], self.last[slot] = (
            text[:length],
            next_token(text[:length]),
        )
        return [*text[known:length], self.last[slot], *[REJECTED] * (drafts - accepted)]
