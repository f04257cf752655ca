"""Judges the calls in the user's code by what their names stand for."""

from __future__ import annotations

import ast
import re
from typing import Any, Callable, NamedTuple

from . import origins

# These only make a value, print one, or end the program.
_HARMLESS = re.compile(
    r"builtins\.(bool|dict|float|frozenset|int|len|list|max|min|object|print|range|set|str|tuple)"
    r"|builtins\.\w+Error|collections\.\w+|dataclasses\.field|enum\.auto|functools\.partial"
    r"|logging\.getLogger|os\.(cpu_count|environ\.get|getcwd|getenv|getpid|path\.\w+)|pathlib\.Path"
    r"|re\.compile|sys\.exit|time\.(monotonic|perf_counter|time)|typing(_extensions)?\.\w+"
    r"|(accelerate|datasets|diffusers|transformers)\.(\w+\.)*get_logger|pydantic\.Field|torch\.device"
)


class Scope(NamedTuple):
    """What is known of the names in one of the user's files, functions or classes."""

    path: str
    package: str
    # The names whose values have been worked out.
    values: dict[str, Any]
    # What each name stands for, such as `torch.nn` for `nn`. Empty if that is not known.
    full_names: dict[str, str]

    def inner(self) -> Scope:
        return self._replace(values=dict(self.values), full_names=dict(self.full_names))

    def bind(self, name: str, full_name: str = "", value: object = None) -> None:
        self.full_names[name] = full_name
        if value is None:
            self.values.pop(name, None)
        else:
            self.values[name] = value

    def full_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Name):
            return self.full_names.get(node.id, f"builtins.{node.id}")
        owner = self.full_name(node.value) if isinstance(node, ast.Attribute) else ""
        return f"{owner}.{getattr(node, 'attr', '')}" if owner else ""

    def doubtful_calls(self, node: ast.AST) -> list[str]:
        """The full names of what `node` calls, without those that are known to be harmless."""
        names = (self.full_name(it.func) for it in ast.walk(node) if isinstance(it, ast.Call))
        return [name for name in names if not _HARMLESS.fullmatch(name)]


class Definitions:
    """The user's functions and classes, by their full names."""

    def __init__(self, is_installed: Callable[[str], bool]) -> None:
        self._is_installed = is_installed
        self.by_name: dict[str, tuple[ast.stmt, Scope]] = {}

    def may_call_a_library(self, node: ast.AST, scope: Scope) -> bool:
        """Such a call may store a setting inside the library, where nothing else can see it."""
        pending, seen = scope.doubtful_calls(node), set()
        while pending:
            name = pending.pop()
            if name in self.by_name and name not in seen:
                seen.add(name)
                definition, its_scope = self.by_name[name]
                if any(isinstance(it, (ast.Import, ast.ImportFrom)) for it in ast.walk(definition)):
                    return True
                pending += its_scope.doubtful_calls(definition)
            elif name and self._is_installed(origins.package(name)):
                return True
        return False
