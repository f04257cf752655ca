"""One process of the `launch` binary: its events, its output and its end."""

from __future__ import annotations

import codecs
import contextlib
import contextvars
import json
import math
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import IO, Any, Callable, Iterable, Mapping, Sequence

from . import _binary
from ._errors import error_of, job_error

Event = Mapping[str, Any]
# Takes the next text of a stream. Empty text is its end.
Sink = Callable[[str], None]

# A signal that reaches another thread does not end the main thread's wait.
WAKE_INTERVAL = 0.1

# `launch` stops its job when nothing can read the events. A fork of this process, such as a worker
# of a pool, must therefore not keep those pipes open.
_spawning = threading.Lock()
_event_pipes: set[int] = set()


def _after_fork() -> None:
    while _event_pipes:
        os.close(_event_pipes.pop())
    _spawning.release()


os.register_at_fork(before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_after_fork)


class Process:
    """A thread reads what the process writes, until it has exited."""

    def __init__(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        *,
        call: tuple[IO[bytes], IO[bytes]] | None = None,
        sinks: tuple[Sink | None, Sink | None] | None = None,
        has_stdin: bool = False,
        has_own_session: bool = False,
        on_exit: Callable[[], None] = lambda: None,
    ) -> None:
        """`call` is the file of a call's input and that for its results.

        A process in a session of its own does not get the interrupts of this one's terminal or notebook.
        """
        self.events: dict[str, Event] = {}
        """The latest of each kind."""
        self._changed = threading.Condition()
        self._has_exited = False
        self._has_own_session = has_own_session
        sinks = sinks or (sink_for(sys.stdout, sys.__stdout__), sink_for(sys.stderr, sys.__stderr__))
        with temporary_file([b"\0".join(map(os.fsencode, arguments))]) as command_line, _spawning:
            files = [file.fileno() for file in (command_line, *(call or ()))]
            command = [_binary.find(), "--run-for-python", sys.executable, *map(str, files)]
            events, their_events = os.pipe()
            try:
                self._child = subprocess.Popen(
                    command,
                    stdin=None if has_stdin else subprocess.DEVNULL,
                    stdout=subprocess.PIPE if sinks[0] else None,
                    stderr=subprocess.PIPE if sinks[1] else None,
                    env={**os.environ, **variables, "LAUNCH_EVENTS_FD": str(their_events)},
                    pass_fds=[*files, their_events],
                    start_new_session=has_own_session,
                )
            except BaseException:
                os.close(events)
                raise
            finally:
                os.close(their_events)
            _event_pipes.add(events)
        # A notebook tells from the context which cell a thread's output belongs to.
        read = contextvars.copy_context().run
        threading.Thread(target=read, args=(self._read, events, sinks, on_exit), daemon=True).start()

    def has_exited(self) -> bool:
        return self._has_exited

    def ending(self) -> Event:
        """The `end` or `error` event of a process that has exited, or what stands in for one."""
        code = self._child.returncode
        message = f"launch was killed by signal {-code}" if code < 0 else ""
        silent = {"exit_code": 128 - code if code < 0 else code, "message": message}
        return self.events.get("end") or self.events.get("error") or silent

    def wait(self, deadline: float = math.inf, *, event: str | None = None) -> bool:
        """Waits for the exit or for `event`, and says whether it has come. An interrupt stops the job."""
        try:
            return self._wait(deadline, event)
        except BaseException:
            stop_all([self])
            raise

    def _wait(self, deadline: float = math.inf, event: str | None = None) -> bool:
        with self._changed:
            while not (self._has_exited or event in self.events):
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                self._changed.wait(min(left, WAKE_INTERVAL))
        return True

    def _signal(self, number: int) -> None:
        # A job that is about to detach is run by a child of the process, in the same group.
        send = os.killpg if self._has_own_session else os.kill
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                send(self._child.pid, number)

    def _read(self, events: int, sinks: tuple[Sink | None, Sink | None], on_exit: Callable[[], None]) -> None:
        try:
            with self._child:
                streams = zip((self._child.stdout, self._child.stderr), sinks)
                outputs = {pipe.fileno(): sink for pipe, sink in streams if pipe and sink}
                _pump({events: by_lines(self._on_events), **outputs})
        finally:
            with _spawning:
                _event_pipes.remove(events)
                os.close(events)
            with self._changed:
                self._has_exited = True
                self._changed.notify_all()
            on_exit()

    def _on_events(self, lines: str) -> None:
        # The last line is cut short if the process was killed while it wrote.
        events = [json.loads(line) for line in lines.split("\n")[:-1]]
        with self._changed:
            self.events.update((event["event"], event) for event in events)
            self._changed.notify_all()


def stop_all(processes: Iterable[Process]) -> None:
    """Returns when no rank is left. An interrupt during the grace period kills them."""
    processes = list(processes)
    try:
        for process in processes:
            process._signal(signal.SIGTERM)
        for process in processes:
            process._wait()
    except KeyboardInterrupt:
        # It takes the second SIGINT, and `launch` may have had none so far.
        while processes := [process for process in processes if not process.has_exited()]:
            for process in processes:
                process._signal(signal.SIGINT)
            processes[0]._wait(time.monotonic() + WAKE_INTERVAL)
        raise


def output_of(
    arguments: Sequence[str], variables: Mapping[str, str], call: tuple[IO[bytes], IO[bytes]] | None = None
) -> str:
    """Runs a command that must succeed, and gives its stdout."""
    output: list[str] = []
    process = Process(arguments, variables, call=call, sinks=(output.append, sink_for(sys.stderr, sys.__stderr__)))
    process.wait()
    if process.ending()["exit_code"] != 0:
        raise error_of(process.ending())
    return "".join(output)


def temporary_file(chunks: Iterable[bytes | memoryview] = ()) -> IO[bytes]:
    """It has no name, so nothing is left however this process ends."""
    with contextlib.ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            file.writelines(chunks)
            file.seek(0)
        except OSError as error:
            raise job_error(
                f"cannot write a temporary file: {error}", "check `ulimit -n`, and the room in TMPDIR"
            ) from None
        on_failure.pop_all()
    return file


def sink_for(stream: IO[str] | None, original: IO[str] | None) -> Sink | None:
    """None if `launch` can write to the stream's descriptor itself, and so can tell a terminal."""
    if stream is None:
        return lambda _: None
    if stream is not original:
        return lambda text: write(stream, text)
    write(stream, "")
    return None


def write(stream: IO[str], text: str) -> None:
    # The job's output must be read even if the stream has been closed.
    with contextlib.suppress(OSError, ValueError):
        stream.write(text)
        stream.flush()


def by_lines(sink: Sink) -> Sink:
    """Gives `sink` whole lines, and whole updates of a progress bar."""
    unfinished: list[str] = []

    def add(text: str) -> None:
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if end or not text:
            sink("".join(unfinished) + text[:end])
            unfinished.clear()
        unfinished.append(text[end:])

    return add


def _pump(sinks: Mapping[int, Sink]) -> None:
    """Reads each descriptor to its end."""
    with selectors.PollSelector() as selector:
        for descriptor in sinks:
            selector.register(descriptor, selectors.EVENT_READ, codecs.getincrementaldecoder("utf-8")("replace"))
        while selector.get_map():
            for key, _ in selector.select():
                data = os.read(key.fd, 1 << 16)
                if text := key.data.decode(data, not data):
                    sinks[key.fd](text)
                if not data:
                    sinks[key.fd]("")
                    selector.unregister(key.fd)
