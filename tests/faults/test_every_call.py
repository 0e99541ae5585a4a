"""The faults of planning, aliasing and streams, through each public product and not only `gs.matmul`."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import on_paths
from support.products import (
    assert_exact,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
    widened,
)
from support.routes import CALLS, Route

each_call = pytest.mark.parametrize("call", CALLS[1:])
# Where a fault lies in the host's part of a call, the simulator would add only time.
on_real_paths = on_paths("cpu", "card-tile")
on_a_card = on_paths("card-tile", "card-default")


def squares(path, call, dtype, count):
    """The route, and matrices of small integers."""
    rng, size = np.random.default_rng(0), 264 if path.name.startswith("card") else 16
    return Route(call, dtype, (size,) * 3), *(small_integers(rng, (size, size), dtype) for _ in range(count))


@on_real_paths
@each_call
def test_a_plan_does_not_assume_that_an_array_stays_aligned(path, call):
    route, *values = squares(path, call, "float16", 4)
    values.append(values[0][0])
    expected, plan = route.product_of(*values[:2]) + widened(values[2]) + widened(values[4]), None
    for shifted in (None, *range(5)):
        a, b, c, out, bias = (
            path.put(laid_out(x, "shifted" if place == shifted else "dense"))
            for place, x in enumerate(values)
        )
        plan = route.run(path, a, b, out, plan, c=c, bias=bias)
        assert_exact(path.machine.get(out), expected)


@on_paths("cpu", "sm_90a", "card-tile")
@each_call
def test_out_may_be_any_input_although_it_was_planned_apart(path, call):
    route, *values = squares(path, call, "float16", 3)
    expected, plan = route.product_of(*values[:2]) + widened(values[2]), None
    for place in (3, 0, 1, 2):
        a, b, c, _ = arrays = [path.put(x.copy()) for x in (*values, values[0])]
        plan = route.run(path, a, b, arrays[place], plan, c=c)
        assert_exact(path.machine.get(arrays[place]), expected)


@on_real_paths
@each_call
def test_a_zero_scalar_drops_its_term(path, call):
    route, a = squares(path, call, "float16", 1)
    good, nan = path.put(a), path.put(poisoned(a.shape, "float16"))
    for x, c, alpha, expected in ((good, nan, 1, route.product_of(a, a)), (nan, good, 0, a)):
        route.run(path, x, x, out := path.put(poisoned(a.shape, "float16")), c=c, alpha=alpha, beta=1 - alpha)
        assert_exact(path.machine.get(out), expected)


@on_paths("cpu", "sm_90a", "card-tile")
@each_call
def test_int8_sums_do_not_wrap_at_8_bits(path, call):
    route, a = squares(path, call, "int8", 1)
    a[...] = 127
    route.run(path, path.put(a), path.put(a), out := path.put(poisoned(a.shape, "int32")))
    assert_exact(path.machine.get(out), route.product_of(a, a))


@on_real_paths
@pytest.mark.parametrize("call", ["triangular", "symmetric", "diagonal", "ragged", "list"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_rows_bits_do_not_depend_on_the_other_rows(path, call, dtype):
    rng, found = np.random.default_rng(0), set()
    a, b = random_values(rng, (257, 520), dtype), random_values(rng, (520, 520), dtype)
    wild = a[:17].copy()
    wild[2], wild[3] = np.inf, 1e30
    for rows in (a[:2], a[:17], a, wild):
        out = path.put(poisoned(rows.shape, "float32"))
        Route(call, dtype, ()).run(path, path.put(rows), path.put(b), out, batch_invariant=True)
        found.add(path.machine.get(out)[:2].tobytes())
    assert len(found) == 1


@on_a_card
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_neither_a_batch_nor_the_groups_are_limited_by_a_grid_axis(path, dtype):
    count, rng = 65537, np.random.default_rng(0)
    a, b = (small_integers(rng, (count, 8, 8), dtype) for _ in range(2))
    x, y, ends, impl = path.put(a), path.put(b), path.put(np.arange(1, count + 1) * 8), path.impl
    rows, others = x.reshape(-1, 8), y.reshape(-1, 8)
    for result, expected in (
        (gs.matmul(gs.triangular(x), y, impl=impl), reference(np.tril(a), b)),
        (gs.matmul(gs.diagonal(x[:, 0]), y, impl=impl), widened(a[:, 0, :, None]) * widened(b)),
        (gs.gram(x, impl=impl), reference(a, a.mT)),
        (gs.ragged_matmul(rows, y, ends, impl=impl), reference(a, b).reshape(-1, 8)),
        (gs.ragged_outer(rows, others, ends, impl=impl), reference(a.mT, b)),
    ):
        assert_exact(path.machine.get(result), expected)


@pytest.mark.parametrize("structure", [gs.symmetric, gs.triangular, lambda a: gs.diagonal(a[:, 0])])
def test_a_broadcast_structured_operand_is_not_expanded(structure):
    a, b = structure(np.ones((3, 64, 64), np.float32)), np.ones((512, 3, 64, 1), np.float32)
    gs.matmul(a, b)
    tracemalloc.start()
    gs.matmul(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * b.nbytes


@on_real_paths
@each_call
def test_threads_share_no_scratch(path, call):
    route, ones = squares(path, call, "float32", 1)
    ones[...] = 1
    # Mixed types and an overlapping `out` both need scratch.
    b, values = path.put(ones.astype(np.float16)), np.repeat(np.arange(2, 14), 5).tolist()
    arrays = [path.put(ones * value) for value in values]
    calls = [route.arguments(path, a, b, out=a, alpha=value) for a, value in zip(arrays, values, strict=True)]
    with ThreadPoolExecutor(12) as pool:
        for job in [pool.submit(f, *factors, **given, impl=path.impl) for f, factors, given in calls]:
            job.result()
    for a, value in zip(arrays, values, strict=True):
        assert_exact(path.machine.get(a), value * route.product_of(ones * value, ones))


@on_a_card
@each_call
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_callers_stream_is_followed_and_may_be_captured(path, call, dtype):
    torch = pytest.importorskip("torch")
    route, values, other = squares(path, call, dtype, 2)
    source, a, b, out = (path.put(x.copy()) for x in (values, other, other, other))
    function, factors, given = route.arguments(path, a, b, out=out)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        function(*factors, **given, impl=path.impl)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        a.copy_(source)
        function(*factors, **given, impl=path.impl)
    assert_exact(path.machine.get(out), route.product_of(values, other))
    a.neg_()
    torch.cuda.empty_cache()
    graph.replay()
    assert_exact(path.machine.get(out), route.product_of(-values, other))
