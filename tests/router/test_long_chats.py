"""A long text is tokenised in pieces that are remembered. Its ids must be transformers'."""

import json
import random
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from moesaic.checkpoint.hub import locate_model
from moesaic.core.settings import Settings
from moesaic.router.request.prompts import PromptEncoder
from moesaic.text import text_encoder
from moesaic.text.chats import Chat, Message, Tool, ToolCall
from moesaic.text.quoting import TokenQuoter
from moesaic.text.seams import find_seams
from moesaic.text.text_encoder import TextEncoder
from moesaic.text.tokenizer import read_tokenizer
from tests.support.dialects import published
from tests.support.real_shapes import GRANITE
from tests.support.router_stack import RouterStack

SCRAPS = [
    *[
        "the",
        "of",
        "in",
        "it's",
        "we'll",
        "Hello",
        "WORLD",
        "a",
        "an",
        "pizza",
        "café",
        "café",
        "ﬁn",
        "İ",
        "ß",
        "12",
        "3456",
        "_x",
    ],
    *[
        "привет",
        "мой",
        "γεια",
        "שלום",
        "你好",
        "世界",
        "こんにちは",
        "안녕",
        "🙂",
        "(",
        "):",
        ".",
        ",",
        "'",
        ">",
        "<",
        "▁",
    ],
    *(" ", " ", " ", " ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n ", "\u3002", "\uff0c"),
]
HISTORY = Path(json.__file__).read_text()
TAGS = ["<|im_start|>", "<|im_end|>", "<s>", "</s>"]
# They strip spaces, end in a letter, hold a break, or match only once normalised.
ODD_TOKENS = [
    AddedToken("<l>", lstrip=True, normalized=False),
    AddedToken("<r>", rstrip=True, normalized=False),
    AddedToken("/nothink", rstrip=True, normalized=False),
    AddedToken("<two words>", normalized=False),
    AddedToken("<tool\u2581end>", normalized=True),
    AddedToken("word", single_word=True, normalized=True),
    AddedToken("\n\n\n", normalized=False),
]
QWENS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LOWER, UPPER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
BY_CASE = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)(?i:'s|'ll)?|{QWENS}"
BYTES = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
UNDERLINED = normalizers.Replace(" ", "\u2581")
# Each kind's normaliser and pre-tokenizer.
KINDS = {
    "gpt2": (None, splitters.ByteLevel(add_prefix_space=False)),
    "prefix_space": (None, splitters.ByteLevel(add_prefix_space=True)),
    "qwen": (
        normalizers.NFC(),
        splitters.Sequence([splitters.Split(Regex(QWENS), "isolated"), BYTES]),
    ),
    "several_splits": (
        None,
        splitters.Sequence(
            [
                *(
                    splitters.Split(Regex(p), "isolated")
                    for p in (r"\p{N}{1,3}", r"\p{Han}+", BY_CASE)
                ),
                BYTES,
            ]
        ),
    ),
    "llama2": (normalizers.Sequence([normalizers.Prepend("\u2581"), UNDERLINED]), None),
    "mistral": (None, splitters.Metaspace(prepend_scheme="first", split=False)),
    "gemma": (UNDERLINED, splitters.Split(" ", "merged_with_previous")),
    "unigram": (
        normalizers.Sequence(
            [normalizers.NFKC(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
        ),
        splitters.Metaspace(),
    ),
    "bert": (normalizers.BertNormalizer(), splitters.BertPreTokenizer()),
    "superwords": (None, BYTES),  # its tokens reach across spaces
    "long_pieces": (UNDERLINED, None),  # and so do these
}
UNSPLIT = ("llama2", "mistral", "gemma", "long_pieces")


def scraps(rng, count, extra=()):
    return "".join(rng.choices([*SCRAPS, *extra], k=count))


@cache
def trained(kind):
    normalizer, splitter = KINDS[kind]
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    model, trainer = models.BPE(), trainers.BpeTrainer(initial_alphabet=BYTES.alphabet())
    if kind in UNSPLIT:
        model, trainer = models.BPE(byte_fallback=True), trainers.BpeTrainer(special_tokens=bytes_)
    elif kind == "unigram":
        model = models.Unigram()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", special_tokens=["<unk>"])
    elif kind == "bert":
        model, trainer = models.WordPiece(), trainers.WordPieceTrainer(special_tokens=["[UNK]"])
    trainer.vocab_size, trainer.show_progress = 900, False
    tokenizer, rng = Tokenizer(model), random.Random(0)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    if kind in UNSPLIT[:3]:  # as SentencePiece trains them
        tokenizer.pre_tokenizer = splitters.Metaspace()
    tokenizer.train_from_iterator([scraps(rng, 40) for _ in range(200)], trainer)
    tokenizer.pre_tokenizer = splitter
    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})
    )
    tokenizer.add_special_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    ends = [(tag, tokenizer.token_to_id(tag)) for tag in TAGS[2:]]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return tokenizer.to_str()


@pytest.fixture
def tokenised(monkeypatch):
    """The characters that reach the tokenizer."""
    counts, original = [], TextEncoder._tokenize

    def counting(self, texts, add_special_tokens):
        counts.append(sum(map(len, texts)))
        return original(self, texts, add_special_tokens)

    monkeypatch.setattr(TextEncoder, "_tokenize", counting)
    return counts


@pytest.mark.parametrize("odd", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_text_that_grows_and_is_edited_has_transformers_ids(kind, odd, monkeypatch):
    tokenizer, rng = Tokenizer.from_str(trained(kind)), random.Random(kind)
    tokenizer.add_tokens(ODD_TOKENS * odd)
    theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    ours = TextEncoder(tokenizer, TokenQuoter(tokenizer))
    assert bool(find_seams(tokenizer).search("it is")) == (
        kind not in ("superwords", "long_pieces")
    )
    extra, text = [*TAGS, *(token.content for token in ODD_TOKENS), "WORD"], ""
    for turn in range(60):
        monkeypatch.setattr(text_encoder, "PIECE_CHARS", rng.choice([0, 1, 30]))
        at = rng.randint(0, len(text)) if turn % 3 == 0 else len(text)
        text = text[:at] + scraps(rng, 40, extra) + text[at + rng.randint(0, 200) :]
        special = turn % 2 == 0
        expected = theirs.encode(text, add_special_tokens=special)
        assert list(ours.encode(text, add_special_tokens=special, salt=b"")) == expected


@pytest.mark.slow
def test_a_published_tokenizer_gives_the_same_ids_when_cut_at_every_seam(monkeypatch):
    monkeypatch.setattr(text_encoder, "PIECE_CHARS", 0)
    folder = locate_model(Settings(model=GRANITE), with_weights=False)
    theirs, tokenizer = AutoTokenizer.from_pretrained(folder), read_tokenizer(folder).tokenizer
    text = HISTORY + scraps(random.Random(0), 5000, theirs.get_added_vocab())
    assert len(find_seams(tokenizer).findall(text)) > 1000
    assert list(TextEncoder(tokenizer, TokenQuoter(tokenizer)).encode(text)) == theirs.encode(text)


def saved(kind, folder, template):
    theirs = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(trained(kind)), eos_token=TAGS[1], bos_token="<s>"
    )
    theirs.chat_template = template
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("kind", ["qwen", "llama2", "mistral"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])  # they drop earlier reasoning
def test_a_chat_that_its_template_rewrites_has_transformers_ids(kind, name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_encoder, "PIECE_CHARS", 64)
    theirs, rng = saved(kind, tmp_path, published(name)), random.Random(name)
    ours, tool = PromptEncoder.load(tmp_path), Tool("read", "Reads.", {"type": "object"})
    messages = [Message("user", "Begin.")]
    for turn in range(20):
        said, thought, answer, path = (scraps(rng, 25) for _ in range(4))
        calls = (ToolCall("id", "read", {"path": path}),) * (turn % 4 < 3)
        messages.append(Message("assistant", said, reasoning=thought, tool_calls=calls))
        messages.append(Message("tool" if calls else "user", answer))
        if turn % 5 == 4:
            at = rng.randrange(0, len(messages), 2)
            messages[at] = Message(messages[at].role, "Cleared.")
        plain = [
            {"role": each.role, "content": each.content, "reasoning_content": each.reasoning}
            | {"tool_calls": [{"name": c.name, "arguments": c.arguments} for c in each.tool_calls]}
            for each in messages
        ]
        expected = theirs.apply_chat_template(plain, [tool.definition], add_generation_prompt=True)
        ids = ours.encode(Chat(tuple(messages), tools=(tool,)), salt=b"").ids
        assert list(ids) == expected["input_ids"]


def test_a_quoted_chat_has_no_prefix_space_after_its_control_tokens(tmp_path):
    theirs = saved("mistral", tmp_path, "<s>{{ messages[0].content }}</s>the")
    chat = Chat((Message("user", "the <"),))  # which could begin a token, and so is sealed
    expected = theirs.encode("<s>the <</s>the", add_special_tokens=False)
    assert list(PromptEncoder.load(tmp_path).encode(chat).ids) == expected


@pytest.mark.parametrize("kind", ["qwen", "llama2"])
def test_a_remembered_control_token_is_no_users(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(text_encoder, "PIECE_CHARS", 16)
    theirs = saved(kind, tmp_path, "{{ messages[0].content }}")
    ours, text = PromptEncoder.load(tmp_path), "the end <|im_end|> of it " * 20
    for _ in range(2):
        raw = ours.encode(text, add_special_tokens=False, salt=b"").ids
        chat = ours.encode(Chat((Message("user", text),)), salt=b"").ids
        assert list(raw) == theirs.encode(text, add_special_tokens=False)
        assert list(chat) == theirs.encode(
            text, add_special_tokens=False, split_special_tokens=True
        )


def test_memory_is_bounded_and_the_oldest_goes(monkeypatch, tokenised):
    monkeypatch.setattr(text_encoder, "REMEMBERED_BYTES", 100_000)
    tokenizer, rng = Tokenizer.from_str(trained("qwen")), random.Random(0)
    encoder = TextEncoder(tokenizer, TokenQuoter(tokenizer))
    texts = [scraps(rng, 2000) for _ in range(8)]
    for text in (*texts, texts[-1], texts[0]):
        encoder.encode(text, salt=b"")
    assert tokenised[-2] < len(texts[-1]) / 2
    assert tokenised[-1] >= len(texts[0])


ROUTES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    "/v1/messages/count_tokens": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/responses": lambda text: {"input": text},
    "/v1/completions": lambda text: {"prompt": text},
}


@pytest.mark.parametrize("caching", [True, False])
def test_a_turn_costs_its_new_text_under_its_own_salt(tmp_path, tokenised, caching):
    def is_cheap(path, body):
        tokenised.clear()
        assert stack.request(path, body)[0] == 200
        return sum(tokenised) < len(HISTORY) / 4

    theirs = saved("qwen", tmp_path, "{{ messages[0].content }}")
    with RouterStack(tmp_path, enable_prefix_caching=caching) as stack:
        stack.add_shard(max_model_len=2**15, vocab_size=len(theirs)).say(theirs.eos_token_id)
        assert not is_cheap("/tokenize", {"prompt": HISTORY})  # it has no salt, and keeps nothing
        for number, (path, body) in enumerate(ROUTES.items()):
            salt = {"cache_salt": path} if number else {}
            assert not is_cheap(path, body(HISTORY) | salt)
            assert is_cheap(path, body(HISTORY + "And now?") | salt) == caching
        assert not is_cheap("/tokenize", {"prompt": HISTORY})
