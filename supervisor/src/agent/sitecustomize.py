"""Lets the agent see where this process is.

On SIGURG, which nothing else acts on, it writes its stack to a file. If it makes a PyTorch process
group, it also notes that in a file, and serves PyTorch's record of collectives on a socket.
Nothing here may fail the program, and it never imports PyTorch itself.
"""

import faulthandler
import os
import signal
import sys

# Importing `typing` would slow down the start of every Python.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
else:
    Any = object

_FOLDER = os.path.dirname(__file__)
_GROUPS_MODULE = "torch.distributed.distributed_c10d"
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


def _register() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    try:
        dump = os.open(os.path.join(_FOLDER, f"{os.getpid()}.stack"), _APPEND)
        faulthandler.register(signal.SIGURG, dump)
    except OSError:
        pass


class _Recorder:
    """Exists in the one process of a rank that has joined the job's world."""

    def __init__(self, rank: int) -> None:
        import atexit

        self.rank, self.pid, self.generation = rank, os.getpid(), 0
        # Two roles on one host may each have a rank of this number.
        self.path = os.path.join(_FOLDER, f"rank{os.environ.get('LAUNCH_JOB_RANK', rank)}")
        self.native = sys.modules["torch"]._C._distributed_c10d
        os.close(os.open(self.path + ".groups", _APPEND | os.O_EXCL))
        size = os.environ.get("TORCH_FR_BUFFER_SIZE")
        # A release that keeps no record for Gloo may know only the old name.
        if size and not hasattr(self.native, "_dump_fr_trace_json"):
            os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", size)
        self._serve()
        atexit.register(self._leave)

    def _serve(self) -> None:
        import ctypes

        # The server's threads inherit the mask, so they take none of the program's signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # It announces itself on stderr. What other threads write meanwhile is passed on.
            with open(self.path + ".said", "w+b") as said, open(os.dup(2), "wb") as stderr:
                os.dup2(said.fileno(), 2)
                try:
                    server = self.native._WorkerServer(self.path + ".socket")
                    # Its destructor would end the server from a forked child, and wait for
                    # threads that the child does not have.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
                finally:
                    os.dup2(stderr.fileno(), 2)
                    said.seek(0)
                    stderr.writelines(line for line in said if b"WorkerServer" not in line)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def note(self, name: str, first: int, size: int) -> None:
        import json
        import time

        group = {"name": name, "first": first, "size": size, "generation": self.generation}
        with open(self.path + ".groups", "a") as groups:
            groups.write(json.dumps({"pid": self.pid, "ns": time.time_ns(), "id": group}) + "\n")

    def _leave(self) -> None:
        """Leaves Gloo's record behind, and keeps requests away while PyTorch is unloaded."""
        if os.getpid() != self.pid:
            return
        try:
            try:
                with open(self.path + ".last", "wb") as last:
                    last.write(self.native._dump_fr_trace_json())
            finally:
                os.unlink(self.path + ".socket")
        except Exception:
            pass


def _watch_groups(module: Any) -> None:
    """Gloo's record does not say which ranks a group has, so that is noted as each is made."""
    import functools

    original = getattr(module, "_new_process_group_helper", None)
    if original is None:
        return
    recorders: list[_Recorder] = []

    def note(*args: Any, **kwargs: Any) -> None:
        given = sys.modules["inspect"].signature(original).bind(*args, **kwargs).arguments
        name, members = str(given["group_name"]), list(given["global_ranks_in_group"])
        rank, size = given["group_rank"], given["group_size"]
        # A program that the rank starts may have a world of its own.
        world = [os.environ.get("RANK"), os.environ.get("WORLD_SIZE")]
        is_world = not members and world == [str(rank), str(size)]
        if is_world and not recorders:
            recorders.append(_Recorder(rank))
        for recorder in recorders:
            if recorder.pid == os.getpid() and (is_world or recorder.rank in members):
                recorder.generation += is_world
                recorder.note(name, min(members, default=0), size)

    @functools.wraps(original)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        try:
            note(*args, **kwargs)
        except Exception:
            pass
        return original(*args, **kwargs)

    module._new_process_group_helper = new_group


class _ImportWatcher:
    """Calls `_watch_groups` once the program has imported PyTorch's module for groups."""

    def __init__(self) -> None:
        self.is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _GROUPS_MODULE or self.is_searching:
            return None
        from importlib.util import find_spec

        self.is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.is_searching = False
        try:
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                execute(module)
                if module.__name__ == _GROUPS_MODULE:
                    del loader.exec_module
                    _watch_groups(module)

            loader.exec_module = execute_and_watch
        except AttributeError:
            pass
        return spec


def _import_the_original() -> None:
    """Imports the installation's own sitecustomize, which this file hides."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this


_register()
if _GROUPS_MODULE in sys.modules:
    _watch_groups(sys.modules[_GROUPS_MODULE])
else:
    sys.meta_path.insert(0, _ImportWatcher())
_import_the_original()
