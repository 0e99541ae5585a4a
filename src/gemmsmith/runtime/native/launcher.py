"""The native launcher: one C function that runs any plan's steps, with no Python between them.

    int64_t launch(const void *program, void *stream, const uint64_t *values)

A program is a header, and then instructions of four words. Each step copies its arguments to the stack,
stores the run's values among them, and calls the driver or cuBLAS. Nothing is written to the program, so
threads may share one. The status is 0, or a function's code under the number of the call that failed.
"""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass
from typing import ClassVar

from gemmsmith.core.errors import UnavailableError
from gemmsmith.runtime.driver import CAPTURE_MODE_RELAXED
from gemmsmith.runtime.native import compiler, program
from gemmsmith.runtime.native.builder import INDEX, POINTER, Builder, Type, Value, Variable

_OLDEST_LLVMLITE = (0, 45)


@dataclass(frozen=True)
class Launcher:
    SIGNATURE: ClassVar[tuple[Type, ...]] = (POINTER, INDEX, POINTER)

    def write(self, code: Builder, processor: compiler.Processor) -> None:
        _Writer(code).write()


class _Writer:
    def __init__(self, code: Builder) -> None:
        self.code, (self.program, self.stream, self.values) = code, code.parameters
        self.header = program.Header(*code.integers(self.program, len(program.Header._fields)))
        self.handle = code.variable(code.index(0))

    def write(self) -> None:
        code, header = self.code, self.header
        current, device, is_pushed = (code.variable(code.index(0)) for _ in range(3))
        code.call(header.get_current, current.slot)
        with code.when(~current.get().equals(header.context), likely=False):
            with code.when(~current.get().equals(0)):
                # The caller's own context on this card needs modules and handles of its own.
                code.call(header.get_device, device.slot)
                self._check(device.get().equals(header.ordinal).cast("zext", INDEX), program.OTHER_CONTEXT)
            with code.when(self._is_well()):
                self._check(code.call(header.push, header.context), program.PUSH_CONTEXT)
                is_pushed.set(self._is_well().cast("zext", INDEX))
        with code.when(self._is_well()):
            lock, mode = code.variable(code.index(0)), code.variable(code.index(CAPTURE_MODE_RELAXED))
            with code.when(~header.pool.equals(0)):
                # A new handle allocates and a new kernel is loaded, which a graph capture would forbid.
                code.call(header.exchange_capture_mode, mode.slot)
                self._take_handle(lock)
            self._interpret()
            with code.when(~header.pool.equals(0)):
                self._exchange(lock.get(), 0)
                code.call(header.exchange_capture_mode, mode.slot)
        with code.when(is_pushed.get() > 0):
            code.call(header.pop, current.slot)

    def _take_handle(self, lock: Variable) -> None:
        """The first that no other thread is using."""
        code, pool = self.code, self.header.pool
        taken, turn = code.variable(code.index(0)), code.variable(code.index(0))
        with code.while_below(taken, 1):
            lock.set(pool + 8 + turn.get() % program.POOL_HANDLES * 16)
            taken.set(self._exchange(lock.get(), 1) ^ 1)
            turn.set(turn.get() + 1)
        place = lock.get().cast("inttoptr", POINTER) + 8
        self.handle.set(code.load(INDEX, place))
        with code.when(self.handle.get().equals(0), likely=False):
            create = code.load(INDEX, pool.cast("inttoptr", POINTER))
            self._check(code.call(create, self.handle.slot), program.CREATE_HANDLE)
            with code.when(self._is_well()):
                code.store(self.handle.get(), place)

    def _interpret(self) -> None:
        code, size = self.code, self.header.instruction_bytes
        frame, registers = (
            code.slot(program.FRAME_BYTES + 8 * program.MOST_ARGUMENTS, program.FRAME_ALIGNMENT),
            code.slot(32) + 32,
        )
        sources = {
            program.ZERO: code.index(0),
            program.FRAME: frame,
            program.STREAM.source: self.stream,
            program.HANDLE.source: self.handle.get(),
        }
        for number, value in sources.items():
            code.store(value, registers + 8 * number)
        position = code.variable(code.select(self._is_well(), code.index(0), size))
        with code.while_below(position, size) as at:
            operation, offset, source, last = code.integers(
                self.program + 8 * len(program.Header._fields) + at, 4
            )
            with code.when(operation.equals(program.COPY)):
                code.copy(source.cast("inttoptr", POINTER), frame, offset)
            with code.when(operation.equals(program.STORE)):
                word = code.load(INDEX, code.select(source < 0, registers, self.values) + source * 8)
                code.store(word + last, frame + offset)
            with code.when(operation.equals(program.CALL)):
                self._check(code.call(source, *code.integers(frame + offset, program.MOST_ARGUMENTS)), last)
            position.set(code.select(self._is_well(), at + 32, size))

    def _exchange(self, address: Value, word: int) -> Value:
        code = self.code
        pointer = address.cast("inttoptr", POINTER)
        return Value(code, INDEX, code.ir.atomic_rmw("xchg", pointer.node, code.index(word).node, "acq_rel"))

    def _check(self, returned: Value, number: Value | int) -> None:
        code, status = self.code, returned & 0xFFFFFFFF
        code.result.set(code.select(status > 0, status | code.typed(number, INDEX) << 32, 0))

    def _is_well(self) -> Value:
        return self.code.result.get().equals(0)


def load() -> compiler.Kernel | None:
    """None without llvmlite. A GPU does not need it, so one that Numba left too old or broken is no error."""
    return _load() if compiler.available() else None


@functools.cache
def _load() -> compiler.Kernel | None:
    version = importlib.import_module("llvmlite").__version__
    try:
        if tuple(map(int, version.split(".")[:2])) >= _OLDEST_LLVMLITE:
            return compiler.load(Launcher())
    except (UnavailableError, ValueError) as error:
        compiler.log.debug("launching from Python: %s", error)
    return None
