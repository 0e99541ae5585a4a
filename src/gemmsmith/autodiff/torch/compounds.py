"""Layers and products with several outputs under PyTorch: an autograd function, around operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries.torch import autocast_type
from gemmsmith.arrays.libraries.torch_internals import is_transforming
from gemmsmith.autodiff.compounds import FIRST_ORDER_ONLY
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.torch.products import TENSORS, Skeleton
from gemmsmith.call.call import Call
from gemmsmith.core.errors import ArgumentError


def compound(call: Call) -> Sequence[Any]:
    """Its results."""
    rule = rule_for(call)
    casts = {name: autocast_type(call.terms[name]) for name in rule.factors}
    call = call.with_terms({name: call.terms[name].to(to) for name, to in casts.items() if to is not None})
    skeleton, tensors = Skeleton(call), list(call.arrays.values())
    skeleton.wanted = skeleton.chosen([torch.is_grad_enabled() and _may_need_gradient(x) for x in tensors])
    made: Sequence[Any] = _Compound.apply(skeleton, *tensors)
    return made[: rule.count(call)]


def _may_need_gradient(x: Any) -> bool:
    """Under `vmap`, a tensor does not show whether the one inside it does."""
    return bool(x.requires_grad or (is_transforming() and (x.is_floating_point() or x.is_complex())))


class _Compound(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(skeleton: Skeleton, *tensors: Any) -> tuple[Any, ...]:
        call = skeleton.filled(tensors)
        # A view could not be changed in place, as a loss often is. Only such small results are views.
        made = rule_for(call).forward(TENSORS, call, skeleton.wanted)
        return tuple(x if x._base is None else x.clone() for x in made)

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
    def backward(context: Any, *seeds: Any) -> tuple[Any, ...]:
        skeleton, saved, seeds = context.skeleton, context.saved_tensors, seeds[: context.count]
        tensors, made = saved[: len(skeleton.names)], saved[len(skeleton.names) :]
        call, wanted = skeleton.filled(tensors), skeleton.chosen(context.needs_input_grad[1:])
        seeds = tuple(
            x if x is not None and (x.is_floating_point() or x.is_complex()) else None for x in seeds
        )
        given, gradients = [x for x in seeds if x is not None], {}
        if given:
            with torch.no_grad():
                gradients = rule_for(call).backward(TENSORS, call, made, seeds, wanted)
        if torch.is_grad_enabled():
            gradients = {name: _Final.apply(x, *tensors, *given) for name, x in gradients.items()}
        return None, *map(gradients.get, skeleton.names)

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        raise ArgumentError(FIRST_ORDER_ONLY)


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
    def backward(context: Any, seed: Any) -> Any:
        raise ArgumentError(FIRST_ORDER_ONLY)
