"""Products with quantised weights: their operands, their check and their peers."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.arrays.marked import Marks
from gemmsmith.bench import check
from gemmsmith.bench.arena import Arena
from gemmsmith.bench.case import Matrices, problem_in
from gemmsmith.bench.contenders import cublas, pytorch, torch_with_cuda
from gemmsmith.bench.pool import PoolMatrix, pool_of
from gemmsmith.bench.rows import fused
from gemmsmith.bench.rows.ragged import Vector
from gemmsmith.bench.workbench import Contender, Workbench, count_sets
from gemmsmith.call.call import parse_call
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.problem import Problem
from gemmsmith.core.quantization import UNIT_ROWS, Quantization, chosen_encoding
from gemmsmith.core.view import Device, View
from gemmsmith.dispatch.tuning.reference import uneven_ends
from gemmsmith.planner.algorithm import Family
from gemmsmith.quantization import packing

_SAMPLED_ROWS, _SAMPLED_STRIPS = 16, 8
# The peers' kernels are timed on int4 in groups of this many, which is that format's default.
_PEER_GROUP = 128


class Weight(NamedTuple):
    """(N, K), or one for each expert. A peer quantises `dense` in its own way."""

    dense: Any
    quantized: gs.Quantized


@dataclass(frozen=True)
class WeightsCase(fused.FusedCase):
    """`x @ q.T`, with the format's default groups. With `experts`, `m` is the total over uneven groups."""

    format: str = "int4"
    experts: int = 0

    @property
    def matrix(self) -> Quantization:
        return chosen_encoding((self.n, self.k), self.dtype, self.format, None, False)

    @property
    def product(self) -> Callable[..., Any]:
        return gs.ragged_matmul if self.experts else gs.matmul

    def problem(self, device: Device) -> Problem:
        x, out = (View(0, each.shape, each.strides, self.dtype, device) for each in self.operands[::2])
        batch, size = (self.experts,) * bool(self.experts), self.matrix.nbytes
        buffers = View(0, (*batch, size), (size,) * len(batch) + (1,), dtypes.uint8, device)
        weight = Marks(transposed=True, quantization=self.matrix).applied(buffers)
        ends = View(0, batch, (1,), dtypes.int32, device) if batch else None
        return problem_in(parse_call(self.product.__name__, x, weight, out=out, ends=ends))

    def __str__(self) -> str:
        experts = f" in {self.experts} groups" * bool(self.experts)
        return f"{self.dtype} x {self.format} {self.m},{self.n},{self.k}{experts}"


class WeightsOperands:
    """Sets of `(x, weight, out)` and any ends: enough that the quantised weights overflow the cache."""

    def __init__(
        self, case: WeightsCase, allocate: Callable[[DType, int], Arena], rotated_bytes: int
    ) -> None:
        self._case, (x, _, self._out) = case, case.operands
        w, block = Matrices(max(case.experts, 1), case.n, case.k), pool_of(case.dtype).block
        self._ends = uneven_ends(case.m, w.batch).astype(np.int32)

        def filled(dtype: DType, layout: Matrices, values: Any) -> Any:
            arena = allocate(dtype, layout.size)
            arena.repeat(values)
            return arena.array(0, layout)

        ends = [filled(dtypes.int32, Vector(1, 1, w.batch), self._ends)] * bool(case.experts)
        set_bytes = w.batch * case.matrix.nbytes + case.dtype.itemsize * (x.size + self._out.size)
        self._results = [
            allocate(case.dtype, self._out.size) for _ in range(count_sets(set_bytes, rotated_bytes))
        ]
        self.sets: list[tuple[Any, ...]] = []
        for result in self._results:
            # Reversed, so that no row of the weight is a row of `x`.
            dense = filled(case.dtype, w, block[::-1].copy())
            weight = Weight(dense, gs.quantize(dense, case.format))
            self.sets.append((filled(case.dtype, x, block), weight, result.array(0, self._out), *ends))

    def poison(self) -> None:
        self._results[0].fill(check.POISON, self._out.size)

    def fault(self) -> str | None:
        result = self._results[0].read(self._out.size).reshape(self._out.shape)
        check.require_written(result)
        return self._sample.first_error(result)

    @functools.cached_property
    def _sample(self) -> check.Sample:
        """The weights are read from their bytes on the host, and may be rounded once."""
        case, rows = self._case, fused.spread(self._case.m, _SAMPLED_ROWS)
        buffers = np.asarray(self.sets[0][1].quantized.to("cpu").array).reshape(-1, case.matrix.nbytes)
        starts = np.unique(fused.spread(case.n, _SAMPLED_STRIPS) // UNIT_ROWS * UNIT_ROWS)
        strips = [range(start, min(start + UNIT_ROWS, case.n)) for start in starts]
        x = PoolMatrix(pool_of(case.dtype), 0, case.m, case.k, False).take_rows(rows)
        groups = self._ends.searchsorted(rows, "right")
        weights = {
            group: np.concatenate([packing.values(case.matrix, buffers[group], each) for each in strips])
            for group in set(groups)
        }
        terms = [weights[group] * row for group, row in zip(groups, x, strict=True)]
        exact, magnitude = np.sum(terms, -1), np.sum(np.abs(terms), -1)
        # The roundings of the weights have random signs.
        rounding = 4 * fused.BFLOAT16_UNIT * np.linalg.norm(terms, axis=-1)
        bound = fused.summing_error(case.dtype, case.k) * magnitude + rounding
        return check.Sample(rows, np.concatenate(strips), exact, fused.with_rounding(exact, bound))


def ours(bench: Workbench, case: WeightsCase, impl: Family | None = None) -> Contender:
    def multiply(x: Any, weight: Weight, out: Any, *ends: Any) -> None:
        case.product(x, weight.quantized.mT, *ends, out=out, impl=impl, stream=bench.stream)

    return Contender(multiply)


def _unquantised(bench: Workbench, impl: Family | None) -> Contender:
    if impl == "cublas":
        cublas(bench)

    def multiply(x: Any, weight: Weight, out: Any, *ends: Any) -> None:
        product: Any = gs.ragged_matmul if ends else gs.matmul
        product(x, weight.dense.mT, *ends, out=out, impl=impl, stream=bench.stream)

    return Contender(multiply, checked=False)


def _in_pytorch(bench: Workbench, prepare: Callable[[Any, Any], Callable[[Any, Any], object]]) -> Contender:
    """`prepare` makes a function of `x` and `out` from a dense weight."""
    torch = torch_with_cuda()
    stream = torch.cuda.ExternalStream(bench.stream, device=str(bench.device))

    def convert(array: Any) -> Any:
        if not isinstance(array, Weight):
            return torch.from_dlpack(array)
        layer = prepare(torch, torch.from_dlpack(array.dense))
        torch.cuda.synchronize(str(bench.device))
        return layer

    def multiply(x: Any, layer: Any, out: Any) -> None:
        with torch.cuda.stream(stream):
            layer(x, out)

    return Contender(multiply, convert, checked=False)


def _pytorch_bfloat16(bench: Workbench) -> Contender:
    dense = pytorch(bench)
    return Contender(
        dense.multiply,
        lambda x: dense.convert(x.dense).T if isinstance(x, Weight) else dense.convert(x),
        checked=False,
    )


def _pytorch_int4(torch: Any, w: Any) -> Callable[[Any, Any], object]:
    groups = w.unflatten(1, (-1, _PEER_GROUP))
    scales = groups.abs().amax(-1, keepdim=True) / 7
    codes = (groups / scales).round().add(8).to(torch.uint8).flatten(1)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales_and_zeros = torch.cat([scales, torch.zeros_like(scales)], -1).transpose(0, 1).contiguous()
    return lambda x, out: torch._weight_int4pack_mm(x, packed, _PEER_GROUP, scales_and_zeros)


def _humming(bench: Workbench) -> Contender:
    torch_with_cuda()
    try:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config
    except ImportError:
        raise UnavailableError("humming-kernels is not installed") from None

    def prepare(torch: Any, w: Any) -> Callable[[Any, Any], object]:
        config = {"dtype": "int4", "group_size": _PEER_GROUP}
        layer = HummingLayer(*w.shape, weight_config=config, torch_dtype=w.dtype).to(w.device)
        layer.load_from_unquantized(w)
        layer.transform()
        table = get_heuristics_config(layer.humming_config)

        def multiply(x: Any, out: Any) -> None:
            # Its default tiling for these rows. Given the whole table, it compiles all of it first.
            entry = next(each for each in table if each[0] < len(x) <= each[1])
            layer(x, outputs=out, tuning_config=json.dumps([entry]))

        return multiply

    return _in_pytorch(bench, prepare)


# Each raises `UnavailableError` if its library is absent. None has our weights' values, so none is checked.
PEERS: dict[str, Callable[[Workbench], Contender]] = {
    "Humming": _humming,
    "PyTorch int4": functools.partial(_in_pytorch, prepare=_pytorch_int4),
    "cuBLAS bfloat16": functools.partial(_unquantised, impl="cublas"),
    "PyTorch bfloat16": _pytorch_bfloat16,
    "our bfloat16": functools.partial(_unquantised, impl=None),
}
