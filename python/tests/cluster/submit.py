"""Submits a function and requeues its job. Given the job's id, it fetches the results instead."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import ranklaunch


def train(data):
    attempt = int(os.environ["LAUNCH_ATTEMPT"])
    if attempt == 0:
        time.sleep(1000)
    return socket.gethostname(), attempt, len(data)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


if sys.argv[1:]:
    results = ranklaunch.Job(sys.argv[1]).results()
    kept = Path.home().joinpath(".local/state/launch/jobs", sys.argv[1], "submission/input").exists()
    print(json.dumps({"results": results, "kept": kept}))
else:
    options = {"launcher": "slurm", "num_nodes": 2, "nproc_per_node": 1, "submit": True, "requeue": 1}
    job = ranklaunch.start(train, args=(bytes(20_000_000),), **options)
    while not (status := job.status())["ranks"]:
        assert status["state"] != "ended", status
        time.sleep(0.2)
    subprocess.run(["scontrol", "requeue", status["scheduler_job"]], check=True)
    while slurm("squeue", "-hj", status["scheduler_job"], "-o", "%T") != "PENDING":
        time.sleep(0.2)
    # Slurm holds a requeued job back for two minutes. It fails one that is started again within the
    # second in which it has revoked the job's credential.
    time.sleep(1)
    subprocess.run(["scontrol", "update", f"job={status['scheduler_job']}", "StartTime=now"], check=True)
    print(json.dumps(job.id))
