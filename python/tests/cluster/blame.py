"""Rank 2 raises this script's class, and exits only after its peers have failed for lack of it."""

import atexit
import json
import os
import sys
import time

import ranklaunch


class Diverged(Exception):
    def __init__(self, step):
        super().__init__(f"diverged at step {step}")
        self.step = step


def train():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        for step in range(10):
            if (os.environ["RANK"], step) == ("2", 3):
                atexit.register(time.sleep, 1)
                raise Diverged(step)
            dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


caught = []
for _ in range(int(sys.argv[1])):
    try:
        ranklaunch.run(train, hosts="node0:2,node1:1")
    except Diverged as error:
        cause = error.__cause__
        followers = sorted(cause.report["attempts"][-1]["followers"])
        caught.append({"rank": cause.rank, "host": cause.host, "step": error.step, "followers": followers})
print(json.dumps(caught))
