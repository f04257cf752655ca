"""Where a module comes from: the standard library, an installed package, or the user."""

from __future__ import annotations

import functools
import os
import re
import stat
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Sequence

STANDARD, INSTALLED, USER = "standard", "installed", "user"

_STANDARD_FOLDER = os.path.dirname(os.path.realpath(os.__file__)) + os.sep
# The agent's temporary folder, which holds its hooks.
_OWN_FOLDER = __file__.rsplit(os.sep, 3)[0] + os.sep
_IMPORTABLE = re.compile(r"(?!__pycache__)\w+|.*\.(py|so|pth|dist-info|egg-info|egg-link|egg)")
_real_folder = functools.lru_cache(maxsize=None)(os.path.realpath)
# Finders that libraries add later may import things, or patch what they find.
_FINDERS = list(sys.meta_path)


def of_path(path: str) -> str:
    """An editable install leads out of `site-packages`, so it counts as the user's."""
    if path.startswith(("<frozen", _OWN_FOLDER)):
        return STANDARD
    if path.startswith("<"):
        return INSTALLED
    folder = _real_folder(os.path.dirname(path)) + os.sep
    if "/site-packages/" in folder or "/dist-packages/" in folder:
        return INSTALLED
    return STANDARD if folder.startswith(_STANDARD_FOLDER) else USER


def of_spec(spec: ModuleSpec) -> str:
    if spec.has_location and spec.origin:
        return of_path(spec.origin)
    kinds = [of_path(os.path.join(it, "")) for it in spec.submodule_search_locations or []]
    return USER if USER in kinds else INSTALLED if kinds else STANDARD


def find(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Finds a top-level module as if `sys.path` were `path`, and runs none of its code."""
    for finder in _FINDERS:
        search = getattr(finder, "find_spec", None)
        spec: ModuleSpec | None = search and search(name, path if finder is PathFinder else None)
        if spec:
            return spec
    return None


def find_within(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    """Finds a module in its package's folders. The package need not have been imported."""
    return PathFinder.find_spec(name.rpartition(".")[2], folders)


def package(name: str) -> str:
    return name.partition(".")[0]


def stamp(path: str) -> object:
    """Changes when a file is written or replaced, or a folder gains or loses something to import."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return sorted(filter(_IMPORTABLE.fullmatch, os.listdir(path)))
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def installation_folders() -> list[str]:
    """Installing, upgrading or removing a package changes one of these."""
    return [it for it in sys.path if it and of_path(os.path.join(it, "")) == INSTALLED]


def loaded_files(known: set[str]) -> list[str]:
    """The files of the loaded modules whose names are not in `known`, which gains them."""
    new = [name for name in list(sys.modules) if name not in known]
    known.update(new)
    files = (attributes(sys.modules.get(name)).get("__file__") for name in new)
    return [file for file in files if isinstance(file, str)]


def attributes(module: object) -> dict[str, object]:
    """What a module holds. Asking a lazy module in the usual way would make it import more."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}
