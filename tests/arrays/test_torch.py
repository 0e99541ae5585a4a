"""PyTorch's tensors: lazy views, autograd's bookkeeping, and the kinds that have no plain memory."""

import copy
import itertools

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import DISTINCT_PATHS, on_paths
from support.products import assert_exact, reference, small_integers

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402


def test_the_result_is_of_the_first_arrays_library():
    tensor, array = torch.ones(2, 2), np.ones((2, 2), np.float32)
    assert isinstance(gs.matmul(tensor, array), torch.Tensor)
    assert isinstance(gs.matmul(array, tensor), np.ndarray)
    assert isinstance(gs.matmul([[1.0, 2.0]], tensor), torch.Tensor)
    assert gs.matmul(tensor.bfloat16(), tensor.bfloat16(), out_dtype=torch.float16).dtype == torch.float16


@on_paths(*DISTINCT_PATHS)
@pytest.mark.parametrize("scalars", ["host", "device"])
def test_lazy_conjugates_and_negations_are_honoured(path, scalars):
    rng, device = np.random.default_rng(0), str(path.machine.device)
    views = [torch.conj, torch._neg_view, lambda x: torch._neg_view(x.conj())]
    names = ["a", "b", "c", "out", *(["alpha", "beta"] if scalars == "device" else [])]
    for name, lazily in itertools.product(names, views):
        shapes = {each: () if each in ("alpha", "beta") else (3, 3) for each in names}
        given = {
            each: torch.from_numpy(small_integers(rng, s, "complex64")).to(device)
            for each, s in shapes.items()
        }
        given[name] = lazily(given[name])
        values = {"alpha": 2 - 1j, "beta": 1} | {each: x.cpu().numpy(force=True) for each, x in given.items()}
        del values["out"]
        result = gs.matmul(**{"alpha": 2 - 1j} | given, impl=path.impl)
        assert_exact(result.numpy(force=True), reference(**values))


def test_a_repeated_bare_product_keeps_its_sign_and_its_rank():
    vector = torch.tensor([1 + 2j, 3 - 1j]).conj().imag
    for _ in range(3):
        assert torch.equal(gs.matmul(vector, torch.ones(2)), torch.tensor(-1.0))


def test_an_update_in_place_through_a_conjugate():
    a, c = (torch.tensor([[1 + 2j, 3], [-1j, 2]]) for _ in range(2))
    gs.matmul(a, a, c.conj(), out=c)
    assert torch.equal(c, a @ a + a.conj())


@pytest.mark.parametrize("name", ["a", "b", "c", "out", "alpha"])
def test_out_with_a_tensor_that_needs_a_gradient_is_refused_unless_grad_mode_is_off(name):
    given = {each: torch.ones(2, 2) for each in ("a", "b", "c", "out")} | {"alpha": torch.ones(())}
    given[name] = torch.nn.Parameter(given[name])
    with torch.no_grad():
        assert (gs.matmul(**given) == 3).all()
    with pytest.raises(gs.ArgumentError, match="does not record a call with out"):
        gs.matmul(**given)


def test_parameters_can_be_asked_about_without_detaching_them():
    a = torch.nn.Parameter(torch.ones(2, 2))
    assert gs.explain(gs.gram, a, bias=a[0]).impl == gs.explain(gs.grouped_matmul, [a], [a]).impl == "blas"
    assert (gs.error_bound(a, a, a) < 1e-5).all()
    assert gs.diagnose(a, a, a @ a).likely == "full"
    plan = gs.plan(a, a)
    with torch.no_grad():
        assert (plan(a, a) == 2).all()


@pytest.mark.filterwarnings("ignore")
def test_a_forward_mode_tangent_is_not_dropped():
    a = torch.ones(2, 2)
    gs.matmul(a, a)
    with torch.autograd.forward_ad.dual_level():
        result = gs.matmul(torch.autograd.forward_ad.make_dual(a, a), a)
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(result).tangent, 2 * a)


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    for _ in range(3):
        weight, saved = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
        loss = (weight * saved).sum()
        gs.matmul(torch.ones(2, 2), torch.ones(2, 2), out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_mode_works():
    with torch.inference_mode():
        a = torch.ones(2, 2)
        assert (gs.matmul(a, a, out=torch.empty(2, 2)) == 2).all()


def traced(product, a):
    return make_fx(lambda x: product(x, x))(a)


def quantized(a):
    return torch.quantize_per_tensor(a, 0.5, 0, torch.qint8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a: gs.matmul(a.to_sparse(), a), "sparse_coo tensor"),
        (lambda a: gs.matmul(a.to("meta"), a), "on meta"),
        (lambda a: gs.matmul(quantized(a), a), "quantized tensor"),
        (lambda a: gs.matmul(gs.symmetric(torch.nested.nested_tensor([a, a])), a), "nested tensor"),
        (lambda a: gs.matmul(torch.nested.nested_tensor([a], layout=torch.jagged), a), "nested tensor"),
        (lambda a: gs.matmul(torch.masked.masked_tensor(a, a > 0), a), "masked array"),
        (lambda a: gs.matmul(torch.nn.UninitializedParameter(), a), "UninitializedParameter"),
        (lambda a: gs.matmul(torch._to_functional_tensor(torch.ones(4, 2)[2:]), a), "no memory of its own"),
        (lambda a: torch.vmap(gs.plan(a, a))(a[None], a[None]), "being traced"),
        (lambda a: traced(gs.plan(a, a), a), "being traced"),
        (lambda a: gs.matmul(torch.frombuffer(bytearray(9), dtype=a.dtype, offset=1), a), "not aligned"),
    ],
)
def test_tensors_without_plain_memory_are_refused(call, words):
    a = torch.ones(2, 2)
    gs.matmul(a, a)
    with pytest.raises(gs.Error, match=words):
        call(a)


CALLS = {
    "a": lambda x, good: gs.matmul(x, good),
    "b": lambda x, good: gs.matmul(good, gs.symmetric(x)),
    "c": lambda x, good: gs.matmul(good, good, x),
    "out": lambda x, good: gs.matmul(good, good, out=x),
    "bias": lambda x, good: gs.grouped_matmul([good], [good], bias=[x]),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("first_row", "bytes_left"), [(0, 0), (4, 0), (0, 60), (4, 124)])
def test_a_storage_that_was_shrunk_is_refused_however_often_the_tensor_was_seen(
    device, first_row, bytes_left
):
    good = torch.ones(4, 4, device=device)
    plan = gs.plan(good, good)
    for name, call in [*CALLS.items(), ("a", plan), ("out", lambda x, good: plan(good, good, out=x))]:
        tensor = torch.ones(first_row + 4, 4, device=device)[first_row:]
        for _ in range(3):
            call(tensor, good)
        size = tensor.untyped_storage().nbytes()
        tensor.untyped_storage().resize_(bytes_left)
        try:
            with pytest.raises(
                gs.ArgumentError, match=f"{name} cannot be used: .* {bytes_left} of the {size} "
            ):
                call(tensor, good)
        finally:
            # A report of a failure would print it.
            tensor.untyped_storage().resize_(size)
        assert (plan(tensor.fill_(2), good) == 8).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("has_guard", [True, False])
def test_tensors_of_one_shape_are_told_apart(device, has_guard, monkeypatch):
    if not has_guard:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    rng, side = np.random.default_rng(0), 3 + 2 * has_guard
    z = torch.from_numpy(small_integers(rng, (side + 1, side), "complex64")).to(device)
    x, z, shifted = z.real.contiguous(), z[:-1], z[1:]
    tensors = [z, z.T, z.conj(), shifted, z.imag, z.conj().imag, x[1:], x[:-1], x[:-1].double(), x[:-1].cpu()]
    for tensor in tensors * 3:
        other = torch.eye(side, dtype=tensor.dtype, device=tensor.device)
        assert torch.equal(gs.matmul(tensor, other), tensor.resolve_conj().resolve_neg())
        with torch.autocast(tensor.device.type, torch.bfloat16):
            assert gs.matmul(tensor, other).dtype == (tensor @ other).dtype


def test_a_tracer_sees_a_product_of_real_tensors():
    a = torch.ones(2, 2)
    for _ in range(3):
        gs.matmul(a, a)
    assert (traced(gs.matmul, a)(3 * a) == 18).all()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(gs.matmul(a, a), FakeTensor)


def test_a_module_that_holds_a_plan_can_be_copied():
    module = torch.nn.Linear(2, 2)
    module.register_buffer("gain", torch.tensor(2.0))
    module.plan = gs.plan(module.weight, module.weight, alpha=module.gain)
    twin, a = copy.deepcopy(module), torch.ones(2, 2)
    twin.gain.fill_(3)
    assert (module.plan(a, a) == 4).all()
    assert (twin.plan(a, a) == 6).all()


@pytest.mark.parametrize("how", ["matmul", "einsum", "device"])
def test_an_out_with_lazy_signs_that_overlaps_an_input_keeps_them_after_an_epilogue(how):
    a, b = (torch.tensor([[1 + 2j, 3j], [-1, 2 - 1j]]) * x for x in (1, 2j))
    expected, out = a @ b + 1j, torch._neg_view(a.conj())
    if how == "matmul":
        gs.matmul(a, b, bias=1j, out=out)
    elif how == "einsum":
        gs.einsum("ij,jk", a, b, bias=1j, out=out)
    else:
        with gs.simulate("sm_80"):
            gs.matmul(a, b, bias=1j, out=out, device="cuda:0")
    assert torch.equal(out.resolve_conj().resolve_neg(), expected)
