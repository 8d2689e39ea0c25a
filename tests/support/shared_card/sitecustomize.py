"""Lets the ranks of a test share one card. That shows correctness, and nothing about speed."""

import os
import sys
from importlib.machinery import PathFinder

# NCCL refuses two ranks on one card, unless it takes them for two hosts.
os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


class _ClaimNvlink:
    """A lone card has no link that is up, but its processes can still map each other's memory."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "flashinfer.comm.mnnvl":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.MnnvlMemory.supports_mnnvl = staticmethod(lambda: True)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _ClaimNvlink)
