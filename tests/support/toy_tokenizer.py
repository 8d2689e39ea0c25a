"""A byte-level tokenizer whose ids tests can write down: each byte is the id of its own value."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

# The model can produce these, but text always encodes to single bytes.
WORDS = ["Go", " no", "rth", " now", "Hello", " world", "abab"]
GO, NO, RTH, NOW, HELLO, WORLD, ABAB = range(256, 256 + len(WORDS))
START, END = ABAB + 1, ABAB + 2
VOCAB_SIZE = END + 1

TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>{% endif %}"
)


def toy_tokenizer(specials=("<start>", "<end>")):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    tokens = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokens += [byte_level.pre_tokenize_str(word)[0][0] for word in WORDS]
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(t, normalized=False) for t in specials])
    return tokenizer


def save_toy_tokenizer(folder, specials=("<start>", "<end>"), **config):
    toy_tokenizer(specials).save(str(folder / "tokenizer.json"))
    config = {"eos_token": specials[1], "chat_template": TEMPLATE} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def chat_ids(*turns):
    """What TEMPLATE gives for turns written as "role:content"."""
    return [id_ for turn in turns for id_ in (START, *turn.encode(), END)] + [START]
