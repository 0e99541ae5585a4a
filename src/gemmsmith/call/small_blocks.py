"""Lists of small NumPy matrices, checked and multiplied with no Python code for each product.

Parsing one product of a list takes ten times as long as multiplying a small block. So such a list is examined
as a whole, and whatever is unusual or wrong about it sends it the general way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.types import as_dtype
from gemmsmith.backends.cpu.native import listed, survey
from gemmsmith.call.adopt import Adopted
from gemmsmith.runtime.gpu import setting
from gemmsmith.runtime.native import compiler

_FEWEST_PRODUCTS = 8
_OPTIONS = frozenset(("alpha", "beta", "out", "impl", "stream"))
_TYPES = frozenset(map(np.dtype, "fdFD"))
# Scalars of these sizes are in every type's range.
_SMALLEST, _LARGEST = 1e-37, 1e38


class Blocks(NamedTuple):
    """A list that is known to be right, and whose results overlap nothing."""

    # `a`, `b`, `out` and `c`, of which the last two may be None.
    lists: list[Any]
    records: NDArray[Any]
    small_count: int
    alpha: float
    beta: float

    @property
    def small_places(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.records[:, -1]).tolist())

    @property
    def outline(self) -> object:
        """Equal for lists with the same shapes and types."""
        sizes = self.records[:, [1, 2, listed.FIELDS + 2]]
        return self.lists[0][0].dtype, sizes.tobytes(), self.lists[3] is None

    def run(self, general: Callable[..., list[Any]]) -> list[Any]:
        """`general` takes the products that are not small, as `gs.grouped_matmul` does."""
        (a, b, out, c), dtype = self.lists, self.lists[0][0].dtype
        results = survey.allocate(self.records, dtype) if out is None else list(out)
        if self.small_count < len(a):
            large = np.flatnonzero(self.records[:, -1] == 0).tolist()
            a, b, c, out = (each and [each[place] for place in large] for each in (a, b, c, results))
            general(a, b, c, out=out, alpha=self.alpha, beta=c and self.beta)
        listed.multiply(as_dtype(dtype), self.records, c is not None, self.alpha, self.beta)
        return results


def as_blocks(a_list: Any, b_list: Any, c_list: Any, options: Mapping[str, Any]) -> Blocks | None:
    """The arguments of `gs.grouped_matmul` as such a list, or None if they must go the general way."""
    if type(a_list) not in (list, tuple) or len(a_list) < _FEWEST_PRODUCTS or b_list is None:
        return None
    alpha, beta = options.get("alpha", 1), 1 if options.get("beta") is None else options["beta"]
    is_served = type(a_list[0]) is np.ndarray and a_list[0].dtype in _TYPES and compiler.available()
    if not (is_served and _is_plain(options, c_list, alpha, beta)):
        return None
    lists = [x if type(x) is not list else tuple(x) for x in (a_list, b_list, options.get("out"), c_list)]
    if any(x is not None and (type(x) is not tuple or len(x) != len(a_list)) for x in lists):
        return None
    records, small_count = survey.survey(lists)
    if small_count < _FEWEST_PRODUCTS:
        return None
    if lists[2] is not None:
        arrays = 3 + (c_list is not None)
        if not _are_apart(records[:, : arrays * listed.FIELDS].tobytes(), arrays, a_list[0].itemsize):
            return None
    return Blocks(lists, records, small_count, alpha, beta)


def adopted_as_blocks(products: Sequence[Adopted], options: Mapping[str, Any]) -> Blocks | None:
    """`as_blocks`, for a list that is planned or explained."""
    if not products or products[0].call.pin:
        return None
    a, b, c = ([each.stand_ins.terms.get(name) for each in products] for name in "abc")
    return as_blocks(a, b, c if any(each is not None for each in c) else None, options)


def _is_plain(options: Mapping[str, Any], c_list: Any, *scalars: Any) -> bool:
    context, impl = setting(), options.get("impl")
    return (
        options.keys() <= _OPTIONS
        and options.get("stream") is None
        and (impl is None or (type(impl) is str and impl == "blas"))
        and (c_list is not None or options.get("beta") is None)
        and all(isinstance(x, int | float) and _SMALLEST < abs(x) < _LARGEST for x in scalars)
        and not (context and (context.simulation or context.batch_invariant))
    )


@functools.lru_cache(maxsize=4)
def _are_apart(records: bytes, arrays: int, size: int) -> bool:
    """Whether each result has rising rows that span bytes of its own. It may be its own `c`."""
    a, b, out, *c = np.frombuffer(records, np.int64).reshape(-1, arrays, listed.FIELDS).transpose(1, 2, 0)
    if ((out[4] < size) | (out[3] < out[2] * out[4])).any():
        return False
    every = np.concatenate([out, a, b, *(each[:, (each != out).any(0)] for each in c)], 1)
    reaches = (every[1:3] - 1) * every[3:]
    starts, ends = every[0] + np.minimum(reaches, 0).sum(0), every[0] + np.maximum(reaches, 0).sum(0) + size
    count = out.shape[1]
    order = starts[:count].argsort()
    # The results that a span meets are those that start before its end, less those that end by its start.
    met = starts[order].searchsorted(ends[count:]) - ends[order].searchsorted(starts[count:], "right")
    return bool((ends[order[:-1]] <= starts[order[1:]]).all() and not met.any())
