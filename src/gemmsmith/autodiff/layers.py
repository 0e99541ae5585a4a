"""The forward and backward passes of whole layers, made of products with several outputs.

A layer is a `Call` whose kind and terms have the layer's own names. Weights are (out, in).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff import rules
from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.autodiff.compounds import INTEGERS, Compound, SeveralOutputs, kinds_of
from gemmsmith.autodiff.float8_mlp import Float8Mlp
from gemmsmith.autodiff.narrowing import carrier
from gemmsmith.call.call import Call, Shape, argument_name
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue import ops as elementwise
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

# The elements of the logits' gradient that exist at a time, and what its pieces are multiples of.
LOGITS_AT_ONCE, _GRAIN = 1 << 26, 256
_FEWEST_PIECES = 8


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


def _weights_gradient(ops: Algebra, call: Call, x: Any, weights: str, seed: Any) -> Any:
    return rules.pullback(ops, _linear(call, x, weights)._replace(out_dtype=ops.dtype(seed)), seed, ["b"])[
        "b"
    ]


def _check_types(ops: Algebra, call: Call, names: Sequence[str]) -> None:
    for name in names:
        dtype = ops.dtype(call.terms[name])
        is_codes = name != "x" and call.quantization(name)
        if not is_codes and (not dtype.is_float or dtype.itemsize == 1 or call.structure(name)):
            also = "" if name == "x" else ", or be quantised"
            raise ArgumentTypeError(f"{name} must be a plain array of real floats of 16 bits or more{also}")
    if "x" in call.marks:
        raise ArgumentTypeError("x must be a plain array")


class GatedMlp(Compound):
    """Only the pre-activations are saved. The product through `down` makes all else that is needed."""

    factors = ("x", "gate", "up", "down")

    def check(self, ops: Algebra, call: Call) -> None:
        _check_types(ops, call, self.factors)
        x, gate, up, down = shapes = [operand_shape(call, name) for name in self.factors]
        if not x or len(gate) != 2 or gate != up or x[-1] != gate[1] or len(down) != 2 or down[1] != gate[0]:
            raise ArgumentError(
                f"x must be (..., D), gate and up (I, D) and down (O, I), but their shapes are {shapes}"
            )

    def last_product(self, product: Callable[[Call], Any], call: Call) -> Call:
        """Runs the first two, for a call that needs no gradient."""
        assert call.function is not None
        x, activation = call.terms["x"], as_function(call.function)
        up = product(_linear(call, x, "up"))
        hidden = product(_fused(_linear(call, x, "gate"), lambda gate, up: activation(gate) * up, up))
        return _linear(call, hidden, "down")._replace(out_dtype=call.out_dtype)

    def forward(self, ops: Algebra, call: Call, wanted: Collection[str]) -> Sequence[Any]:
        self.check(ops, call)
        if (call.out_dtype is None or call.out_dtype.itemsize > 1) and (layer := Float8Mlp.of(ops, call)):
            return layer.forward()[: 3 if wanted else 1]
        if not wanted:
            return [ops.product(self.last_product(ops.product, call))]
        assert call.function is not None
        x, activation = call.terms["x"], as_function(call.function)
        up = ops.product(_linear(call, x, "up"))
        hidden, gate = ops.outputs(
            _fused(_linear(call, x, "gate"), lambda z, up: (activation(z) * up, z), up)
        )
        last = _linear(call, hidden, "down")._replace(out_dtype=call.out_dtype)
        if ops.types(last).result.itemsize == 1:
            raise ArgumentTypeError(f"a gradient is needed, but a result of {call.out_dtype} has none here")
        return [ops.product(last), gate, up]

    def backward(
        self, ops: Algebra, call: Call, made: Sequence[Any], seeds: Sequence[Any], wanted: Collection[str]
    ) -> dict[str, Any]:
        assert call.function is not None
        if (layer := Float8Mlp.of(ops, call)) and layer.has_saved(made[1:]):
            return layer.backward(made[1:], seeds[0], wanted)
        (_, gate, up), (seed,), x = made, seeds, call.terms["x"]
        activation = as_function(call.function)
        slope = as_function(derivatives.pullback(call.function, 0, is_complex=False))

        def changes(change: Any, gate: Any, up: Any) -> tuple[Any, ...]:
            return slope(gate, change * up), change * activation(gate), activation(gate) * up

        through = _fused(_linear(call, seed, "down", back=True), changes, gate, up)
        *pair, hidden = ops.outputs(through._replace(out_dtype=(None, None, ops.dtype(up))))
        gradients, sent = {}, dict(zip(("gate", "up"), pair, strict=True))
        if "down" in wanted:
            gradients["down"] = _weights_gradient(ops, call, hidden, "down", seed)
        del hidden
        gradients |= {
            name: _weights_gradient(ops, call, x, name, sent[name]) for name in sent if name in wanted
        }
        if "x" in wanted:
            first = ops.product(_linear(call, sent["gate"], "gate", back=True))
            both = _linear(call, sent["up"], "up", back=True, c=first)
            gradients["x"] = ops.product(both._replace(out_dtype=ops.dtype(x)))
        return gradients


class CrossEntropy(Compound):
    """Only each token's `logsumexp` is saved. The backward pass makes the logits again, in pieces.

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
        assert call.function is not None
        logit, shape, call = as_function(call.function), operand_shape(call, "labels"), _flattened(ops, call)
        labels, words, ignored = call.terms["labels"], _words(call), call.terms["ignore_index"]

        def reductions(total: Any, label: Any, word: Any) -> tuple[Any, ...]:
            own = elementwise.where(label == word, logit(total), 0)
            return elementwise.reduce_logsumexp(logit(total), -1), elementwise.reduce_sum(own, -1)

        def loss(spread: Any, own: Any, label: Any) -> Any:
            known = elementwise.where((label >= 0) & (label < words), spread - own, math.nan)
            return elementwise.where(label == ignored, 0, known)

        places = _places(ops, labels, words)
        fused = _fused(_logits(call), reductions, *places, kinds=kinds_of(ops, places))
        spread, own = (ops.reshape(each, tuple(labels.shape)) for each in ops.outputs(fused))
        dtype = ops.dtype(spread)
        losses = ops.elementwise(trace(loss, 2, [INTEGERS]), spread, own, labels, dtype=dtype)
        if self._reduction == "none":
            return [ops.reshape(losses, shape), spread]
        total = ops.sum_to(losses, (), dtype)
        if self._reduction == "mean":
            total = ops.elementwise(
                lambda total, count: total / count, total, _count(ops, call, dtype), dtype=dtype
            )
        return [total, spread]

    def backward(
        self, ops: Algebra, call: Call, made: Sequence[Any], seeds: Sequence[Any], wanted: Collection[str]
    ) -> dict[str, Any]:
        shape, call = operand_shape(call, "x"), _flattened(ops, call)
        tokens, words, labels = call.terms["x"].shape[0], _words(call), call.terms["labels"]
        scalar = ops.dtype(made[1])
        seed = ops.reshape(seeds[0], (tokens, 1) if self._reduction == "none" else (1, 1))
        count = _count(ops, call, scalar) if self._reduction == "mean" else 1

        def weight(seed: Any, count: Any, label: Any) -> Any:
            known = elementwise.where((label >= 0) & (label < words), seed / count, math.nan)
            return elementwise.where(label == call.terms["ignore_index"], 0, known)

        weights = ops.elementwise(trace(weight, 2, [INTEGERS]), seed, count, labels, dtype=scalar)
        labels, word = _places(ops, labels, words)
        call = call.with_terms({"spread": made[1], "weight": weights, "labels": labels, "word": word})
        # Cut by words, each piece of the weights' gradient is one product. Quantised weights cannot be cut.
        by_words = "w" in wanted and "w" not in call.marks
        cut = ("w", "bias", "word") if by_words else ("x", "labels", "spread", "weight")
        length, other = (words, tokens) if by_words else (tokens, words)
        step = round_up(max(min(LOGITS_AT_ONCE // max(other, 1), ceildiv(length, _FEWEST_PIECES)), 1), _GRAIN)
        pieces: dict[str, list[Any]] = {name: [] for name in wanted if name in cut}
        gradients: dict[str, Any] = {}
        for start in range(0, max(length, 1), step):
            stop = min(start + step, length)
            piece = call.with_terms({x: ops.rows(call.terms[x], start, stop) for x in cut if x in call.terms})
            change = _logits_gradient(ops, piece)
            for name in wanted:
                is_last = name in cut or stop == length
                dtype = ops.dtype(call.terms[name]) if is_last else scalar
                found = _gradient(ops, piece, change, name, gradients.get(name), dtype)
                if name in cut:
                    pieces[name].append(found)
                else:
                    gradients[name] = found
        gradients |= {name: ops.concatenate(found) for name, found in pieces.items()}
        shapes: dict[str, Shape] = {"x": shape, "w": operand_shape(call, "w"), "bias": (words,)}
        return {name: ops.reshape(x, shapes[name]) for name, x in gradients.items()}


def _words(call: Call) -> int:
    """It is a constant of the epilogues, so a graph is tied to it."""
    return int(operand_shape(call, "w")[0])


def _flattened(ops: Algebra, call: Call) -> Call:
    """With one row of `x` and of `labels` for each token."""
    *leading, width = operand_shape(call, "x")
    shapes = {"x": (math.prod(leading), width), "labels": (math.prod(leading), 1)}
    return call.with_terms({name: ops.reshape(call.terms[name], shape) for name, shape in shapes.items()})


def _logits(call: Call) -> Call:
    return _linear(
        call, call.terms["x"], "w", **({"bias": call.terms["bias"]} if "bias" in call.terms else {})
    )


def _count(ops: Algebra, call: Call, dtype: DType) -> Any:
    """Of the tokens that are not ignored."""
    counts = trace(lambda label: label != call.terms["ignore_index"], 0, [INTEGERS])
    return ops.sum_to(ops.elementwise(counts, call.terms["labels"], dtype=dtype), (), dtype)


def _places(ops: Algebra, labels: Any, words: int) -> list[Any]:
    """The labels and each word's number. float32 takes half the registers, where it tells words apart."""
    both = [labels, ops.arange(words, labels)]
    return [ops.sum(x, (), dtypes.float32) for x in both] if words <= 1 << 24 else both


def _logits_gradient(ops: Algebra, call: Call) -> Any:
    assert call.function is not None
    logit = as_function(call.function)
    slope = as_function(derivatives.pullback(call.function, 0, is_complex=False))

    def change(total: Any, spread: Any, weight: Any, label: Any, word: Any) -> Any:
        share = elementwise.exp(elementwise.minimum(logit(total) - spread, 0)) - (label == word)
        return elementwise.where(weight == 0, 0, slope(total, share * weight))

    arguments = [call.terms[name] for name in ("spread", "weight", "labels", "word")]
    fused = _fused(_logits(call), change, *arguments, kinds=kinds_of(ops, arguments))
    return ops.product(fused._replace(out_dtype=carrier(ops.types(fused), fused.function)))


def _gradient(ops: Algebra, call: Call, change: Any, name: str, earlier: Any, dtype: DType) -> Any:
    """What one piece of the logits adds to `earlier`."""
    added = {} if earlier is None else {"c": earlier}
    if name == "x":
        return ops.product(_linear(call, change, "w", back=True, **added)._replace(out_dtype=dtype))
    other = call.terms["x"] if name == "w" else ops.ones((change.shape[0], 1), ops.dtype(change), change)
    terms = {"a": change, "b": other, **added}
    return ops.product(Call("matmul", terms, {"a": Marks(transposed=True)}, call.options, None, dtype))


GATED_MLP = GatedMlp()
_LAYERS: dict[str, Compound] = {
    "gated_mlp": GATED_MLP,
    **{f"cross_entropy_{name}": CrossEntropy(name) for name in ("mean", "sum", "none")},
}


def rule_for(call: Call) -> Compound:
    """That of a layer, or else of a product with several outputs."""
    return _LAYERS.get(call.kind, SeveralOutputs())
