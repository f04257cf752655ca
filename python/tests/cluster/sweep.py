"""Twelve trials on eight slots. None ends until all eight run, and four stay until the last has begun."""

import fcntl
import json
import os
import socket
import tempfile
import time
from pathlib import Path

import ranklaunch


def trial(item, shared):
    slot = socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"]
    with open(shared / f"slot-{slot}", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            was_alone = True
        except BlockingIOError:
            was_alone = False
        (shared / f"began-{item}").touch()
        while len(list(shared.glob("began-*"))) < (8 if item < 4 else 12):
            time.sleep(0.05)
    return {"item": item, "slot": slot, "was_alone": was_alone}


hosts = None if "SLURM_JOB_ID" in os.environ else "node[0-1]:4"
with tempfile.TemporaryDirectory(dir=Path.home()) as shared:
    print(json.dumps(ranklaunch.map(trial, range(12), args=(Path(shared),), hosts=hosts, timeout="3m")))
