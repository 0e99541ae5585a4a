"""`gs.grouped_matmul`, apart from the other products because its planner takes long to import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.api.products import matmul
from gemmsmith.arrays.library import WatchedError
from gemmsmith.autodiff.entry import divert_casts, traced_as
from gemmsmith.call.adopt import Adopted
from gemmsmith.call.call import Call, split_list
from gemmsmith.call.grouped import ListCaller, adopt_list, parse_list
from gemmsmith.call.small_blocks import as_blocks
from gemmsmith.core.errors import ArgumentError
from gemmsmith.dispatch.tuning import store
from gemmsmith.epilogue.tracing import SeveralOutputsError
from gemmsmith.runtime.gpu import setting


def _adopt_list_unless_cast(calls: Sequence[Call]) -> list[Adopted]:
    for call in calls:
        divert_casts(call)
    return adopt_list(calls)


_list_caller = ListCaller(capacity=256, adopt=_adopt_list_unless_cast, recombines=True)
store.watch(_list_caller.forget)


def _one_by_one(
    a_list: Sequence[Any], b_list: Sequence[Any], c_list: Any = None, **options: Any
) -> list[Any]:
    """For arrays that a framework watches, which sees each product by itself, and for several outputs."""
    if options.get("out") is not None:
        raise ArgumentError(
            "an array needs a gradient or is being traced, or the epilogue has several outputs, so "
            "grouped_matmul takes no out"
        )
    return [matmul(**arguments) for arguments in split_list(a_list, b_list, c_list, options)]


@traced_as(_one_by_one)
def grouped_matmul(
    a_list: Sequence[Any], b_list: Sequence[Any], c_list: Any = None, **options: Any
) -> list[Any]:
    """`[matmul(a, b, c, ...) for a, b, c in zip(a_list, b_list, c_list)]`, on a GPU in one launch.

    All inputs are read before any result is written.

    Args:
        a_list, b_list: Lists of arrays on one device, with any shapes and strides.
        c_list: A list, which may hold None.
        **options: Those of `matmul`. `out` is a list. `alpha`, `beta`, `bias`, `scale_a`, `scale_b` and each
            of `epilogue_args` are a list, or one value for all.

    Returns:
        The list of results.
    """
    if blocks := as_blocks(a_list, b_list, c_list, options):
        return blocks.run(grouped_matmul)
    try:
        calls = parse_list(split_list(a_list, b_list, c_list, options))
        return list(map(public, _list_caller.run(calls, setting())))
    except (WatchedError, SeveralOutputsError):
        pass
    return _one_by_one(a_list, b_list, c_list, **options)
