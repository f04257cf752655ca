"""What a program does before its own work begins, in a form that can be repeated."""

from __future__ import annotations

import os
from typing import Any, NamedTuple, Union


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]


class SetVariable(NamedTuple):
    name: str
    value: str | None


class AddPath(NamedTuple):
    entry: str
    # Its place in `sys.path`, or `None` for the end.
    position: int | None


class FilterWarnings(NamedTuple):
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


SetUp = Union[SetVariable, AddPath, FilterWarnings]


class Place(NamedTuple):
    module: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"
