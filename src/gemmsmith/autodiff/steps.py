"""A call on a tape whose arrays hold their own gradients, as ours and Warp's do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.registry import library_of, to_view
from gemmsmith.arrays.storage import Storage, Watch
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.autodiff import rules
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.strided import Strided, algebra_for
from gemmsmith.autodiff.sums import sum_gradient, summed
from gemmsmith.call.call import Call
from gemmsmith.call.overlap import overlap, overlaps_itself
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.view import CPU, View


def bare(array: Any, name: str, stream: int | None = None) -> Storage:
    """The same memory, as an array that nothing watches."""
    return Storage(to_view(array, name, stream))


def unwatched(call: Call, stream: int | None = None) -> Call:
    return call.with_terms({name: bare(x, name, stream) for name, x in call.arrays.items()})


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


def _check_saved(watches: Mapping[str, _Saved]) -> None:
    for name, saved in watches.items():
        if not saved.is_intact:
            raise ArgumentError(
                f"{name} of a recorded call was overwritten, but its backward pass needs the old values: "
                "write into another array"
            )


class Step(ABC):
    """Computes `result` when it is made.

    `backward` adds to the gradients of the arrays that are `tracked`.
    """

    result: Storage

    def __init__(self, library: Library, tracked: Mapping[str, Any]) -> None:
        self._library, self.tracked = library, tracked
        self._saved: dict[str, _Saved] = {}

    def check(self) -> None:
        _check_saved(self._saved)

    def backward(self, result_gradient: Any, *, consume: bool) -> None:
        """For a tape that runs every step, and whose arrays hold their gradients in `.grad`.

        On the host, where it costs no wait, a step that only zeros have reached is left out.
        """
        holder = bare(result_gradient, "the result's gradient")
        if holder.view.device != CPU or host_array(holder.view).any():
            targets = {name: bare(x.grad, f"the gradient of {name}") for name, x in self.tracked.items()}
            self.send_back(holder, targets, consume=consume)

    def send_back(self, holder: Storage, targets: Mapping[str, Storage], *, consume: bool) -> None:
        """To `consume` is to clear the result's gradient, as when the call replaced an array's values."""
        self.check()
        ops = algebra_for(self._library, holder.view)
        seed = ops.reshape(holder, self.result.shape)
        if consume:
            seed = ops.copy(seed)
            ops.full(holder.shape, holder.view.dtype, 0, holder)
        for name, gradient in self._gradients(ops, seed).items():
            ops.add_into(targets[name], gradient)

    @abstractmethod
    def _gradients(self, ops: Strided, seed: Storage) -> dict[str, Storage]: ...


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
        for name in self.tracked:
            if overlaps_itself(call.terms[name].view):
                raise ArgumentError(f"{name} needs a gradient, but its elements overlap")

        needed = rules.values_needed(call, self.tracked) if self.tracked else set()
        doomed = [name for name in needed if target and overlap(call.terms[name].view, target.view)]
        copies = {name: ops.copy(call.terms[name]) for name in doomed}
        self._sums = None
        if not (self.tracked and rules.saves_sums(ops, call)):
            self.result = ops.product(call, target)
        elif target is None:
            self.result, self._sums = rules.with_sums(ops, call)
        else:
            # The sums come first, since `out` may be one of the inputs.
            self._sums = ops.product(call.before_epilogue(scalar := ops.types(call).scalar))
            self.result = ops.product(
                rules.from_sums(ops, call, self._sums, scalar)._replace(out_dtype=call.out_dtype), target
            )
        if out is not None:
            library.mark_written(out)
        self._call = call.with_terms(copies)._replace(out_dtype=self.result.view.dtype)
        self._saved = {name: _Saved(self._call.terms[name].view) for name in needed}

    def _gradients(self, ops: Strided, seed: Storage) -> dict[str, Storage]:
        return rules.pullback(ops, self._call, seed, self.tracked, self._sums) if self.tracked else {}


class CompoundStep:
    """A layer, or a product with several outputs. It computes `results` when it is made."""

    def __init__(self, library: Library, call: Call, stream: Any) -> None:
        handle, self._library = None if stream is None else stream_handle(stream), library
        self._call, self._rule = unwatched(call, handle), rule_for(call)
        # Integers, such as labels and quantised weights, have no gradient to pass.
        floats = {
            name: call.terms[name] for name, x in self._call.arrays.items() if not x.view.dtype.is_integer
        }
        self.tracked = {name: x for name, x in floats.items() if library.is_watched(x)}
        if self.tracked:
            check_one_library(floats, library)
        for name in self.tracked:
            if overlaps_itself(self._call.terms[name].view):
                raise ArgumentError(f"{name} needs a gradient, but its elements overlap")
        ops = algebra_for(library, self._call.terms[self._rule.factors[0]].view, handle)
        self._made = self._rule.forward(ops, self._call, self.tracked)
        self.results = self._made[: self._rule.count(call)]
        kept = {f"output {place}": self._made[place] for place in self._rule.kept(ops, self._call)}
        self._saved = {name: _Saved(x.view) for name, x in {**self._call.arrays, **kept}.items()}

    def check(self) -> None:
        _check_saved(self._saved)

    def send_back(self, seeds: Sequence[Storage | None], targets: Mapping[str, Storage]) -> None:
        self.check()
        ops = algebra_for(self._library, self.results[0].view)
        for name, gradient in self._rule.backward(ops, self._call, self._made, seeds, self.tracked).items():
            ops.add_into(targets[name], gradient)


class SumStep(Step):
    def __init__(self, library: Library, x: Any, function: Formula | None) -> None:
        super().__init__(library, {"x": x})
        self._x, self._function = bare(x, "x"), function
        ops = algebra_for(library, self._x.view)
        self.result = ops.copy(summed(ops, self._x, function))
        if function is not None:
            self._saved = {"x": _Saved(self._x.view)}

    def _gradients(self, ops: Strided, seed: Storage) -> dict[str, Storage]:
        return {"x": sum_gradient(ops, self._x, self._function, seed)}
