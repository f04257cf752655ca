"""The installed wheel, on two hosts of the test cluster.

The scripts of `cluster` and the environment with the wheel are in the login host's own /tmp. The
other hosts have only PyTorch's Python, with neither this package nor cloudpickle.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support import wait_until

pytestmark = pytest.mark.real

HERE = Path(__file__).parent
TOOLS = Path(os.environ.get("TESTBED_TOOLS", "/opt/testbed"))
PYTHON = "/tmp/caller/venv/bin/python"


def on(host, *command):
    """The stdout of a command that must succeed."""
    testbed = [HERE.parents[1] / "fixtures/testbed", "on", host]
    variables = {**os.environ, "TESTBED_PATH": str(TOOLS / "torch/bin")}
    how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "timeout": 600}
    return subprocess.run([*testbed, *command], env=variables, cwd="/", check=True, **how).stdout


@pytest.fixture(scope="module", autouse=True)
def caller():
    on("login", "cp", "-aT", HERE / "cluster", "/tmp/caller")
    on("login", "cp", "-aT", os.environ["RANKLAUNCH_VENV"], "/tmp/caller/venv")
    on("node0", "test", "!", "-e", "/tmp/caller")
    on("node0", "python", "-c", "import importlib.util as u; assert not u.find_spec('cloudpickle')")


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = leftovers()
    yield
    wait_until("the hosts to be as they were", lambda: leftovers() <= before)


def leftovers():
    """The processes and temporary files that a job may have made."""
    hosts, kinds = ("login", "node0", "node1"), ("python", "launch", "srun", "tmp")
    lines = ((host, line) for host in hosts for line in on(host, "sh", "-c", "ps -eo comm,pid; ls /tmp").splitlines())
    return {(host, line) for host, line in lines if line.startswith(kinds)}


def call(script, *arguments, within=()):
    """What the script has printed last, as JSON."""
    output = on("login", "env", "-C", "/tmp/caller", *within, PYTHON, script, *arguments)
    return json.loads(output.splitlines()[-1])


def assert_has_trained(by_rank):
    assert [it["host"] for it in by_rank] == ["node0", "node1"]
    assert all(it["losses"][-1] < it["losses"][0] / 2 for it in by_rank)
    # The ranks have different data, so only DDP can have given them the same weights.
    assert by_rank[0]["losses"] != by_rank[1]["losses"] and by_rank[0]["weights"] == by_rank[1]["weights"]


def test_ddp_returns_its_losses_on_ssh_and_on_slurm():
    over_ssh, on_slurm = call("train.py")
    assert_has_trained(over_ssh)
    assert on_slurm == over_ssh


def test_a_notebook_trains_and_is_interrupted():
    seen = call("notebook.py")
    assert_has_trained(seen["result"])
    assert sorted(seen["output"].splitlines()) == ["[node0:0] up", "[node1:1] up"]
    assert (seen["error"], seen["ranks_before"], seen["left"]) == ("KeyboardInterrupt", 2, [])


def test_the_callers_class_is_caught_among_gloos_broken_connections():
    rounds = int(os.environ.get("BLAME_ROUNDS", 2))
    assert (
        call("blame.py", str(rounds)) == [{"rank": 2, "host": "node1", "step": 3, "failed_peers": ["0", "1"]}] * rounds
    )


def test_another_process_fetches_a_submitted_functions_results_after_a_requeue():
    job = call("submit.py")
    assert call("submit.py", job) == {"results": [["node0", 1, 20_000_000], ["node1", 1, 20_000_000]], "kept": False}


@pytest.mark.parametrize("within", [(), ("salloc", "-Q", "-N2", "--ntasks-per-node=4")], ids=["ssh", "allocation"])
def test_twelve_trials_keep_eight_slots_busy_and_share_none(within):
    trials = call("sweep.py", within=within)
    assert [it["item"] for it in trials] == list(range(12))
    slots = [tuple(it["slot"]) for it in trials]
    assert set(slots[:8]) == {(host, device) for host in ("node0", "node1") for device in "0123"}
    # Four of the first eight ran until the last four had started, so those took the other slots.
    assert set(slots[8:]) == set(slots[:4])
    assert all(it["was_alone"] for it in trials)


def test_other_backends_pythons_and_faults():
    seen = call("differences.py", TOOLS)
    assert seen["mpi"] == [0, 1, 2, 3]
    assert "pickled by Python 3.11, but" in seen["version"] and "is Python 3.8" in seen["version"]
    assert seen["lost"] == ["host_lost", ["node1"]]
    assert seen["sweep"] == {"results": ["node0", None, "node0", "node0"], "errors": [1]}
