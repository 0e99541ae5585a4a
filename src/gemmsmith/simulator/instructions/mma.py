"""Models of `mma.sync` and `wgmma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import RaceError, SimulationError
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine
from gemmsmith.ir.expr import Expr
from gemmsmith.simulator import formats, lanes, layouts
from gemmsmith.simulator.expressions import Expressions, Node, union, vector_operand
from gemmsmith.simulator.lanes import ALL, Array
from gemmsmith.simulator.memory import sites
from gemmsmith.simulator.memory.races import Access, Background, Mark
from gemmsmith.simulator.memory.spaces import RANK_SHIFT
from gemmsmith.simulator.program import FusedSteps, models
from gemmsmith.simulator.queues import PendingWgmma, SharedOperand
from gemmsmith.simulator.registers import Bank, Claim
from gemmsmith.simulator.scheduler import Pauses, Sleep
from gemmsmith.simulator.state import Block, Step, Warp

# mma.sync. A run of them on different accumulators is computed at once.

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


def _has_mma_form(statement: machine.Mma, target: Target) -> bool:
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


@models(machine.Mma, on=_has_mma_form)
class Products(FusedSteps):
    """Products of one form that run at once, since none uses an earlier one's result."""

    def __init__(self, first: machine.Mma, scope: Expressions) -> None:
        self._first, self._scope = first, scope
        m, n, k = first.shape
        self._a_map = layouts.a_operand(m, k, packing(first.a_type))
        self._b_map = layouts.b_operand(k, packing(first.b_type))
        self._d_map = layouts.accumulator(m, n, packing(first.d_type))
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
        a = _matrices(self._a, first.a_type, layouts.inverse(self._a_map, m, k))
        b = _matrices(self._b, first.b_type, layouts.inverse(self._b_map, k, n))
        positions = np.concatenate([self._d_map + m * n * place for place in range(count)])

        def step(warp: Warp) -> None:
            warp.matrix_collective("mma.sync", count)
            products, bank = (a(warp) @ b(warp)).take(positions), warp.banks[number]
            bank.check_defined(written)
            bank.note_write(first, written)
            accumulators = bank.values.view(held)
            accumulators[rows] = formats.accumulate(products, accumulators.take(rows, axis=0), first.d_type)

        return step


# wgmma. Each warp computes its own 16 rows, and the first of a warpgroup to come decodes B for all four.

# The significant bits that Hopper keeps when it sums products of float8 values.
FLOAT8_ACCUMULATOR_BITS = 14
DESCRIPTOR_BITS = (1 << 64) - 1
_ROWS = 16
_PRODUCT = Background("wgmma", "call T.wait_wgmma, and only then release the operands", async_proxy=True)


def read_operand(
    block: Block, operand: layouts.DescribedOperand, dtype: DType, access: Access
) -> SharedOperand:
    site = sites.in_shared(block, operand.chunks + (block.rank << RANK_SHIFT), 16)
    assert site.shadow is not None
    writes = site.shadow.share(site.place, access)
    elements = block.shared.bytes.view(formats.storage(dtype)).take(operand.elements)
    return SharedOperand(formats.multiplicand(elements, dtype), site.shadow, site.place, writes)


def _check_fenced(warp: Warp, bank: Bank, registers: int) -> None:
    if bank.touched & registers or not warp.products.has_fenced:
        use = bank.last_use if bank.touched & registers else None
        raise RaceError(
            f"missing wgmma fence: none separates this wgmma from earlier uses of {bank.name(registers)}",
            notes=[(f"`{bank.file.name}` was last used here:", use.location)] if use else [],
            remedy="call T.wait_wgmma before any other use of these registers, and start the next "
            "product after it",
        )


def _claim_accumulator(warp: Warp, bank: Bank, registers: int, statement: machine.Wgmma) -> Claim:
    _check_fenced(warp, bank, registers)
    queue = warp.products
    if (bank, registers) not in queue.accumulators:
        if any(other is bank and taken & registers for other, taken in queue.accumulators):
            raise RaceError(f"missing wgmma fence: products of different shapes share {bank.name(registers)}")
        queue.accumulators.add((bank, registers))
    if any(claim.registers & registers and not claim.writes for claim in bank.claims):
        bank.check_idle(registers, writing=True)
    return Claim(registers, True, statement)


def _join_product(warp: Warp, statement: machine.Wgmma, a: int | None, b: int) -> tuple[PendingWgmma, Access]:
    queue, group = warp.products, warp.products.warpgroup
    if len(group.members) != 4:
        raise SimulationError("wgmma needs a whole warpgroup of 128 threads")
    product = group.forming.get(queue.issued)
    marks: list[Mark] = [] if product is None else product.marks
    access = Access(warp, "read", ALL, agent=group, marks=marks)
    if product is None:
        operand = layouts.operand(
            b, range(statement.n), statement.b_type.itemsize, statement.b_mn_major, False
        )
        right = read_operand(warp.block, operand, statement.b_type, access)
        product = group.forming[queue.issued] = PendingWgmma(statement, (a, b), right, marks)
        warp.block.admit(access)
    elif product.statement is not statement or product.descriptors != (a, b):
        raise SimulationError(
            "the four warps of a warpgroup must issue the same wgmma with the same descriptors",
            notes=[("another warp issued this one instead:", product.statement.location)],
        )
    else:
        for write in product.b.writes:
            product.b.shadow.check(write, access, product.b.place)
    product.issued[warp.some_lanes] = warp.converged
    if len(product.issued) == 4:
        del group.forming[queue.issued]
        warp.launch.scheduler.wake(group.sleepers)
    queue.issued += 1
    return product, access


def _has_wgmma_form(statement: machine.Wgmma, target: Target) -> bool:
    dtype, n = statement.a_type, statement.n
    return (
        target.tensor_core == "wgmma"
        and bool(depths(statement))
        and dtype is not dtypes.float64
        and 0 < n <= 256
        and n % (16 if dtype in INT8 and n > 32 else 8) == 0
        and (dtype.itemsize == 2 or not (statement.a_mn_major or statement.b_mn_major))
        and not (statement.a_mn_major and isinstance(statement.a, machine.Registers))
    )


@models(machine.Wgmma, on=_has_wgmma_form, background=_PRODUCT)
def wgmma(statement: machine.Wgmma, scope: Expressions) -> Step:
    a_type, d_type = statement.a_type, statement.d_type
    k, held = layouts.K_BYTES // a_type.itemsize, formats.storage(d_type)
    layout = layouts.accumulator(_ROWS, statement.n, packing(d_type))
    d_bank, d_rows, d_registers = scope.vector(statement.d, len(layout))
    b, accumulate = scope.operand(statement.b), scope.operand(statement.accumulate)
    a = None if isinstance(statement.a, machine.Registers) else scope.operand(statement.a)
    a_vector = scope.vector(statement.a, 4) if isinstance(statement.a, machine.Registers) else None
    a_layout = layouts.inverse(layouts.a_operand(_ROWS, k, packing(a_type)), _ROWS, k)
    bits = FLOAT8_ACCUMULATOR_BITS if a_type in formats.FLOAT8_FRACTION_BITS else 24

    def a_from_registers(warp: Warp, claims: list[tuple[Bank, Claim]]) -> Array:
        assert a_vector is not None
        bank, registers = warp.banks[a_vector[0]], a_vector[2]
        bank.check_idle(registers, writing=False)
        bank.check_defined(registers)
        _check_fenced(warp, bank, registers)
        claims.append((bank, Claim(registers, False, statement)))
        return formats.multiplicand(bank.values[a_vector[1]], a_type).take(a_layout)

    def step(warp: Warp) -> None:
        warp.matrix_collective("wgmma.mma_async")
        a_descriptor = None if a is None else lanes.uniform(a(warp), ALL, "a descriptor") & DESCRIPTOR_BITS
        b_descriptor = lanes.uniform(b(warp), ALL, "a descriptor") & DESCRIPTOR_BITS
        product, access = _join_product(warp, statement, a_descriptor, b_descriptor)
        bank = warp.banks[d_bank]
        claims = [(bank, _claim_accumulator(warp, bank, d_registers, statement))]
        if a_descriptor is None:
            left = a_from_registers(warp, claims)
        else:
            rows = range(warp.number % 4 * _ROWS, (warp.number % 4 + 1) * _ROWS)
            operand = layouts.operand(a_descriptor, rows, a_type.itemsize, statement.a_mn_major, False)
            left = read_operand(warp.block, operand, a_type, access).rows
        accumulators, previous = bank.values.view(held), None
        if lanes.uniform(accumulate(warp), ALL, "whether to accumulate"):
            bank.check_defined(d_registers)
            previous = accumulators[d_rows]
        accumulators[d_rows] = formats.accumulate(
            np.take(left @ product.b.rows.T, layout), previous, d_type, bits
        )
        bank.undefined &= ~d_registers
        for holder, claim in claims:
            holder.claim(claim)
        warp.products.open.append((product, claims))

    return step


@models(machine.PinRegisters)
def pin_registers(statement: machine.PinRegisters, scope: Expressions) -> None:
    """It matters only to the C++ compiler."""


def fence(warp: Warp) -> None:
    warp.matrix_collective("wgmma.fence")
    warp.products.has_fenced = True
    warp.products.accumulators.clear()
    for bank in warp.banks:
        bank.touched = 0


def commit(warp: Warp) -> None:
    warp.matrix_collective("wgmma.commit_group")
    warp.products.groups.append(warp.products.open)
    warp.products.open = []


def wait(warp: Warp, pending: int) -> Pauses:
    warp.matrix_collective("wgmma.wait_group")
    queue = warp.products
    while len(queue.groups) > pending:
        for product, claims in queue.groups.pop(0):
            while len(product.issued) < 4:
                yield Sleep(
                    queue.warpgroup.sleepers, lambda: "for a wgmma that part of its warpgroup never issues"
                )
            warp.clock = warp.clock.including(product.issued)
            product.marks.append((warp, warp.time))
            for bank, claim in claims:
                bank.release(claim)
    warp.converge()
