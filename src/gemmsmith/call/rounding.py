"""A pass that computes elementwise functions of some matrices, and leaves them as float8 codes and scales.

Each `Output` is quantised in groups of 128 along its `axis`, and is then the `a` of a product over that axis.
A layer thus writes what its next products read, in both orientations, and nothing wider.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.registry import library_of
from gemmsmith.backends.quantized import float8
from gemmsmith.backends.tile import quantized as passes
from gemmsmith.call.call import Call, Options, Shape
from gemmsmith.call.describe import Description, Frame
from gemmsmith.call.prepared import Runner
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Outputs
from gemmsmith.core.memo import Memo
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.core.quantization import BLOCK
from gemmsmith.core.view import Device, View, dense_strides
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Plan, bind
from gemmsmith.runtime.gpu import gpu_for, setting


def serves(device: Device) -> bool:
    gpu = gpu_for(device)
    return gpu is not None and gpu.target.has_float8


def results(outputs: Outputs, shape: Shape) -> list[tuple[Shape, DType]]:
    """Codes of (lines, padded length) and scales of (groups, lines), for rows and then for columns.

    The outputs of one axis lie one below the other. An axis that has none is left out. Sizes may be symbolic.
    """
    found: list[tuple[Shape, DType]] = []
    for axis, (lines, length) in ((-1, shape), (-2, shape[::-1])):
        if count := sum(x.axis == axis for x in outputs.parts):
            pitch = (length + MAX_ALIGNMENT - 1) // MAX_ALIGNMENT * MAX_ALIGNMENT
            found += [((count * lines, pitch), float8.CODE_TYPE)]
            found += [(((length + BLOCK - 1) // BLOCK, count * lines), dtypes.float32)]
    return found


def planned(outputs: Outputs, sources: Sequence[View]) -> tuple[Plan, list[str]]:
    """The plan of the pass, and its names for the sources and the results."""
    plan, shapes = Builder(gpu_for(sources[0].device)), [x for x, _ in results(outputs, sources[0].shape)]
    names = passes.quantize_outputs(plan, outputs, sources, shapes)
    return plan.finish(), names


def _runner(outputs: Outputs, sources: Sequence[View], library: Library) -> Runner:
    (plan, names), gpu = planned(outputs, sources), gpu_for(device := sources[0].device)
    made = [View(0, x, dense_strides(x), dtype, device) for x, dtype in results(outputs, sources[0].shape)]
    call = Call("quantize", dict(zip(names, sources, strict=False)), {}, Options()).without_owners()
    frame = Frame(call, Description(made[0], None, ()), gpu, names[len(sources) :])
    return Runner(frame, made, plan, bind(plan, gpu, frame.names), library, gpu)


_known: Memo[object, Runner] = Memo(256)


def rounded(outputs: Outputs, sources: Sequence[Any], stream: int | None = None) -> list[Any]:
    """The `results`, as new arrays. The sources are row-major matrices of one shape and type."""
    found, addresses = prepared(outputs, sources)
    arrays: list[Any] = found.run(addresses, stream)
    return arrays


def prepared(outputs: Outputs, sources: Sequence[Any]) -> tuple[Runner, list[int]]:
    """The runner of the pass, and the addresses to run it on."""
    library = library_of(sources[0])
    keys, addresses = zip(*map(library.probe, sources), strict=True)
    key = outputs, keys, library, setting()
    found = _known.get(key) or _known.keep(key, _runner(outputs, [*map(library.view, sources)], library))
    return found, list(addresses)
