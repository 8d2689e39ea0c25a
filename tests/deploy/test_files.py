"""The shipped cluster files and Serve configs, judged by Ray's own code."""

import json
import os
import random
from pkgutil import resolve_name

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from moesaic import cli
from moesaic.cluster.app import build
from moesaic.cluster.nodes import router_options
from moesaic.cluster.preflight import check_model
from moesaic.core.errors import StartupError
from moesaic.core.settings import CLUSTER_SETTINGS, Settings
from moesaic.rpc.public_service import SERVICER_FUNCTIONS
from tests.support.ray_cluster import CLUSTER_FILES, SERVE_FILES, start_commands
from tests.support.real_shapes import config_folder
from tests.support.tools import EXAMPLES, ROOT, run


def args_of(path):
    config = yaml.safe_load(path.read_text())
    return config.get("settings") or config["applications"][0]["args"]


def named(paths):
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}"
    )


@named(CLUSTER_FILES)
def test_ray_accepts_the_cluster_file(path):
    validate_config(prepare_config(yaml.safe_load(path.read_text())))
    # So the test cluster, which starts from the first file, runs the commands of all.
    assert start_commands(path) == start_commands(CLUSTER_FILES[0])


@named(SERVE_FILES)
def test_serve_accepts_the_config_and_ignores_none_of_it(path):
    config = yaml.safe_load(path.read_text())
    read = ServeDeploySchema.model_validate(config)
    assert read.model_dump(mode="json", exclude_unset=True) == config
    assert read.grpc_options.grpc_servicer_functions == SERVICER_FUNCTIONS
    assert resolve_name(read.applications[0].import_path) is build
    assert Settings.parse(args_of(path)).device != "auto"


@named([each for each in SERVE_FILES + EXAMPLES if each.stem.endswith("-node")])
def test_the_layout_suits_its_model(path):
    settings = Settings.parse(args_of(path))
    check_model(settings, config_folder(settings.model.partition("/")[2].lower()))
    assert settings.layout.spreads_experts
    assert settings.layout.size % 8 == 0


def test_v4_fits_a_node_of_h200s_with_its_whole_context(capsys):
    paths = [each for each in SERVE_FILES + EXAMPLES if each.stem == "deepseek-v4-node"]
    [layout] = {Settings.parse(args_of(path)).layout for path in paths}
    folder = config_folder("deepseek-v4-flash")
    assert cli.run(["plan", str(folder), "--gpus=8", "--gpu=h200", "--json"]) == 0
    plans = json.loads(capsys.readouterr().out)["layouts"]
    [plan] = [each for each in plans if each["layout"] == str(layout)]
    assert plan["context"] == 2**20 < plan["cache_tokens"] / 32


@named(SERVE_FILES)
@pytest.mark.parametrize("seed", range(5))
def test_any_spelling_gives_the_same_settings(path, seed):
    rng, typed = random.Random(seed), {"max-images": None}
    for key, value in args_of(path).items():
        key = rng.choice([key, key.replace("_", "-"), f"--{key.replace('_', '-')}"])
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        loud = text if "model" in key or "config" in key else text.upper()
        typed[key] = rng.choice([value, text, loud])
    assert Settings.parse(typed) == Settings.parse(args_of(path))


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"tensor_paralel_size": 2}, "the nearest is tensor_parallel_size"),
        ({"maxNumSeqs": None}, "the nearest is max_num_seqs"),
        ({8: 1}, "8: no such setting"),
        ({"max-groups": 2, "max_groups": 3}, "max_groups: is given twice"),
        ({"groups": True}, "groups: is not an on/off setting"),
        ({"groups": 3, "max_groups": 2}, "max_groups is 2, below groups"),
        ({"router_nodes": 2}, "routers is 1, below router_nodes"),
        ({"port": 8001}, "Set it in http_options"),
        ({"grpc-port": 9001}, "Set it in grpc_options"),
        ({"model": None}, "model: Field required"),
        ({"model": __file__}, "is a file"),
    ],
)
def test_wrong_args_are_refused_before_anything_is_replaced(args, said):
    with pytest.raises(StartupError, match=said):
        build({"model": "m"} | args)


@pytest.mark.parametrize(("routers", "nodes"), [(2, 2), (3, 2), (6, 2), (7, 3), (64, 9), (64, 64)])
def test_router_nodes_hold_all_routers_and_none_holds_all(routers, nodes):
    def share(**more):
        settings = Settings(model="m", routers=routers, router_nodes=nodes, **more)
        [found] = (each for each in router_options(settings)["resources"].items() if "-" in each[0])
        return found

    name, size = share()
    fit = 10_000 // round(size * 10_000)  # Ray counts in ten-thousandths
    assert fit < routers <= fit * nodes
    assert share(max_model_len=99)[0] != name, "an update needs room beside the old routers"


def test_the_docs_list_every_cluster_setting():
    text = (ROOT / "docs" / "deployment.md").read_text()
    assert [name for name in CLUSTER_SETTINGS if f"| `{name}` |" not in text] == []


@named(CLUSTER_FILES)
def test_the_mounts_hold_all_that_a_node_installs(path, tmp_path):
    mounts = yaml.safe_load(path.read_text())["file_mounts"]
    for name in mounts.values():
        (tmp_path / name).symlink_to((ROOT / name).resolve(strict=True))
    assert "scripts/install.sh cpu" in run("make", "-n", "install", "TARGET=cpu", cwd=tmp_path)
    assert {"README.md", "service", "deploy"} <= set(mounts.values())


def load_env(home, text, **options):
    (folder := home / "moesaic" / "deploy").mkdir(parents=True)
    (folder / ".env").write_bytes(text.encode())
    command = f". {ROOT / 'deploy' / 'load-env.sh'}; printenv MOESAIC_API_KEYS"
    return run("bash", "-c", command, env={"HOME": str(home), "PATH": os.defpath}, **options)


@pytest.mark.parametrize(
    "text",
    [
        "MOESAIC_API_KEYS=a$b, c=",
        "\ufeffMOESAIC_API_KEYS=a$b, c=\r\nHF_TOKEN=x\r\n",
        "# keys\n\n  export MOESAIC_API_KEYS = 'a$b, c=' # ours\n",
        'MOESAIC_API_KEYS="a$b, c="\n',
    ],
)
def test_an_env_file_in_any_spelling_sets_the_keys(tmp_path, text):
    assert load_env(tmp_path, text) == "a$b, c=\n"


@pytest.mark.parametrize("text", ["MOESAIC_API_KEYS: secret", "MOESAIC-API-KEYS=secret"])
def test_a_wrong_env_file_stops_the_start(tmp_path, text):
    error = load_env(tmp_path, text, fails=True)
    assert "deploy/.env" in error
    assert "secret" not in error
