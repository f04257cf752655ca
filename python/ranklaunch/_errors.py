"""The exceptions of this package."""

from __future__ import annotations

from typing import Any, Mapping


class JobError(Exception):
    """A job could not start, or did not succeed.

    Where a rank's own exception is raised, this is its `__cause__`.
    """

    __module__ = "ranklaunch"

    exit_code: int | None = None
    """The code that `launch` exited with."""
    report: dict[str, Any] | None = None
    """How the job ended, in the form of `report.json`. None if there was no job."""
    rank: int | None = None
    """The rank at fault."""
    host: str | None = None
    """The host of the process at fault."""
    traceback: str | None = None
    """The whole traceback of that rank, if it raised an exception."""


class MapError(JobError):
    """Some items of a `map` have failed. The others have run to their end."""

    __module__ = "ranklaunch"

    results: list[Any]
    """Each item's result, with None for one that has failed."""
    errors: dict[int, Exception]
    """What each failed item has raised, by its index."""


def job_error(message: str, hint: str | None = None) -> JobError:
    return JobError(f"{message}\nhint: {hint}" if hint else message)


def error_of(ending: Mapping[str, Any]) -> JobError:
    """The error for an `end` or an `error` event."""
    error = job_error(ending["message"] or f"the job exited with code {ending['exit_code']}", ending.get("hint"))
    error.exit_code, error.report = ending["exit_code"], ending.get("report")
    culprit = last_attempt(ending)["culprit"] or {}
    error.rank, error.host = culprit.get("rank"), culprit.get("host")
    return error


def last_attempt(ending: Mapping[str, Any]) -> Mapping[str, Any]:
    """The last entry of the event's report, or an empty one."""
    empty: dict[str, Any] = {"number": 0, "ranks": 0, "outcome": None, "culprit": None, "lost_hosts": []}
    attempts: list[Mapping[str, Any]] = (ending.get("report") or {}).get("attempts") or [empty]
    return attempts[-1]
