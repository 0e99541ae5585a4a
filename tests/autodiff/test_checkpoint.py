"""`torch.utils.checkpoint` runs a function again as it first ran."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import gemmsmith as gs
from support.derivatives import modes_of_products

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from gemmsmith.torch import accelerate  # noqa: E402

pytestmark = pytest.mark.usefixtures("routes_everything")

both_kinds = pytest.mark.parametrize("is_reentrant", [False, True])
on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def backward_on_another_thread(y):
    """As autograd does for a GPU."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(y.sum().backward).result()


@both_kinds
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_each_part_is_recomputed_in_its_own_mode(is_reentrant):
    seen = []

    def inner(x):
        seen.append(gs.explain(x, x).precision)
        return gs.matmul(x, x).sin()

    def outer(x):
        x = inner(x)
        with gs.precision("tf32"):
            return checkpoint(inner, x, use_reentrant=is_reentrant).sin()

    x = torch.ones(2, 2, requires_grad=True)
    with gs.precision("bf16"):
        y = checkpoint(outer, x, use_reentrant=is_reentrant)
    y = checkpoint(inner, y, use_reentrant=is_reentrant)
    with gs.precision("native"), modes_of_products() as modes:
        y.sum().backward()
    assert seen == ["bf16", "tf32", "full", "full", "bf16", "tf32", "tf32"]
    assert set(modes) == {"full", "bf16", "tf32"}


@both_kinds
@on_devices
def test_the_gradient_has_the_bits_of_plain_autograd(is_reentrant, device):
    size = 2048 if device == "cuda" else 4
    x, w = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(device)

    def function(x):
        return gs.matmul(x, gs.matmul(w, w)).sin()

    def gradient(run):
        leaf = x.clone().requires_grad_()
        with gs.precision("bf16"):
            y = run(leaf)
        with modes_of_products() as modes:
            backward_on_another_thread(y)
        assert set(modes) == {"bf16"}
        return leaf.grad

    assert torch.equal(
        gradient(lambda x: checkpoint(function, x, use_reentrant=is_reentrant)), gradient(function)
    )


def test_the_first_product_of_a_process_may_be_in_a_checkpoint():
    program = """
import torch, torch.utils.checkpoint, gemmsmith as gs
def function(x):
    print(gs.explain(x, x).precision)
    return gs.matmul(x, x)
y = torch.utils.checkpoint.checkpoint(function, torch.ones(2, 2, requires_grad=True), use_reentrant=False)
with gs.precision("bf16"):
    y.sum().backward()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["full", "full"]


class Layer(torch.nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.w, self.is_reentrant = torch.nn.Parameter(torch.tensor([[1.0, 2], [3, 4]])), is_reentrant

    def multiply(self, x):
        return x @ self.w

    def forward(self, x):
        return checkpoint(self.multiply, x, use_reentrant=self.is_reentrant)


@both_kinds
@on_devices
def test_an_accelerated_module_may_checkpoint_its_own_method(is_reentrant, device):
    layer = accelerate(Layer(is_reentrant).to(device))
    for _ in range(2):
        x, layer.w.grad = (10 * layer.w).detach().requires_grad_(), None
        y = layer(x)
        with mock.patch("gemmsmith.torch.products.matmul", wraps=gs.matmul) as recomputed:
            backward_on_another_thread(y)
        assert x.grad.tolist() == [[3, 7]] * 2 and layer.w.grad.tolist() == [[40, 40], [60, 60]]
        assert recomputed.call_count == 1


def test_a_backward_pass_may_run_inside_an_accelerated_module():
    class Force(Layer):
        def forward(self, x, y):
            return torch.autograd.grad((y + super().forward(x) + self.part(x)).sum(), x)[0]

        def part(self, x):
            return checkpoint(self.linear, x, use_reentrant=False)

    force = Force(False)
    force.linear = torch.nn.Linear(2, 2, bias=False)
    force.linear.weight.data = force.w.data.T
    x = (10 * force.w).detach().requires_grad_()
    unrouted = checkpoint(force.multiply, x, use_reentrant=False)
    assert accelerate(force)(x, unrouted).tolist() == [[9, 21]] * 2


def test_a_module_whose_product_is_compiled_is_recomputed_alike():
    multiply = torch.compile(lambda x, w: x @ w, backend="eager")

    class Compiling(Layer):
        def forward(self, x):
            return multiply(x, self.w)

    layer = accelerate(Compiling(False))
    for _ in range(2):
        x = (10 * layer.w).detach().requires_grad_()
        checkpoint(layer, x, use_reentrant=False).sum().backward()
        assert x.grad.tolist() == [[3, 7]] * 2
