"""Arrays with labels, units or no values yet: a product is right by their own library's rules, or refused."""

import numpy as np
import pytest

import gemmsmith as gs

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")

A, B = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[5.0, 7.0], [11.0, 13.0]])
LABELS = {"m": ["r", "s"], "k": ["x", "y"], "n": ["p", "q"], "g": ["first", "second"]}
ENDS = np.array([1, 2])


def frame(values, axes, wrong):
    if len(axes) > 2:
        return labelled(values, axes, wrong)
    indexes = [LABELS.get(axis, [0])[:: -1 if axis == wrong else 1] for axis in axes]
    return pd.Series(values, *indexes) if len(axes) == 1 else pd.DataFrame(values, *indexes)


def labelled(values, axes, wrong):
    coordinates = {axis: LABELS[axis][:: -1 if axis == wrong else 1] for axis in axes if axis in LABELS}
    return xr.DataArray(values, coordinates, tuple(axes))


def named(values, axes, wrong):
    return xr.DataArray(values, dims=["other" if axis == wrong else axis for axis in axes])


def _gate(x, gate):
    return x * gate


W = np.stack([A, B])
# `f` labels an array with its axes, and `x` does so too, but wrongly along the axis that is in capitals.
CALLS = {
    "vector": lambda f, x: gs.matmul(f(A, "mk"), x(B[0], "K")),
    "vector first": lambda f, x: gs.matmul(x(B[0], "K"), f(A, "kn")),
    "batch": lambda f, x: gs.matmul(f(W, "gmk"), x(W, "Gkn")),
    "batch and c": lambda f, x: gs.matmul(f(W, "gmk"), B[0], x(A, "Gm")),
    "c's rows": lambda f, x: gs.matmul(f(A, "mk"), B, x(A, "Mn")),
    "c and bias": lambda f, x: gs.matmul(A, B, f(A, "mn"), bias=x(A[0], "N")),
    "bias": lambda f, x: gs.matmul(A, f(B, "kn"), bias=x(A[0], "N")),
    "scale_a": lambda f, x: gs.matmul(f(A, "mk"), B, scale_a=x(A[:, :1], "M_")),
    "scale_b": lambda f, x: gs.matmul(A, f(B, "kn"), scale_b=x(A[:1], "_N")),
    "epilogue": lambda f, x: gs.matmul(A, f(B, "kn"), epilogue=_gate, epilogue_args=[x(A, "mN")]),
    "transposed": lambda f, x: gs.conj(x(A, "Km")).T @ f(B, "kn"),
    "triangular": lambda f, x: gs.triangular(x(A, "mK")) @ f(B, "kn"),
    "diagonal": lambda f, x: gs.diagonal(x(A[0], "K")) @ f(B, "kn"),
    "gram": lambda f, x: gs.gram(f(A, "mk"), bias=x(A[0], "M")),
    "rows in a list": lambda f, x: gs.matmul([f(A[0], "k"), x(A[1], "K")], B),
    "grouped": lambda f, x: gs.grouped_matmul([A, f(A, "mk")], [B, x(B, "Kn")]),
    "ragged": lambda f, x: gs.ragged_matmul(f(A, "mk"), x(W, "gKn"), ENDS),
    "ragged bias": lambda f, x: gs.ragged_matmul(A, W, f(ENDS, "g"), bias=x(A, "Gn")),
    "ragged scale": lambda f, x: gs.ragged_matmul(A, f(W, "gkn"), ENDS, scale_b=x(A[0], "G")),
    "ragged outer": lambda f, x: gs.ragged_outer(f(A, "km"), x(B, "Kn"), ENDS),
    "plan": lambda f, x: gs.plan(A, B)(f(A, "mk"), x(B, "Kn")),
    "explain": lambda f, x: gs.explain(f(A, "mk"), x(B, "Kn")).impl,
    "error_bound": lambda f, x: gs.error_bound(f(A, "mk"), x(B, "Kn")),
    "diagnose": lambda f, x: gs.diagnose(f(A, "mk"), B, x(A @ B, "Mn")).bits,
    "backward": lambda f, x: gs.matmul_backward(f(A, "mk"), B, None, x(A, "Mn"))[0],
}


@pytest.mark.parametrize("make", [frame, labelled, named])
@pytest.mark.parametrize("name", CALLS)
def test_labels_must_agree_wherever_two_axes_meet(name, make):
    def right(values, axes):
        return make(values, axes.lower(), None)

    def wrong(values, axes):
        return make(values, axes.lower(), next(filter(str.isupper, axes)).lower())

    call, plain = CALLS[name], lambda values, axes: values
    np.testing.assert_array_equal(call(right, right), call(plain, plain), strict=True)
    with pytest.raises(gs.ArgumentError, match="go by position"):
        call(right, wrong)


def test_a_refusal_names_the_labels_and_its_remedy_gives_pandas_answer():
    a, b = pd.DataFrame(A, columns=["x", "y"]), pd.Series({"y": 10, "x": 1})
    with pytest.raises(gs.ArgumentError, match="label 'x' of a meets the label 'y' of b"):
        gs.matmul(a, b)
    assert gs.matmul(a, b.reindex(a.columns)).tolist() == (a @ b).tolist() == [21, 43]


def test_labels_that_a_library_made_up_say_nothing_about_order():
    assert (gs.matmul(pd.DataFrame(A, columns=["x", "y"]), pd.DataFrame(B)) == A @ B).all()
    assert (gs.matmul(xr.DataArray(A), xr.DataArray(B)) == A @ B).all()
    with pytest.raises(gs.ArgumentError, match="position 0"):
        gs.matmul(pd.DataFrame(A), pd.Series([10, 1]).sort_values())


@pytest.mark.parametrize("mark", [gs.symmetric, gs.hermitian])
def test_a_mirrored_operand_has_its_rows_in_the_order_of_its_columns(mark):
    a = pd.DataFrame(A + A.T, ["x", "y"], ["x", "y"])
    with pytest.raises(gs.ArgumentError, match="label 'y' of a's rows meets the label 'x' of its columns"):
        mark(a.loc[["y", "x"]]) @ B
    for right in (a, a.set_axis(["r", "s"])):
        np.testing.assert_array_equal(mark(right) @ B, (A + A.T) @ B)


def test_a_column_may_have_any_name():
    a = pd.DataFrame(A, columns=["units", "requires_grad"])
    assert (gs.gram(a) == A @ A.T).all()
    with pytest.raises(gs.ArgumentTypeError, match="b cannot be used"):
        gs.matmul(a, None)


def test_a_term_that_names_the_rows_is_not_added_to_the_columns():
    a = named(A, "mk", None)
    with pytest.raises(gs.ArgumentError, match="axis 'm' in another place"):
        gs.matmul(a, B, bias=named(A[0], "m", None))
    assert (gs.matmul(a, B, a) == A @ B + A).all()


def test_labels_are_checked_under_jit():
    jax = pytest.importorskip("jax")
    b = frame(B, "kn", None)
    assert (
        jax.jit(lambda a: gs.matmul(a, b, bias=frame(A[0], "n", None)))(A).tolist() == (A @ B + A[0]).tolist()
    )
    with pytest.raises(gs.ArgumentError, match="go by position"):
        jax.jit(lambda a: gs.matmul(a, b, bias=frame(A[0], "n", "n")))(A)


@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_named_tensors_follow_pytorchs_rules(device):
    torch = pytest.importorskip("torch")
    if not hasattr(torch.Tensor, "has_names"):
        pytest.skip("this PyTorch has no named tensors")
    a, b = (torch.tensor(x, device=device) for x in (A, B))
    for _ in range(3):
        gs.matmul(a, b, a)
        found = gs.matmul(a.rename("m", "k"), b.rename("j", "n"), a.rename("m", "n"))
        assert found.tolist() == (A @ B + A).tolist()
    with pytest.raises(gs.ArgumentError, match="go by position"):
        gs.matmul(a.rename("m", "k"), b.rename("j", "n"), a.rename("n", "m"))


@pytest.fixture(scope="module", params=["astropy", "pint"])
def units(request):
    if request.param == "pint":
        return pytest.importorskip("pint").get_application_registry()
    return pytest.importorskip("astropy.units")


@pytest.mark.filterwarnings("ignore:The unit of the quantity is stripped")
def test_magnitudes_are_added_only_in_one_unit(units):
    m, km, s = units.m, units.km, units.s
    for _ in range(3):
        assert (gs.matmul(A, B, A) == A @ B + A).all()
        assert (gs.matmul(A * m, B * s, A * (m * s), epilogue="relu") == A @ B + A).all()
        assert (gs.matmul(A, B * m, A * m) == A @ B + A).all()
        assert (gs.matmul(A * m, B, epilogue=_gate, epilogue_args=[A * km]) == A @ B * A).all()
        assert (gs.matmul(A, B, A * m, scale_b=np.array(2.0) * m) == 2 * A @ B + A).all()
        assert (gs.matmul(A * m, B, bias=0) == A @ B).all() and gs.sum(A * m, gs.ops.abs) == 10
    for call in [
        lambda: gs.matmul(A, B, A * m, scale_b=2.0),
        lambda: gs.sum(A * units.deg, gs.ops.sin),
        lambda: gs.matmul(A, B * m, A * km),
        lambda: gs.matmul(A, B, A * km),
        lambda: gs.matmul(A, B * m, A),
        lambda: gs.matmul(A * m, B, bias=A[0] * km),
        lambda: gs.matmul(A * m, B, A * m, scale_b=A[:1] * s),
        lambda: gs.matmul(A * m, B, epilogue="gelu"),
        lambda: gs.matmul(A * m, B, epilogue=gs.ops.maximum, epilogue_args=[A * km]),
        lambda: gs.matmul([A[0] * m, A[1] * km], B),
        lambda: gs.matmul(xr.DataArray(A), B * m, [A[0] * km, A[1] * km]),
        lambda: gs.matmul(A * m, B, out=A * km),
        lambda: gs.gram(A * m, A * m),
        lambda: gs.ragged_matmul(A * m, W, ENDS, bias=A * km),
    ]:
        with pytest.raises(gs.ArgumentError, match="only magnitudes"):
            call()


def test_a_mask_is_refused_in_any_wrapper():
    da, masked = pytest.importorskip("dask.array"), pytest.importorskip("astropy.utils.masked")
    with pytest.raises(gs.ArgumentTypeError, match="masked"):
        # Dask does not know that these chunks will have masks.
        gs.matmul(da.ma.masked_greater(da.from_array(A), 2), B).compute()
    lazy = da.from_array(np.ma.masked_greater(A, 2), asarray=False)
    for a in (lazy, [lazy], masked.Masked(A, A > 2)):
        for call in (gs.matmul, gs.explain):
            with pytest.raises(gs.ArgumentTypeError, match="masked"):
                call(a, B)


@pytest.fixture(params=[lambda x: x, xr.DataArray], ids=["dask", "xarray"])
def lazily(request):
    """Makes lazy arrays, and lists in `.runs` those that are computed."""
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")

    def make(values, shape=None):
        task = dask.delayed(lambda: make.runs.append(values) or values, pure=False)()
        return request.param(da.from_delayed(task, shape or values.shape, values.dtype))

    make.runs = []
    return make


def test_describing_a_product_computes_nothing(lazily):
    a, ends, huge = lazily(A), lazily(ENDS), lazily(A, (10**6, 10**6))
    assert str(gs.explain(a, a, a, bias=a[0])) == str(gs.explain(A, A, A, bias=A[0]))
    gs.explain(huge, gs.symmetric(huge), alpha=lazily(np.array(2.0)))
    gs.explain([a[0], a[1]], B)
    gs.explain(gs.ragged_matmul, a, lazily(W), ends)
    gs.explain(gs.grouped_matmul, [a, a], [a, B])
    plan, listed = gs.plan(a, a, bias=a[0]), gs.plan(gs.grouped_matmul, [a], [B])
    assert gs.symmetric(huge).shape == (10**6, 10**6) and not lazily.runs
    assert (plan(a, B, bias=A[0]) == A @ B + A[0]).all() and (listed([a], [B])[0] == A @ B).all()


def test_a_plan_keeps_the_value_of_a_lazy_number(lazily):
    assert (gs.plan(A, B, bias=lazily(np.array(3.0)))(A, B) == A @ B + 3).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda a: gs.matmul(a, a, a, bias=a),
        lambda a: gs.matmul([a, a], B),
        gs.gram,
        gs.sum,
        lambda a: gs.array(a).numpy(),
        lambda a: gs.grouped_matmul([a, a], [A, B]),
        lambda a: gs.error_bound(a, a),
        lambda a: gs.diagnose(a, np.eye(2), a).bits,
        lambda a: gs.matmul_backward(a, a, None, a)[:2],
    ],
)
def test_a_call_computes_each_lazy_array_once(lazily, call):
    np.testing.assert_array_equal(call(lazily(A)), call(A))
    assert len(lazily.runs) == 1
