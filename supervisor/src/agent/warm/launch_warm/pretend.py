"""Works out what a statement such as `sys.path.insert(0, ROOT)` would do, without doing it.

The statement runs among copies of the variables and of the path, with only harmless functions in
reach. Anything else that it uses raises an exception.
"""

from __future__ import annotations

import builtins
import os
import pathlib
from types import SimpleNamespace
from typing import Any, Callable, Iterator, MutableMapping

_PATH_FUNCTIONS = "abspath basename dirname expanduser join normpath realpath split".split()
_BUILTINS = {
    name: value
    for name, value in vars(builtins).items()
    if name in ("bool", "int", "len", "str") or name.endswith("Warning")
}


class _Path(pathlib.PurePosixPath):
    def resolve(self) -> _Path:
        return _Path(os.path.realpath(self))

    def absolute(self) -> _Path:
        return _Path(os.getcwd(), self)


class _Environment(MutableMapping[str, str]):
    def __init__(self, values: dict[str, str], unknown: set[str]) -> None:
        self.values_now, self._unknown = values, unknown
        self.used: set[str] = set()
        self.has_met_unknown = False

    def _use(self, name: str) -> str:
        if name in self._unknown:
            self.has_met_unknown = True
            raise RuntimeError(f"{name} is not known yet")
        self.used.add(name)
        return name

    def __getitem__(self, name: str) -> str:
        return self.values_now[self._use(name)]

    def __setitem__(self, name: str, value: str) -> None:
        self.values_now[self._use(name)] = str.__str__(value)

    def __delitem__(self, name: str) -> None:
        del self.values_now[self._use(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.values_now)

    def __len__(self) -> int:
        return len(self.values_now)


class Surroundings:
    """The copies, and stand-ins for the modules that lead to them."""

    def __init__(self, variables: dict[str, str], unknown: set[str], path: list[str]) -> None:
        self.environ = _Environment(dict(variables), unknown)
        self.path = list(path)
        self.warning_filters: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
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
            "sys": SimpleNamespace(path=self.path),
            "typing": SimpleNamespace(TYPE_CHECKING=False),
            "warnings": SimpleNamespace(
                filterwarnings=self._filter("filterwarnings"),
                simplefilter=self._filter("simplefilter"),
            ),
        }

    def _filter(self, function: str) -> Callable[..., None]:
        return lambda *args, **kwargs: self.warning_filters.append((function, args, kwargs))


def module_names(name: str, file: str) -> dict[str, Any]:
    """The names that a module starts with."""
    return {"__name__": name, "__file__": file, "__builtins__": _BUILTINS}
