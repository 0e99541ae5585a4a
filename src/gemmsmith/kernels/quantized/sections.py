"""The parameters of these passes: a quantised matrix's sections, and the dense matrix on the other side."""

from __future__ import annotations

from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.quantization import (
    UNIT_WORDS,
    Quantization,
)
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import batch_sizes, declare


class Sections:
    """Declares those of a batch of quantised matrices. Scales and zero points may come with their padding."""

    def __init__(self, matrix: Quantization, batch: Sequence[T.Scalar], *, is_padded: bool = False) -> None:
        def aligned(name: str, dtype: DType, *shape: T.Scalar) -> T.Buffer:
            return declare(name, TensorSpec(dtype, -1, 16), (*batch, *shape))

        def by_groups(name: str, dtype: DType) -> T.Buffer:
            pitch = (
                T.dynamic(f"{name}_pitch", multiple_of=16 // dtype.itemsize) if is_padded else scaled_lines
            )
            return aligned(name, dtype, groups, pitch)

        code_type, (lines, groups, scaled_lines) = matrix.kind.code_type, T.dynamic("lines, groups, scaled")
        if code_type:
            self.codes = aligned("codes", code_type, lines, T.dynamic("pitch", multiple_of=16))
        else:
            self.codes = aligned("codes", dtypes.uint32, lines, T.dynamic("units"), UNIT_WORDS)
        self.scales = by_groups("scales", matrix.scale_type)
        if matrix.has_zeros:
            self.zeros = by_groups("zeros", code_type or dtypes.uint8)
        if matrix.format == "nvfp4":
            self.global_scale = aligned("global_scale", dtypes.float32, 1)


def matrices(name: str, spec: TensorSpec, multiple: int, batch_axes: int) -> T.Buffer:
    shape = (*batch_sizes("batch", batch_axes), T.dynamic("rows"), T.dynamic("columns", multiple_of=multiple))
    return declare(name, spec, shape)
