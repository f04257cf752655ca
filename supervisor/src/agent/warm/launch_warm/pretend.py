"""Works out what a statement such as `sys.path.insert(0, ROOT)` would do, without doing it.

The statement runs among copies of the variables and of the path, with only harmless functions in
reach. Anything else that it uses raises an exception.
"""

from __future__ import annotations

import ast
import builtins
import os
import pathlib
import warnings
from types import SimpleNamespace
from typing import Any, Callable, Iterator, MutableMapping

from .steps import AddPath, FilterWarnings, SetUp, SetVariable

_PATH_FUNCTIONS = "abspath basename dirname expanduser join normpath realpath split".split()
_BUILTINS = {
    name: value
    for name, value in vars(builtins).items()
    if name in ("bool", "int", "len", "str") or name.endswith("Warning")
}


class _Path(pathlib.PurePosixPath):
    @classmethod
    def cwd(cls) -> _Path:
        return cls(os.getcwd())

    def resolve(self) -> _Path:
        return _Path(os.path.realpath(self))

    def absolute(self) -> _Path:
        return _Path(os.getcwd(), self)


class _Environment(MutableMapping[str, str]):
    def __init__(self, values: dict[str, str], unknown: set[str]) -> None:
        self._values, self._unknown = values, unknown
        self.used: set[str] = set()
        self.read: set[str] = set()
        self.has_met_unknown = False
        self.changes: list[SetUp] = []

    def _use(self, name: str) -> str:
        if name in self._unknown:
            self.has_met_unknown = True
            raise RuntimeError(f"{name} is not known yet")
        self.used.add(name)
        return name

    def __getitem__(self, name: str) -> str:
        self.read.add(self._use(name))
        return self._values[name]

    def __setitem__(self, name: str, value: str) -> None:
        self._values[self._use(name)] = str.__str__(value)
        self.changes.append(SetVariable(name, value))

    def __delitem__(self, name: str) -> None:
        del self._values[self._use(name)]
        self.changes.append(SetVariable(name, None))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Surroundings:
    """The copies, and stand-ins for the modules that lead to them."""

    def __init__(self, variables: dict[str, str], unknown: set[str], path: list[str]) -> None:
        self.environ = _Environment(dict(variables), unknown)
        self._sys = SimpleNamespace(path=list(path))
        self._filters: list[SetUp] = []
        os_path = SimpleNamespace(**{name: getattr(os.path, name) for name in _PATH_FUNCTIONS})
        self.modules = {
            "os": SimpleNamespace(
                environ=self.environ,
                getenv=self.environ.get,
                getcwd=os.getcwd,
                path=os_path,
                pardir=os.pardir,
                pathsep=os.pathsep,
                sep=os.sep,
            ),
            "os.path": os_path,
            "pathlib": SimpleNamespace(Path=_Path),
            "sys": self._sys,
            "typing": SimpleNamespace(TYPE_CHECKING=False),
            "warnings": SimpleNamespace(
                filterwarnings=self._filter("filterwarnings"),
                simplefilter=self._filter("simplefilter"),
            ),
        }

    @property
    def path(self) -> list[Any]:
        return list(self._sys.path)

    def run(self, node: ast.stmt, file: str, values: dict[str, Any]) -> list[SetUp] | None:
        """What the statement does to the surroundings, or `None` if that cannot be told."""
        self._filters.clear()
        self.environ.changes.clear()
        path = self.path
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(compile(ast.Module([node], []), file, "exec"), values)
            return self._filters + self.environ.changes + _additions(path, self.path)
        except Exception:
            self._sys.path = path
            return None

    def _filter(self, function: str) -> Callable[..., None]:
        return lambda *args, **kwargs: self._filters.append(FilterWarnings(function, args, kwargs))


def _additions(before: list[Any], after: list[Any]) -> list[SetUp]:
    """Raises `ValueError` unless `after` is `before` with some folders added in one place."""
    if after == before:
        return []
    count = len(after) - len(before)
    for start in (0, len(before), *range(1, len(before))):
        added, rest = after[start : start + count], after[:start] + after[start + count :]
        if count > 0 and rest == before and all(isinstance(it, str) for it in added):
            is_last = start == len(before)
            return [AddPath(it, None if is_last else start + at) for at, it in enumerate(added)]
    raise ValueError


def module_names(name: str, file: str) -> dict[str, Any]:
    """The names that a module starts with."""
    return {"__name__": name, "__file__": file, "__builtins__": _BUILTINS}
