"""Machine IR: what one thread runs, with byte addresses and integer descriptors.

Control flow is structured, and every other statement is one PTX instruction. Nothing is optimised after this
form: the printer spells it as CUDA and the simulator runs it.

Global addresses are int64. Shared addresses are int32 and count from `Kernel.shared_base`; in a cluster their
high bits carry the block's rank. Shared-memory descriptors are int64 or uint64 bit patterns. A `Var` is
visible from the statement that binds it to the end of the enclosing body.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gemmsmith.core.dtypes import DType
from gemmsmith.core.location import Location
from gemmsmith.ir import tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.signature import Signature, TensorMap

# "cluster" is shared memory reached through an address from `MapShared`.
Space = Literal["global", "shared", "cluster"]
MemoryFence = Literal["proxy.async", "mbarrier_init", "gpu"]
TensorCoreFence = Literal["wgmma", "tcgen05.before_thread_sync", "tcgen05.after_thread_sync"]


@dataclass(frozen=True, eq=False)
class RegisterFile:
    """A thread's own mutable array, undefined until written."""

    name: str
    dtype: DType
    size: int


@dataclass(frozen=True)
class Register(Expr):
    """The present value of one element of a register file. The index need not be constant."""

    file: RegisterFile
    index: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.index,)


@dataclass(frozen=True)
class Registers:
    """Consecutive elements of a file of 32- or 64-bit values, as an instruction's vector operand."""

    file: RegisterFile
    start: int
    count: int


@dataclass(frozen=True, eq=False)
class Statement:
    location: Location = field(kw_only=True)


Body = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Let(Statement):
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    target: Register
    value: Expr


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Expr
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class For(Statement):
    """Python's `range`: the bounds are read once. A step that is not a constant is positive."""

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Body
    # True unrolls the loop whole, False forbids unrolling, None leaves it to NVRTC.
    unroll: bool | None = None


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


@dataclass(frozen=True, eq=False)
class Print(Statement):
    """`printf` of one line. A float32 shows 9 digits and a float64 17; integers have 64 bits."""

    parts: tuple[str | Expr, ...]


@dataclass(frozen=True, eq=False)
class Trap(Statement):
    """A failed `assert`, which ends the launch."""

    message: str


# Memory


@dataclass(frozen=True, eq=False)
class ReadParameter(Statement):
    """`ld.param` of the parameter at `position` in the signature, from an entry of the launch's list."""

    result: Var
    position: int
    entry: Expr


@dataclass(frozen=True, eq=False)
class Load(Statement):
    """`ld` of 1, 2 or 4 consecutive values of one type, aligned to their total size of at most 16 bytes.

    Where `predicate` is false nothing is read and the results are zero. An `order` has GPU scope.
    """

    space: Space
    results: tuple[Var, ...]
    address: Expr
    predicate: Expr | None = None
    order: Literal["relaxed", "acquire"] | None = None


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """`st`, under the same rules as `Load`."""

    space: Space
    address: Expr
    values: tuple[Expr, ...]
    order: Literal["relaxed", "release"] | None = None


@dataclass(frozen=True, eq=False)
class Atomic(Statement):
    """`atom`, or `red` without a result, at GPU scope, on a 32- or 64-bit number or a 16-bit float.

    `further` makes it an aligned vector of floats: a relaxed `red.add` of up to 16 bytes in global memory.
    """

    space: Space
    operator: Literal["add", "min", "max"]
    address: Expr
    value: Expr
    result: Var | None = None
    order: tile.Order = "relaxed"
    further: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class LoadMatrix(Statement):
    """`ldmatrix.m8n8.b16` into 1, 2 or 4 uint32 values."""

    results: tuple[Var, ...]
    address: Expr
    transposed: bool


@dataclass(frozen=True, eq=False)
class StoreMatrix(Statement):
    """`stmatrix.m8n8.b16` of 1, 2 or 4 uint32 values."""

    address: Expr
    values: tuple[Expr, ...]
    transposed: bool


@dataclass(frozen=True, eq=False)
class MapShared(Statement):
    """`mapa`: the address of the same shared byte in block `rank` of the cluster."""

    result: Var
    address: Expr
    rank: Expr


# Asynchronous copies


@dataclass(frozen=True, eq=False)
class CopyAsync(Statement):
    """`cp.async` of 4, 8 or 16 bytes, of which `read_bytes` come from `source` and the rest are zero."""

    destination: Expr
    source: Expr
    size: int
    read_bytes: Expr


@dataclass(frozen=True, eq=False)
class TmaLoad(Statement):
    """`cp.async.bulk.tensor` to shared memory. `pair` is `.cta_group::2`, whose barrier may be remote."""

    destination: Expr
    tensor_map: TensorMap
    coordinates: tuple[Expr, ...]
    barrier: Expr
    multicast: Expr | None = None
    pair: bool = False
    # An L2 eviction priority, which has no effect on the result.
    eviction: Literal["first", "last"] | None = None
    # Whose tensor map it is, if the launch passes a list.
    entry: Expr | None = None


@dataclass(frozen=True, eq=False)
class TmaStore(Statement):
    """`cp.async.bulk.tensor` to global memory, or `cp.reduce.async.bulk.tensor.add`."""

    source: Expr
    tensor_map: TensorMap
    coordinates: tuple[Expr, ...]
    add: bool = False
    eviction: Literal["first", "last"] | None = None
    entry: Expr | None = None


@dataclass(frozen=True, eq=False)
class TmaPrefetch(Statement):
    """`cp.async.bulk.prefetch.tensor`: asks L2 for a box. It is a hint, and no access."""

    tensor_map: TensorMap
    coordinates: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class StoreAsync(Statement):
    """`st.async` of 1, 2 or 4 32-bit values to another block, whose `barrier` counts their bytes.

    Both addresses are from `MapShared`.
    """

    address: Expr
    values: tuple[Expr, ...]
    barrier: Expr


@dataclass(frozen=True, eq=False)
class PrefetchTensorMap(Statement):
    tensor_map: TensorMap


@dataclass(frozen=True, eq=False)
class CommitGroup(Statement):
    queue: Literal["cp.async", "cp.async.bulk", "wgmma"]


@dataclass(frozen=True, eq=False)
class WaitGroup(Statement):
    """Waits until at most `pending` groups are unfinished. "cp.async.bulk.read" waits only for the reads."""

    queue: Literal["cp.async", "cp.async.bulk", "cp.async.bulk.read", "wgmma"]
    pending: int


# Synchronisation


@dataclass(frozen=True, eq=False)
class Shuffle(Statement):
    """`shfl.sync` of a 32-bit value among the lanes in `mask`: from lane `operand`, or `own ^ operand`."""

    result: Var
    value: Expr
    mode: Literal["idx", "bfly"]
    operand: Expr
    mask: int = 0xFFFFFFFF


@dataclass(frozen=True, eq=False)
class Vote(Statement):
    """`vote.sync.ballot`: a uint32 with a bit for each lane in `mask` where `condition` holds."""

    result: Var
    condition: Expr
    mask: int


@dataclass(frozen=True, eq=False)
class Elect(Statement):
    """`elect.sync`: true in one lane of a whole warp, the same one each time."""

    result: Var


@dataclass(frozen=True, eq=False)
class SyncWarp(Statement):
    """`bar.warp.sync` among the lanes in `mask`."""

    mask: int = 0xFFFFFFFF


@dataclass(frozen=True, eq=False)
class SyncThreads(Statement):
    """`bar.sync`. `threads` is a multiple of 32, or None for the whole block."""

    barrier: Expr
    threads: int | None


@dataclass(frozen=True, eq=False)
class SyncGrid(Statement):
    """Adds the uint32 `weight` to the counter of a cooperative launch, and waits for its top bit to flip.

    It releases and acquires at GPU scope. One thread of each block runs it, and their weights sum to 2^31.
    """

    weight: Expr


@dataclass(frozen=True, eq=False)
class ClusterArrive(Statement):
    """`barrier.cluster.arrive.aligned`. A relaxed one publishes no writes, and so waits for none."""

    order: Literal["release", "relaxed"] = "release"


@dataclass(frozen=True, eq=False)
class ClusterWait(Statement):
    """`barrier.cluster.wait.acquire.aligned`."""


@dataclass(frozen=True, eq=False)
class Fence(Statement):
    """ "proxy.async" covers shared memory; "gpu" is `fence.acq_rel.gpu`."""

    kind: MemoryFence | TensorCoreFence


@dataclass(frozen=True, eq=False)
class MbarrierInit(Statement):
    address: Expr
    count: int


@dataclass(frozen=True, eq=False)
class MbarrierArrive(Statement):
    """One arrival from each thread, after announcing `expect_bytes`. A remote address is from `MapShared`.

    `scope` is that of the release: "cluster" publishes this thread's writes to other blocks, at a cost.
    """

    address: Expr
    expect_bytes: Expr | None = None
    remote: bool = False
    scope: Literal["cta", "cluster"] = "cta"


@dataclass(frozen=True, eq=False)
class MbarrierExpect(Statement):
    """`mbarrier.expect_tx`: announces bytes without arriving."""

    address: Expr
    expect_bytes: Expr


@dataclass(frozen=True, eq=False)
class MbarrierWait(Statement):
    """Loops on `mbarrier.try_wait.parity` until the phase of that parity is over."""

    address: Expr
    parity: Expr
    scope: Literal["cta", "cluster"] = "cta"


@dataclass(frozen=True, eq=False)
class CopyAsyncArrive(Statement):
    """`cp.async.mbarrier.arrive.noinc`: one arrival once this thread's earlier copies have landed."""

    address: Expr


@dataclass(frozen=True, eq=False)
class SetMaxRegisters(Statement):
    count: int
    increase: bool


@dataclass(frozen=True, eq=False)
class GridDependency(Statement):
    """`griddepcontrol`."""

    action: Literal["wait", "launch_dependents"]


# Tensor cores


@dataclass(frozen=True, eq=False)
class Mma(Statement):
    """`mma.sync`: d += a @ b. `a` and `b` are uint32 words, or float64 values.

    `d` holds float32, int32 or float64, or uint32 words when `d_type` is float16.
    """

    shape: tuple[int, int, int]
    d_type: DType
    a_type: DType
    b_type: DType
    d: Registers
    a: tuple[Expr, ...]
    b: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Wgmma(Statement):
    """`wgmma.mma_async.m64nN` over 32 bytes of K.

    `a` is a descriptor or four uint32 registers; `d` as for `Mma`.
    """

    n: int
    d_type: DType
    a_type: DType
    b_type: DType
    d: Registers
    a: Expr | Registers
    b: Expr
    accumulate: Expr
    a_mn_major: bool
    b_mn_major: bool


@dataclass(frozen=True, eq=False)
class PinRegisters(Statement):
    """No instruction: stops the C++ compiler from moving uses of these registers across a fence or wait."""

    registers: Registers


@dataclass(frozen=True, eq=False)
class TmemAllocate(Statement):
    """`tcgen05.alloc`: writes the int32 base address to the shared address `slot`."""

    slot: Expr
    columns: int
    pair: bool


@dataclass(frozen=True, eq=False)
class TmemRelinquish(Statement):
    pair: bool


@dataclass(frozen=True, eq=False)
class TmemFree(Statement):
    address: Expr
    columns: int
    pair: bool


@dataclass(frozen=True, eq=False)
class Tcgen05Mma(Statement):
    """`tcgen05.mma`. `d` is a tensor-memory address; so is `a` if `a_in_tmem`, and else a descriptor.

    A block-scaled one has `scales`: the tensor-memory addresses of A's and B's, then a uint32 to add to the
    instruction descriptor, whose fields pick one byte of each word there.
    """

    kind: Literal["f16", "tf32", "f8f6f4", "i8", "mxf8f6f4"]
    d: Expr
    a: Expr
    b: Expr
    instruction_descriptor: int
    accumulate: Expr
    a_in_tmem: bool
    pair: bool
    scales: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Tcgen05Copy(Statement):
    """`tcgen05.cp.32x128b.warpx4`: 32 described rows of 16 bytes, to every 32 lanes from `address`."""

    address: Expr
    descriptor: Expr
    pair: bool


@dataclass(frozen=True, eq=False)
class Tcgen05Commit(Statement):
    barrier: Expr
    pair: bool
    multicast: Expr | None = None


TmemShape = Literal["32x32b", "16x256b"]


@dataclass(frozen=True, eq=False)
class TmemLoad(Statement):
    """`tcgen05.ld` into 32-bit registers, whose count gives the `.xN`. `packed` is `.pack::16b`."""

    shape: TmemShape
    registers: Registers
    address: Expr
    packed: bool = False


@dataclass(frozen=True, eq=False)
class TmemStore(Statement):
    """`tcgen05.st`. `packed` is `.unpack::16b`."""

    shape: TmemShape
    address: Expr
    registers: Registers
    packed: bool = False


@dataclass(frozen=True, eq=False)
class TmemWait(Statement):
    access: Literal["ld", "st"]


# The whole kernel


@dataclass(frozen=True)
class Allocation:
    """A named span, for reports: bytes from `Kernel.shared_base`, or tensor-memory columns."""

    name: str
    offset: int
    size: int
    location: Location


@dataclass(frozen=True)
class Placement:
    """Where the compiler has put a buffer, for reports. `layout` is its own description, if there is one."""

    buffer: tile.Buffer
    layout: object
    # Bytes of each thread's registers.
    register_bytes: int


@dataclass(frozen=True, eq=False)
class Kernel:
    signature: Signature
    # The int32 variables that the hardware binds. Blocks are one-dimensional, and `warp` is `threadIdx.x /
    # 32` in a form that the C++ compiler knows to be the same in every lane.
    warp: Var
    lane: Var
    block: tuple[Var, Var, Var]
    cluster_rank: Var
    shared_base: Var
    register_files: tuple[RegisterFile, ...]
    shared: tuple[Allocation, ...]
    tensor_memory: tuple[Allocation, ...]
    body: Body
    location: Location
    # The author's promise that its integers stay clear of their limits, as in the compiler's `Options`.
    strict_overflow: bool = False
    placements: tuple[Placement, ...] = ()

    @property
    def hardware_variables(self) -> tuple[Var, ...]:
        return self.warp, self.lane, *self.block, self.cluster_rank, self.shared_base
