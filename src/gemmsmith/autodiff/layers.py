"""The forward and backward passes of whole layers, made of products with several outputs.

A layer is a `Call` whose kind and terms have the layer's own names. Weights are (out, in).
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.autodiff.compounds import INTEGERS, Compound, SeveralOutputs
from gemmsmith.autodiff.float8_mlp import Float8Mlp
from gemmsmith.autodiff.narrowing import carrier
from gemmsmith.call.call import Call, Options, argument_name
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import SUM, Formula, Output, Outputs
from gemmsmith.core.integers import ceildiv
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue import ops as elementwise
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

# The loss takes its tokens in pieces, which are multiples of the grain. It is not worth cutting fewer logits.
PIECES, FEW_LOGITS, _GRAIN = 4, 1 << 20, 128
WIDE_SUMS = False
_TRANSPOSED = Marks(transposed=True)
_BOTH = Outputs(2, (Output(Formula(2, (), 0)), Output(Formula(2, (), 1))), may_round=True)
_TOTAL = Outputs(2, (Output(SUM),))


def _linear(call: Call, x: Any, weights: str, *, back: bool = False, **terms: Any) -> Call:
    """`x @ weights.T`, or on the way `back`, `x @ weights`."""
    marks = call.marks.get(weights, Marks())
    marks = marks._replace(transposed=marks.transposed == back)
    return Call("matmul", {"a": x, "b": call.terms[weights], "alpha": 1, **terms}, {"b": marks}, call.options)


def _fused(call: Call, function: Callable[..., Any], *arguments: Any, kinds: Sequence[Any] = ()) -> Call:
    """With an epilogue, which may have several outputs. `kinds` are like its last arguments."""
    traced: Any = trace(function, len(arguments), kinds, takes_outputs=True)
    terms = {argument_name(place): x for place, x in enumerate(arguments)}
    types = (None,) * len(traced.parts) if hasattr(traced, "parts") else None
    return call.with_terms(terms)._replace(function=traced, out_dtype=types)


def _with_outputs(call: Call, outputs: Outputs, *types: DType | None) -> Call:
    function: Any = outputs
    return call._replace(function=function, out_dtype=types or (None,) * len(outputs.parts))


def _with_second(call: Call, second: Call, *names: str) -> Call:
    """With those factors of a second product. See `core.formula.Outputs`."""
    marks = {f"{name}2": second.marks[name] for name in names if name in second.marks}
    call = call.with_terms({f"{name}2": second.terms[name] for name in names})
    return call._replace(marks={**call.marks, **marks})


def _outer(call: Call, change: Any, inputs: Any, dtype: DType, **terms: Any) -> Call:
    """The gradient of some weights, from the change of their outputs and their inputs."""
    return Call("matmul", {"a": change, "b": inputs, **terms}, {"a": _TRANSPOSED}, call.options, None, dtype)


def _as_matrix(ops: Algebra, x: Any) -> Any:
    *leading, width = x.shape
    return x if len(leading) == 1 else ops.reshape(x, (math.prod(leading), width))


def _in_one_pass(ops: Algebra, function: Formula, dtype: DType, x: Any, *more: Any) -> Any:
    """A function of a zero, the matrix `x` and further arrays, as the epilogue of a product with K = 0."""
    (rows, columns), kind = x.shape, ops.dtype(more[0])
    empty = {"a": ops.ones((rows, 0), kind, x), "b": ops.ones((0, columns), kind, x)}
    call = Call("matmul", empty, {}, _NATIVE, None, dtype)
    return ops.product(call.with_epilogue(function, x, *more))


def _check_types(ops: Algebra, call: Call, names: Sequence[str]) -> None:
    for name in names:
        dtype = ops.dtype(call.terms[name])
        is_codes = name != "x" and call.quantization(name)
        if not is_codes and (not dtype.is_float or dtype.itemsize == 1 or call.structure(name)):
            also = "" if name == "x" else ", or be quantised"
            raise ArgumentTypeError(f"{name} must be a plain array of real floats of 16 bits or more{also}")
    if "x" in call.marks:
        raise ArgumentTypeError("x must be a plain array")


@functools.lru_cache(maxsize=64)
def _gating(activation: Formula, saves: bool) -> Outputs:
    def gated(gate: Any, up: Any) -> tuple[Any, ...]:
        return (as_function(activation)(gate) * up, gate, up)[: 3 if saves else 1]

    traced: Any = trace(gated, 1, takes_outputs=True)
    return traced._replace(may_round=True)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _back_through_gating(activation: Formula, gives_hidden: bool) -> Outputs:
    slope = as_function(derivatives.pullback(activation, 0, is_complex=False))

    def changes(change: Any, gate: Any, up: Any) -> tuple[Any, ...]:
        opened = as_function(activation)(gate)
        return (slope(gate, change * up), change * opened, opened * up)[: 2 + gives_hidden]

    traced: Any = trace(changes, 2, takes_outputs=True)
    return traced._replace(may_round=True)  # type: ignore[no-any-return]


class GatedMlp(Compound):
    """Two products forward and four backward. Only the pre-activations are saved."""

    factors = ("x", "gate", "up", "down")

    def check(self, ops: Algebra, call: Call) -> None:
        _check_types(ops, call, self.factors)
        x, gate, up, down = shapes = [operand_shape(call, name) for name in self.factors]
        if not x or len(gate) != 2 or gate != up or x[-1] != gate[1] or len(down) != 2 or down[1] != gate[0]:
            raise ArgumentError(
                f"x must be (..., D), gate and up (I, D) and down (O, I), but their shapes are {shapes}"
            )

    def first_product(self, call: Call, saves: bool) -> Call:
        """It makes the hidden layer, and if it `saves` them the pre-activations."""
        assert call.function is not None
        gate, up = (_linear(call, call.terms["x"], name) for name in ("gate", "up"))
        return _with_outputs(_with_second(gate, up, "b"), _gating(call.function, saves))

    def last_product(self, outputs: Callable[[Call], Sequence[Any]], call: Call) -> Call:
        """Runs the first, for a call that needs no gradient."""
        (hidden,) = outputs(self.first_product(call, saves=False))
        return _linear(call, hidden, "down")._replace(out_dtype=call.out_dtype)

    def forward(self, ops: Algebra, call: Call, wanted: Collection[str]) -> Sequence[Any]:
        self.check(ops, call)
        if (call.out_dtype is None or call.out_dtype.itemsize > 1) and (layer := Float8Mlp.of(ops, call)):
            return layer.forward()[: 3 if wanted else 1]
        hidden, *saved = ops.outputs(self.first_product(call, any(name != "down" for name in wanted)))
        last = _linear(call, hidden, "down")._replace(out_dtype=call.out_dtype)
        if wanted and call.out_dtype is not None and call.out_dtype.itemsize == 1:
            raise ArgumentTypeError(f"a gradient is needed, but a result of {call.out_dtype} has none here")
        return [ops.product(last), *(saved or ([hidden] if wanted else []))]

    def backward(
        self, ops: Algebra, call: Call, made: Sequence[Any], seeds: Sequence[Any], wanted: Collection[str]
    ) -> dict[str, Any]:
        assert call.function is not None
        if (layer := Float8Mlp.of(ops, call)) and layer.has_saved(made[1:]):
            return layer.backward(made[1:], seeds[0], wanted)
        x, seed, *saved = (_as_matrix(ops, each) for each in (call.terms["x"], *seeds, *made[1:]))
        types, gradients = {name: ops.dtype(call.terms[name]) for name in wanted}, {}
        if len(saved) == 2:
            outputs = _back_through_gating(call.function, "down" in wanted)
            through = _linear(call, seed, "down", back=True)
            through = through.with_terms({argument_name(place): each for place, each in enumerate(saved)})
            kinds = (None, None, ops.dtype(saved[1]))[: len(outputs.parts)]
            to_gate, to_up, *saved = ops.outputs(_with_outputs(through, outputs, *kinds))
        if "down" in wanted:
            gradients["down"] = ops.product(_outer(call, seed, saved.pop(), types["down"]))
        if all(name == "down" for name in wanted):
            return gradients
        changes = {"gate": to_gate, "up": to_up}
        outers = {name: _outer(call, changes[name], x, types[name]) for name in changes if name in wanted}
        if len(outers) == 2:
            both = _with_second(outers["gate"], outers["up"], "a")
            found = ops.outputs(_with_outputs(both, _BOTH, types["gate"], types["up"]))
            gradients |= zip(outers, found, strict=True)
        else:
            gradients |= {name: ops.product(outer) for name, outer in outers.items()}
        if "x" in wanted:
            first, second = (_linear(call, change, name, back=True) for name, change in changes.items())
            (total,) = ops.outputs(_with_outputs(_with_second(first, second, "a", "b"), _TOTAL, types["x"]))
            gradients["x"] = ops.reshape(total, operand_shape(call, "x"))
        return gradients


class _Sweep(NamedTuple):
    """The gradients for a cotangent of one, but for the last piece's share of the weights'."""

    # What each token's row of the logits' gradient is multiplied by, as a column.
    factors: Any
    # The last piece's logits' gradient and scaled rows of `x`, and the earlier pieces' gradient of `w`.
    change: Any
    scaled: Any
    earlier: Any
    bias: Any
    # For each piece, the gradient of `x`, before the factors.
    pieces: Sequence[Any]


class CrossEntropy(Compound):
    """Three products for each piece of the tokens, which makes the logits' gradient and uses it up.

    A sum or a mean has one number as its cotangent, so the forward pass does that work, and the backward pass
    scales the results. Separate losses need their cotangents first, and so the logits once more.
    The call's function turns a sum into a logit.
    """

    factors = ("x", "w")

    def __init__(self, reduction: str) -> None:
        self._reduction = reduction

    def check(self, ops: Algebra, call: Call) -> None:
        _check_types(ops, call, self.factors)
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
        shape, call = operand_shape(call, "labels"), _flattened(ops, call)
        labels, is_reduced, sweep = call.terms["labels"], self._reduction != "none", None
        if wanted and is_reduced:
            losses, sweep = _sweep(ops, call, wanted)
        else:
            (losses,) = ops.outputs(_softmax(ops, call, None))
        dtype, counts = ops.dtype(losses), _counts(_words(call), call.terms["ignore_index"])
        losses = _in_one_pass(ops, counts.loss, dtype, labels, ops.reshape(losses, tuple(labels.shape)))
        if not is_reduced:
            return [ops.reshape(losses, shape)]
        total, count = ops.sum_to(losses, (), dtype), ops.ones((), dtype, losses)
        if self._reduction == "mean":
            count = ops.sum_to(ops.elementwise(counts.token, labels, dtype=dtype), (), dtype)
            total = ops.elementwise(_QUOTIENT, total, count, dtype=dtype)
        if sweep is None:
            return [total]
        # Not every framework can save a None.
        saved = [ops.ones((0,), dtype, losses) if x is None else x for x in sweep[:-1]]
        return [total, count, *saved, *sweep.pieces]

    def backward(
        self, ops: Algebra, call: Call, made: Sequence[Any], seeds: Sequence[Any], wanted: Collection[str]
    ) -> dict[str, Any]:
        shape, call, (seed,) = operand_shape(call, "x"), _flattened(ops, call), seeds
        types, gradients = {name: ops.dtype(call.terms[name]) for name in wanted}, {}
        if self._reduction == "none":
            scale, (_, sweep) = (
                1,
                _sweep(ops, call, wanted, ops.reshape(seed, tuple(call.terms["labels"].shape))),
            )
        else:
            _, count, *saved = made
            scale = ops.elementwise(_SHARE, seed, count, dtype=ops.dtype(count))
            sweep = _Sweep._make([*saved[:5], saved[5:]])
        if "w" in wanted:
            has_earlier = sweep.earlier is not None and len(sweep.earlier.shape) == 2
            earlier = {"c": sweep.earlier, "beta": scale} if has_earlier else {}
            gradients["w"] = ops.product(
                _over_tokens(ops, call, sweep.change, sweep.scaled, types["w"], alpha=scale, **earlier)
            )
        if "bias" in wanted:
            found = ops.elementwise(lambda x, scale: x * scale, sweep.bias, scale, dtype=types["bias"])
            gradients["bias"] = ops.reshape(found, (_words(call),))
        if "x" in wanted:
            pieces, start = [], 0
            for piece in sweep.pieces:
                factors, start = (
                    ops.rows(sweep.factors, start, start + piece.shape[0]),
                    start + piece.shape[0],
                )
                pieces.append(_in_one_pass(ops, _RESCALED, types["x"], piece, factors, scale))
            gradients["x"] = ops.reshape(_joined(ops, pieces), shape)
        return gradients


_NATIVE = Options("native")
_QUOTIENT = trace(lambda total, count: total / count, 1)
_SHARE = trace(lambda seed, count: seed / elementwise.maximum(count, 1), 1)
_RESCALED = trace(lambda _, x, factor, scale: elementwise.where(factor == 0, 0, x * factor * scale), 3)


class _Counts(NamedTuple):
    """How a token counts: not at all if it is ignored, and as NaN if its label is no word."""

    token: Formula
    # These take a zero and the label, and then the loss, or a cotangent and the total of its row.
    loss: Formula
    factor: Formula


@functools.lru_cache(maxsize=64)
def _counts(words: int, ignored: int) -> _Counts:
    def counted(label: Any, value: Any) -> Any:
        known = elementwise.where((label >= 0) & (label < words), value, math.nan)
        return elementwise.where(label == ignored, 0, known)

    return _Counts(
        trace(lambda label: label != ignored, 0, [INTEGERS]),
        trace(lambda _, label, loss: counted(label, loss), 2, [INTEGERS, 1.0]),
        trace(lambda _, label, total, seed: counted(label, seed / total), 3, [INTEGERS, 1.0, 1.0]),
    )


def _words(call: Call) -> int:
    """It is a constant of the epilogues, so a graph is tied to it."""
    return int(operand_shape(call, "w")[0])


def _flattened(ops: Algebra, call: Call) -> Call:
    """With one row of `x` and of `labels` for each token."""
    x = _as_matrix(ops, call.terms["x"])
    return call.with_terms({"x": x, "labels": ops.reshape(call.terms["labels"], (x.shape[0], 1))})


def _logits(call: Call) -> Call:
    return _linear(
        call, call.terms["x"], "w", **({"bias": call.terms["bias"]} if "bias" in call.terms else {})
    )


@functools.lru_cache(maxsize=64)
def _softmax_outputs(logit: Formula, count: int) -> Outputs:
    function = trace(lambda total, label: as_function(logit)(total), 1, [INTEGERS])
    parts = Output(function, "logsumexp", -1), Output(function), Output(function, "sum", -1)
    return Outputs(2, parts[:count], is_softmax=True)


def _softmax(ops: Algebra, call: Call, dtype: DType | None) -> Call:
    """The losses, and the logits' gradient in any `dtype`.

    Only bfloat16 keeps its digits whatever each row's scale, and so is left for its users to normalise.
    """
    assert call.function is not None
    count = 1 if dtype is None else 2 + (dtype is dtypes.bfloat16)
    logits = _logits(call).with_terms({argument_name(0): call.terms["labels"]})
    return _with_outputs(logits, _softmax_outputs(call.function, count), *(None, dtype, None)[:count])


def _unpadded(ops: Algebra, call: Call, change: Any) -> Any:
    return change if change.shape[1] == _words(call) else ops.corner(change, change.shape[0], _words(call))


def _over_tokens(ops: Algebra, call: Call, change: Any, other: Any, dtype: DType, **terms: Any) -> Call:
    """A gradient that sums the rows of `change`. In bfloat16 they differ in scale, more than float8 holds."""
    if call.options.precision == "float8" and (ops.dtype(change) is dtypes.bfloat16 or other.shape[1] == 1):
        call = call._replace(options=call.options._replace(precision="full"))
    return _outer(call, _unpadded(ops, call, change), other, dtype, **terms)


def _joined(ops: Algebra, pieces: Sequence[Any]) -> Any:
    return pieces[0] if len(pieces) == 1 else ops.concatenate(pieces)


def _cuts(tokens: Any, words: int) -> list[Any]:
    """Where the pieces start, and the last ends. Their number is plain even if that of the tokens is not."""
    count = PIECES
    while count > 1 and (tokens < _GRAIN * count * count or tokens * words < FEW_LOGITS * count):
        count -= 1
    step = ceildiv(tokens, count * _GRAIN) * _GRAIN
    return [*(step * place for place in range(count)), tokens]


def _sweep(ops: Algebra, call: Call, wanted: Collection[str], seeds: Any = None) -> tuple[Any, _Sweep]:
    """The losses and the gradients. `seeds` is a column of each loss's own cotangent."""
    types, words = ops.types(_logits(call)._replace(function=_SHARE)), _words(call)
    dtype, scalar = ops.nearest(carrier(types, _SHARE)), ops.nearest(types.scalar)
    cuts, counts = _cuts(call.terms["x"].shape[0], words), _counts(words, call.terms["ignore_index"])
    losses, factors, pieces = [], [], []
    change = scaled = earlier = bias = None
    for start, stop in itertools.pairwise(cuts):
        if scaled is not None:
            outer = _over_tokens(ops, call, change, scaled, scalar if WIDE_SUMS else dtype)
            earlier = ops.product(outer) if earlier is None else ops.update(outer.with_terms({"c": earlier}))
            del outer
        # The last piece's memory is free before the next needs any.
        change = None
        x, labels = (ops.rows(call.terms[name], start, stop) for name in ("x", "labels"))
        loss, change, *total = ops.outputs(_softmax(ops, call.with_terms({"x": x, "labels": labels}), dtype))
        column = ops.reshape(total[0], tuple(labels.shape)) if total else ops.ones((1, 1), scalar, loss)
        seed = 1.0 if seeds is None else ops.rows(seeds, start, stop)
        losses.append(loss)
        factors.append(_in_one_pass(ops, counts.factor, scalar, labels, column, seed))
        if "x" in wanted:
            back = _linear(call, _unpadded(ops, call, change), "w", back=True)
            pieces.append(ops.product(back._replace(out_dtype=scalar)))
            del back
        if "bias" in wanted:
            narrow = ops.sum(factors[-1], (), dtype)
            added: dict[str, Any] = {} if bias is None else {"c": bias}
            bias = ops.product(_over_tokens(ops, call, change, narrow, scalar, **added))
        if "w" in wanted:
            scaled = _in_one_pass(ops, _RESCALED, dtype, x, factors[-1], 1.0)
    change = change if "w" in wanted else None
    return _joined(ops, losses), _Sweep(_joined(ops, factors), change, scaled, earlier, bias, pieces)


GATED_MLP = GatedMlp()
_LAYERS: dict[str, Compound] = {
    "gated_mlp": GATED_MLP,
    **{f"cross_entropy_{name}": CrossEntropy(name) for name in ("mean", "sum", "none")},
}


def rule_for(call: Call) -> Compound:
    """That of a layer, or else of a product with several outputs."""
    return _LAYERS.get(call.kind, SeveralOutputs())
