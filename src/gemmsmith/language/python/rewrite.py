"""The AST rewriter: sends a function's assignments and control flow through `hooks.Hooks`.

    if k < n:                     branch = hooks.branch(hooks.read("k", k) < hooks.read("n", n))
        x = A[k]        ->        if branch.then():
                                      held = hooks.items(hooks.read("A", A))[hooks.read("k", k)]
                                      x = hooks.assign("x", held)
                                  branch.end()

Every node keeps its line, so tracebacks and locations point at the author's source.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

from gemmsmith.language.python.hooks import Hooks
from gemmsmith.language.tracing.values import TYPES

_START = "_gs_start"
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_Node = TypeVar("_Node", bound=ast.AST)


def is_rewritten(function: FunctionType) -> bool:
    return _START in function.__code__.co_freevars


def rewritten(function: FunctionType, syntax: ast.FunctionDef) -> FunctionType:
    """A function with the closure and defaults of `function`, which traces itself when it is called."""
    code = _compile(function.__code__, function.__code__.co_filename, syntax)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[_START] = CellType(Hooks)
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below `node`, without the insides of nested functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            yield from own_nodes(child)


@functools.lru_cache(maxsize=512)
def _compile(code: CodeType, file: str, syntax: ast.FunctionDef) -> CodeType:
    """`file` is part of the key, because the code objects of two identical files are equal."""
    definition = copy.deepcopy(syntax)
    definition.decorator_list, definition.name, definition.returns = [], "_gs_function", None
    inner: ast.stmt = _Rewriter(code.co_freevars).visit(definition)
    for item in _parameters(definition.args):
        item.annotation = None
    # The function is compiled inside its closure's names and its class, which `self.__x` depends on.
    owner = [part for part in code.co_qualname.split(".")[-2:-1] if part.isidentifier()]
    outer: Any = ast.parse(f"def outer({', '.join((_START, *code.co_freevars))}): pass")
    outer.body[0].body = [inner]
    if owner:
        holder: Any = ast.parse(f"class _{owner[0]}: pass").body[0]
        holder.body, outer.body[0].body = [inner], [holder]
    flags = code.co_flags & __future__.annotations.compiler_flag
    result: CodeType = compile(ast.fix_missing_locations(outer), file, "exec", flags, dont_inherit=True)
    while result.co_name != "_gs_function":
        result = [item for item in result.co_consts if isinstance(item, CodeType)][-1]
    return result.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _at(node: _Node, origin: ast.AST) -> _Node:
    """Puts a new node on the first line of `origin`. Nodes that came from the source keep their place."""
    place: Any = origin
    for part in ast.walk(node):
        if "lineno" in part._attributes and not hasattr(part, "lineno"):
            new: Any = part
            new.lineno = new.end_lineno = place.lineno
            new.col_offset = new.end_col_offset = place.col_offset
    return node


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _call(owner: str, method: str, *arguments: ast.expr | str | bool | None) -> ast.Call:
    values = [item if isinstance(item, ast.expr) else ast.Constant(item) for item in arguments]
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), values, [])


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _later(value: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


def _stored(*targets: ast.AST | None) -> list[str]:
    nodes = (node for target in targets if target is not None for node in ast.walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _named_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}


def _parameters(arguments: ast.arguments) -> list[ast.arg]:
    extra = [item for item in (arguments.vararg, arguments.kwarg) if item is not None]
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *extra]


@dataclass
class _Scope:
    names: set[str]
    # The variable that holds its hooks. Lambdas and comprehensions have none: their names are plain Python's.
    hooks: str | None = None
    loops: list[str] = field(default_factory=list)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, closure: Sequence[str]) -> None:
        self._closure = set(closure) - {"__class__"}
        self._arguments: list[str] = []
        self._scopes: list[_Scope] = []
        self._numbers = itertools.count()

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        if isinstance(node, ast.stmt | ast.expr):
            for item in result if isinstance(result, list) else [result]:
                _at(item, node)
        return result

    @property
    def _hooks(self) -> str:
        return next(scope.hooks for scope in reversed(self._scopes) if scope.hooks)

    def _hooks_for(self, name: str) -> str | None:
        return next((scope.hooks for scope in reversed(self._scopes) if name in scope.names), None)

    def _temporary(self) -> str:
        return f"_gs_{next(self._numbers)}"

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        results = map(self.visit, statements)
        return [item for result in results for item in (result if isinstance(result, list) else [result])]

    def _rebind(self, names: Sequence[str]) -> list[ast.stmt]:
        hooked = [(name, self._hooks_for(name)) for name in names]
        return [_assign(name, _call(hooks, "rebind", name, _name(name))) for name, hooks in hooked if hooks]

    # Scopes

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        own = [part for statement in node.body for part in own_nodes(ast.Module([statement], []))]
        outer = [name for part in own if isinstance(part, ast.Nonlocal | ast.Global) for name in part.names]
        names = {part.id for part in own if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
        names = (names | {item.arg for item in _parameters(node.args)}) - set(outer)
        hooks = self._temporary()
        start = [_assign(hooks, ast.Call(_name(_START), [], []))]
        if not self._scopes:
            names |= self._closure
            self._arguments = [item.arg for item in _parameters(node.args)]
            start += [ast.Expr(_call(hooks, "notice", name, _name(name))) for name in outer if name in names]
        for item in _parameters(node.args):
            by_reference = (
                item.annotation is not None and ast.unparse(item.annotation).split(".")[-1] == "Ref"
            )
            start.append(_assign(item.arg, _call(hooks, "argument", item.arg, _name(item.arg), by_reference)))
        self._scopes.append(_Scope(names, hooks))
        for name in sorted(_named_in(own)):
            start += self._setter(name, is_local=name not in outer)
        body = self._block(node.body)
        self._scopes.pop()
        declarations = [item for item in body if isinstance(item, ast.Nonlocal | ast.Global)]
        node.body = [*declarations, *start, *(item for item in body if item not in declarations)]
        return node

    def _setter(self, name: str, is_local: bool) -> list[ast.stmt]:
        """A function for `name := value`, which may end up in a lambda that would keep the name to itself."""
        hooks = self._hooks_for(name)
        text = f"""
def {self._hooks}_{name}(_gs_value):
    {"nonlocal" if hooks else "global"} {name}
    {name} = {f"{hooks}.assign({name!r}, _gs_value)" if hooks else "_gs_value"}
    return {f"{hooks}.read({name!r}, {name})" if hooks else name}
"""
        statements = ast.parse(f"{name}: object{text}" if is_local else text).body
        for part in (part for statement in statements for part in ast.walk(statement)):
            vars(part).pop("lineno", None)
        return statements

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        return node

    def _visit_plain_scope(self, node: ast.Lambda | _Comprehension) -> ast.AST:
        if isinstance(node, ast.Lambda):
            names = [*(item.arg for item in _parameters(node.args)), *_named_in(own_nodes(node))]
        else:
            names = _stored(*(generator.target for generator in node.generators))
        self._scopes.append(_Scope(set(names)))
        self.generic_visit(node)
        self._scopes.pop()
        return node

    visit_Lambda = visit_ListComp = visit_GeneratorExp = _visit_plain_scope

    # Names and assignment

    def visit_Name(self, node: ast.Name) -> ast.expr:
        hooks = self._hooks_for(node.id)
        return _call(hooks, "read", node.id, node) if hooks and isinstance(node.ctx, ast.Load) else node

    def _visit_part(self, node: ast.Attribute | ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Del):
            node.value = _call(
                self._hooks, "attributes" if isinstance(node, ast.Attribute) else "items", node.value
            )
        return node

    visit_Attribute = visit_Subscript = _visit_part

    def _store(self, target: ast.expr, value: str) -> list[ast.stmt]:
        """Assigns the temporary `value`, one name or item at a time, since a later target may read an
        earlier.
        """
        if isinstance(target, ast.Name) and (hooks := self._hooks_for(target.id)):
            return [_assign(target.id, _call(hooks, "assign", target.id, _name(value)))]
        if not isinstance(target, ast.Tuple | ast.List):
            return [ast.Assign([self.visit(target)], _name(value))]
        places: list[ast.expr] = []
        stores: list[ast.stmt] = []
        for item in target.elts:
            part = ast.Name(self._temporary(), ast.Store())
            places.append(ast.Starred(part, ast.Store()) if isinstance(item, ast.Starred) else part)
            stores += self._store(item.value if isinstance(item, ast.Starred) else item, part.id)
        return [ast.Assign([ast.Tuple(places, ast.Store())], _name(value)), *stores]

    def _assignment(self, targets: list[ast.expr], value: ast.expr) -> list[ast.stmt]:
        held = self._temporary()
        return [_assign(held, value), *(item for target in targets for item in self._store(target, held))]

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        return self._assignment(node.targets, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        # The name keeps standing for its variable until the end, since the right side may read it too.
        result = self._temporary()
        return [
            _assign(result, self.visit_Name(_name(node.target.id))),
            ast.AugAssign(ast.Name(result, ast.Store()), node.op, self.visit(node.value)),
            *self._store(node.target, result),
        ]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt | list[ast.stmt]:
        if node.value is not None:
            value = self.visit(node.value)
            if isinstance(node.annotation, ast.Attribute) and node.annotation.attr in TYPES:
                value = _call(self._hooks, "convert", value, node.annotation)
            return self._assignment([node.target], value)
        if isinstance(node.target, ast.Name) and len(self._scopes) == 1 and node.target.id in self._arguments:
            name = node.target.id
            return _assign(name, _call(self._hooks, "declare", name, _name(name), _later(node.annotation)))
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        self.generic_visit(node)
        inner = itertools.takewhile(lambda scope: not scope.hooks, reversed(self._scopes))
        if any(node.target.id in scope.names for scope in inner):
            return node
        return ast.Call(_name(f"{self._hooks}_{node.target.id}"), [node.value], [])

    def visit_With(self, node: ast.With) -> ast.stmt:
        self.generic_visit(node)
        node.body[:0] = self._rebind(_stored(*(item.optional_vars for item in node.items)))
        return node

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        # A pattern may name constants, as in `case Mode.FAST`, but may hold no call.
        node.subject = self.visit(node.subject)
        for case in node.cases:
            case.body = self._block(case.body)
        return node

    # Expressions that Python would decide itself

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operator = "and" if isinstance(node.op, ast.And) else "or"
        result: ast.expr = self.visit(node.values[-1])
        for value in reversed(node.values[:-1]):
            result = _call(self._hooks, "logical", operator, self.visit(value), _later(result))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(self._hooks, "negate", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _call(self._hooks, "choose", node.test, _later(node.body), _later(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn):
            return node
        steps = zip(node.ops, node.comparators, strict=True)
        pairs = [
            ast.Tuple([ast.Constant(type(op).__name__), _later(right)], ast.Load()) for op, right in steps
        ]
        return _call(self._hooks, "compare", node.left, *pairs)

    def visit_Set(self, node: ast.Set | ast.Dict) -> ast.expr:
        self.generic_visit(node)
        return _call(self._hooks, "members", node)

    def visit_SetComp(self, node: ast.SetComp | ast.DictComp) -> ast.expr:
        self._visit_plain_scope(node)
        return _call(self._hooks, "members", node)

    visit_Dict, visit_DictComp = visit_Set, visit_SetComp

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        called = node.func.id if isinstance(node.func, ast.Name) else None
        if called in ("min", "max", "set", "frozenset"):
            node.func = _call(self._hooks, "builtin", node.func)
        elif called == "super" and not node.args and self._arguments:
            # Inside a lambda it could not find these for itself.
            node.args = [_name("__class__"), _name(self._arguments[0])]
        return node

    # Control flow

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch = self._temporary()
        result = [_assign(branch, _call(self._hooks, "branch", self.visit(node.test)))]
        result.append(ast.If(_call(branch, "then"), self._block(node.body), []))
        if node.orelse:
            result.append(ast.If(_call(branch, "otherwise"), self._block(node.orelse), []))
        return [*result, ast.Expr(_call(branch, "end"))]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        items = self.visit(node.iter)
        if isinstance(items, ast.Call) and isinstance(items.func, ast.Name) and items.func.id == "range":
            items.func = _call(self._hooks, "builtin", items.func)
        return self._loop(node, self.visit(node.target), items, _stored(node.target))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        forever = isinstance(node.test, ast.Constant) and node.test.value
        items = _call(self._hooks, "repeat", None if forever else _later(self.visit(node.test)))
        return self._loop(node, ast.Name(self._temporary(), ast.Store()), items, [])

    def _loop(
        self, node: ast.For | ast.While, target: ast.expr, items: ast.expr, names: list[str]
    ) -> list[ast.stmt]:
        loop = self._temporary()
        self._scopes[-1].loops.append(loop)
        body = [*self._rebind(names), *self._block(node.body)]
        self._scopes[-1].loops.pop()
        start = _assign(loop, _call(self._hooks, "iterate", items, bool(node.orelse)))
        return [start, ast.For(target, _name(loop), body, self._block(node.orelse))]

    def _visit_jump(self, node: ast.Break | ast.Continue) -> ast.stmt:
        loop = self._scopes[-1].loops[-1]
        traced = ast.If(_call(loop, "jump", type(node).__name__.lower()), [ast.Continue()], [])
        return ast.If(_call(loop, "is_python"), [node], [traced])

    visit_Break = visit_Continue = _visit_jump

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_call(self._hooks, "returning", node.value and self.visit(node.value)))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        self.generic_visit(node)
        node.test = _call(self._hooks, "holds", node.test)
        return node
