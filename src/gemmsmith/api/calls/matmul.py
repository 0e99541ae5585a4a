"""`gs.matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.arrays.library import WatchedError
from gemmsmith.autodiff.entry import compiled_as, gather_unless_cast, watched
from gemmsmith.backends.protocol import Family
from gemmsmith.core.precision import Mode
from gemmsmith.dispatch.tuning import store
from gemmsmith.products.caller import Caller
from gemmsmith.products.fusion import fusion_of
from gemmsmith.runtime.gpu import setting

_caller = Caller(capacity=4096, gather=gather_unless_cast)
_call = _caller.call
store.watch(_caller.forget)
_NO_ARGUMENTS = ()


@compiled_as("matmul", a="a", b="b", c="c")
def matmul(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = None,
    bias: Any = None,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = _NO_ARGUMENTS,
    scale_a: Any = None,
    scale_b: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: Mode | None = None,
    batch_invariant: bool = False,
    impl: Family | None = None,
    stream: Any = None,
) -> Any:
    """Computes `epilogue(alpha * (scale_a * a) @ (scale_b * b) + beta * c + bias, *epilogue_args)`.

    All of it is done in the accumulator's type, and rounded once.

    Args:
        a, b: Arrays of NumPy, PyTorch, CuPy, JAX, Warp or any DLPack producer, on one device and with any
            strides. Shapes follow `numpy.matmul`.
        c: An array that broadcasts to the result.
        alpha, beta: Numbers, or 0-d arrays on the device. `beta` is 1 unless given. A zero drops its
            term, so that NaN there has no effect.
        bias: A number, or an array that broadcasts to the result.
        epilogue: "relu", "gelu", "gelu_tanh", "silu", or a function written with operators and `gs.ops`.
        epilogue_args: The function's further arguments: numbers, or arrays that broadcast to the result.
        scale_a, scale_b: One number, or one for each row of `a` (M, 1), column of `b` (1, N), or block.
        out: Where to write the result. It may be `c`, or overlap any input.
        out_dtype: The result's type, as a string or any library's object.
        precision: For float32 and complex64: "full", "native", "tf32x3", "tf32" or "bf16". By default that
            of the enclosing `gs.precision`, or else "full".
        batch_invariant: Makes a row's bits independent of the other rows' values and number.
        impl: "tile", "cublas" or "blas" forces that family, or raises with the reason that it cannot serve.
        stream: A stream of any of the libraries, or a raw handle. By default, that of `a`'s library.

    Returns:
        `out`, or a new array of the first array's library.
    """
    is_plain = bias is epilogue is scale_a is scale_b is None and epilogue_args is _NO_ARGUMENTS
    fusion = None if is_plain else fusion_of(bias, epilogue, epilogue_args, scale_a, scale_b)
    options = (out_dtype, batch_invariant, impl, precision)
    try:
        return public(_call(a, b, c, alpha, beta, out, stream, options, setting(), fusion))
    except WatchedError:
        pass
    result = watched(
        "matmul",
        a=a,
        b=b,
        c=c,
        alpha=alpha,
        beta=beta,
        bias=bias,
        epilogue=fusion and fusion.function,
        epilogue_args=epilogue_args,
        scale_a=scale_a,
        scale_b=scale_b,
        out=out,
        out_dtype=out_dtype,
        precision=precision,
        batch_invariant=batch_invariant,
        impl=impl,
        stream=stream,
    )
    return public(result)
