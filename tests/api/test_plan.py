"""`gs.plan`, and the cache behind repeated calls."""

import copy
import gc
import inspect
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.call import call, caller, prepared
from support.products import assert_exact, poisoned, reference, small_integers

A, B, C = (small_integers(np.random.default_rng(seed), (4, 4), "float16") for seed in range(3))


def test_a_plan_takes_operands_and_scalars_anew():
    out = poisoned((4, 4), "float32")
    plan = gs.plan(A, B, C, alpha=2, beta=3, out=out)
    assert np.isnan(out).all()
    assert_exact(plan(B, C, A), reference(B, C, A, 2, 3), "float32")
    assert plan(A.T, B, poisoned((4, 4), "float16"), alpha=1, beta=0, out=out) is out
    assert_exact(out, reference(A.T, B))


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"a": A[:2]}, ValueError, r"a is float16 of shape \(4, 4\) on cpu, but here it is .*\(2, 4\)"),
        ({"b": B.astype(np.float32)}, TypeError, "but here it is float32"),
        ({"c": C}, ValueError, "c is absent"),
        ({"out": np.empty((4, 4))}, TypeError, "out is float16"),
    ],
)
def test_a_plan_refuses_other_operands(changes, kind, words):
    with pytest.raises(kind, match=words):
        gs.plan(A, B)(**{"a": A, "b": B} | changes)


@pytest.mark.parametrize("planned", [False, True])
def test_a_bare_product_that_has_been_repeated_still_notices_overlap(planned):
    a, b, out = (small_integers(np.random.default_rng(seed), (48, 48), "float32") for seed in range(3))
    call = gs.plan(a, b) if planned else gs.matmul
    for target in (None, None, None, out, out, out, a, b):
        expected = reference(a, b)
        assert_exact(call(a, b, out=target), expected)


def test_a_plan_keeps_the_machine_that_it_was_made_on():
    with gs.simulate("sm_80") as simulation:
        plan = gs.plan(A, B)
    assert_exact(plan(A.T, B), reference(A.T, B))
    assert simulation.instructions


def test_nothing_that_is_remembered_keeps_an_array_alive():
    arrays = [np.ones((3, 3)) for _ in range(3)]
    alive = [weakref.ref(array) for array in arrays]
    plan = gs.plan(*arrays, out=arrays[0])
    plan(*arrays, out=arrays[0])
    gs.matmul(*arrays, out=arrays[0])
    del arrays
    gc.collect()
    assert not any(reference() is not None for reference in alive)


def test_a_plan_that_is_made_on_a_tape_keeps_none_of_its_arrays():
    x = gs.array(np.ones((3, 3)), requires_grad=True)
    with gs.Tape():
        alive = weakref.ref(x @ x)
        plan = gs.plan(A, B)
    del x
    gc.collect()
    assert alive() is None
    assert_exact(plan(A, B), reference(A, B))


ENDS = np.array([1, 4])
CALLS = {
    "matmul": (A, B),
    "gram": (A,),
    "ragged_matmul": (A, np.stack([B, C]), ENDS),
    "ragged_outer": (A, B, ENDS),
    "grouped_matmul": ([A, B], [B, C]),
}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", CALLS)
def test_a_plan_can_be_copied_and_pickled(name, duplicate):
    product, options = getattr(gs, name), {"alpha": 2, "bias": 1.0, "epilogue": "relu"}
    twin = duplicate(gs.plan(product, *CALLS[name], **options))
    np.testing.assert_array_equal(twin(*CALLS[name]), product(*CALLS[name], **options))
    with pytest.raises(gs.ArgumentError, match="in this plan scale_a is absent"):
        twin(*CALLS[name], scale_a=2)


def test_a_deep_copy_follows_the_copy_of_its_scalar_and_prepares_nothing():
    alpha = np.array(2.0)
    with gs.precision("bf16"):
        copied_alpha, twin = copy.deepcopy((alpha, gs.plan(A, B, alpha=alpha)))
    copied_alpha[...] = 3
    with mock.patch.object(prepared, "Prepared", None):
        assert_exact(twin(A, B), reference(A, B, alpha=3))


def test_a_deep_copy_stays_in_the_simulation_and_a_pickle_is_refused():
    with gs.simulate("sm_80") as simulation:
        plan = gs.plan(A, B)
    assert_exact(copy.deepcopy(plan)(A.T, B), reference(A.T, B))
    assert simulation.instructions
    with pytest.raises(gs.ArgumentTypeError, match="cannot be pickled"):
        pickle.dumps(plan)


def test_only_the_epilogue_arguments_that_were_numbers_may_be_left_out():
    plan = gs.plan(A, B, epilogue=lambda x, gate, shift: x * gate + shift, epilogue_args=(C, 5))
    assert_exact(plan(A, B, epilogue_args=(A,)), reference(A, B) * A + 5)
    with pytest.raises(gs.ArgumentError, match=r"epilogue_args\[0\] is float16 .* here it is absent"):
        plan(A, B)


def test_another_product_takes_its_operands_by_their_own_names():
    x, w, ends = CALLS["ragged_matmul"]
    assert gs.explain(gs.ragged_matmul, x=x, w=w, ends=ends).impl == gs.explain(a=A, b=B).impl == "blas"
    with pytest.raises(gs.ArgumentTypeError, match=r"gs\.plan of ragged_matmul: missing .* 'ends'"):
        gs.plan(gs.ragged_matmul, x, w)
    assert list(inspect.signature(gs.plan).parameters) == ["a", "b", "c", "options"]


def test_repeated_calls_are_prepared_once_and_old_ones_are_forgotten():
    run = caller.Caller(capacity=2).run
    with mock.patch.object(prepared, "Prepared", wraps=prepared.Prepared) as made:
        for rows, count in [(1, 1), (2, 2), (1, 2), (2, 2), (3, 3), (2, 3), (1, 4)]:
            run(call.parse_call("matmul", A[:rows].copy(), B, alpha=2), None)
            assert made.call_count == count


def test_the_shared_options_are_those_of_matmul():
    _, _, *options, device = inspect.signature(gs.matmul).parameters.values()
    assert device.name == "device", "only dense products take it"
    parsed = inspect.signature(call.parse_call).parameters
    assert {x.name: x.default for x in options} == {name: parsed[name].default for name in call.OPTIONS}


@pytest.mark.parametrize("name", ["plan", "explain", "tune", "error_bound"])
def test_an_unknown_option_is_refused_by_name(name):
    with pytest.raises(gs.ArgumentTypeError, match=f"gs.{name} has no option 'gamma'"):
        getattr(gs, name)(np.eye(2), np.eye(2), gamma=1)


@pytest.mark.targets("sm_90a")
def test_a_plan_applies_a_number_and_an_array_of_scales_in_the_order_of_the_call(machine):
    rng = np.random.default_rng(0)
    a, b, rows = (machine.put(rng.standard_normal(shape, np.float32)) for shape in ((9, 5), (5, 11), (9, 1)))
    options = {"scale_a": rows, "scale_b": 0.735, "impl": "tile"}
    planned = gs.plan(a, b, **options)(a, b, scale_a=rows)
    np.testing.assert_array_equal(machine.get(planned), machine.get(gs.matmul(a, b, **options)))
