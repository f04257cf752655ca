"""Making this process what the agent would have started: its streams, its CPUs and its parent."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import io
import os
import sys
import types
import weakref
from typing import Any

HOOK_MODULE = "_launch_hook"
_PR_SET_PDEATHSIG, _PR_SET_PTRACER, _PR_SET_MM, _PR_SET_MM_MAP = 1, 0x59616D61, 35, 14
_SIGKILL, _MPOL_BIND = 9, 2
_MASK_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)
# The kernel reads this for as long as the process lives.
_shown: list[Any] = []


class HeldOutput:
    """Keeps what libraries print when they are imported, so that every rank can print it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._printed = {1: b"", 2: b""}
        self.renew()

    def renew(self) -> None:
        """Gives this process files of its own to print to."""
        for stream in self._printed:
            path = os.path.join(self._folder, f"{os.getpid()}.output")
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_TRUNC, 0o600)
            os.remove(path)
            os.dup2(descriptor, stream)
            os.close(descriptor)

    def collect(self) -> None:
        for file in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            if file:
                file.flush()
        ctypes.CDLL(None).fflush(None)
        for stream in self._printed:
            self._printed[stream] += os.pread(stream, os.fstat(stream).st_size, 0)
            os.ftruncate(stream, 0)

    def size(self) -> int:
        self.collect()
        return sum(map(len, self._printed.values()))

    def print(self) -> None:
        for stream, printed in self._printed.items():
            with open(stream, "wb", closefd=False) as file:
                file.write(printed)


def take_streams(descriptors: list[int]) -> None:
    for stream, descriptor in enumerate(descriptors):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    # Python has made its object for another kind of file, and some of that cannot be changed.
    old: Any = sys.__stdin__
    binary: Any = open(0, "rb", closefd=False)  # noqa: SIM115
    binary.raw.name = "<stdin>"
    by_line = os.isatty(0) and not old.write_through
    new: Any = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", by_line, old.write_through)
    new.mode = "r"
    sys.__stdin__ = new  # type: ignore[misc]
    if sys.stdin is old:
        sys.stdin = new


def bind(cpus: list[int], memory_nodes: list[int], set_mempolicy: int) -> None:
    """`set_mempolicy` is the number of that system call."""
    if cpus:
        os.sched_setaffinity(0, cpus)
    if memory_nodes:
        mask = (ctypes.c_ulong * (max(memory_nodes) // _MASK_BITS + 1))()
        for node in memory_nodes:
            mask[node // _MASK_BITS] |= 1 << node % _MASK_BITS
        bits = ctypes.c_ulong(len(mask) * _MASK_BITS + 1)
        # Containers often forbid the call, and memory then follows the CPUs.
        ctypes.CDLL(None).syscall(ctypes.c_long(set_mempolicy), _MPOL_BIND, mask, bits)


def tie_to_agent(agent: int) -> None:
    """Lets the agent's death end this process, and lets its py-spy attach. Linux only."""
    _prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    _prctl(_PR_SET_PTRACER, agent)
    if os.getppid() != agent:
        raise ChildProcessError("the agent has not adopted this process")


def show(command: list[str], variables: dict[str, str]) -> None:
    """Makes `ps` and /proc show this command line and these variables, if the kernel allows it."""
    words = b"".join(os.fsencode(word) + b"\0" for word in command)
    data = words + b"".join(os.fsencode("=".join(pair)) + b"\0" for pair in variables.items())
    _shown[:] = [ctypes.create_string_buffer(data)]
    with open("/proc/self/stat", "rb") as file:
        fields = [b"", b"", b"", *file.read().rpartition(b") ")[2].split()]
    libc = ctypes.CDLL(None)
    libc.sbrk.restype = ctypes.c_size_t
    # These are the fields of `struct prctl_mm_map`, with numbers from proc_pid_stat(5).
    layout = (ctypes.c_uint64 * 13)(*[int(fields[it]) for it in (26, 27, 45, 46, 47)])
    start = ctypes.addressof(_shown[0])
    layout[6:11] = [int(fields[28]), start, *[start + len(words)] * 2, start + len(data)]
    # The last word is an empty auxiliary vector, and then -1 to keep the executable.
    layout[12] = 0xFFFFFFFF << (32 if sys.byteorder == "little" else 0)
    layout[5] = libc.sbrk(ctypes.c_ssize_t(0))
    _prctl(_PR_SET_MM, _PR_SET_MM_MAP, ctypes.addressof(layout), ctypes.sizeof(layout))


def _prctl(*arguments: int) -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5]))


def _temporary_folders() -> list[Any]:
    """The finalizers of the folders that libraries have made with `TemporaryDirectory`."""
    registry = list(weakref.finalize._registry.items())  # type: ignore[attr-defined]
    return [it for it, info in registry if type(info.weakref()).__name__ == "TemporaryDirectory"]


def leave_temporary_folders() -> None:
    """The first rank to exit would otherwise remove them for all."""
    for finalizer in _temporary_folders():
        for folder in (finalizer.detach() or ())[:1]:
            atexit.unregister(folder.cleanup)


def remove_temporary_folders() -> None:
    for finalizer in _temporary_folders():
        with contextlib.suppress(OSError):
            finalizer()


def renew_thread_id() -> None:
    """Most versions of Python leave the parent's id in a child's main thread."""
    threading = sys.modules.get("threading")
    if threading:
        threading.main_thread()._set_native_id()


def end_children() -> None:
    """Ends the processes that libraries have started, before those are imported again."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/children") as children:
            for child in map(int, children.read().split()):
                os.kill(child, _SIGKILL)
                os.waitpid(child, 0)


def close_on_exec() -> None:
    """C libraries often leave their descriptors to be inherited."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)


def run_hook(path: str) -> None:
    """Runs the agent's other start-up hook, which a cold rank imports as `sitecustomize`."""
    # Under that name it would import the installation's own module a second time.
    module = sys.modules[HOOK_MODULE] = types.ModuleType(HOOK_MODULE)
    module.__file__ = path
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(module))
