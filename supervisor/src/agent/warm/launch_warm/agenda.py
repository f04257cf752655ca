"""What to import next, and whether what has been imported still fits the files on disk."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Union

from . import lazy, origins
from .cache import Cache
from .program import Program
from .settings import Settings
from .steps import Import, SetUp, SetVariable

Step = Union[Import, SetUp, lazy.LazyImport]


class OutOfDate(Exception):
    """Imports cannot be undone, so the process has to start again. The text says why."""


def first_path_entry(settings: Settings) -> list[str]:
    """What Python will put at the front of `sys.path`, once the hook has run."""
    if getattr(sys.flags, "safe_path", False):
        return []
    is_module, script = settings.words[0] == "-m", os.path.join(settings.cwd, settings.words[0])
    return [settings.cwd if is_module else os.path.dirname(os.path.realpath(script))]


class Agenda:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings, self._cache = settings, cache
        self._first_path_entry = first_path_entry(settings)
        self._path = self._first_path_entry + sys.path
        # The steps that have been taken, but for imports of what was loaded already.
        self._taken: list[Step] = []
        self._tried: set[str] = set()
        self._queue: list[Step] = []
        self._listed_before: list[Step] = []
        # What the lazy imports have loaded, and the variables that they have read.
        self.loaded_lazily: set[str] = set()
        self.read_lazily: set[str] = set()
        self._stamps = {it: origins.stamp(it) for it in origins.installation_folders()}
        self._stamped_modules = {"__main__"}
        self._lazy_stamp: object = None
        self._lazy: list[lazy.LazyImport] = []
        self.read_program()
        self.read_lazy_imports()

    def next(self) -> Step | None:
        while self._queue:
            step = self._queue.pop(0)
            if not _is_loaded(step):
                self._taken.append(step)
                return step
        for entry in self._lazy:
            if entry.module not in self._tried and self._is_due(entry):
                self._tried.add(entry.module)
                self._taken.append(entry)
                return entry
        return None

    def pass_over(self, step: lazy.LazyImport) -> None:
        self._taken.remove(step)

    def look_again(self) -> None:
        """A standby can make some of the imports that its template has passed over."""
        self._tried.clear()
        self.read_program()

    def has_more(self) -> bool:
        due = (it for it in self._lazy if it.module not in self._tried and self._is_due(it))
        return any(not _is_loaded(step) for step in self._queue) or any(due)

    def _is_due(self, entry: lazy.LazyImport) -> bool:
        parent = entry.module.rpartition(".")[0]
        return (
            entry.module not in sys.modules
            and all(name in sys.modules for name in (entry.importer, parent) if name)
            # The program may have asked for it with `from PARENT import NAME`.
            and bool(entry.importer or parent not in self.program.late)
            and not self.objection(entry.module)
        )

    def objection(self, module: str) -> str:
        """Why the program's own order of imports rules out importing `module` early."""
        if module in self.program.late:
            return f"comes after the code at {self.program.late[module]}"
        return self._objections.get(module, "")

    def left_out(self) -> list[str]:
        names = [*self.program.late, *self._objections]
        names = [it for it in dict.fromkeys(names) if it not in sys.modules]
        return [it for it in names if "." not in it or origins.package(it) not in names]

    def set_later(self) -> set[str]:
        """The variables that the user's code sets after the imports that it begins with."""
        return self.program.sets - {it.name for it in self._taken if isinstance(it, SetVariable)}

    def note_loaded_files(self) -> None:
        for file in origins.loaded_files(self._stamped_modules):
            self._stamps.setdefault(file, origins.stamp(file))

    def read_program(self) -> None:
        settings = self._settings
        self.program = Program(settings.variables, settings.unknown, self._path)
        if settings.words[0] == "-m":
            self.program.read_module(settings.words[1])
        else:
            self.program.read_script(script_path(settings))
        self.program.stamps.update((it, origins.stamp(it)) for it in self.program.own_folders())
        self._queue = self._steps_left(list(self.program.steps))

    def _steps_left(self, listed: list[Step]) -> list[Step]:
        """What remains of the program's list. The steps taken so far must be its beginning."""
        taken = [step for step in self._taken if not isinstance(step, lazy.LazyImport)]
        last_set_up = max((i for i, it in enumerate(listed) if type(it) is not Import), default=0)
        # A new import of a loaded module matters only before a setting, which it must not have seen.
        new_before_set_up = [it for it in listed[:last_set_up] if it not in self._listed_before]
        self._listed_before = listed
        needed = [it for it in listed if it in taken + new_before_set_up or not _is_loaded(it)]
        done, left = needed[: len(taken)], needed[len(taken) :]
        # Lazy imports come after every listed step.
        has_made_lazy_imports = len(taken) < len(self._taken)
        if done != taken or (left and has_made_lazy_imports):
            raise OutOfDate("the imports that the program begins with have changed")
        return left

    def read_lazy_imports(self) -> None:
        self._lazy_stamp = origins.stamp(self._cache.path(lazy.PART))
        self._lazy = lazy.remembered(self._cache, self._settings.first_words)
        self._objections = {it.module: it.objection for it in self._lazy if it.objection}

    def has_news(self) -> bool:
        """Whether a rank has recorded more imports."""
        return origins.stamp(self._cache.path(lazy.PART)) != self._lazy_stamp

    def check(self) -> None:
        for path, stamp in self._stamps.items():
            if origins.stamp(path) != stamp:
                raise OutOfDate(f"{path} has changed")
        if first_path_entry(self._settings) != self._first_path_entry:
            raise OutOfDate("a link now leads to another folder for the script")
        if self.program.has_changed():
            importlib.invalidate_caches()
            self.read_program()
        hidden = self.first_hidden_module(set(sys.modules))
        if hidden:
            raise OutOfDate(f"a file of the program's now hides {hidden}")
        self.read_lazy_imports()
        valid = {entry.module for entry in self._lazy}
        for step in self._taken:
            if isinstance(step, lazy.LazyImport) and not step.importer and step.module not in valid:
                raise OutOfDate(f"the program has changed, and may not import {step.module} now")
        for name in self.read_lazily & self.set_later():
            raise OutOfDate(f"the program now sets {name}")
        for module in filter(self.objection, self.loaded_lazily):
            raise OutOfDate(f"{module} now {self.objection(module)}")

    def first_hidden_module(self, loaded: set[str]) -> str | None:
        """One of `loaded` in whose place a cold rank would import a file of the user's."""
        names: set[str] = set()
        for folder in self.program.own_folders():
            with contextlib.suppress(OSError):
                names.update(origins.package(name) for name in os.listdir(folder))
        suspects = sorted((names & loaded) - {"__main__", "sitecustomize", "usercustomize"})
        return next(filter(self.program.finds_own, suspects), None)


def script_path(settings: Settings) -> str:
    """The script's `__file__`."""
    script = settings.words[0]
    return os.path.join(settings.cwd, script) if sys.version_info >= (3, 9) else script


def _is_loaded(step: Step) -> bool:
    if not isinstance(step, Import) or step.module not in sys.modules:
        return False
    attributes = origins.attributes(sys.modules[step.module])
    return all(name == "*" or name in attributes for name in step.names)
