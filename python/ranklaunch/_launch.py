"""Starting a job for a function or a command line."""

from __future__ import annotations

import contextlib
import os
import shlex
from typing import IO, Any, Callable, Mapping, Sequence, Union

from . import _results
from ._arguments import settings, word
from ._call import Call
from ._process import Process, temporary_file

Command = Union[str, "os.PathLike[str]", Sequence[Union[str, "os.PathLike[str]", int, float]]]
Program = Union[Callable[..., Any], Command]


class Launch:
    """A job's process, with the file for its results."""

    def __init__(
        self,
        program: Program,
        args: Sequence[object],
        kwargs: Mapping[str, object] | None,
        options: Mapping[str, Any],
        **how: Any,
    ) -> None:
        """`how` is for `Process`."""
        check(program, args, kwargs, options)
        self._results: IO[bytes] | None = None
        if not callable(program):
            flags, variables = settings(options)
            words = [*_words(program), *(word("args", value) for value in args)]
            self.process = Process(["run", *flags, "--", *words], variables, **how)
            return
        flags, variables = settings({**options, "module": True})
        call = Call(program, args, kwargs or {})
        with temporary_file(call.input()) as input_file, contextlib.ExitStack() as on_failure:
            self._results = on_failure.enter_context(temporary_file())
            files = (input_file, self._results)
            self.process = Process(["run", *flags, "--", call.module], variables, call=files, **how)
            on_failure.pop_all()

    def job_id(self) -> str | None:
        """None before the job has one."""
        events = self.process.events
        first = events.get("begin") or events.get("submit")
        return first["id"] if first else None

    def has_left(self) -> bool:
        """Whether the job has gone on without the process."""
        return "detach" in self.process.events or "submit" in self.process.events

    def values(self) -> list[Any]:
        """Call it once, when the process has exited."""
        with self._results or contextlib.nullcontext():
            return _results.values(self.process.ending(), self._results)

    def __del__(self) -> None:
        if results := getattr(self, "_results", None):
            results.close()


def check(
    program: Program, args: Sequence[object], kwargs: Mapping[str, object] | None, options: Mapping[str, Any]
) -> None:
    """Refuses arguments that are wrong whatever `launch` would say."""
    settings(options)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}\nhint: write args=(value,)")
    if not callable(program):
        _words(program)
        if kwargs:
            raise TypeError("a command line takes no kwargs\nhint: add its options to args")
    for name in ("module", "no_python"):
        if callable(program) and options.get(name):
            raise TypeError(f"{name} cannot be used with a function\nhint: it says how to run a command line")


def _words(command: Command) -> list[str]:
    if isinstance(command, str):
        return shlex.split(word("the command", command))
    if isinstance(command, os.PathLike):
        return [os.fspath(command)]
    if not isinstance(command, (list, tuple)):
        kind = type(command).__name__
        raise TypeError(
            f"expected a function or a command line, not {kind}\nhint: pass the function without calling it"
        )
    return [word("the command", value) for value in command]
