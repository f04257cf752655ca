"""The input of a call: the files that each host gets, so that its ranks can call the function."""

from __future__ import annotations

import functools
import keyword
import linecache
import marshal
import os
import pickle
import re
import sys
import types
import weakref
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import cloudpickle

from . import _rank
from ._errors import job_error

MODULE_PREFIX = "ranklaunch_"

sent_classes: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that ranks may have a copy of."""

# `--warm` imports once what a program begins with. This file must be valid in any version of Python.
_MAIN = """\
import sys
{imports}
if sys.version_info[:2] != {version}:
    sys.exit(
        "the function was pickled by Python {version[0]}.{version[1]}, but %s is Python %d.%d\\n"
        "hint: name the same minor version with python=PATH, or activate it with setup=COMMANDS"
        % ((sys.executable,) + sys.version_info[:2])
    )
if __name__ == "__main__":
    __import__("_ranklaunch_rank").main()
"""
_IMPORT = """\
try:
    import {}
except ImportError:
    pass
"""


class Call:
    """A function with its arguments, pickled."""

    def __init__(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        name = getattr(function, "__name__", None) or type(function).__name__
        self.module = MODULE_PREFIX + re.sub(r"\W", "", str(name), flags=re.ASCII)[:40]
        """What the ranks run, and so what `launch ps` calls the job's program."""
        self._pickled = _rank.Chunks()
        pickler = _Pickler(self._pickled)
        try:
            pickler.dump((function, tuple(args), dict(kwargs)))
            pickler.dump(dict(pickler.in_main))
        except _rank.TooLarge as error:
            hint = "have the function read its data from a file"
            raise job_error(f"the function and its arguments are {error}", hint) from None
        except Exception as error:
            hint = "the global variables that it uses are pickled too; open files and connections inside it"
            raise job_error(f"the function or its arguments cannot be pickled: {error}", hint) from error
        sources = {file: linecache.getlines(file) for file in pickler.files}
        self._context = pickle.dumps(tuple(_rank.Context(*_own_path(), sources)))
        imports = "".join(map(_IMPORT.format, _installed(pickler.modules)))
        self._main = _MAIN.format(imports=imports, version=sys.version_info[:2]).encode()

    def input(self) -> Iterator[bytes | memoryview]:
        """Each file's contents, after a line with its length and its path."""
        for path, contents in {**_runtime(), f"{self.module}.py": self._main}.items():
            yield f"{len(contents)} {path}\n".encode() + contents
        yield f"{len(self._context) + self._pickled.size} {_rank.CALL_FILE}\n".encode() + self._context
        yield from self._pickled.chunks


# cloudpickle has no type annotations.
class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what the pickle refers to."""

    def __init__(self, file: _rank.Chunks) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.files: set[str] = set()
        self.in_main: dict[str, object] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            self.files.add(value.co_filename)
            # cloudpickle would drop the name of the file, which tracebacks and stacks need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is types.ModuleType:
            self.modules.add(value.__name__)
        elif kind is types.FunctionType or issubclass(kind, type):
            self.modules.add(value.__module__)
            if value.__module__ == "__main__" and value.__qualname__.isidentifier():
                self.in_main[value.__qualname__] = value
            if kind is not types.FunctionType:
                sent_classes.add(value)
        return super().reducer_override(value)


@functools.lru_cache(maxsize=None)
def _runtime() -> dict[str, bytes]:
    """A pickle can be read only by the cloudpickle that wrote it, so the hosts get this one."""
    sources = Path(cloudpickle.__file__).parent.glob("*.py")
    files = {f"cloudpickle/{path.name}": path.read_bytes() for path in sources}
    return {**files, "_ranklaunch_rank.py": Path(_rank.__file__).read_bytes()}


def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def _installed(modules: set[str]) -> list[str]:
    """Those of `modules` that are installed libraries, in the order in which they were imported."""

    def is_library(name: str) -> bool:
        parts = name.split(".")
        can_be_written = all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)
        file = getattr(sys.modules.get(name), "__file__", None)
        return can_be_written and parts[0] != "cloudpickle" and isinstance(file, str) and _is_installed(file)

    return [name for name in list(sys.modules) if name in modules and is_library(name)]


def _own_path() -> tuple[list[str], list[str]]:
    """The entries of `sys.path` that are not this Python's, before its standard library and after it."""
    library, here = os.path.dirname(os.__file__), os.getcwd()
    before: list[str] = []
    after: list[str] = []
    entries = before
    for entry in (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)):
        if entry.startswith(library) or re.search(r"/python\d+t?\.zip$", entry):
            entries = after
        elif not _is_installed(entry):
            # With `sync` the ranks run in a copy of the working directory.
            if os.path.commonpath([entry, here]) == here:
                entries.append(os.path.relpath(entry))
            entries.append(entry)
    return before, after
