"""How long a job lives, and reaching it later."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import is_alive, output_of, rank, script, stay, staying, wait_until

import ranklaunch
from ranklaunch import Job, JobError


def assert_nothing_is_left(pids):
    wait_until("the ranks to end", lambda: not any(map(is_alive, pids)))
    wait_until("the temporary files to go", lambda: not os.listdir(os.environ["TMPDIR"]))


@pytest.mark.parametrize("detach", [False, True])
def test_a_job_is_watched_and_stopped(detach):
    job = ranklaunch.start(stay, nproc_per_node=2, name="big", detach=detach)
    try:
        pids = staying(2)
        wait_until("the start to be recorded", lambda: job.status()["state"] == "running")
        assert Job("big").id == job.id
        with pytest.raises(TimeoutError):
            job.results(timeout=0.01)
        assert all(map(is_alive, pids))
    finally:
        job.stop()
    assert not any(map(is_alive, pids))
    for handle in (job, Job(job.id)):
        with pytest.raises(JobError) as caught:
            handle.results()
        assert (caught.value.exit_code, handle.status()["state"]) == (143, "ended")
    job.stop()


@pytest.mark.parametrize(
    "call",
    [
        "ranklaunch.run(support.stay, nproc_per_node=2)",
        "ranklaunch.start(support.stay, nproc_per_node=2).results()",
        "ranklaunch.map(lambda _: support.stay(), range(3), hosts='localhost:2')",
    ],
)
def test_an_interrupt_has_ended_the_ranks_when_it_is_raised(call):
    text = f"""
        try:
            {call}
        except KeyboardInterrupt:
            print(any(map(support.is_alive, support.staying(2))))
    """
    with script(text) as caller:
        pids = staying(2)
        caller.send_signal(signal.SIGINT)
        assert caller.stdout.read() == "False\n"
    assert_nothing_is_left(pids)


def test_ctrl_c_stops_the_job_of_another_thread():
    text = """
        import threading
        threading.Thread(target=ranklaunch.run, args=[support.stay]).start()
        threading.Event().wait()
    """
    with script(text, start_new_session=True) as caller:
        pids = staying(1)
        os.killpg(caller.pid, signal.SIGINT)
    assert_nothing_is_left(pids)


def test_a_second_interrupt_kills_ranks_that_are_slow_to_exit():
    text = """
        def stubborn():
            signal.signal(signal.SIGTERM, lambda *_: open("told", "w").close())
            support.stay()
        ranklaunch.run(stubborn, grace="1h")
    """
    with script(text) as caller:
        pids = staying(1)
        caller.send_signal(signal.SIGINT)
        wait_until("the first interrupt", Path("told").exists)
        caller.send_signal(signal.SIGINT)
    assert not is_alive(pids[0])


def test_the_callers_death_stops_the_job_although_a_fork_of_it_lives_on():
    text = """
        job = ranklaunch.start(support.stay, nproc_per_node=2)
        if os.fork():
            print(job.id, flush=True)
        sys.stdin.read()
    """
    with script(text, stdin=subprocess.PIPE) as caller:
        job, pids = Job(caller.stdout.readline().strip()), staying(2)
        caller.kill()
        assert_nothing_is_left(pids)
        wait_until("the head to end", lambda: job.status()["exit_code"] == 143)


def test_a_detached_job_outlives_its_caller_and_another_process_gets_its_results(capsys):
    text = """
        class Mine(Exception):
            pass

        def train(fails):
            support.wait_until("the caller to have exited", lambda: os.path.exists("go"))
            if fails:
                raise Mine("bad")
            return lambda: 5

        for fails in (False, True):
            print(ranklaunch.start(train, [fails], detach=True, quiet=True).id)
    """
    good, bad = map(Job, output_of(text).split())
    Path("go").touch()
    assert [value() for value in good.results()] == [5]
    with pytest.raises(Exception, match="^bad$") as caught:
        bad.results()
    assert type(caught.value).__name__ == "Mine"

    (Path.home() / ".local/state/launch/jobs" / good.id / "results").chmod(0o666)
    with pytest.raises(JobError, match="is not unpickled"):
        Job(good.id).results()


def test_waiting_for_a_detached_job_shows_its_output(capsys):
    assert ranklaunch.run(lambda: print("hello") or 1, detach=True) == [1]
    assert capsys.readouterr().out == "hello\n"


def test_what_cannot_be_fetched_is_an_error():
    job = ranklaunch.start(rank)
    assert job.results() == job.results() == [0]
    with pytest.raises(JobError, match="has kept no results"):
        Job(job.id).results()
    command = ranklaunch.start("true", nproc_per_node=2)
    assert Job(command.id).results() == command.results() == [None, None]
    with pytest.raises(JobError, match='there is no job "absent"'):
        Job("absent")
    with pytest.raises(JobError, match="absent is not on the PATH"):
        ranklaunch.start(["absent"], detach=True)
