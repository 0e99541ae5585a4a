"""The assembler: builds every tensor-core kernel from a `GemmSpec`."""

from __future__ import annotations

import gemmsmith.language as T
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm import (  # noqa: F401  Parts.
    decode,
    float64,
    gather,
    guard,
    microscale,
    residues,
    sm80,
    sm90,
    sm100,
    split,
)
from gemmsmith.kernels.gemm.accumulate import promotion_for
from gemmsmith.kernels.gemm.load import loaders_for
from gemmsmith.kernels.gemm.outputs import writer_of_outputs
from gemmsmith.kernels.gemm.schedule import Sizes, scheduler_for
from gemmsmith.kernels.gemm.spec import GemmSpec, LoadMixed
from gemmsmith.kernels.gemm.store import Writer, special_writer, writer_for
from gemmsmith.kernels.gemm.transform import transform_for
from gemmsmith.kernels.ragged import Layout
from gemmsmith.kernels.spec import OutputSpec, SoftmaxSpec
from gemmsmith.kernels.tensors import batch_sizes

_MAIN_LOOPS = {"mma": sm80.main_loop, "wgmma": sm90.main_loop, "tcgen05": sm100.main_loop}


def kernel(spec: GemmSpec, outputs: tuple[OutputSpec, ...] | SoftmaxSpec = ()) -> T.PrimFunc:
    """The kernel of a spec. Each part declares its own parameters, and says which in its docstring.

    With `outputs` it writes those, and not `out`.
    """
    if spec.conflict is not None:
        raise ValueError(f"these parts make no kernel: {spec.conflict}")

    @T.prim_func
    def gemm() -> None:
        sizes = _declare_sizes(spec)
        loaders = loaders_for(spec, sizes)
        transform = transform_for(spec.transform, spec, loaders)
        promotion = promotion_for(spec.accumulate, spec, sizes, loaders)
        layout = None if spec.schedule.ragged is None else Layout()
        writer = special_writer(spec.store, spec, sizes) or _writer(spec, outputs, sizes, layout)
        period = 1 if promotion is None else promotion.period
        scheduler = scheduler_for(spec, sizes, layout, [loader.batch for loader in loaders], period)
        if spec.schedule.only is not None:
            scheduler = residues.Selected(scheduler, spec.schedule.only)
        _MAIN_LOOPS[spec.main_loop](spec, loaders, transform, scheduler, promotion, writer)

    return gemm


def _writer(
    spec: GemmSpec, outputs: tuple[OutputSpec, ...] | SoftmaxSpec, sizes: Sizes, layout: Layout | None
) -> Writer:
    epilogue = Epilogue(spec.epilogue, _result_shape(sizes))
    if outputs:
        return writer_of_outputs(spec, outputs, epilogue, _result_shape(sizes), layout)
    return writer_for(spec, epilogue, layout)


def _declare_sizes(spec: GemmSpec) -> Sizes:
    m, n, k = (T.dynamic(name, multiple_of=unit) for name, unit in zip("MNK", spec.multiples, strict=True))
    if any(isinstance(load, LoadMixed) and load.transposing for load in (spec.a, spec.b)):
        # No axis of such an operand is sure to be K, so K is a parameter of its own.
        k = T.parameter("K", T.int32)
        T.assume((k >= 0) & (k % spec.multiples[2] == 0))
    splits = [T.dynamic("splits")] if spec.schedule.split_k else []
    return Sizes(splits, batch_sizes("batch", spec.batch_axes), m, n, k)


def _result_shape(sizes: Sizes) -> tuple[T.Scalar, ...]:
    # Rows of partial sums are filled up to 16 bytes.
    columns = T.dynamic("padded", multiple_of=4) if sizes.splits else sizes.n
    return *sizes.splits, *sizes.batch, sizes.m, columns
