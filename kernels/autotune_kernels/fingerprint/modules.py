"""Finds the statements that define a name, through imports of any form, without running any of them."""

from __future__ import annotations

import ast
import importlib.util
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from importlib.machinery import PathFinder
from typing import NamedTuple

# A module says with this line that it decides nothing about a binary or its launch options.
_EXEMPT = re.compile(r"^AFFECTS_KERNEL_HASH = False\b", re.MULTILINE)

WHOLE_MODULE = "<module>"
SIDE_EFFECTS = "<side effects>"
EXEMPT = "<exempt>"

MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "register"}
    | {"remove", "reverse", "setdefault", "sort", "update", "__setattr__", "__setitem__"}
)
"""Methods that are taken to change their object, even where their result is used."""


class Path(NamedTuple):
    """A module, and the attributes to read from it in turn."""

    module: str
    attributes: tuple[str, ...] = ()

    def then(self, attributes: Sequence[str]) -> Path:
        return Path(self.module, (*self.attributes, *attributes))


class Definition(NamedTuple):
    """A name at the top level of a module, or WHOLE_MODULE, or SIDE_EFFECTS."""

    module: str
    name: str


class Unreadable(NamedTuple):
    """Something in a followed package that has no source, such as a compiled extension."""

    name: str


Target = Definition | Unreadable | str
"""What a name stands for. Text is the full name of something outside the followed packages."""


class Import(NamedTuple):
    """One name of an import statement."""

    name: str
    path: Path


def dotted(node: ast.expr) -> tuple[ast.expr, tuple[str, ...]]:
    """Splits `a.b.c` into `a` and the attributes."""
    attributes: tuple[str, ...] = ()
    while isinstance(node, ast.Attribute):
        attributes = (node.attr, *attributes)
        node = node.value
    return node, attributes


class Module:
    """The top-level statements of one file, by the name that each binds or changes."""

    def __init__(self, name: str, folders: Sequence[str] | None, source: str | None) -> None:
        self.name, self.folders = name, folders
        self.has_source = source is not None
        self.is_exempt = bool(source and _EXEMPT.search(source))
        self.bindings: defaultdict[str, list[ast.stmt | Import]] = defaultdict(list)
        self.star_imports: list[str] = []
        self.statements: list[ast.stmt] = []
        self._aliases: set[str] = set()  # names whose value may be, or hold, that of another name
        if source and not self.is_exempt:
            for statement in ast.parse(source, name).body:
                self._add(statement)

    def imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[Import]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield Import(alias.asname, Path(alias.name)) if alias.asname else Import(top, Path(top))
            return
        package = self.name.rpartition(".")[0] if self.folders is None else self.name
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            yield Import(alias.asname or alias.name, Path(source, (alias.name,)))

    def _add(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Import() | ast.ImportFrom():
                for found in self.imports(statement):
                    if found.name == "*":
                        self.star_imports.append(found.path.module)
                    elif found not in self.bindings[found.name]:
                        self.bindings[found.name].append(found)
            case ast.If(test=ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                # A module that imports lazily says here where its names come from.
                for inner in (*statement.body, *statement.orelse):
                    self._add(inner)
            case ast.If(test=ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                pass
            case _:
                self.statements.append(statement)
                names = dict.fromkeys(self._names_changed_by(statement))
                if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                    if len(used & {*self.bindings, *names}) > 1 or self.star_imports:
                        self._aliases.update(names)
                for name in names:
                    self.bindings[name].append(statement)

    def _names_changed_by(self, node: ast.AST) -> Iterator[str]:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name
                # A decorator of this module's own may put it in a table that other code reads.
                if any(self._owner(decorator) != SIDE_EFFECTS for decorator in node.decorator_list):
                    yield SIDE_EFFECTS
            case ast.Import() | ast.ImportFrom():
                for found in self.imports(node):
                    if found.name == "*":
                        self.star_imports.append(found.path.module)
                    else:
                        yield found.name
            case ast.Name(name, ast.Store() | ast.Del()):
                yield name
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield from self._changed_through(node)
            case ast.Expr(ast.Call(ast.Attribute() as method)):
                yield from self._changed_through(method)
            case ast.Expr(ast.Call()):
                yield SIDE_EFFECTS
            case ast.AugAssign(ast.Name(name) as target):
                yield name
                yield from self._changed_through(target)
            case ast.comprehension() | ast.AnnAssign(value=None):
                pass
            case _:
                match node:
                    case ast.Call(ast.Attribute(attr=name) as method) if name in MUTATORS:
                        yield from self._changed_through(method)
                    case ast.Call(ast.Name("setattr" | "delattr")):
                        yield SIDE_EFFECTS
                for child in ast.iter_child_nodes(node):
                    yield from self._names_changed_by(child)

    def _changed_through(self, node: ast.expr) -> Iterator[str]:
        """After `P = OPTIONS`, a write to `P[key]` also changes something that has another name."""
        yield (owner := self._owner(node))
        if owner in self._aliases:
            yield SIDE_EFFECTS

    def _owner(self, node: ast.expr) -> str:
        """The `a` of `a.b[c]` or `a(b)`, if this module defines it. Otherwise SIDE_EFFECTS."""
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        if isinstance(node, ast.Name) and any(
            isinstance(b, ast.stmt) for b in self.bindings.get(node.id, ())
        ):
            return node.id
        return SIDE_EFFECTS


class SourceTree:
    """The modules of some top-level packages, which are looked for in `folders` before anywhere else."""

    def __init__(self, packages: Collection[str], folders: Sequence[str] = ()) -> None:
        self._packages, self._folders = packages, folders
        self._modules: dict[str, Module | None] = {}
        self.resolve_global = cache(self._resolve_global)

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            self._modules[name] = self._read(name)
        return self._modules[name]

    def _read(self, name: str) -> Module | None:
        # `find_spec` would import the parents of a submodule, so each is looked for in its parent's folders.
        parent_name, _, last = name.rpartition(".")
        if not parent_name:
            spec = PathFinder.find_spec(name, self._folders) or importlib.util.find_spec(name)
        elif (parent := self.module(parent_name)) and parent.folders:
            spec = PathFinder.find_spec(last, parent.folders)
        else:
            return None
        if spec is None:
            return None
        folders = spec.submodule_search_locations
        get_source = getattr(spec.loader, "get_source", None)
        source = get_source(spec.name) if get_source else None
        return Module(name, None if folders is None else list(folders), source)

    def resolve(self, path: Path, visiting: tuple[Definition, ...] = ()) -> tuple[Target, tuple[str, ...]]:
        """What the path leads to, and the attributes that are then read from that."""
        full_name = ".".join((path.module, *path.attributes))
        if path.module.partition(".")[0] not in self._packages:
            return full_name, ()
        module = self.module(path.module)
        if module is None:
            return Unreadable(full_name), ()
        if module.is_exempt:
            return EXEMPT, ()
        if not path.attributes:
            return Definition(module.name, WHOLE_MODULE) if module.has_source else Unreadable(full_name), ()
        name, rest = path.attributes[0], path.attributes[1:]
        here = Definition(module.name, name)
        # A package can import its own submodule, which leads back to the same name.
        if here not in visiting:
            if source := self._source_of(module, name):
                return self.resolve(source.then(rest), (*visiting, here))
            if name in module.bindings:
                return here, rest
        if self.module(submodule := f"{module.name}.{name}"):
            return self.resolve(Path(submodule, rest), visiting)
        return Unreadable(full_name), ()

    def _resolve_global(self, module: Module, path: tuple[str, ...]) -> tuple[Target, tuple[str, ...]]:
        """For a name that the module's code uses, which may also be one of Python's own."""
        if self._defines(module, path[0]):
            return self.resolve(Path(module.name, path))
        elsewhere = [star for star in module.star_imports if star.partition(".")[0] not in self._packages]
        unreadable = [star for star in module.star_imports if star not in elsewhere and self._is_opaque(star)]
        full_name = ".".join((*elsewhere, *path))
        return Unreadable(full_name) if unreadable else full_name, ()

    def _is_opaque(self, name: str) -> bool:
        module = self.module(name)
        return module is None or not module.has_source

    def _source_of(self, module: Module, name: str) -> Path | None:
        """Where a name comes from, if it is only another name for something."""
        match module.bindings.get(name):
            case [Import(_, path)]:
                return path
            case [ast.Assign([ast.Name()], value) | ast.AnnAssign(value=ast.expr() as value)]:
                first, attributes = dotted(value)
                if isinstance(first, ast.Name) and first.id != name and self._defines(module, first.id):
                    return Path(module.name, (first.id, *attributes))
            case None:
                for star in self._starred(module):
                    if self._defines(star, name, (module,)):
                        return Path(star.name, (name,))
        return None

    def _starred(self, module: Module) -> Iterator[Module]:
        """The last import comes first, because it overrides the others."""
        for name in reversed(module.star_imports):
            if (
                name.partition(".")[0] in self._packages
                and name != module.name
                and (found := self.module(name))
            ):
                yield found

    def _defines(self, module: Module, name: str, visiting: tuple[Module, ...] = ()) -> bool:
        return name in module.bindings or any(
            self._defines(star, name, (*visiting, module))
            for star in self._starred(module)
            if star not in visiting
        )
