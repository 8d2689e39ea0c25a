"""Small tokenizers with each family's control tokens, under its published chat template."""

import json
import random
from importlib.resources import files
from typing import NamedTuple

from llguidance import LLMatcher

from moesaic.core.sequence import SequenceRequest, SequenceUpdate
from moesaic.router.api.openai.chats import ChatPrompt
from moesaic.router.reply.output import ChoiceOutput
from moesaic.router.request.generation_request import TextOptions
from moesaic.router.request.grammars import Grammars
from moesaic.router.request.prompts import PromptEncoder
from moesaic.text.tokenizer import read_grammar_vocabulary, read_tokenizer
from tests.support.kimi import CALL_TAGS, ROLE_TAGS
from tests.support.real_shapes import shared_file
from tests.support.tool_chats import DEEPSEEK_TAGS, TAGS, save_tagged_tokenizer


class Tokens(NamedTuple):
    specials: tuple[str, ...]  # the first begins a text, and the second is its eos_token
    tags: tuple[str, ...] = ()  # added tokens that are not special


HARMONY = Tokens(
    tuple(f"<|{n}|>" for n in ("start", "return", "channel", "message", "constrain", "end", "call"))
)
QWEN = Tokens(("<|im_start|>", "<|im_end|>"), TAGS)
GLM = Tokens(
    ("[gMASK]", "<|user|>", "<sop>", "<|system|>", "<|assistant|>", "<|observation|>"),
    (*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
DEEPSEEK = Tokens(("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"), DEEPSEEK_TAGS)  # noqa: RUF001
GEMMA_3 = Tokens(("<bos>", "<end_of_turn>", "<start_of_turn>"))
_GEMMA_PAIRS = "turn", "channel", "tool", "tool_call", "tool_response"
_GEMMA_PAIRED = (tag for name in _GEMMA_PAIRS for tag in (f"<|{name}>", f"<{name}|>"))
GEMMA_4 = Tokens(("<bos>", "<eos>", '<|"|>', "<|think|>", *_GEMMA_PAIRED))
MINIMAX = Tokens(
    ("]~!b[", "[e~[", "]~b]"), (*TAGS[:2], "<minimax:tool_call>", "</minimax:tool_call>")
)
KIMI = Tokens(("[BOS]", *ROLE_TAGS), (*TAGS[:2], *CALL_TAGS))
_MISTRAL_PAIRS = (
    "INST",
    "SYSTEM_PROMPT",
    "AVAILABLE_TOOLS",
    "TOOL_RESULTS",
    "MODEL_SETTINGS",
    "THINK",
)
_MISTRAL_PAIRED = (tag for name in _MISTRAL_PAIRS for tag in (f"[{name}]", f"[/{name}]"))
MISTRAL = Tokens(("<s>", "</s>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", *_MISTRAL_PAIRED))
# By the beginning of a template's name.
_TOKENS = {"gptoss": HARMONY, "glm": GLM, "gemma3": GEMMA_3, "gemma4": GEMMA_4, "kimi": KIMI}
_TOKENS |= {"minimax": MINIMAX, "mistral": MISTRAL, "nemotron": QWEN, "qwen": QWEN}
_TOKENS |= {"deepseek": DEEPSEEK}
OUR_V4 = (files("moesaic.text") / "templates/deepseek_v4.jinja").read_text()
# All that the router reads of OpenAI's template, since it renders with one of its own.
LIKE_OPENAIS = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI."
    "<|end|><|start|>assistant<|channel|>"
)


def published(name):
    return shared_file(f"chat-templates/{name}.jinja").read_text()


def tokens_of(name):
    return next(tokens for start, tokens in _TOKENS.items() if name.startswith(start))


def save_dialect(folder, name, template=None):
    tokens = tokens_of(name)
    save_tagged_tokenizer(folder, template or published(name), *tokens)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bos_token": tokens.specials[0]}))
    return folder


class Reply(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: list = []  # noqa: RUF012
    finish_reason: str = "stop"


class Dialect:
    """The router's prompts, parser and grammars for one model, without a server."""

    def __init__(self, folder, parser="auto"):
        self.folder = folder
        self.encoder = PromptEncoder.load(folder, tool_call_parser=parser)
        self.tokenizer = read_tokenizer(folder).tokenizer
        self._guide = read_grammar_vocabulary(folder).build()

    def ids(self, *texts):
        """A text's tags are tokens. In bytes, they are only spelt."""
        encoded = (
            each if type(each) is bytes else self.tokenizer.encode(each).ids for each in texts
        )
        return [id_ for each in encoded for id_ in each]

    def parse(self, ids, stop=(), **request):
        """Parse a reply byte by byte, and with its ordinary bytes joined into random tokens."""
        chat = ChatPrompt.read(request).chat()
        thinking, rng = self.encoder.encode(chat).thinking, random.Random(str(ids))
        first, *others = (
            self._parse(chat, thinking, _Joined(self, ids, share, rng), stop)
            for share in (0, rng.random(), 0.9)
        )
        assert others == [first] * 2
        return first

    def _parse(self, chat, thinking, joined, stop):
        encoder, ids, parts = self.encoder, joined.ids, []
        request = SequenceRequest("id", [1], len(ids), stop_token_ids=encoder.eos_token_ids)
        parser = encoder.layout.parser(chat, thinking, encoder.tag_ids)
        output = ChoiceOutput(0, request, TextOptions(stop), joined, parser)
        for id_ in ids:
            output.add(SequenceUpdate("id", (id_,)))
            parts += output.take().parts
        calls = [
            (first.call.name, "".join(part.text for part in parts if part.call == first.call))
            for first in parts
            if first.opens
        ]
        texts = ("".join(p.text for p in parts if p.kind == kind) for kind in ("reasoning", "text"))
        return Reply(*texts, [(name, _loaded(text)) for name, text in calls], output.finish_reason)

    def matcher(self, constraint=None, **request):
        chat = ChatPrompt.read(request).chat()
        grammars = Grammars(self.encoder.layout, self.encoder.tag_ids, lambda _: None)
        assert grammars.is_needed(constraint, chat)
        grammar = grammars.build(constraint, chat, self.encoder.encode(chat).thinking)
        matcher = LLMatcher(self._guide, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, ids, constraint=None, **request):
        return self.matcher(constraint, **request).consume_tokens(ids)


class _Joined:
    """A vocabulary with a new token for each run of bytes that it joins. None holds a whole tag."""

    def __init__(self, dialect, ids, share, rng):
        vocabulary, first = dialect.encoder.vocabulary, dialect.tokenizer.get_vocab_size()
        self.special_ids_except, self.ids = vocabulary.special_ids_except, []
        self._bytes = list(map(vocabulary.token_bytes, range(first)))
        for id_ in ids:
            if id_ > 255:
                self.ids.append(id_)
            elif self.ids[-1:] >= [first] and len(self._bytes[-1]) < 4 and rng.random() < share:
                self._bytes[-1] += bytes([id_])
            else:
                self.ids.append(len(self._bytes))
                self._bytes.append(bytes([id_]))
        self.token_bytes = self._bytes.__getitem__


def _loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
