import random
import shutil

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from moesaic.checkpoint.hub import locate_model
from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.settings import Settings
from moesaic.router.request.prompts import PromptEncoder
from moesaic.text.chats import Chat, Message
from moesaic.text.quoting import TokenQuoter
from tests.support.real_shapes import shared_file
from tests.support.served_models import GRANITE, SMOL
from tests.support.toy_tokenizer import END, START, chat_ids, save_toy_tokenizer, toy_tokenizer

CHATS = [
    [("user", "What is 12 + 345?")],
    [("system", "Be brief."), ("user", "  Grüße, 世界 🙂\n\n\tdef f(x): return x<1 | 2  ")],
    [("user", "Hi"), ("assistant", "<think>\nHm.\n</think>\n\nHello"), ("user", "<|not_one|>")],
    [("user", ""), ("assistant", ""), ("user", "{{ 1 + 1 }} {% raw %}")],
]


def chat(*turns):
    return Chat(tuple(Message(*turn) for turn in turns))


def as_dicts(turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture(scope="module", params=[SMOL, GRANITE, "qwen3 template"])
def pair(request, tmp_path_factory):
    """Our encoder and transformers' tokenizer, from the same folder."""
    if request.param != "qwen3 template":
        folder = locate_model(Settings(model=request.param), with_weights=False)
    else:
        template = shared_file("chat-templates/qwen3.jinja")
        folder = tmp_path_factory.mktemp("qwen3")
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copy(locate_model(Settings(model=SMOL), with_weights=False) / name, folder)
        shutil.copy(template, folder / "chat_template.jinja")
    return PromptEncoder.load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("turns", CHATS)
def test_chats_give_the_ids_of_transformers(pair, turns):
    encoder, reference = pair
    expected = reference.apply_chat_template(as_dicts(turns), add_generation_prompt=True)
    assert list(encoder.encode(chat(*turns)).ids) == expected["input_ids"]


def test_tokenizer_json_is_followed_as_published(pair):
    # AutoTokenizer rebuilds SmolLM2's pre-tokenizer without its split at digits, and so differs
    # where several spaces precede a digit. This class of transformers reads the file as it is.
    encoder, auto = pair
    reference = PreTrainedTokenizerFast.from_pretrained(auto.name_or_path)
    turns = [("user", "Totals:\n\n1.  2024   7\n    42 x2")]
    expected = reference.apply_chat_template(as_dicts(turns), add_generation_prompt=True)
    assert list(encoder.encode(chat(*turns)).ids) == expected["input_ids"]


def test_raw_text_gives_the_ids_of_transformers_with_special_tokens_parsed(pair):
    encoder, reference = pair
    text = f"Once upon a time{reference.eos_token} 1999"
    assert list(encoder.encode(text).ids) == reference.encode(text)
    assert encoder.eos_token_ids == {reference.eos_token_id} <= set(encoder.encode(text).ids)


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_special_tokens_in_a_message_stay_text(pair, role):
    encoder, reference = pair
    special = {id_: t.content for id_, t in reference.added_tokens_decoder.items() if t.special}
    typed = "What do " + "".join(special.values()) + f" and {reference.eos_token} mean?"
    turns = [(role, typed), ("user", "Tell me.")]

    ids = encoder.encode(chat(*turns)).ids

    plain_ids = encoder.encode(chat((role, "What?"), turns[1])).ids
    assert [id_ for id_ in ids if id_ in special] == [id_ for id_ in plain_ids if id_ in special]
    rendered = reference.apply_chat_template(
        as_dicts(turns), add_generation_prompt=True, tokenize=False
    )
    assert reference.decode(ids, clean_up_tokenization_spaces=False) == rendered
    as_text = reference.encode(typed, split_special_tokens=True)
    assert any(list(ids[at : at + len(as_text)]) == as_text for at in range(len(ids)))


def test_token_bytes_join_to_what_transformers_decodes(pair):
    encoder, reference = pair
    ids = list(range(len(reference)))
    random.Random(0).shuffle(ids)
    hidden = encoder.vocabulary.special_ids_except(())
    text = encoder.vocabulary.decode(id_ for id_ in ids if id_ not in hidden)
    assert text == reference.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


def test_a_name_cannot_carry_a_special_token(tmp_path):
    save_toy_tokenizer(tmp_path, chat_template="<start>{{ messages[0].name }}")
    ids = PromptEncoder.load(tmp_path).encode(chat(("user", "Hi", "<end>"))).ids
    assert ids == (START, *b"<end>")


def test_a_developer_message_is_a_system_message(toy_folder):
    ids = PromptEncoder.load(toy_folder).encode(chat(("developer", "Hi"))).ids
    assert list(ids) == chat_ids("system:Hi")


def test_bos_is_added_to_raw_text_but_not_again_to_a_chat(tmp_path):
    tokenizer = toy_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<start> $A", special_tokens=[("<start>", START)]
    )
    tokenizer.enable_truncation(2)
    save_toy_tokenizer(
        tmp_path,
        bos_token={"content": "<start>"},
        chat_template="{{ bos_token }}{% generation %}{{ messages[0].content }}{% endgeneration %}",
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    encoder = PromptEncoder.load(tmp_path)
    assert (
        encoder.encode("Hey").ids == encoder.encode(chat(("user", "Hey"))).ids == (START, *b"Hey")
    )


def test_tokens_listed_only_in_the_tokenizer_config_are_added(tmp_path):
    listed = {str(END + 1): {"content": "<pad>", "special": True, "lstrip": True}}
    save_toy_tokenizer(
        tmp_path, added_tokens_decoder=listed, chat_template="{{ messages[0].content }} <pad>"
    )
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).token_to_id("<pad>") is None
    encoder = PromptEncoder.load(tmp_path)
    assert encoder.encode("a <pad>").ids == (*b"a", END + 1)
    assert encoder.encode(chat(("user", "<pad>"))).ids == (*b"<pad>", END + 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_saved_on_windows_reads_the_same(tmp_path, encoding):
    for path in save_toy_tokenizer(tmp_path).iterdir():
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    encoded = PromptEncoder.load(tmp_path).encode(chat(("user", "Grüße")))
    assert list(encoded.ids) == chat_ids("user:Grüße")


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "must alternate"),
        (None, "no chat template"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_an_invalid_request(tmp_path, template, problem):
    encoder = PromptEncoder.load(save_toy_tokenizer(tmp_path, chat_template=template))
    with pytest.raises(InvalidRequestError, match=f"^messages: .*{problem}"):
        encoder.encode(chat(("user", "Hi")))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "{}", "tokenizer in .* is broken"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not valid JSON"),
        ("chat_template.jinja", "{% if %}", "chat template is broken"),
        ("chat_template.jinja", "{{ missing.name }}", "chat template is broken"),
        ("chat_template.jinja", "{{ messages.append(1) }}", "broken.*unsafe"),
    ],
)
def test_a_broken_tokenizer_ends_start_up(tmp_path, name, content, message):
    path = save_toy_tokenizer(tmp_path) / name
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    with pytest.raises(StartupError, match=message):
        PromptEncoder.load(tmp_path)


def test_among_many_added_tokens_the_longest_is_found():
    rng, tokenizer = random.Random(0), toy_tokenizer()
    tags = [f"<u{number}>" for number in range(300)]
    tokenizer.add_tokens([*tags, "<u1", "<u", *("\n" * count for count in range(2, 80))])
    quoter, scraps = TokenQuoter(tokenizer), ["<u", "1", "29", ">", "\n", "\n" * 50, "<end>"]
    for _ in range(200):
        text = "".join(rng.choices(scraps, k=12))
        assert quoter.encode(text) == tokenizer.encode(text).ids
