"""`gs.Tape`, `gs.sum` and `gs.matmul_backward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.autodiff import direct
from gemmsmith.autodiff.entry import traced_as, with_binding
from gemmsmith.autodiff.tape.tape import Tape
from gemmsmith.call.call import check_options, parse_call
from gemmsmith.core.errors import ArgumentError

__all__ = ["Tape", "matmul_backward", "sum"]


def _compiled_sum(x: Any, fn: Any = None) -> Any:
    from gemmsmith.autodiff.torch.compiling import compiled_sum

    return compiled_sum(x, fn)


@traced_as(_compiled_sum)
def sum(x: Any, fn: str | Callable[[Any], Any] | None = None) -> Any:
    """The sum of `fn` of every element, as a 0-d array of `x`'s library. `fn` is like an epilogue.

    It is as accurate as NumPy's, and differentiable. It has the type that a product of `x` would, except that
    integers give int64, and uint64 itself.
    """
    return public(direct.total(x, fn))


def matmul_backward(a: Any, b: Any, c: Any, grad_d: Any, **options: Any) -> tuple[Any, Any, Any]:
    """The gradients of `a`, `b` and `c` in `d = matmul(a, b, c, **options)`, given that of `d`.

    Each has its array's shape and type. It is None for an absent `c`, and for an array of integers.
    """
    check_options("matmul_backward", options)
    if options.get("out") is not None:
        raise ArgumentError("gs.matmul_backward gives new arrays, so it takes no out")
    call, binding = with_binding(parse_call("matmul", a, b, c, **options), grad_d)
    gradients = direct.backward(call, binding, grad_d, options.get("stream"))
    return public(gradients.get("a")), public(gradients.get("b")), public(gradients.get("c"))
