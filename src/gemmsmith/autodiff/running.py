"""Runs and checks the calls that the rules make, whose marks lie beside their arrays."""

from __future__ import annotations

from typing import Any

from gemmsmith.arrays import registry
from gemmsmith.arrays.library import Spelling
from gemmsmith.arrays.storage import ALIGNMENT, Storage
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.autodiff.float8 import check_range
from gemmsmith.call.adopt import adopt
from gemmsmith.call.call import ARRAYS, Call, Shape
from gemmsmith.call.caller import Caller
from gemmsmith.call.describe import describe
from gemmsmith.call.einsum import EinsumCaller
from gemmsmith.call.outputs import has_outputs, with_outs
from gemmsmith.call.prepared import Runner
from gemmsmith.core.dtypes import DType
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.dispatch.tuning import store
from gemmsmith.runtime.gpu import setting

_caller = Caller(capacity=4096)
store.watch(_caller.forget)
EINSUM_CALLER = EinsumCaller(capacity=1024)
store.watch(EINSUM_CALLER.forget)


def run(call: Call, out: Any = None, stream: Any = None) -> Any:
    """On arrays that nothing watches."""
    if call.options.checked is not None:
        check_range(call.terms["c"], call.out_dtype, call.options.checked, stream)
    call = call.with_marked_terms()
    if out is not None:
        call = call.with_terms({"out": out})
    return _caller.run(call if stream is None else call._replace(stream=stream), setting())


def run_outputs(call: Call, out: Any = None, stream: Any = None) -> tuple[Any, ...]:
    """`run`, for a product with several outputs."""
    return _caller.run_outputs(call.with_marked_terms()._replace(stream=stream), out, setting())


def prepared(call: Call, out: Any) -> tuple[Runner, list[Any]]:
    """What `run` or `run_outputs` would start, with the values to start it on."""
    call = with_outs(call, out) if has_outputs(call) else call.with_terms({"out": out})
    return _caller.prepare(adopt(call.with_marked_terms()), setting())


def find_prepared(call: Call) -> tuple[Runner | None, list[Any]]:
    """For a call that has just run: what does all of that on its values, if anything does, and those."""
    if call.options.checked is not None or call.stream is not None or "out" in call.terms:
        return None, []
    return _caller.find(call.with_marked_terms(), setting())


def understood(call: Call, **like_result: Any) -> tuple[Call, Spelling]:
    """With labels checked and elements spelled out, which the spelling also does for the other arrays."""
    terms = {**call.with_marked_terms().terms, **like_result}
    spelling = registry.understood(terms, call.function, call.ragged)
    changed = {name: x for name, x in spelling.terms.items() if name in call.terms and x is not terms[name]}
    return call.with_terms(
        {name: x.array if name in call.marks else x for name, x in changed.items()}
    ), spelling


def check_call(ops: Algebra, call: Call) -> None:
    """Raises as the product would for bad shapes, types and options. Its arrays may have no memory yet."""

    stand_ins = {
        name: stand_in(tuple(x.shape), ops.dtype(x), is_array=name in (*ARRAYS, *call.marks))
        for name, x in call.arrays.items()
    }
    adopted = adopt(call.with_terms(stand_ins).with_marked_terms())
    # Where it will run is not known.
    describe(adopted.call._replace(options=adopted.call.options._replace(impl=None)), adopted.gpu)


def stand_in(shape: Shape, dtype: DType, *, is_array: bool) -> Any:
    """An array with no memory, for checks. Where a number may stand, one with no axes would be read."""
    if not (shape or is_array):
        return 2j if dtype.is_complex else 2 if dtype.is_integer else 2.0
    # At address 0, `c` would be taken for the new result.
    return Storage(View(ALIGNMENT, shape, dense_strides(shape), dtype, CPU))
