"""The Blackwell pass: checks the uses of tcgen05 and tensor memory, and expands them into single steps."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmsmith.compiler import desugar
from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Group, Groups
from gemmsmith.compiler.analysis.transfers import largest_part
from gemmsmith.compiler.layouts import tensor_memory
from gemmsmith.compiler.layouts.tensor_memory import ALIGNMENT, LANES
from gemmsmith.compiler.products import MAX_COLUMNS, GemmOperand, descriptor_refusal, is_paired, operands
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.core.targets import WARP, Target
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.facts import is_multiple

# The forms that `tcgen05.mma` has, and the 32-bit descriptor that names one.

_SUM_CODES = {dtypes.float16: 0, dtypes.float32: 1, dtypes.int32: 2}


class Kind(NamedTuple):
    name: Literal["f16", "tf32", "f8f6f4", "i8", "mxf8f6f4"]
    # The descriptor's code for each operand type. They may mix.
    operands: dict[DType, int]
    sums: tuple[DType, ...]


KINDS = (
    Kind("f16", {dtypes.float16: 0}, (dtypes.float32, dtypes.float16)),
    Kind("f16", {dtypes.bfloat16: 1}, (dtypes.float32,)),
    Kind("tf32", {dtypes.tfloat32: 2}, (dtypes.float32,)),
    Kind("f8f6f4", {dtypes.float8_e4m3fn: 0, dtypes.float8_e5m2: 1}, (dtypes.float32, dtypes.float16)),
    Kind("i8", {dtypes.uint8: 0, dtypes.int8: 1}, (dtypes.int32,)),
)
_SCALED = Kind("mxf8f6f4", {dtypes.float8_e4m3fn: 0, dtypes.float8_e5m2: 1}, (dtypes.float32,))


@dataclass(frozen=True)
class Form:
    """A product into tensor memory, as one block of a pair sees it."""

    a: GemmOperand
    b: GemmOperand
    total: DType
    blocks: int
    is_scaled: bool = False

    @staticmethod
    def of(gemm: tile.Gemm) -> Form:
        return Form(*operands(gemm), gemm.c.buffer.dtype, 2 if gemm.pair else 1, bool(gemm.scales))

    @property
    def kind(self) -> Kind | None:
        types = {self.a.dtype, self.b.dtype}
        kinds = (_SCALED,) if self.is_scaled else KINDS
        return next((kind for kind in kinds if types <= set(kind.operands) and self.total in kind.sums), None)

    @property
    def rows(self) -> int:
        """This block's rows in one instruction."""
        return min(self.a.extent, LANES)

    @property
    def column_unit(self) -> int:
        """What this block's columns of B must be a multiple of."""
        is_coarse = (
            self.a.dtype.is_integer
            or (self.b.dtype.itemsize == 1 and not self.b.k_major)
            or (self.a.buffer.scope == "tmem" and self.rows == LANES)
        )
        return 16 if is_coarse else 8

    @property
    def columns(self) -> int:
        """This block's columns of B in one instruction, or 0 if none fits.

        A pair cannot cut its columns up.
        """
        whole = self.b.extent
        if whole * self.blocks <= MAX_COLUMNS:
            return whole
        return largest_part(whole, ALIGNMENT, MAX_COLUMNS) if self.blocks == 1 else 0

    @property
    def descriptor(self) -> int:
        assert self.kind is not None
        fields = {
            # Bit 23 says that scales are e8m0. Their sums have no code.
            **({23: 1} if self.is_scaled else {4: _SUM_CODES[self.total]}),
            7: self.kind.operands[self.a.dtype],
            10: self.kind.operands[self.b.dtype],
            15: not self.a.k_major,
            16: not self.b.k_major,
            17: self.columns * self.blocks >> 3,
            24: self.rows * self.blocks >> 4,
        }
        return sum(value << bit for bit, value in fields.items())


# Refuses the uses of tensor memory and tcgen05 that the hardware has no instruction for.

# What is wrong, and its remedy.
_Fault = tuple[str, str]


def is_tensor_product(gemm: tile.Gemm) -> bool:
    return gemm.instruction == "tcgen05" or any(r.buffer.scope == "tmem" for r in (gemm.a, gemm.b, gemm.c))


def check(program: tile.Program, target: Target) -> None:
    statements = list(walk.statements(program.body))
    gemms = [s for s in statements if isinstance(s, tile.Gemm) and is_tensor_product(s)]
    for statement in (*gemms, *statements):
        if (
            isinstance(statement, tile.Gemm | tile.AsyncArrive | tile.TmaCopy | tile.CopyScales)
            and statement.pair
        ):
            _check_pair(statement, program)
        if isinstance(statement, tile.CopyScales) and statement.pair != is_paired(program):
            raise CompileError(
                "this copy differs in `use_2cta` from the kernel's products",
                statement.location,
                remedy="set it on all products and copies of scales, or on none",
            )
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


def reading_refusal(operand: GemmOperand) -> str | None:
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
    if gemm.scales and (fault := _scales_fault(gemm, form)) is not None:
        return fault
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


def _scales_fault(gemm: tile.Gemm, form: Form) -> _Fault | None:
    if form.kind is None or gemm.a.buffer.scope != "shared":
        return "block scales go with float8 operands in shared memory and float32 sums", "use those"
    columns = form.b.extent * form.blocks
    if form.a.extent % LANES or columns > MAX_COLUMNS:
        return (
            f"with block scales M is a multiple of {LANES}, and N at most {MAX_COLUMNS}",
            "change the tiles",
        )
    for region, count in zip(gemm.scales, (form.a.extent, columns), strict=True):
        if region.extents[-1] * WARP < count or not is_multiple(region.origin[-1], 4):
            return (
                f"`{region.buffer.name}` has too few columns for {count} scales, or they start off a "
                "multiple of 4",
                f"give it 4 columns for every {LANES} scales",
            )
    if gemm.k_start is None or not is_multiple(gemm.k_start, form.a.step):
        return f"`k_start` is not known to be a multiple of {form.a.step}", "count it in whole tiles of K"
    return None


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
    if not isinstance(statement, tile.Copy | tile.CopyScales | tile.Gemm):
        return (
            f"`{buffer.name}` is in tensor memory, which only copies and products use",
            "copy it to a fragment",
        )
    rows = min(buffer.extents[-2], LANES)
    if region.extents[-2] % rows or not is_multiple(region.origin[-2], rows):
        return f"this takes only part of {rows} rows of `{buffer.name}`", "slice its columns and leading axes"
    unit, each = tensor_memory.move_unit(buffer), tensor_memory.per_register(buffer)
    is_ragged = region.extents[-1] % unit or not is_multiple(region.origin[-1], each)
    if is_ragged and isinstance(statement, tile.Copy):
        return f"`{buffer.name}` is copied in whole runs of {unit} columns", "slice it in such steps"
    return None


# Rewrites the uses of tensor memory that look synchronous as steps that each have an instruction.

# The parities of a buffer of barriers are the bits of one int32.
_MOST_PARITIES = 31


def expand(program: tile.Program) -> tile.Program:
    """Afterwards tensor memory is copied only to and from whole temporaries, and no product into it waits."""
    if all(buffer.scope != "tmem" for buffer in effects.buffers(program.body)):
        return program
    waits, leaders = _Waits(program), _barriers_of_the_leader(program)

    def rule(statement: tile.Statement) -> Sequence[tile.Statement]:
        match statement:
            case tile.Copy():
                return _through_registers(statement)
            case tile.Gemm(instruction="auto") if (
                statement in waits.groups and statement.c.buffer.scope == "tmem"
            ):
                copies, gemm = _with_readable_operands(statement)
                return [*copies, *waits.around(gemm, waits.groups.working(statement, "this product"))]
            case tile.TmaCopy(barrier=tile.Load(buffer)) if buffer in leaders:
                return [dataclasses.replace(statement, pair=True)]
        return [statement]

    body = walk.rewrite(program.body, rule)
    return dataclasses.replace(program, body=(*waits.start(), *body))


def _through_registers(copy: tile.Copy) -> list[tile.Statement]:
    """The temporaries take the instruction's layout, and pass it on to a fragment that has none."""

    def registers(region: tile.Region) -> tile.Region:
        if region.buffer.scope != "tmem":
            return region
        return effects.whole(desugar.temporary(region.buffer, region.buffer.dtype, region.extents))

    stops = dict.fromkeys([registers(copy.source), registers(copy.destination)])
    if copy.source in stops and copy.destination in stops:
        return [copy]
    path = [
        copy.source,
        *(stop for stop in stops if stop not in (copy.source, copy.destination)),
        copy.destination,
    ]
    return [tile.Copy(a, b, location=copy.location) for a, b in itertools.pairwise(path)]


def _with_readable_operands(gemm: tile.Gemm) -> tuple[list[tile.Statement], tile.Gemm]:
    """Copies any operand that tcgen05 cannot read to a shared tile with K along its rows."""
    a, b = operands(gemm)
    copies: list[tile.Statement] = []
    if a.buffer.scope != "tmem" and reading_refusal(a) is not None:
        gemm = dataclasses.replace(gemm, a=_restage(a, copies, gemm.location), transpose_a=False)
    if reading_refusal(b) is not None:
        gemm = dataclasses.replace(gemm, b=_restage(b, copies, gemm.location), transpose_b=True)
    return copies, gemm


def _restage(operand: GemmOperand, copies: list[tile.Statement], location: Location) -> tile.Region:
    shape = (arith.const(operand.extent), arith.const(operand.k))
    staged = effects.whole(
        tile.Buffer(f"{operand.buffer.name}_staged", "shared", operand.dtype, shape, location)
    )
    copies.append(desugar.for_each(staged, lambda position: operand.load(*position), location))
    return staged


class _Waits:
    """Makes `T.gemm` wait for its own product.

    Each thread keeps the parity of the barriers that it waits at.
    """

    def __init__(self, program: tile.Program) -> None:
        self.groups = Groups(program)
        self._thread = program.thread
        self._parities: dict[tile.Buffer, tile.Buffer] = {}
        self._private: dict[Group, tile.Buffer] = {}
        self._signals = effects.signals(program.body)

    def start(self) -> Iterator[tile.Statement]:
        for parities in self._parities.values():
            yield tile.Store(parities, (), arith.const(0), location=parities.location)

    def around(self, gemm: tile.Gemm, group: Group) -> Iterator[tile.Statement]:
        at, barrier = gemm.location, gemm.barrier
        if barrier is not None and self._can_follow(barrier.buffer, group):
            yield dataclasses.replace(gemm, instruction="tcgen05")
        else:
            barrier = self._private_barrier(group, at)
            yield dataclasses.replace(gemm, instruction="tcgen05", barrier=gemm.barrier or barrier)
            if gemm.barrier is not None:
                yield tile.AsyncArrive("tcgen05", barrier, location=at)
        fresh = tile.Buffer(f"{barrier.buffer.name}_parity", "local", dtypes.int32, (), at)
        parities = self._parities.setdefault(barrier.buffer, fresh)
        bits, place = (
            tile.Load(parities, (), dtype=dtypes.int32),
            arith.cast(barrier.indices[0], dtypes.int32),
        )
        yield tile.BarrierWait(barrier, arith.mod(arith.apply("shr", bits, place), 2), location=at)
        yield tile.Store(parities, (), arith.xor(bits, arith.apply("shl", 1, place)), location=at)

    def _can_follow(self, barriers: tile.Buffer, group: Group) -> bool:
        """Whether each phase of the author's barrier is one product, which all of this group waits for."""
        return (
            set(barriers.arrivals) == {1}
            and barriers.size <= _MOST_PARITIES
            and all(
                isinstance(signal, tile.Gemm)
                and signal.instruction == "auto"
                and self.groups[signal] == group
                for signal in self._signals[barriers]
                if signal in self.groups
            )
        )

    def _private_barrier(self, group: Group, at: Location) -> tile.Load:
        team, count = group.team_of(self._thread), group.team_count
        fresh = tile.Buffer(
            "product", "barrier", dtypes.uint64, (arith.const(count),), at, arrivals=(1,) * count
        )
        return tile.Load(self._private.setdefault(group, fresh), (team,), dtype=dtypes.uint64)


def _barriers_of_the_leader(program: tile.Program) -> set[tile.Buffer]:
    """In a pair, the barriers at which both blocks arrive in block 0. Their loads must complete there too."""
    if not is_paired(program):
        return set()
    found = set()
    for barriers, signals in effects.signals(program.body).items():
        ranks = {signal.rank for signal in signals if isinstance(signal, tile.BarrierArrive)}
        if ranks == {arith.const(0)}:
            found.add(barriers)
    return found
