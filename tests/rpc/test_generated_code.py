import pickle
import shutil
import subprocess
import sys

from moesaic.rpc.v1 import inference_pb2
from tests.support.tools import ROOT


def check(root):
    command = [sys.executable, "-m", "scripts.generate_protos", "--check"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_the_generated_code_is_current():
    result = check(ROOT)
    assert result.returncode == 0, result.stderr


def test_the_check_notices_a_changed_proto(tmp_path):
    for folder in ("scripts", "protos", "service/moesaic/rpc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "protos/moesaic/v1/inference.proto").open("a") as proto:
        proto.write("message Added {}\n")
    result = check(tmp_path)
    assert result.returncode == 1
    assert "inference_pb2.py" in result.stderr


def test_messages_know_their_module_so_that_ray_can_pickle_them():
    request = inference_pb2.GenerateRequest(text="Hi")
    assert pickle.loads(pickle.dumps(request)) == request
    assert request.DESCRIPTOR.full_name == "moesaic.v1.GenerateRequest"
