"""Printing and assertions, on a GPU and in the simulator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gemmsmith.core import dtypes
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr
from gemmsmith.language.tracing import buffers
from gemmsmith.language.tracing.buffers import Buffer
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.control import Branch
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Value, operand, static
from gemmsmith.language.tracing.values import condition as truth
from gemmsmith.language.vocabulary import loops, memory

_LONGEST_MESSAGE = 1024


def print_value(obj: object = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints lines that begin with the block and the thread.

    Each thread prints a number, a message or its own local buffer. One prints any other tile, element by
    element: the first that is here, or the first of the warp that `warp_group_id` and `warp_id` name.
    """
    builder = current()
    thread, text = Value(builder.kernel("T.print").thread), _as_text(msg)
    if obj is None or isinstance(obj, str):
        _print_line(" ".join(filter(None, (text, _as_text(obj or "")))))
    elif not isinstance(obj, Buffer):
        _print_line(f"{text} = " if text else "", _number(obj))
    elif buffers.box(obj, "what T.print shows").node.scope == "local":
        _print_elements(text or _as_text(obj.name), obj, obj.shape)
    else:
        builder.together("T.print of a tile")
        shown = obj
        if obj.node.scope in ("fragment", "tmem"):
            shown = memory.alloc_scratch(obj.shape, obj.dtype, "printed")
            memory.copy(obj, shown)
        first = 128 * static(warp_group_id, "warp_group_id", 0, 7) + 32 * static(warp_id, "warp_id", 0, 31)
        for _ in _in_thread(thread, first) if first else loops.parallel((1,)):
            _print_elements(text or _as_text(obj.name), shown, obj.shape)


def _in_thread(thread: Value, number: int) -> Iterator[tuple[Value, ...]]:
    branch = Branch(thread == number)
    if not branch.then():
        raise error(f"T.print names thread {number}, which the block lacks", "name a warp that it has")
    yield ()
    branch.end()


def _print_elements(name: str, source: Buffer, shape: Sequence[int]) -> None:
    for indices in loops.nested(shape):
        _print_line(f"{name}[", *_listed(indices), "] = ", _number(source[indices]))


def _print_line(*parts: str | Expr) -> None:
    builder = current()
    launch = builder.kernel("T.print")
    block, thread = _listed([Value(index) for index in launch.block]), _number(Value(launch.thread))
    builder.emit(tile.Print(("block (", *block, ") thread ", thread, ": ", *parts), location=here()))


def _listed(values: Sequence[Value]) -> list[str | Expr]:
    return [part for value in values for part in (", ", _number(value))][1:]


def _number(value: object) -> Expr:
    given = operand(value, "for T.print")
    expr = arith.const(given, dtypes.float64) if isinstance(given, float) else arith.as_expr(given)
    if expr.dtype.itemsize == 8:
        return expr
    return arith.cast(expr, dtypes.float32 if expr.dtype.is_float else dtypes.int64)


def _as_text(message: object) -> str:
    """With escapes for whatever a terminal would act on."""
    if len(text := str(message)) > _LONGEST_MESSAGE:
        raise error(f"the message has {len(text)} characters", f"keep it within {_LONGEST_MESSAGE}")
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def device_assert(condition: object, msg: str = "", no_stack_info: bool = False) -> None:
    """Ends the launch with an error, at this line, if the condition is false in any thread."""
    current().kernel("T.device_assert")
    branch = Branch(Value(arith.not_(truth(condition))))
    if branch.then():
        current().emit(tile.Trap(_as_text(msg) or "T.device_assert", location=here()))
    branch.end()
