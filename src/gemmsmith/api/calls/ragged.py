"""`gs.ragged_matmul` and `gs.ragged_outer`: products over groups of rows whose ends stay on the device."""

from __future__ import annotations

from typing import Any

from gemmsmith.api.array import public
from gemmsmith.api.calls.options import Keywords, keywords
from gemmsmith.arrays.library import WatchedError
from gemmsmith.autodiff.entry import compiled_as, gather_unless_cast, watched
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.dispatch.tuning import store
from gemmsmith.products.caller import Caller
from gemmsmith.products.fusion import in_groups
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


def _call(x: Any, other: Any, ends: Any, axis: RaggedAxis, given: Keywords) -> Any:
    operands = (x, other, given.c, given.alpha, given.beta, given.out)
    fusion = in_groups(given.fusion(), ends, axis)
    try:
        return public(_caller.call(*operands, given.stream, given.options, setting(), fusion))
    except WatchedError:
        pass
    kind = "ragged_matmul" if axis == "m" else "ragged_outer"
    return public(watched(kind, a=x, b=other, ends=ends, **given._asdict()))
