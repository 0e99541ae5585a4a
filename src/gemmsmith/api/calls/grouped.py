"""`gs.grouped_matmul`: a list of products of any shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.api.calls.lists import ListCaller, Member, gather_all, members_of
from gemmsmith.api.calls.matmul import matmul
from gemmsmith.arrays.library import WatchedError
from gemmsmith.autodiff.entry import divert_casts, traced_as
from gemmsmith.core.errors import ArgumentError
from gemmsmith.dispatch.tuning import store
from gemmsmith.products.arguments import Arguments
from gemmsmith.runtime.gpu import setting


def _one_by_one(
    a_list: Sequence[Any], b_list: Sequence[Any], c_list: Any = None, **options: Any
) -> list[Any]:
    """For arrays that a framework watches, which sees each product by itself."""
    if options.get("out") is not None:
        raise ArgumentError("an array needs a gradient or is being traced, so grouped_matmul takes no out")
    return [matmul(a, b, **given.named()) for a, b, given in members_of(a_list, b_list, c_list, options)]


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
    try:
        return _caller.call(members_of(a_list, b_list, c_list, options), setting())
    except WatchedError:
        pass
    return _one_by_one(a_list, b_list, c_list, **options)


def _gather_unless_cast(members: Sequence[Member]) -> list[Arguments]:
    for a, b, given in members:
        divert_casts(a, b, given.out)
    return gather_all(members)


_caller = ListCaller(capacity=256, gather=_gather_unless_cast, recombines=True)
store.watch(_caller.forget)
