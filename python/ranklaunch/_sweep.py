"""Running the items of a `map`, and collecting what they give."""

from __future__ import annotations

import collections
import contextlib
import queue
import signal
import sys
from typing import IO, TYPE_CHECKING, Any, Callable, Mapping

from ._errors import JobError, MapError, job_error, last_attempt
from ._launch import Launch
from ._process import WAKE_INTERVAL, Sink, by_lines, stop_all, write
from ._slots import Host, Pool

if TYPE_CHECKING:
    from tqdm import tqdm

# The exit codes of `launch` for a bad option, a failure of the cluster and Ctrl-C.
_BAD_OPTION, _CLUSTER_FAILED, _INTERRUPTED = 2, 125, 128 + signal.SIGINT


class Sweep:
    """The calling thread starts every job and collects it."""

    def __init__(self, count: int, pool: Pool, launch: Callable[..., Launch], bar: tqdm[Any]) -> None:
        self._pool, self._launch, self._bar = pool, launch, bar
        self._waiting = collections.deque(range(count))
        self._running: dict[int, tuple[Launch, list[Host]]] = {}
        self._ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._results: list[Any] = [None] * count
        self._errors: dict[int, Exception] = {}
        self._moved: set[int] = set()

    def run(self) -> list[Any]:
        try:
            while self._waiting or self._running:
                self._start_what_fits()
                with contextlib.suppress(queue.Empty):
                    self._collect(self._ended.get(timeout=WAKE_INTERVAL))
        except BaseException as interrupt:
            vars(interrupt)["results"] = self._results
            stop_all(launch.process for launch, _ in self._running.values())
            raise
        if self._errors:
            raise self._failure() from self._errors[min(self._errors)]
        return self._results

    def _start_what_fits(self) -> None:
        while self._waiting and (share := self._pool.take()):
            self._start(self._waiting.popleft(), share)

    def _give_up(self, why: str) -> None:
        while self._waiting:
            self._fail(self._waiting.popleft(), job_error(f"it did not run, since {why}"))

    def _start(self, index: int, share: list[Host]) -> None:
        sinks = (self._above_the_bar(sys.stdout), self._above_the_bar(sys.stderr))
        try:
            launch = self._launch(index, share, sinks=sinks, on_exit=lambda: self._ended.put(index))
        except Exception as error:
            self._pool.give_back(share)
            self._fail(index, error)
        else:
            self._running[index] = (launch, share)

    def _collect(self, index: int) -> None:
        launch, share = self._running.pop(index)
        ending = launch.process.ending()
        self._pool.give_back(share)
        attempt = last_attempt(ending)
        if ending["exit_code"] == _CLUSTER_FAILED and self._avoid_hosts(index, share, attempt):
            self._waiting.appendleft(index)
            return
        # Only the main thread gets KeyboardInterrupt, and this may be another.
        if ending["exit_code"] == _INTERRUPTED and attempt["outcome"] != "failed":
            self._give_up("the sweep was interrupted")
        try:
            self._results[index] = launch.values()[0]
        except Exception as error:
            # An option that `launch` refuses is wrong for every item.
            if "error" in launch.process.events and ending["exit_code"] == _BAD_OPTION:
                raise
            self._fail(index, error)
        else:
            self._bar.update()

    def _avoid_hosts(self, index: int, share: list[Host], attempt: Mapping[str, Any]) -> bool:
        """Takes hosts that have failed out of the sweep, and says whether the item should run on others.

        Every later item would fail on them too, and so quickly that few would run elsewhere.
        """
        has_not_run = attempt["outcome"] == "error" and attempt["ranks"] == 0
        # An item that cannot start twice may itself be the cause.
        is_moved = has_not_run and index not in self._moved
        names = [host.name for host in share] if is_moved else attempt["lost_hosts"]
        if not names or not self._pool.can_do_without(names):
            return False
        self._pool.remove(names)
        self._moved.add(index)
        problem = attempt["error"]["message"].partition("\n")[0] if attempt["error"] else "it was lost"
        self._above_the_bar(sys.stderr)(f"warning: no more items will run on {', '.join(names)}: {problem!r}\n")
        return is_moved

    def _fail(self, index: int, error: Exception) -> None:
        self._errors[index] = error
        self._bar.set_postfix(failed=len(self._errors), refresh=False)
        self._bar.update()

    def _above_the_bar(self, stream: IO[str] | None) -> Sink:
        def show(lines: str) -> None:
            if lines and stream:
                with self._bar.external_write_mode(stream):
                    write(stream, lines)

        return by_lines(show)

    def _failure(self) -> MapError:
        errors, first = dict(sorted(self._errors.items())), min(self._errors)
        reason = f"{type(errors[first]).__name__}: {errors[first]}".partition("\n")[0]
        failure = MapError(
            f"{len(errors)} of {len(self._results)} items failed; the first was item {first}: {reason}\n"
            "hint: this exception has the others' values in .results, and each exception in .errors"
        )
        cause = errors[first] if isinstance(errors[first], JobError) else errors[first].__cause__
        vars(failure).update(vars(cause) if isinstance(cause, JobError) else {})
        failure.results, failure.errors = self._results, errors
        return failure
