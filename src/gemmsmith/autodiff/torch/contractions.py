"""A contraction that PyTorch watches. In eager code a plain pair is one node, as is each gradient."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.autodiff.contractions import ContractionOps, Regrouping, contracted
from gemmsmith.autodiff.running import EINSUM_CALLER
from gemmsmith.autodiff.torch.products import TENSORS, are_eager, product
from gemmsmith.call.call import Call, Options, Shape
from gemmsmith.call.einsum import Einsum
from gemmsmith.core.subscripts import Subscripts, bind, distinct, operand_name
from gemmsmith.runtime.gpu import setting

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


def _regroup(x: Any, how: Regrouping) -> Any:
    result = how.apply(TENSORS, x)
    return result.clone() if how.is_copy else result


CONTRACTION_OPS = ContractionOps.of(TENSORS, product)._replace(regroup=_regroup)


class _Form(NamedTuple):
    subscripts: Subscripts
    options: Options


def contraction(einsum: Einsum) -> Any:
    """Takes a settled call on tensors, with no `out`."""
    subscripts, optimize, call = einsum
    is_bare = not (call.marks or call.function or call.out_dtype) and optimize == ("auto", None)
    if is_bare and len(call.terms) == len(subscripts.inputs) == 2 and call.options.precision != "float8":
        return _pair(_Form(subscripts, call.options), *call.terms.values())
    return contracted(CONTRACTION_OPS, einsum)


def _einsum(form: _Form, operands: Any) -> Einsum:
    terms = {operand_name(place): x for place, x in enumerate(operands)}
    return Einsum(form.subscripts, ("auto", None), Call("einsum", terms, {}, form.options))


def _pair(form: _Form, a: Any, b: Any) -> Any:
    is_eager = are_eager((a, b)) and not internals.is_transforming()
    is_eager = is_eager and not (internals.is_transform_wrapper(a) or internals.is_transform_wrapper(b))
    if is_eager and a.dtype is b.dtype and a.dtype in _TYPES and _adjoints(form, a.shape, b.shape):
        is_recorded = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
        return _apply(form, a, b) if is_recorded else EINSUM_CALLER.bare(_einsum, form, (a, b), setting())
    return contracted(CONTRACTION_OPS, _einsum(form, (a, b)))


@functools.lru_cache(maxsize=1024)
def _adjoints(form: _Form, *shapes: Shape) -> tuple[tuple[_Form, Shape], ...]:
    """For each operand, its gradient from the cotangent and the other, and that gradient's shape.

    The shape has ones where the operand alone was summed. A diagonal has no such adjoint, so it gives none.
    """
    inputs, output, sizes = bind(form.subscripts, shapes)
    if any(len(distinct(labels)) < len(labels) - labels.count(None) for labels in inputs):
        return ()
    found = []
    for own, other in (inputs, inputs[::-1]):
        kept = [label if label in (*output, *other) else None for label in own]
        # Axes of length one may all share a label.
        given = tuple(tuple("-" if label is None else label for label in each) for each in (output, other))
        shape = tuple(1 if label is None else sizes[label] for label in kept)
        found.append((_Form(Subscripts(given, distinct(kept)), form.options), shape))
    return tuple(found)


class _Pair(torch.autograd.Function):  # type: ignore[misc]
    """Unlike permutations around a product, it copies no more than a call without gradients does."""

    @staticmethod
    def forward(context: Any, form: _Form, a: Any, b: Any) -> Any:
        _, wants_a, wants_b = context.needs_input_grad
        context.form, context.shapes = form, (a.shape, b.shape)
        context.save_for_backward(b if wants_a else None, a if wants_b else None)
        # PyTorch would forbid writing into a result that is a view.
        return EINSUM_CALLER.bare(_einsum, form, (a, b), setting()).detach()

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, ...]:
        pairs = zip(
            _adjoints(context.form, *context.shapes), context.saved_tensors, context.shapes, strict=True
        )
        return None, *(
            None if other is None else _pair(form, cotangent, other.conj()).reshape(narrow).expand(shape)
            for (form, narrow), other, shape in pairs
        )


_apply = internals.bare_apply(_Pair)
