"""`run`, `start` and `Job`."""

from __future__ import annotations

import math
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Generic, Mapping, Sequence, TypeVar, overload

from . import _record
from ._launch import Command, Launch, Program
from ._options import Options
from ._process import stop_all

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class Job(Generic[T]):
    """A job that runs, or has run. `start` gives one, and `Job(id)` finds one by its id or its name."""

    __module__ = "ranklaunch"

    id: str
    """What `launch status` and the other commands call it. It is empty after a dry run."""

    def __init__(self, id: str) -> None:
        self._set_up(_record.describe(id)["status"]["id"], None)

    def _set_up(self, id: str, launch: Launch | None) -> None:
        self.id, self._launch = id, launch
        self._has_unshown_output = launch is not None
        self._loading = threading.Lock()
        self._outcome: list[T] | Exception | None = None

    def __repr__(self) -> str:
        return f"ranklaunch.Job({self.id!r})"

    def status(self) -> dict[str, Any]:
        """What `launch status --json` prints: its `state`, `attempts`, `ranks` and more."""
        status: dict[str, Any] = _record.describe(self.id)["status"]
        return status

    def results(self, timeout: float | None = None) -> list[T]:
        """Waits for the job, and gives each rank's value or raises as `run` does.

        After `timeout` seconds it raises `TimeoutError`, and the job goes on. An interrupt stops the job,
        unless that was submitted or detached.
        """
        if self._outcome is None and not self._wait(math.inf if timeout is None else time.monotonic() + timeout):
            raise TimeoutError(f"job {self.id} has not ended within {timeout} s")
        with self._loading:
            if self._outcome is None:
                own = self._own_launch()
                try:
                    self._outcome = own.values() if own else _record.results(self.id)
                except Exception as error:
                    self._outcome = error
                    raise
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def stop(self) -> None:
        """Stops the job as SIGTERM would, and returns when it has ended."""
        if self._launch:
            stop_all([self._launch.process])
        if not self._own_launch():
            _record.stop(self.id)

    def _own_launch(self) -> Launch | None:
        return self._launch if self._launch and not self._launch.has_left() else None

    def _wait(self, deadline: float) -> bool:
        if self._launch and not self._launch.process.wait(deadline):
            return False
        if self._own_launch():
            return True
        shows_all_output, self._has_unshown_output = self._has_unshown_output, False
        return _record.wait(self.id, deadline, shows_all_output=shows_all_output)


@overload
def run(
    function: Callable[..., T],
    /,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    **options: Unpack[Options],
) -> list[T]: ...
@overload
def run(function: Command, /, args: Sequence[object] = (), **options: Unpack[Options]) -> list[None]: ...
def run(
    function: Program, /, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None, **options: Any
) -> list[Any]:
    """Calls `function(*args, **kwargs)` in each rank of a new job, and gives the values by rank.

    `options` are the long options of `launch`, with `_` for `-`. A command line, as a list of words or
    as text, can stand in for the function.

    If the job fails, this raises the exception of the rank at fault, or else `JobError`.
    """
    # In this process's group, the job gets Ctrl-C even if this is not the main thread.
    has_own_session = bool(options.get("detach"))
    launch = Launch(function, args, kwargs, options, has_stdin=True, has_own_session=has_own_session)
    launch.process.wait()
    return _job_of(launch).results()


@overload
def start(
    function: Callable[..., T],
    /,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    **options: Unpack[Options],
) -> Job[T]: ...
@overload
def start(function: Command, /, args: Sequence[object] = (), **options: Unpack[Options]) -> Job[None]: ...
def start(
    function: Program, /, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None, **options: Any
) -> Job[Any]:
    """Starts the job that `run` would, and returns without waiting for it.

    The job ends with this process, unless it has `submit=True` or `detach=True`.
    """
    # An interrupt of some other cell of a notebook must not reach the job.
    launch = Launch(function, args, kwargs, options, has_own_session=True)
    detaches = options.get("detach")
    launch.process.wait(event=None if detaches else "begin")
    job = _job_of(launch)
    # An error that has kept the job from starting is raised now.
    if not launch.has_left() and (detaches or not job.id):
        job.results()
    return job


def _job_of(launch: Launch) -> Job[Any]:
    job: Job[Any] = Job.__new__(Job)
    job._set_up(launch.job_id() or "", launch)
    return job
