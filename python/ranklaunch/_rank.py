"""What a rank runs: it calls the function, and hands what that returns or raises to its agent.

Each host is sent this file and cloudpickle, since its Python may not have this package. So it
imports nothing else but the standard library.
"""

from __future__ import annotations

import linecache
import os
import pickle
import socket
import struct
import sys
import traceback
import types
from typing import Any, Callable, NamedTuple, NoReturn

import cloudpickle

MAX_BYTES = 4 << 30
"""The most that a call may take, and each rank's result. The agents have the same limit."""
CALL_FILE = "call.pickle"
# These are the first byte of a result.
RETURNED, RAISED = b"=", b"!"

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class Context(NamedTuple):
    """What a rank takes over from the caller before it loads the function."""

    path_before: list[str]
    """The caller's own entries of `sys.path` that come before the standard library."""
    path_after: list[str]
    sources: dict[str, list[str]]
    """The lines of the files and cells that the function's code is from, for tracebacks."""


class TooLarge(Exception):
    pass


class Chunks:
    """A file in memory that copies nothing, and refuses more than the limit."""

    def __init__(self) -> None:
        self.chunks: list[memoryview] = []
        self.size = 0

    def write(self, data: bytes) -> None:
        chunk = pickle.PickleBuffer(data).raw()
        self.size += len(chunk)
        if self.size > MAX_BYTES:
            raise TooLarge(f"over the limit of {MAX_BYTES >> 30} GiB")
        self.chunks.append(chunk)


def main() -> None:
    # The function may change the variables, or fork.
    attempt, rank, pid = int(os.environ["LAUNCH_ATTEMPT"]), int(os.environ["RANK"]), os.getpid()
    function, args, kwargs = _load()
    try:
        value = function(*args, **kwargs)
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
        value = None
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        # This comes first, so that a rank which is blamed for its traceback has delivered it.
        if os.getpid() == pid:
            _deliver(attempt, rank, _raised(error, text))
        _fail(text)
    if os.getpid() == pid and not _deliver(attempt, rank, _returned(value)):
        _fail("the result could not be delivered, since the job is ending")


def _load() -> tuple[Callable[..., object], tuple[object, ...], dict[str, object]]:
    with open(os.path.join(_FOLDER, CALL_FILE), "rb") as file:
        context = Context(*pickle.load(file))
        sys.path[:0] = _missing(context.path_before)
        sys.path += _missing(context.path_after)
        for name, lines in context.sources.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        unpickler = pickle.Unpickler(file)
        try:
            function, args, kwargs = unpickler.load()
        except ModuleNotFoundError as error:
            _fail(
                f"cannot load the function and its arguments in {sys.executable}: {error}\n"
                "hint: install it on that host, or pass sync=True to copy the working directory"
            )
        # With this, the function can use plain pickle on them, as torch.save does.
        vars(sys.modules["__main__"]).update(unpickler.load())
    return function, args, kwargs


def _missing(entries: list[str]) -> list[str]:
    paths = dict.fromkeys(map(os.path.abspath, entries))
    return [path for path in paths if path not in sys.path and os.path.exists(path)]


def _begin(kind: bytes) -> Chunks:
    result = Chunks()
    result.write(kind + bytes(sys.version_info[:2]))
    return result


def _returned(value: object) -> Chunks:
    result = _begin(RETURNED)
    try:
        cloudpickle.dump(value, result)
    except TooLarge as error:
        _fail(f"the function's result is {error}\nhint: save it to a file, and return the path")
    except Exception as error:
        _fail(
            f"the function's result cannot be pickled: {type(error).__name__}: {error}\n"
            "hint: return plain data, such as numbers, arrays or a state_dict"
        )
    return result


def _raised(error: Exception, text: str) -> Chunks:
    """The traceback, and then the exception or else the reason why it is missing."""

    def result_with(exception: Any) -> Chunks:
        result = _begin(RAISED)
        cloudpickle.dump(text, result)
        cloudpickle.dump(exception, result)
        return result

    kind = type(error)
    # Pickle calls the class with `args`, which an `__init__` of its own may not take.
    has_own_init = isinstance(kind.__init__, types.FunctionType)
    is_taken_apart = has_own_init and kind.__reduce__ is BaseException.__reduce__
    try:
        return result_with((kind, error.args, vars(error)) if is_taken_apart else error)
    except Exception as problem:
        return result_with(f"{type(problem).__name__}: {problem}")


def _deliver(attempt: int, rank: int, result: Chunks) -> bool:
    """Returns once the head has stored `result`, and says whether it has."""
    try:
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(None)
            agent.connect(os.path.join(_FOLDER, "results"))
            with agent.makefile("wb") as stream:
                stream.write(struct.pack("<IIQ", attempt, rank, result.size))
                stream.writelines(result.chunks)
            return bool(agent.recv(1))
    except OSError:
        return False


def _fail(text: str) -> NoReturn:
    sys.exit(text.rstrip("\n"))
