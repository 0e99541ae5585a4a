"""What the passes decide: who reaches a statement, where a fragment lives, and where barriers go."""

import itertools

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.compiler.analysis.groups import Groups
from gemmsmith.compiler.layouts.fragment import spread
from gemmsmith.compiler.layouts.shared import SharedLayout
from gemmsmith.compiler.simplify import simplify
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.evaluate import tabulate
from gemmsmith.ir.expr import Var
from support.cubins import assert_clean_build


def traced(body, threads=128):
    @T.prim_func
    def kernel(x: T.Tensor((128, 32), "float32", alignment=16), n: T.int32):
        with T.Kernel(1, threads=threads):
            body(x, n, T.get_thread_binding())

    return kernel


def lowered(body, threads=128):
    return gs.compile(traced(body, threads), target="sm_90a").lowered()


def found(kernel, kind):
    return [statement for statement in walk.statements(kernel.body) if isinstance(statement, kind)]


@pytest.mark.parametrize(
    ("condition", "members", "together"),
    [
        (lambda x, n, thread: thread // 32 == 1, range(32, 64), True),
        (lambda x, n, thread: (thread < 64) & (n > 0), range(64), True),
        (lambda x, n, thread: x[0, 0] > 0, range(128), True),
        (lambda x, n, thread: x[thread, 0] > 0, range(128), False),
        (lambda x, n, thread: thread < n, range(128), False),
        (lambda x, n, thread: thread % 32 == 0, range(0, 128, 32), True),
    ],
)
def test_who_reaches_a_statement(condition, members, together):
    @T.macro
    def body(x, n, thread):
        if condition(x, n, thread):
            T.sync_threads()

    program = simplify(traced(body).program)
    (sync,) = found(program, tile.Sync)
    group = Groups(program)[sync]
    assert (group.members, group.together) == (set(members), together)


@pytest.mark.parametrize("threads", [32, 96, 100, 128])
@pytest.mark.parametrize("shape", [(1,), (192,), (13, 40), (128, 12), (3, 8, 64)])
def test_a_default_layout_holds_each_element_once_in_few_registers(shape, threads):
    layout = spread(shape, threads, len(shape) - 1, 4)
    assert sorted(map(tuple, layout.indices[layout.held])) == list(itertools.product(*map(range, shape)))
    assert layout.threads <= threads and len(layout.slots) <= 2 * np.prod(shape) // threads + 4


@pytest.mark.parametrize("width", [0, 16, 32, 64, 128])
@pytest.mark.parametrize(
    ("in_panels", "key"), [(True, "row"), (False, "row"), (False, "reversed"), (False, "folded")]
)
def test_a_shared_layout_gives_each_element_bytes_of_its_own(width, in_panels, key):
    shape = (2, 72, 64)
    buffer = tile.Buffer("tile", "shared", dtypes.float32, tuple(map(arith.const, shape)), None)
    indices = [Var("i", 0, extent - 1, dtype=dtypes.int32) for extent in shape]
    offset = SharedLayout(72, 256, width, in_panels, key).offset(buffer, indices)
    offsets = tabulate(offset, dict(zip(indices, np.indices(shape), strict=True)))
    assert sorted(offsets.ravel()) == list(range(0, buffer.bytes, 4))


@T.macro
def own_elements(x, n, thread):
    shared = T.alloc_shared((512,), "float32")
    for step in T.serial(n):
        for j in T.vectorized(4):
            shared[4 * thread + j] = x[thread, 4 * step + j]
        x[thread, 0] = shared[4 * thread + 3]


@T.macro
def a_neighbours_element(x, n, thread):
    shared = T.alloc_shared((128,), "float32")
    for step in T.serial(n):
        shared[thread] = step
        x[thread, step] = shared[thread ^ 64]


@T.macro
def separate_halves(x, n, thread):
    shared = T.alloc_shared((128, 32), "float32")
    T.clear(shared[:64, :])
    T.fill(shared[64:, :], 1)
    T.copy(shared, x)


@T.macro
def one_warp_then_teams(x, n, thread):
    shared = T.alloc_shared((32,), "float32")
    if thread < 32:
        shared[thread] = 1
    with T.teams(32) as team:
        T.copy(shared, x[team, :])


@T.macro
def written_for_a_role_by_a_fragments_owner(x, n, thread):
    held, shared = T.alloc_fragment((32,), "float32"), T.alloc_shared((32,), "float32")
    ready = T.alloc_barrier(32)
    if thread < 32:
        T.clear(held)
        T.mbarrier_arrive(ready)
    T.copy(held, shared)
    if thread >= 32:
        T.mbarrier_wait_parity(ready, 0)
        T.copy(shared, x[0, :])


@T.macro
def read_by_a_role_that_signals_only_itself(x, n, thread):
    shared, own = T.alloc_shared((32,), "float32"), T.alloc_barrier(96)
    if thread < 32:
        T.clear(shared)
    if thread >= 32:
        T.mbarrier_arrive(own)
        T.copy(shared, x[0, :])


@pytest.mark.parametrize(
    ("body", "barriers"),
    [
        (own_elements, 0),
        (a_neighbours_element, 2),
        (separate_halves, 1),
        (one_warp_then_teams, 1),
        # These two also meet once their mbarrier is initialised.
        (written_for_a_role_by_a_fragments_owner, 2),
        (read_by_a_role_that_signals_only_itself, 2),
    ],
)
def test_barriers_go_only_where_threads_meet(body, barriers):
    assert len(found(lowered(body), machine.SyncThreads)) == barriers


@pytest.mark.parametrize(
    ("index", "moves"), [(lambda i, j, n: (i, j), False), (lambda i, j, n: (i, n), True)]
)
def test_a_fragment_moves_to_shared_memory_only_if_it_must(index, moves):
    @T.macro
    def body(x, n, thread):
        held = T.alloc_fragment((128, 32), "float32")
        T.copy(x, held)
        for i, j in T.Parallel(128, 32):
            x[i, j] = held[index(i, j, n)]

    assert bool(lowered(body).shared) == moves


def test_narrow_fragments_are_packed():
    def body(x, n, thread):
        held = T.alloc_fragment((128, 32), "bfloat16")
        T.copy(x, held)
        T.copy(held, x)

    assert [(file.dtype, file.size) for file in lowered(body).register_files] == [(dtypes.uint32, 16)]


@T.macro
def vectorised_inside_parallel(x, n, thread):
    for i in T.Parallel(128):
        for j in T.vectorized(4):
            x[i, j] = n


def test_a_vectorised_loop_inside_a_parallel_one_stores_a_vector():
    assert [len(store.values) for store in found(lowered(vectorised_inside_parallel), machine.Store)] == [4]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64", "uint32"])
def test_every_atomic_builds_on_the_oldest_target(dtype):
    @T.prim_func
    def kernel(x: T.Tensor(3, dtype)):
        with T.Kernel(1):
            for place in (x, T.alloc_shared((3,), dtype)):
                T.atomic_add(place[0], 1)
                T.atomic_min(place[1], 1)
                x[0] = T.atomic_max(place[2], 1, return_prev=True)

    assert_clean_build(gs.compile(kernel, target="sm_80").lowered())
