"""Makes the program's changes to variables, the path and warning filters ahead of the program."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from .settings import apply
from .steps import AddPath, FilterWarnings, SetUp, SetVariable


class EarlySetUp:
    def __init__(self) -> None:
        self.variables: dict[str, str | None] = {}
        self._variables_before: dict[str, str | None] = {}
        self._paths: list[AddPath] = []
        self._filters: list[FilterWarnings] = []

    def make(self, step: SetUp) -> None:
        if isinstance(step, SetVariable):
            self._variables_before.setdefault(step.name, os.environ.get(step.name))
            self.variables[step.name] = step.value
            apply({step.name: step.value}, os.environ)
        elif isinstance(step, AddPath):
            sys.path.insert(len(sys.path) if step.position is None else step.position, step.entry)
            self._paths.append(step)
        else:
            getattr(warnings, step.function)(*step.args, **step.kwargs)
            self._filters.append(step)

    def leave_to_program(self) -> None:
        """The program makes the same changes itself, and may build on the values that it finds."""
        apply(self._variables_before, os.environ)
        for entry, position in reversed(self._paths):
            # The entry may also have been there before.
            places = [at for at, it in enumerate(sys.path) if it == entry and at >= (position or 0)]
            if places:
                del sys.path[places[-1 if position is None else 0]]
        for function in {step.function for step in self._filters}:
            _skip_once(function, [step for step in self._filters if step.function == function])


def _skip_once(function: str, made: list[FilterWarnings]) -> None:
    """A filter that was added again would move ahead of those that libraries have added since."""
    original = getattr(warnings, function)

    def add_unless_made(*args: Any, **kwargs: Any) -> None:
        step = FilterWarnings(function, args, kwargs)
        if step not in made:
            original(*args, **kwargs)
            return
        made.remove(step)
        if not made:
            setattr(warnings, function, original)

    setattr(warnings, function, add_unless_made)
