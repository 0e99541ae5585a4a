"""The logits beside a fused loss behave as the ordinary tensor that they stand for."""

import copy
import pickle
import random

import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith.torch.deferred import deferred_logits, loss_of  # noqa: E402


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, cotangent):
        return 3 * context.saved_tensors[0] ** 2 * cotangent


class TripleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(context, cotangent):
        return 3 * cotangent


class Sink(torch.autograd.Function):
    """What DDP does to a model's outputs."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, cotangent):
        return cotangent


class Tagged(torch.Tensor):
    pass


def loss(logits):
    return logits.logsumexp(-1).sum()


def step(is_deferred):
    """The weight, the logits, their loss, and a scale that is trained too."""
    generator = torch.Generator().manual_seed(0)
    x, w, scale = (torch.randn(*shape, generator=generator).double() for shape in ((3, 4), (4, 5), (5,)))
    w.requires_grad_(), scale.requires_grad_()
    if not is_deferred:
        logits = x @ w
        return w, logits, loss(logits.clone()), scale
    logits = deferred_logits(torch.matmul, (3, 5), x, w)
    return w, logits, loss_of(logits, loss(x @ w), loss), scale


CHANGES = {
    "whole": lambda x, scale: x.div_(2),
    "item": lambda x, scale: x.__setitem__((..., 0), 0),
    "view": lambda x, scale: x[0].div_(2),
    "view of a view": lambda x, scale: x.view(-1)[2:7].mul_(scale),
    "keyword": lambda x, scale: torch.nn.functional.leaky_relu(x[1:], inplace=True),
    "function": lambda x, scale: TripleInPlace.apply(x),
    "function of a view": lambda x, scale: TripleInPlace.apply(x[1]),
    "detached": lambda x, scale: x.detach().add_(1),
    "shape": lambda x, scale: x.unsqueeze_(0).mul_(scale).squeeze_(0),
    "hook": lambda x, scale: x.register_hook(lambda cotangent: 2 * cotangent),
}
USES = {
    "operator": lambda x: x**3,
    "function": Cube.apply,
    "product": lambda x: gs.matmul(x, x.T),
    "checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    "subclass": lambda x: (x * torch.ones(5).as_subclass(Tagged)).as_subclass(torch.Tensor),
}


def assert_same_gradients(changes, use, copied=lambda x: x):
    def run(is_deferred):
        w, logits, total, scale = step(is_deferred)
        logits = copied(logits)
        for change in changes:
            CHANGES[change](logits, scale)
        (total + USES[use](logits).sum() + scale.sum()).backward()
        return w.grad, scale.grad, logits.detach()

    torch.testing.assert_close(run(True), run(False), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_reaches_every_later_use(change, use):
    assert_same_gradients([change], use)


def test_random_changes_of_the_logits_and_of_their_copies():
    draw = random.Random(0)
    # The others save their result for the backward pass, so nothing may follow them.
    names = [name for name in CHANGES if name != "keyword"]
    for _ in range(60):
        copied = draw.choice([lambda x: x, torch.Tensor.clone, Sink.apply])
        assert_same_gradients(draw.choices(names, k=3), draw.choice(list(USES)), copied)


@pytest.mark.parametrize("change", ["whole", "view", "detached"])
def test_changing_logits_that_a_function_saved_is_refused(change):
    _, logits, _, scale = step(True)
    cubes = Cube.apply(logits)
    CHANGES[change](logits, scale)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cubes.sum().backward()


def taken(source):
    taker = torch.zeros(1, dtype=source.dtype)
    taker.data = source
    # A read of no memory would end the interpreter.
    assert taker.data_ptr()
    return taker


def test_other_subclasses_give_and_take_data_as_before():
    from torch._subclasses.fake_tensor import FakeTensorMode

    logits = step(True)[1]
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.zeros(1, device="meta").data = logits
    with FakeTensorMode():
        taker = torch.zeros(1)
        taker.data = torch.zeros(2, 3)
        assert taker.shape == (2, 3) and torch._has_compatible_shallow_copy_type(taker, taker)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_way_to_read_them(mode):
    expected = step(False)[1].detach()
    reads = [
        lambda x: x[:],
        lambda x: x.clone()[:],
        lambda x: x.data,
        taken,
        lambda x: taken(x.clone()),
        lambda x: x.tolist(),
        lambda x: x.clone().numpy(),
        lambda x: x.clone().__array__(),
        lambda x: torch.from_dlpack(x.clone()),
        lambda x: copy.deepcopy(x.clone()),
        lambda x: pickle.loads(pickle.dumps(x)),
    ]
    for read in reads:
        logits = step(True)[1]
        with mode():
            assert torch.equal(torch.as_tensor(read(logits), dtype=torch.float64), expected)
        assert logits.requires_grad and f"{expected[0, 0]:.4f}" in f"{logits}"


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_compiled_code_takes_a_view_of_them():
    def gradient(is_deferred):
        w, logits, total, _ = step(is_deferred)
        torch.compiler.reset()
        (total + torch.compile(loss, backend="aot_eager", fullgraph=True)(logits[:-1])).backward()
        return w.grad

    torch.testing.assert_close(gradient(True), gradient(False))


def test_a_transform_may_be_their_first_reader():
    gradients = []
    for is_deferred in (False, True):
        w, logits, total, _ = step(is_deferred)
        slope = torch.func.grad(lambda z, logits=logits: (z * logits).sum())(torch.ones(3, 5).double())
        gradients.append(torch.autograd.grad(total + slope.square().sum(), w))
    torch.testing.assert_close(*gradients)
