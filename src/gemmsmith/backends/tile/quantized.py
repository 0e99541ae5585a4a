"""The GPU's passes around quantised operands: into codes, out of them, and into another order of columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.backends.quantized import float8
from gemmsmith.backends.quantized.operands import matrix_of, section_of
from gemmsmith.backends.tile import copy
from gemmsmith.backends.tile.arguments import loose_spec, tensor_spec
from gemmsmith.core import dtypes
from gemmsmith.core.formula import Outputs
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.quantization import BLOCK, WHOLE_ROW, Quantization
from gemmsmith.core.view import View
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.planner.builder import CACHE_LINE, Builder, Tensor
from gemmsmith.planner.rewrites import scratch_limit
from gemmsmith.planner.steps import Kernel

# Of the limit on scratch, this much is left to the dense product.
_PRODUCTS_SCRATCH = 32 << 20
# The elements that a block quantises, the longest row that it keeps in registers, and its usual threads.
_TILE, _LONGEST_ROW, _THREADS = 4096, 16384, 128
# The blocks that look for each matrix's largest element.
_MOST_SEARCHERS = 256
# The blocks that look for the largest of each column: on each SM, and at most for one column.
_SEARCHERS_PER_SM, _MOST_SHARES = 3, 64
# How much longer scattered reads make an expansion. It is a guess.
_GATHER_COST = 4


def panel_bytes(problem: Problem) -> int:
    """As much as the limit allows, since each further panel ends in a partly empty wave."""
    size = problem.bytes_moved
    if problem.batch_invariant:
        # A kernel may choose its order of summation by N, so M must not decide the width of a panel.
        size = problem.b.quantization.nbytes if problem.b.quantization else 0
    return scratch_limit(size) - _PRODUCTS_SCRATCH


def _unsized(matrix: Quantization) -> Quantization:
    """What a kernel is compiled for. Sizes come with each launch."""
    return matrix._replace(rows=0, columns=0, has_order=False, is_transposed=False)


def _sections(
    plan: Builder, batch: Sequence[int], operand: Operand, padded: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Those named, and 8-bit codes, come with their padding, which makes every row whole vectors."""
    matrix = matrix_of(operand)
    names = [name for name in matrix.sections if name not in ("order", "places")]
    found = {name: section_of(plan, batch, operand, name) for name in names}
    for name, each in found.items():
        if name in padded or (name == "codes" and matrix.kind.code_type):
            found[name] = each._replace(shape=(*each.shape[:-1], each.strides[-2]))
    return found


def _rows_spec(operand: Operand, columns: int) -> tuple[TensorSpec, int]:
    """With what divides the length of a row, if that makes it whole vectors."""
    spec, vector = tensor_spec(operand), MAX_ALIGNMENT // operand.dtype.itemsize
    return spec, vector if spec.alignment == MAX_ALIGNMENT and columns % vector == 0 else 1


def expand(
    plan: Builder, batch: Sequence[int], source: Operand, target: Operand, rows: range, columns: range
) -> None:
    matrix, shape = matrix_of(source), (*batch, len(rows), len(columns))
    unsized = _unsized(matrix)._replace(dtype=target.dtype)
    time = copy.microseconds(math.prod(shape) * (target.dtype.itemsize + matrix.kind.bits / 8), plan.gpu)
    if matrix.has_order or matrix.has_fine_groups:
        specs = unsized._replace(has_order=matrix.has_order), tensor_spec(target), len(batch)
        kernel, tensors = (
            Kernel("quantized.expand:gather", specs),
            _sections(plan, batch, source, ("scales", "zeros")),
        )
        if matrix.has_order:
            tensors["places"] = section_of(plan, batch, source, "places")
        time *= _GATHER_COST
    else:
        kernel = Kernel(
            "quantized.expand:dequantize", (unsized, *_rows_spec(target, len(columns)), len(batch))
        )
        tensors = _sections(plan, batch, source)
    origin = {"first_row": rows.start, "first_column": columns.start}
    plan.launch(
        "dequantize",
        kernel,
        {**tensors, "target": Tensor.of(target, shape), **origin},
        time,
        copies=[f"expands {source.name} to {target.dtype}"],
    )


def reorder(plan: Builder, shape: Sequence[int], source: Operand, target: Operand, order: Tensor) -> None:
    size = source.dtype.itemsize
    # Only bits are moved.
    source, target = (replace(each, dtype=dtypes.named(f"uint{8 * size}")) for each in (source, target))
    tensors = {"source": Tensor.of(source, shape), "target": Tensor.of(target, shape)}
    plan.launch(
        "reorder",
        Kernel("quantized.expand:reorder", (loose_spec(source), len(shape) - 2)),
        {**tensors, "order": order._replace(shape=(*shape[:-2], shape[-1]))},
        copy.microseconds(4 * size * math.prod(shape), plan.gpu),
        copies=[f"reorders the columns of {source.name}"],
    )


def quantize(plan: Builder, batch: Sequence[int], source: Operand, target: Operand) -> None:
    matrix = matrix_of(target)
    shape = (*batch, matrix.rows, matrix.columns)
    has_lines = matrix.kind.bits == 8 and matrix.group_rows == 1 and matrix.group in (WHOLE_ROW, BLOCK)
    if has_lines and tensor_spec(source).unit_axis == -2:
        _quantize_columns(plan, batch, source.transposed(), target)
        return
    size, rows = math.prod(shape) * source.dtype.itemsize, (*_rows_spec(source, matrix.columns), len(batch))
    tensors = {"source": Tensor.of(source, shape)}
    if matrix.format == "nvfp4":
        searchers = min(4 * ceildiv(matrix.rows * matrix.columns, 16 * _TILE), _MOST_SEARCHERS)
        tensors["largest"] = plan.array("largest", (*batch, searchers), dtypes.float32)
        plan.launch(
            "largest", Kernel("quantized.rows:largest", rows), tensors, copy.microseconds(size, plan.gpu)
        )
    if matrix.kind.bits == 4:
        kernel = Kernel("quantized.rows:quantize_nibbles", (_unsized(matrix), *rows))
    else:
        kernel = Kernel("quantized.rows:quantize_bytes", (_unsized(matrix), *rows, *_byte_tiling(matrix)))
    plan.launch(
        "quantize",
        kernel,
        {**tensors, **_sections(plan, batch, target)},
        copy.microseconds(size + math.prod(batch) * matrix.nbytes, plan.gpu),
    )


def reads_twice(source: Operand, columns: int) -> bool:
    """Whether `quantize` does, to give each row one scale."""
    return source.is_by_columns or columns > _LONGEST_ROW


def _quantize_columns(plan: Builder, batch: Sequence[int], source: Operand, target: Operand) -> None:
    """The rows of `target` are the columns of `source`. A whole one is read twice."""
    matrix = matrix_of(target)
    shape = (*batch, matrix.columns, matrix.rows)
    size, rows = math.prod(shape) * source.dtype.itemsize, (*_rows_spec(source, matrix.rows), len(batch))
    tensors = {"source": Tensor.of(source, shape)}
    if not matrix.group:
        tensors["largest"] = _largest_in_columns(plan, target.name, batch, tensors, rows)
    plan.launch(
        "quantize",
        Kernel("quantized.columns:quantize_columns", (_unsized(matrix), *rows)),
        {**tensors, **_sections(plan, batch, target)},
        copy.microseconds(size + math.prod(batch) * matrix.nbytes, plan.gpu),
    )


def quantize_groups(
    plan: Builder, source: Operand, shape: tuple[int, int], bounds: Tensor, codes: Tensor, scales: Tensor
) -> None:
    """Rounds each group of rows to float8, with a scale for each of its columns. See `spaced_start`."""
    tensors, rows = {"source": Tensor.of(source, shape), "bounds": bounds}, _rows_spec(source, shape[1])
    found = _largest_in_columns(plan, codes.name, scales.shape[:1], tensors, (*rows, 0, True))
    plan.launch(
        "quantize",
        Kernel("quantized.columns:quantize_groups", (float8.encoding(0, 0), *rows)),
        {**tensors, "largest": found, "codes": codes, "scales": scales},
        copy.microseconds(math.prod(shape) * source.dtype.itemsize + math.prod(codes.shape), plan.gpu),
        copies=[f"rounds {source.name} to float8"],
    )


def _largest_in_columns(
    plan: Builder, name: str, batch: Sequence[int], tensors: dict[str, Tensor], specs: tuple[object, ...]
) -> Tensor:
    """The groups of a ragged source are its `batch`."""
    source, count = tensors["source"], math.prod(batch)
    size, columns = math.prod(source.shape) * source.dtype.itemsize, source.shape[-1]
    strips = count * ceildiv(columns * source.dtype.itemsize, CACHE_LINE)
    wanted = round_up(ceildiv(_SEARCHERS_PER_SM * plan.gpu.multiprocessors, strips), 8)
    shares = min(wanted, ceildiv(math.prod(source.shape[:-1]), count * 2 * BLOCK), _MOST_SHARES)
    found = plan.array(f"{name}_largest", (*batch, shares, round_up(columns, BLOCK)), dtypes.int32)
    kernel = Kernel("quantized.columns:largest", specs)
    plan.launch("largest", kernel, {**tensors, "largest": found}, copy.microseconds(size, plan.gpu))
    return found


def quantize_outputs(
    plan: Builder, outputs: Outputs, sources: Sequence[View], shapes: Sequence[Sequence[int]]
) -> list[str]:
    """The step of `call.rounding`, whose results have those shapes. It gives the names of a run's values."""
    (rows, columns), dtype = sources[0].shape, sources[0].dtype
    assert all((x.shape, x.strides, x.dtype) == ((rows, columns), (columns, 1), dtype) for x in sources)
    alignment = math.gcd(MAX_ALIGNMENT, *(x.address for x in sources))
    operand, names = Operand(dtype, (), columns, 1, alignment), [f"source{n}" for n in range(len(sources))]
    tensors = {name: Tensor(name, (rows, columns), operand.strides, dtype) for name in names}
    axes = [x.axis for x in outputs.parts]
    sides = [x for x in (("row", axes.count(-1), rows), ("column", axes.count(-2), columns)) if x[1]]
    for (side, count, lines), (stacked, pitch), (groups, _) in zip(
        sides, shapes[::2], shapes[1::2], strict=True
    ):
        codes, scales = f"{side}_codes", f"{side}_scales"
        tensors[codes] = Tensor(codes, (count, lines, pitch), (lines * pitch, pitch, 1), float8.CODE_TYPE)
        tensors[scales] = Tensor(scales, (count, groups, lines), (lines, stacked, 1), dtypes.float32)
    specs = float8.encoding(0, 0, BLOCK), outputs, *_rows_spec(operand, columns)
    size = rows * columns * (len(sources) * dtype.itemsize + len(outputs.parts))
    plan.launch(
        "quantize",
        Kernel("quantized.columns:quantize_outputs", specs),
        tensors,
        copy.microseconds(size, plan.gpu),
    )
    return list(tensors)


def _byte_tiling(matrix: Quantization) -> tuple[tuple[int, int], int, bool]:
    """A block's tile, its threads, and whether a row is longer than that."""
    width = BLOCK
    if not matrix.group:
        power = 1 << max(matrix.columns - 1, BLOCK - 1).bit_length()
        width = min(power, round_up(matrix.columns, 1024 if power <= 2 * _TILE else 2048), _LONGEST_ROW)
    height = max(_TILE // (1 << (width - 1).bit_length()), matrix.group_rows)
    threads = _THREADS * (1 if height * width <= 2 * _TILE else 2)
    return (height, width), threads, not matrix.group and matrix.columns > width
