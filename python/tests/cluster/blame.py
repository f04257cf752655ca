"""Rank 2 raises this script's class, and exits only after its peers have failed for lack of it."""

import atexit
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import ranklaunch


class Diverged(Exception):
    def __init__(self, step):
        super().__init__(f"diverged at step {step}")
        self.step = step


def wait_for_peers(shared):
    while len(list(shared.iterdir())) < 2:
        time.sleep(0.05)


def train(shared):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        for step in range(10):
            if (os.environ["RANK"], step) == ("2", 3):
                atexit.register(wait_for_peers, shared)
                raise Diverged(step)
            dist.all_reduce(torch.ones(1))
    except RuntimeError:
        atexit.register((shared / os.environ["RANK"]).touch)
        raise
    finally:
        dist.destroy_process_group()


caught = []
for _ in range(int(sys.argv[1])):
    with tempfile.TemporaryDirectory(dir=Path.home()) as shared:
        try:
            ranklaunch.run(train, args=[Path(shared)], hosts="node0:2,node1:1")
        except Diverged as error:
            cause, peers = error.__cause__, sorted(os.listdir(shared))
            caught.append({"rank": cause.rank, "host": cause.host, "step": error.step, "failed_peers": peers})
print(json.dumps(caught))
