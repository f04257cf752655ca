"""Reads the user's program, and lists the imports that it begins with. None of it is run.

The list ends at the first statement that could change what a later import does, unless that
statement can be worked out and repeated, as setting a variable to a constant can.
"""

from __future__ import annotations

import ast
import os
import re
import warnings
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from . import origins, pretend

# Calls that only make a value, by the last part of their name.
_HARMLESS_CALLS = re.compile(
    r"getLogger|get_logger|TypeVar|NewType|ParamSpec|namedtuple|compile|partial|defaultdict"
    r"|OrderedDict|Path|get|getenv|join|dict|list|set|frozenset|tuple|object|range|int|float|str"
    r"|time|perf_counter|monotonic"
)
_SETS_VARIABLE = re.compile(
    rb"""environ\[\s*["'](\w+)["']\s*\]\s*\+?=[^=]|(?:setdefault|putenv)\(\s*["'](\w+)"""
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]


class SetVariable(NamedTuple):
    name: str
    value: str | None


class AddPath(NamedTuple):
    entry: str
    is_first: bool


class FilterWarnings(NamedTuple):
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Place(NamedTuple):
    module: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class _File(NamedTuple):
    path: str
    package: str
    # The names whose values are known, and the functions that it defines.
    names: dict[str, Any]
    functions: dict[str, ast.FunctionDef]


class Program:
    def __init__(self, variables: dict[str, str], unknown: set[str], path: list[str]) -> None:
        self.steps: list[Import | SetVariable | AddPath | FilterWarnings] = []
        # Where each import is first made, so that its warnings name the same place.
        self.places: dict[Import, Place] = {}
        # The modules that come after code which is there for its effect, and where that code is.
        self.late: dict[str, Place] = {}
        # The variables that the user's files set anywhere.
        self.sets: set[str] = set()
        self.stamps: dict[str, object] = {}
        self._world = pretend.Surroundings(variables, unknown, path)
        self._is_listing = True
        self._effect: Place | None = None
        self._seen: set[str] = set()

    @property
    def variables_used(self) -> set[str]:
        return self._world.environ.used

    @property
    def needs_unknown_variable(self) -> bool:
        return self._world.environ.has_met_unknown

    def has_changed(self) -> bool:
        return any(origins.stamp(path) != stamp for path, stamp in self.stamps.items())

    def read_script(self, path: str) -> None:
        self._read(path, "__main__", "")

    def read_module(self, name: str) -> None:
        """Follows `python -m NAME`, which imports the module's packages first."""
        spec = self._find(name)
        if spec and spec.submodule_search_locations is not None:
            name += ".__main__"
            spec = self._find(name)
        package = name.rpartition(".")[0]
        if spec and package:
            self._import(package, (), Place("runpy", spec.origin or "", 1))
        if spec and spec.origin:
            self._read(spec.origin, "__main__", package)

    def finds_own(self, name: str) -> bool:
        """Whether `import NAME` would now find a file of the user's."""
        spec = self._find(name)
        return spec is not None and spec.has_location and origins.of_spec(spec) == origins.USER

    def own_folders(self) -> list[str]:
        folders = [os.path.join(it, "") for it in self._world.path if isinstance(it, str)]
        return [folder for folder in folders if origins.of_path(folder) == origins.USER]

    def _find(self, name: str) -> ModuleSpec | None:
        if "." not in name:
            return origins.find(name, self._world.path)
        parent = self._find(name.rpartition(".")[0])
        return origins.find_within(name, list(parent and parent.submodule_search_locations or []))

    def _read(self, path: str, name: str, package: str) -> None:
        self.stamps[path] = origins.stamp(path)
        try:
            with open(path, "rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                source = file.read()
                body = ast.parse(source).body
        except (OSError, SyntaxError, ValueError, RecursionError):
            self._end(Place(name, path, 1), has_effect=True)
            return
        self.sets.update((it[0] or it[1]).decode() for it in _SETS_VARIABLE.findall(source))
        self._follow(body, _File(path, package, pretend.module_names(name, path), {}))

    def _end(self, place: Place, has_effect: bool) -> None:
        self._is_listing = False
        if has_effect:
            self._effect = self._effect or place

    def _follow(self, body: list[ast.stmt], file: _File) -> None:
        for node in body:
            place = Place(file.names["__name__"], file.path, node.lineno)
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._follow_import(node, file, place)
            elif isinstance(node, _DEFINITIONS):
                file.names.pop(node.name, None)
                if isinstance(node, ast.FunctionDef) and not node.decorator_list:
                    file.functions[node.name] = node
            elif isinstance(node, ast.If):
                self._follow_if(node, file, place)
            elif isinstance(node, ast.Try):
                self._follow_try(node, file, place)
            elif not self._follow_call(node, file) and not self._work_out(node, file):
                self._pass_over(node, file, place)

    def _follow_import(self, node: ast.Import | ast.ImportFrom, file: _File, place: Place) -> None:
        stand_ins = self._world.modules
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._import(alias.name, (), place)
                bound = alias.name if alias.asname else origins.package(alias.name)
                _bind(file, alias.asname or bound, stand_ins.get(bound))
            return
        parts = file.package.split(".")
        base = parts[: len(parts) + 1 - node.level] if node.level else []
        module = ".".join(base + [node.module] if node.module else base)
        self._import(module, tuple(alias.name for alias in node.names), place)
        for alias in node.names:
            _bind(file, alias.asname or alias.name, getattr(stand_ins.get(module), alias.name, None))

    def _import(self, module: str, names: tuple[str, ...], place: Place) -> None:
        spec = self._find(origins.package(module))
        origin = spec and origins.of_spec(spec)
        if origin == origins.USER:
            parts = module.split(".")
            parents = [".".join(parts[: end + 1]) for end in range(len(parts))]
            for name in parents + [f"{module}.{name}" for name in names]:
                self._read_own_module(name)
        elif origin is None:
            # The import fails, and what follows then is not known.
            self._end(place, has_effect=False)
        elif origin == origins.INSTALLED:
            step = Import(module, names)
            if self._is_listing and step not in self.places:
                self.places[step] = place
                self.steps.append(step)
            elif self._effect:
                self.late.setdefault(origins.package(module), self._effect)
                self.late.setdefault(module, self._effect)

    def _read_own_module(self, name: str) -> None:
        spec = None if name in self._seen else self._find(name)
        self._seen.add(name)
        if spec and spec.origin and spec.has_location:
            is_package = spec.submodule_search_locations is not None
            self._read(spec.origin, name, name if is_package else name.rpartition(".")[0])

    def _follow_if(self, node: ast.If, file: _File, place: Place) -> None:
        try:
            is_true = eval(compile(ast.Expression(node.test), file.path, "eval"), file.names)
        except Exception:
            self._end(place, has_effect=False)
            self._follow(node.body + node.orelse, file)
        else:
            self._follow(node.body if is_true else node.orelse, file)

    def _follow_try(self, node: ast.Try, file: _File, place: Place) -> None:
        """Of `try: import optional`, follows the branch that will be taken."""
        first = node.body[0]
        name = first.names[0].name if isinstance(first, ast.Import) else None
        if isinstance(first, ast.ImportFrom) and not first.level:
            name = first.module
        if name and len(node.handlers) == 1 and not self._find(origins.package(name)):
            self._follow(node.handlers[0].body + node.finalbody, file)
        else:
            self._follow(node.body + node.orelse + node.finalbody, file)

    def _follow_call(self, node: ast.stmt, file: _File) -> bool:
        """Follows a bare `main()` to the imports that it begins with."""
        call = node.value if isinstance(node, ast.Expr) else None
        if not isinstance(call, ast.Call) or call.args or call.keywords or not self._is_listing:
            return False
        function = file.functions.pop(getattr(call.func, "id", ""), None)
        if function:
            self._follow(function.body, file._replace(names=dict(file.names)))
        return function is not None

    def _work_out(self, node: ast.stmt, file: _File) -> bool:
        """Lists what a simple statement does, and says whether that could be worked out."""
        simple = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Pass, ast.Delete)
        if not isinstance(node, simple) or any(map(_is_attribute_target, ast.walk(node))):
            return False
        world = self._world
        variables, path = dict(world.environ.values_now), list(world.path)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                exec(compile(ast.Module([node], []), file.path, "exec"), file.names)
        except Exception:
            return False
        now = world.environ.values_now
        steps: list[Any] = [FilterWarnings(*it) for it in world.warning_filters]
        world.warning_filters.clear()
        if now != variables:
            changed = [it for it in sorted({*now, *variables}) if now.get(it) != variables.get(it)]
            steps += [SetVariable(name, now.get(name)) for name in changed]
        if world.path != path:
            is_first = world.path[1:] == path
            entry = world.path[0 if is_first else -1] if world.path else None
            if not isinstance(entry, str) or not (is_first or world.path[:-1] == path):
                return False
            steps.append(AddPath(entry, is_first))
        if self._is_listing:
            self.steps += steps
        return True

    def _pass_over(self, node: ast.stmt, file: _File, place: Place) -> None:
        """Decides what a statement that could not be worked out means for the imports after it."""
        parts = list(ast.walk(node))
        stores = [it for it in parts if isinstance(getattr(it, "ctx", None), (ast.Store, ast.Del))]
        for name in stores:
            file.names.pop(getattr(name, "id", ""), None)
        is_assignment = isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign))
        if not is_assignment or any(isinstance(it, (ast.Attribute, ast.Subscript)) for it in stores):
            self._end(place, has_effect=True)
            for part in parts:
                if isinstance(part, (ast.Import, ast.ImportFrom)):
                    self._follow_import(part, file, place)
        elif not all(_is_harmless(it.func) for it in parts if isinstance(it, ast.Call)):
            self._end(place, has_effect=False)


def _bind(file: _File, name: str, value: object) -> None:
    if value is None:
        file.names.pop(name, None)
    else:
        file.names[name] = value


def _is_attribute_target(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)


def _is_harmless(function: ast.expr) -> bool:
    name = getattr(function, "attr", None) or getattr(function, "id", "")
    return _HARMLESS_CALLS.fullmatch(name) is not None
