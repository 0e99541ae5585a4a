"""Instruction selection for a `Gemm`: its checks, its instruction, and each warp's share of the result."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Literal

from gemmsmith.compiler.analysis.groups import Group
from gemmsmith.compiler.analysis.transfers import has_panels, largest_part
from gemmsmith.compiler.layouts.fragment import Digit, FragmentLayout
from gemmsmith.compiler.options import Options
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARP, WARPGROUP, Target
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr
from gemmsmith.ir.facts import is_multiple

FLOAT8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)
INT8 = (dtypes.int8, dtypes.uint8)
# Every tensor-core instruction takes this many bytes of K at a step.
STEP_BYTES = 32
# But for float64's forms of 16 rows, which may take this much of K.
TALL_STEP = 8
# The widest N of wgmma and of tcgen05.
MAX_COLUMNS = 256


@dataclass(frozen=True)
class GemmOperand:
    """A or B, seen as `extent` rows of the result or columns of it, by K."""

    region: tile.Region
    k_major: bool

    @property
    def buffer(self) -> tile.Buffer:
        return self.region.buffer

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def k_axis(self) -> int:
        return -1 if self.k_major else -2

    @property
    def outer_axis(self) -> int:
        return -2 if self.k_major else -1

    @property
    def extent(self) -> int:
        return self.region.extents[self.outer_axis]

    @property
    def k(self) -> int:
        return self.region.extents[self.k_axis]

    @property
    def step(self) -> int:
        """The K of one instruction."""
        return STEP_BYTES // self.dtype.itemsize

    def indices(self, outer: Expr | int, k: Expr | int) -> tuple[Expr, ...]:
        """Those of one element in the buffer."""
        return (
            matrix_indices(self.region, outer, k) if self.k_major else matrix_indices(self.region, k, outer)
        )

    def load(self, outer: Expr, k: Expr) -> tile.Load:
        return tile.Load(self.buffer, self.indices(outer, k), dtype=self.dtype)


def matrix_indices(region: tile.Region, row: Expr | int, column: Expr | int) -> tuple[Expr, ...]:
    """The indices in the buffer of an element of the region's last two axes."""
    *leading, top, left = region.origin
    return (*leading, arith.add(top, row), arith.add(left, column))


def is_paired(program: tile.Program) -> bool:
    """Whether two blocks make its products together."""
    return any(gemm.pair for gemm in walk.find(program.body, tile.Gemm))


def operands(gemm: tile.Gemm) -> tuple[GemmOperand, GemmOperand]:
    return GemmOperand(gemm.a, k_major=not gemm.transpose_a), GemmOperand(gemm.b, k_major=gemm.transpose_b)


@dataclass(frozen=True)
class MmaProduct:
    """A product on tensor cores, into registers. A unit is a warpgroup for wgmma and a warp for mma.sync."""

    instruction: Literal["wgmma", "mma"]
    a: GemmOperand
    b: GemmOperand
    # The units along M and along N. Any others stay idle.
    units: tuple[int, int]
    # Whether float64 has its forms of 16 rows, without which Hopper reaches half of its speed.
    has_tall_float64: bool = False

    @property
    def unit_threads(self) -> int:
        return WARPGROUP if self.instruction == "wgmma" else WARP

    @property
    def share(self) -> tuple[int, int]:
        """The rows and columns of one unit."""
        return self.a.extent // self.units[0], self.b.extent // self.units[1]

    @property
    def rows(self) -> int:
        """The rows of one instruction."""
        return 16 if self._is_tall else _rows(self.instruction, self.a.dtype)

    @property
    def step(self) -> int:
        """The K of one instruction."""
        return TALL_STEP if self._is_tall and self.a.k % TALL_STEP == 0 else self.a.step

    @property
    def _is_tall(self) -> bool:
        return self.has_tall_float64 and self.a.dtype is dtypes.float64 and self.share[0] % 16 == 0

    @property
    def columns(self) -> int:
        """The N of one wgmma."""
        return largest_part(self.share[1], _columns("wgmma", self.a.dtype), MAX_COLUMNS)

    @property
    def accumulator(self) -> FragmentLayout:
        """Slots run over blocks of `rows` rows, then blocks of 8 columns, then the instruction's order."""
        rows, columns = self.share
        slots = itertools.product(range(0, rows, self.rows), range(0, columns, 8), self._halves, (0, 1))
        return FragmentLayout(
            (self.a.extent, self.b.extent),
            (Digit(1, 4, 2), *self._row_digits, Digit(1, self.units[1], columns)),
            tuple((row + half, column + pair) for row, column, half, pair in slots),
        )

    @property
    def a_layout(self) -> FragmentLayout:
        """Over (M, K). Slots run over steps of K, then blocks of rows, then the instruction's own order."""
        digits = (Digit(1, 4, self._packed), *self._row_digits, Digit(None, self.units[1]))
        return self._operand_layout(self.a, digits, range(0, self.share[0], self.rows), self._halves)

    @property
    def b_layout(self) -> FragmentLayout:
        """Over (N, K), in the same order. Only mma.sync takes B from registers."""
        lanes = (Digit(1, 4, self._packed), Digit(0, 8, 1))
        digits = (*lanes, Digit(None, self.units[0]), Digit(0, self.units[1], self.share[1]))
        return self._operand_layout(self.b, digits, range(0, self.share[1], 8), (0,))

    def _operand_layout(
        self, operand: GemmOperand, digits: tuple[Digit, ...], blocks: range, halves: tuple[int, ...]
    ) -> FragmentLayout:
        quarters = range(0, self.step, 4 * self._packed)
        slots = itertools.product(
            range(0, operand.k, self.step), blocks, quarters, halves, range(self._packed)
        )
        return FragmentLayout(
            (operand.extent, operand.k),
            digits,
            tuple((block + half, k + quarter + place) for k, block, quarter, half, place in slots),
        )

    @property
    def _packed(self) -> int:
        """The operand elements in a register."""
        return max(4 // self.a.dtype.itemsize, 1)

    @property
    def _halves(self) -> tuple[int, ...]:
        return (0,) if self.rows == 8 else (0, 8)

    @property
    def _row_digits(self) -> tuple[Digit, ...]:
        warps = (Digit(0, 4, 16),) if self.instruction == "wgmma" else ()
        return (Digit(0, 8, 1), *warps, Digit(0, self.units[0], self.share[0]))


def sum_type(gemm: tile.Gemm) -> DType:
    """The type that the sum is kept in, which may be wider than the accumulator's own."""
    narrow = gemm.c.buffer.dtype.is_float and gemm.c.buffer.dtype.itemsize <= 4
    return dtypes.float32 if narrow else gemm.c.buffer.dtype


def check(gemm: tile.Gemm) -> None:
    a, b = operands(gemm)
    if a.k != b.k or gemm.c.extents[-2:] != (a.extent, b.extent):
        raise CompileError(
            f"cannot multiply {a.extent}x{a.k} by {b.k}x{b.extent} into "
            f"{gemm.c.extents[-2]}x{gemm.c.extents[-1]}",
            gemm.location,
            remedy="check the tiles' shapes, `transpose_A` and `transpose_B`",
        )
    if gemm.c.buffer.scope == "local":
        raise CompileError(
            "the threads share a product out, so it cannot be summed in the local buffer "
            f"`{gemm.c.buffer.name}`",
            gemm.location,
            remedy="allocate it with `T.alloc_fragment`",
        )
    types, total = (a.dtype, b.dtype), sum_type(gemm)
    integers = {dtype.is_integer for dtype in (*types, total)}
    too_narrow = max(a.dtype.itemsize, b.dtype.itemsize) > gemm.c.buffer.dtype.itemsize or total.itemsize < 4
    if len(integers) > 1 or too_narrow or gemm.c.buffer.dtype in FLOAT8:
        wanted = "int32" if a.dtype.is_integer else "float64" if dtypes.float64 in types else "float32"
        raise CompileError(
            f"products of {a.dtype} and {b.dtype} cannot be summed in `{gemm.c.buffer.name}`, which is "
            f"{gemm.c.buffer.dtype}",
            gemm.location,
            notes=[("it is allocated here", gemm.c.buffer.location)],
            remedy=f"use operands of one kind and an accumulator of {wanted}",
        )


def choose(gemm: tile.Gemm, group: Group, target: Target, options: Options) -> MmaProduct | None:
    """None means that no tensor-core instruction fits, which only an "auto" product accepts."""
    a, b = operands(gemm)
    refusal = _wgmma_refusal(gemm, group, target)
    if gemm.instruction == "wgmma" and refusal is not None:
        raise CompileError(
            f"`wgmma_gemm` cannot run this product: {refusal}",
            gemm.location,
            remedy="change that, or use `T.gemm`, which picks an instruction that fits",
        )
    if refusal is None and (gemm.instruction == "wgmma" or options.wgmma):
        return MmaProduct("wgmma", a, b, _share_out("wgmma", gemm, group.size // WARPGROUP))
    fits = a.extent % _rows("mma", a.dtype) == 0 and b.extent % 8 == 0 and group.is_made_of(WARP)
    if (
        fits
        and _type_refusal(gemm, target) is None
        and {a.buffer.scope, b.buffer.scope} <= {"shared", "fragment"}
    ):
        return MmaProduct("mma", a, b, _share_out("mma", gemm, group.size // WARP), target.capability >= 90)
    return None


def uses_wgmma(gemm: tile.Gemm, threads: int, target: Target, options: Options) -> bool:
    """Whether an "auto" product, reached by the first `threads` threads, becomes wgmma."""
    return options.wgmma and _wgmma_refusal(gemm, Group((tuple(range(threads)),)), target) is None


def descriptor_refusal(operand: GemmOperand) -> str | None:
    """Why a tensor core cannot read this shared tile by itself."""
    name, origin = operand.buffer.name, operand.region.origin
    if not has_panels(operand.buffer):
        return f"`{name}` needs a multiple of 8 rows, each a multiple of 16 bytes"
    along_row = STEP_BYTES if operand.k_major else 16
    if not is_multiple(origin[-2], 8) or not is_multiple(origin[-1], along_row // operand.dtype.itemsize):
        return f"the slice of `{name}` is not known to start on a multiple of 8 rows and of {along_row} bytes"
    return None


def _type_refusal(gemm: tile.Gemm, target: Target) -> str | None:
    a, b = operands(gemm)
    types = {a.dtype, b.dtype}
    families = [
        ({dtypes.float16}, dtypes.float32),
        ({dtypes.bfloat16}, dtypes.float32),
        ({dtypes.tfloat32}, dtypes.float32),
        ({dtypes.float64}, dtypes.float64),
        (set(INT8), dtypes.int32),
        (set(FLOAT8) if target.has_float8 else set(), dtypes.float32),
    ]
    if not any(types <= family and sum_type(gemm) is total for family, total in families):
        return f"tensor cores of {target.name} do not sum {a.dtype} times {b.dtype} in {gemm.c.buffer.dtype}"
    if a.k % a.step:
        return f"K is {a.k}, not a multiple of {a.step}"
    return None


def _wgmma_refusal(gemm: tile.Gemm, group: Group, target: Target) -> str | None:
    a, b = operands(gemm)
    if target.tensor_core != "wgmma":
        return f"wgmma needs sm_90a, and the target is {target.name}"
    if not gemm.by_warpgroups:
        return "its author asked for mma.sync"
    if not group.is_made_of(WARPGROUP):
        return f"it is reached by {group}, which are not whole warpgroups of 128"
    if a.dtype is dtypes.float64:
        return "wgmma has no float64 form"
    if a.extent % 64 or b.extent % _columns("wgmma", a.dtype):
        return f"the result is {a.extent}x{b.extent}, not a multiple of 64x{_columns('wgmma', a.dtype)}"
    if b.buffer.scope != "shared" or a.buffer.scope not in ("shared", "fragment"):
        return "B must be in shared memory, and A there or in a fragment"
    for operand in (a, b):
        if operand.buffer.scope == "shared":
            if not operand.k_major and operand.dtype.itemsize != 2:
                return f"K must be the last axis of `{operand.buffer.name}`, as it is {operand.dtype}"
            if (reason := descriptor_refusal(operand)) is not None:
                return reason
    return _type_refusal(gemm, target)


def _rows(instruction: str, dtype: DType) -> int:
    return 64 if instruction == "wgmma" else 8 if dtype is dtypes.float64 else 16


def _columns(instruction: str, dtype: DType) -> int:
    return 16 if instruction == "wgmma" and dtype in INT8 else 8


def _share_out(instruction: str, gemm: tile.Gemm, available: int) -> tuple[int, int]:
    a, b = operands(gemm)
    row_blocks = a.extent // _rows(instruction, a.dtype)
    column_blocks = b.extent // _columns(instruction, a.dtype)
    splits = [
        (down, across)
        for down in range(1, available + 1)
        for across in range(1, available // down + 1)
        if row_blocks % down == 0 and column_blocks % across == 0
    ]

    def merit(split: tuple[int, int]) -> tuple[int, ...]:
        down, across = split
        if gemm.policy == "full_col":
            return down * across, across
        # One wide wgmma reads less than two narrow ones, and an A in registers is then held only once.
        # Two float64 fragments take too many registers unless each warp's share is square.
        holds_a = a.buffer.scope == "fragment" and (b.buffer.scope, b.dtype) != ("fragment", dtypes.float64)
        if gemm.policy == "full_row" or instruction == "wgmma" or holds_a:
            return down * across, down
        return down * across, -(a.extent // down + b.extent // across), down

    return max(splits, key=merit)
