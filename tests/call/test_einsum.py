"""`gs.einsum`, `gs.tensordot` and `gs.transpose` against NumPy's, and the plans that they make."""

import copy
import itertools
import pickle

import numpy as np
import opt_einsum
import pytest

import gemmsmith as gs
from gemmsmith.arrays.storage import Storage
from gemmsmith.backends.tile import contraction
from gemmsmith.core import dtypes
from gemmsmith.core.view import CPU, View, dense_strides
from support import fake_cublas
from support.contractions import draw, laid_out, small_integers
from support.paths import on_paths
from support.planning import idle_gpu

RANDOM = np.random.default_rng(0)
A, B, C = (small_integers(RANDOM, shape, "float64") for shape in ((3, 4, 5), (5, 4, 6), (3, 6)))


def operands(subscripts, dtype, **sizes):
    terms, random = subscripts.partition("->")[0].split(","), np.random.default_rng(1)
    return [small_integers(random, [sizes[x] for x in term], dtype) for term in terms]


def exact(subscripts, *arrays):
    return np.einsum(subscripts, *(x.astype(complex if x.dtype.kind == "c" else float) for x in arrays))


def assert_equal(found, wanted):
    assert found.shape == wanted.shape
    np.testing.assert_array_equal(found.astype(wanted.dtype), wanted)


def steps_on_a_card(subscripts, dtype, **sizes):
    shapes = [tuple(sizes[x] for x in term) for term in subscripts.partition("->")[0].split(",")]
    views = (View((1 + n) << 40, x, dense_strides(x), dtypes.named(dtype), CPU) for n, x in enumerate(shapes))
    with idle_gpu(), fake_cublas.installed():
        return [step.name for step in gs.plan(gs.einsum, subscripts, *map(Storage, views), impl="tile").steps]


@pytest.mark.parametrize("types", [("float64",), ("complex64", "float32"), ("int16", "float32", "int64")])
def test_random_subscripts_follow_numpy(types):
    for seed in range(60):
        case = draw([seed, len(types)], types)
        # A pin makes products of what NumPy's loops would serve at these sizes.
        pinned = gs.plan(gs.einsum, case.subscripts, *case.operands, kernel="numpy")
        found = pinned(*case.operands) if seed % 3 else gs.einsum(case.subscripts, *case.operands)
        assert found.dtype == np.result_type(*case.operands), case
        np.testing.assert_array_equal(found, case.exact(), str(case), strict=False)
        assert found.shape == case.exact().shape, case


@on_paths("sm_90a", "fake-cublas", "card-default")
@pytest.mark.parametrize(
    ("subscripts", "dtype", "sizes"),
    [
        ("ij,ij->j", "float32", {"i": 300, "j": 8}),
        ("iij,kj->k", "complex64", {"i": 3, "j": 9, "k": 2}),
        ("aibc,cjb->jai", "float16", {"a": 2, "i": 5, "b": 3, "c": 7, "j": 4}),
    ],
)
def test_every_path_writes_any_out(path, subscripts, dtype, sizes):
    arrays = operands(subscripts, dtype, **sizes)
    wanted = exact(subscripts, *arrays)
    c, out = small_integers(RANDOM, wanted.shape, dtype), np.full(wanted.shape[::-1], np.nan, dtype).T
    found = path.matmul(subscripts, *arrays, call=gs.einsum, c=c, alpha=2, out=out, impl=path.impl)
    assert_equal(found, 2 * wanted + c)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(
    ("subscripts", "dtype", "sizes"),
    [
        ("abc->cab", "float16", {"a": 3, "b": 37, "c": 70}),
        ("abc->bac", "float32", {"a": 5, "b": 9, "c": 24}),
        ("abcdefg->gbfdcea", "complex128", dict.fromkeys("abcdefg", 2)),
    ],
)
def test_a_permutation_moves_every_element(machine, subscripts, dtype, sizes):
    shape = [sizes[x] for x in subscripts.partition("->")[0]]
    x = (np.arange(np.prod(shape)) % 2039).astype(dtype).reshape(shape)
    wanted = np.einsum(subscripts, x)
    out = machine.put(np.full(wanted.shape, np.nan, dtype))
    assert [step.name for step in gs.plan(gs.einsum, subscripts, machine.put(x), out=out).steps] == [
        "permute"
    ]
    assert_equal(machine.get(gs.einsum(subscripts, machine.put(x), out=out)), wanted)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(
    ("subscripts", "dtype", "sizes"),
    [("ij,ij->i", "float32", {"i": 3, "j": 1001}), ("jik,kj->i", "float16", {"i": 8, "j": 21, "k": 6})],
)
@pytest.mark.parametrize("along_sum", [False, True])
def test_every_way_to_share_a_direct_sum_counts_each_term_once(
    machine, monkeypatch, subscripts, dtype, sizes, along_sum
):
    def preferred(problem, read, summed, sharing, gpu):
        return -1e3 * (8 * (sharing.along_sum == along_sum) + sharing.run + (sharing.parts > 1))

    monkeypatch.setattr(contraction, "_microseconds", preferred)
    arrays = operands(subscripts, dtype, **sizes)
    moved = list(map(machine.put, arrays))
    found = gs.plan(gs.einsum, subscripts, *moved, kernel="direct")(*moved)
    assert_equal(machine.get(found), exact(subscripts, *arrays))


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(
    ("subscripts", "dtype", "sizes"),
    [
        ("ik,jk->ijk", "complex64", {"i": 7, "j": 5, "k": 3}),
        ("ik,kj->ij", "float32", {"i": 11, "j": 3, "k": 9}),
    ],
)
def test_runs_along_the_first_axis_update_each_element_once(machine, monkeypatch, subscripts, dtype, sizes):
    monkeypatch.setattr(contraction, "_microseconds", lambda *given: 1e3 * (given[3].run_axis != 0))
    arrays = operands(subscripts, dtype, **sizes)
    wanted, moved = exact(subscripts, *arrays), list(map(machine.put, arrays))
    before = small_integers(RANDOM, wanted.shape, dtype)
    c = machine.put(before.copy())
    plan = gs.plan(gs.einsum, subscripts, *moved, c=c, out=c, kernel="direct")
    assert plan.steps[0].microseconds == 0
    assert_equal(machine.get(plan(*moved, c=c, out=c)), wanted + before)


@pytest.mark.targets("sm_90a")
def test_the_splitting_pass_permutes_and_its_guard_reads_the_same_tensor(machine):
    subscripts = "imae,mbej->ijab"
    a, b = operands(subscripts, "float32", i=2, a=5, m=33, e=8, b=2, j=12)
    # A tile that overflows is summed natively, from the operands themselves.
    a[:, 2, :, 4], b[2, :, 4] = 0, 0
    a[1, 2, 3, 4], b[2, 1, 4, 7] = 2.0**100, -(2.0**28)
    wanted = exact(subscripts, a, b)
    wanted[1, 7, 3, 1] = -np.inf
    plan = gs.plan(gs.einsum, subscripts, *map(machine.put, (a, b)), kernel="split", knobs={"fused": "none"})
    assert [step.name for step in plan.steps][:3] == ["split", "split", "gemm"]
    assert_equal(machine.get(plan(machine.put(a), machine.put(b))), wanted)


@pytest.mark.parametrize(
    ("subscripts", "dtype", "steps"),
    [
        ("bqhd,bkhd->bhqk", "bfloat16", ["gemm"]),
        ("bhqk,bkhd->bqhd", "bfloat16", ["gemm"]),
        ("bqdk,dh->kbhq", "float16", ["gemm"]),
        ("qbkd,hbid->qhki", "bfloat16", ["permute", "permute", "gemm"]),
        ("qbkd,hbid->qhki", "float32", ["split", "split", "gemm"]),
        ("bqd,d->bqd", "float16", ["direct"]),
    ],
)
def test_nothing_is_copied_that_strides_or_another_pass_can_serve(subscripts, dtype, steps):
    assert steps_on_a_card(subscripts, dtype, b=16, q=256, k=256, h=16, i=256, d=64) == steps


@pytest.mark.parametrize(
    ("subscripts", "dtype", "sizes", "first"),
    [
        ("ij,ji->", "float32", {"i": 3000, "j": 5000}, "permute"),
        ("ij,ij->j", "float32", {"i": 3000, "j": 5000}, "direct"),
        ("td,hdf->htf", "bfloat16", {"t": 9000, "d": 3072, "h": 12, "f": 128}, "permute"),
        ("td,hdf->htf", "bfloat16", {"t": 900, "d": 3072, "h": 12, "f": 128}, "gemm"),
    ],
)
def test_a_tensor_that_overflows_the_cache_is_not_read_many_times(subscripts, dtype, sizes, first):
    assert steps_on_a_card(subscripts, dtype, **sizes)[0] == first


def test_the_options_apply_once_to_the_whole_sum():
    gate = small_integers(RANDOM, (6, 1), "float64")
    options = {"alpha": 2, "c": C.T, "beta": -3, "bias": C[:, 0], "scale_a": 4, "epilogue_args": (gate, 5)}
    found = gs.einsum("ijk,kjl,il->li", A, B, C, **options, epilogue=lambda x, y, z: abs(x) * y + z)
    assert_equal(found, abs(8 * exact("ijk,kjl,il->li", A, B, C) - 3 * C.T + C[:, 0]) * gate + 5)
    assert_equal(gs.einsum("ijk->ki", A, alpha=-1, epilogue="relu"), np.maximum(-A.sum(1).T, 0))
    assert_equal(gs.einsum("ijk,kjl", A * np.nan, B, alpha=0, c=C), C)


def test_out_may_be_c_or_overlap_an_operand():
    x = small_integers(RANDOM, (4, 4, 4), "float64")
    for subscripts, count in [("ijk->kij", 1), ("ijl,lkm->kji", 2)]:
        y = x.copy()
        assert gs.einsum(subscripts, *[y] * count, out=y) is y
        assert_equal(y, exact(subscripts, *[x] * count))
    y = x.copy()
    assert_equal(gs.einsum("ilj,kl->ijk", x, x[0], c=y, out=y), x + exact("ilj,kl->ijk", x, x[0]))


def test_the_interleaved_form_numbers_and_conjugates():
    assert_equal(
        gs.einsum(A, [0, ..., 70], B[:, 0], [70, 2], [2, ..., 0]), exact("i...k,kl->l...i", A, B[:, 0])
    )
    assert_equal(gs.einsum(A, [5, 1, 2], B, [2, 1, 0]), exact("ijk,kjl->li", A, B))
    assert_equal(gs.einsum(",ij,i", 2.0, C, [1, 2, 3]), 2 * np.array([1, 2, 3]) @ C)
    z = A + 1j * A[::-1]
    assert_equal(gs.einsum("ijk,ljk", gs.conj(z), z), exact("ijk,ljk", z.conj(), z))
    assert_equal(gs.einsum("ijk->kj", gs.conj(z)), z.conj().sum(0).T)


def test_no_stage_is_narrower_than_the_operands_promote_to():
    wraps, rounds, one = np.full(3, 300, np.int16), np.full(3, 1 + 2.0**-23, np.float32), np.ones(3)
    for x in (wraps, rounds):
        assert gs.einsum("i,i,i->", x, x, one, optimize=False) == 3 * float(x[0]) ** 2
    assert gs.einsum("i,j->", np.full(200, 300, np.int16), one) == 180000
    halves = np.full(3, 300, np.float16)
    assert gs.einsum("i,i,i->", halves, halves, np.full(3, 2**-8, np.float16), optimize=False) == np.float16(
        3 * 300**2 / 256
    )
    many = np.full(1 << 21, 256, np.float16)
    assert gs.einsum("i,i,i->", many, many, many, out_dtype="float32") == 2.0**45
    assert gs.einsum("i,j->", many, np.float16([2**-24, 0])) == 32
    assert gs.einsum("i->", np.full(10**6, 0.1, np.float32)) == np.float32(10**6 * float(np.float32(0.1)))
    assert [gs.einsum(x, np.ones((2, 2), np.int8)).dtype for x in ("ij->ji", "ij->")] == [np.int8, np.int32]


def test_the_order_comes_from_a_search_or_from_the_caller():
    arrays = operands("ij,jk,k", "float64", i=50, j=50, k=50)

    def scratch(optimize):
        plan = gs.plan(gs.einsum, "ij,jk,k", *arrays, optimize=optimize)
        assert_equal(plan(*arrays), exact("ij,jk,k", *arrays))
        return plan.scratch_bytes

    path = np.einsum_path("ij,jk,k", *arrays)[0]
    assert max(map(scratch, ["auto", True, "dp", ("greedy", 99), path, [(1, 2), (0, 1)]])) < 8 * 50 * 50
    assert min(map(scratch, [False, [(0, 1, 2)]])) >= 8 * 50 * 50


def test_a_long_chain_reuses_the_room_of_its_intermediates():
    matrices = [np.eye(32)[RANDOM.permutation(32)] for _ in range(80)]
    arguments = [x for place, matrix in enumerate(matrices) for x in (matrix, [place, place + 1])]
    plan = gs.plan(gs.einsum, *arguments, optimize=False)
    assert plan.scratch_bytes <= 2 * matrices[0].nbytes
    assert_equal(plan(*matrices), np.linalg.multi_dot(matrices))


@pytest.mark.parametrize("axes", [0, 1, ([1, 2], [1, 0]), (-1, 0), [[], []]])
def test_tensordot_follows_numpy(axes):
    assert_equal(gs.tensordot(A, B, axes, alpha=2), 2 * np.tensordot(A, B, axes))
    assert_equal(gs.plan(gs.tensordot, A, B, axes)(A, B, axes), np.tensordot(A, B, axes))


def test_transpose_is_a_view():
    for axes in (None, (1, -1, 0)):
        found = gs.transpose(A, axes)
        assert np.shares_memory(found, A)
        assert_equal(found, A.transpose(axes))
        assert_equal(gs.transpose(gs.array(A), axes).numpy(), A.transpose(axes))


@pytest.mark.parametrize("wrap", [np.asarray, gs.array])
def test_opt_einsum_takes_it_as_a_backend(wrap):
    found = opt_einsum.contract(
        "ijk,kjl,im,mm->mli", *map(wrap, (A, B, C, B[0].T @ B[0])), backend="gemmsmith"
    )
    assert_equal(np.asarray(found), exact("ijk,kjl,im,mm->mli", A, B, C, B[0].T @ B[0]))


def test_a_plan_keeps_its_numbers_and_survives_pickling():
    plan = gs.plan(gs.einsum, "ijk,kjl", A, B, alpha=2, epilogue="relu", out_dtype="float32")
    wanted = np.maximum(2 * exact("ijk,kjl", A, B), 0)
    for each in (plan, copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert [step.name for step in each.steps] == [step.name for step in plan.steps]
        assert each(A, B).dtype == np.float32
        assert_equal(each("ijk,kjl", laid_out(RANDOM, A), np.asfortranarray(B)), wanted)
        assert_equal(each(A, B, alpha=4), 2 * wanted)
    for wrong, words in [
        ((A[:2], B), "operand 0 is float64 of shape .3, 4, 5"),
        (("ijk,kjl->l", A, B), "is for"),
    ]:
        with pytest.raises(gs.ArgumentError, match=words):
            plan(*wrong)


def test_explain_shows_each_stage_and_its_copies():
    explanation = gs.explain(gs.einsum, "ijk,kjl,il->", A, B, C, optimize=False, kernel="numpy")
    assert explanation.impl == "blas" and len(explanation.stages) == 2
    assert "of operand 0 and operand 1" in str(explanation) and "permutes operand" in str(explanation)


def test_batch_invariance_holds_for_the_first_operands_own_letters():
    a, b = RANDOM.standard_normal((9, 7, 40, 3), np.float32), RANDOM.standard_normal((40, 5, 7), np.float32)
    whole = gs.einsum("ijkm,klj->il", a, b, batch_invariant=True)
    for rows in (1, 4):
        assert (
            gs.einsum("ijkm,klj->il", a[:rows], b, batch_invariant=True).tobytes() == whole[:rows].tobytes()
        )


def test_labels_must_agree_where_letters_meet():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame([[1, 2], [3, 4]], columns=["x", "y"])
    assert_equal(gs.einsum("ij,j", frame, pd.Series({"x": 1, "y": 10})), np.array([21, 43]))
    with pytest.raises(gs.ArgumentError, match="label 'x' of operand 0 meets the label 'y' of operand 1"):
        gs.einsum("ij,j", frame, pd.Series({"y": 10, "x": 1}))


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("ijk,jkl", A, B), {}, r"letter 'j' has length 4 in operand 0 \('ijk'.*but 5 in operand 1 \('jkl'"),
        (("iij", A), {}, "letter 'i' takes a diagonal of operand 0 .* 3 and 4"),
        (("ijk,kjl->iz", A, B), {}, "letter 'z', which no operand has"),
        (("ijk->ii", A), {}, "letter 'i' more than once"),
        (("ij,kjl", A, B), {}, r"operand 0 \('ij', shape \(3, 4, 5\)\) has 3 axes, but 2 labels"),
        (("ijk,k$l", A, B), {}, r"'\$' for operand 1"),
        (("ijk,..l", A, B), {}, r"'\.' for operand 1"),
        (("...i...", A), {}, "more than one ellipsis"),
        (("...k->k", A), {}, "the output needs one"),
        (("...j,...l", A, B), {}, "axis -2 of the ellipsis has length 3 in operand 0"),
        (("ijk,kjl", A), {}, "for 2 operands, but there are 1"),
        ((A, [0, 1, "k"]), {}, "list of integers"),
        (("ijk,kjl", A, B > 0), {}, "operand 1 is bool"),
        (("ijk,kj", A, gs.symmetric(B[:4, :, 0])), {}, "operand 1 is symmetric"),
        (("ijk,kjl", A, B), {"c": A}, "c has shape"),
        (("ijk,kjl", A, B), {"scale_a": C[:, :1]}, "make it an operand"),
        (("ijk,kjl", A, B), {"optimize": "fastest"}, "not a method"),
        (("ijk,kjl", A, B), {"optimize": [(0, 2)]}, "does not name"),
        (("ijk,kjl", A, B), {"optimize": []}, "uncontracted"),
        (("ijk,kjl", A, B), {"order": "C"}, "no option 'order'"),
        (("ijk,kjl", A, B), {"impl": "tile"}, "host memory"),
        (("ijk,kjl", A, B), {"epilogue": lambda x: (x, x)}, "returns a tuple"),
    ],
)
def test_a_bad_call_is_refused_by_name_and_writes_nothing(arguments, options, words):
    out = np.full(C.shape, np.nan)
    with pytest.raises(gs.Error, match=words):
        gs.einsum(*arguments, **options, out=out)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        (4, "from 0 to 3"),
        ((0, 0), "axis 0 of a has length 3"),
        (([0, 0], [1, 2]), "twice"),
        ((7, 0), "axis 7"),
        (1.5, "integer"),
    ],
)
def test_bad_axes_are_refused(axes, words):
    with pytest.raises(gs.Error, match=words):
        gs.tensordot(A, B, axes)


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    torch = pytest.importorskip("torch")
    x = torch.zeros((3, 1 << 15, 1 << 15), dtype=torch.int8, device="cuda")
    x[2, -1, 5] = 7
    out = gs.einsum("ijk->kij", x, out=torch.ones((1 << 15, 3, 1 << 15), dtype=torch.int8, device="cuda"))
    assert out[5, 2, -1] == 7 and gs.einsum("kij->", out) == 7


def test_repeated_calls_that_differ_only_in_their_options_or_axes_stay_apart():
    a, b = np.arange(8, dtype="f").reshape(2, 2, 2), np.arange(4, dtype="f").reshape(2, 2)
    for _ in range(2):
        for dtype, axes in itertools.product(("f", "d"), (1, 2, (0, 1), ((1,), (0,)), ([0], [0]))):
            found = gs.tensordot(a, b, axes, out_dtype=dtype, impl=None)
            np.testing.assert_array_equal(found, np.tensordot(a, b, axes).astype(dtype), strict=True)
            assert gs.einsum("ijk,kl->lij", a, b, out_dtype=dtype).dtype == dtype
    with pytest.raises(gs.ArgumentError, match="cannot serve"):
        gs.einsum("ijk,kl->lij", a, b, impl="tile")
