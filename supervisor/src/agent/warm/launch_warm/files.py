"""Files that libraries make or overwrite while they are imported."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from typing import Any, Callable

# The audit events that destroy a file's contents, and which of their arguments is its path.
_DESTROYING = {"open": 0, "os.remove": 0, "os.rename": 1, "os.truncate": 0, "shutil.rmtree": 0}
_WATCHED = {*_DESTROYING, "os.mkdir"}


def watch_overwriting(before_overwriting: Callable[[str], None]) -> Callable[[], None]:
    """Reports each file that Python code is about to overwrite or remove, unless it made that file.

    Gives the function that ends this. Python cannot remove an audit hook, so it then does nothing.
    """
    watched, made = set(_WATCHED), set()

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in watched or (event == "open" and not arguments[2] & (os.O_CREAT | os.O_TRUNC)):
            return
        path = arguments[_DESTROYING.get(event, 0)]
        if isinstance(path, int):
            return
        path = os.path.abspath(os.fsdecode(path))
        if not os.path.lexists(path):
            made.add(path)
        elif event in _DESTROYING and (event != "open" or arguments[2] & os.O_TRUNC):
            is_own = "__pycache__" in path or made & {path, os.path.dirname(path)}
            if not is_own and (os.path.isfile(path) or os.path.isdir(path)):
                before_overwriting(path)

    sys.addaudithook(hook)
    return watched.clear


class TemporaryFolders:
    """Those made with `mkdtemp`. A library often has them removed when its process exits."""

    def __init__(self) -> None:
        self._original = tempfile.mkdtemp
        self._made: list[str] = []

    def start(self) -> None:
        def mkdtemp(*args: Any, **kwargs: Any) -> Any:
            path = self._original(*args, **kwargs)
            # A `TemporaryDirectory` can be shared, since its removal can be left to the template.
            if sys._getframe(1).f_globals is not vars(tempfile):
                self._made.append(os.path.abspath(path))
            return path

        tempfile.mkdtemp = mkdtemp

    def stop(self) -> None:
        tempfile.mkdtemp = self._original

    def any_is_left(self) -> bool:
        return any(map(os.path.isdir, self._made))

    def remove(self) -> None:
        for path in self._made:
            with contextlib.suppress(OSError):
                shutil.rmtree(path)
