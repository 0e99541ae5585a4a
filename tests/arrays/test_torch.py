"""PyTorch's tensors: lazy views, autograd's bookkeeping, and the kinds that have no plain memory."""

import itertools

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import DISTINCT_PATHS, on_paths
from support.products import assert_exact, reference, small_integers

torch = pytest.importorskip("torch")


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a: gs.matmul(a.to_sparse(), a), "sparse_coo tensor"),
        (lambda a: gs.matmul(a.to("meta"), a), "on meta"),
        (lambda a: torch.vmap(gs.plan(a, a))(a[None], a[None]), "being traced"),
        (lambda a: gs.matmul(torch.frombuffer(bytearray(9), dtype=a.dtype, offset=1), a), "not aligned"),
    ],
)
def test_tensors_without_plain_memory_are_refused(call, words):
    a = torch.ones(2, 2)
    gs.matmul(a, a)
    with pytest.raises(gs.Error, match=words):
        call(a)
