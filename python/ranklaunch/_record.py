"""A job that this process does not run, and that is reached through its record."""

from __future__ import annotations

import json
import os
import stat
import time
from typing import IO, Any

from . import _results
from ._call import MODULE_PREFIX
from ._errors import error_of, job_error
from ._process import Process, output_of, stop_all

_POLL_INTERVAL = 1.0


def describe(job: str) -> dict[str, Any]:
    """The job's `status`, its `program`, the path of its `results`, and how it has ended."""
    described: dict[str, Any] = json.loads(output_of(["--describe-for-python", job], {}))
    return described


def stop(job: str) -> None:
    if not _is_over(describe(job)):
        output_of(["stop", "--", job], {})


def wait(job: str, deadline: float, *, shows_all_output: bool) -> bool:
    """Shows the job's output until it is over, and says whether it is. An interrupt leaves it running."""
    if not shows_all_output and _is_over(describe(job)):
        return True
    logs = Process(["logs", "--follow", *([] if shows_all_output else ["--tail=0"]), "--", job], {})
    if not logs.wait(deadline):
        stop_all([logs])
    # A job that has no logs cannot be followed.
    while not _is_over(describe(job)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(min(_POLL_INTERVAL, max(0, deadline - time.monotonic())))
    return True


def results(job: str) -> list[Any]:
    """The values of a job that is over."""
    described = describe(job)
    status, report, program = described["status"], described["report"], described["program"]
    ending = {**described, "exit_code": status["exit_code"]}
    if status["state"] == "lost":
        ending["message"] = f"job {job} is lost: its head was killed, or has stopped responding"
    elif not report and status["attempts"]:
        ending["message"] = status["attempts"][-1]["summary"]
    if report and os.path.exists(described["results"]):
        with _open_private(described["results"]) as file:
            return _results.values(ending, file)
    if ending["exit_code"] != 0:
        raise error_of(ending)
    if program.startswith(MODULE_PREFIX) and program.isidentifier():
        hint = "only a job with detach=True or submit=True keeps them, together with its logs"
        raise job_error(f"job {job} has kept no results", hint)
    return [None] * sum(attempt["ranks"] for attempt in status["attempts"][-1:])


def _is_over(described: dict[str, Any]) -> bool:
    return described["status"]["state"] in ("ended", "lost")


def _open_private(path: str) -> IO[bytes]:
    file = open(path, "rb")
    found = os.fstat(file.fileno())
    if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        file.close()
        raise job_error(f"{path} is not unpickled, since another user may have written it", "run the job again")
    return file
