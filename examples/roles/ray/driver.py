# mypy: disable-error-code=import-not-found
"""Runs one task on each node of the Ray cluster at RAY_ADDRESS."""

import socket

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def host_name() -> str:
    return socket.gethostname()


ray.init()
task = ray.remote(host_name)
places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
names = ray.get([task.options(scheduling_strategy=place).remote() for place in places])
print("tasks have run on", *sorted(names))
