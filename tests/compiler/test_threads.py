"""What the compiler works out about each thread agrees with what the thread computes."""

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import assert_equal, run

pytestmark = pytest.mark.targets("sm_90a")
THREADS = np.arange(128, dtype=np.int32)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda thread: T.uint32(thread) - T.uint32(32) < T.uint32(96), THREADS >= 32),
        (lambda thread: T.int8(2 * thread) < 0, THREADS >= 64),
        (lambda thread: 1 << thread % 32 < 0, THREADS % 32 == 31),
    ],
)
def test_a_condition_on_the_thread_wraps_as_its_type_does(machine, condition, expected):
    @T.prim_func
    def kernel(out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            if condition(thread):
                out[thread] = 1
            else:
                out[thread] = 0

    assert_equal(run(machine, kernel), expected)


def xorshift(x):
    """Each line uses `x` twice, so a walk that forgets what it has seen takes 2^60 steps."""
    for _ in list(range(20)):
        x = x ^ x << 13
        x = x ^ x >> 17
        x = x ^ x << 5
    return x


@pytest.mark.parametrize("is_seeded", [False, True])
def test_a_long_hash_of_the_thread_compiles(machine, is_seeded):
    @T.prim_func
    def kernel(seed: T.uint32, out: T.Tensor(128, "uint32")):
        with T.Kernel(1):
            thread = T.get_thread_binding()
            value = xorshift(T.uint32(thread) + (seed if is_seeded else 7))
            if value % 2 == 0:
                out[thread] = value
            else:
                out[thread] = 0

    values = xorshift(THREADS.astype(np.uint32) + 7)
    assert_equal(run(machine, kernel, 7), values * (values % 2 == 0))


def test_threads_see_one_fragment_even_if_no_tile_operation_uses_it(machine):
    @T.prim_func
    def kernel(out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            held, thread = T.alloc_fragment((128,), "int32"), T.get_thread_binding()
            held[thread] = thread
            out[thread] = held[127 - thread]

    assert_equal(run(machine, kernel), THREADS[::-1])


def test_an_element_that_several_threads_hold_is_summed_once(machine):
    @T.prim_func
    def kernel(x: T.Tensor((16, 64), "float32"), out: T.Tensor(1, "float32")):
        with T.Kernel(1):
            tile, rows = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16,), "float32")
            total = T.alloc_var("float32")
            T.copy(x, tile)
            T.reduce_sum(tile, rows)
            for i in T.Parallel(16):
                rows[i] *= 2
                total += rows[i]
            T.atomic_add(out[0], total)

    assert_equal(run(machine, kernel, np.ones((16, 64), np.float32), np.zeros(1, np.float32)), [2048])


def test_and_guards_an_element_of_a_fragment(machine):
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            held = T.alloc_fragment((128,), "int32")
            T.copy(x, held)
            for i in T.Parallel(128):
                out[i] = i < 127 and held[i + 1] > 5

    assert_equal(run(machine, kernel, THREADS), (THREADS > 4) & (THREADS < 127))


def test_a_long_loop_over_a_fragment_is_not_unrolled():
    @T.prim_func
    def kernel(x: T.Tensor(128, "float32"), out: T.Tensor((1_000_000, 128), "float32")):
        with T.Kernel(1):
            row = T.alloc_fragment((128,), "float32")
            T.copy(x, row)
            for i, j in T.Parallel(1_000_000, 128):
                out[i, j] = row[j]

    assert len(gs.compile(kernel, target="sm_90a").get_kernel_source()) < 20_000


@pytest.mark.parametrize(("reduce", "expected"), [(T.reduce_absmax, 100), (T.reduce_max, 27)])
def test_an_extreme_is_picked_before_it_is_converted(machine, reduce, expected):
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), out: T.Tensor(1, "uint32")):
        with T.Kernel(1):
            values, result = T.alloc_fragment((128,), "int32"), T.alloc_fragment((1,), "uint32")
            T.copy(x, values)
            reduce(values, result)
            T.copy(result, out)

    assert_equal(run(machine, kernel, THREADS - 100), [expected])


def test_every_thread_adds_to_a_tfloat32(machine):
    @T.prim_func
    def kernel(out: T.Tensor(1, "tfloat32")):
        with T.Kernel(1):
            T.atomic_add(out[0], 1.0)

    assert_equal(run(machine, kernel, np.zeros(1, np.float32)), [128])
    assert gs.compile(kernel, target=machine.target).cubin


@T.macro
def _through_a_variable(x, y, own):
    held = T.alloc_var("int32")
    if own % 2 == 0:
        held = 4
    T.copy(x[held], y)


@T.macro
def _through_a_fragment(x, y, own):
    held = T.alloc_fragment(1, "int32")
    held[0] = own
    value = held[0] + 1
    T.fill(y, value)


@T.macro
def _into_a_shared_fragment(x, y, own):
    total = T.alloc_fragment(4, "int32")
    T.clear(total)
    total[0] += own
    T.copy(total, y)


@T.macro
def _as_an_extent(x, y, own):
    for i in T.Parallel(own):
        y[i] = 1


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y, own: T.atomic_add(y, own),
        lambda x, y, own: T.atomic_max(y, T.get_thread_binding()),
        lambda x, y, own: T.atomic_add(y, x[own : own + 4]),
        lambda x, y, own: T.fill(y, own),
        lambda x, y, own: T.fill(T.alloc_shared((128, 4), "int32")[T.get_thread_binding(), :], 1),
        lambda x, y, own: T.fill(y, T.atomic_add(x[0], 1, return_prev=True)),
        lambda x, y, own: T.copy(x[own], y),
        _through_a_variable,
        _through_a_fragment,
        _into_a_shared_fragment,
        _as_an_extent,
    ],
)
def test_a_threads_own_value_is_no_operand_of_a_shared_operation(body):
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), y: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=128):
            body(x, y, x[T.get_thread_binding()])

    with pytest.raises(gs.CompileError, match=r"threads 0 to 127 .* differ"):
        gs.compile(kernel, target="sm_90a")


@pytest.mark.targets("sm_90a")
def test_each_thread_or_team_may_add_its_own_value(machine):
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), y: T.Tensor((3, 4), "int32")):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()
            for i in T.serial(4):
                T.atomic_add(y[0, i], x[thread])
            with T.teams(32):
                T.atomic_add(y[1, :], x[thread // 32])
            T.atomic_add(y[2, :], x[5])

    y = run(machine, kernel, np.arange(128, dtype=np.int32), np.zeros((3, 4), np.int32))
    assert y.tolist() == [[8128] * 4, [6] * 4, [5] * 4]
