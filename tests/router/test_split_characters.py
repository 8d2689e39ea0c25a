from tests.support.router_stack import RouterStack, eventually
from tests.support.toy_tokenizer import END, GO, save_toy_tokenizer, toy_tokenizer


def test_an_emoji_in_three_tokens_is_streamed_once_and_as_in_the_whole_reply(tmp_path):
    first, second, third, fourth = "🙂".encode()
    spelling = "".join(map(toy_tokenizer().id_to_token, (first, second)))
    path = save_toy_tokenizer(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace('"Go"', f'"{spelling}"'), "utf-8")
    tokens, texts = (GO, third, fourth, END), []  # GO now stands for the first two bytes
    with RouterStack(tmp_path) as stack:
        shard = stack.add_shard()
        stream = stack.complete(stream=True, extra_body={"return_token_ids": True})
        eventually(lambda: shard.open)
        for token in tokens:
            shard.step(dict.fromkeys(shard.open, token))
            texts.append(next(stream).choices[0].text)
        assert list(stream) == []
        shard.say(*tokens)
        assert stack.complete().choices[0].text == "🙂"
    assert texts == ["", "", "🙂", ""]
