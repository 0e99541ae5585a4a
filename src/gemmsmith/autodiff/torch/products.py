"""A product that PyTorch can watch: an autograd function in eager code, and an operator everywhere else."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.arrays.libraries.torch import PLAIN, autocast_type
from gemmsmith.autodiff import recipes, rules
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.autodiff.axes import mapped
from gemmsmith.autodiff.running import check_call, run, run_outputs
from gemmsmith.autodiff.torch.algebra import Tensors, loop
from gemmsmith.autodiff.torch.flops import register_flops
from gemmsmith.autodiff.torch.guards import key_of
from gemmsmith.autodiff.torch.replay import REPLAYS, Replayer, form_of, replayed
from gemmsmith.call.call import Call
from gemmsmith.core.memo import Memo
from gemmsmith.dispatch.tuning import store


def product(call: Call) -> Any:
    if internals.is_transforming():
        return _Product.apply(Skeleton(call), *call.arrays.values())
    if not torch.is_grad_enabled() or not _is_eager(call):
        return _run(call)
    tensors = [*call.arrays.values()]
    if not any(x.requires_grad for x in tensors):
        return run(call)
    key = _key(call)
    if (saving := _savings.get(key)) is not None:
        return _apply_repeated(saving, *tensors)
    if rules.saves_preactivation(TENSORS, call):
        return _with_preactivation(call, key)
    result = _Product.apply(Skeleton(call), *tensors)
    if key is not None:
        wanted = [x.requires_grad for x in tensors]
        _savings.keep(key, Saving(Skeleton(call), tensors, wanted, is_repeated=True))
    return result


def _with_preactivation(call: Call, key: Hashable | None) -> Any:
    tensors = [*call.arrays.values()]
    wanted = [x.requires_grad for x in tensors]
    saving = Saving(Skeleton(call), tensors, wanted, is_repeated=key is not None, keeps_preactivation=True)
    result = _apply_repeated(saving, *tensors)
    if key is not None:
        _savings.keep(key, saving)
    return result


def traced_product(call: Call) -> Any:
    """`product` under `torch.compile`. Exported and sharded products stay one operator, and save less."""
    tensors = call.arrays.values()
    is_plain = not (internals.is_transforming() or internals.is_exporting())
    is_plain = is_plain and not any(hasattr(x, "placements") for x in tensors)
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if is_plain and is_trained and not _is_eager(call) and rules.saves_preactivation(TENSORS, call):
        check_traced(call)
        return _with_preactivation(call, None)
    return product(call)


def autocast(call: Call, factors: Sequence[str]) -> Call:
    """With those terms in the type that autocast gives a product's factors. `torch.compile` traces it."""
    casts = {name: autocast_type(call.terms[name]) for name in factors}
    return call.with_terms({name: call.terms[name].to(to) for name, to in casts.items() if to is not None})


def _key(call: Call) -> Hashable | None:
    layouts = key_of([*call.arrays.values()])
    return None if layouts is None else (form_of(call), layouts)


def repeater(call: Call) -> Callable[..., Any] | None:
    """`product` for the tensors of any call that has the same numbers and looks the same, if it is known."""
    saving = _savings.get(_key(call))
    return None if saving is None else functools.partial(_apply_repeated, saving)


def _run(call: Call) -> Any:
    return run(call) if _is_eager(call) else _as_operator(call)


def _as_operator(call: Call) -> Any:
    register_with_tools()
    return torch.ops.gemmsmith.product.default(*recipes.encode(call, rulers=rulers(call, _is_plain_number)))


def _is_plain_number(size: Any) -> bool:
    return type(size) is int


def rulers(call: Call, is_static: Callable[[Any], bool]) -> dict[str, Any]:
    """See `recipes.encode`. `torch.compile` traces it."""
    return {
        name: call.terms[name].new_empty((marks.quantization.rows, 0))
        for name, marks in call.marks.items()
        if marks.quantization is not None and not is_static(marks.quantization.rows)
    }


def _outputs(call: Call) -> Sequence[Any]:
    if _is_eager(call) and not internals.is_transforming():
        return run_outputs(call)
    register_with_tools()
    made: Sequence[Any] = torch.ops.gemmsmith.outputs.default(*recipes.encode(call))
    return made


def _update(call: Call) -> Any:
    total = call.terms["c"]
    if internals.is_transforming():
        return product(call)
    if _is_eager(call):
        return run(call, total)
    torch.ops.gemmsmith.update.default(total, *recipes.encode(call.without("c")))
    return total


TENSORS = Tensors(product, _outputs, _update)
# An autograd function cannot be called from inside an operator.
OPERATORS = Tensors(_as_operator, _outputs, _update)


def register_with_tools() -> None:
    """With those of PyTorch's that the program has imported."""
    register_flops()
    if "torch.distributed.tensor" in sys.modules:
        import gemmsmith.autodiff.torch.sharding  # noqa: F401


def _is_eager(call: Call) -> bool:
    return are_eager(call.arrays.values())


def are_eager(tensors: Iterable[Any]) -> bool:
    """Whether a plan may run on their memory, which no subclass, mode or tracer would see."""
    for x in tensors:
        if type(x) not in PLAIN or internals.is_zero_tensor(x):
            return False
    return not (internals.dispatch_mode_count() or internals.is_tracing_before_dispatch())


class Skeleton:
    """A call without its tensors. Not being a tuple, it passes through `torch.func` whole."""

    def __init__(self, call: Call) -> None:
        self.names = list(call.arrays)
        # Of a layer or a product with several outputs: those that may need a gradient.
        self.wanted: Sequence[str] = ()
        self._call = call.with_terms(dict.fromkeys(self.names))

    @functools.cached_property
    def form(self) -> Hashable:
        return form_of(self._call)

    def filled(self, tensors: Sequence[Any]) -> Call:
        return self._call.with_terms(dict(zip(self.names, tensors, strict=True)))

    def chosen(self, are_wanted: Sequence[bool]) -> list[str]:
        return [name for name, is_wanted in zip(self.names, are_wanted, strict=True) if is_wanted]


class Saving:
    """What a product saves for its backward pass: the tensors that this reads, and the others' layouts."""

    def __init__(
        self,
        skeleton: Skeleton,
        tensors: Sequence[Any],
        wanted: Sequence[bool],
        *,
        is_repeated: bool = False,
        keeps_preactivation: bool = False,
    ) -> None:
        self._keeps_preactivation = keeps_preactivation
        self.is_repeated, call = is_repeated, skeleton.filled(tensors)
        if any(wanted) or internals.has_duals():
            rules.check_differentiable(TENSORS, call, skeleton.chosen(wanted))
        needed = rules.values_needed(call, skeleton.chosen(wanted))
        places = [place if name in needed else -1 for place, name in enumerate(skeleton.names)]
        self.skeleton, self._needed = skeleton, operator.itemgetter(*places)
        self.replayer = Replayer(TENSORS, self.forward)
        self._layouts = [(x.shape, x.stride(), x.dtype) for x in tensors]

    def save(self, context: Any, tensors: Sequence[Any], preactivation: Any = None) -> None:
        context.saving = self
        context.save_for_backward(preactivation, *self._needed((*tensors, None)))

    def forward(self, ops: Algebra, tensors: Sequence[Any]) -> Sequence[Any]:
        """The result, and any pre-activation."""
        call = self.skeleton.filled(tensors)
        return rules.with_preactivation(ops, call) if self._keeps_preactivation else (ops.product(call), None)

    def gradients(self, context: Any, cotangent: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        given = cotangent, *context.saved_tensors
        if not self.is_repeated or torch.is_grad_enabled():
            return self._backward(wanted, TENSORS, given)
        if replay := REPLAYS.get(form := (self, wanted), given):
            return replay(given)
        return replayed(TENSORS, form, functools.partial(self._backward, wanted), given)

    def _backward(self, wanted: Sequence[bool], ops: Algebra, given: Sequence[Any]) -> Sequence[Any]:
        """From the cotangent, any pre-activation, and the saved tensors."""
        tensors = [
            torch.empty_strided(shape, strides, dtype=dtype, device="meta") if saved is None else saved
            for saved, (shape, strides, dtype) in zip(given[2:], self._layouts, strict=True)
        ]
        # A saved pre-activation has no history, so a gradient that is itself differentiated makes it again.
        call, preactivation = self.skeleton.filled(tensors), None if torch.is_grad_enabled() else given[1]
        found = rules.pullback(ops, call, given[0], self.skeleton.chosen(wanted), preactivation)
        return [found.get(name) for name in self.skeleton.names]


_savings: Memo[object, Saving] = Memo(4096)
store.watch(_savings.clear)


class _Repeated(torch.autograd.Function):  # type: ignore[misc]
    """`_Product` outside any transformation, for a known call or one that saves a pre-activation."""

    @staticmethod
    def forward(context: Any, saving: Saving, *tensors: Any) -> Any:
        result, preactivation = (
            saving.replayer.run(tensors) if saving.is_repeated else saving.forward(TENSORS, tensors)
        )
        saving.save(context, tensors, preactivation)
        context.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, ...]:
        wanted = context.needs_input_grad
        if cotangent is None:
            return (None,) * len(wanted)
        return None, *context.saving.gradients(context, cotangent, wanted[1:])


_apply_repeated = internals.bare_apply(_Repeated)


def mapped_product(ops: Tensors, call: Call, axes: Sequence[int | None]) -> tuple[Any, int]:
    named = {name: axis for name, axis in zip(call.arrays, axes, strict=True) if axis is not None}
    return mapped(ops, call, named, loop), 0


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """Unlike an operator, it works in forward mode, keeps conjugates lazy, and needs no recipe."""

    @staticmethod
    def forward(skeleton: Skeleton, *tensors: Any) -> Any:
        return _run(skeleton.filled(tensors))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        skeleton, *tensors = inputs
        Saving(skeleton, tensors, context.needs_input_grad[1:]).save(context, tensors)
        context.save_for_forward(*tensors)
        context.set_materialize_grads(False)

    backward = staticmethod(_Repeated.backward)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> Any:
        call = context.saving.skeleton.filled(context.saved_tensors)
        given = {name: x for name, x in zip(call.arrays, tangents, strict=True) if x is not None}
        rules.check_differentiable(TENSORS, call, given)
        # It may be an input's tangent, or broadcast, and in-place operations on the result write into it.
        return rules.pushforward(TENSORS, call, given).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], skeleton: Skeleton, *tensors: Any) -> tuple[Any, int]:
        return mapped_product(TENSORS, skeleton.filled(tensors), axes[1:])


class _Example(NamedTuple):
    """A traced tensor's sizes in this trace, read without tying the graph to them. Data may decide some."""

    shape: tuple[int | None, ...]
    dtype: Any

    @classmethod
    def of(cls, x: Any) -> _Example:
        return cls(tuple(map(internals.size_hint, x.shape)), x.dtype)


def check_traced(call: Call) -> None:
    """Raises as the product would with this trace's sizes."""
    examples = {name: _Example.of(x) for name, x in call.arrays.items()}
    rows = {
        name: internals.size_hint(x.quantization.rows) for name, x in call.marks.items() if x.quantization
    }
    if not any(None in x.shape for x in examples.values()):
        check_call(TENSORS, recipes.with_rows(call, rows).with_terms(examples))
