"""`gs.ragged_matmul` and `gs.ragged_outer`: products over groups of rows whose ends stay on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.api.calls.matmul import explained
from gemmsmith.api.calls.options import Keywords, keywords
from gemmsmith.api.plans.plan import Plan
from gemmsmith.arrays.library import WatchedError
from gemmsmith.autodiff.entry import compiled_as, gather_unless_cast, watched
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.ragged import ENDS, RaggedAxis
from gemmsmith.dispatch.tuning import store
from gemmsmith.products.caller import Caller
from gemmsmith.products.fusion import Fusion
from gemmsmith.runtime.gpu import setting

_caller = Caller(capacity=1024, gather=gather_unless_cast)
store.watch(_caller.forget)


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
    return _call(x, w, ends, "m", keywords("ragged_matmul", options))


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
    return _call(x, y, ends, "k", keywords("ragged_outer", options))


def _fusion(given: Keywords, ends: Any, axis: RaggedAxis) -> Fusion:
    if ends is None:
        raise ArgumentTypeError("ends must be an array of integers, not None")
    function, extras, _ = given.fusion() or Fusion(None, {})
    return Fusion(function, {**extras, ENDS: ends}, axis)


def _call(x: Any, other: Any, ends: Any, axis: RaggedAxis, given: Keywords) -> Any:
    operands = (x, other, given.c, given.alpha, given.beta, given.out)
    try:
        return public(
            _caller.call(*operands, given.stream, given.options, setting(), _fusion(given, ends, axis))
        )
    except WatchedError:
        pass
    kind = "ragged_matmul" if axis == "m" else "ragged_outer"
    return public(watched(kind, a=x, b=other, ends=ends, **given._asdict()))


class RaggedPlan(Plan):
    """Call it like the product that it was made for. The values of the ends may change from call to call."""

    def __call__(  # type: ignore[override]
        self,
        x: Any,
        other: Any,
        ends: Any,
        /,
        *,
        c: Any = None,
        alpha: Any = None,
        beta: Any = None,
        bias: Any = None,
        epilogue_args: Sequence[Any] | None = None,
        scale_a: Any = None,
        scale_b: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        pairs = zip((alpha, beta, stream), (self._alpha, self._beta, self._stream), strict=True)
        alpha, beta, stream = (planned if given is None else given for given, planned in pairs)
        fusion = self._fusion(bias, epilogue_args, scale_a, scale_b, ends=ends)
        return public(self._caller.call(x, other, c, alpha, beta, out, stream, self._options, None, fusion))


def about_ragged(
    verb: str, product: Callable[..., Any], x: Any, other: Any, ends: Any, **options: Any
) -> Any:
    """`gs.explain`, `gs.plan` or `gs.tune`, as `verb` says, of a ragged product."""
    given = keywords(product.__name__, options)
    arguments = given.gather(x, other, _fusion(given, ends, "m" if product is ragged_matmul else "k"))
    if verb == "explain":
        return explained(arguments)
    if verb == "tune":
        # The tuner is slow to import.
        from gemmsmith.api.plans.tune import measure

        measure(arguments)
    return RaggedPlan(arguments, given)
