"""Refuses the uses of tensor memory and tcgen05 that the hardware has no instruction for."""

from __future__ import annotations

import math

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import WARP
from gemmsmith.compiler.blackwell import tiles
from gemmsmith.compiler.blackwell.instructions import Form
from gemmsmith.compiler.blackwell.tiles import ALIGNMENT, LANES
from gemmsmith.compiler.products import MAX_COLUMNS, Operand, descriptor_refusal
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import Target
from gemmsmith.ir import tile, walk
from gemmsmith.ir.facts import is_multiple

# What is wrong, and its remedy.
_Fault = tuple[str, str]


def is_tensor_product(gemm: tile.Gemm) -> bool:
    return gemm.instruction == "tcgen05" or any(r.buffer.scope == "tmem" for r in (gemm.a, gemm.b, gemm.c))


def check(program: tile.Program, target: Target) -> None:
    statements = list(walk.statements(program.body))
    gemms = [s for s in statements if isinstance(s, tile.Gemm) and is_tensor_product(s)]
    for statement in (*gemms, *statements):
        if isinstance(statement, tile.Gemm | tile.AsyncArrive | tile.TmaCopy) and statement.pair:
            _check_pair(statement, program)
    for gemm in gemms:
        if (fault := _placement_fault(gemm, target) or _product_fault(gemm, gemms)) is not None:
            raise _refusal(gemm, target, fault)
    for statement in statements:
        regions = [r for r, _ in effects.own_accesses(statement) if r.buffer.scope == "tmem"]
        if target.tensor_core != "tcgen05" and (regions or _is_tcgen05_signal(statement)):
            raise CompileError(
                f"tensor memory and tcgen05 need sm_100a, and the target is {target.name}",
                statement.location,
                remedy="compile for sm_100a, or keep the tile in `T.alloc_fragment` and use `T.gemm`",
            )
        for region in regions:
            if (fault := _buffer_fault(region.buffer, program) or _use_fault(statement, region)) is not None:
                notes = [(f"`{region.buffer.name}` is allocated here", region.buffer.location)]
                raise CompileError(fault[0], statement.location, notes=notes, remedy=fault[1])


def reading_refusal(operand: Operand) -> str | None:
    """Why tcgen05 cannot read an operand that is not in tensor memory from where it is."""
    if operand.buffer.scope != "shared":
        return f"`{operand.buffer.name}` is not in shared memory"
    if operand.dtype is dtypes.tfloat32 and not operand.k_major:
        return f"K must be the last axis of `{operand.buffer.name}`, as it is tfloat32"
    return descriptor_refusal(operand)


def _is_tcgen05_signal(statement: tile.Statement) -> bool:
    if isinstance(statement, tile.Fence):
        return statement.kind.startswith("tcgen05")
    return isinstance(statement, tile.AsyncArrive) and statement.work == "tcgen05"


def _check_pair(statement: tile.Statement, program: tile.Program) -> None:
    if (blocks := math.prod(program.cluster)) != 2:
        option = "arrive_2cta" if isinstance(statement, tile.AsyncArrive) else "use_2cta"
        found = "no cluster" if blocks == 1 else f"clusters of {blocks} blocks"
        raise CompileError(
            f"`{option}` requires `cluster_dims` of 2, but the kernel has {found}",
            statement.location,
            notes=[("the kernel is here", program.location)],
            remedy="launch it with `T.ClusterKernel(..., cluster_dims=2)`",
        )


def _refusal(gemm: tile.Gemm, target: Target, fault: _Fault) -> CompileError:
    form, buffers = Form.of(gemm), {"A": gemm.a.buffer, "B": gemm.b.buffer, "C": gemm.c.buffer}
    return CompileError(
        f"tcgen05 cannot run this product: {fault[0]}\n"
        f"  target {target.name}; M={form.a.extent}, N={form.b.extent * form.blocks}, K={form.a.k}",
        gemm.location,
        notes=[
            (f"{role} is `{b.name}`: scope {b.scope}, {b.dtype}", b.location) for role, b in buffers.items()
        ],
        remedy=fault[1],
    )


def _placement_fault(gemm: tile.Gemm, target: Target) -> _Fault | None:
    if target.tensor_core != "tcgen05":
        return "it needs sm_100a", "compile for sm_100a, or use `T.gemm` into a `T.alloc_fragment`"
    if gemm.c.buffer.scope != "tmem":
        return "the accumulator is not in tensor memory", "allocate it with `T.alloc_tmem`"
    if gemm.instruction == "wgmma":
        return "`wgmma_gemm` asks for another instruction", "use `T.gemm` or `T.tcgen05_gemm`"
    if gemm.b.buffer.scope == "tmem":
        return "B is in tensor memory", "copy it to shared memory"
    for operand in (Form.of(gemm).a, Form.of(gemm).b):
        is_read_in_place = gemm.instruction == "tcgen05" and operand.buffer.scope != "tmem"
        if is_read_in_place and (reason := reading_refusal(operand)) is not None:
            return reason, "change that, or use `T.gemm`, which copies such an operand first"
    return None


def _product_fault(gemm: tile.Gemm, others: list[tile.Gemm]) -> _Fault | None:
    form = Form.of(gemm)
    if form.kind is None:
        return (
            f"it does not sum {form.a.dtype} times {form.b.dtype} in {form.total}",
            "sum float16, bfloat16, tfloat32 or float8 in float32, float16 or float8 in float16, "
            "or int8 and uint8 in int32",
        )
    if gemm.pair != others[0].pair:
        return (
            f"it differs in `use_2cta` from line {others[0].location.line}",
            "set it on all products or none",
        )
    if gemm.a.buffer.scope == "tmem":
        if not form.a.k_major:
            return "an A in tensor memory cannot be transposed", "store it as M x K"
        if form.a.dtype.itemsize < 4 and any(other.c.buffer is gemm.a.buffer for other in others):
            return "A is also an accumulator, which is not packed", "copy it to another `T.alloc_tmem` first"
        if not is_multiple(gemm.a.origin[-1], step := form.a.step):
            return f"the slice of A is not known to start on a multiple of {step}", "slice it in such steps"
    if not is_multiple(gemm.c.origin[-1], ALIGNMENT):
        return f"the slice of C is not known to start on a multiple of {ALIGNMENT}", "slice it in such steps"
    return _shape_fault(form)


def _shape_fault(form: Form) -> _Fault | None:
    step, unit = form.a.step, form.column_unit * form.blocks
    if form.a.extent % LANES and (form.a.extent != 64 or form.blocks == 2):
        rule = f"M must be {'' if form.blocks == 2 else '64 or '}a multiple of {LANES} in each block"
    elif form.b.extent % form.column_unit:
        rule = f"N must be a multiple of {unit}"
    elif not form.columns:
        rule = f"N must be at most {MAX_COLUMNS}" + (
            "" if form.blocks == 2 else f" or a multiple of {ALIGNMENT}"
        )
    elif form.a.k % step:
        rule = f"K must be a multiple of {step}"
    else:
        return None
    return rule, "change the tiles' shapes"


def _buffer_fault(buffer: tile.Buffer, program: tile.Program) -> _Fault | None:
    if buffer.base is not None:
        return f"`{buffer.name}` is a view of tensor memory", f"slice `{buffer.base.name}` instead"
    if buffer.dtype.itemsize > 4 or buffer.dtype is dtypes.bool_:
        return f"tensor memory cannot hold {buffer.dtype}", "use a number type of at most 32 bits"
    if buffer.extents[-2] % LANES and buffer.extents[-2] != 64:
        return f"`{buffer.name}` has {buffer.extents[-2]} rows", f"give it 64 rows, or a multiple of {LANES}"
    if program.threads % WARP:
        return f"tensor memory needs whole warps, not {program.threads} threads", "use a multiple of 32"
    return None


def _use_fault(statement: tile.Statement, region: tile.Region) -> _Fault | None:
    buffer = region.buffer
    if not isinstance(statement, tile.Copy | tile.Gemm):
        return (
            f"`{buffer.name}` is in tensor memory, which only copies and products use",
            "copy it to a fragment",
        )
    rows = min(buffer.extents[-2], LANES)
    if region.extents[-2] % rows or not is_multiple(region.origin[-2], rows):
        return f"this takes only part of {rows} rows of `{buffer.name}`", "slice its columns and leading axes"
    unit, each = tiles.move_unit(buffer), tiles.per_register(buffer)
    is_ragged = region.extents[-1] % unit or not is_multiple(region.origin[-1], each)
    if is_ragged and isinstance(statement, tile.Copy):
        return f"`{buffer.name}` is copied in whole runs of {unit} columns", "slice it in such steps"
    return None
