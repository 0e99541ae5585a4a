"""Our `torch.library` operators, which compiled and exported graphs hold. Importing this defines them."""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.arrays.libraries.torch import TORCH_DTYPES
from gemmsmith.autodiff import recipes
from gemmsmith.autodiff.algebra import Algebra, result_shape
from gemmsmith.autodiff.layers.compounds import described
from gemmsmith.autodiff.running import run, run_outputs
from gemmsmith.autodiff.torch.algebra import Tensors
from gemmsmith.autodiff.torch.flops import register_flops
from gemmsmith.autodiff.torch.guards import shapes_of
from gemmsmith.autodiff.torch.products import (
    OPERATORS,
    TENSORS,
    Saving,
    Skeleton,
    check_traced,
    mapped_product,
)
from gemmsmith.autodiff.torch.replay import REPLAYS, replayed
from gemmsmith.call import rounding
from gemmsmith.call.conversion import convert, remembered
from gemmsmith.call.outputs import ordinary
from gemmsmith.core.errors import ArgumentError

_LIBRARY = torch.library.Library("gemmsmith", "DEF")
_UNWATCHED = Tensors(run, run_outputs, lambda call: run(call, call.terms["c"]))


def _run_product(tensors: list[Any], numbers: list[Any], recipe: str) -> Any:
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


def _describe_product(tensors: list[Any], numbers: list[Any], recipe: str) -> Any:
    call = recipes.decode(tensors, numbers, recipe)
    check_traced(call)
    return tensors[0].new_empty(result_shape(call), dtype=TORCH_DTYPES[TENSORS.types(call).result])


def _set_up_product(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, numbers, _ = inputs
    skeleton = Skeleton(recipes.decode(*inputs))
    own = tensors[: len(skeleton.names)]
    Saving(skeleton, own, [x.requires_grad for x in own]).save(ctx, own)
    ctx.has_numbers = bool(numbers)


def _product_gradients(context: Any, cotangent: Any) -> tuple[Any, ...]:
    wanted, count = context.needs_input_grad[0], len(context.saving.skeleton.names)
    gradients = [*context.saving.gradients(context, cotangent, wanted[:count]), *[None] * len(wanted[count:])]
    # PyTorch takes an empty list for one of tensors.
    return gradients, None if context.has_numbers else [], None


def _map_product(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
    call = recipes.decode(*inputs)
    return mapped_product(OPERATORS, call, axes[0][: len(call.arrays)])


def _run_outputs(tensors: list[Any], numbers: list[Any], recipe: str) -> list[Any]:
    def rule(ops: Algebra, given: Sequence[Any]) -> Sequence[Any]:
        return ops.outputs(recipes.decode(given, numbers, recipe))

    with torch.no_grad():
        return list(replayed(_UNWATCHED, _operator_form(shapes_of(tensors), numbers, recipe), rule, tensors))


def _describe_outputs(tensors: list[Any], numbers: list[Any], recipe: str) -> list[Any]:
    call = recipes.decode(tensors, numbers, recipe)
    check_traced(ordinary(call))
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


def _refuse_gradients(context: Any, *cotangents: Any) -> Any:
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


@functools.lru_cache(maxsize=256)
def _rounding_outputs(recipe: str) -> Any:
    return recipes.formula_from(json.loads(recipe))


def _run_rounding(sources: list[Any], recipe: str) -> list[Any]:
    return rounding.rounded(_rounding_outputs(recipe), [x.detach().contiguous() for x in sources])


def _describe_rounding(sources: list[Any], recipe: str) -> list[Any]:
    found = rounding.results(_rounding_outputs(recipe), tuple(sources[0].shape))
    return [sources[0].new_empty(shape, dtype=TORCH_DTYPES[dtype]) for shape, dtype in found]


def _define(schema: str, kernel: Any, fake: Any, vmap: Any = None) -> None:
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{name}", fake, lib=_LIBRARY)
    if vmap is not None and hasattr(torch.library, "register_vmap"):
        torch.library.register_vmap(f"gemmsmith::{name}", vmap, lib=_LIBRARY)


# As `recipes.encode` gives it.
_CALL = "Tensor[] tensors, Scalar[] numbers, str recipe"
_define(f"product({_CALL}) -> Tensor", _run_product, _describe_product, _map_product)
_define(f"outputs({_CALL}) -> Tensor[]", _run_outputs, _describe_outputs, _map_outputs)
_define(f"update(Tensor(a!) total, {_CALL}) -> ()", _run_update, lambda *arguments: None)
_define("convert(Tensor array, str recipe) -> Tensor", _run_conversion, _describe_conversion, _map_conversion)
_define("rounded(Tensor[] sources, str recipe) -> Tensor[]", _run_rounding, _describe_rounding)
torch.library.register_autograd(
    "gemmsmith::product", _product_gradients, setup_context=_set_up_product, lib=_LIBRARY
)
torch.library.register_autograd("gemmsmith::outputs", _refuse_gradients, lib=_LIBRARY)
internals.shortcut_operator(torch.ops.gemmsmith.product.default, _repeat_operator, 0)
internals.shortcut_operator(torch.ops.gemmsmith.outputs.default, _repeat_operator, slice(None))
register_flops()
