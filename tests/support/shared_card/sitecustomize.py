"""Lets the ranks of a test share one card. That shows correctness, and nothing about speed."""

import os
import sys
from importlib.machinery import PathFinder

# NCCL refuses two ranks on one card, unless it takes them for two hosts.
os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

_ANSWERS = {
    # A lone card has no link that is up, but its processes can still map each other's memory.
    "flashinfer.comm.mnnvl": ("MnnvlMemory", "supports_mnnvl", True),
    # Ray then takes each entry of CUDA_VISIBLE_DEVICES for a card, even in "0,0".
    "ray._private.accelerators.nvidia_gpu": (
        "NvidiaGPUAcceleratorManager",
        "get_current_node_num_accelerators",
        64,
    ),
}


class _PatchOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _ANSWERS:
            return None
        spec, (owner, method, answer) = PathFinder.find_spec(name, path), _ANSWERS[name]
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            setattr(getattr(module, owner), method, staticmethod(lambda: answer))

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _PatchOnImport)
