"""Whole layers: `gs.gated_mlp`, `gs.moe` and `gs.linear_cross_entropy`."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gemmsmith.api.array import public
from gemmsmith.autodiff import direct
from gemmsmith.autodiff.entry import traced_as
from gemmsmith.call.call import Call, Options
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.epilogue import ops
from gemmsmith.epilogue.tracing import ACTIVATIONS, trace

_OPTIONS = ("precision", "batch_invariant", "impl", "out_dtype", "stream", "out")
_REDUCTIONS = ("mean", "sum", "none")
# Of a cap or a temperature, so that float32 holds it and its reciprocal.
_LARGEST = 1e30


def _known(activation: Any) -> Any:
    if callable(activation) or (isinstance(activation, str) and activation in ACTIVATIONS):
        return activation
    kind = ArgumentError if isinstance(activation, str) else ArgumentTypeError
    names = ", ".join(map(repr, ACTIVATIONS))
    raise kind(f"activation must be a function or one of {names}, not {activation!r}")


def _mlp_call(
    terms: dict[str, Any], function: Formula, options: Mapping[str, Any], kind: str = "gated_mlp"
) -> Call:
    for name in options:
        if name not in _OPTIONS:
            raise ArgumentTypeError(f"gs.{kind} has no option {name!r}")
    get = options.get
    if get("out") is not None:
        terms["out"] = options["out"]
    how = Options(get("precision"), get("batch_invariant"), get("impl"))
    return Call(kind, terms, {}, how, function, get("out_dtype"), get("stream"))


def _compiled_mlp(x: Any, gate: Any, up: Any, down: Any, *, activation: Any = "silu", **options: Any) -> Any:
    from gemmsmith.autodiff.torch.compiling import compiled_activation, compiled_compound

    terms = {"x": x, "gate": gate, "up": up, "down": down}
    return compiled_compound(_mlp_call(terms, compiled_activation(_known(activation)), options))[0]


@traced_as(_compiled_mlp)
def gated_mlp(
    x: Any, gate: Any, up: Any, down: Any, *, activation: str | Callable[[Any], Any] = "silu", **options: Any
) -> Any:
    """Computes `(activation(x @ gate.T) * (x @ up.T)) @ down.T`, with no separate elementwise pass.

    A backward pass keeps only the two pre-activations, and runs no product again.

    Args:
        x: (..., D).
        gate, up: (I, D). These and `down` may be quantised.
        down: (O, I).
        activation: A name or a function of one value, like an epilogue.
        **options: `precision`, `batch_invariant`, `impl`, `stream`, `out` and `out_dtype`, as for `matmul`.

    Returns:
        `out`, or a new array of shape (..., O).
    """
    terms = {"x": x, "gate": gate, "up": up, "down": down}
    return public(direct.layer(_mlp_call(terms, trace(_known(activation), 0), options)))


def _compiled_moe(
    x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, *, activation: Any = "silu", **options: Any
) -> Any:
    from gemmsmith.autodiff.torch.compiling import compiled_activation, compiled_compound

    terms = {"x": x, "gate_up": gate_up, "down": down, "ids": ids, "weights": weights}
    return compiled_compound(_mlp_call(terms, compiled_activation(_known(activation)), options, "moe"))[0]


@traced_as(_compiled_moe)
def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    ids: Any,
    weights: Any,
    *,
    activation: str | Callable[[Any], Any] = "silu",
    **options: Any,
) -> Any:
    """A mixture of experts: for each token, the weighted sum of the gated MLPs that it chose.

    It never waits for the device, and gives the same bits on every run.

    Args:
        x: (T, D).
        gate_up: (E, 2I, D), with the gate's rows first. This and `down` may be quantised.
        down: (E, D, I).
        ids: (T, k) integers, which name each token's experts. One that is -1 or E adds nothing. Any other
            that is out of range is refused on the CPU, and adds nothing on a GPU.
        weights: (T, k), which multiply the experts' results, and may need a gradient too.
        activation: A name or a function of one value, like an epilogue.
        **options: `precision`, `batch_invariant`, `impl`, `stream`, `out` and `out_dtype`, as for `matmul`.

    Returns:
        `out`, or a new array of shape (T, D).
    """
    terms = {"x": x, "gate_up": gate_up, "down": down, "ids": ids, "weights": weights}
    return public(direct.layer(_mlp_call(terms, trace(_known(activation), 0), options, "moe")))


def _traced(function: Any) -> Formula:
    return trace(function, 0)


def _loss_call(
    tracer: Callable[[Any], Formula],
    x: Any,
    w: Any,
    labels: Any,
    bias: Any = None,
    ignore_index: Any = -100,
    reduction: Any = "mean",
    softcap: Any = None,
    temperature: Any = 1,
    precision: Any = None,
    impl: Any = None,
) -> Call:
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not isinstance(ignore_index, (int, numbers.Integral)) or abs(int(ignore_index)) >= 1 << 31:
        raise ArgumentTypeError(f"ignore_index must be an integer that int32 holds, not {ignore_index!r}")
    for name, value in (("softcap", 1 if softcap is None else softcap), ("temperature", temperature)):
        if not isinstance(value, (int, float, numbers.Real)) or not 1 / _LARGEST <= float(value) <= _LARGEST:
            raise ArgumentError(f"{name} must be a positive number from 1e-30 to 1e30, not {value!r}")
    # A NumPy scalar would round its reciprocal to its own type.
    softcap, temperature = None if softcap is None else float(softcap), float(temperature)

    def logit(total: Any) -> Any:
        capped = total if softcap is None else ops.tanh(total * (1 / softcap)) * softcap
        return capped if temperature == 1 else capped * (1 / temperature)

    terms = {"x": x, "w": w, "labels": labels}
    if bias is not None:
        terms["bias"] = bias
    terms["ignore_index"] = int(ignore_index)
    return Call("cross_entropy_" + reduction, terms, {}, Options(precision, None, impl), tracer(logit))


def _compiled_loss(x: Any, w: Any, labels: Any, **options: Any) -> Any:
    from gemmsmith.autodiff.torch.compiling import compiled_activation, compiled_compound

    return compiled_compound(_loss_call(compiled_activation, x, w, labels, **options))[0]


@traced_as(_compiled_loss)
def linear_cross_entropy(
    x: Any,
    w: Any,
    labels: Any,
    *,
    bias: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    temperature: float = 1,
    precision: str | None = None,
    impl: str | None = None,
) -> Any:
    """The cross-entropy of the logits `x @ w.T + bias`, which neither it nor its backward pass stores whole.

    Args:
        x: (..., D).
        w: (V, D). It may be quantised.
        labels: (...) integers. One outside the vocabulary is refused on the CPU. On a GPU, or in traced code,
            it makes the loss NaN.
        bias: (V,).
        ignore_index: The label of tokens that add nothing, and that a mean does not count.
        reduction: "mean", "sum" or "none".
        softcap: Replaces each logit by `softcap * tanh(logit / softcap)`.
        temperature: Divides the logits, after any cap.
        precision, impl: As for `matmul`.

    Returns:
        The loss, or with "none" that of each token, in float32, or in float64 for such inputs.
    """
    options = bias, ignore_index, reduction, softcap, temperature, precision, impl
    return public(direct.layer(_loss_call(_traced, x, w, labels, *options)))


LAYERS = (gated_mlp, moe, linear_cross_entropy)


def parse_layer(layer: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
    """The call that one of `LAYERS` would make."""
    try:
        bound = inspect.signature(layer).bind(*arguments, **keywords)
    except TypeError as error:
        raise ArgumentTypeError(f"gs.{layer.__name__}: {error}") from None
    bound.apply_defaults()
    terms = dict(bound.arguments)
    if layer is linear_cross_entropy:
        return _loss_call(_traced, **terms)
    activation, options = terms.pop("activation"), terms.pop("options")
    return _mlp_call(terms, trace(_known(activation), 0), options, layer.__name__)
