"""The imports that a rank makes as it runs, which reading the program does not show."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple, Sequence

from . import cache, origins
from .hazards import Attributes
from .process import HOOK_MODULE

PART = "imports"
MOST_IMPORTS = 2000


class LazyImport(NamedTuple):
    module: str
    # The package whose code asked for it. Empty if that was the user's code.
    importer: str
    # It may depend on the program's code and arguments, so it holds only while those are the same.
    is_particular: bool
    # The variables that the rank had changed by then.
    changed: tuple[str, ...]
    # Why it must not be imported early, worded to follow "it". Empty if it may.
    objection: str


def remembered(store: cache.Cache, arguments: Sequence[str]) -> list[LazyImport]:
    record = store.read(PART)
    try:
        is_same = record["arguments"] == cache.digest(arguments) and all(
            cache.file_digest(path) == digest for path, digest in record["files"].items()
        )
        imports = [_parse(*fields) for fields in record["imports"]]
    except (LookupError, TypeError, ValueError, AttributeError):
        return []
    # An objection stands until a rank shows that it no longer holds.
    return [it for it in imports if is_same or it.objection or not it.is_particular]


def _parse(module: str, importer: str, flag: bool, changed: list[str], why: str) -> LazyImport:
    if not all(isinstance(it, str) for it in (module, importer, why, *changed)):
        raise TypeError
    return LazyImport(module, importer, flag, tuple(changed), why)


class Surroundings(NamedTuple):
    """How a rank stands once the imports that its program begins with are done."""

    variables: dict[str, str]
    path: list[str]
    cwd: str
    finders: list[object]
    attributes: Attributes


def finders() -> list[object]:
    """The import finders, without those of `launch`."""
    own = (__package__, HOOK_MODULE)
    return [it for it in sys.meta_path if origins.package(type(it).__module__) not in own]


class Recorder:
    """An import finder that finds nothing. It runs in one rank of each host."""

    def __init__(
        self, store: cache.Cache, arguments: Sequence[str], expected: Surroundings
    ) -> None:
        self._store, self._arguments, self._expected = store, arguments, expected
        self._imports = {it.module: it for it in remembered(store, arguments)}
        # The imports that are carried over may depend on files that this rank has not loaded yet.
        is_carried = any(it.is_particular and not it.objection for it in self._imports.values())
        self._files: dict[str, str] = store.read(PART).get("files", {}) if is_carried else {}
        self._known_modules: set[str] = set()
        self._pid = os.getpid()
        self._is_busy = False
        # The file and line of the user's last import, and the objection to it.
        self._last = ("", 0, "")

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        if self._is_busy or os.getpid() != self._pid or len(self._imports) >= MOST_IMPORTS:
            return
        self._is_busy = True
        # Nothing that goes wrong here may reach the program.
        with contextlib.suppress(Exception):
            importer = _importer(sys._getframe(1))
            if importer:
                self._record(name, path, importer)
        self._is_busy = False

    def _record(self, name: str, path: Sequence[str] | None, importer: FrameType) -> None:
        spec = origins.find(name, sys.path) if path is None else origins.find_within(name, path)
        origin = spec and origins.of_spec(spec)
        is_by_user = origins.of_path(importer.f_code.co_filename) == origins.USER
        if origin in (None, origins.USER) or (is_by_user and origin == origins.STANDARD):
            return
        self._note_new_modules()
        before, now = self._expected.variables, dict(os.environ)
        changed = tuple(sorted(it for it in {*before, *now} if before.get(it) != now.get(it)))
        entry = LazyImport(
            module=name,
            importer="" if is_by_user else origins.package(importer.f_globals["__name__"]),
            is_particular=is_by_user or (path is None and origin == origins.INSTALLED),
            changed=changed,
            objection=self._objection(importer, changed) if is_by_user else "",
        )
        if self._imports.get(name) != entry:
            self._imports[name] = entry
            arguments, imports = cache.digest(self._arguments), list(self._imports.values())
            record = {"arguments": arguments, "files": self._files, "imports": imports}
            self._store.write(PART, record)

    def _note_new_modules(self) -> None:
        main = origins.attributes(sys.modules["__main__"]).get("__file__")
        for file in origins.loaded_files(self._known_modules) + [str(main)]:
            if origins.of_path(file) == origins.USER:
                name = os.path.relpath(file, self._expected.cwd)
                self._files[name] = self._files.get(name) or cache.file_digest(file)

    def _objection(self, importer: FrameType, changed: tuple[str, ...]) -> str:
        file, line = importer.f_code.co_filename, importer.f_lineno
        last_file, last_line, objection = self._last
        between = (linecache.getline(file, it).split()[:1] for it in range(last_line, line + 1))
        has_only_imports_between = all(word in ([], ["import"], ["from"]) for word in between)
        # Imports that follow one another share a verdict, since the template makes them in order.
        if file != last_file or line < last_line or not has_only_imports_between:
            objection = self._first_difference(changed)
        self._last = file, line, objection
        return objection

    def _first_difference(self, changed: tuple[str, ...]) -> str:
        expected = self._expected
        if changed:
            return f"comes after a change to {changed[0]}"
        if (sys.path, os.getcwd()) != (expected.path, expected.cwd):
            return "comes after a change to sys.path or to the working directory"
        if finders() != expected.finders:
            return "comes after a change to sys.meta_path"
        replaced = expected.attributes.first_replaced(only_functions=False)
        if replaced:
            return f"comes after a change to {replaced}"
        for name, module in list(sys.modules.items()):
            file = origins.attributes(module).get("__file__")
            is_library = isinstance(file, str) and origins.of_path(file) == origins.INSTALLED
            if is_library and "." not in name and not expected.attributes.knows(name):
                return f"comes after {name}, which was not imported early"
        return ""


def _importer(frame: FrameType | None) -> FrameType | None:
    """The code that asks for a module. `None` within a library's import, which repeats it anyway."""
    importer, is_import = None, False
    while frame:
        code = frame.f_code
        origin = origins.of_path(code.co_filename)
        if code.co_name == "<module>" and origin != origins.USER:
            if frame.f_globals.get("__name__") != "__main__":
                return None
        # `importlib.util.find_spec` only looks, and what it finds must not be imported for that.
        if importer is None and code.co_name == "find_spec" and "util" in code.co_filename:
            return None
        is_import = is_import or code.co_name == "_find_and_load"
        if importer is None and "importlib" not in code.co_filename:
            importer = frame
        frame = frame.f_back
    return importer if is_import else None
