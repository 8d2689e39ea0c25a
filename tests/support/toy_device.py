"""A device that checks every page that a plan's rows read, and samples a hash of their text."""

from collections import defaultdict
from itertools import accumulate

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
    """A wrong, stale or unwritten page or state fails it, or changes the token that it samples.

    A cell of the cache holds a hash of the text up to its token, since a key depends on all that.
    """

    def __init__(self, rng, hybrid, windows=(None,)):
        self.cache, self.lengths, self.last, self.own_state, self.texts = {}, {}, {}, {}, {}
        self.tables, self.states, self.rng, self.hybrid = defaultdict(dict), {}, rng, hybrid
        self.windows = windows
        self.written, self.read = set(), set()  # in the last step: cells, and (group, slot, page)

    def cell(self, group, slot, position):
        return group, self.tables[group, slot][position // PAGE_SIZE], position % PAGE_SIZE

    def room(self, slot):
        return (max(self.tables[0, slot]) + 1) * PAGE_SIZE

    def write(self, slot, entries, start):
        for position, entry in enumerate(entries[start:], start):
            for group in range(len(self.windows)):
                cell = self.cell(group, slot, position)
                assert cell not in self.written
                self.written.add(cell)
                self.cache[cell] = entry

    def check_reads(self, slot, entries, start):
        """All that the tokens from `start` see must be their own text's, in every group."""
        for group, window in enumerate(self.windows):
            first = max(start - window + 1, 0) if window else 0
            cells = [self.cell(group, slot, at) for at in range(first, len(entries))]
            assert [self.cache[cell] for cell in cells] == entries[first:]
            self.read |= {(group, slot, page) for _, page, _ in cells}

    def prompt_of(self, setup):
        return [*setup.prompt_ids, *setup.output_ids]

    def run(self, plan):
        for each in plan.setups:
            self.own_state[each.slot], self.texts[each.slot] = each.state, self.prompt_of(each)
            for group in range(len(self.windows)):
                self.tables[group, each.slot] = {}
        for slot, first, pages, group in plan.grants:
            self.tables[group, slot].update(enumerate(pages, first))
        for source, target in plan.commands:
            self.states[target] = self.states[source]
        rows = [(slot, self.lengths[slot], [self.last[slot]]) for (slot,) in plan.decodes]
        rows += [row[:3] for row in plan.prefills]
        assert len({slot for slot, *_ in rows}) == len(rows)
        written = [self.own_state[slot] for slot, *_ in rows] + [s.state for s in plan.snapshots]
        assert not self.hybrid or len(set(written)) == len(written)
        sampled, reads, self.written, self.read = [], [], set(), set()
        for index, (slot, start, tokens) in enumerate(rows):
            drafts = plan.spans[index] - 1 if index < len(plan.decodes) else 0
            if start >= self.room(slot):  # it has run past its end
                sampled += [0] + [REJECTED] * drafts
                continue
            text = self.texts[slot][:start]
            assert not self.hybrid or not start or self.states[self.own_state[slot]] == text
            sampled += self.extend(plan, slot, text := [*text, *tokens], start, drafts)
            entries = list(accumulate(text[: self.room(slot)], lambda *pair: hash(pair)))
            self.write(slot, entries, start)
            reads.append((slot, entries, start))
        for slot, entries, start in reads:  # a layer writes for all rows before it reads for any
            self.check_reads(slot, entries, start)
        return StepResult(sampled, {})

    def extend(self, plan, slot, text, start, drafts):
        accepted, known = self.rng.randint(0, drafts), len(text)
        for index in range(drafts):
            text.append((next_token(text) + (index >= accepted)) % VOCAB)
        for snapshot in plan.snapshots:
            if snapshot.slot == slot and start < snapshot.length <= len(text):
                self.states[snapshot.state] = text[: snapshot.length]
        self.lengths[slot] = length = known + accepted
        self.texts[slot] = self.states[self.own_state[slot]] = text[:length]
        self.last[slot] = next_token(text[:length])
        return [*text[known:length], self.last[slot], *[REJECTED] * (drafts - accepted)]
