"""`gs.Tape`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gemmsmith.arrays.storage import OWN, Storage, to_host
from gemmsmith.autodiff.float8 import check_range
from gemmsmith.autodiff.running import run
from gemmsmith.autodiff.strided import algebra_for
from gemmsmith.autodiff.tape.steps import CompoundStep, ProductStep, Step
from gemmsmith.autodiff.tape.variable import Variable, active_tape, track
from gemmsmith.call.call import Call
from gemmsmith.core import dtypes
from gemmsmith.core.blocks import Assignment, Block
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU
from gemmsmith.runtime import streams

# Results whose gradient a backward pass has sent on. It stays there to be read, and must not count twice.
_sent_on: weakref.WeakSet[Variable] = weakref.WeakSet()


def _base(array: Variable) -> Variable:
    return array._base or array


def _clear(arrays: Iterable[Variable]) -> None:
    for array in arrays:
        if array._gradient is not None:
            array.grad = 0
        _sent_on.discard(array)


def _is_stale(base: Variable) -> bool:
    """Whether its gradient was sent on, and has not been assigned since."""
    return base in _sent_on and not base._is_reached


def _has_gradient(base: Variable) -> bool:
    """Whether anything has reached it. Only one that the user may have written has to be read for that."""
    if base._is_reached or not base._is_lent:
        return base._is_reached
    gradient, device = base._gradient_storage(), base.view.device
    if device != CPU:
        if streams.is_capturing(device, OWN.current_stream(device)):
            return True
        ops = algebra_for(OWN, base.view)
        if not base.view.dtype.is_complex:
            gradient = ops.sum_to(
                ops.elementwise(lambda x: x != 0, gradient, dtype=dtypes.float32), (), dtypes.float32
            )
    return bool(to_host(gradient.view).any())


class _OurStep(NamedTuple):
    step: Step
    results: Sequence[Variable]
    is_in_place: bool = False

    @property
    def inputs(self) -> list[Variable]:
        return [_base(array) for array in self.step.tracked.values()]

    def backward(self) -> None:
        """A step that nothing has reached is left out, since zero times an infinite slope is NaN."""
        gradients = [x._gradient_storage() if _has_gradient(_base(x)) else None for x in self.results]
        if all(gradient is None for gradient in gradients):
            return
        targets = {name: array._gradient_storage() for name, array in self.step.tracked.items()}
        self.step.backward(gradients, targets, consume=self.is_in_place)
        if self.is_in_place:
            _base(self.results[0])._is_reached = False
        for array in self.inputs:
            array._is_reached = True


class _UsersStep(NamedTuple):
    function: Callable[[], object]
    # It may have written any of them.
    inputs: Sequence[Variable]

    def backward(self) -> None:
        """It runs even if nothing has reached it, so only their values tell which results it has reached."""
        unreached = [array for array in self.inputs if array._is_result and not array._is_reached]
        self.function()
        for array in unreached:
            if array._is_reached:
                array._is_reached, array._is_lent = False, True


class Tape(Block["Tape"]):
    """Records the products and sums in its block that involve an array with `requires_grad`."""

    _was_reset = False

    def __init__(self) -> None:
        self._steps: list[_OurStep | _UsersStep] = []
        # Bases, as ordered sets: all that have a gradient, and those that a step of ours made.
        self._arrays: dict[Variable, None] = {}
        self._results: dict[Variable, None] = {}

    def _check(self) -> None:
        if is_recording() or self._is_open:
            raise ArgumentError("a tape is already recording, and tapes do not nest")

    def _begin(self) -> Self:
        active_tape.set(self)
        return self

    def _end(self, *error: Any) -> None:
        if active_tape.get() is self:
            active_tape.set(None)

    def record(self, backward: Callable[[], object], arrays: Iterable[Any]) -> None:
        """Adds a step of your own. `backward()` reads the `.grad` of its results and adds to that of its
        inputs.

        `arrays` are those whose gradients it touches, which `zero` then clears.
        """
        arrays = list(arrays)
        if not callable(backward):
            raise ArgumentTypeError(f"backward must be a function, not {type(backward).__name__}")
        for number, array in enumerate(arrays):
            _check_tracked(array, f"arrays[{number}]")
        self._add(_UsersStep(backward, [_base(array) for array in arrays]))

    def _add(self, step: _OurStep | _UsersStep, *results: Variable) -> None:
        self._arrays.update(dict.fromkeys([*step.inputs, *results]))
        self._steps.append(step)

    def backward(self, loss: Any = None, grads: Mapping[Any, Any] | None = None) -> None:
        """Seeds `loss` with one and each array in `grads` with its value, and runs the steps in reverse.

        Seeds of one array, or of its views, add up.
        """
        seeds = list(grads.items() if isinstance(grads, Mapping) else grads or ())
        for array, _ in seeds:
            self._check_recorded(array, "each key of grads")
        if loss is not None:
            self._check_recorded(loss, "loss")
            if any(size != 1 for size in loss.shape) or loss.view.dtype.is_complex:
                raise ArgumentError(f"loss must be one real number, not {loss!r}: use gs.sum, or grads=")
            seeds.append((loss, 1))
        if self._was_reset and not self._steps:
            raise ArgumentError("the tape has recorded nothing since it was reset")
        self._check_saved_arrays(_base(array) for array, _ in seeds)
        with Assignment(active_tape, None):
            # Copies, since a seed may be a gradient that is about to change.
            copies = [(array, _copied_seed(array, seed)) for array, seed in seeds]
            _clear(filter(_is_stale, self._arrays))
            try:
                self._seed(copies)
                for step in self._steps[::-1]:
                    step.backward()
            finally:
                for result in self._results:
                    _sent_on.add(result)
                    result._is_reached = False

    def _check_recorded(self, array: Any, name: str) -> None:
        _check_tracked(array, name)
        if _base(array)._is_result and _base(array) not in self._arrays:
            raise ArgumentError(
                f"{name} must be on this tape, but was recorded on another, or before a reset"
            )

    def _check_saved_arrays(self, seeded: Iterable[Variable]) -> None:
        """Those of every step that may run."""
        live = {*seeded, *(x for x in self._arrays if not _is_stale(x) and (x._is_reached or x._is_lent))}
        for step in self._steps[::-1]:
            if not isinstance(step, _UsersStep):
                if live.isdisjoint(map(_base, step.results)):
                    continue
                step.step.check()
            live.update(step.inputs)

    def _seed(self, seeds: Sequence[tuple[Variable, Storage]]) -> None:
        # A seed replaces the gradient of an array that a step may have written, and adds to that of a leaf.
        written = {x for step in self._steps if isinstance(step, _UsersStep) for x in step.inputs}
        _clear({_base(array) for array, _ in seeds if _base(array)._is_result or _base(array) in written})
        for array, seed in seeds:
            base = _base(array)
            if base._gradient is None and array is base:
                base._gradient = seed
            else:
                algebra_for(OWN, array.view).add_into(array._gradient_storage(), seed)
            base._is_reached = True

    def zero(self) -> None:
        """Clears the gradient of every recorded array."""
        _clear(self._arrays)

    def reset(self) -> None:
        """Clears the gradients and forgets the steps."""
        self.zero()
        self._steps, self._arrays, self._results, self._was_reset = [], {}, {}, True


def _copied_seed(array: Variable, seed: Any) -> Storage:
    """In the array's type."""
    ops, source, dtype = algebra_for(OWN, array.view), array._as_gradient(seed), array.view.dtype
    is_complex = source.view.dtype.is_complex if isinstance(source, Storage) else np.iscomplexobj(source)
    if is_complex and not dtype.is_complex:
        raise ArgumentTypeError(f"a seed is complex, but its array is {dtype}")
    if dtype.bits == 8:
        if not isinstance(source, Storage):
            check_range(np.asarray(source, float), dtype, "all", None)
        elif source.view.dtype is not dtype:
            check_range(source, dtype, "all", None)
    return ops.copy(source, dtype) if isinstance(source, Storage) else ops.full(array.shape, dtype, source)


def _check_tracked(array: Any, name: str) -> None:
    if not isinstance(array, Variable):
        raise ArgumentTypeError(f"{name} must be a gs.Array, not {type(array).__name__}")
    if not array.requires_grad:
        raise ArgumentError(f"{name} has no gradient: it needs requires_grad=True, or a tape to make it")


def is_recording() -> bool:
    return active_tape.get() is not None


def apply(call: Call, out: Any, stream: Any) -> Any:
    """Runs a product that involves a tracked array, and records it if a tape is active."""
    if is_recording():
        return record(ProductStep(OWN, call, out, stream), out)
    detached = {name: x.detach() for name, x in call.arrays.items() if isinstance(x, Variable)}
    result = run(
        call.with_terms(detached), out=out.detach() if isinstance(out, Variable) else out, stream=stream
    )
    return result if out is None else out


def apply_compound(call: Call, stream: Any) -> Sequence[Any]:
    """`apply`, for a layer or a product with several outputs."""
    tape = active_tape.get()
    if not isinstance(tape, Tape):
        detached = {name: x.detach() for name, x in call.arrays.items() if isinstance(x, Variable)}
        return CompoundStep(OWN, call.with_terms(detached), stream).results
    step = CompoundStep(OWN, call, stream)
    kind = type(next(iter(step.tracked.values())))
    results = [kind(x.view, x.stream) for x in step.results]
    floating = [x for x in results if not x.view.dtype.is_integer]
    for result in floating:
        track(result)
        result._is_result, tape._results[result] = True, None
    tape._add(_OurStep(step, results), *floating)
    return results


def record(step: Step, out: Any) -> Any:
    tape, inputs = active_tape.get(), list(step.tracked.values())
    assert isinstance(tape, Tape)
    (made,) = step.results
    result = type(inputs[0])(made.view, made.stream) if out is None else out
    track(result)
    _base(result)._is_result = True
    tape._add(_OurStep(step, [result], out is not None), _base(result))
    if out is None:
        tape._results[result] = None
    return result
