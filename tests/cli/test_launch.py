"""Lines that were written for `vllm serve`."""

import json
import random
import re
import shlex
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from moesaic.checkpoint.config import config_for
from moesaic.cli import run
from moesaic.commands.launch.line import read_launch, settings_of
from moesaic.commands.launch.table import ALIASES, FLAGS, LACKED
from moesaic.commands.serve import _grpc_port
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.core.vision_config import Scaling
from tests.support.launch_lines import LINES, expected_settings, name_of, split, write_files
from tests.support.server import free_port
from tests.support.vision import save_vision_checkpoint

DOCS = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()


def parse(line):
    return settings_of(read_launch(shlex.split(line) if isinstance(line, str) else line))


@pytest.mark.parametrize("case", LINES, ids=name_of)
def test_a_published_line_gives_its_settings_or_names_what_we_lack(case, tmp_path, monkeypatch):
    variables, words = split(case)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    write_files(case, tmp_path)
    if "refused" in case:
        with pytest.raises(StartupError, match=case["refused"]):
            parse(words)
    else:
        assert parse(words) == Settings(**expected_settings(case))


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--max-model-len 32k", {"max_model_len": 32000}),
        ("--max-model-len 32K", {"max_model_len": 32768}),
        ("--max-model-len=16.1k", {"max_model_len": 16100}),
        ("--max_model_len 1M", {"max_model_len": 2**20}),
        ("--max-model-len 8 --max-model-len -1", {}),
        ("--max-model-len AUTO", {}),
        ("--max-num-batched-tokens 128K", {"max_num_batched_tokens": 65536}),
        ("--dtype half -q None", {"dtype": "float16"}),
        ("--mm-processor-kwargs.max_soft_tokens 560", {"max_image_tokens": 560}),
        ("-q AWQ_marlin", {"quantization": "awq"}),
        ("--quantization modelopt_fp4", {"quantization": "modelopt_fp4"}),
        ("--quantization fp4", {"quantization": "modelopt_fp4"}),
        ("-q fp8 --kv-cache-dtype fp8_e4m3", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("-tp=2 -dp 3", {"tensor_parallel_size": 2, "data_parallel_size": 3}),
        ("--tensor-parallel 2 --trust-remote", {"tensor_parallel_size": 2}),
        ("-O3 -cc.mode=3 -O 0 --compilation-config.custom_ops+ a,b -pp 1 --no-enable-lora", {}),
        ("--tool-call-parser qwen3_xml", {"tool_call_parser": "qwen3_coder"}),
        ("--tokenizer m/ --load-format runai_streamer", {"load_format": "safetensors"}),
        ("--served-model-name a b --port 1", {"served_model_name": ["a", "b"], "port": 1}),
        ("--host :: -asc 2 --shutdown-timeout 0", {"host": "::", "routers": 2, "drain_timeout": 1}),
        ("--disable-log-requests --enable-log-requests", {"log_requests": True}),
        ("--no-enable_prefix_caching", {"enable_prefix_caching": False}),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("--logging-config.formatter json", {"log_format": "json"}),
        (
            """--allowed-origins '["https://A.example:443/", "http://[::1]:3000"]'""",
            {"allowed_origins": ["https://a.example", "http://[::1]:3000"]},
        ),
        (
            "--speculative-config.method ngram --speculative_config.num_speculative_tokens=3",
            {"speculative_method": "ngram", "speculative_tokens": 3},
        ),
        (
            "-sc.method MTP -sc.num-speculative-tokens 2",
            {"speculative_method": "mtp", "speculative_tokens": 2},
        ),
        ("-sc None --kv-transfer-config None --reasoning-parser none", {}),
        (
            "--reasoning-parser-plugin /a/ultra_v3_reasoning_parser.py --reasoning-parser ultra_v3",
            {},
        ),
        (
            "--spec-method deepseek_mtp --spec-tokens 19",
            {"speculative_method": "mtp", "speculative_tokens": 15},
        ),
        (
            "--speculative-model [ngram] --num-speculative-tokens 2",
            {"speculative_method": "ngram", "speculative_tokens": 2},
        ),
        (
            """-sc '{"method": "eagle3", "model": "a/ngram-d", "num_speculative_tokens": 5}'""",
            {"speculative_method": "eagle3", "speculative_model": "a/ngram-d"}
            | {"speculative_tokens": 5},
        ),
        (
            "--speculative-tokens 6 --speculative-model d -sc.revision v2",
            {"speculative_model": "d", "speculative_revision": "v2", "speculative_tokens": 6},
        ),
        ("-sc.method mtp -sc.rejection_sample_method block", {"speculative_method": "mtp"}),
        ("-sc.method suffix -sc.suffix_decoding_max_tree_depth 9", {"speculative_method": "ngram"}),
        ("--limit-mm-per-prompt.image 0", {"language_model_only": True}),
        ("""--limit-mm-per-prompt '{"image": {"count": 3, "width": 9}}'""", {"max_images": 3}),
        (
            """--mm-processor-kwargs '{"min_pixels": 784, "size": {"longest_edge": 9000}}'""",
            {"min_pixels": 784, "max_pixels": 9000},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            """--rope-theta 1e6 --hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c=x=y""",
            {"hf_overrides": {"rope_theta": 1e6, "a": {"b": 1, "c": "x=y"}}},
        ),
        (
            "-dp 2 -ep --eplb-config.num_redundant_experts 2 --eplb-config.step_interval 5",
            {
                "data_parallel_size": 2,
                "enable_expert_parallel": True,
                "num_redundant_experts": 2,
                "eplb_step_interval": 5,
            },
        ),
    ],
)
def test_a_spelling_gives_its_settings(line, values):
    assert parse(f"m {line}") == Settings(model="m", **values)


@pytest.mark.parametrize(
    "line",
    [
        "--model m --served-model-name a",
        "--served-model-name a m",
        "--served-model-name=a --trust-remote-code m",
        "--served-model-name a -- m",
    ],
)
def test_the_model_may_stand_anywhere(line):
    assert parse(line) == Settings(model="m", served_model_name="a")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--ssl-ca-certs ca.pem", "--ssl-ca-certs: Moesaic lacks client certificates"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs: Moesaic lacks client certificates"),
        ("--middleware my.auth", "lacks middleware. Put a proxy"),
        ("--uds /run/llm.sock", "lacks a Unix socket"),
        ("""--allowed-methods '["GET"]'""", "lacks finer rules for browsers"),
        ("--logprobs-mode processed_logprobs", "lacks other kinds"),
        ("--tokenizer other", "from one place"),
        ("-q bitsandbytes", "lacks bitsandbytes. It reads FP8, MXFP4"),
        ("--kv-cache-dtype fp8_e5m2", "The nearest is fp8"),
        ("--dtype half --kv-cache-dtype bfloat16", "Make the two agree"),
        ("--tool-call-parser pythonic", "lacks pythonic. It has auto, hermes"),
        ("--reasoning-parser granite", "lacks granite"),
        ("--reasoning-parser-plugin my_parser.py", "lacks plug-ins"),
        ("--structured-outputs-config.enable_in_reasoning true", "lacks enable_in_reasoning"),
        ("""-sc '{"method": "medusa", "model": "d"}'""", "lacks drafts from medusa"),
        ("""-sc '{"method": "mtp", "model": "d"}'""", "lacks drafts from a draft model"),
        ("-sc.method eagle3 -sc.model d -sc.parallel_drafting true", "lacks parallel_drafting"),
        ("--speculative-model d --speculative-method ngram", "needs the method eagle3"),
        ("-sc.method mtp -sc.rejection_sample_method synthetic", "only if the model samples it"),
        ("-sc {method:mtp}", "--speculative-config: is not valid JSON"),
        ("--mm-processor-kwargs.do_resize false", "lacks do_resize"),
        ("--max-model-len 32kb", "32kb is no number"),
        ("--tensor-paralel-size 2", "^[^\n]*The nearest is --tensor-parallel-size.$"),
        ("--enable", "could mean"),
        ("--api-key --port 1", "--api-key: needs a value"),
        ("--api-key.a 1", "takes no JSON"),
        ("--enforce-eager=maybe", "is on or off"),
        ("--model other", "other: is no flag"),
        ("--port 1 ' '", "a blank after a backslash"),
        ("--allowed-origins https://a.example/app", "is no origin"),
        ("--config nowhere.yaml", "No such file"),
    ],
)
def test_a_refusal_says_why(line, said):
    with pytest.raises(StartupError, match=said):
        parse(f"m {line}")


def test_all_faults_come_at_once(capsys):
    line = "serve m --enable-prompt-adapter -pp 2 --prompt-adapters a=b c=d --bogus 1"
    line += " --port 0 --seed 1"
    assert run(line.split()) == 1
    first, *faults = capsys.readouterr().err.splitlines()
    assert first == "error: This line has 4 faults:"
    assert [fault.strip().partition(":")[0] for fault in faults] == [
        "--bogus",
        "--enable-prompt-adapter, --prompt-adapters",
        "--pipeline-parallel-size",
        "Invalid settings. port",
    ]


def test_no_flag_passes_in_silence():
    for name, flag in FLAGS.items():
        launch = read_launch(["m", f"--{name}", *["7"] * (flag.takes != "nothing")])
        changed = launch.settings.keys() - {"model"} or launch.variables
        assert launch.refusals or (flag.verdict != "refused" and (changed or launch.notes)), name


def test_any_words_give_settings_or_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    names = [f"--{name}" for name, flag in FLAGS.items() if flag.verdict == "honoured"]
    names += [*ALIASES, "--media-io-kwargs", "--structured-outputs-config", "--config"]
    keys = [""] * 3 + [".image", ".image+", ".size", ".size.a", ".model", ".method"]
    values = ["1", "-1", "", "x", "{}", "[1]", "null", '{"image": [1]}', "1e400", "2.5", "a=1"]
    served = 0
    for _ in range(3000):
        flag = rng.choice(names)
        words = [word for _ in "ab" for word in (flag + rng.choice(keys), rng.choice(values))]
        with suppress(StartupError):
            served += parse(["m", *words]).model == "m"
    assert served > 100


def test_the_command_line_wins_over_a_config_file(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "model: theirs\nport: 1\ngrpc_port: 2\nenforce-eager: yes\nmax-model-len: 8k\n"
        "served-model-name: [3.10, no]\nrevision:\napi-key: 0123\nenable-prefix-caching: false\n"
        "enable-lora: false\nspeculative-config:\n  method: mtp\n  num_speculative_tokens: 2\n"
    )
    values = {"grpc_port": 2, "served_model_name": ["3.10", "no"], "enable_prefix_caching": False}
    assert parse(f"--config {path}") == Settings(
        model="theirs",
        port=1,
        enforce_eager=True,
        max_model_len=8000,
        speculative_method="mtp",
        speculative_tokens=2,
        **values,
    )
    line = f"m --port 3 --no-enforce-eager --config={path} --max-model-len -1 --spec-tokens 1"
    values |= {"speculative_tokens": 1}
    assert parse(line) == Settings(model="m", port=3, **values)
    keys = [read_launch(["--config", str(path), *more]).variables for more in ([], ["--api-key=k"])]
    assert keys == [{"MOESAIC_API_KEYS": key, "VLLM_API_KEY": None} for key in ("0123", "k")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("api-key:\n", "api-key is empty"),
        ("api-key: secret: x\n", "line 1"),
        ("--port 1\n", "a line such as"),
        ("port: [1, 2]\n", "takes one value"),
        ("config: a.yaml\n", "cannot be in a --config file"),
    ],
)
def test_a_wrong_config_file_says_why(tmp_path, text, said):
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(StartupError, match=said) as caught:
        parse(f"m --config {path}")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("seed", range(10))
def test_our_own_settings_come_back_from_flags_and_from_a_file(tmp_path, seed):
    rng = random.Random(seed)
    values = {
        "served_model_name": rng.choice(["1.0", ["a b", "off"]]),
        "max_model_len": rng.randrange(2, 10**6),
        "enforce_eager": rng.random() < 0.5,
        "gpu_memory_utilization": rng.random(),
        "chat_template": "- {{ a }}\n=\u010d",
        "hf_overrides": {"a": [rng.random(), None]},
    }
    spelt = {rng.choice([name, name.replace("_", "-")]): x for name, x in values.items()}
    (path := tmp_path / "a.yaml").write_text(yaml.safe_dump(spelt))
    words = ["m"]
    for name, value in rng.sample(list(spelt.items()), len(spelt)):
        if isinstance(value, bool):
            words.append(f"--{'no-' * (not value)}{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *value]
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            words += rng.choice([[f"--{name}", text], [f"--{name}={text}"]])
    assert parse(words) == parse(f"m --config {path}") == Settings(model="m", **values)


def test_bounds_on_pixels_replace_the_checkpoints(tmp_path):
    save_vision_checkpoint("qwen2_5_vl", tmp_path)

    def sizing(line):
        return config_for(parse(f"m {line}"), tmp_path).vision.sizing

    assert sizing("--mm-processor-kwargs.max_pixels 100k") == Scaling(256, 100_000)
    assert sizing("--mm-processor-kwargs.min_pixels 640") == Scaling(640, 256 * 64)
    assert sizing("--max-pixels 128") == Scaling(128, 128)
    with pytest.raises(StartupError, match="above the most"):
        sizing("--min-pixels 99999")


def test_the_default_grpc_port_gives_way_and_a_chosen_one_does_not():
    port = free_port()
    default = Settings.model_construct({"model"}, model="m", grpc_port=port)
    with _grpc_port(default, "127.0.0.1") as first, _grpc_port(default, "127.0.0.1") as second:
        assert first == port != second
        with _grpc_port(Settings(model="m", grpc_port=port), "127.0.0.1") as chosen:
            assert chosen == port


def test_the_docs_name_every_flag_that_is_translated_or_refused():
    named = set(re.findall(r"`--([a-z0-9-]+)", DOCS))
    ours = {name.replace("_", "-") for name in Settings.model_fields} | {"config"}
    assert named - ours - FLAGS.keys() - {alias.lstrip("-") for alias in ALIASES} == set()
    assert {name for name, flag in FLAGS.items() if flag.verdict == "honoured"} - ours <= named
    rows = set(re.findall(r"^\| (.+?) \| (.+?) \|$", DOCS.partition("## What")[2], re.MULTILINE))
    for feature, _, listed in LACKED:
        flags = ", ".join(f"`--{entry.partition('=')[0]}`" for entry in listed.split())
        assert (feature[0].upper() + feature[1:], flags) in rows
