"""`map`: one small job for each item, on the slots that are free."""

from __future__ import annotations

import collections
import contextlib
import queue
import resource
import sys
from typing import IO, TYPE_CHECKING, Any, Callable, Iterable, Mapping, Sequence, TypeVar, overload

from . import _slots
from ._call import Call
from ._errors import JobError, MapError, job_error
from ._launch import Command, Launch, Program, check
from ._options import Options
from ._process import WAKE_INTERVAL, Sink, by_lines, stop_all, write

if TYPE_CHECKING:
    from tqdm import tqdm
    from typing_extensions import Unpack

T = TypeVar("T")

_REFUSED = {
    **dict.fromkeys(["detach", "submit", "requeue"], "to outlive this process, call map from a batch script"),
    **dict.fromkeys(["master_port", "metrics"], "the items of one host would all use that port"),
    **dict.fromkeys(["join", "node_rank", "spares", "master_addr"], "each item runs on whichever slots are free"),
    "bind": "the items of one host would be bound to the same CPUs",
    "direct": "only an agent can keep an item to its slots",
    "dry_run": "`launch hosts` lists the slots",
    "stdin": "the items cannot share it",
}
# A running item holds three pipes, and the file of its results.
_FILES_PER_ITEM = 4


@overload
def map(
    function: Callable[..., T],
    items: Iterable[object],
    /,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    **options: Unpack[Options],
) -> list[T]: ...
@overload
def map(
    function: Command, items: Iterable[object], /, args: Sequence[object] = (), **options: Unpack[Options]
) -> list[None]: ...
def map(
    function: Program,
    items: Iterable[object],
    /,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    **options: Any,
) -> list[Any]:
    """Runs `function(item, *args, **kwargs)` as a job for each item, and gives rank 0's values in order.

    The hosts' slots are shared out, and an item sees only the devices of its own. It has one slot on one host,
    unless `nproc_per_node` and `num_nodes` ask for more. The other options hold for each item's job.

    If any item fails, the others still run, and then `MapError` is raised with all the results.
    """
    check(function, args, kwargs, options)
    for name, hint in _REFUSED.items():
        if options.get(name):
            raise TypeError(f"{name} cannot be used with map\nhint: {hint}")
    nodes, ranks = _size(options, "num_nodes"), _size(options, "nproc_per_node")
    if callable(function):
        # A function that cannot be pickled would fail for every item.
        Call(function, args, kwargs or {})
    items = list(items)
    if not items:
        return []
    pool = _slots.Pool(_slots.find(options, is_call=callable(function)), nodes, ranks)
    if not pool.is_large_enough():
        message = f"an item needs {ranks} slots on each of {nodes} hosts, and too few hosts have that many"
        raise job_error(message, "give the hosts' slots, as in hosts='node[0-3]:8'")
    _allow_files(min(pool.capacity(), len(items)) * _FILES_PER_ITEM)

    def launch(index: int, share: list[_slots.Host], **how: Any) -> Launch:
        item = items[index]
        own = item if not callable(function) and isinstance(item, (list, tuple)) else [item]
        return Launch(function, [*own, *args], kwargs, _options_of(index, share, options), **how)

    from tqdm import tqdm

    with tqdm(total=len(items), unit="job", disable=bool(options.get("quiet")) or not sys.stderr) as bar:
        return _Sweep(len(items), pool, launch, bar).run()


class _Sweep:
    """The calling thread starts every job and collects it."""

    def __init__(self, count: int, pool: _slots.Pool, launch: Callable[..., Launch], bar: tqdm[Any]) -> None:
        self._pool, self._launch, self._bar = pool, launch, bar
        self._waiting = collections.deque(range(count))
        self._running: dict[int, tuple[Launch, list[_slots.Host]]] = {}
        self._ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._results: list[Any] = [None] * count
        self._errors: dict[int, Exception] = {}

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
        while self._waiting and not self._pool.is_large_enough():
            self._fail(self._waiting.popleft(), job_error("it did not run, since too many hosts were lost"))

    def _start(self, index: int, share: list[_slots.Host]) -> None:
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
        # Every later item would fail on a lost host, and so quickly that few would run elsewhere.
        for attempt in (ending.get("report") or {}).get("attempts", [])[-1:]:
            for host in attempt["lost_hosts"]:
                self._pool.remove(host)
        try:
            self._results[index] = launch.values()[0]
        except Exception as error:
            # An option that `launch` refuses is wrong for every item.
            if "error" in launch.process.events and ending["exit_code"] == 2:
                raise
            self._fail(index, error)
        else:
            self._bar.update()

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


def _size(options: Mapping[str, Any], name: str) -> int:
    size = options.get(name)
    if size is not None and not (isinstance(size, int) and size > 0):
        raise TypeError(f"with map, {name} is the size of each item's job, and must be a number above 0")
    return size or 1


def _options_of(index: int, share: list[_slots.Host], options: Mapping[str, Any]) -> dict[str, Any]:
    ranks = len(share[0].slots)
    own = {
        **options,
        **dict.fromkeys(["detach", "submit"], False),
        "include": [f"{host.name}:{','.join(str(slot) for slot in host.slots)}" for host in share],
        "num_nodes": len(share),
        "nproc_per_node": ranks,
    }
    if options.get("prefix") is None:
        own["prefix"] = f"[item {index}] " if ranks * len(share) == 1 else f"[item {index}:{{rank}}] "
    if options.get("name"):
        own["name"] = f"{options['name']}-{index}"
    # A job would otherwise take all of a host's CPUs for its own.
    if threads := min(host.threads or 0 for host in share):
        own["env"] = {"OMP_NUM_THREADS": threads, **(options.get("env") or {})}
    return own


def _allow_files(more: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and more > soft // 2:
        wanted = soft + more if hard == resource.RLIM_INFINITY else min(soft + more, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
