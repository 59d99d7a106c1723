"""Turns a definition into tokens that are the same for code that does the same, on any version of Python.

Docstrings, ordinary annotations and the wording of errors are left out. Local variables are numbered, and
every other name is replaced by what it stands for. Parameters keep their names, which callers may use.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from autotune_kernels.fingerprint.effects import Effects
from autotune_kernels.fingerprint.modules import (
    EXEMPT,
    SIDE_EFFECTS,
    WHOLE_MODULE,
    Definition,
    Import,
    Module,
    Path,
    SourceTree,
    Target,
    Unreadable,
    dotted,
)

ANY_ATTRIBUTE = "*"

# The annotations that Triton compiles in: the first anywhere, the second on the parameters of a kernel.
_CONSTEXPR = "constexpr"
_ARGUMENT_TYPE = r"const\w*|pointer_type|bool|half|double|u?int\d*|b?float\w*|\*?k?(?:[iu]|fp|bf)\d\w*"
# A class with any other base from outside may have its methods called by code that we do not read.
_PLAIN_BASES = ("object", "abc.ABC", "typing.Generic", "typing.NamedTuple", "typing.Protocol")
_DYNAMIC_IMPORTS = ("__import__", "importlib.import_module", "pkgutil.resolve_name")
_READ_ANY_ATTRIBUTE = ("attrgetter", "methodcaller", "vars", "dir", "getmembers")
_IGNORED_FIELDS = ("ctx", "kind", "type_comment")

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Code(NamedTuple):
    """A definition, or a part of one."""

    member: str | None
    """The name of a method or a class attribute that counts only if something reads it."""
    tokens: list[Target]
    attributes: set[str]
    definitions: set[Definition]


class Reader:
    """Reads each definition once, however many families use it."""

    def __init__(self, tree: SourceTree) -> None:
        self.tree = tree
        self._code: dict[Definition, list[Code]] = {}
        self._effects = Effects(tree)
        self._side_effects = cache(self._find_side_effects)

    def code_of(self, definition: Definition) -> list[Code]:
        if definition not in self._code:
            self._code[definition] = list(self._read(definition))
        return self._code[definition]

    def _read(self, definition: Definition) -> Iterator[Code]:
        module = self.tree.module(definition.module)
        assert module is not None
        writer = _Writer(self.tree, module)
        effects = self._side_effects(module)
        statements: Sequence[ast.stmt | Import] = (
            effects if definition.name == SIDE_EFFECTS else module.bindings.get(definition.name, [])
        )
        if definition.name == WHOLE_MODULE:
            writer.whole_module()
        elif definition.name == SIDE_EFFECTS:
            pass  # whatever registers a class may read any of its members
        elif isinstance(cls := statements[0], ast.ClassDef) and self._is_plain(module, cls):
            members = _members(cls)
            writer.visit_ClassDef(cls, leaving=[node for _, node in members])
            for name, node in members:
                member = _Writer(self.tree, module)
                member.class_body(cls, [node])
                yield member.finish(name)
            statements = statements[1:]
        for statement in statements:
            writer.visit(statement)
        if effects:
            writer.out.append(Definition(module.name, SIDE_EFFECTS))
        yield writer.finish()

    def _find_side_effects(self, module: Module) -> list[ast.stmt]:
        """The statements that count for every definition of the module."""
        evident = module.bindings.get(SIDE_EFFECTS, ())
        return [
            statement
            for statement in module.statements
            if (statement in evident or self._effects.has_effects(module, statement))
            and not self._is_exempt_call(module, statement)
        ]

    def _is_exempt_call(self, module: Module, statement: ast.stmt | Import) -> bool:
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
            return False
        return self._target_of(module, statement.value.func) == EXEMPT

    def _target_of(self, module: Module, node: ast.expr) -> Target | None:
        first, attributes = dotted(node)
        if not isinstance(first, ast.Name):
            return None
        return self.tree.resolve_global(module, (first.id, *attributes))[0]

    def _is_plain(self, module: Module, cls: ast.ClassDef, subclasses: tuple[ast.ClassDef, ...] = ()) -> bool:
        """Whether only code that we read can call its methods."""
        for base in cls.bases:
            target = self._target_of(module, base.value if isinstance(base, ast.Subscript) else base)
            if isinstance(target, Definition) and (home := self.tree.module(target.module)):
                parent = next(iter(home.bindings.get(target.name, ())), None)
                if not isinstance(parent, ast.ClassDef) or parent in subclasses:
                    return False
                if not self._is_plain(home, parent, (*subclasses, cls)):
                    return False
            elif target not in _PLAIN_BASES:
                return False
        return not cls.keywords


def _has_fields(cls: ast.ClassDef) -> bool:
    """Whether an annotated name in its body may be a field, as in a dataclass or a named tuple."""
    return bool(cls.decorator_list) or any(_last_word(base) == "NamedTuple" for base in cls.bases)


def _last_word(node: ast.expr) -> str:
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _members(cls: ast.ClassDef) -> list[tuple[str, ast.stmt]]:
    """The methods and class attributes that Python itself never reads, in the order of their names."""
    found: list[tuple[str, ast.stmt]] = []
    for node in cls.body:
        match node:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                found.append((name, node))
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr()):
                if not _has_fields(cls) or _last_word(annotation) == "ClassVar":
                    found.append((name, node))
    return sorted((pair for pair in found if not pair[0].endswith("__")), key=lambda pair: pair[0])


class _Scope:
    """The names that a function, a comprehension or a class body binds."""

    def __init__(self, parent: _Scope | None, cls: ast.ClassDef | None = None) -> None:
        self.parent, self.cls = parent, cls
        self.parameters: set[str] = set()
        self.variables: set[str] = set()
        self.imports: dict[str, set[Import]] = {}
        self.declared: dict[str, ast.Global | ast.Nonlocal] = {}
        self.is_comprehension = False

    def home_of(self, name: str) -> _Scope | None:
        """The scope that the name belongs to; None for the module's."""
        scope: _Scope | None = self
        while scope and not isinstance(scope.declared.get(name), ast.Global):
            binds = name in scope.parameters or name in scope.variables or name in scope.imports
            if binds and name not in scope.declared and (scope is self or scope.cls is None):
                return scope
            scope = scope.parent
        return None

    def only_import(self, name: str) -> Import | None:
        imports = self.imports.get(name, ())
        is_alias = len(imports) == 1 and name not in self.variables and name not in self.parameters
        return next(iter(imports)) if is_alias and self.cls is None else None


class _Use(NamedTuple):
    """A dotted name. What it stands for is known only when all of its scope has been read."""

    scope: _Scope | None
    path: tuple[str, ...]
    only_if: str | None = None
    """For an annotation: the pattern of the type names that count."""
    is_read: bool = True


class _ImportIn(NamedTuple):
    scope: _Scope | None
    found: Import


class _Writer:
    def __init__(self, tree: SourceTree, module: Module) -> None:
        self._tree, self._module = tree, module
        self._scope: _Scope | None = None
        self._attributes: set[str] = set()
        self.out: list[Target | _Use | _ImportIn] = []

    def visit(self, node: Any) -> None:
        kind = type(node)
        if method := _VISITORS.get(kind):
            method(self, node)
        elif kind is list:
            for item in node:
                self.visit(item)
            self.out.append("]")
        elif isinstance(node, ast.AST):
            self._fields(node)
        else:
            self.out.append(ascii(node))

    def _fields(self, node: ast.AST) -> None:
        self.out.append(type(node).__name__)
        for field in node._fields:
            value = getattr(node, field, None)
            # New versions of Python add fields, which are empty in code that older ones accept.
            if value is not None and value != [] and field not in _IGNORED_FIELDS:
                self.out.append(field)
                self.visit(value)
        self.out.append(")")

    def whole_module(self) -> None:
        """For code that reads a module's names as text, which may therefore use any of them."""
        for name in sorted(self._module.bindings.keys() - {SIDE_EFFECTS}):
            self.out += [name, _Use(None, (name,))]
        for star in self._module.star_imports:
            self.out.append(self._tree.resolve(Path(star))[0])

    # Names

    def _bind(self, name: str) -> None:
        if self._scope:
            self._scope.variables.add(name)
        self.out.append(_Use(self._scope, (name,), is_read=False))

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self.out.append(_Use(self._scope, (node.id,)))
        else:
            self._bind(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        first, attributes = dotted(node)
        if isinstance(first, ast.Name):
            self.out.append(_Use(self._scope, (first.id, *attributes)))
        else:
            self.visit(first)
            self._attributes.update(attributes)
            self.out += [f".{attribute}" for attribute in attributes]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        scope = self._scope
        while scope and scope.is_comprehension:
            scope = scope.parent
        if scope:
            scope.variables.add(node.target.id)
        self.out += [":=", _Use(scope, (node.target.id,))]
        self.visit(node.value)

    def visit_Import(self, node: ast.Import | ast.ImportFrom | Import) -> None:
        for found in [node] if isinstance(node, Import) else self._module.imports(node):
            if self._scope:
                self._scope.imports.setdefault(found.name, set()).add(found)
            if found.name != "*":
                self.out.append(_ImportIn(self._scope, found))

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        if self._scope:
            self._scope.declared |= dict.fromkeys(node.names, node)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self.out.append("except")
        self.visit(node.type)
        if node.name:
            self._bind(node.name)
        self.visit(node.body)

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        """A captured name is kept as it is, like a parameter's."""
        name = node.rest if isinstance(node, ast.MatchMapping) else node.name
        if name and self._scope:
            self._scope.parameters.add(name)
        self._fields(node)

    def visit_MatchClass(self, node: ast.MatchClass) -> None:
        self._attributes.update(node.kwd_attrs)
        self._fields(node)

    def visit_Call(self, node: ast.Call) -> None:
        match node:
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
                self._attributes.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, *_]) if not self._is_foreign(owner):
                self._attributes.add(ANY_ATTRIBUTE)
            case ast.Call(func, [_, *_]) if _last_word(func) in _READ_ANY_ATTRIBUTE:
                self._attributes.add(ANY_ATTRIBUTE)
        self._fields(node)

    def _is_foreign(self, node: ast.expr) -> bool:
        """Whether it is something that the module imports from outside the followed packages."""
        first, attributes = dotted(node)
        if not isinstance(first, ast.Name) or first.id not in self._module.bindings:
            return False
        return isinstance(self._tree.resolve_global(self._module, (first.id, *attributes))[0], str)

    # Scopes

    def visit_FunctionDef(self, node: _Function) -> None:
        self.out.append(type(node).__name__)
        self._bind(node.name)
        self.visit(node.decorator_list)
        is_kernel = any(_last_word(decorator) == "jit" for decorator in node.decorator_list)
        self._function(node.args, node.body, _ARGUMENT_TYPE if is_kernel else _CONSTEXPR)

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self.out.append("lambda")
        self._function(node.args, node.body, _CONSTEXPR)

    def _function(self, args: ast.arguments, body: object, annotations: str) -> None:
        scope = _Scope(self._scope)
        for group in (args.posonlyargs, args.args, [args.vararg], args.kwonlyargs, [args.kwarg]):
            for arg in filter(None, group):
                scope.parameters.add(arg.arg)
                self.out.append(f"${arg.arg}")
                self._annotation(arg.annotation, annotations)
            self.out.append("]")
        self.visit([args.defaults, args.kw_defaults])
        self._scope = scope
        self.visit(body)
        self._scope = scope.parent

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        self.out.append(type(node).__name__)
        self.visit(node.generators[0].iter)  # the one part that runs in the enclosing scope
        self._scope = scope = _Scope(self._scope)
        scope.is_comprehension = True
        for place, loop in enumerate(node.generators):
            self.visit([loop.target, loop.iter if place else None, loop.ifs])
        self.visit([node.key, node.value] if isinstance(node, ast.DictComp) else node.elt)
        self._scope = scope.parent

    def visit_ClassDef(self, node: ast.ClassDef, leaving: Sequence[ast.stmt] = ()) -> None:
        self.out.append("class")
        self._bind(node.name)
        self.visit([node.decorator_list, node.bases, node.keywords])
        body = [statement for statement in node.body if statement not in leaving]
        # The order of fields matters, and that of methods does not.
        self.class_body(node, sorted(body, key=lambda s: s.name if isinstance(s, _Function) else ""))

    def class_body(self, cls: ast.ClassDef, statements: list[ast.stmt]) -> None:
        self._scope = scope = _Scope(self._scope, cls)
        scope.variables.update(name for name, _ in _members(cls))
        self.visit(statements)
        self._scope = scope.parent

    # What does not count

    def visit_Expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant):
            self._fields(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return

    def visit_Raise(self, node: ast.Raise) -> None:
        self.out.append("raise")
        self.visit(node.exc.func if isinstance(node.exc, ast.Call) else node.exc)

    def visit_Assert(self, node: ast.Assert) -> None:
        self.out.append("assert")
        self.visit(node.test)

    def visit_Constant(self, node: ast.Constant) -> None:
        self.out.append(f"={node.value!a}")

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        """Some versions of Python put empty strings among an f-string's parts."""
        self.out.append("f-string")
        self.visit([part for part in node.values if not (isinstance(part, ast.Constant) and not part.value)])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        cls = self._scope.cls if self._scope else None
        if cls and _has_fields(cls) and _last_word(node.annotation) != "ClassVar":
            self.out.append("field")
        elif node.value is None:
            return
        self.visit(ast.Assign([node.target], node.value or ast.Constant(...)))
        self._annotation(node.annotation, _CONSTEXPR)

    def _annotation(self, node: ast.expr | None, pattern: str) -> None:
        if node is None:
            return
        first, attributes = dotted(node)
        if isinstance(first, ast.Name):
            self.out.append(_Use(self._scope, (first.id, *attributes), pattern))
        elif isinstance(first, ast.Constant):
            self.out += _type_name(str(first.value), pattern)
        else:
            for child in ast.iter_child_nodes(first):
                self._annotation(child if isinstance(child, ast.expr) else None, pattern)

    # Resolving the names

    def finish(self, member: str | None = None) -> Code:
        tokens: list[Target] = []
        variables: dict[tuple[_Scope, str], str] = {}
        for item in self.out:
            if isinstance(item, _Use):
                tokens += self._resolve(item, variables)
            elif not isinstance(item, _ImportIn):
                tokens.append(item)
            elif not (item.scope and item.scope.only_import(item.found.name)):
                target, rest = self._tree.resolve(item.found.path)
                tokens += ["import", *self._resolve(_Use(item.scope, (item.found.name,)), variables)]
                tokens += [target, *rest]
        # Code that reads names as text depends on them.
        if any(word in tokens for word in ("locals", "vars", "eval", "exec")):
            tokens += [name for _, name in variables]
        if any(word in tokens for word in ("globals", "eval", "exec")):
            tokens.append(Definition(self._module.name, WHOLE_MODULE))
        if "__dict__" in self._attributes:
            self._attributes.add(ANY_ATTRIBUTE)
        tokens += [Unreadable(word) for word in _DYNAMIC_IMPORTS if word in tokens]
        return Code(member, tokens, self._attributes, {t for t in tokens if isinstance(t, Definition)})

    def _resolve(self, use: _Use, variables: dict[tuple[_Scope, str], str]) -> list[Target]:
        name, rest = use.path[0], use.path[1:]
        home = use.scope.home_of(name) if use.scope else None
        target: Target
        if home is None:
            target, rest = self._tree.resolve_global(self._module, use.path)
        elif found := home.only_import(name):
            target, rest = self._tree.resolve(found.path.then(rest))
        elif use.only_if:
            return []
        elif home.cls:
            # In `size = size`, the right side is the module's name, so that is followed as well.
            self._attributes.update(use.path)
            shadowed = self._tree.resolve_global(self._module, use.path)[0] if use.is_read else ""
            return [f"${name}", *(f".{attribute}" for attribute in rest), shadowed]
        elif name in home.parameters:
            target = f"${name}"
        else:
            target = variables.setdefault((home, name), f"${len(variables)}")
        if use.only_if:
            return [*_type_name(target, use.only_if)] if isinstance(target, str) else []
        self._attributes.update(rest)
        return [target, *(f".{attribute}" for attribute in rest)]


def _type_name(annotation: str, pattern: str) -> list[str]:
    word = annotation.rpartition(".")[2]
    return [f":{word}"] if re.fullmatch(pattern, word) else []


_VISITORS = {
    getattr(ast, name.removeprefix("visit_")): method
    for name, method in vars(_Writer).items()
    if name.startswith("visit_")
}
_VISITORS |= {
    kind: _VISITORS[like]
    for like, kinds in {
        ast.Import: (ast.ImportFrom, Import),
        ast.Global: (ast.Nonlocal,),
        ast.MatchAs: (ast.MatchStar, ast.MatchMapping),
        ast.FunctionDef: (ast.AsyncFunctionDef,),
        ast.ListComp: (ast.SetComp, ast.DictComp, ast.GeneratorExp),
    }.items()
    for kind in kinds
}
