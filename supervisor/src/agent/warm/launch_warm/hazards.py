"""What an import can leave behind that ranks must not share, or that a fork would lose."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import time
from typing import NamedTuple

from . import origins

# A child has no use for the thread of this allocator, which is prepared for a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
_HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/zero")
_SHARED_MEMORY = re.compile(rb"^\S+ rw.s .*$", re.MULTILINE)
_THREAD_EXIT_TIMEOUT = 0.1


class Hazard(NamedTuple):
    # Worded to follow "it", which is the import.
    what: str
    # If it has read a variable, it is a hazard only where that variable's value is not known.
    variable: str = ""
    # A process that only one rank will use may do this.
    is_only_if_shared: bool = True
    # It has changed `variable` instead, which is a hazard only while the program uses that variable.
    is_change: bool = False

    def applies(self, is_shared: bool, unknown: set[str], used: set[str]) -> bool:
        if self.variable:
            return self.variable in (used if self.is_change else unknown)
        return is_shared or not self.is_only_if_shared


class Resources:
    """The threads, descriptors and shared memory that have come since this was made. Linux only."""

    def __init__(self) -> None:
        self._descriptors = _descriptors()
        self._shared_memory = _shared_memory()
        self._harmless_threads = {str(os.getpid())}
        self._summary = self._summarise()

    def is_unchanged(self, is_shared: bool) -> bool:
        """A quick test, which is made at every import."""
        summary = self._summarise()
        if summary != self._summary and self.find(is_shared) is None:
            self._summary = summary = self._summarise()
        return summary == self._summary

    def find(self, is_shared: bool) -> Hazard | None:
        files = [path for it, path in _descriptors().items() if self._descriptors.get(it) != path]
        files = [path for path in files if path not in _HARMLESS_FILES]
        for path in files:
            if path.startswith("/dev/") and not path.startswith("/dev/shm/"):
                return Hazard(f"opens the device {path}", is_only_if_shared=False)
        if is_shared and files:
            return Hazard(f"keeps {files[0]} open")
        if is_shared and self._has_threads_that_outlast_a_fork():
            return Hazard("starts a thread")
        return None

    def find_slowly(self) -> Hazard | None:
        if _shared_memory() - self._shared_memory:
            return Hazard("makes shared memory")
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return None
        return Hazard("starts a process")

    def _summarise(self) -> tuple[int, int]:
        return os.stat("/proc/self/task").st_nlink, len(os.listdir("/proc/self/fd"))

    def _threads(self) -> set[str]:
        threads = set(os.listdir("/proc/self/task")) - self._harmless_threads
        self._harmless_threads.update(it for it in threads if _name(it) in _HARMLESS_THREADS)
        return threads - self._harmless_threads

    def _has_threads_that_outlast_a_fork(self) -> bool:
        """OpenBLAS ends its threads before a fork, and starts them again when it needs them."""
        threads = self._threads()
        if not threads or threads & _outlasting:
            return bool(threads)
        _fork_and_exit()
        # The kernel lists a thread for a moment after it has been joined.
        deadline = time.monotonic() + _THREAD_EXIT_TIMEOUT
        while self._threads() and time.monotonic() < deadline:
            time.sleep(0.001)
        _outlasting.update(self._threads())
        return bool(self._threads())


# The threads that a fork has been tried with.
_outlasting: set[str] = set()


def _fork_and_exit() -> None:
    # This goes past Python, so that no library's handler takes it for a fork of the program's.
    libc = ctypes.PyDLL(None)
    child = libc.fork()
    if child == 0:
        libc._exit(0)
    if child > 0:
        os.waitpid(child, 0)


def _name(thread: str) -> str:
    try:
        with open(f"/proc/self/task/{thread}/comm", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def _link(descriptor: str) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return os.devnull


def _descriptors() -> dict[str, str]:
    return {it: _link(it) for it in os.listdir("/proc/self/fd")}


def _shared_memory() -> set[bytes]:
    with open("/proc/self/maps", "rb") as maps:
        return set(_SHARED_MEMORY.findall(maps.read()))


class Attributes:
    """The public attributes of the loaded modules, to tell later which have been replaced."""

    def __init__(self) -> None:
        modules = list(sys.modules.items())
        self._before = {name: dict(origins.attributes(it)) for name, it in modules}
        self._before.pop("__main__", None)
        self._before.pop("__mp_main__", None)

    def accept(self, *modules: str) -> None:
        """Takes the present state of these modules as the one to compare with."""
        self._before.update((it, dict(origins.attributes(sys.modules[it]))) for it in modules)

    def knows(self, module: str) -> bool:
        return module in self._before

    def first_replaced(self, only_functions: bool, ignored_package: str = "") -> str | None:
        for module, before in self._before.items():
            if origins.package(module) == ignored_package:
                continue
            now = origins.attributes(sys.modules.get(module))
            for name, old in before.items():
                is_replaced = now.get(name, old) is not old
                if is_replaced and str(name)[0] != "_" and (callable(old) or not only_functions):
                    return f"{module}.{name}"
        return None
