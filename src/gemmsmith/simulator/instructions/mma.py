"""mma.sync. A run of them on different accumulators is computed at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine
from gemmsmith.ir.expr import Expr
from gemmsmith.simulator import formats, fragments
from gemmsmith.simulator.expressions import Expressions, Node, union, vector_operand
from gemmsmith.simulator.lanes import Array
from gemmsmith.simulator.models import Run, models
from gemmsmith.simulator.state import Step, Warp

_FLOAT8 = {dtypes.float8_e4m3fn, dtypes.float8_e5m2}
INT8 = {dtypes.int8, dtypes.uint8}
# Inputs that may be mixed, their accumulators, and the K of mma.sync.m16n8.
_FAMILIES = (
    ({dtypes.float16}, (dtypes.float32, dtypes.float16), (8, 16)),
    ({dtypes.bfloat16}, (dtypes.float32,), (8, 16)),
    ({dtypes.tfloat32}, (dtypes.float32,), (4, 8)),
    (_FLOAT8, (dtypes.float32, dtypes.float16), (32,)),
    (INT8, (dtypes.int32,), (16, 32)),
    ({dtypes.float64}, (dtypes.float64,), (4, 8, 16)),
)


def depths(product: machine.Mma | machine.Wgmma) -> tuple[int, ...]:
    """The Ks of mma.sync for its types. There are none if no tensor core takes them."""
    inputs = {product.a_type, product.b_type}
    return next((ks for mixed, sums, ks in _FAMILIES if inputs <= mixed and product.d_type in sums), ())


def _has_form(statement: machine.Mma, target: Target) -> bool:
    (m, n, k), dtype = statement.shape, statement.a_type
    if k not in depths(statement) or n != 8:
        return False
    if dtype is dtypes.float64:
        return (m, k) == (8, 4) or (m == 16 and target.capability >= 90)
    return m == 16 and (target.has_float8 or dtype not in _FLOAT8)


def packing(dtype: DType) -> int:
    """Elements in one register."""
    return max(4 // dtype.itemsize, 1)


def _form(statement: machine.Mma) -> tuple[object, ...]:
    return (
        statement.shape,
        statement.d_type,
        statement.a_type,
        statement.b_type,
        statement.d.file,
        statement.location,
    )


def _words(exprs: Sequence[Expr], count: int, dtype: DType, scope: Expressions) -> tuple[Node, ...]:
    word = dtypes.float64 if dtype is dtypes.float64 else dtypes.uint32
    if len(exprs) != count or any(expr.dtype is not word for expr in exprs):
        raise SimulationError(f"this mma.sync takes a {dtype} operand in {count} {word} registers")
    return tuple(map(scope.node, exprs))


def _matrices(operands: list[tuple[Node, ...]], dtype: DType, layout: Array) -> Callable[[Warp], Array]:
    """Evaluates one operand of each product as a stack of float64 matrices."""
    places = {words: place for place, words in enumerate(dict.fromkeys(operands))}
    evaluate = vector_operand([word for words in places for word in words])
    chosen = np.array([places[words] for words in operands])

    def stack(warp: Warp) -> Array:
        elements = formats.multiplicand(np.ascontiguousarray(evaluate(warp)), dtype)
        return elements.reshape(len(places), -1).take(layout, axis=1).take(chosen, axis=0)

    return stack


@models(machine.Mma, on=_has_form)
class Products(Run):
    """Products of one form that run at once, since none uses an earlier one's result."""

    def __init__(self, first: machine.Mma, scope: Expressions) -> None:
        self._first, self._scope = first, scope
        m, n, k = first.shape
        self._a_map = fragments.a_operand(m, k, packing(first.a_type))
        self._b_map = fragments.b_operand(k, packing(first.b_type))
        self._d_map = fragments.accumulator(m, n, packing(first.d_type))
        self._bank, self._written = scope.bank(first.d.file), 0
        self._a: list[tuple[Node, ...]] = []
        self._b: list[tuple[Node, ...]] = []
        self._rows: list[int] = []
        self.take(first)

    def take(self, statement: machine.Statement) -> bool:
        if not isinstance(statement, machine.Mma) or _form(statement) != _form(self._first):
            return False
        a = _words(statement.a, len(self._a_map), statement.a_type, self._scope)
        b = _words(statement.b, len(self._b_map), statement.b_type, self._scope)
        _, rows, written = self._scope.vector(
            statement.d, len(self._d_map), max(statement.d_type.itemsize, 4)
        )
        if self._written & (written | union([*a, *b]).get(self._bank, 0)):
            return False
        self._written |= written
        self._a.append(a)
        self._b.append(b)
        self._rows += range(rows.start, rows.stop)
        return True

    def step(self) -> Step:
        first, number, written, rows = self._first, self._bank, self._written, np.array(self._rows)
        (m, n, k), held, count = first.shape, formats.storage(first.d_type), len(self._a)
        a = _matrices(self._a, first.a_type, fragments.inverse(self._a_map, m, k))
        b = _matrices(self._b, first.b_type, fragments.inverse(self._b_map, k, n))
        positions = np.concatenate([self._d_map + m * n * place for place in range(count)])

        def step(warp: Warp) -> None:
            warp.matrix_collective("mma.sync", count)
            products, bank = (a(warp) @ b(warp)).take(positions), warp.banks[number]
            bank.check_defined(written)
            bank.note_write(first, written)
            accumulators = bank.values.view(held)
            accumulators[rows] = formats.accumulate(products, accumulators.take(rows, axis=0), first.d_type)

        return step
