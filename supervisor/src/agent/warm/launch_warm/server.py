"""Imports what it can, answers the agent's requests, and in the end becomes a rank.

| Request | Answer |
|-|-|
| `check` | Whether this process can serve ranks whose variables differ in the given names |
| `fork` | Makes a process for each attached socket. They are the agent's children |
| `load` | Makes this process one rank's standby, and gives its id |
| `run` | Makes this process that rank, with the attached streams, and gives its id |
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import site
import sys
import traceback
from typing import Any, NoReturn

from . import agenda, lazy, origins, process
from .cache import Cache
from .channel import Channel
from .hazards import Attributes
from .loader import Loader
from .python_reads import set_arguments
from .settings import Settings, apply, optional_text, text
from .steps import Import, Place
from .stops import Stops

# How often a waiting process looks whether the ranks have recorded more imports.
POLL_INTERVAL = 1.0
# A standby leaves the CPUs to the ranks for this long, while they start.
STANDBY_DELAY = 5.0
MOST_TRIES = 12
# A scheduler sends these to every process of a job. This one ends when the agent closes its socket.
HELD_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


class Server:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._channel = Channel(os.dup(0))
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._output = process.HeldOutput(settings.folder)
        program = " ".join(settings.words[:2]) if settings.words[0] == "-m" else settings.words[0]
        self._cache = Cache(program, settings.folder)
        self._stops = Stops(self._cache, settings.carried.get("stops", {}))
        self._notes: list[str] = settings.carried.get("notes", [])
        self._tries: int = settings.carried.get("tries", 0)
        self._request: dict[str, Any] | None = None
        self._is_checked = False
        self._is_within_import = True
        # It waits to be made a rank or a standby, and imports nothing until then.
        self._is_unassigned = not settings.is_template and not settings.carried.get("is_standby")
        self._attributes: Attributes | None = None

    def run(self) -> None:
        """Returns only in a rank."""
        try:
            self._load()
        except (EOFError, ConnectionError):
            self._exit()
        except Exception as error:
            self._give_up(f"importing early has failed: {error!r}")
        try:
            self._finish()
        except Exception:
            self._settings.start_cold()

    def _load(self) -> None:
        settings = self._settings
        self._agenda = agenda.Agenda(settings, self._cache)
        self._loader = Loader(
            settings, self._agenda, self._stops, self._output, self._serve, self._start_again
        )
        self._check_start()
        self._first_path_entry = agenda.first_path_entry(settings)
        self._loader.start_watching()
        self._import_customisations()
        sys.path[:0] = self._first_path_entry
        if settings.words[0] != "-m":
            sys.modules["__main__"].__file__ = agenda.script_path(settings)
        if self._is_unassigned and self._request is None:
            self._serve()
        while self._request is None:
            step = self._agenda.next()
            self._is_within_import = step is not None
            if step is None:
                self._serve()
            else:
                self._attributes = None
                self._loader.take(step)

    def _check_start(self) -> None:
        hidden = self._agenda.first_hidden_module(set(sys.modules))
        if hidden:
            self._give_up(f"a file of the program's hides the standard module {hidden}")
        if self._tries > MOST_TRIES:
            self._give_up("too many of the imports cannot be made early")
        if self._settings.is_template and not self._loader.native_reads.works():
            self._give_up("this system does not show which variables C code reads", can_wait=True)

    def _import_customisations(self) -> None:
        """Python would import these now, but for the hook."""
        names = ["sitecustomize", "usercustomize"] if site.ENABLE_USER_SITE else ["sitecustomize"]
        for name in filter(lambda name: origins.find(name, sys.path), names):
            step = Import(name, ())
            self._agenda.program.places[step] = Place("site", site.__file__, 1)
            self._loader.take(step)
            if self._request is not None and name not in sys.modules:
                self._settings.start_cold()

    def _serve(self) -> None:
        """Returns when there is more to import, or when this process has become a rank."""
        self._output.collect()
        self._agenda.note_loaded_files()
        self._attributes = self._attributes or Attributes()
        self._tries = 0
        signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
        try:
            while not self._answer_next():
                pass
        except (EOFError, ConnectionError):
            self._exit()
        except agenda.OutOfDate as reason:
            self._notes.append(f"importing again, since {reason}")
            self._start_again()
        except Exception as error:
            # A library must not see this: it may be in the middle of its import.
            self._give_up(f"importing early has failed: {error!r}")
        self._release_signals()

    def _answer_next(self) -> bool:
        """Says whether to stop serving."""
        can_import = not self._is_within_import and not self._is_unassigned
        if not self._channel.has_message(POLL_INTERVAL if can_import else None):
            if self._agenda.has_news():
                self._agenda.read_lazy_imports()
            return self._agenda.has_more()
        request, descriptors = self._channel.receive()
        if request["kind"] == "check":
            return self._check(request)
        if request["kind"] == "fork":
            self._fork(descriptors)
            return False
        if request["kind"] == "load":
            return self._become_standby(request)
        self._become_rank(request, descriptors)
        return True

    def _check(self, request: dict[str, Any]) -> bool:
        # The agent asks again, so that no request is lost if this process has to start again.
        if not self._is_checked:
            self._is_checked = True
            self._channel.send(again=True)
            self._agenda.check()
            return not self._is_within_import and self._agenda.has_more()
        self._is_checked = False
        loader, read = self._loader, self._loader.read | self._agenda.program.variables_used
        is_watched = self._settings.unknown.__contains__
        conflicts = [
            name
            for name in request["names"]
            if name in read or not (loader.native_reads.covers(name) or is_watched(name))
        ]
        is_partial = any(it.is_only_if_shared for it in loader.not_imported.values()) or (
            self._agenda.program.needs_unknown_variable and bool(self._agenda.left_out())
        )
        notes, self._notes = self._notes + self._describe(), []
        self._channel.send(
            conflicts=conflicts, is_partial=is_partial, has_torch=_has_torch(), notes=notes
        )
        return False

    def _describe(self) -> list[str]:
        imported = [it for it in dict.fromkeys(self._loader.imported) if "customize" not in it]
        where = "once for all ranks" if self._settings.is_template else "ahead for each rank"
        notes = [f"imported {where}: {', '.join(imported)}"] if imported else []
        for module, hazard in self._loader.not_imported.items():
            notes.append(f"each rank finishes importing {module} itself, since that {hazard.what}")
        for module in self._agenda.left_out():
            notes.append(f"{module} is not imported early: it {self._agenda.objection(module)}")
        if self._settings.is_template and not notes:
            end = self._agenda.program.end
            where = f"before the code at {end}" if end else "at its top level"
            return [f"nothing is imported early: the program imports no installed library {where}"]
        return notes

    def _fork(self, sockets: list[int]) -> None:
        self._loader.generators.before_fork()
        # This parent exits at once, so that the agent adopts the ranks and learns how they exit.
        parent = os.fork()
        if parent == 0:
            with contextlib.suppress(OSError):
                while sockets:
                    own = sockets.pop()
                    if os.fork() == 0:
                        return self._after_fork(own, sockets)
                    os.close(own)
            os._exit(0)
        for socket in sockets:
            os.close(socket)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(parent, 0)
        self._channel.send()

    def _after_fork(self, own: int, others: list[int]) -> None:
        self._settings.is_template = False
        for socket in others:
            os.close(socket)
        self._channel.close()
        self._channel = Channel(own)
        os.setpgid(0, 0)
        # A collection would write to every object, and so copy the memory that the ranks share.
        gc.freeze()
        self._loader.generators.after_fork()
        process.leave_temporary_folders()
        process.renew_thread_id()
        self._is_unassigned = True

    def _set_up(self, request: dict[str, Any]) -> None:
        changes = {text(name): optional_text(value) for name, value in request["changes"]}
        for name, value in changes.items():
            self._loader.native_reads.replace(name, value or "")
        apply(changes, self._settings.variables)
        apply(changes, os.environ)
        words = [text(word) for word in request["words"]]
        # If they are the same, a library may have changed `sys.argv` as it would in a cold rank.
        if words and words != self._settings.words:
            self._settings.words = words
            set_arguments(self._settings.words[2 if self._settings.words[0] == "-m" else 1 :])
        process.bind(request["cpus"], request["memory_nodes"], request["set_mempolicy"])
        if self._settings.is_linux:
            process.tie_to_agent(self._settings.agent)

    def _become_standby(self, request: dict[str, Any]) -> bool:
        self._set_up(request)
        self._settings.unknown = set(request["unknown"])
        self._settings.carried["is_standby"], self._is_unassigned = True, False
        self._output.renew()
        self._loader.imported.clear()
        self._loader.note_own_resources()
        self._loader.spare_the_running_rank()
        self._channel.send(pid=os.getpid())
        if self._channel.has_message(STANDBY_DELAY):
            return False
        self._agenda.look_again()
        self._attributes = None
        return True

    def _become_rank(self, request: dict[str, Any], streams: list[int]) -> None:
        self._loader.stop_watching()
        self._set_up(request)
        process.take_streams(streams)
        # Once the agent has its answer, a signal is meant for the rank.
        self._release_signals()
        self._channel.send(pid=os.getpid())
        self._channel.close()
        self._request = request
        if request["code"] is not None:
            _run_helper([text(word) for word in request["code"]])
        self._output.print()

    def _finish(self) -> None:
        """Leaves the interpreter as the program expects to find it."""
        settings = self._settings
        sys.argv = list(sys.argv)
        if self._request and self._request["records"] and self._attributes:
            self._attributes.accept("random", "sys", "tempfile")
            now = dict(os.environ), list(sys.path), os.getcwd(), lazy.finders()
            expected = lazy.Surroundings(*now, self._attributes)
            sys.meta_path.insert(0, lazy.Recorder(self._cache, settings.first_words, expected))
        self._loader.finish()
        for entry in filter(sys.path.__contains__, self._first_path_entry):
            sys.path.remove(entry)
        vars(sys.modules["__main__"]).pop("__file__", None)
        if settings.is_linux:
            process.show([sys.executable, *settings.options, *settings.words], settings.variables)
        if settings.stack_hook:
            process.run_hook(settings.stack_hook)

    def _release_signals(self) -> None:
        for number in signal.sigpending() & HELD_SIGNALS:
            signal.sigwait([number])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)

    def _start_again(self) -> NoReturn:
        self._release_signals()
        os.dup2(self._channel.fileno(), 0)
        if self._settings.is_linux:
            process.end_children()
        process.close_on_exec()
        process.remove_temporary_folders()
        carried = {"stops": self._stops.carried, "notes": self._notes, "tries": self._tries + 1}
        self._settings.start_again({**self._settings.carried, **carried})

    def _give_up(self, reason: str, can_wait: bool = False) -> NoReturn:
        """`can_wait` says that a process of each rank's own would still work."""
        if self._request is not None:
            self._settings.start_cold()
        with contextlib.suppress(EOFError, OSError):
            self._channel.receive()
            self._channel.send(refusal=reason, can_wait=can_wait)
        self._exit()

    def _exit(self) -> NoReturn:
        process.remove_temporary_folders()
        os._exit(0)


def _has_torch() -> bool:
    spec = origins.attributes(sys.modules.get("torch")).get("__spec__")
    return spec is not None and not getattr(spec, "_initializing", False)


def _run_helper(words: list[str]) -> NoReturn:
    """Runs what follows `python -c`, for a helper of the agent's own."""
    sys.argv = ["-c", *words[1:]]
    try:
        exec(words[0], {"__name__": "__main__"})
    except SystemExit as stop:
        print(stop.code, file=sys.stderr, flush=True)
    except BaseException:
        traceback.print_exc()
    os._exit(1)
