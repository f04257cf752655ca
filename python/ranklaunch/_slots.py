"""The slots of a sweep: finding them, and giving each to one item at a time."""

from __future__ import annotations

import heapq
import itertools
import json
from typing import Any, Iterable, Mapping, NamedTuple

from ._arguments import settings
from ._options import ENVIRONMENT, HOSTS
from ._process import output_of, temporary_file

# Each host's first rank says what only the host knows.
_SURVEY = '[ "$LOCAL_RANK" != 0 ] || echo "$GROUP_RANK $LOCAL_WORLD_SIZE $OMP_NUM_THREADS"'
# These undo the settings that are meant for the items.
_FOR_THE_SURVEY = {
    **dict.fromkeys(["detach", "submit", "json", "module", "warm", "store", "direct", "dry_run"], False),
    **{
        "prefix": "",
        "color": "never",
        "show": "0-1048575",
        "on_event": "",
        "framework": "torch",
        "stdin": "none",
        "quiet": True,
    },
}


class Host(NamedTuple):
    name: str
    slots: list[int]
    threads: int | None
    """The share of its CPUs that goes with one slot."""


def find(options: Mapping[str, Any], *, is_call: bool) -> list[Host]:
    """The hosts that `options` name, or those of the allocation. This runs a short job on all of them."""
    per_item = ("num_nodes", "nproc_per_node")
    where = {name: value for name, value in options.items() if name in HOSTS and name not in per_item}
    flags, variables = settings(where)
    listed = json.loads(output_of(["hosts", "--json", *flags], variables))["hosts"]

    how = {name: value for name, value in options.items() if name in ENVIRONMENT and name != "python"}
    flags, variables = settings({**where, **how, **_FOR_THE_SURVEY})
    # As an empty call, it too can do without the working directory.
    with temporary_file() as nothing, temporary_file() as no_results:
        call = (nothing, no_results) if is_call else None
        lines = output_of(["run", *flags, "--", "sh", "-c", _SURVEY], variables, call).splitlines()
    hosts = []
    for place, count, threads in sorted((line.split(" ", 2) for line in lines), key=lambda it: int(it[0])):
        host = listed[int(place)]
        left = (slot for slot in itertools.count() if slot not in (host["excluded_devices"] or ()))
        slots = list(itertools.islice(host["devices"] or left, int(count)))
        hosts.append(Host(host["name"], slots, int(threads) if threads.isdigit() else None))
    return hosts


class Pool:
    """Gives out shares of `ranks` slots on each of `nodes` hosts."""

    def __init__(self, hosts: Iterable[Host], nodes: int, ranks: int) -> None:
        self._free = {host.name: host._replace(slots=list(host.slots)) for host in hosts if len(host.slots) >= ranks}
        self._nodes, self._ranks = nodes, ranks

    def capacity(self) -> int:
        """How many shares can be out at once, at most. Ask before any is taken."""
        return sum(len(host.slots) // self._ranks for host in self._free.values()) // self._nodes

    def is_large_enough(self) -> bool:
        return self.can_do_without(())

    def take(self) -> list[Host] | None:
        """A share on the hosts that have the most room, or None if there is none now."""
        chosen = heapq.nlargest(self._nodes, self._free.values(), key=lambda host: len(host.slots))
        if len(chosen) < self._nodes or len(chosen[-1].slots) < self._ranks:
            return None
        share = [host._replace(slots=host.slots[: self._ranks]) for host in chosen]
        for host in chosen:
            del host.slots[: self._ranks]
        return share

    def give_back(self, share: Iterable[Host]) -> None:
        for host in share:
            if free := self._free.get(host.name):
                free.slots[:] = sorted(free.slots + host.slots)

    def can_do_without(self, names: Iterable[str]) -> bool:
        return len(self._free.keys() - names) >= self._nodes

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._free.pop(name, None)
