"""The forward and backward passes of a linear layer and its cross-entropy.

The tokens go a piece at a time. One product makes a piece's losses and its logits' gradient, and two more use
that up. Rows of that gradient have a factor of their own, which the smaller matrices around it take.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.autodiff.layers.compounds import INTEGERS, Compound
from gemmsmith.autodiff.layers.linear import (
    as_matrix,
    check_types,
    in_one_pass,
    linear,
    outer,
    with_arguments,
    with_outputs,
)
from gemmsmith.call.call import Call
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula, Output, Outputs
from gemmsmith.core.integers import ceildiv
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue import ops as elementwise
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

# Pieces start on multiples of this, or if they are long of twice this, which fills waves of tiles better.
_GRAIN = 256
# It is not worth cutting out fewer logits, or with wide weights fewer tokens. Float32 sums need more of them.
FEWEST_LOGITS, FEWEST_TOKENS, _FEWEST_FOR_WIDE_SUMS = 1 << 20, 1024, 4096
# The weights' gradient is summed in bfloat16 over only so many pieces. A graph has steps for each piece.
NARROW_PIECES, _MOST_PIECES = 5, 40

_QUOTIENT = trace(lambda total, count: total / count, 1)
_SHARE = trace(lambda cotangent, count, unit: cotangent / elementwise.maximum(count, 1) * unit, 2)
_RESCALED = trace(lambda _, x, factor, scale: elementwise.where(factor == 0, 0, x * factor * scale), 3)


class _Sweep(NamedTuple):
    """The gradients for a cotangent of one, but for the last piece's share of the weights'."""

    # The last piece's logits' gradient and scaled rows of `x`, and the earlier pieces' gradient of `w`.
    d_logits: Any
    scaled: Any
    earlier: Any
    bias: Any
    # For each piece in turn, the gradient of `x` and the column of factors that it still lacks.
    pieces: Sequence[Any]


class CrossEntropy(Compound):
    """The loss. The call's function turns an accumulator into a logit.

    A sum or a mean has one number as its cotangent, so the forward pass makes the gradients, and the backward
    pass scales them. Separate losses need their cotangents first, and so the logits once more.
    """

    factors = ("x", "w")

    def __init__(self, reduction: str) -> None:
        self._reduction = reduction

    def check(self, ops: Algebra, call: Call) -> None:
        check_types(ops, call, self.factors)
        x, w, labels = (operand_shape(call, name) for name in ("x", "w", "labels"))
        if not x or len(w) != 2 or x[-1] != w[1] or labels != x[:-1] or w[0] == 0:
            raise ArgumentError(
                f"x must be (..., D), w (V, D) with V > 0 and labels (...), "
                f"but their shapes are {x}, {w} and {labels}"
            )
        if "bias" in call.terms and operand_shape(call, "bias") != w[:1]:
            raise ArgumentError(f"bias has shape {operand_shape(call, 'bias')}, not {w[:1]}")
        if not (dtype := ops.dtype(call.terms["labels"])).is_integer or dtype.name == "uint64":
            raise ArgumentTypeError(f"labels must hold integers that int64 can hold, not {dtype}")

    def forward(self, ops: Algebra, call: Call, wanted: Collection[str]) -> Sequence[Any]:
        self.check(ops, call)
        shape, call, sweep = operand_shape(call, "labels"), _flattened(ops, call), None
        if wanted and self._reduction != "none":
            losses, sweep = _sweep(ops, call, wanted)
        else:
            (losses,) = ops.outputs(_softmax(call, None))
        labels, dtype, counts = call.terms["labels"], ops.dtype(losses), _counts_of(call)
        column = ops.reshape(losses, tuple(labels.shape))
        counted = in_one_pass(ops, counts.loss, dtype, labels, column)
        if self._reduction == "none":
            return [ops.reshape(counted, shape)]
        total = ops.sum_to(counted, (), dtype)
        if self._reduction == "mean":
            count = ops.sum_to(in_one_pass(ops, counts.token, dtype, labels, column), (), dtype)
            total = ops.elementwise(_QUOTIENT, total, count, dtype=dtype)
        else:
            count = ops.ones((), dtype, losses)
        if sweep is None:
            return [total]
        # Not every framework can save a None.
        saved = [ops.ones((0,), dtype, losses) if x is None else x for x in sweep[:-1]]
        return [total, count, *saved, *sweep.pieces]

    def backward(
        self,
        ops: Algebra,
        call: Call,
        made: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        return self._gradients(ops, call, made, cotangents[0], wanted, is_last=False)

    def last_backward(
        self,
        ops: Algebra,
        call: Call,
        made: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        return self._gradients(ops, call, made, cotangents[0], wanted, is_last=True)

    def _gradients(
        self,
        ops: Algebra,
        call: Call,
        made: Sequence[Any],
        cotangent: Any,
        wanted: Collection[str],
        is_last: bool,
    ) -> dict[str, Any]:
        shape, call = operand_shape(call, "x"), _flattened(ops, call)
        types, gradients = {name: ops.dtype(call.terms[name]) for name in wanted}, {}
        if self._reduction == "none":
            _, sweep = _sweep(ops, call, wanted, ops.reshape(cotangent, tuple(call.terms["labels"].shape)))
            scale, is_last = 1, True
        else:
            _, count, d_logits, scaled, earlier, bias, *pieces = made
            sweep = _Sweep(d_logits, scaled, earlier if len(earlier.shape) == 2 else None, bias, pieces)
            assert call.function is not None
            gain = _gain(call.function, _d_logits_type(ops, call, False))
            scale = ops.elementwise(_SHARE, cotangent, count, 1 / gain, dtype=ops.dtype(count))
        if "w" in wanted:
            last = _over_tokens(ops, call, sweep.d_logits, sweep.scaled, types["w"], alpha=scale)
            if sweep.earlier is not None:
                last = last.with_terms({"c": sweep.earlier, "beta": scale})
            is_spare = is_last and sweep.earlier is not None and ops.dtype(sweep.earlier) is types["w"]
            gradients["w"] = (ops.update if is_spare else ops.product)(last)
        if "bias" in wanted:
            found = ops.elementwise(operator.mul, sweep.bias, scale, dtype=types["bias"])
            gradients["bias"] = ops.reshape(found, (_vocab_size(call),))
        if "x" in wanted:
            pairs = zip(sweep.pieces[::2], sweep.pieces[1::2], strict=True)
            rows = [in_one_pass(ops, _RESCALED, types["x"], *pair, scale) for pair in pairs]
            gradients["x"] = ops.reshape(_joined(ops, rows), shape)
        return gradients


class _Counts(NamedTuple):
    """How a token counts: not at all if it is ignored, and as NaN if its label is out of range.

    Each takes a zero and the label, and then the token's loss, or its row's total and its cotangent.
    """

    token: Formula
    loss: Formula
    factor: Formula


def _counts_of(call: Call) -> _Counts:
    return _counts(_vocab_size(call), call.terms["ignore_index"])


@functools.lru_cache(maxsize=64)
def _counts(vocab_size: int, ignored: int) -> _Counts:
    def counted(label: Any, value: Any) -> Any:
        known = elementwise.where((label >= 0) & (label < vocab_size), value, math.nan)
        return elementwise.where(label == ignored, 0, known)

    return _Counts(
        trace(lambda _, label, loss: label != ignored, 2, [INTEGERS, 1.0]),
        trace(lambda _, label, loss: counted(label, loss), 2, [INTEGERS, 1.0]),
        trace(lambda _, label, total, cotangent: counted(label, cotangent / total), 3, [INTEGERS, 1.0, 1.0]),
    )


def _vocab_size(call: Call) -> int:
    """The size is a constant of the epilogues, so a graph is tied to it."""
    return int(operand_shape(call, "w")[0])


def _flattened(ops: Algebra, call: Call) -> Call:
    """With one row of `x` and of `labels` for each token."""
    x = as_matrix(ops, call.terms["x"])
    return call.with_terms({"x": x, "labels": ops.reshape(call.terms["labels"], (x.shape[0], 1))})


def _logits(call: Call) -> Call:
    return linear(
        call, call.terms["x"], "w", **({"bias": call.terms["bias"]} if "bias" in call.terms else {})
    )


@functools.lru_cache(maxsize=64)
def _softmax_outputs(logit: Formula, count: int, gain: float) -> Outputs:
    function = trace(lambda total, label: as_function(logit)(total), 1, [INTEGERS])
    scaled = function if gain == 1 else trace(lambda *x: as_function(function)(*x) * gain, 1, [INTEGERS])
    parts = Output(function, "logsumexp", -1), Output(scaled), Output(function, "sum", -1)
    return Outputs(2, parts[:count], is_softmax=True)


def _softmax(call: Call, dtype: DType | None, has_own_cotangents: bool = False) -> Call:
    """The losses, and the logits' gradient in any `dtype`.

    Only bfloat16 keeps its digits whatever each row's scale, and so is left for its users to normalise. That
    takes half of its range, which a cotangent for each token may need.
    """
    assert call.function is not None
    count = 1 if dtype is None else 2 + (dtype is dtypes.bfloat16 and not has_own_cotangents)
    outputs = _softmax_outputs(call.function, count, _gain(call.function, dtype))
    logits = with_arguments(_logits(call), call.terms["labels"])
    return with_outputs(logits, outputs, *(None, dtype, None)[:count])


def _d_logits_type(ops: Algebra, call: Call, has_own_cotangents: bool) -> DType:
    """That of the logits' gradient. Float16 might not hold `x` times each token's own cotangent."""
    types = ops.types(_logits(call))
    is_narrow = types.product is dtypes.bfloat16 or (
        types.product is dtypes.float16 and not has_own_cotangents
    )
    return types.product if is_narrow else ops.nearest(types.scalar)


@functools.lru_cache(maxsize=64)
def _gain(logit: Formula, dtype: DType | None) -> float:
    """The power of two that takes the logits' gradient to the top of float16. Logits are steepest at 0."""
    if dtype is not dtypes.float16:
        return 1
    slope = as_function(derivatives.pullback(logit, 0, is_complex=False))(np.float64(0), 1)
    return 2.0 ** (15 - math.ceil(math.log2(slope)))


def _unpadded(ops: Algebra, call: Call, d_logits: Any) -> Any:
    return (
        d_logits
        if d_logits.shape[1] == _vocab_size(call)
        else ops.corner(d_logits, d_logits.shape[0], _vocab_size(call))
    )


def _over_tokens(ops: Algebra, call: Call, d_logits: Any, other: Any, dtype: DType, **terms: Any) -> Call:
    """A gradient that sums the rows of `d_logits`. In bfloat16 their scales span more than float8 holds."""
    if call.options.precision == "float8" and (ops.dtype(d_logits) is dtypes.bfloat16 or other.shape[1] == 1):
        call = call._replace(options=call.options._replace(precision="full"))
    return outer(call, _unpadded(ops, call, d_logits), other, dtype, **terms)


def _joined(ops: Algebra, pieces: Sequence[Any]) -> Any:
    return pieces[0] if len(pieces) == 1 else ops.concatenate(pieces)


def _cuts(call: Call) -> list[Any]:
    """Where the pieces start, and the last ends. Their number is plain even if that of the tokens is not."""
    (tokens, width), count = call.terms["x"].shape, 1
    least = max(min(width, FEWEST_TOKENS), _GRAIN, FEWEST_LOGITS // _vocab_size(call))
    # Beyond a few pieces the sums are wide, which has to save memory too.
    more = max(least, width, min(4 * width, _FEWEST_FOR_WIDE_SUMS))
    while count < NARROW_PIECES and tokens >= (count + 1) * least:
        count += 1
    while NARROW_PIECES <= count < _MOST_PIECES and tokens >= 2 * count * more:
        count *= 2
    grain = 2 * _GRAIN if tokens >= 4 * _GRAIN * count else _GRAIN
    return [*(ceildiv(place * tokens, count * grain) * grain for place in range(count)), tokens]


def _sweep(ops: Algebra, call: Call, wanted: Collection[str], cotangents: Any = None) -> tuple[Any, _Sweep]:
    """The losses and the gradients. `cotangents` is a column of each loss's own cotangent."""
    dtype, scalar = (
        _d_logits_type(ops, call, cotangents is not None),
        ops.nearest(ops.types(_logits(call)).scalar),
    )
    cuts = _cuts(call)
    summed = dtype if dtype is dtypes.bfloat16 and len(cuts) - 1 <= NARROW_PIECES else scalar
    losses, pieces = [], []
    d_logits = scaled = earlier = bias = None
    for start, stop in itertools.pairwise(cuts):
        if scaled is not None:
            earlier = _added(ops, _over_tokens(ops, call, d_logits, scaled, summed), earlier)
        # One piece's memory is free before the next needs any.
        d_logits = None
        x, labels = (ops.rows(call.terms[name], start, stop) for name in ("x", "labels"))
        piece = call.with_terms({"x": x, "labels": labels})
        loss, d_logits, *total = ops.outputs(_softmax(piece, dtype, cotangents is not None))
        column = ops.reshape(total[0], tuple(labels.shape)) if total else ops.ones((1, 1), scalar, loss)
        cotangent = 1.0 if cotangents is None else ops.rows(cotangents, start, stop)
        factors = in_one_pass(ops, _counts_of(call).factor, scalar, labels, column, cotangent)
        losses.append(loss)
        if "w" in wanted:
            scaled = in_one_pass(ops, _RESCALED, dtype, x, factors, 1.0)
        if "bias" in wanted:
            bias = _added(ops, _over_tokens(ops, call, d_logits, ops.sum(factors, (), dtype), scalar), bias)
        if "x" in wanted:
            back = ops.product(
                linear(call, _unpadded(ops, call, d_logits), "w", back=True)._replace(out_dtype=scalar)
            )
            pieces += [back, factors]
    return _joined(ops, losses), _Sweep(d_logits if "w" in wanted else None, scaled, earlier, bias, pieces)


def _added(ops: Algebra, call: Call, earlier: Any) -> Any:
    return ops.product(call) if earlier is None else ops.update(call.with_terms({"c": earlier}))
