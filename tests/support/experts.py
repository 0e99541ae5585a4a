"""Arguments for `gs.moe`, and the layer in PyTorch's float64."""

import numpy as np
import pytest


def arguments(seed, tokens, width, hidden, experts, k, dtype=np.float32, *, unrouted=False):
    """`x`, `gate_up`, `down` and `weights`, and then `ids`. The last expert but one is idle."""
    random = np.random.default_rng(seed)
    x, gate_up, down = (
        (random.standard_normal(shape) / max(shape[-1], 1) ** (0.5 * (len(shape) - 2))).astype(dtype)
        for shape in ((tokens, width), (experts, 2 * hidden, width), (experts, width, hidden))
    )
    ids = random.integers(-unrouted, experts + unrouted, (tokens, k))
    ids[ids == experts - 2] = 0
    return [x, gate_up, down, random.uniform(0.1, 1, ids.shape).astype(dtype)], ids


def reference(trained, ids, seed=None, activation="silu"):
    """The result, and with a seed the four gradients too. It loops over the experts."""
    torch = pytest.importorskip("torch")
    x, gate_up, down, weights = leaves = [
        torch.tensor(np.asarray(each, np.float64), requires_grad=True) for each in trained
    ]
    y = x * 0
    # Each index would have a gradient as large as all the experts.
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        token, choice = map(torch.tensor, np.nonzero(ids == expert))
        gate, up = (x[token] @ first.T).split([down.shape[2]] * 2, 1)
        own = (getattr(torch.nn.functional, activation)(gate) * up) @ second.T
        y = y.index_add(0, token, own * weights[token, choice, None])
    if seed is None:
        return y.detach().numpy()
    found = torch.autograd.grad(y, leaves, torch.tensor(np.asarray(seed, np.float64)), materialize_grads=True)
    return [each.detach().numpy() for each in (y, *found)]


def assert_close(found, wanted, tolerance):
    """Each element, against the size of the largest."""
    assert found.shape == wanted.shape
    assert not np.isnan(found.astype(np.float64)).any()
    np.testing.assert_allclose(found.astype(np.float64), wanted, 0, tolerance * np.abs(wanted).max(initial=0))
