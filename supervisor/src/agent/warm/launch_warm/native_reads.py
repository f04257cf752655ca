"""Finds out which environment variables C code reads while a library is imported. Linux only."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import sys

_PAGE = mmap.PAGESIZE
_MAP_FIXED = 0x10
_PAGEMAP_ENTRY = 8
# No library asks for this one, so it is read only along with all the others.
_DECOY = "LAUNCH_WARM_DECOY"
# OpenMP copies all the variables, and then looks for its own.
_OF_THREADS = re.compile(r"OMP_|GOMP_|KMP_|MKL_|.*_THREADS$")


class NativeReads:
    """Tells afterwards which of some variables have been read.

    Each `NAME=` is put at the end of a page, and its value on the next one, which is mapped but
    not loaded. `getenv` compares only names, so the kernel loads that page when the value is read.
    """

    def __init__(self, names: list[str], folder: str) -> None:
        self._folder = folder
        self._pages: dict[str, int] = {}
        self._libc = ctypes.CDLL(None)
        if names:
            try:
                self._place([name for name in names if name in os.environ])
                self._try_out()
            except (OSError, ValueError):
                self._pages.clear()

    def covers(self, name: str) -> bool:
        return name in self._pages

    def works(self) -> bool:
        return bool(self._pages)

    def take(self) -> list[str]:
        """The variables that have been read since the last call, other than by copying them all."""
        if not self._pages:
            return []
        first = min(self._pages.values())
        size = ((max(self._pages.values()) - first) // _PAGE + 1) * _PAGEMAP_ENTRY
        descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            entries = os.pread(descriptor, size, first // _PAGE * _PAGEMAP_ENTRY)
        finally:
            os.close(descriptor)
        # The top bit of an entry says that its page is loaded.
        top_bytes = entries[_PAGEMAP_ENTRY - 1 if sys.byteorder == "little" else 0 :: _PAGEMAP_ENTRY]
        if max(top_bytes, default=0) < 0x80:
            return []
        read = [name for name, at in self._pages.items() if top_bytes[(at - first) // _PAGE] >> 7]
        for name in read:
            self._libc.madvise(ctypes.c_void_p(self._pages[name]), _PAGE, mmap.MADV_DONTNEED)
        return [name for name in read if _DECOY not in read or _OF_THREADS.match(name)]

    def stop(self) -> None:
        os.unsetenv(_DECOY)

    def replace(self, name: str, value: str) -> None:
        """Gives the new value to C code that has kept a pointer, and stops covering the variable."""
        if name in self._pages:
            data = os.fsencode(value)[: _PAGE - 1] + b"\0"
            ctypes.memmove(self._pages.pop(name), data, len(data))

    def _place(self, names: list[str]) -> None:
        entries = {it: (os.fsencode(it) + b"=", os.fsencode(os.environ[it])) for it in names}
        entries[_DECOY] = os.fsencode(_DECOY) + b"=", b""
        entries = {name: it for name, it in entries.items() if max(map(len, it)) < _PAGE}
        start = self._map(None, 2 * _PAGE * len(entries), mmap.MAP_ANONYMOUS, -1)
        for number, (name, (prefix, value)) in enumerate(entries.items()):
            page = start + (2 * number + 1) * _PAGE
            path = os.path.join(self._folder, f"{os.getpid()}.variable")
            with open(path, "w+b", buffering=0) as file:
                os.remove(path)
                file.write(value + b"\0")
                self._map(page, _PAGE, _MAP_FIXED, file.fileno())
            ctypes.memmove(page - len(prefix), prefix, len(prefix))
            self._libc.putenv(ctypes.c_void_p(page - len(prefix)))
            self._pages[name] = page

    def _map(self, address: int | None, size: int, flags: int, descriptor: int) -> int:
        call = self._libc.mmap
        call.restype = ctypes.c_ssize_t
        call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        access = mmap.PROT_READ | mmap.PROT_WRITE
        mapped: int = call(address, size, access, mmap.MAP_PRIVATE | flags, descriptor, 0)
        if mapped == -1:
            raise OSError("cannot map a page")
        return mapped

    def _try_out(self) -> None:
        """Some sandboxes do not show which pages are loaded."""
        self.take()
        name = min(set(self._pages) - {_DECOY})
        self._libc.getenv.restype = ctypes.c_char_p
        self._libc.getenv(os.fsencode(name))
        if self.take() != [name]:
            raise OSError("reads cannot be seen")
