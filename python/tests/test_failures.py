"""What the caller gets when a job does not succeed."""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
from support import output_of, rank, wait_until

import ranklaunch
from ranklaunch import JobError


def test_the_culprits_own_exception_has_its_traceback_rank_and_host():
    class Diverged(ArithmeticError):
        def __init__(self, step, *, loss):
            super().__init__(f"loss {loss} at step {step}")
            self.step = step

    def train():
        if rank() == 0:
            time.sleep(1000)
        try:
            {}["loss"]
        except KeyError as error:
            raise Diverged(7, loss="nan") from error

    with pytest.raises(Diverged, match="^loss nan at step 7$") as caught:
        ranklaunch.run(train, nproc_per_node=2)
    cause = caught.value.__cause__
    assert (caught.value.step, type(cause), cause.rank, cause.host, cause.exit_code) == (7, JobError, 1, "localhost", 1)
    assert cause.report["attempts"][0]["stopped"] == [0]
    assert "KeyError: 'loss'" in cause.traceback and "_ranklaunch" not in cause.traceback
    assert str(cause) == f"rank 1 on localhost raised an exception\n\n{cause.traceback}".rstrip()


def test_peers_that_fail_first_on_the_broken_connection_are_never_blamed():
    class Mine(Exception):
        pass

    def train():
        address, connection = os.environ["LAUNCH_JOB_ID"], socket.socket(socket.AF_UNIX)
        if rank() == 2:
            connection.bind(address)
            connection.listen()
            with connection.accept()[0], connection.accept()[0]:
                raise Mine
        wait_until("rank 2", lambda: connection.connect_ex(address) == 0)
        connection.recv(1)
        raise RuntimeError("Connection closed by peer")

    for _ in range(20):
        with pytest.raises(Mine) as caught:
            ranklaunch.run(train, nproc_per_node=3)
        assert caught.value.__cause__.rank == 2


def test_a_traceback_quotes_a_script_that_the_host_does_not_have():
    output = output_of("""
        def train():
            os.remove(__file__)
            return 1 / 0  # here

        try:
            ranklaunch.run(train)
        except ZeroDivisionError as error:
            print(error.__cause__.traceback)
    """)
    assert "return 1 / 0  # here" in output


def raise_with_a_lock():
    raise ValueError(threading.Lock())


def raise_a_class_of_the_host():
    Path("only_there").mkdir()
    Path("only_there/remote.py").write_text("class Odd(Exception): pass")
    sys.path.append("only_there")
    raise __import__("remote").Odd


@pytest.mark.parametrize(
    ("function", "options", "code", "message"),
    [
        (lambda: raise_with_a_lock(), {}, 1, "(?s)ValueError.*cannot be rebuilt here: TypeError: cannot pickle"),
        (lambda: raise_a_class_of_the_host(), {}, 1, "(?s)remote.Odd.*cannot be rebuilt here: No module named"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {}, 137, "rank 0 on localhost was killed by SIGKILL"),
        (lambda: sys.exit(3), {}, 3, "exited with code 3"),
        (lambda: os._exit(0), {}, 0, "its function did not return"),
        (lambda: time.sleep(1000), {"hang_timeout": 0.5}, 124, "500ms"),
        (threading.Lock, {}, 1, "result cannot be pickled: TypeError: cannot pickle '_thread.lock'"),
        (lambda: bytes(4 << 30), {}, 1, "result is over the limit of 4 GiB"),
        (rank, {"cwd": "/absent"}, 127, "the working directory /absent does not exist"),
    ],
)
def test_any_other_failure_is_a_job_error_with_the_report(function, options, code, message):
    with pytest.raises(JobError, match=message) as caught:
        ranklaunch.run(function, **options)
    assert caught.value.exit_code == caught.value.report["exit_code"] == code


def test_a_module_that_the_host_lacks_is_named():
    output = output_of("""
        open("beside.py", "w").write("def train(): pass")
        import beside
        os.remove("beside.py")
        try:
            ranklaunch.run(beside.train)
        except ranklaunch.JobError as error:
            print(error)
    """)
    assert "No module named 'beside'" in output and "sync=True" in output


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"max_restart": 1}, TypeError, "did you mean max_restarts"),
        ({"lr": 1}, TypeError, "kwargs="),
        ({"args": "text"}, TypeError, "must be a tuple"),
        ({"warm": "no"}, TypeError, "True or False"),
        ({"num_nodes": {}}, TypeError, "num_nodes takes"),
        ({"env": {"A": "a\0b"}}, ValueError, "null character"),
        ({"env": {"A=B": "c"}}, ValueError, "cannot hold '='"),
        ({"module": True}, TypeError, "cannot be used with a function"),
        ({"grace": "soon"}, JobError, "invalid value 'soon' for '--grace"),
        ({"direct": True}, JobError, "cannot be called with --direct"),
        ({"join": "localhost:1", "num_nodes": 2}, JobError, "cannot be called in a joined job"),
        ({"launcher": "kubernetes", "launcher_args": "--image x", "submit": True}, JobError, "with --submit on"),
        ({"args": [threading.Lock()]}, JobError, "arguments cannot be pickled"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, kind, message, capfd):
    with pytest.raises(kind, match=message):
        ranklaunch.start(rank, **arguments)
    assert capfd.readouterr() == ("", "")
    assert os.listdir(Path.home()) == []


def test_arguments_over_the_limit_are_refused():
    with pytest.raises(JobError, match="arguments are over the limit of 4 GiB"):
        ranklaunch.run(len, args=[bytes(4 << 30)])
