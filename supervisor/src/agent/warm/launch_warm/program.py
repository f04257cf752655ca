"""Reads the user's program, and lists the imports that it begins with.

The list ends at the first statement that could change what a later import does. Simple statements,
such as setting a variable to a constant, are instead worked out on copies (see `pretend`) and listed.
"""

from __future__ import annotations

import ast
import os
import re
import warnings
from importlib.machinery import ModuleSpec

from . import origins, pretend
from .calls import Definitions, Scope
from .steps import Import, Place, SetUp

_SETS_VARIABLE = re.compile(
    rb"""environ\[\s*["'](\w+)["']\s*\]\s*\+?=[^=]|(?:setdefault|putenv|environ\.pop)\(\s*["'](\w+)"""
)
_UPDATES_VARIABLES = re.compile(rb"environ\.update\(([^)]{0,4096})")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)


class Program:
    def __init__(self, variables: dict[str, str], unknown: set[str], path: list[str]) -> None:
        self.steps: list[Import | SetUp] = []
        # Where each import is first made, so that its warnings name the same place.
        self.places: dict[Import, Place] = {}
        # The statement at which the list ends.
        self.end: Place | None = None
        # The modules that come after code which is there for its effect, and where that code is.
        self.late: dict[str, Place] = {}
        # The variables that the user's files set anywhere.
        self.sets: set[str] = set()
        self.stamps: dict[str, object] = {}
        self._world = pretend.Surroundings(variables, unknown, path)
        self._definitions = Definitions(lambda name: self._origin(name) == origins.INSTALLED)
        self._effect: Place | None = None
        self._seen: set[str] = set()

    @property
    def variables_used(self) -> set[str]:
        return self._world.environ.used

    @property
    def variables_read(self) -> set[str]:
        return self._world.environ.read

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

    def _origin(self, module: str) -> str | None:
        spec = None if module == "__main__" else self._find(origins.package(module))
        return origins.of_spec(spec) if spec else None

    def _read(self, path: str, name: str, package: str) -> None:
        self.stamps[path] = origins.stamp(path)
        try:
            with open(path, "rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                source = file.read()
                body = ast.parse(source).body
        except (OSError, SyntaxError, ValueError, RecursionError):
            self._end_list(Place(name, path, 1), has_effect=True)
            return
        self.sets.update((it[0] or it[1]).decode() for it in _SETS_VARIABLE.findall(source))
        for arguments in _UPDATES_VARIABLES.findall(source):
            self.sets.update(it.decode() for it in re.findall(rb"\w+", arguments))
        self._follow(body, Scope(path, package, pretend.module_names(name, path), {}))

    def _end_list(self, place: Place, has_effect: bool) -> None:
        """Without `has_effect`, a rank may still show that a later import can be made early."""
        self.end = self.end or place
        if has_effect:
            self._effect = self._effect or place

    def _follow(self, body: list[ast.stmt], scope: Scope) -> None:
        for node in body:
            self._follow_one(node, scope)

    def _follow_one(self, node: ast.stmt, scope: Scope) -> bool:
        """Says whether the statement is known to raise no exception."""
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            return self._follow_import(node, scope)
        if isinstance(node, _DEFINITIONS):
            self._follow_definition(node, scope)
        elif isinstance(node, ast.If):
            return self._follow_if(node, scope)
        elif isinstance(node, ast.Try):
            self._follow_try(node.body + node.orelse, [it.body for it in node.handlers], scope)
            self._follow(node.finalbody, scope)
        elif isinstance(node, ast.With) and all(_suppresses(it, scope) for it in node.items):
            self._follow_try(node.body, [[]], scope)
        elif self._follow_call(node, scope):
            return False
        elif not self._work_out(node, scope):
            self._pass_over(node, scope)
            return False
        return True

    def _follow_definition(self, node: ast.stmt, scope: Scope) -> None:
        name = getattr(node, "name", "")
        full_name = f"{scope.values['__name__']}.{name}"
        if isinstance(node, ast.ClassDef):
            # Its body runs now. Its methods must not be taken for functions of the module.
            self._follow([it for it in node.body if not isinstance(it, _DEFINITIONS)], scope.inner())
        scope.bind(name, full_name)
        self._definitions.by_name[full_name] = node, scope

    def _follow_import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> bool:
        stand_ins, place = self._world.modules, _place(node, scope)
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._import(alias.name, (), place)
                bound = alias.name if alias.asname else origins.package(alias.name)
                scope.bind(alias.asname or bound, bound, stand_ins.get(bound))
            return all(self._origin(alias.name) for alias in node.names)
        parts = scope.package.split(".")
        base = parts[: len(parts) + 1 - node.level] if node.level else []
        module = ".".join(base + [node.module] if node.module else base)
        self._import(module, tuple(alias.name for alias in node.names), place)
        for alias in node.names:
            value = getattr(stand_ins.get(module), alias.name, None)
            scope.bind(alias.asname or alias.name, f"{module}.{alias.name}", value)
        if node.names[0].name == "*":
            # It may give any name of the program's own a new value.
            for name in [it for it in scope.values if it[:2] != "__" and not scope.full_names.get(it)]:
                scope.bind(name)
        return self._origin(module) is not None

    def _import(self, module: str, names: tuple[str, ...], place: Place) -> None:
        origin = self._origin(module)
        if origin == origins.USER:
            parts = module.split(".")
            parents = [".".join(parts[: end + 1]) for end in range(len(parts))]
            for name in parents + [f"{module}.{name}" for name in names]:
                self._read_own_module(name)
        elif origin is None:
            # The import fails, and what follows then is not known.
            self._end_list(place, has_effect=False)
        elif origin == origins.INSTALLED:
            step = Import(module, names)
            if not self.end and step not in self.places:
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

    def _follow_if(self, node: ast.If, scope: Scope) -> bool:
        try:
            is_true = eval(compile(ast.Expression(node.test), scope.path, "eval"), scope.values)
        except Exception:
            self._end_list(_place(node, scope), has_effect=False)
            self._follow(node.body + node.orelse, scope)
            return False
        results = [self._follow_one(it, scope) for it in (node.body if is_true else node.orelse)]
        return all(results)

    def _follow_try(self, body: list[ast.stmt], handlers: list[list[ast.stmt]], scope: Scope) -> None:
        """Of `try: import optional`, follows the branch that will be taken."""
        first = body[0]
        name = first.names[0].name if isinstance(first, ast.Import) else None
        if isinstance(first, ast.ImportFrom) and not first.level:
            name = first.module
        if name and len(handlers) == 1 and not self._origin(name):
            self._follow(handlers[0], scope)
            return
        may_raise = False
        for node in body:
            if not self._follow_one(node, scope) and handlers:
                self._end_list(_place(node, scope), has_effect=False)
                may_raise = True
        for handler in handlers if may_raise else []:
            self._follow(handler, scope)

    def _follow_call(self, node: ast.stmt, scope: Scope) -> bool:
        """Follows a bare `main()` to the imports that it begins with."""
        call = node.value if isinstance(node, ast.Expr) else None
        if not isinstance(call, ast.Call) or call.args or call.keywords or self.end:
            return False
        name = scope.full_name(call.func)
        function, its_scope = self._definitions.by_name.get(name, (None, scope))
        if not isinstance(function, ast.FunctionDef) or function.decorator_list:
            return False
        # It is followed only once, since it may call itself.
        del self._definitions.by_name[name]
        inner = its_scope.inner()
        for parameter in (it for it in ast.walk(function.args) if isinstance(it, ast.arg)):
            inner.bind(parameter.arg)
        self._follow(function.body, inner)
        return True

    def _work_out(self, node: ast.stmt, scope: Scope) -> bool:
        """Lists what a simple statement does, and says whether that could be worked out."""
        targets = _targets(node)
        attributes = {scope.full_name(it) for it in targets if isinstance(it, ast.Attribute)}
        is_simple = isinstance(node, (*_ASSIGNMENTS, ast.Expr, ast.Pass, ast.Delete))
        if not is_simple or attributes - {"sys.path"}:
            return False
        steps = self._world.run(node, scope.path, scope.values)
        if steps is None:
            return False
        scope.full_names.update((it.id, "") for it in targets if isinstance(it, ast.Name))
        if not self.end:
            self.steps += steps
        return True

    def _pass_over(self, node: ast.stmt, scope: Scope) -> None:
        """Decides what a statement that could not be worked out means for the imports after it."""
        targets, has_calls = _targets(node), bool(scope.doubtful_calls(node))
        if isinstance(node, (*_ASSIGNMENTS, ast.Assert)):
            changes_object = any(isinstance(it, (ast.Attribute, ast.Subscript)) for it in targets)
            has_effect = changes_object or self._definitions.may_call_a_library(node, scope)
        else:
            has_effect = has_calls or not isinstance(node, (ast.Expr, ast.Raise))
        if has_calls or has_effect:
            self._end_list(_place(node, scope), has_effect)
        for target in targets:
            scope.bind(getattr(target, "id", ""))
        for part in ast.walk(node):
            if isinstance(part, (ast.Import, ast.ImportFrom)):
                self._follow_import(part, scope)


def _place(node: ast.stmt, scope: Scope) -> Place:
    return Place(scope.values["__name__"], scope.path, node.lineno)


def _targets(node: ast.stmt) -> list[ast.AST]:
    """What a statement assigns to or deletes."""
    return [it for it in ast.walk(node) if isinstance(getattr(it, "ctx", None), (ast.Store, ast.Del))]


def _suppresses(item: ast.withitem, scope: Scope) -> bool:
    call = item.context_expr
    return isinstance(call, ast.Call) and scope.full_name(call.func) == "contextlib.suppress"
