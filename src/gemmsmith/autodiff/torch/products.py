"""A product that PyTorch can watch: an autograd function in eager code, and an operator everywhere else."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.arrays.libraries.torch import PLAIN, TORCH_DTYPES
from gemmsmith.autodiff import recipes, rules
from gemmsmith.autodiff.algebra import Algebra, result_shape
from gemmsmith.autodiff.batching import mapped
from gemmsmith.autodiff.compounds import described, plain
from gemmsmith.autodiff.running import check_call, run, run_outputs
from gemmsmith.autodiff.torch.algebra import Tensors, loop
from gemmsmith.autodiff.torch.flops import register_flops
from gemmsmith.autodiff.torch.look_alikes import key_of, shapes_of
from gemmsmith.autodiff.torch.replay import REPLAYS, Replayer, form_of, replayed
from gemmsmith.call.call import Call
from gemmsmith.call.conversion import convert, remembered
from gemmsmith.core.errors import ArgumentError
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
    if rules.saves_sums(TENSORS, call):
        result = _keeping_sums(call, key)
    else:
        result = _Product.apply(Skeleton(call), *tensors)
        if key is not None:
            _savings.keep(key, _Saving(Skeleton(call), tensors, [x.requires_grad for x in tensors], True))
    return result


def _keeping_sums(call: Call, key: Hashable | None) -> Any:
    tensors = [*call.arrays.values()]
    saving = _Saving(Skeleton(call), tensors, [x.requires_grad for x in tensors], key is not None, True)
    result = _apply_repeated(saving, *tensors)
    if key is not None:
        _savings.keep(key, saving)
    return result


def traced_product(call: Call) -> Any:
    """`product` under `torch.compile`. Exported and sharded products stay one operator, and save no sums."""
    tensors = call.arrays.values()
    is_plain = not (internals.is_transforming() or internals.is_exporting())
    is_plain = is_plain and not any(hasattr(x, "placements") for x in tensors)
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if is_plain and is_trained and not _is_eager(call) and rules.saves_sums(TENSORS, call):
        _check_traced(call)
        return _keeping_sums(call, None)
    return product(call)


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
_UNWATCHED = Tensors(run, run_outputs, lambda call: run(call, call.terms["c"]))


def register_with_tools() -> None:
    """With those of PyTorch's that the program has imported."""
    register_flops()
    if "torch.distributed.tensor" in sys.modules:
        import gemmsmith.autodiff.torch.sharding  # noqa: F401


def _is_eager(call: Call) -> bool:
    is_plain = all(type(x) in PLAIN and not internals.is_zero_tensor(x) for x in call.arrays.values())
    return is_plain and not (internals.dispatch_mode_count() or internals.is_tracing_before_dispatch())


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


class _Saving:
    """Keeps only the tensors that the backward pass reads. Of the others it keeps the layout."""

    def __init__(
        self,
        skeleton: Skeleton,
        tensors: Sequence[Any],
        wanted: Sequence[bool],
        is_repeated: bool = False,
        keeps_sums: bool = False,
    ) -> None:
        self._keeps_sums = keeps_sums
        self.is_repeated, call = is_repeated, skeleton.filled(tensors)
        if any(wanted) or internals.has_duals():
            rules.check_differentiable(TENSORS, call, skeleton.chosen(wanted))
        needed = rules.values_needed(call, skeleton.chosen(wanted))
        places = [place if name in needed else -1 for place, name in enumerate(skeleton.names)]
        self.skeleton, self._needed = skeleton, operator.itemgetter(*places)
        self.replayer = Replayer(TENSORS, self.forward)
        self._layouts = [(x.shape, x.stride(), x.dtype) for x in tensors]

    def save(self, context: Any, tensors: Sequence[Any], sums: Any = None) -> None:
        context.saving = self
        context.save_for_backward(sums, *self._needed((*tensors, None)))

    def forward(self, ops: Algebra, tensors: Sequence[Any]) -> Sequence[Any]:
        """The result, and any sums."""
        call = self.skeleton.filled(tensors)
        return rules.with_sums(ops, call) if self._keeps_sums else (ops.product(call), None)

    def gradients(self, context: Any, seed: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        given = seed, *context.saved_tensors
        if not self.is_repeated or torch.is_grad_enabled():
            return self._backward(wanted, TENSORS, given)
        if replay := REPLAYS.get(form := (self, wanted), given):
            return replay(given)
        return replayed(TENSORS, form, functools.partial(self._backward, wanted), given)

    def _backward(self, wanted: Sequence[bool], ops: Algebra, given: Sequence[Any]) -> Sequence[Any]:
        """From the seed, any sums, and the saved tensors."""
        tensors = [
            torch.empty_strided(shape, strides, dtype=dtype, device="meta") if saved is None else saved
            for saved, (shape, strides, dtype) in zip(given[2:], self._layouts, strict=True)
        ]
        # Saved sums have no history, so a gradient that is itself differentiated makes them again.
        call, sums = self.skeleton.filled(tensors), None if torch.is_grad_enabled() else given[1]
        found = rules.pullback(ops, call, given[0], self.skeleton.chosen(wanted), sums)
        return [found.get(name) for name in self.skeleton.names]


_savings: Memo[object, _Saving] = Memo(4096)
store.watch(_savings.clear)


class _Repeated(torch.autograd.Function):  # type: ignore[misc]
    """`_Product` outside any transformation, for a call that it has served or that saves its sums."""

    @staticmethod
    def forward(context: Any, saving: _Saving, *tensors: Any) -> Any:
        result, sums = (
            saving.replayer.run(tensors) if saving.is_repeated else saving.forward(TENSORS, tensors)
        )
        saving.save(context, tensors, sums)
        context.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(context: Any, seed: Any) -> tuple[Any, ...]:
        wanted = context.needs_input_grad
        if seed is None:
            return (None,) * len(wanted)
        return None, *context.saving.gradients(context, seed, wanted[1:])


_apply_repeated = internals.bare_apply(_Repeated)


def _mapped(ops: Tensors, call: Call, axes: Sequence[int | None]) -> tuple[Any, int]:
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
        _Saving(skeleton, tensors, context.needs_input_grad[1:]).save(context, tensors)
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
        return _mapped(TENSORS, skeleton.filled(tensors), axes[1:])


class _Example(NamedTuple):
    """A traced tensor's sizes in this trace, read without tying the graph to them. Data may decide some."""

    shape: tuple[int | None, ...]
    dtype: Any

    @classmethod
    def of(cls, x: Any) -> _Example:
        return cls(tuple(map(internals.size_hint, x.shape)), x.dtype)


def _run_operator(tensors: list[Any], numbers: list[Any], recipe: str) -> Any:
    def rule(ops: Algebra, given: Sequence[Any]) -> Sequence[Any]:
        return [ops.product(recipes.decode(given, numbers, recipe))]

    with torch.no_grad():
        return replayed(_UNWATCHED, _operator_form(shapes_of(tensors), numbers, recipe), rule, tensors)[0]


def _repeat_operator(tensors: Any = None, numbers: Any = None, recipe: Any = None, *more: Any) -> Any:
    """The results of a call like one that has reached either operator's kernel, or else None."""
    if (
        more
        or not isinstance(tensors, list)
        or type(recipe) is not str
        or (shapes := shapes_of(tensors)) is None
    ):
        return None
    replay = REPLAYS.get(_operator_form(shapes, numbers, recipe), tensors)
    return replay(tensors) if replay else None


def _operator_form(shapes: Hashable, numbers: Any, recipe: str) -> Hashable:
    """The recipe has the numbers' types, but only their texts tell 0.0 from -0.0."""
    return recipe, shapes, repr(numbers)


def _check_traced(call: Call) -> None:
    examples = {name: _Example.of(x) for name, x in call.arrays.items()}
    rows = {
        name: internals.size_hint(x.quantization.rows) for name, x in call.marks.items() if x.quantization
    }
    if not any(None in x.shape for x in examples.values()):
        check_call(TENSORS, recipes.with_rows(call, rows).with_terms(examples))


def _describe_result(tensors: list[Any], numbers: list[Any], recipe: str) -> Any:
    call = recipes.decode(tensors, numbers, recipe)
    _check_traced(call)
    return tensors[0].new_empty(result_shape(call), dtype=TORCH_DTYPES[TENSORS.types(call).result])


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, numbers, _ = inputs
    skeleton = Skeleton(recipes.decode(*inputs))
    own = tensors[: len(skeleton.names)]
    _Saving(skeleton, own, [x.requires_grad for x in own]).save(ctx, own)
    ctx.has_numbers = bool(numbers)


def _operator_gradients(context: Any, seed: Any) -> tuple[Any, ...]:
    wanted, count = context.needs_input_grad[0], len(context.saving.skeleton.names)
    gradients = [*context.saving.gradients(context, seed, wanted[:count]), *[None] * len(wanted[count:])]
    # PyTorch takes an empty list for one of tensors.
    return gradients, None if context.has_numbers else [], None


def _map_operator(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
    call = recipes.decode(*inputs)
    # An autograd function cannot be called from here.
    return _mapped(Tensors(_as_operator, _outputs, _update), call, axes[0][: len(call.arrays)])


def _run_outputs(tensors: list[Any], numbers: list[Any], recipe: str) -> list[Any]:
    def rule(ops: Algebra, given: Sequence[Any]) -> Sequence[Any]:
        return ops.outputs(recipes.decode(given, numbers, recipe))

    with torch.no_grad():
        return list(replayed(_UNWATCHED, _operator_form(shapes_of(tensors), numbers, recipe), rule, tensors))


def _describe_outputs(tensors: list[Any], numbers: list[Any], recipe: str) -> list[Any]:
    call = recipes.decode(tensors, numbers, recipe)
    _check_traced(plain(call))
    return [tensors[0].new_empty(x.shape, dtype=TORCH_DTYPES[x.dtype]) for x in described(TENSORS, call)]


def _map_outputs(info: Any, axes: tuple[Any, ...], tensors: list[Any], *rest: Any) -> tuple[Any, Any]:
    def one(index: int) -> Any:
        slices = [
            x if axis is None else x.select(axis, index) for x, axis in zip(tensors, axes[0], strict=True)
        ]
        return torch.ops.gemmsmith.outputs.default(slices, *rest)

    stacks = [torch.stack(each) for each in zip(*map(one, range(info.batch_size)), strict=True)]
    return stacks, [0] * len(stacks)


def _run_update(total: Any, tensors: list[Any], numbers: list[Any], recipe: str) -> None:
    with torch.no_grad():
        run(recipes.decode(tensors, numbers, recipe).with_terms({"c": total}), total)


def _refuse_gradients(context: Any, *seeds: Any) -> Any:
    raise ArgumentError("a graph that was exported with several outputs or a layer has no backward pass")


def _run_conversion(array: Any, recipe: str) -> Any:
    conversion = recipes.decode_conversion(recipe, array.shape)
    known = remembered(conversion, array)
    return convert(conversion, array) if known is None else known()


def _describe_conversion(array: Any, recipe: str) -> Any:
    shape, dtype = recipes.decode_conversion(recipe, array.shape).result(array.shape)
    return array.new_empty(shape, dtype=TORCH_DTYPES[dtype])


def _map_conversion(info: Any, axes: tuple[Any, ...], array: Any, recipe: str) -> tuple[Any, int]:
    return torch.ops.gemmsmith.convert.default(array.movedim(axes[0], 0), recipe), 0


_LIBRARY = torch.library.Library("gemmsmith", "DEF")
_LIBRARY.define(
    "product(Tensor[] tensors, Scalar[] numbers, str recipe) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
_LIBRARY.impl("product", _run_operator, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::product", _describe_result, lib=_LIBRARY)
torch.library.register_autograd(
    "gemmsmith::product", _operator_gradients, setup_context=_set_up_operator, lib=_LIBRARY
)
_LIBRARY.define(
    "outputs(Tensor[] tensors, Scalar[] numbers, str recipe) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)
_LIBRARY.impl("outputs", _run_outputs, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::outputs", _describe_outputs, lib=_LIBRARY)
torch.library.register_autograd("gemmsmith::outputs", _refuse_gradients, lib=_LIBRARY)
_LIBRARY.define(
    "update(Tensor(a!) total, Tensor[] tensors, Scalar[] numbers, str recipe) -> ()",
    tags=torch.Tag.pt2_compliant_tag,
)
_LIBRARY.impl("update", _run_update, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::update", lambda *arguments: None, lib=_LIBRARY)
_LIBRARY.define("convert(Tensor array, str recipe) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_LIBRARY.impl("convert", _run_conversion, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::convert", _describe_conversion, lib=_LIBRARY)
internals.shortcut_operator(torch.ops.gemmsmith.product.default, _repeat_operator, 0)
internals.shortcut_operator(torch.ops.gemmsmith.outputs.default, _repeat_operator, slice(None))
register_flops()
if hasattr(torch.library, "register_vmap"):
    torch.library.register_vmap("gemmsmith::product", _map_operator, lib=_LIBRARY)
    torch.library.register_vmap("gemmsmith::outputs", _map_outputs, lib=_LIBRARY)
    torch.library.register_vmap("gemmsmith::convert", _map_conversion, lib=_LIBRARY)
