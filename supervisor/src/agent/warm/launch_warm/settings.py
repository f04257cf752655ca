"""What the agent tells an interpreter when it starts it, and starting that interpreter again."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, NoReturn

VARIABLE = "LAUNCH_WARM"


def text(wire: str) -> str:
    """A name, a value or an argument. The agent sends each of its bytes as one character."""
    return os.fsdecode(wire.encode("latin-1"))


def optional_text(wire: str | None) -> str | None:
    return None if wire is None else text(wire)


def apply(changes: dict[str, str | None], variables: Any) -> None:
    for name, value in changes.items():
        if value is None:
            variables.pop(name, None)
        else:
            variables[name] = value


class Settings:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        # The interpreter's own options, and then the script or `-m` with the arguments.
        self.options: list[str] = [text(it) for it in fields["options"]]
        self.words: list[str] = [text(it) for it in fields["words"]]
        # Those of the host's first rank, by which the program's runs are told apart.
        self.first_words: list[str] = fields["first_words"]
        # Several ranks will be forked from this process.
        self.is_template: bool = fields["is_template"]
        # The variables that `launch` sets for each rank, and those whose values are not known yet.
        self.rank_variables: list[str] = fields["rank_variables"]
        self.unknown: set[str] = set(fields["unknown"])
        self.is_linux: bool = fields["is_linux"]
        self.agent: int = fields["agent"]
        self.folder = text(fields["folder"])
        self.stack_hook = optional_text(fields["stack_hook"])
        # What this process has found out before it started again.
        self.carried: dict[str, Any] = fields.get("carried", {})
        # A library may change it.
        self.cwd = os.getcwd()
        self._hook_path = os.environ["PYTHONPATH"]
        self._locale = optional_text(fields["locale"])
        # The variables as a cold rank has them on its program's first line.
        self.variables = dict(os.environ)
        apply({"PYTHONPATH": self._hook_path.partition(":")[2] or None}, self.variables)

    def start_again(self, carried: dict[str, Any]) -> NoReturn:
        self._fields.update(
            options=[os.fsencode(it).decode("latin-1") for it in self.options],
            words=[os.fsencode(it).decode("latin-1") for it in self.words],
            is_template=self.is_template,
            unknown=sorted(self.unknown),
            is_probe=False,
            carried=carried,
        )
        self._execute({VARIABLE: json.dumps(self._fields), "PYTHONPATH": self._hook_path})

    def start_cold(self) -> NoReturn:
        self._execute({})

    def _execute(self, more: dict[str, str]) -> NoReturn:
        variables = {**self.variables, **more}
        # Python sets this in the C locale, and would choose other encodings if it found it set.
        apply({"LC_CTYPE": self._locale}, variables)
        os.chdir(self.cwd)
        os.execve(sys.executable, [sys.executable, *self.options, *self.words], variables)


def take() -> Settings:
    """Reads the settings, and leaves no sign of them in the variables or in `sys.path`."""
    fields = json.loads(os.environ.pop(VARIABLE))
    settings = Settings(fields)
    # The agent first runs `python -c pass`, so that a Python which ignores the hook does no harm.
    if fields["is_probe"]:
        # A wrapper may have added options.
        settings.options = getattr(sys, "orig_argv", ["", *settings.options, "", ""])[1:-2]
        settings.start_again({})
    apply({"PYTHONPATH": settings.variables.get("PYTHONPATH")}, os.environ)
    hooks = [settings.folder, os.path.dirname(settings.stack_hook or settings.folder)]
    sys.path[:] = [entry for entry in sys.path if entry not in hooks]
    return settings
