"""Each way of taking a gradient, behind one call on NumPy arrays."""

from contextlib import nullcontext

import numpy as np
import pytest

import gemmsmith as gs

_CARDS = ("tape-cuda", "torch-cuda")
FRAMEWORKS = ("tape", "torch", "torch-compiled", "jax", *_CARDS)


def on_frameworks(*more):
    cases = [pytest.param(name, marks=[pytest.mark.gpu] * (name in _CARDS)) for name in (*FRAMEWORKS, *more)]
    return pytest.mark.parametrize("framework", cases)


def differentiate(framework, function, trained, fixed=(), seed=1):
    """The result of `function(*trained, *fixed)` and the gradients of `trained`, as float64."""
    library, _, variant = framework.partition("-")
    result, gradients = _RUNNERS[library](variant, function, list(map(np.asarray, trained)), fixed, seed)
    assert [(g.shape, g.dtype) for g in gradients] == [(np.shape(x), x.dtype) for x in trained]
    return result, *(g.astype(np.float64) for g in gradients)


def _on_tape(variant, function, trained, fixed, seed):
    device = "cuda" if variant == "cuda" else None
    with gs.simulate(variant) if variant.startswith("sm_") else nullcontext():
        leaves = [gs.array(x, device=device, requires_grad=True) for x in trained]
        with gs.Tape() as tape:
            result = function(*leaves, *(gs.array(x, device=device) for x in fixed))
        tape.backward(grads={result: gs.array(np.full(result.shape, seed, result.dtype), device=device)})
        return result.numpy(), [x.grad.numpy() for x in leaves]


def _on_torch(variant, function, trained, fixed, seed):
    torch = pytest.importorskip("torch")

    def tensor(x):
        raw = torch.from_numpy(np.array(x).reshape(-1).view(np.uint8))
        return (
            raw.view(getattr(torch, x.dtype.name)).reshape(x.shape).to("cuda" if variant == "cuda" else "cpu")
        )

    def array(x):
        return x.detach().cpu().double().numpy().astype(str(x.dtype).removeprefix("torch."))

    if variant == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    leaves = [tensor(x).requires_grad_() for x in trained]
    result = function(*leaves, *map(tensor, fixed))
    gradients = torch.autograd.grad(result, leaves, tensor(np.full(result.shape, seed, array(result).dtype)))
    return array(result), list(map(array, gradients))


def _on_jax(variant, function, trained, fixed, seed):
    jax = pytest.importorskip("jax")

    @jax.jit
    def both(trained, fixed, seed):
        result, pull = jax.vjp(lambda *leaves: function(*leaves, *fixed), *trained)
        return result, pull(jax.numpy.broadcast_to(seed.astype(result.dtype), result.shape))

    result, gradients = both(trained, list(fixed), np.asarray(seed, np.float32))
    return np.asarray(result), list(map(np.asarray, gradients))


_RUNNERS = {"tape": _on_tape, "torch": _on_torch, "jax": _on_jax}
