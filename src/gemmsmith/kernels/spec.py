"""What kernels are compiled for: their tensors, their epilogue, and the specs of those off the main loops.

Specs are plain values, so a kernel that is cached needs no tracing. Sizes and strides come with each launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula, Reduction
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Role
from gemmsmith.core.structure import Structure

S = TypeVar("S")

# A gemv with up to this many vectors has their number compiled in.
EXACT_WIDTH = 4
# The side of the diagonal blocks that are copied for a kernel which reads the rest of a triangle in place.
DIAGONAL_BLOCK = 256
# The rows and columns that a block takes in the pass that makes several outputs from sums.
OUTPUTS_TILE = (32, 128)
# The threads of a block in the passes around an expert layer, and in those of a contraction.
ROUTING_THREADS = 256
CONTRACTION_THREADS = 256


@dataclass(frozen=True)
class TensorSpec:
    """A batch of matrices whose sizes and strides come with each launch."""

    dtype: DType
    # -1 if rows are contiguous, -2 if columns are, and None if neither is.
    unit_axis: Literal[-1, -2] | None
    # In bytes: it divides the address and every other stride.
    alignment: int
    # Those of the axes -2 and -1 along which nothing changes. The tensor has a length of one there.
    repeated: tuple[int, ...] = ()
    conjugated: bool = False
    # Whether complex elements are aligned to their whole size, so that both parts move as one vector.
    paired: bool = False

    def collapsed(self, values: Sequence[S], filler: int) -> tuple[S | int, ...]:
        """A shape or an index, with `filler` on the repeated axes."""
        return tuple(filler if axis in self.repeated else x for axis, x in enumerate(values, -len(values)))


@dataclass(frozen=True)
class InputSpec:
    """An epilogue input: a scale, a bias, or an argument of the function."""

    role: Role
    # None for a number that comes with each launch.
    tensor: TensorSpec | None
    negated: bool = False


@dataclass(frozen=True)
class EpilogueSpec:
    """`out = function(alpha * scales * sum + beta * c + bias, *arguments)`, computed in `scalar_type`."""

    out: TensorSpec
    scalar_type: DType
    c: TensorSpec | None = None
    # None leaves the sum as it is, and "device" reads the scalar from an array of one element.
    alpha: Literal["host", "device"] | None = None
    beta: Literal["host", "device"] | None = None
    inputs: tuple[InputSpec, ...] = ()
    function: Formula | None = None
    # The inputs that some products of a grouped launch lack. There they have no rows, and so read as zeros.
    optional: tuple[str, ...] = ()
    # Whether it has two float32 scales, and a sum of 8-bit products. See `scales.scaled_sum_of_bytes`.
    scales_bytes: bool = False


@dataclass(frozen=True)
class OutputSpec:
    """One of an epilogue's several results: a matrix, or the partial results of a reduction."""

    function: Formula
    matrix: TensorSpec | None = None
    reduction: Reduction | None = None
    # -1 or -2.
    axis: int = -1


@dataclass(frozen=True)
class SoftmaxSpec:
    """The outputs of a softmax. See `core.formula.Outputs`."""

    # Functions of the sum alone: the logit, which never falls, and what its term is multiplied by.
    logit: Formula
    slope: Formula
    labels: DType
    matrix: TensorSpec | None
    # Logits up to this size are not shifted.
    unshifted: int
    # What the matrix's number of columns is a multiple of.
    multiple: int = 1


@dataclass(frozen=True)
class BlockScaleSpec:
    """One factor's scales for each 128 of K, which `span` of its rows or columns share."""

    side: Literal["a", "b"]
    span: int
    dtype: DType
    # Whether neighbours in memory lie along K.
    k_major: bool
    negated: bool = False


@dataclass(frozen=True)
class RaggedSpec:
    """The axis that is cut into groups."""

    axis: Literal["m", "n", "k"]
    # A ragged K takes only the groups with at least `shortest` rows, and fewer than `below`.
    shortest: int = 0
    below: int | None = None


@dataclass(frozen=True)
class SimtSpec:
    """A product of any types and strides, off the tensor cores."""

    a: TensorSpec
    b: TensorSpec
    accumulator: DType
    epilogue: EpilogueSpec
    batch_axes: int
    block_scales: tuple[BlockScaleSpec, ...] = ()
    # Whether the first batch axis counts splits of K, of which each matrix sums only its own.
    split_k: bool = False
    # For `a` and `b`, whether K has the smaller stride. Without this, each launch says so.
    along_k: tuple[bool, bool] | None = None
    # Along M or K.
    ragged: RaggedSpec | None = None
    # For a grouped launch, the most products that it takes.
    capacity: int = 0


@dataclass(frozen=True)
class ProductSpec:
    """What the gemv and the batched kernels all know of their product."""

    a: TensorSpec
    b: TensorSpec
    accumulator: DType
    epilogue: EpilogueSpec
    batch_axes: int


@dataclass(frozen=True)
class TinySpec:
    """A block takes `matrices` whole products, and a thread `rows` x `columns` results at a time."""

    product: ProductSpec
    m: int
    n: int
    k: int
    threads: int
    matrices: int
    rows: int
    columns: int
    # Those of "a", "b" and "out" that come as flat arrays, since their matrices follow one another with no
    # gaps. "out" stands for all of the epilogue's operands.
    flat: tuple[str, ...]

    @property
    def shares(self) -> tuple[int, int]:
        """The threads along M and along N of one product."""
        return ceildiv(self.m, self.rows), ceildiv(self.n, self.columns)


@dataclass(frozen=True)
class SmallSpec:
    """A block takes `tiles` tiles of `rows` x `columns`, each with `warps` warps, `depth` of K at a time."""

    product: ProductSpec
    rows: int
    columns: int
    depth: int
    warps: int
    tiles: int
    # Whether results pass through shared memory, to leave in whole vectors.
    staged: bool
    # What M, N and K are known to be multiples of.
    multiples: tuple[int, int, int]


@dataclass(frozen=True)
class GemvSpec:
    """`a` times the `width` columns of `b`.

    A block has `groups` of `lanes` threads. A group takes `rows` rows of `a`, and its lanes share out K: at
    each step, a lane takes `chunks` runs of `run` elements from each row.
    """

    product: ProductSpec
    width: int
    groups: int
    lanes: int
    rows: int
    chunks: int
    run: int
    # Whether K is also split among blocks, which then leave their sums to a second kernel.
    split_k: bool

    @property
    def step(self) -> int:
        return self.chunks * self.lanes * self.run

    @property
    def results(self) -> int:
        """Those of one block."""
        return self.groups * self.rows * self.width

    @property
    def along_m(self) -> bool:
        """Whether a group's rows are neighbours in memory. M is then a multiple of `rows`."""
        return self.product.a.unit_axis == -2


@dataclass(frozen=True)
class ExpandSpec:
    """The expansion of a stored triangle into a whole matrix."""

    structure: Structure
    # None if the target holds the stored triangle already.
    source: TensorSpec | None
    target: TensorSpec
    batch_axes: int
    # What the matrix's side is known to be a multiple of.
    multiple: int
    # That of a block's tile.
    side: int
    # Whether the target is only the blocks of `DIAGONAL_BLOCK` on the diagonal, stacked in one column.
    diagonal_blocks: bool = False


@dataclass(frozen=True)
class DiagonalSpec:
    """`a` and `b` have the shape of the result, so a diagonal repeats along one axis."""

    a: TensorSpec
    b: TensorSpec
    accumulator: DType
    epilogue: EpilogueSpec
    batch_axes: int
    # What N is known to be a multiple of.
    n_multiple: int
    tile: tuple[int, int]
    # Whether both operands are diagonal, and so the product is.
    is_diagonal: bool


@dataclass(frozen=True)
class CombineSpec:
    """A weighted sum of picked rows. Each row has `lanes` threads, which take `run` columns each."""

    rows: TensorSpec
    weights: TensorSpec | None
    out: TensorSpec
    accumulator: DType
    negated: bool
    lanes: int
    run: int
    # The rows that a thread has in flight.
    at_once: int


@dataclass(frozen=True)
class PermuteSpec:
    """A copy between any two layouts, which moves bits."""

    word: DType
    # Those that lie together in both layouts, and move as one unit.
    words: int
    # Each of these has a value for the rows and one for the columns.
    tile: tuple[int, int]
    axes: tuple[int, int]
    # Whether the source is contiguous down a tile, which then passes through shared memory.
    transposes: bool
    # Whether offsets need 64 bits.
    is_wide: bool


@dataclass(frozen=True)
class DirectSpec:
    """A contraction that reads its tensors where they lie."""

    # Their last axis is the one that neighbouring threads follow.
    factors: tuple[TensorSpec, ...]
    accumulator: DType
    epilogue: EpilogueSpec
    # How many are kept, and how many summed.
    axes: tuple[int, int]
    # Whether runs and neighbouring threads follow the summed axes, or else the kept ones.
    along_sum: bool
    # The elements that a thread takes at a time, and whether they are neighbours.
    run: int
    is_vector: bool
    # Among the kept axes, a spaced run may lie along the first, 0, where the last, -1, is short.
    run_axis: int
    lanes: int
    # The runs of each factor that a thread has in flight.
    depth: int
    is_split: bool
    # Whether indices need 64 bits.
    is_wide: bool
