"""Finds the top-level statements that can change more than the names they bind, as a module is imported.

`SMALL = register(1, 64)`, a decorator and a subclass can each fill a table that a plan reads. Which table is
not worked out: a statement counts for its whole module if any code that it can run writes to shared state.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from autotune_kernels.fingerprint.modules import MUTATORS, Definition, Module, SourceTree, dotted

_CONSTRUCTORS = ("__init__", "__post_init__")


class Effects:
    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree
        self._summaries: dict[Definition, tuple[bool, set[Definition]]] = {}

    def has_effects(self, module: Module, statement: ast.stmt) -> bool:
        pending = [found for node in self._called(module, statement) for found in self._named(module, node)]
        seen = set(pending)
        while pending:
            writes, named = self._summary(pending.pop())
            if writes:
                return True
            pending += named - seen
            seen |= named
        return False

    def _called(self, module: Module, node: ast.AST) -> Iterator[ast.AST]:
        """The expressions that are called when this code is executed. A function's body is not executed."""
        if isinstance(node, ast.Call):
            yield node  # with its arguments, since `map` and the like call theirs
            return
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from node.decorator_list
            yield from self._called(module, node.args)
            return
        if isinstance(node, ast.ClassDef):
            yield from (*node.decorator_list, *node.keywords)
            yield from (base for base in node.bases if self._sees_subclasses(module, base))
        for child in ast.iter_child_nodes(node):
            yield from self._called(module, child)

    def _sees_subclasses(self, module: Module, base: ast.expr, seen: tuple[Definition, ...] = ()) -> bool:
        """Whether it has or inherits a metaclass or `__init_subclass__`."""
        for definition in self._named(module, base):
            home = self._home(definition)
            for cls in home.bindings.get(definition.name, ()):
                if not isinstance(cls, ast.ClassDef) or definition in seen:
                    continue
                if cls.keywords or any(getattr(s, "name", None) == "__init_subclass__" for s in cls.body):
                    return True
                if any(self._sees_subclasses(home, parent, (*seen, definition)) for parent in cls.bases):
                    return True
        return False

    def _summary(self, definition: Definition) -> tuple[bool, set[Definition]]:
        """Whether its own code writes to shared state, and the definitions that it names."""
        if definition not in self._summaries:
            home = self._home(definition)
            statements = [s for s in home.bindings.get(definition.name, ()) if isinstance(s, ast.stmt)]
            functions = [
                node
                for statement in statements
                for node in ast.walk(statement)
                if isinstance(node, ast.FunctionDef | ast.Lambda)
            ]
            named = {found for statement in statements for found in self._named(home, statement)}
            self._summaries[definition] = any(map(_writes, functions)), named
        return self._summaries[definition]

    def _named(self, module: Module, code: ast.AST) -> Iterator[Definition]:
        """Local variables are not told apart from the module's, which can only find too much."""
        for node in ast.walk(code):
            targets = []
            if isinstance(node, ast.Name | ast.Attribute):
                first, attributes = dotted(node)
                if isinstance(first, ast.Name):
                    targets = [self._tree.resolve_global(module, (first.id, *attributes))[0]]
            elif isinstance(node, ast.ImportFrom):
                targets = [self._tree.resolve(found.path)[0] for found in module.imports(node)]
            yield from (target for target in targets if isinstance(target, Definition))

    def _home(self, definition: Definition) -> Module:
        module = self._tree.module(definition.module)
        assert module is not None
        return module


def _writes(function: ast.FunctionDef | ast.Lambda) -> bool:
    """Whether it sets a global, or changes any object other than the one that it constructs."""
    is_constructor = getattr(function, "name", None) in _CONSTRUCTORS
    for node in ast.walk(function):
        match node:
            case ast.Attribute(ast.Name("self"), ctx=ast.Store()) if is_constructor:
                pass
            case ast.Call(ast.Attribute(attr="__setattr__")) if is_constructor:
                pass
            case ast.Global() | ast.Nonlocal() | ast.Call(ast.Name("setattr" | "delattr")):
                return True
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return True
            case ast.Call(ast.Attribute(attr=method)) if method in MUTATORS:
                return True
    return False
