"""Products and contractions of Dask's arrays, as graphs whose tasks multiply blocks.

Blocks are multiplied into the accumulator's type and added up in a tree. A last task for each block of the
result applies the scalars, `c` and the epilogue to the whole sum, and rounds once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from gemmsmith.arrays.marked import Marked, Marks, last_two_swapped
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.arrays.wrappers import is_dask_array, leaving_unread
from gemmsmith.autodiff.running import EINSUM_CALLER, run
from gemmsmith.call.adopt import adopt
from gemmsmith.call.call import FACTORS, SCALES, Call, Options, is_number
from gemmsmith.call.describe import Frame, describe, types_of
from gemmsmith.call.einsum import Einsum, adopt_einsum, result_of
from gemmsmith.call.offload import run_offloaded
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import promote, resolve_types
from gemmsmith.core.subscripts import (
    ELLIPSIS,
    Label,
    Labels,
    Subscripts,
    bind,
    distinct,
    operand_name,
    stages,
)
from gemmsmith.core.view import Device, View
from gemmsmith.runtime.gpu import setting

# An array, and a label for each of its axes.
_Labelled = tuple[Any, Labels]

_IDENTITY = Subscripts(((ELLIPSIS,),), None)
# The blocks that one task adds up, and so holds at once.
_FAN_IN = 4


def matmul(given: Call, device: Device | None = None) -> Any:
    """With `device`, each task streams its blocks through that GPU of its own machine."""
    with leaving_unread(scalars=True):
        call, _, _, gpu = adopt(given)
    described = describe(call._replace(options=call.options._replace(impl=None)), gpu)
    Frame(call, described, gpu).filled([0 if isinstance(x, View) else x for x in call.terms.values()])
    terms, marks = _lazy_terms(given, call)
    vectors = [len(call.terms[name].shape) == 1 for name in FACTORS]
    batch = tuple(range(len(described.result.shape) - vectors.count(False)))
    m, n = (() if is_vector else (label,) for label, is_vector in zip("mn", vectors, strict=True))
    roles = {
        "a": (*batch, *m, "k"),
        "b": (*batch, "k", *n),
        "scale_a": (*batch, "m", "-"),
        "scale_b": (*batch, "-", "n"),
    }
    factors: dict[str, _Labelled] = {}
    for name in [x for x in roles if not is_number(terms.get(x, 0))]:
        x, labels = terms[name], roles[name][len(roles[name]) - terms[name].ndim :]
        if name in SCALES:
            # Its blocks get their axes of length one back in their task.
            x = x[tuple(slice(None) if label in (*batch, *m, *n) else 0 for label in labels)]
            labels = tuple(label for label in labels if label in (*batch, *m, *n))
        is_transposed = name in marks and marks[name].transposed
        factors[name] = x, last_two_swapped(labels) if is_transposed else labels
    scales = {name: terms[name] for name in SCALES if name in terms}
    dtype = types_of(call.bare(None).with_terms({"alpha": 1})).scalar
    bare = Call(
        "matmul",
        {"alpha": 1, **{x: y for x, y in scales.items() if is_number(y)}},
        marks,
        call.options,
        None,
        dtype,
    )
    expanded = {
        name: tuple(slice(None) if x in factors[name][1] else None for x in roles[name])
        for name in scales
        if name in factors
    }
    task = functools.partial(_multiply, bare, list(factors), expanded, device)
    sums = _summed("matmul", task, list(factors.values()), (*batch, *m, *n), dtype)
    if "b" in marks and marks["b"].mirrors_a and not (scales or any(vectors)):
        sums = _mirrored(sums)
    return _finished(sums, call.with_terms(terms).without(*FACTORS, *SCALES), described.result.dtype)


def einsum(given: Einsum) -> Any:
    with leaving_unread(scalars=True):
        call, _, _, gpu = adopt_einsum(given)
    contraction = bind(given.subscripts, [call.terms[name].shape for name in given.names])
    anywhere = call._replace(options=call.options._replace(impl=None))
    result, typing = result_of(given.with_call(anywhere), contraction, gpu)
    (terms, marks), tensors, types = _lazy_terms(given.call, call), [], []
    for name, labels in zip(given.names, contraction.inputs, strict=True):
        x, (_, is_transposed, is_conjugated, *_) = terms[name], marks.get(name, Marks())
        x = x.swapaxes(-1, -2) if is_transposed and x.ndim > 1 else x
        x = (x.conj() if is_conjugated else x)[tuple(0 if y is None else slice(None) for y in labels)]
        own = tuple(label for label in labels if label is not None)
        # The blocks along a diagonal must be square.
        tensors.append((x.rechunk(tuple(x.chunks[own.index(label)] for label in own)), own))
        types.append(call.terms[name].dtype)
    found = stages(contraction, given.optimize, call.options.batch_invariant)
    typing = typing.over(contraction, found, call.options.batch_invariant)
    for place, (sources, labels) in enumerate(found):
        read, kinds = [tensors[x] for x in sources], [types[x] for x in sources]
        if functools.reduce(promote, kinds) is not typing.working(*kinds):
            read[0] = read[0][0].astype(numpy_dtype(typing.working(kinds[0]))), read[0][1]
        kept = typing.intermediate(*kinds)
        dtype = resolve_types(kept, kept, {}, None).accumulator
        subscripts = Subscripts(tuple(each for _, each in read), labels)
        sums = _summed(
            "einsum", functools.partial(_contract, subscripts, call.options, dtype), read, labels, dtype
        )
        tensors.append((sums if place == len(found) - 1 else sums.astype(numpy_dtype(kept)), labels))
        types.append(kept)
    sums = tensors[-1][0][tuple(None if label is None else slice(None) for label in contraction.output)]
    return _finished(sums, call.with_terms(terms).without(*given.names), result.dtype)


def _lazy_terms(given: Call, adopted: Call) -> tuple[dict[str, Any], dict[str, Marks]]:
    """As numbers and Dask's arrays, with their marks set apart."""
    terms, marks = {}, {name: x.marks for name, x in given.terms.items() if isinstance(x, Marked)}
    for name, x in given.terms.items():
        x = x.array if name in marks else x
        terms[name] = (
            _without_empty_chunks(x)
            if is_dask_array(x)
            else adopted.terms[name]
            if is_number(adopted.terms[name])
            else da.asarray(x)
        )
    return terms, marks


def _without_empty_chunks(x: Any) -> Any:
    """Filters leave them. Dask broadcasts an axis of length one only if that is a single chunk."""
    return x.rechunk(tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks))


def _multiply(
    call: Call, names: Sequence[str], expanded: Mapping[str, Any], device: Device | None, *blocks: Any
) -> Any:
    terms = {
        name: x[expanded[name]] if name in expanded else x for name, x in zip(names, blocks, strict=True)
    }
    # Only a block on the diagonal is the other's mirror image.
    marks = {
        name: x._replace(mirrors_a=x.mirrors_a and terms["a"] is terms["b"]) for name, x in call.marks.items()
    }
    call = call._replace(terms={**terms, **call.terms}, marks=marks)
    return run(call) if device is None else run_offloaded(adopt(call.with_marked_terms()), None, device)


def _contract(subscripts: Subscripts, options: Options, dtype: DType, *blocks: Any) -> Any:
    terms = {operand_name(place): x for place, x in enumerate(blocks)}
    return EINSUM_CALLER.run(
        Einsum(subscripts, (None, None), Call("einsum", terms, {}, options, None, dtype)), setting()
    )


def _blockwise(
    name: str,
    task: Callable[..., Any],
    arrays: Sequence[_Labelled],
    labels: Labels,
    dtype: DType,
    **more: Any,
) -> Any:
    """Its blocks are of the library of the first lazy array's. Dask calls no task to find that out."""
    like = next((x for x, _ in arrays if type(x._meta) is not np.ndarray and x.ndim), arrays[0][0])
    meta = da.utils.meta_from_array(like, len(labels), numpy_dtype(dtype))
    # Dask sorts labels, so they must be of one type.
    arrays, labels = [(x, tuple(map(str, each))) for x, each in arrays], tuple(map(str, labels))
    return da.blockwise(
        task, labels, *(x for pair in arrays for x in pair), meta=meta, token=f"gemmsmith-{name}", **more
    )


def _summed(
    name: str, task: Callable[..., Any], arrays: Sequence[_Labelled], kept: Labels, dtype: DType
) -> Any:
    summed: list[Label] = [
        x for x in distinct(label for _, labels in arrays for label in labels) if x not in kept
    ]
    task, ones = functools.partial(_with_axes, task, len(summed)), dict.fromkeys(map(str, summed), 1)
    parts = _blockwise(name, task, arrays, (*kept, *summed), dtype, adjust_chunks=ones)
    if not summed:
        return parts
    axes = tuple(range(len(kept), parts.ndim))
    return da.reduction(
        parts,
        _add,
        _add,
        axes,
        dtype=parts.dtype,
        split_every=_FAN_IN,
        name="gemmsmith-sum",
        concatenate=False,
        meta=parts._meta,
    )


def _with_axes(task: Callable[..., Any], count: int, *blocks: Any) -> Any:
    return task(*blocks)[(..., *[None] * count)]


def _add(blocks: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    with np.errstate(all="ignore"):
        total = functools.reduce(operator.add, flatten([blocks]))
    return total if keepdims else total.squeeze(axis)


def _mirrored(sums: Any) -> Any:
    """Blocks above the diagonal come from those below it, so their products are never run."""
    name, layer = f"gemmsmith-mirror-{tokenize(sums)}", {}
    for *batch, i, j in np.ndindex(sums.numblocks):
        lower = (sums.name, *batch, max(i, j), min(i, j))
        layer[(name, *batch, i, j)] = lower if i > j else (_adjoint if i < j else _hermitian, lower)
    return da.Array(HighLevelGraph.from_collections(name, layer, [sums]), name, sums.chunks, meta=sums._meta)


def _adjoint(block: Any) -> Any:
    return block.swapaxes(-1, -2).conj()


def _hermitian(block: Any) -> Any:
    """From its lower triangle. Dask may have made its two factors apart, and so hidden that they are one."""
    below = np.tril(block, -1)
    return below + _adjoint(below) + np.triu(np.tril(block)).real


def _finished(sums: Any, call: Call, dtype: DType) -> Any:
    """`call` has the terms that apply to the whole sum."""
    call = (
        call.without("alpha") if type(call.terms.get("alpha")) is int and call.terms["alpha"] == 1 else call
    )
    if not (call.terms or call.function) and sums.dtype == numpy_dtype(dtype):
        return sums
    labels, arrays = tuple(range(sums.ndim)), {operand_name(0): sums, **call.arrays}
    # One pass has no vendor's routine to force.
    skeleton = Call(
        "einsum", call.without(*arrays).terms, {}, call.options._replace(impl=None), call.function, dtype
    )
    task = functools.partial(_finish, skeleton, list(arrays))
    return _blockwise(
        "epilogue", task, [(x, labels[len(labels) - x.ndim :]) for x in arrays.values()], labels, dtype
    )


def _finish(call: Call, names: Sequence[str], *blocks: Any) -> Any:
    terms = {**dict(zip(names, blocks, strict=True)), **call.terms}
    return EINSUM_CALLER.run(Einsum(_IDENTITY, (None, None), call._replace(terms=terms)), setting())
