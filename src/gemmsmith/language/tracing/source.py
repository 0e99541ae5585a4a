"""Source locations in the author's code: the present line, a function's syntax, and the line to blame."""

from __future__ import annotations

import ast
import contextlib
import difflib
import functools
import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, FunctionType

from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INTERNAL = (*(os.path.join(_PACKAGE, part, "") for part in ("language", "ir", "core")), contextlib.__file__)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LANGUAGE = "gemmsmith.language"
_TARGETS = re.compile(r"\s*(?:for\s+([\w\s,()]+?)\s+in\b|([\w\s.,()]+?)\s*(?::[^=]+)?=(?!=))")
# The start of a call or of another statement, whose `=` is that of a keyword argument.
_NOT_TARGETS = re.compile(r"\w\s*\(|\w\s+\w")
_ALLOCATES = re.compile(r"alloc|empty\(|view\(|reshape\(|Tensor\(")


class CompileTypeError(CompileError, TypeError):
    """A call in a kernel has an argument that its function does not take."""


def here() -> Location:
    """The innermost line being run that is not the language's own."""
    frame = _authors_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno)


def literals_in_subscript() -> list[int | None]:
    """Each index of the subscript that the author's code is evaluating, if it is written as an integer."""
    frame = _authors_frame()
    first, last, start, end = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
    try:
        text = [line.encode() for line in lines[(first or 1) - 1 : last]]
        text[-1] = text[-1][:end]
        node = ast.parse(b"(" + b"".join(text)[start:] + b")", mode="eval").body
    except (IndexError, SyntaxError):
        return []
    if not isinstance(node, ast.Subscript):
        return []
    spelt = map(ast.unparse, node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice])
    return [int(index) if re.fullmatch(r"-?\d+", index) else None for index in spelt]


def _authors_frame() -> FrameType:
    frame: FrameType = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return frame


def error(message: str, remedy: str, *notes: tuple[str, Location]) -> CompileError:
    """An error at the present line."""
    return CompileError(message, here(), remedy=remedy, notes=notes)


def names_bound_at(location: Location) -> list[str]:
    """What a line assigns or loops over. These names only label generated code and messages."""
    match = _TARGETS.match(linecache.getline(location.file, location.line))
    targets = match[1] or match[2] if match else ""
    return [] if _NOT_TARGETS.search(targets) else re.findall(r"\b([^\W\d]\w*)\b(?!\.)", targets)


def allocated_at(location: Location) -> list[str]:
    """The names that a line gives to buffers. Of `i, S = T.get_lane_idx(), T.alloc_shared(...)`, `S`."""
    names = names_bound_at(location)
    with contextlib.suppress(SyntaxError):
        match ast.parse(linecache.getline(location.file, location.line).strip()).body if names[1:] else []:
            case [ast.Assign(value=ast.Tuple(values))] if len(values) == len(names):
                pairs = zip(names, map(ast.unparse, values), strict=True)
                return [name for name, value in pairs if _ALLOCATES.search(value)] or names
    return names


def start_of(function: FunctionType) -> Location:
    """The `def` line, which follows any decorators."""
    file, first = function.__code__.co_filename, function.__code__.co_firstlineno
    lines = linecache.getlines(file)[first - 1 :]
    offset = next((n for n, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    return Location(file, first + offset)


def lines_of(function: FunctionType) -> Sequence[str]:
    """The file or notebook cell that defines `function`, as it is now."""
    linecache.checkcache(function.__code__.co_filename)
    return linecache.getlines(function.__code__.co_filename, function.__globals__)


def syntax_of(code: CodeType, lines: Sequence[str]) -> ast.FunctionDef | None:
    """The definition that was compiled to `code`. It is shared, so copy it before changing it."""
    return _definitions("".join(lines)).get((code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    try:
        module = ast.parse(text)
    except SyntaxError:
        # The file has been edited since it was imported.
        return {}
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    return {
        (node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])): node
        for node in functions
    }


@contextlib.contextmanager
def blaming(kernel: Location) -> Iterator[None]:
    """Turns an exception from the author's Python into a `CompileError` at the line that raised it."""
    try:
        yield
    except CompileError:
        raise
    except Exception as cause:
        steps = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(cause.__traceback__)]
        own = [
            Location(file, line)
            for file, line in steps
            if file == kernel.file or not file.startswith((*_INTERNAL, *_INSTALLED, "<string>"))
        ]
        kind = CompileTypeError if isinstance(cause, TypeError) else CompileError
        raise kind(
            f"{type(cause).__name__}: {cause}" if str(cause) else type(cause).__name__,
            own[-1] if own else kernel,
            remedy=_remedy(cause),
        ) from cause


# TileLang's names that the language does without, each with what to use.
_LEFT_OUT = {
    r"call_extern|import_source|call_intrin|call_pure_extern": "write it in the language, as a @T.macro",
    r"access_ptr|address_of|ptr|make_tensor|ptx_cp_async": "there are no pointers: use tensors and tiles",
    r"attr|evaluate|comm_reducer|tvm_\w+|s?block\w*|Let\w*|IntImm|FloatImm": "so are all of TVM's objects",
    r"\w*gemm_sp\w*": "there are no sparse products: expand the operand, and use T.gemm",
    r"\w*(mfma|fnuz|rocm)\w*": "kernels run on NVIDIA's GPUs only",
}


def left_out(name: str) -> str | None:
    """Why the language lacks this name of TileLang's, if that is on purpose."""
    return next(
        (f"T.{name} is left out; {why}" for names, why in _LEFT_OUT.items() if re.fullmatch(names, name)),
        None,
    )


def _remedy(cause: Exception) -> str:
    language = sys.modules[_LANGUAGE]
    if isinstance(cause, AttributeError) and cause.obj is language:
        if (instead := left_out(cause.name or "")) is not None:
            return instead
        near = difflib.get_close_matches(cause.name or "", language.__all__, n=1, cutoff=0.8)
        return f"use T.{near[0]}" if near else "the language has no such name: see docs/language.md"
    return "this line runs as Python while the kernel is compiled: correct it or its inputs"
