"""lm-eval and guidellm, which `make eval-tools` installs."""

import json
import os
import random

import pytest
import yaml
from huggingface_hub import snapshot_download

from tests.support.served_models import SMOL
from tests.support.tools import eval_tool, run

pytestmark = pytest.mark.slow

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Australia": "Canberra",
    "Canada": "Ottawa",
    "Brazil": "Brasília",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Bhutan": "Thimphu",
    "Turkey": "Ankara",
    "Malawi": "Lilongwe",
    "Nigeria": "Abuja",
    "Belize": "Belmopan",
}
TASKS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "say": {
        "output_type": "generate_until",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "score": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
}


@pytest.fixture
def offline(tmp_path):
    """Both tools then have nothing to fetch."""
    folder = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    return folder, os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "home"),
    }


def write_tasks(folder):
    rng, rows = random.Random(0), []
    for country, city in CAPITALS.items():
        choices = sorted({city, *rng.sample(list(CAPITALS.values()), 4)})
        rows.append(
            {"country": country, "answer": city, "choices": choices, "label": choices.index(city)}
        )
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | task | {"task": name}))


def test_lm_eval_scores_as_its_transformers_back_end_does(smol, offline, tmp_path):
    model, environment = offline
    write_tasks(tmp_path)

    def scores(kind, arguments):
        tasks = "--include_path", tmp_path, "--tasks", ",".join(TASKS), "--device", "cpu"
        output = "--output_path", tmp_path / kind, "--batch_size", 4
        run(
            eval_tool("lm_eval"),
            "--model",
            kind,
            "--model_args",
            arguments,
            *tasks,
            *output,
            env=environment,
        )
        [path] = (tmp_path / kind).rglob("results*.json")
        results = json.loads(path.read_text())["results"]
        return {
            (task, key): value
            for task in TASKS
            for key, value in results[task].items()
            if key.endswith(",none") and "stderr" not in key
        }

    ours = scores(
        "local-completions", f"model=test,base_url={smol.url}/v1/completions,tokenizer={model}"
    )
    theirs = scores("hf", f"pretrained={model},dtype=float32")
    print(ours, theirs)
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert len(ours) == 5
    assert 0 < ours["say", "exact_match,none"] < 1


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm_counts_the_tokens_that_we_count(smol, offline, tmp_path, route):
    model, environment = offline
    before = smol.metric("moesaic_output_tokens_total")
    options = {
        "backend": f"kind=openai_http,target={smol.url},request_format={route}",
        "profile": "kind=concurrent,streams=2",
        "constraint": "kind=max_requests,count=6",
        "tokenizer": f"kind=huggingface_auto,model={model}",
        "data": "kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    flags = (f"--{name}={value}" for name, value in options.items())
    run(eval_tool("guidellm"), "run", *flags, "--disable-console", env=environment, cwd=tmp_path)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"]) == (6, [])
    assert smol.metric("moesaic_output_tokens_total") - before == 6 * 8
    assert [each["output_tokens"] for each in requests["successful"]] == [8] * 6
