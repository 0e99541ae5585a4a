"""The public products. Each parses its call, and runs it unless a framework has to see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gemmsmith.api.array import parse_device, public
from gemmsmith.arrays.library import WatchedError
from gemmsmith.autodiff.entry import CALLER, offloaded, serve, traced_as, watched
from gemmsmith.call.call import Call, check_options, further_terms, parse_call
from gemmsmith.core.choices import Family
from gemmsmith.core.formula import Outputs
from gemmsmith.core.precision import Mode
from gemmsmith.runtime.gpu import setting

_Product = TypeVar("_Product", bound=Callable[..., Any])

_ONE, _NO_ARGUMENTS = 1, ()
_matmul = CALLER.matmul


def compiled_as(kind: str, **names: str) -> Callable[[_Product], _Product]:
    """Makes `torch.compile` trace an operator in place of the product.

    `names` has the product's positional parameters, each with the name that `matmul` would give it.
    """

    def traced(*operands: Any, **options: Any) -> Any:
        from gemmsmith.autodiff.torch.compiling import compiled

        positional = dict(zip(list(names.values())[: len(operands)], operands, strict=True))
        return compiled(kind, **positional, **{names.get(name, name): x for name, x in options.items()})

    return traced_as(traced)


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
    batch_invariant: bool | None = None,
    impl: Family | None = None,
    stream: Any = None,
    device: Any = None,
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
            It may return a tuple, and reductions such as `gs.ops.reduce_max(value, -1)`.
        epilogue_args: The function's further arguments: numbers, or arrays that broadcast to the result.
        scale_a, scale_b: One number, or one for each row of `a` (M, 1), column of `b` (1, N), or block.
        out: Where to write the result. It may be `c`, or overlap any input. A tuple for several.
        out_dtype: The result's type, as a string or any library's object. A tuple for several.
        precision: For float32 and complex64: "full", "native", "tf32x3", "tf32" or "bf16". For float32 and
            16-bit types: "float8". For float64 and complex128, "native" rules out exact int8 products. By
            default that of the enclosing `gs.precision`, or else "full".
        batch_invariant: Makes a row's bits independent of the other rows' values and number. By default as
            the enclosing `gs.batch_invariant` says, or else False.
        impl: "tile", "cublas" or "blas" forces that family, or raises with the reason that it cannot serve.
        stream: A stream of any of the libraries, or a raw handle. By default, that of `a`'s library.
        device: "cuda" or "cuda:N" streams host arrays through that GPU in panels, and waits for the result.

    Returns:
        `out`, or a new array of the first array's library, or a tuple of them if the epilogue returns one.
    """
    if is_plain := epilogue is stream is device is None and epilogue_args is _NO_ARGUMENTS:
        is_bare = c is beta is bias is scale_a is scale_b is None and alpha is _ONE
        others = None if is_bare else further_terms({}, alpha, None, c, beta, scale_a, scale_b, bias)
        try:
            return public(
                _matmul(a, b, others, out, ((precision, batch_invariant, impl, None), out_dtype, setting()))
            )
        except WatchedError:
            pass
    terms = a, b, c, None, alpha, beta, bias, epilogue, epilogue_args, scale_a, scale_b, out
    call = parse_call("matmul", *terms, out_dtype, precision, batch_invariant, impl, stream, True)
    if device is not None:
        return public(offloaded(call, parse_device(device)))
    return public(watched(call)) if is_plain else _served(call)


def _served(call: Call) -> Any:
    function: Any = call.function
    if type(function) is not Outputs:
        return public(serve(call))
    # Most programs need neither this module nor the rules that it imports.
    from gemmsmith.autodiff.direct import several_outputs

    results = tuple(map(public, several_outputs(call)))
    return results if function.is_tuple else results[0]


@compiled_as("ragged_matmul", x="a", w="b", ends="ends")
def ragged_matmul(x: Any, w: Any, ends: Any, **options: Any) -> Any:
    """Multiplies the rows `ends[g - 1]:ends[g]` of `x` by `w[g]`. Rows past the last end are zero.

    Args:
        x: (T, K).
        w: (G, K, N).
        ends: (G,) integers on the same device. Groups may be empty or of any length. Ends that decrease or
            pass T are refused on the CPU, and clamped on a GPU.
        **options: Those of `matmul`, and `c`. `bias` is (N,) or (G, N), and `scale_b` may have a leading G.

    Returns:
        `out`, or a new array of shape (T, N).
    """
    check_options("ragged_matmul", options)
    return _served(parse_call("ragged_matmul", x, w, ends=ends, takes_outputs=True, **options))


@compiled_as("ragged_outer", x="a", y="b", ends="ends")
def ragged_outer(x: Any, y: Any, ends: Any, **options: Any) -> Any:
    """`x[rows].T @ y[rows]` for each group's rows `ends[g - 1]:ends[g]`: the experts' weight gradient.

    Args:
        x: (T, K).
        y: (T, N).
        ends: As for `ragged_matmul`. An empty group's product is zero.
        **options: Those of `matmul`, and `c`, as for a batch of G products.

    Returns:
        `out`, or a new array of shape (G, K, N).
    """
    check_options("ragged_outer", options)
    return _served(parse_call("ragged_outer", x, y, ends=ends, takes_outputs=True, **options))
