"""An agent for each rank, another version of Python, and a host that is lost."""

import json
import os
import signal
import socket
import sys
import time

import ranklaunch


def lose_node1(_=None):
    if socket.gethostname() == "node1":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(1000)
    return socket.gethostname()


def failure_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ranklaunch.JobError as error:
        return error


# An MPI launcher cannot carry the binary, so the hosts must have it on their PATH or in their cache.
seen = {
    "version": str(failure_of(ranklaunch.run, print, hosts="node[0-1]", python=f"{sys.argv[1]}/python3.8/bin/python"))
}
mpi = {"launcher": "openmpi", "hosts": "node[0-1]:2", "env": {"PYTHONPATH": "/absent"}}
seen["mpi"] = ranklaunch.run(lambda: int(os.environ["OMPI_COMM_WORLD_RANK"]), **mpi)
last = failure_of(ranklaunch.run, lose_node1, hosts="node[0-1]:1").report["attempts"][-1]
seen["lost"] = last["outcome"], last["lost_hosts"]
sweep = failure_of(ranklaunch.map, lose_node1, range(4), hosts="node[0-1]:1")
seen["sweep"] = {"results": sweep.results, "errors": list(sweep.errors)}
print(json.dumps(seen))
