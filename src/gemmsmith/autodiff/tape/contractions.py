"""A contraction on a tape, whose steps are products and regroupings of axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.registry import library_of
from gemmsmith.arrays.storage import OWN, Storage
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.autodiff.contractions import ContractionOps, Regrouping, check, contracted
from gemmsmith.autodiff.entry import serve
from gemmsmith.autodiff.strided import Strided, algebra_for, bare
from gemmsmith.autodiff.tape.steps import Step, check_one_library
from gemmsmith.call.einsum import Einsum
from gemmsmith.call.overlap import overlaps_itself
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError


class _RegroupStep(Step):
    def __init__(self, library: Library, x: Any, how: Regrouping, out: Any, stream: int | None) -> None:
        super().__init__(library, {"x": x} if library.is_watched(x) else {})
        source, self._how = bare(x, "x", stream), how
        if self.tracked and overlaps_itself(source.view):
            raise ArgumentError("an operand needs a gradient, but its elements overlap")
        ops = algebra_for(library, source.view, stream)
        result = how.apply(ops, source)
        if out is not None:
            ops.copy(ops.copy(result), out=bare(out, "out", stream))
            library.mark_written(out)
        elif how.is_copy or library is not OWN or overlaps_itself(result.view):
            result = ops.copy(result)
        self.results = [result]

    def _add_gradients(self, ops: Strided, cotangents: Sequence[Any], targets: Mapping[str, Storage]) -> None:
        """A diagonal's gradient is added to a part of its target."""
        how = self._how
        for whole in targets.values():
            target, labels = how.diagonals(ops, whole)
            axes, narrow, wide = how.order(labels)
            target = ops.permute(target, axes)
            kept = target.shape[: sum(any(label in group for group in how.groups) for label in labels)]
            gradient = ops.sum_to(ops.reshape(cotangents[0], wide), narrow, whole.view.dtype)
            ops.add_into(target, ops.reshape(gradient, kept + (1,) * (len(axes) - len(kept))))


def on_tape(binding: Any, einsum: Einsum, out: Any, stream: Any) -> Any:
    """Records a settled call on our tape or on Warp's."""
    call, handle = einsum.call, None if stream is None else stream_handle(stream)
    arrays = {**call.arrays, **({} if out is None else {"out": out})}
    library = next(library_of(x) for x in arrays.values() if library_of(x).is_watched(x))
    check_one_library(arrays, library)
    kind = type(next(x for x in arrays.values() if library.is_watched(x)))

    def exported(x: Storage) -> Any:
        return kind(x.view, x.stream) if library is OWN else library.export(x)

    def regroup(x: Any, how: Regrouping, out: Any = None) -> Any:
        step = _RegroupStep(library, x, how, out, handle)
        is_recorded = step.tracked or (out is not None and library.is_watched(out))
        return binding.record(step, out) if is_recorded else exported(step.results[0]) if out is None else out

    ops = ContractionOps(
        lambda x: bare(x, "an operand").view.dtype,
        lambda x: bare(x, "an operand").view.strides,
        regroup,
        lambda product: serve(product.with_marked_terms()._replace(stream=stream)),
        lambda dtype, x: exported(algebra_for(library, bare(x, "an operand").view, handle).ones((1,), dtype)),
    )
    if out is None:
        return contracted(ops, einsum)
    target = bare(out, "out", handle).view
    if call.out_dtype not in (None, target.dtype):
        raise ArgumentTypeError(f"out_dtype is {call.out_dtype}, but out holds {target.dtype}")
    einsum = einsum.with_call(call._replace(out_dtype=target.dtype))
    if (shape := check(einsum, ops.dtype)[0].shape) != target.shape:
        raise ArgumentError(
            f"out has shape {target.shape}, which is not the shape {shape} of '{einsum.subscripts}'"
        )
    labels = tuple(range(len(shape)))
    same = Regrouping(labels, [(label,) for label in labels], dict(enumerate(shape)), target.dtype)
    return regroup(contracted(ops, einsum), same, out)
