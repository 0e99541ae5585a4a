"""Problems and devices as the JSON values that records are keyed by."""

from __future__ import annotations

import functools
import platform
from contextlib import suppress
from typing import Any

from gemmsmith.core.problem import Gathered, Operand, Problem
from gemmsmith.core.quantization import Quantization
from gemmsmith.runtime.gpu import Gpu

Key = dict[str, Any]


def problem_key(problem: Problem) -> Key:
    """Format 1. Every name here is stored, so none may change, whatever becomes of `Problem`.

    What has its usual value is left out, so that a new feature changes no older key.
    """
    pattern, function = problem.pattern, problem.function
    required = {
        "batch": list(problem.batch),
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "a": _operand_key(problem.a),
        "b": _operand_key(problem.b),
        "c": problem.c and _operand_key(problem.c),
        "out": _operand_key(problem.out),
        "product": problem.product.name,
        "accumulator": problem.accumulator.name,
        "scalar_type": problem.scalar_type.name,
    }
    block_scales = [
        {"name": x.name, "side": x.role[0], "span": x.span, **_input_key(x)} for x in problem.block_scales
    ]
    epilogue_inputs = [{"name": x.name, "role": x.role, **_input_key(x)} for x in problem.epilogue_inputs]
    steps = function and [[step.operator, list(step.operands), step.constant] for step in function.steps]
    optional = _unusual(
        alpha=(problem.alpha, "one"),
        beta=(problem.beta, "zero"),
        out_is_c=(problem.out_is_c, False),
        batch_invariant=(problem.batch_invariant, False),
        block_scales=(block_scales, []),
        extras=(epilogue_inputs, []),
        function=(function and [function.inputs, steps, function.result], None),
        precision=(problem.precision, "full"),
        pattern=(_unusual(a=(pattern.a, None), b=(pattern.b, None), gram=(pattern.gram, False)), {}),
    )
    if problem.ragged is None:
        return required | optional
    ends = problem.ends
    groups = _unusual(ends_dtype=(ends.dtype.name, "int32"), ends_stride=(ends.batch_strides[0], 1))
    return required | optional | {"axis": problem.ragged} | groups


def _operand_key(operand: Operand) -> Key:
    structure = operand.structure
    stored = structure and {
        "kind": structure.kind,
        **_unusual(uplo=(structure.uplo, "lower"), unit=(structure.unit, False)),
    }
    return {
        "dtype": operand.dtype.name,
        "batch_strides": list(operand.batch_strides),
        "row_stride": operand.row_stride,
        "column_stride": operand.column_stride,
        **_unusual(
            alignment=(operand.alignment, 16),
            conjugated=(operand.conjugated, False),
            structure=(stored, None),
            gathered=(isinstance(operand.encoding, Gathered), False),
            quantization=(operand.quantization and _quantization_key(operand.quantization), None),
        ),
    }


def _quantization_key(matrix: Quantization) -> Key:
    return {
        "format": matrix.format,
        "group": [matrix.group_rows, matrix.group],
        "scale_type": matrix.scale_type.name,
        **_unusual(
            zeros=(matrix.has_zeros, False),
            order=(matrix.has_order, False),
            transposed=(matrix.is_transposed, False),
        ),
    }


def _input_key(operand: Operand) -> Key:
    return {
        "operand": None if operand.is_number else _operand_key(operand),
        **_unusual(negated=(operand.negated, False)),
    }


def _unusual(**pairs: tuple[object, object]) -> Key:
    """Each pair has a value, and the usual one."""
    return {name: value for name, (value, usual) in pairs.items() if value != usual}


def device_key(gpu: Gpu | None) -> Key:
    """The kind of device, whichever ordinal it has."""
    if gpu is None:
        from gemmsmith.backends.cpu import threads

        return {"name": processor_name(), "threads": threads.count()}
    return {"name": gpu.name, "target": gpu.target.name, "multiprocessors": gpu.multiprocessors}


@functools.cache
def processor_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
