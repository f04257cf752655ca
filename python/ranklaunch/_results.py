"""Turning a job's end into its ranks' values, or into an exception.

This is the only place where the caller unpickles anything. The head alone writes the file, from
what its agents have sent it.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
from typing import IO, Any, Mapping

from ._call import sent_classes
from ._errors import JobError, error_of, job_error, last_attempt
from ._rank import RAISED


def values(ending: Mapping[str, Any], file: IO[bytes] | None) -> list[Any]:
    """Each rank's value after the event `ending`. A job that was no call has no `file`."""
    last = last_attempt(ending)
    results = _Results(file, last["number"])
    if ending["exit_code"] != 0:
        failure = error_of(ending)
        if last["outcome"] == "failed" and failure.rank is not None:
            _raise_own_exception(results.of(failure.rank), failure)
        raise failure
    if file is None:
        return [None] * int(last["ranks"])
    try:
        return [_value(results.of(rank), rank) for rank in range(last["ranks"])]
    except JobError as error:
        error.exit_code, error.report = 0, ending["report"]
        raise


class _Results:
    """The file has pieces, each after a line `ATTEMPT RANK LENGTH REMAINING`."""

    def __init__(self, file: IO[bytes] | None, attempt: int) -> None:
        self._file = file
        self._pieces: dict[int, list[tuple[int, int]]] = {}
        self._complete: set[int] = set()
        if file is None:
            return
        size = os.fstat(file.fileno()).st_size
        file.seek(0)
        while (line := file.readline()).endswith(b"\n"):
            own_attempt, rank, length, remaining = map(int, line.split())
            start = file.tell()
            if file.seek(length, os.SEEK_CUR) <= size and own_attempt == attempt:
                self._pieces.setdefault(rank, []).append((start, length))
                if remaining == 0:
                    self._complete.add(rank)

    def of(self, rank: int) -> _Result | None:
        if self._file is None or rank not in self._complete:
            return None
        data = io.BytesIO()
        for start, length in self._pieces[rank]:
            data.write(os.pread(self._file.fileno(), length, start))
        data.seek(0)
        return _Result(data)


class _Result:
    def __init__(self, data: IO[bytes]) -> None:
        self._data = data
        self.has_raised = data.read(1) == RAISED
        self._python = tuple(data.read(2))

    def load(self) -> Any:
        return _Unpickler(self._data, self._python).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: IO[bytes], python: tuple[int, ...]) -> None:
        super().__init__(data)
        self._python = python

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "cloudpickle":
            return super().find_class(module, name)
        if self._python != sys.version_info[:2]:
            theirs, ours = (".".join(map(str, it)) for it in (self._python, sys.version_info[:2]))
            raise pickle.UnpicklingError(f"it holds code of Python {theirs}, and this is Python {ours}")
        found = super().find_class(module, name)
        if name != "_class_setstate":
            return found
        # cloudpickle would give the caller's own class the methods of the rank's copy, which do not
        # see the caller's global variables.
        return lambda kind, state: kind if kind in sent_classes else found(kind, state)


def _value(result: _Result | None, rank: int) -> Any:
    if result is None or result.has_raised:
        failure = job_error(f"rank {rank} exited with code 0, but its function did not return", "look for os._exit")
    else:
        try:
            return result.load()
        except Exception as error:
            hint = "return plain data, or install what it needs here"
            failure = job_error(f"the result of rank {rank} cannot be unpickled: {type(error).__name__}: {error}", hint)
            failure.__cause__ = error
    failure.rank = rank
    raise failure


def _raise_own_exception(result: _Result | None, failure: JobError) -> None:
    """Returns if the culprit has raised none, or if that cannot be rebuilt. `failure` then says why."""
    if result is None or not result.has_raised:
        return
    failure.traceback = result.load()
    try:
        error = _rebuild(result.load())
    except Exception as problem:
        failure.args = (f"{failure}\nits exception cannot be rebuilt here: {problem}",)
        return
    # The report quotes only the end of a traceback, and none of its causes.
    failure.args = (f"rank {failure.rank} on {failure.host} raised an exception\n\n{failure.traceback}".rstrip(),)
    raise error from failure


def _rebuild(sent: Any) -> BaseException:
    if isinstance(sent, str):
        raise pickle.PicklingError(sent)
    if isinstance(sent, BaseException):
        return sent
    kind, args, attributes = sent
    built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException))
    error: BaseException = built_in.__new__(kind, *args)
    built_in.__init__(error, *args)
    vars(error).update(attributes)
    return error
