"""The events, as a program in any language reads them."""

import json
import os
import subprocess

from support import is_alive, staying


def events_of(*arguments):
    command = ["sh", "-c", 'LAUNCH_EVENTS_FD=3 "$RANKLAUNCH_BINARY" "$@" 3>&1 >/dev/null', "sh", *arguments]
    return [json.loads(line) for line in subprocess.run(command, stdout=subprocess.PIPE).stdout.splitlines()]


def test_a_job_is_told_from_its_beginning_to_its_report():
    program = ["sh", "-c", 'test -z "$LAUNCH_EVENTS_FD" && test ! -e /dev/fd/3 && exit 7']
    events = events_of("--name", "big", "--max-restarts", "1", "--restart-backoff", "0", *program)
    assert [event["event"] for event in events] == ["begin", "start", "failure", "restart", "start", "failure", "end"]
    assert [event["sequence"] for event in events] == list(range(7))
    end = events[-1]
    assert {(event["version"], event["id"], event["name"]) for event in events} == {(1, end["report"]["job_id"], "big")}
    assert end["exit_code"] == 7 and end["message"].startswith("rank 0 on localhost exited with code 7")


def test_an_error_is_the_only_event_of_a_job_that_never_began():
    [event] = events_of("--grace", "soon", "true")
    assert (event["event"], event["id"], event["exit_code"]) == ("error", None, 2)
    assert "soon" in event["message"] and event["hint"]


def test_a_detached_job_closes_the_stream_and_runs_on():
    events = events_of("--detach", "sh", "-c", "touch pid-$$; exec sleep 1000")
    try:
        assert [event["event"] for event in events] == ["begin", "start", "detach"]
        assert is_alive(*staying(1))
    finally:
        subprocess.run([os.environ["RANKLAUNCH_BINARY"], "stop", events[0]["id"]], check=True)


def test_a_descriptor_that_is_not_open_is_refused():
    variables = {**os.environ, "LAUNCH_EVENTS_FD": "9"}
    done = subprocess.run([os.environ["RANKLAUNCH_BINARY"], "true"], env=variables, capture_output=True, text=True)
    assert done.returncode == 2 and 'LAUNCH_EVENTS_FD: "9" is not an open file descriptor' in done.stderr
