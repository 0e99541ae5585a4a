"""Layers and products with several outputs under PyTorch: an autograd function, around operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries.torch_internals import bare_apply, base_of, is_last_backward, is_transforming
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.layers.compounds import FIRST_ORDER_ONLY
from gemmsmith.autodiff.torch.products import TENSORS, Skeleton, autocast
from gemmsmith.autodiff.torch.replay import replayed
from gemmsmith.call.call import Call
from gemmsmith.core.errors import ArgumentError


def compound(call: Call) -> Sequence[Any]:
    """The results of a settled call."""
    call = autocast(call, rule_for(call).factors)
    return compound_like(call)([*call.arrays.values()])


def compound_like(call: Call) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """What gives the results for tensors that look like the call's, in the same state of PyTorch."""
    skeleton, count = Skeleton(call), rule_for(call).count(call)
    are_wanted = [torch.is_grad_enabled() and _may_need_gradient(x) for x in call.arrays.values()]
    skeleton.wanted = skeleton.chosen(are_wanted)
    apply = _Compound.apply if is_transforming() else _apply_plainly
    return lambda tensors: apply(skeleton, *tensors)[:count]


def _may_need_gradient(x: Any) -> bool:
    """Under `vmap`, a tensor does not show whether the one inside it does."""
    return bool(x.requires_grad or (is_transforming() and (x.is_floating_point() or x.is_complex())))


class _Compound(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(skeleton: Skeleton, *tensors: Any) -> tuple[Any, ...]:
        def rule(ops: Algebra, given: Sequence[Any]) -> Sequence[Any]:
            call = skeleton.filled(given)
            return rule_for(call).forward(ops, call, skeleton.wanted)

        made = replayed(TENSORS, (skeleton.form, *skeleton.wanted), rule, tensors)
        # A view could not be changed in place, as a loss often is. Only such small results are views.
        return tuple(x if base_of(x) is None else x.clone() for x in made)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        context.skeleton, *tensors = inputs
        call = context.skeleton.filled(tensors)
        rule = rule_for(call)
        context.count, kept = rule.count(call), rule.kept(TENSORS, call)
        made = [x if place >= context.count or place in kept else None for place, x in enumerate(output)]
        context.save_for_backward(*tensors, *made)
        context.mark_non_differentiable(*output[context.count :])
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        skeleton, saved, cotangents = context.skeleton, context.saved_tensors, cotangents[: context.count]
        count, wanted = len(skeleton.names), skeleton.chosen(context.needs_input_grad[1:])
        cotangents = tuple(
            x if x is not None and (x.is_floating_point() or x.is_complex()) else None for x in cotangents
        )

        is_last = is_last_backward()

        def rule(ops: Algebra, given: Sequence[Any]) -> Sequence[Any]:
            call, made = skeleton.filled(given[:count]), given[count : len(saved)]
            own = rule_for(call)
            found = (own.last_backward if is_last else own.backward)(
                ops, call, made, given[len(saved) :], wanted
            )
            return [found.get(name) for name in skeleton.names]

        tensors, given = saved[:count], [x for x in cotangents if x is not None]
        gradients: Sequence[Any] = [None] * count
        if given:
            with torch.no_grad():
                gradients = replayed(
                    TENSORS, ("backward", is_last, skeleton.form, *wanted), rule, (*saved, *cotangents)
                )
        if torch.is_grad_enabled():
            gradients = [x if x is None else _Final.apply(x, *tensors, *given) for x in gradients]
        return None, *gradients

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        raise ArgumentError(FIRST_ORDER_ONLY)


class _PlainCompound(torch.autograd.Function):  # type: ignore[misc]
    """`_Compound` outside any transformation, in the style that costs the host less."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
        _Compound.setup_context(context, inputs, output := _Compound.forward(*inputs))
        return output

    backward = staticmethod(_Compound.backward)


_apply_plainly = bare_apply(_PlainCompound)


class _Final(torch.autograd.Function):  # type: ignore[misc]
    """A gradient that refuses to be differentiated, where it would otherwise count as a constant."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Any, *sources: Any) -> Any:
        return gradient.view_as(gradient)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """It saves nothing."""

    @staticmethod
    def backward(context: Any, cotangent: Any) -> Any:
        raise ArgumentError(f"{FIRST_ORDER_ONLY}; accelerate(model, fuse=False) keeps them out of a model")
