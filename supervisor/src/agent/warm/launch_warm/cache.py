"""What is remembered about a program from one run to the next.

Hosts may share the folder, so each file is replaced whole. One that cannot be read counts as empty.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import time
from typing import Any, Iterable

from . import origins

VERSION = 1
KEPT_SECONDS = 90 * 24 * 3600


class Cache:
    def __init__(self, program: str, fallback_folder: str) -> None:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        base = os.path.abspath(os.path.join(base, "launch"))
        self._folder = os.path.join(base, "warm")
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
        if not os.access(self._folder, os.W_OK):
            self._folder = fallback_folder
        # `--sync` gives each job a new working directory there.
        cwd = "" if os.getcwd().startswith(base + os.sep) else os.getcwd()
        self._key = digest([sys.executable, cwd, program])
        # What one version of a library does says nothing about the next.
        stamps = (str(origins.stamp(folder)) for folder in origins.installation_folders())
        self._installation = [VERSION, digest([sys.version, *stamps])]

    def path(self, part: str) -> str:
        return os.path.join(self._folder, f"{self._key}.{part}.json")

    def read(self, part: str) -> dict[str, Any]:
        try:
            with open(self.path(part), "rb") as file:
                stored = json.load(file)
            return dict(stored["contents"]) if stored["installation"] == self._installation else {}
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def write(self, part: str, contents: dict[str, Any]) -> None:
        path = self.path(part)
        partial = f"{path}.{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            if not os.path.exists(path):
                self._remove_old_files()
            with open(partial, "w") as file:
                json.dump({"installation": self._installation, "contents": contents}, file)
            os.replace(partial, path)

    def _remove_old_files(self) -> None:
        for entry in list(os.scandir(self._folder)):
            if ".json" in entry.name and time.time() - entry.stat().st_mtime > KEPT_SECONDS:
                os.remove(entry.path)


def digest(words: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(words)).encode()).hexdigest()[:32]


def file_digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()[:32]
    except OSError:
        return ""
