"""`moesaic run-batch` against a router with a scripted shard."""

import json
import random
import signal
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import groupby

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from moesaic.cli import run
from moesaic.offline.batch import remote
from moesaic.offline.batch.files import Output
from moesaic.offline.window import prefix_key
from tests.support.offline import (
    completion_line,
    echo,
    read_lines,
    save_weightless,
    scripted_groups,
    text_of,
    write_lines,
)
from tests.support.router_stack import RouterStack, eventually
from tests.support.server import free_port, running
from tests.support.toy_tokenizer import END


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with RouterStack(save_weightless(tmp_path_factory.mktemp("model"))) as stack:
        stack.shard = stack.add_shard(max_model_len=512)
        yield stack


@pytest.fixture
def shard(stack):
    stack.shard.reset()
    stack.shard.script = echo
    return stack.shard


class Batch:
    def __init__(self, folder, *target):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.journal = folder / "out.jsonl.partial"
        self.words = ["run-batch", "-i", self.input, "-o", self.output, *target]

    def write(self, prompts):
        write_lines(self.input, [completion_line(f"id-{n}", x) for n, x in enumerate(prompts)])

    def run(self, *flags):
        return run(list(map(str, [*self.words, *flags])))

    def texts(self):
        return list(map(text_of, read_lines(self.output)))


@pytest.fixture
def batch(tmp_path, stack, shard):
    return Batch(tmp_path, "--server", stack.url)


def prompts_of(shard):
    return [bytes([*request.prompt_ids]).decode() for request in shard.submitted]


@pytest.mark.parametrize("local", [False, True])
def test_results_are_in_openais_format(batch, tmp_path, monkeypatch, local):
    if local:
        monkeypatch.setenv("MOESAIC_API_KEYS", "for servers")
        scripted_groups(monkeypatch)
        (folder := tmp_path / "model").mkdir()
        batch = Batch(tmp_path, "--model", save_weightless(folder), "--load_format", "dummy")
    body = {"messages": [{"role": "user", "content": "Hello you"}]}
    chat = {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": body}
    write_lines(batch.input, [completion_line("text", "Hi"), json.dumps(chat)])
    assert batch.run() == 0
    first, second = read_lines(batch.output)
    assert first.keys() == {"id", "custom_id", "response", "error"}
    assert (first["custom_id"], first["error"], first["response"]["status_code"]) == (
        "text",
        None,
        200,
    )
    assert Completion.model_validate(first["response"]["body"]).choices[0].text == "Hi"
    reply = ChatCompletion.model_validate(second["response"]["body"])
    assert reply.choices[0].message.content == "ello you"
    assert {path.name for path in tmp_path.iterdir()} - {"model"} == {"in.jsonl", "out.jsonl"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(batch, shard, encoding, newline):
    prompts = ["größer", "a\u2028b\x85"]
    lines = ["", completion_line("a", prompts[0]), " \t", "", completion_line("b", prompts[1])]
    batch.input.write_bytes(newline.join(lines).encode(encoding))
    assert batch.run() == 0
    assert [each["custom_id"] for each in read_lines(batch.output)] == ["a", "b"]
    assert prompts_of(shard) == prompts


def test_each_bad_line_gets_its_own_error(batch):
    good = json.loads(completion_line("x", "Hi"))
    bad = {
        "is not valid JSON": b'{"custom_id": "cut',
        "must be one JSON object": b"[1]",
        "custom_id: is required": json.dumps(good | {"custom_id": None}).encode(),
        "is the same as in line 1": completion_line("first", "again").encode(),
        "url: must be one of": json.dumps(good | {"url": "/sleep"}).encode(),
        "method: must be POST": json.dumps(good | {"method": "GET"}).encode(),
        "stream: cannot be true": completion_line("s", "Hi", stream=True).encode(),
        "is not UTF-8": completion_line("l", "café").encode("latin-1"),
        "not finite": completion_line("n", "Hi", top_p=float("nan")).encode(),
        "temperature: must be": completion_line("t", "Hi", temperature=-1).encode(),
        "maximum context length": completion_line("c", "x" * 600).encode(),
        "other": completion_line("m", "Hi", model="other").encode(),
    }
    ends = (completion_line(name, name).encode() for name in ("first", "last"))
    batch.input.write_bytes(b"\n".join([next(ends), *bad.values(), next(ends)]))
    assert batch.run() == 0
    first, *errors, last = read_lines(batch.output)
    assert (text_of(first), text_of(last)) == ("first", "last")
    for number, (problem, result) in enumerate(zip(bad, errors, strict=True), 2):
        assert problem in result["error"]["message"]
        assert result["error"]["line"] == number
    assert [each["response"]["status_code"] for each in errors[-3:]] == [400, 400, 404]


def test_a_file_of_another_format_is_refused_before_any_model_loads(tmp_path, capsys):
    batch = Batch(tmp_path, "--model", tmp_path / "absent")
    batch.input.write_text('{"prompt": "Hi"}\n')
    assert batch.run() == 1
    assert "In line 1, custom_id: is required" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [batch.input]


def test_shared_prefixes_run_together_and_results_keep_their_order(batch, shard):
    rng = random.Random(0)
    batch.write(prompts := [rng.choice("abcd") * 200 + f"{n:08}" for n in range(24)])
    assert batch.run("--max-concurrency", 1) == 0
    assert batch.texts() == [prompt[-8:] for prompt in prompts]
    firsts = [prompt[0] for prompt in prompts_of(shard)]
    assert len([*groupby(firsts)]) == 4


def test_sorting_by_prefix_key_keeps_every_branch_of_a_tree_together():
    rng = random.Random(1)
    paths = [tuple(rng.choices(range(3), k=3)) for _ in range(300)]
    sizes = 300, 2000, 9000

    def prompt(path):
        return b"".join(bytes([step]) * size for step, size in zip(path, sizes, strict=True))

    paths.sort(key=lambda path: prefix_key(prompt(path)))
    for depth in (1, 2, 3):
        heads = [path[:depth] for path in paths]
        assert len([*groupby(heads)]) == len(set(heads))


@pytest.mark.parametrize(
    "stop", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_killed_run_resumes_with_nothing_lost_or_repeated(batch, shard, stop):
    batch.write(prompts := [f"{n:04}" for n in range(40)])
    shard.script = lambda request: echo(request) if request.prompt_ids[-1] % 2 else []
    with running(sys.executable, "-m", "moesaic", *batch.words) as program:
        program.wait_until(
            lambda: batch.journal.exists() and batch.journal.read_text().count("\n") == 20
        )
        eventually(lambda: len(shard.submitted) == 40)
        program.signal(stop)
        assert program.wait() in (-stop, 128 + stop)
    assert not batch.output.exists()
    shard.script = echo
    assert batch.run() == 0
    assert batch.texts() == prompts
    assert Counter(prompts_of(shard)) == {x: 1 if int(x) % 2 else 2 for x in prompts}


def test_a_journal_cut_at_any_byte_resumes(batch, shard):
    batch.write(prompts := [f"p{n}" for n in range(5)])
    batch.run()
    whole, rng = batch.output.read_bytes(), random.Random(0)
    for cut in (0, 3, len(whole) - 1, len(whole), *rng.sample(range(len(whole)), 8)):
        batch.output.unlink()
        batch.journal.write_bytes(whole[:cut])
        shard.submitted.clear()
        assert batch.run() == 0
        assert batch.texts() == prompts
        assert sorted(prompts_of(shard)) == prompts[whole[:cut].count(b"\n") :]


def test_a_second_run_sends_only_new_and_failed_lines(batch, shard):
    batch.write(["a", "x" * 600])
    batch.run()
    kept = read_lines(batch.output)[0]
    batch.write(["a", "b", "c"])
    assert batch.run() == 0
    assert (batch.texts(), read_lines(batch.output)[0]) == (["a", "b", "c"], kept)
    assert sorted(prompts_of(shard)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("flag", "sent"), [("--keep-matching", ["c"]), ("--overwrite", ["a", "c"])]
)
def test_results_of_another_input_are_not_replaced_unasked(batch, shard, capsys, flag, sent):
    batch.write(["a", "b"])
    batch.run()
    before = batch.output.read_bytes()
    batch.write(["a", "c"])
    shard.submitted.clear()
    assert batch.run() == 1
    assert '"id-1", whose line has changed' in capsys.readouterr().err
    assert batch.output.read_bytes() == before
    assert batch.run(flag) == 0
    assert (batch.texts(), sorted(prompts_of(shard))) == (["a", "c"], sent)


def test_results_of_another_model_are_not_resumed_from(batch, tmp_path, capsys):
    batch.write(["a"])
    batch.run()
    (folder := tmp_path / "model").mkdir()
    assert Batch(tmp_path, "--model", save_weightless(folder), "--load-format=dummy").run() == 1
    assert "results of another model" in capsys.readouterr().err


def test_no_other_file_is_harmed(batch, capsys):
    batch.write(["a"])
    before = batch.input.read_bytes()
    assert batch.run("-o", batch.input, "--overwrite") == 1
    for path in (batch.output, batch.journal):
        path.write_text("notes\n")
        assert batch.run() == 1
        assert path.read_text() == "notes\n"
        path.unlink()
    with Output(str(batch.output), "another.jsonl", None):
        assert batch.run() == 1
    assert "Another run is writing" in capsys.readouterr().err
    assert batch.input.read_bytes() == before


def test_an_empty_input_empties_no_output(batch, capsys):
    batch.write(["a"])
    batch.run()
    batch.input.write_text("\n")
    assert batch.run("--overwrite") == 1
    assert "The input is empty" in capsys.readouterr().err
    assert batch.texts() == ["a"]


def test_a_private_output_has_a_private_journal(batch):
    batch.output.touch(0o600)
    with Output(str(batch.output), str(batch.input), None):
        assert batch.journal.stat().st_mode & 0o777 == 0o600


def test_a_json_log_has_the_progress_and_never_the_results(batch, capfd):
    batch.write(["a"])
    assert batch.run("--log-format=json") == 0
    records = [json.loads(line) for line in capfd.readouterr().err.splitlines() if line]
    assert {each["level"] for each in records} == {"info"}
    assert any(each["message"].startswith("1 of 1 lines") for each in records)
    assert batch.run("--log-format=json", "-o", "-") == 1
    assert "takes over standard output" in capfd.readouterr().err


def test_runs_of_other_inputs_may_print_at_once(batch, tmp_path, capsysbinary):
    batch.write(["a"])
    with Output("-", "another.jsonl", str(tmp_path)):
        assert batch.run("-o", "-", "--output-tmp-dir", tmp_path) == 0
    assert text_of(json.loads(capsysbinary.readouterr().out)) == "a"


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}),
    ],
)
def test_a_reply_that_the_server_aborts_is_asked_for_again(batch, shard, url, body):
    write_lines(batch.input, [json.dumps({"custom_id": "a", "url": url, "body": body})])
    shard.say()

    def abort():
        eventually(lambda: shard.open)
        shard.say([*b"Whole", END])
        shard.end_all()

    threading.Thread(target=abort).start()
    assert batch.run() == 0
    assert len(shard.submitted) == 2
    assert '"Whole"' in batch.output.read_text()


def test_a_full_or_absent_server_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_S", 0.01)
    with RouterStack(save_weightless(tmp_path), max_queued_seqs=1) as stack:
        batch = Batch(tmp_path, "--server", stack.url + "/v1/")
        batch.write(prompts := [f"{n}" for n in range(30)])

        def answer_slowly():
            shard = stack.add_shard(max_num_seqs=1)
            while not batch.output.exists():
                shard.step({id_: echo(request)[0] for id_, request in shard.open.copy().items()})
                threading.Event().wait(0.005)

        (server := threading.Timer(0.2, answer_slowly)).daemon = True
        server.start()
        assert batch.run() == 0
        assert batch.texts() == prompts
        assert stack.metric("moesaic_requests_total", outcome="overloaded")


def test_urls_are_downloaded_and_uploaded(batch, capsys):
    uploads = []

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(completion_line("a", "Hi").encode())

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if len(uploads) > 1 else 403)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Bucket) as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{bucket.server_port}/file?signature=secret"
        flags = "-i", url, "-o", url, "--output-tmp-dir", batch.input.parent
        assert [batch.run(*flags), batch.run(*flags)] == [1, 0]
        bucket.shutdown()
    assert uploads[0] == uploads[1]  # the refused upload lost nothing
    assert text_of(json.loads(uploads[1])) == "Hi"
    assert "secret" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["-i", "absent.jsonl"], "absent.jsonl: No such file"),
        (["--tensor-parallel-size", 2], "cannot go with --server"),
        (["--server", "127.0.0.1:{port}"], "No server answers"),
        (["--max-concurrency", 0], "not a whole number above 0"),
    ],
)
def test_mistakes_are_named(batch, capsys, flags, problem):
    batch.write(["a"])
    assert batch.run(*(str(each).format(port=free_port()) for each in flags)) == 1
    assert problem in capsys.readouterr().err
