"""Tile IR: a kernel as its author wrote it, with whole-tile operations and no layouts.

Indices are int32, or int64 into global memory. A `Var` is visible from the statement that binds it to the end
of the enclosing body. Buffers belong to the whole program and start undefined.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from gemmsmith.core.dtypes import DType
from gemmsmith.core.location import Location
from gemmsmith.ir.expr import Const, Expr, Var
from gemmsmith.ir.signature import Requirement, TensorParameter

# A fragment is spread over the registers of the threads that use it. A local buffer is each thread's own, and
# one of shape () is a mutable scalar.
Scope = Literal["global", "shared", "fragment", "local", "tmem", "barrier"]
Order = Literal["relaxed", "acquire", "release", "acq_rel"]


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    scope: Scope
    dtype: DType
    # Constants, except in global memory.
    shape: tuple[Expr, ...]
    location: Location
    # Global memory: the int64 parameter that holds its address, and strides in elements.
    address: Var | None = None
    strides: tuple[Expr, ...] = ()
    # Barriers (uint64, of one axis): the arrivals that complete a phase of each, and whether the threads of
    # other blocks use them to pass data.
    arrivals: tuple[int, ...] = ()
    cluster_wide: bool = False
    # A view: the buffer, never itself a view, whose row-major bytes this one reads in another shape or type.
    base: Buffer | None = None
    # The shared buffer whose bytes this one takes, with the last two axes exchanged, in a layout of its own.
    transpose_of: Buffer | None = None
    # A fragment that several iterations of one `Parallel` loop may update, each with this operator.
    reducer: Literal["sum", "max", "min"] | None = None
    # For a fragment that the compiler has moved to shared memory: the line that made it do so, and why.
    moved: tuple[Location, str] | None = None

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of a buffer that is not in global memory."""
        return tuple(int(size.value) for size in self.shape if isinstance(size, Const))

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def storage(self) -> Buffer:
        return self.base or self

    def as_parameter(self, written: bool) -> TensorParameter:
        assert self.address is not None
        return TensorParameter(self.name, self.dtype, self.address, self.shape, self.strides, written)


@dataclass(frozen=True)
class Load(Expr):
    """One element's present value. Outside a global buffer it is zero."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.indices


@dataclass(frozen=True)
class Region:
    """A box inside a buffer, with an origin and an extent for each of the buffer's axes."""

    buffer: Buffer
    origin: tuple[Expr, ...]
    extents: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes longer than one. A copy pairs those of its two sides in order."""
        return tuple(axis for axis, extent in enumerate(self.extents) if extent != 1)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extents[axis] for axis in self.axes)


@dataclass(frozen=True, eq=False)
class Statement:
    location: Location = field(kw_only=True)


Body = tuple[Statement, ...]


# What each thread does for itself


@dataclass(frozen=True, eq=False)
class Let(Statement):
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """`value` has the buffer's type. Outside a global buffer nothing is written."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, eq=False)
class RemoteStore(Store):
    """To the shared buffer of block `rank`, whose `barrier` counts the bytes. It does not wait."""

    rank: Expr
    barrier: Load


@dataclass(frozen=True, eq=False)
class Atomic(Statement):
    """On global or shared memory. "load" has no value and "store" no result."""

    operator: Literal["add", "min", "max", "load", "store"]
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr | None
    result: Var | None = None
    order: Order = "relaxed"


@dataclass(frozen=True, eq=False)
class Print(Statement):
    """One line of text and numbers. Each number is a float32, float64, int64 or uint64."""

    parts: tuple[str | Expr, ...]


@dataclass(frozen=True, eq=False)
class Trap(Statement):
    """A failed assertion, which ends the launch."""

    message: str


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Expr
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class For(Statement):
    """Python's `range`. A step that is not a constant is positive. `stages` is that of `T.Pipelined`."""

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Body
    unroll: bool = False
    stages: int = 0


@dataclass(frozen=True, eq=False)
class Loop(Statement):
    """Repeats until a `Break`."""

    body: Body


@dataclass(frozen=True, eq=False)
class Break(Statement):
    pass


@dataclass(frozen=True, eq=False)
class Continue(Statement):
    pass


# What the threads that reach a statement do together


@dataclass(frozen=True, eq=False)
class Parallel(Statement):
    """Independent iterations, shared out among the threads. The body holds no tile operation."""

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Body
    # Whether it spells out a tile operation, such as a fill, on whose operands the threads must agree.
    is_operation: bool = False


@dataclass(frozen=True, eq=False)
class Shuffle(Statement):
    """Among the lanes in `mask`, the 32-bit `value` of lane `operand`, or of lane `own ^ operand`."""

    result: Var
    value: Expr
    mode: Literal["idx", "bfly"]
    operand: Expr
    mask: int


@dataclass(frozen=True, eq=False)
class Vote(Statement):
    """A uint32 with a bit for each lane in `mask` where `condition` holds."""

    result: Var
    condition: Expr
    mask: int


@dataclass(frozen=True, eq=False)
class Teams(Statement):
    """Splits the threads into teams of `size`, numbered by `var`, that each run the body on their own."""

    var: Var
    size: int
    body: Body


@dataclass(frozen=True, eq=False)
class Copy(Statement):
    """Converts as it copies. The two regions have the same `shape`."""

    source: Region
    destination: Region


@dataclass(frozen=True, eq=False)
class AsyncCopy(Statement):
    """Global to shared by `cp.async`, with no conversion. It neither commits nor waits."""

    source: Region
    destination: Region


@dataclass(frozen=True, eq=False)
class TmaCopy(Statement):
    """Global to shared: announces its bytes to `barrier`, but does not arrive. Shared to global: commits.

    With `cluster_mask` the tile lands in each of those blocks, and only the sender's barrier is told to
    expect it. Without `announce` no barrier is, and the kernel announces the bytes itself. With `pair`, bytes
    and completion both go to the barrier in the even block of the pair.

    `once` marks a copy that the blocks of its mask all make alike. The lowest issues it for them all, and
    blocks outside the mask load their own tile.
    """

    source: Region
    destination: Region
    barrier: Load | None = None
    cluster_mask: Expr | None = None
    announce: bool = True
    pair: bool = False
    add: bool = False
    eviction: Literal["first", "last"] | None = None
    once: bool = False


@dataclass(frozen=True, eq=False)
class CopyScales(Statement):
    """`tcgen05.cp`: each 128 words of a shared row become 4 columns, in every 32 lanes of tensor memory.

    Later products of the same thread come after it. With `pair`, each block copies its own row.
    """

    source: Region
    destination: Region
    pair: bool


@dataclass(frozen=True, eq=False)
class TmaPrefetch(Statement):
    """Asks L2 for what a `TmaCopy` between these regions would load. It touches neither."""

    source: Region
    destination: Region


@dataclass(frozen=True, eq=False)
class Gemm(Statement):
    """c (+)= a @ b on the last two axes of each region, whose other extents are one.

    "auto" picks an instruction and waits for it. The others never wait and never fall back.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool
    transpose_b: bool
    policy: Literal["square", "full_row", "full_col"]
    clear: Expr
    instruction: Literal["auto", "wgmma", "tcgen05"] = "auto"
    barrier: Load | None = None
    pair: bool = False
    # Whether "auto" may pick wgmma.
    by_warpgroups: bool = True
    # Block scales in tensor memory. A word has four e8m0 scales, each for `granularity` of K from `k_start`.
    scales: tuple[Region, ...] = ()
    granularity: tuple[int, ...] = ()
    k_start: Expr | None = None


@dataclass(frozen=True, eq=False)
class Reduce(Statement):
    """Folds buffer axis `axis` of `source`. What remains has the `shape` of `destination`."""

    operator: Literal["sum", "max", "min", "absmax"]
    source: Region
    destination: Region
    axis: int
    clear: bool


# Synchronisation. A barrier operand is the `Load` of one element of a barrier buffer.


@dataclass(frozen=True, eq=False)
class BarrierWait(Statement):
    barrier: Load
    parity: Expr


@dataclass(frozen=True, eq=False)
class BarrierArrive(Statement):
    """One arrival from each thread, at the barrier of block `rank` if that is given."""

    barrier: Load
    rank: Expr | None = None
    expect_bytes: Expr | None = None


@dataclass(frozen=True, eq=False)
class BarrierExpect(Statement):
    """Each thread announces `expect_bytes`."""

    barrier: Load
    expect_bytes: Expr


@dataclass(frozen=True, eq=False)
class AsyncArrive(Statement):
    """Arrives when earlier work ends: once for tensor-core products, once a thread for `AsyncCopy`."""

    work: Literal["tcgen05", "copy"]
    barrier: Load
    pair: bool = False


@dataclass(frozen=True, eq=False)
class Sync(Statement):
    """A barrier among the threads that reach it, or among all threads of the cluster or the grid."""

    scope: Literal["threads", "cluster", "grid"]


@dataclass(frozen=True, eq=False)
class Fence(Statement):
    kind: Literal["proxy.async", "gpu", "tcgen05.before_thread_sync", "tcgen05.after_thread_sync"]


@dataclass(frozen=True, eq=False)
class CommitCopies(Statement):
    """Closes a group of `AsyncCopy` statements."""


@dataclass(frozen=True, eq=False)
class Wait(Statement):
    """Waits until at most `pending` groups are unfinished.

    A TMA store is finished once its source is read, or with `written` once its destination is written.
    """

    work: Literal["copy", "tma_store", "wgmma"]
    pending: int
    written: bool = False


@dataclass(frozen=True, eq=False)
class SetMaxRegisters(Statement):
    count: int
    increase: bool


@dataclass(frozen=True, eq=False)
class GridDependency(Statement):
    """A kernel that holds a "wait" may start before its predecessor in the stream has ended."""

    action: Literal["wait", "launch_dependents"]


@dataclass(frozen=True, eq=False)
class Enter(Statement):
    """For the rest of the enclosing body, every parameter is that of this entry of the launch's list."""

    entry: Expr


# The whole kernel


@dataclass(frozen=True)
class BlockOrder:
    """Visits the x-y grid in panels, `panel` blocks of y ("row") or of x ("column") at a time."""

    panel: int
    order: Literal["row", "column"]


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    # Global buffers and scalars in the order of the call, with distinct names. Any other variable in a shape
    # or stride is a size, which a launch reads off the arrays.
    parameters: tuple[Buffer | Var, ...]
    requirements: tuple[Requirement, ...]
    grid: tuple[Expr, Expr, Expr]
    threads: int
    cluster: tuple[int, int, int]
    # The int32 variables that the launch binds. `thread` is the flat index in the block.
    thread: Var
    block: tuple[Var, Var, Var]
    cluster_rank: Var
    body: Body
    location: Location
    block_order: BlockOrder | None = None
    min_resident_blocks: int = 1
    # See `Signature`.
    capacity: int = 0
    # Whether each block itself waits for all that other blocks send to it, so that none need wait at the end.
    drains: bool = False
