"""Keys for compiled kernels, from the Python values that they were made from.

A key follows what a function can read: its globals, closure and defaults, and from there containers,
attributes, arrays and the author's other functions. An installed library's code counts as constant.
"""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
import math
import os
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableSequence, Set
from enum import Enum
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gemmsmith import language
from gemmsmith.core.memo import Memo
from gemmsmith.language.tracing import source

_EXACT = frozenset({int, str, bool, bytes, range, language.Dtype, type(None)})
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_INSTALLED = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
# Methods that only add to their object, as when a function logs its traces.
_WRITERS = frozenset({"append", "appendleft", "extend", "add", "write", "put"})
# What an array tells without giving its elements.
_LAYOUT = frozenset({"__len__", "size", "stride", "numel", "dim", "element_size", "is_contiguous"})
# Code that uses one of these may read attributes that it does not name.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter"})
# The elements of another library's array are fetched only if it is this small.
_MOST_FETCHED = 4096
_ABSENT = object()


class Surroundings:
    """All that a function reads besides its arguments, any of which may change between calls."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        # One token for each state, so that the keys that hold it stay small.
        self._tokens: Memo[Hashable, object] = Memo()

    def key(self, arguments: Iterable[Any] = ()) -> tuple[Hashable, Hashable]:
        """That of the surroundings, and that of these compile-time arguments."""
        walk = _Walk(self._function)
        state = walk.key(walk.read_by(self._function))
        return self._tokens.get(state) or self._tokens.keep(state, object()), walk.key(arguments)

    def settle(self, token: Hashable) -> None:
        """Ends a trace that began under `token`. What it changed itself, such as a count, is no change."""
        walk = _Walk(self._function)
        self._tokens.keep(walk.key(walk.read_by(self._function)), token)


class _Reads(NamedTuple):
    """What a function's code mentions."""

    code: CodeType
    # Each global or closure variable, with each chain of attributes that is taken from it.
    paths: dict[str, list[tuple[str, ...]]]
    names: frozenset[str]
    # Each module that it imports, alone and with each name that it takes from there.
    imports: tuple[tuple[str, ...], ...]


class _Identity:
    """Equal for one object, which it does not keep alive."""

    def __init__(self, target: object) -> None:
        self._id, self._target = id(target), weakref.ref(target)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._target() is other._target() is not None


class _Walk:
    """Lists what some values lead to. Of an object, it takes the attributes that the code names."""

    def __init__(self, root: FunctionType) -> None:
        self._root = root
        self._parts: list[object] = []
        # Each object met so far, with its place in the order of meeting.
        self._seen: dict[int, tuple[int, object]] = {}
        self._names: set[str] = set()
        self._attributes: list[tuple[int, str, object]] = []

    def key(self, values: Iterable[Any]) -> Hashable:
        self._parts = []
        queue = deque(values)
        while queue:
            value = queue.popleft()
            if type(value) in _EXACT:
                self._parts += (type(value), value)
            else:
                queue += self._visit(value)
            if not queue and self._attributes:
                queue += self._named_attributes()
        return tuple(self._parts)

    def _named_attributes(self) -> list[object]:
        takes_all, waiting, taken = not self._names.isdisjoint(_REFLECTION), [], []
        for owner, name, value in self._attributes:
            if takes_all or name in self._names:
                self._parts += (owner, name)
                taken.append(value)
            else:
                waiting.append((owner, name, value))
        self._attributes = waiting
        return taken

    def _visit(self, value: Any) -> Iterable[object]:
        """Notes what the value itself is, and gives the values inside it."""
        kind, note = type(value), self._parts.append
        if isinstance(value, ModuleType) and not self._is_authors(
            getattr(value, "__file__", None), value.__name__
        ):
            note(value)
            return ()
        note(kind)
        if isinstance(value, float | complex | np.generic):
            note(repr(value.tobytes() if isinstance(value, np.generic) else value))
            return ()
        if id(value) in self._seen:
            note(self._seen[id(value)][0])
            return ()
        if not isinstance(value, tuple):
            self._seen[id(value)] = len(self._seen), value
        if isinstance(value, FunctionType):
            note(value)
            return self.read_by(value)
        if isinstance(value, MethodType | BuiltinMethodType):
            note(value.__name__)
            return value.__self__, getattr(value, "__func__", None)
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, functools.cached_property):
            return (value.func,)
        if hasattr(kind, "__dlpack__") or hasattr(kind, "__array__") or kind is memoryview:
            return self._elements(value)
        return [*self._items(value), *self._members(value)]

    def _elements(self, array: Any) -> Iterable[object]:
        self._parts.append(_layout(array))
        is_small = math.prod(getattr(array, "shape", ())) <= _MOST_FETCHED
        if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
            if (host := np.asarray(array)).dtype.hasobject:
                return (host.tolist(),)
            self._parts.append(hashlib.blake2b(host.tobytes()).digest())
        elif hasattr(array, "aval"):
            # JAX's arrays never change.
            self._parts.append(_Identity(array))
        elif hasattr(array, "is_inference") and not (array.is_inference() or (array.is_cpu and is_small)):
            # PyTorch counts the writes to a tensor, which spares a wait for the GPU.
            self._parts += (_Identity(array), array._version)
        elif is_small and hasattr(array, "tolist"):
            return (array.tolist(),)
        else:
            # What cannot be compared equals nothing, so its kernel is made anew each time.
            self._parts.append(object())
        return ()

    def _items(self, value: Any) -> list[object]:
        if isinstance(value, Mapping):
            items = [part for pair in list(value.items()) for part in pair]
        elif isinstance(value, tuple | MutableSequence | Set):
            items = list(value)
        else:
            is_opaque = type(value).__hash__ is None and not hasattr(value, "__dict__") and not _slots(value)
            self._parts.append(object() if is_opaque else _hashable(value))
            return []
        self._parts.append(len(items))
        return items

    def _members(self, value: Any) -> list[object]:
        """Those that are used without being named. The others wait until some code names them."""
        if isinstance(value, Enum):
            return []
        if isinstance(value, type):
            if not self._is_authors_class(value):
                return []
            members, now = dict(vars(value)), list[object](value.__bases__)
        else:
            members = {**getattr(value, "__dict__", {}), **_slots(value)}
            now = [type(value)] if self._is_authors_class(type(value)) else []
            if not now and not isinstance(value, ModuleType) and type(value).__hash__ is not None:
                # A library's object, such as a logger or a layer, gives only its settings and what it wraps.
                now = [members.get("__wrapped__")]
                members = {name: x for name, x in members.items() if isinstance(x, int | float | str | tuple)}
        if type(value).__hash__ is None or hasattr(type(value), "__dataclass_fields__"):
            # It compares by its contents, which `==` reads without naming them.
            self._parts += members
            return [*now, *members.values()]
        for name, member in members.items():
            if not name.startswith("__"):
                self._attributes.append((self._seen.get(id(value), (-1,))[0], name, member))
            elif isinstance(member, FunctionType) and member.__code__.co_filename != "<string>":
                now.append(member)
        return now

    def read_by(self, function: FunctionType) -> Iterator[object]:
        code, scope = function.__code__, function.__globals__
        if function is not self._root and not self._is_authors(code.co_filename, scope.get("__name__")):
            # Such as a macro, or a cache around a helper.
            yield getattr(function, "__wrapped__", None)
            return
        # By identity, since a code object's hash is slow.
        reads = _READS.get(id(code)) or _READS.keep(id(code), _reads_of(function))
        self._names |= reads.names
        self._parts.append(id(code))
        yield from (*(function.__defaults__ or ()), function.__kwdefaults__)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, chains in reads.paths.items():
            try:
                value = cells[name].cell_contents if name in cells else scope.get(name, _ABSENT)
            except ValueError:
                continue
            if value is sys.modules["gemmsmith"] or value is language:
                continue
            if value is not _ABSENT:
                self._parts.append(name)
                for chain in chains:
                    yield _followed(value, chain)
        for name, *attributes in reads.imports:
            module = sys.modules.get(f"{scope.get('__package__')}.{name}".rstrip(".")) or sys.modules.get(
                name
            )
            yield _followed(module, attributes)

    def _is_authors(self, file: str | None, module: str | None) -> bool:
        """Whether code is the kernel author's: not installed, or installed in one package with the kernel."""
        if file is None:
            return module is not None and module not in sys.builtin_module_names
        package = self._root.__globals__.get("__name__", "").partition(".")[0]
        is_beside = (module or "").partition(".")[0] == package
        return not file.startswith(_OURS) and (is_beside or not file.startswith(_INSTALLED))

    def _is_authors_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return self._is_authors(getattr(module, "__file__", None), kind.__module__)


def _followed(value: Any, attributes: Iterable[str]) -> object:
    """The end of a path such as `config.tile.rows`, or as much of it as can be followed."""
    for name in attributes:
        if name in _WRITERS and isinstance(getattr(value, name, None), BuiltinMethodType):
            return None
        if name in _LAYOUT and hasattr(type(value), "__dlpack__"):
            return _layout(value)
        try:
            value = getattr(value, name)
        except Exception:
            # The trace reports it, if it gets that far.
            break
    return value


def _hashable(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return None
    return value


def _layout(array: Any) -> Hashable:
    strides = array.stride() if hasattr(array, "stride") else getattr(array, "strides", None)
    return tuple(getattr(array, "shape", ())), str(getattr(array, "dtype", None)), strides


def _slots(value: object) -> dict[str, object]:
    kinds = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    names = (name for kind in kinds for name, x in vars(kind).items() if isinstance(x, MemberDescriptorType))
    return {name: getattr(value, name, None) for name in names}


_READS: Memo[int, _Reads] = Memo(1024)


def _reads_of(function: FunctionType) -> _Reads:
    codes = list(_nested(function.__code__))
    local = {name for code in codes for name in (*code.co_varnames, *code.co_cellvars)}
    free = set(function.__code__.co_freevars)
    paths = [path for code in codes for path in _paths_in(code, free)]
    # The language evaluates annotations, of which Python compiles only some.
    for annotation in _annotations(function):
        codes += (inner := list(_nested(annotation)))
        paths += (path for code in inner for path in _paths_in(code, free) if path[0] not in local - free)
    names = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    if "globals" in names:
        paths += ((name,) for name in sorted(names))
    imports: list[tuple[str, ...]] = []
    for step in (step for code in codes for step in dis.get_instructions(code)):
        if step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            imports.append((step.argval,) if step.opname == "IMPORT_NAME" else (imports[-1][0], step.argval))
    chains: dict[str, list[tuple[str, ...]]] = {}
    for path in dict.fromkeys(paths):
        chains.setdefault(path[0], []).append(path[1:])
    return _Reads(function.__code__, chains, frozenset(names), tuple(imports))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _annotations(function: FunctionType) -> Iterator[CodeType]:
    syntax = source.syntax_of(function.__code__, source.lines_of(function))
    for node in (node for statement in getattr(syntax, "body", ()) for node in ast.walk(statement)):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            yield compile(ast.Expression(node.annotation), "<annotation>", "eval")


def _paths_in(code: CodeType, free: set[str]) -> Iterator[tuple[str, ...]]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PRECALL")]
    for place, step in enumerate(steps):
        is_free = step.opname.startswith("LOAD") and step.opname.endswith("DEREF") and step.argval in free
        if not is_free and step.opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
            continue
        end = place + 1
        while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        is_measured = steps[place - 1].argval == "len" and steps[end].opname == "CALL"
        yield *(part.argval for part in steps[place:end]), *["__len__"] * is_measured
