"""Reserves tp8 on a Ray cluster without workers, and plays an autoscaler whose pods have 4 GPUs.

It prints the GPUs of each bundle that it got, the placement groups that it leaves, and what
became of an operator's own request to the autoscaler.
"""

import asyncio
import json
from unittest.mock import DEFAULT, patch

import ray
from ray._private.node import Node
from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
from ray.autoscaler.sdk import request_resources
from ray.cluster_utils import Cluster
from ray.experimental.internal_kv import _internal_kv_get

from moesaic.cluster import reservation
from moesaic.core.settings import Settings

POD_GPUS = 4
NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}


def requested():
    return json.loads(_internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL) or "[]")


def wanted_gpus():
    """Like Ray's autoscaler, it ignores a placement group with a bundle that no pod could take."""
    groups = [
        each for each in ray.util.placement_group_table().values() if each["state"] == "PENDING"
    ]
    sizes = [[bundle["GPU"] for bundle in each["bundles"].values()] for each in groups]
    return max((sum(each) for each in sizes if max(each) <= POD_GPUS), default=0)


async def main(cluster):
    settings = Settings(model="m", device="cuda", tensor_parallel_size=8, placement_timeout=30)
    request_resources(bundles=[{"own": 1}])
    reserving, gpus = asyncio.create_task(reservation.reserve(settings)), 0
    while not (await asyncio.wait([reserving], timeout=0.1))[0]:
        if gpus < wanted_gpus():
            cluster.add_node(num_cpus=POD_GPUS, num_gpus=POD_GPUS, **NODE)
            gpus += POD_GPUS
    bundles = [each["GPU"] for each in reserving.result().bundle_specs]
    left = sum(each["state"] != "REMOVED" for each in ray.util.placement_group_table().values())
    print(json.dumps([bundles, left, requested()]))


if __name__ == "__main__":
    # Ray's API server would ask cloud metadata services where it runs.
    with (
        patch.multiple(Node, start_api_server=DEFAULT, start_monitor=DEFAULT),
        patch.multiple(reservation, _LOOK_AGAIN_S=0.5, _another_group_drains=lambda: False),
    ):
        cluster = Cluster()
        cluster.add_node(include_dashboard=False, num_cpus=0, num_gpus=0, **NODE)
        ray.init(cluster.address, log_to_driver=False, _node_ip_address="127.0.0.1")
        asyncio.run(main(cluster))
