"""Finds out which variables and arguments Python code reads while a library is imported."""

from __future__ import annotations

import os
import sys
import weakref
from typing import Any, Callable, Iterator

# Stands for the program's arguments, among the names of variables.
ARGUMENTS = "sys.argv"


def _watched(arguments: list[str], before_use: Callable[[], None]) -> list[str]:
    def watch(method: Any) -> Any:
        def watching(self: list[str], *rest: Any) -> Any:
            # All ranks have the same program.
            if method is not list.__getitem__ or rest != (0,):
                before_use()
            return method(self, *rest)

        return watching

    reading = "__add__ __contains__ __getitem__ __iter__ __repr__ copy count index".split()
    changing = "__delitem__ __iadd__ __setitem__ append clear extend insert pop remove".split()
    methods = {name: watch(getattr(list, name)) for name in reading + changing}
    return type("list", (list,), methods)(arguments)  # type: ignore[no-any-return]


def set_arguments(arguments: list[str]) -> None:
    """In place, since a library may have kept the list."""
    sys.argv[1:] = arguments
    original: list[str] = getattr(sys, "orig_argv", [])
    if original and arguments:
        original[-len(arguments) :] = arguments


class _ListedName(str):
    """A name that has come from going through all the variables."""


def _marked(value: str, on_use: Callable[[], None]) -> str:
    def watch(name: str, method: Any) -> Any:
        def watching(self: str, *args: Any, **kwargs: Any) -> Any:
            # Passing the variables on to another program is no use of this one.
            if name != "encode" or sys._getframe(1).f_code.co_name != "fsencode":
                on_use()
            return method(value, *args, **kwargs)

        return watching

    special = "add contains eq format getitem hash iter len mod ne repr str".split()
    names = [name for name in vars(str) if name[0] != "_" or name.strip("_") in special]
    methods: dict[str, Any] = {name: getattr(str, name) for name in names}
    methods.update(__int__=int, __float__=float, __radd__=lambda own, other: other + own)
    kind = type("str", (str,), {name: watch(name, method) for name, method in methods.items()})
    return kind(value)  # type: ignore[no-any-return]


class PythonReads:
    """Calls `before_use` with the name, before Python code gets or sets a variable's value.

    Libraries often go through all the variables, only to pick those with a prefix of their own. So
    a value that `is_unknown` is then handed out, and counts as read only if it is used or kept.
    """

    def __init__(
        self,
        is_unknown: Callable[[str], bool],
        before_use: Callable[[str], None],
        after_use: Callable[[str], None],
    ) -> None:
        self._is_unknown, self._before_use, self._after_use = is_unknown, before_use, after_use
        self._class: Any = type(os.environ)
        names = ("__getitem__", "__setitem__", "__iter__")
        self._originals = {name: getattr(self._class, name) for name in names}
        self._handed_out: list[tuple[str, weakref.ref[str]]] = []

    def start(self) -> None:
        original_get, original_set, original_iter = self._originals.values()

        def get(environ: Any, name: Any) -> Any:
            if isinstance(name, _ListedName) and self._is_unknown(name):
                value = _marked(original_get(environ, name), lambda: self._after_use(str(name)))
                self._handed_out.append((str(name), weakref.ref(value)))
                return value
            self._note(name)
            return original_get(environ, name)

        def put(environ: Any, name: Any, value: Any) -> None:
            self._note(name)
            original_set(environ, name, value)

        def go_through(environ: Any) -> Iterator[Any]:
            for name in original_iter(environ):
                yield _ListedName(name) if isinstance(name, str) and self._is_unknown(name) else name

        # Ranks differ in their variables' values, and not in which variables they have.
        def contains(environ: Any, name: Any) -> bool:
            return environ.encodekey(name) in environ._data

        self._class.__getitem__, self._class.__setitem__ = get, put
        self._class.__iter__, self._class.__contains__ = go_through, contains
        sys.argv = _watched(sys.argv, lambda: self._before_use(ARGUMENTS))

    def stop(self) -> None:
        if "__contains__" in vars(self._class):
            del self._class.__contains__
        for name, method in self._originals.items():
            setattr(self._class, name, method)

    def kept(self) -> list[str]:
        """The variables whose values have been handed out, and are still held."""
        self._handed_out = [(name, it) for name, it in self._handed_out if it() is not None]
        return [name for name, _ in self._handed_out]

    def _note(self, name: object) -> None:
        if isinstance(name, (str, bytes)):
            self._before_use(str(os.fsdecode(name)))
