"""Keyword arguments as options of `launch`."""

from __future__ import annotations

import os
import shlex
from datetime import timedelta
from typing import Any, Mapping, NamedTuple

from ._options import KINDS


class Settings(NamedTuple):
    flags: list[str]
    variables: dict[str, str]
    """No flag turns a switch off that `launch.toml` has turned on, but a variable does."""


def settings(options: Mapping[str, Any]) -> Settings:
    flags, variables = [], {}
    for name, value in options.items():
        if name not in KINDS:
            raise TypeError(_unknown(name))
        if value is None:
            continue
        flag, kind = "--" + name.replace("_", "-"), KINDS[name]
        if kind != "switch":
            flags += [f"{flag}={text}" for text in _values(name, kind, value)]
        elif not isinstance(value, int):
            raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
        elif value:
            flags += [flag] * value
        else:
            variables[f"LAUNCH_{name.upper()}"] = "false"
    return Settings(flags, variables)


def word(name: str, value: object) -> str:
    """`value` as one argument. `name` says where it was given."""
    if isinstance(value, (str, bytes, os.PathLike)):
        text = os.fsdecode(value)
    elif isinstance(value, timedelta):
        text = f"{value.total_seconds():f}"
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        text = str(value)
    else:
        raise TypeError(f"{name} takes text, a path or a number, not {type(value).__name__}")
    if "\0" in text:
        raise ValueError(f"{name} cannot hold a null character")
    return text


def _values(name: str, kind: str, value: object) -> list[str]:
    """The value of each time that the option is given."""
    if kind == "variables":
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} takes a dict of variables, not {type(value).__name__}")
        if any("=" in word(name, key) for key in value):
            raise ValueError(f"the name of a variable in {name} cannot hold '='")
        return [f"{word(name, key)}={word(name, text)}" for key, text in value.items()]
    if kind == "one" or not isinstance(value, (list, tuple, range)):
        return [word(name, value)]
    words = [word(name, item) for item in value]
    if kind == "words":
        return [shlex.join(words)]
    if kind in ("list", "range"):
        return [("," if kind == "list" else ":").join(words)]
    return words


def _unknown(name: str) -> str:
    import difflib

    near = difflib.get_close_matches(name, KINDS, 1)
    hint = f"did you mean {near[0]}?" if near else "the function's own go in kwargs={...}"
    return f"launch has no option {name!r}\nhint: {hint}"
