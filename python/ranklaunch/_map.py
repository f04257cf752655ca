"""`map`: one small job for each item, on the slots that are free."""

from __future__ import annotations

import contextlib
import resource
import sys
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, Sequence, TypeVar, overload

from . import _slots
from ._call import Call
from ._errors import job_error
from ._launch import Command, Launch, Program, check
from ._options import Options
from ._sweep import Sweep

if TYPE_CHECKING:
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
        return Sweep(len(items), pool, launch, bar).run()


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
        "bind": "none",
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
