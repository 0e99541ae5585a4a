"""wgmma. Each warp computes its own 16 rows, and the first of a warpgroup to come decodes B for all four."""

from __future__ import annotations

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import RaceError, SimulationError
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine
from gemmsmith.simulator import descriptors, formats, fragments, lanes
from gemmsmith.simulator.expressions import Expressions
from gemmsmith.simulator.instructions.mma import INT8, depths, packing
from gemmsmith.simulator.lanes import ALL, Array
from gemmsmith.simulator.memory import sites
from gemmsmith.simulator.memory.access import Access, Mark
from gemmsmith.simulator.memory.shared import RANK_SHIFT
from gemmsmith.simulator.models import Background, models
from gemmsmith.simulator.queues import Product, SharedOperand
from gemmsmith.simulator.registers import Bank, Claim
from gemmsmith.simulator.scheduler import Pauses, Wait
from gemmsmith.simulator.state import Block, Step, Warp

# The significant bits that Hopper keeps when it sums products of float8 values.
FLOAT8_ACCUMULATOR_BITS = 14
DESCRIPTOR_BITS = (1 << 64) - 1
_ROWS = 16
_PRODUCT = Background("wgmma", "wait for the wgmma, and only then release its operands", async_proxy=True)


def read_operand(block: Block, operand: descriptors.Operand, dtype: DType, access: Access) -> SharedOperand:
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
            remedy="run wgmma.fence after the last other access to its registers",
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


def _join_product(warp: Warp, statement: machine.Wgmma, a: int | None, b: int) -> tuple[Product, Access]:
    queue, group = warp.products, warp.products.warpgroup
    if len(group.members) != 4:
        raise SimulationError("wgmma needs a whole warpgroup of 128 threads")
    product = group.forming.get(queue.issued)
    marks: list[Mark] = [] if product is None else product.marks
    access = Access(warp, "read", ALL, agent=group, marks=marks)
    if product is None:
        operand = descriptors.operand(
            b, range(statement.n), statement.b_type.itemsize, statement.b_mn_major, False
        )
        right = read_operand(warp.block, operand, statement.b_type, access)
        product = group.forming[queue.issued] = Product(statement, (a, b), right, marks)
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


def _has_form(statement: machine.Wgmma, target: Target) -> bool:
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


@models(machine.Wgmma, on=_has_form, background=_PRODUCT)
def wgmma(statement: machine.Wgmma, scope: Expressions) -> Step:
    a_type, d_type = statement.a_type, statement.d_type
    k, held = descriptors.K_BYTES // a_type.itemsize, formats.storage(d_type)
    layout = fragments.accumulator(_ROWS, statement.n, packing(d_type))
    d_bank, d_rows, d_registers = scope.vector(statement.d, len(layout))
    b, accumulate = scope.operand(statement.b), scope.operand(statement.accumulate)
    a = None if isinstance(statement.a, machine.Registers) else scope.operand(statement.a)
    a_vector = scope.vector(statement.a, 4) if isinstance(statement.a, machine.Registers) else None
    a_layout = fragments.inverse(fragments.a_operand(_ROWS, k, packing(a_type)), _ROWS, k)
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
            operand = descriptors.operand(a_descriptor, rows, a_type.itemsize, statement.a_mn_major, False)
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
                yield Wait(
                    queue.warpgroup.sleepers, lambda: "for a wgmma that part of its warpgroup never issues"
                )
            warp.clock = warp.clock.including(product.issued)
            product.marks.append((warp, warp.time))
            for bank, claim in claims:
                bank.release(claim)
    warp.converge()
