"""The steps of a tape: each is one call, run when it is made, with its backward pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.registry import library_of
from gemmsmith.arrays.storage import Storage, Watch
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.autodiff import rules
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.rules import sum_gradient, summed
from gemmsmith.autodiff.strided import Strided, algebra_for, bare, unwatched
from gemmsmith.call.call import Call
from gemmsmith.call.overlap import overlap, overlaps_itself
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.view import View


def check_one_library(arrays: Mapping[str, Any], library: Library) -> None:
    for name, array in arrays.items():
        if library_of(array) is not library:
            raise ArgumentTypeError(
                f"{name} is an array of {library_of(array).name} but others are of {library.name}, "
                "and a gradient cannot pass between libraries"
            )


class _Saved(Watch):
    """Notices a write into an array that a backward pass will read."""

    def __init__(self, view: View) -> None:
        super().__init__()
        self._view, self.is_intact = view, True
        self._low, self._high = (view.address + offset for offset in view.span)

    def written(self, view: View, low: int, high: int) -> None:
        if low < self._high and self._low < high and overlap(view, self._view):
            self.is_intact = False


class Step(ABC):
    """Computes `results` when it is made. Its backward pass adds to the gradients of the `tracked` arrays."""

    results: Sequence[Storage]

    def __init__(self, library: Library, tracked: Mapping[str, Any]) -> None:
        self._library, self.tracked = library, tracked
        self._saved: dict[str, _Saved] = {}

    def check(self) -> None:
        for name, saved in self._saved.items():
            if not saved.is_intact:
                raise ArgumentError(
                    f"{name} of a recorded call was overwritten, but its backward pass needs the old values: "
                    "write into another array"
                )

    def backward(
        self, gradients: Sequence[Storage | None], targets: Mapping[str, Storage], *, consume: bool
    ) -> None:
        """From the results' `gradients` to `targets`, which are those of the tracked arrays.

        To `consume` is to clear the former, as when the call replaced an array's values.
        """
        self.check()
        ops = algebra_for(self._library, self.results[0].view)
        cotangents: list[Storage | None] = []
        for gradient, result in zip(gradients, self.results, strict=True):
            if gradient is None:
                cotangents.append(None)
                continue
            cotangent = ops.reshape(gradient, result.shape)
            cotangents.append(ops.copy(cotangent) if consume else cotangent)
            if consume:
                ops.full(gradient.shape, gradient.view.dtype, 0, gradient)
        self._add_gradients(ops, cotangents, targets)

    @abstractmethod
    def _add_gradients(
        self, ops: Strided, cotangents: Sequence[Any], targets: Mapping[str, Storage]
    ) -> None: ...

    def _check_no_overlap(self, arrays: Mapping[str, Storage]) -> None:
        for name in self.tracked:
            if overlaps_itself(arrays[name].view):
                raise ArgumentError(f"{name} needs a gradient, but its elements overlap")


class ProductStep(Step):
    def __init__(self, library: Library, call: Call, out: Any, stream: Any) -> None:
        # A quantised operand has no gradient to pass.
        plain = {name: x for name, x in call.arrays.items() if not call.quantization(name)}
        check_one_library({**plain, **({} if out is None else {"out": out})}, library)
        super().__init__(library, {name: x for name, x in plain.items() if x.requires_grad})
        handle = None if stream is None else stream_handle(stream)
        call, target = unwatched(call, handle), None if out is None else bare(out, "out", handle)
        ops = algebra_for(library, bare(call.terms["a"], "a").view, handle)
        rules.check_differentiable(
            ops, call._replace(out_dtype=target.view.dtype) if target else call, self.tracked
        )
        self._check_no_overlap(call.terms)

        needed = rules.values_needed(call, self.tracked) if self.tracked else set()
        doomed = [name for name in needed if target and overlap(call.terms[name].view, target.view)]
        copies = {name: ops.copy(call.terms[name]) for name in doomed}
        self._preactivation = None
        if not (self.tracked and rules.saves_preactivation(ops, call)):
            result = ops.product(call, target)
        elif target is None:
            result, self._preactivation = rules.with_preactivation(ops, call)
        else:
            # The pre-activation comes first, since `out` may be one of the inputs.
            self._preactivation = ops.product(call.before_epilogue(scalar := ops.types(call).scalar))
            result = ops.product(
                rules.from_preactivation(ops, call, self._preactivation, scalar)._replace(
                    out_dtype=call.out_dtype
                ),
                target,
            )
        if out is not None:
            library.mark_written(out)
        self._call = call.with_terms(copies)._replace(out_dtype=result.view.dtype)
        self.results = [result]
        self._saved = {name: _Saved(self._call.terms[name].view) for name in needed}

    def _add_gradients(self, ops: Strided, cotangents: Sequence[Any], targets: Mapping[str, Storage]) -> None:
        if self.tracked:
            found = rules.pullback(ops, self._call, cotangents[0], self.tracked, self._preactivation)
            for name, gradient in found.items():
                ops.add_into(targets[name], gradient)


class CompoundStep(Step):
    """A layer, or a product with several outputs."""

    def __init__(self, library: Library, call: Call, stream: Any) -> None:
        handle = None if stream is None else stream_handle(stream)
        self._call, self._rule = unwatched(call, handle), rule_for(call)
        # Integers, such as labels and quantised weights, have no gradient to pass.
        floats = {
            name: call.terms[name] for name, x in self._call.arrays.items() if not x.view.dtype.is_integer
        }
        super().__init__(library, {name: x for name, x in floats.items() if library.is_watched(x)})
        if self.tracked:
            check_one_library(floats, library)
        self._check_no_overlap(self._call.terms)
        ops = algebra_for(library, self._call.terms[self._rule.factors[0]].view, handle)
        self._made = self._rule.forward(ops, self._call, self.tracked)
        self.results = self._made[: self._rule.count(call)]
        kept = {f"output {place}": self._made[place] for place in self._rule.kept(ops, self._call)}
        self._saved = {name: _Saved(x.view) for name, x in {**self._call.arrays, **kept}.items()}

    def _add_gradients(self, ops: Strided, cotangents: Sequence[Any], targets: Mapping[str, Storage]) -> None:
        found = self._rule.backward(ops, self._call, self._made, cotangents, self.tracked)
        for name, gradient in found.items():
            ops.add_into(targets[name], gradient)


class SumStep(Step):
    def __init__(self, library: Library, x: Any, function: Formula | None) -> None:
        super().__init__(library, {"x": x})
        self._x, self._function = bare(x, "x"), function
        ops = algebra_for(library, self._x.view)
        self.results = [ops.copy(summed(ops, self._x, function))]
        if function is not None:
            self._saved = {"x": _Saved(self._x.view)}

    def _add_gradients(self, ops: Strided, cotangents: Sequence[Any], targets: Mapping[str, Storage]) -> None:
        ops.add_into(targets["x"], sum_gradient(ops, self._x, self._function, cotangents[0]))
