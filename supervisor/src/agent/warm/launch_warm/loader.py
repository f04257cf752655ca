"""Takes the agenda's steps, and stops at the first point where ranks would go different ways.

A hazard that can be seen coming, such as Python code that asks for `RANK`, *pauses* the import right
there, and each rank later goes on from that point. One that shows only afterwards, such as a new
thread, is remembered, and the import is *abandoned*. The process then starts again, and pauses before
the module that caused the hazard.
"""

from __future__ import annotations

import _thread
import gc
import importlib
import os
import signal
import sys
from importlib.machinery import ExtensionFileLoader
from types import FrameType
from typing import Callable, NoReturn, Sequence

from . import files, origins, randomness
from .agenda import Agenda, Step
from .hazards import Attributes, Hazard, Resources
from .lazy import LazyImport
from .native_reads import NativeReads
from .process import HeldOutput
from .python_reads import PythonReads
from .set_up import EarlySetUp
from .settings import Settings
from .steps import Import
from .stops import Stops

# A lazy import that loads no module for this long may be waiting for something that the program does.
LONGEST_STALL = 10


class _Abandoned(BaseException):
    """Leaves an import in the usual way, so that the library can release its locks."""


class Loader:
    def __init__(
        self,
        settings: Settings,
        agenda: Agenda,
        stops: Stops,
        output: HeldOutput,
        wait: Callable[[], None],
        start_again: Callable[[], NoReturn],
    ) -> None:
        """`wait` returns only in a process that is to go on: a rank, or a standby."""
        self._settings, self._agenda, self._stops = settings, agenda, stops
        self._output, self._wait, self._start_again = output, wait, start_again
        self.generators = randomness.Generators()
        covered = settings.rank_variables if settings.is_linux else []
        self.native_reads = NativeReads(covered, settings.folder)
        self._python_reads = PythonReads(self._is_unknown, self._before_use, self._after_use)
        self.read: set[str] = set()
        # What has been left to each rank, and why.
        self.not_imported: dict[str, Hazard] = {}
        self.imported: list[str] = []
        self._set_up = EarlySetUp()
        self._temporary_folders = files.TemporaryFolders()
        self._stop_watching_files: Callable[[], None] | None = None
        self._step: Import | LazyImport | None = None
        # The variables that a rank may have changed by the time of a lazy import.
        self._set_before_step: set[str] = set()
        # The last point at which there was no hazard.
        self._clean_at = ""
        self._main_thread = _thread.get_ident()
        self._is_watching = self._is_busy = self._is_abandoned = False
        self.note_own_resources()

    def note_own_resources(self) -> None:
        self._resources = Resources() if self._settings.is_linux else None

    def start_watching(self) -> None:
        self._is_watching = True
        self._python_reads.start()
        self.generators.start()
        self._temporary_folders.start()
        sys.meta_path.insert(0, self)
        if self._settings.carried.get("is_standby"):
            self.spare_the_running_rank()

    def spare_the_running_rank(self) -> None:
        """A standby imports while its rank runs, and a library would give both the same files."""
        self._stop_watching_files = files.watch_overwriting(self._before_overwriting)

    def stop_watching(self) -> None:
        self._is_watching = False
        self._python_reads.stop()
        self.native_reads.stop()
        self.generators.stop()
        self._temporary_folders.stop()
        if self._stop_watching_files:
            self._stop_watching_files()

    def take(self, step: Step) -> None:
        if not isinstance(step, (Import, LazyImport)):
            self._set_up.make(step)
            return
        try:
            self._import(step)
        except _Abandoned:
            self._is_busy = True
            self._temporary_folders.remove()
            self._start_again()

    def finish(self) -> None:
        # This could not be done while an import was going through the list.
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        self._set_up.leave_to_program()

    def _import(self, step: Import | LazyImport) -> None:
        self._step, self._clean_at = step, _place(step)
        if isinstance(step, LazyImport):
            self._set_before_step = self._agenda.set_later().union(step.changed)
        hazard = self._known_hazard(_place(step))
        if hazard and isinstance(step, LazyImport):
            self.not_imported[step.module] = hazard
            self._agenda.pass_over(step)
        elif isinstance(step, LazyImport):
            self._import_lazy(step)
        else:
            if hazard:
                self._pause(hazard)
            self._import_listed(step)
        self._step, self._set_before_step = None, set()

    def _import_listed(self, step: Import) -> None:
        if not self._is_watching:
            return
        place = self._agenda.program.places[step]
        names = ", ".join(step.names)
        statement = f"from {step.module} import {names}" if names else f"import {step.module}"
        code = compile("\n" * (place.line - 1) + statement, place.file, "exec")
        self._attempt(step, lambda: exec(code, {"__name__": place.module}))

    def _import_lazy(self, step: LazyImport) -> None:
        loaded, states = set(sys.modules), randomness.global_states()
        is_new_package = origins.package(step.module) != step.importer
        attributes = Attributes() if is_new_package else None
        variables, printed = _variables(), self._output.size()
        handler = signal.signal(signal.SIGALRM, self._after_stall)
        try:
            self._attempt(step, lambda: importlib.import_module(step.module))
        finally:
            signal.alarm(0)
            if signal.getsignal(signal.SIGALRM) == self._after_stall:
                signal.signal(signal.SIGALRM, handler)
        self._agenda.loaded_lazily.update(set(sys.modules) - loaded)
        now = randomness.global_states()
        if any(now.get(name) != state for name, state in states.items()):
            self._abandon(Hazard("draws random numbers", is_only_if_shared=False))
        replaced = attributes and attributes.first_replaced(True, origins.package(step.module))
        if replaced:
            self._abandon(Hazard(f"replaces {replaced}", is_only_if_shared=False))
        # The program may make this import on one rank alone, or only with some of its settings.
        if not step.importer and self._output.size() != printed:
            self._abandon(Hazard("prints something", is_only_if_shared=False))
        if not step.importer and _variables() != variables:
            self._abandon(Hazard("sets a variable", is_only_if_shared=False))

    def _after_stall(self, _: int, frame: FrameType | None) -> None:
        # Python's own import code is only waiting for a slow disk.
        if self._is_busy or (frame and "importlib" in frame.f_code.co_filename):
            signal.alarm(LONGEST_STALL)
        else:
            self._abandon(Hazard("waits for something", is_only_if_shared=False))

    def _attempt(self, step: Import | LazyImport, run: Callable[[], object]) -> None:
        try:
            run()
        except BaseException as error:
            if not self._is_watching:
                # None of the user's code has run, and a cold start gives the true traceback.
                self._settings.start_cold()
            self._clean_at = _place(step)
            hazard = Hazard(f"fails with {type(error).__name__}", is_only_if_shared=False)
            self._abandon(hazard, is_lasting=False)
        if self._is_watching:
            self._check_all()
            self.imported.append(step.module)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Called before each module is loaded. It leaves the finding to the other finders."""
        if self._is_busy or not self._is_watching or not self._step:
            return
        if _thread.get_ident() != self._main_thread:
            return
        self._leave_if_abandoned()
        if isinstance(self._step, LazyImport):
            signal.alarm(LONGEST_STALL)
        self._is_busy = True
        try:
            self.generators.notice_torch()
            self._check_native_reads()
            resources, is_shared = self._resources, self._settings.is_template
            if not self._python_reads.kept() and (not resources or resources.is_unchanged(is_shared)):
                self._clean_at = name
            hazard = self._known_hazard(name) or self._hazard_of_loading(name, path)
        finally:
            self._is_busy = False
        if hazard:
            self._pause(hazard, is_lasting=False)

    def _hazard_of_loading(self, name: str, path: Sequence[str] | None) -> Hazard | None:
        step = self._step
        if path is None and name not in ("sitecustomize", "usercustomize"):
            spec = origins.find(name, sys.path)
            is_own = spec is not None and origins.of_spec(spec) == origins.USER
        else:
            is_own = any(origins.of_path(os.path.join(it, "")) == origins.USER for it in path or [])
        if is_own:
            return Hazard(f"imports {name}, which is the user's own code", is_only_if_shared=False)
        if not isinstance(step, LazyImport):
            return None
        objection = self._agenda.objection(name)
        if objection:
            return Hazard(f"imports {name}, which {objection}", is_only_if_shared=False)
        # C code could read any variable, and only those of `launch` are watched there.
        changed = self._agenda.set_later().intersection(step.changed)
        spec = origins.find_within(name, path or sys.path) if changed else None
        is_native = spec and isinstance(spec.loader, ExtensionFileLoader)
        if spec and is_native and origins.of_spec(spec) == origins.INSTALLED:
            return Hazard(f"loads C code after {min(changed)} is set", is_only_if_shared=False)
        return None

    @property
    def _unknown(self) -> set[str]:
        return self._settings.unknown | self._set_before_step

    def _known_hazard(self, place: str) -> Hazard | None:
        return next(filter(self._applies, self._stops.at(place)), None)

    def _applies(self, hazard: Hazard) -> bool:
        used = self._agenda.program.variables_used
        return hazard.applies(self._settings.is_template, self._unknown, used)

    def _before_use(self, name: str) -> None:
        if self._is_unknown(name):
            hazard = Hazard(f"reads {name}", variable=name)
            if _thread.get_ident() != self._main_thread:
                self._abandon(hazard)
            self._pause(hazard)
            # This is now a standby, which may know the value or not.
            self._before_use(name)
        elif self._step and not self._is_busy:
            self._note_read(name)

    def _before_overwriting(self, path: str) -> None:
        if self._step and not self._is_busy:
            hazard = Hazard(f"overwrites {path}", is_only_if_shared=False)
            if _thread.get_ident() != self._main_thread:
                self._abandon(hazard, is_lasting=False)
            self._pause(hazard, is_lasting=False)

    def _after_use(self, name: str) -> None:
        if self._is_unknown(name):
            self._abandon(Hazard(f"reads {name}", variable=name))

    def _is_unknown(self, name: str) -> bool:
        is_library = self._is_watching and self._step is not None and not self._is_busy
        return is_library and name in self._unknown

    def _note_read(self, name: str) -> None:
        self.read.add(name)
        if isinstance(self._step, LazyImport):
            self._agenda.read_lazily.add(name)

    def _check_native_reads(self) -> None:
        for name in self.native_reads.take():
            if name in self._unknown:
                self._abandon(Hazard(f"reads {name} from C code", variable=name))
            self._note_read(name)

    def _check_all(self) -> None:
        self._leave_if_abandoned()
        self._is_busy = True
        self.generators.notice_torch()
        self._check_native_reads()
        if self._python_reads.kept():
            gc.collect()
        for name in self._python_reads.kept():
            self._abandon(Hazard(f"keeps a copy of {name}", variable=name))
        is_shared = self._settings.is_template
        hazard = self._resources and self._resources.find(is_shared)
        if not hazard and self._step:
            self._clean_at = _place(self._step)
            hazard = self._resources.find_slowly() if self._resources and is_shared else None
            if is_shared and self._temporary_folders.any_is_left():
                hazard = Hazard("makes a temporary folder")
        if hazard:
            self._abandon(hazard)
        self._check_program_variables()
        self._is_busy = False

    def _check_program_variables(self) -> None:
        """The program's first statements were worked out as if no library changed their variables."""
        first = self._settings.variables
        expected = {name: first.get(name) for name in self._agenda.program.variables_read}
        for name, value in {**expected, **self._set_up.variables}.items():
            if os.environ.get(name) != value:
                self._abandon(Hazard(f"changes {name}, which the program uses", name, is_change=True))

    def _pause(self, hazard: Hazard, is_lasting: bool = True) -> None:
        """Goes no further, for as long as `hazard` is one."""
        step = self._step
        if isinstance(step, LazyImport):
            # Every rank would have to finish an import that it may never make.
            self._abandon(hazard, is_lasting)
        self._check_all()
        self.not_imported[step.module if step else ""] = hazard
        while self._is_watching and self._applies(hazard):
            self._is_busy = True
            self._wait()
            self._is_busy = False
        self.not_imported.clear()

    def _abandon(self, hazard: Hazard, is_lasting: bool = True) -> NoReturn:
        self._leave_if_abandoned()
        self._is_abandoned = self._is_busy = True
        step = self._step
        place = _place(step) if isinstance(step, LazyImport) else self._clean_at
        self._stops.add(place, hazard, is_lasting)
        self._is_busy = False
        raise _Abandoned

    def _leave_if_abandoned(self) -> None:
        """A library may have caught the exception, or it may have been raised in another thread."""
        if self._is_abandoned:
            raise _Abandoned


def _variables() -> dict[bytes, bytes]:
    """A copy that does not count as reading them."""
    copy = dict(vars(os.environ)["_data"])
    # PyTorch sets this to the value that it would use anyway.
    copy.pop(b"TORCHINDUCTOR_CACHE_DIR", None)
    return copy


def _place(step: Import | LazyImport) -> str:
    """The name of the point just before a step. Points within it are named by their modules."""
    return f"lazy import {step.module}" if isinstance(step, LazyImport) else f"import {step.module}"
