"""Parses a reply in every way that tokens could cut it, and checks texts against grammars."""

import json
import random
from contextlib import contextmanager
from itertools import pairwise

from llguidance import LLMatcher

from moesaic.core.sequence import SequenceRequest, SequenceUpdate
from moesaic.router.reply.output import ChoiceOutput
from moesaic.router.request.generation_request import TextOptions
from moesaic.router.request.grammars import Grammars
from moesaic.text.calls.layout import Tagged
from moesaic.text.calls.reasoning import Thinking
from moesaic.text.calls.reply_parser import ReplyParser
from moesaic.text.chats import Chat, Message, Tool, ToolChoice
from moesaic.text.dialects.choosing import choose_format
from moesaic.text.grammar.trial import GrammarTrials
from moesaic.text.tokenizer import read_grammar_vocabulary
from tests.support.kimi import CALL_TAGS
from tests.support.tool_chats import CLOCK, DEEPSEEK_TAGS, TAGS, WEATHER, save_tagged_tokenizer
from tests.support.toy_tokenizer import END

BLOCK_FORMATS = "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "kimi_k2"
LATER_FORMATS = "glm45", "glm47", "minimax_m2", "gemma4", "mistral"
FORMATS = "hermes", "qwen3_coder", "granite", "llama3_json", *BLOCK_FORMATS, *LATER_FORMATS
LATER_TAGS = (
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", "<|tool_call>", "<tool_call|>", '<|"|>'),
)


def chat_with(strict=False, **choice):
    tools = tuple(Tool(**tool, strict=strict) for tool in (WEATHER, CLOCK))
    return Chat((Message("user", "Hi"),), {}, tools, ToolChoice(**choice))


class Pieces:
    """A vocabulary whose tokens are the pieces of one reply."""

    def __init__(self, pieces):
        self.token_bytes = pieces.__getitem__

    def special_ids_except(self, tags):
        return frozenset()


def parse_pieces(
    pieces, name, rng, thinking=Thinking.MAY_BEGIN, stop=(), ends=True, chat=None, **choice
):
    parser = ReplyParser(chat or chat_with(**choice), thinking, choose_format(name, ""))
    count = len(pieces)
    request = SequenceRequest("id", [1], count + ends, stop_token_ids=frozenset({count}))
    output = ChoiceOutput(0, request, TextOptions(stop), Pieces(pieces), parser)
    ids, parts = list(range(count + ends)), []
    while ids and not output.finish_reason:
        step, ids = ids[: (size := rng.randint(1, 4))], ids[size:]
        output.add(SequenceUpdate("id", tuple(step)))
        parts += output.take().parts if rng.random() < 0.7 or output.finish_reason else ()
    calls = [
        (first.call.name, "".join(part.text for part in parts if part.call == first.call))
        for first in parts
        if first.opens
    ]
    reasoning, text = ("".join(p.text for p in parts if p.kind == k) for k in ("reasoning", "text"))
    return reasoning, text, calls, output.finish_reason


def parse(text, name="hermes", splits=12, **options):
    data, rng = text.encode(), random.Random(text)
    whole = parse_pieces([data], name, rng, **options)
    for share in (1, *(rng.random() for _ in range(splits))):
        cuts = [0, *(at for at in range(1, len(data)) if rng.random() < share), len(data)]
        pieces = [data[start:end] for start, end in pairwise(cuts)]
        assert parse_pieces(pieces, name, rng, **options) == whole, pieces
    return whole


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def strict_chat(schema, strict=True):
    return Chat(
        (Message("user", "Hi"),), {}, (Tool("f", None, schema, strict),), ToolChoice("required")
    )


@contextmanager
def grammar_check(folder, *, as_tokens):
    tokenizer = save_tagged_tokenizer(folder, tags=TAGS + DEEPSEEK_TAGS + CALL_TAGS + LATER_TAGS)
    trials = GrammarTrials(folder)
    tags = {token.content: id_ for id_, token in tokenizer.get_added_tokens_decoder().items()}
    guide = read_grammar_vocabulary(folder).build()

    def accepts(text, name, chat, constraint=None, thinking=Thinking.NO):
        layout = Tagged(choose_format(name, ""))
        grammars = Grammars(layout, tags if as_tokens else {}, trials.problem_with)
        grammar = grammars.build(constraint, chat, thinking)
        ids = [*(tokenizer.encode(text).ids if as_tokens else text.encode()), END]
        return LLMatcher(guide, grammar, log_level=0).consume_tokens(ids)

    yield accepts
    trials.close()
