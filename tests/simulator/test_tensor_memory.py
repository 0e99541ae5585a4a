"""tcgen05: where each element lives, and the rules of tensor memory."""

import numpy as np
import pytest

from gemmsmith.core.dtypes import bfloat16, float16, float32, int8, int32, tfloat32, uint32
from gemmsmith.core.dtypes import float8_e4m3fn as e4m3
from gemmsmith.core.errors import DeadlockError, RaceError, SimulationError
from gemmsmith.ir import machine as m
from support.machine_builder import Builder, check_hazard, descriptor, numpy_type
from support.machine_gemms import allocate_tensor_memory, instruction_descriptor

N = 32
KINDS = {
    bfloat16: ("f16", 1),
    float16: ("f16", 0),
    tfloat32: ("tf32", 2),
    e4m3: ("f8f6f4", 0),
    int8: ("i8", 1),
}


def hand_over(k):
    k.do(m.Fence, "tcgen05.before_thread_sync")
    k.cluster_sync()
    k.do(m.Fence, "tcgen05.after_thread_sync")


def put(k, address, name, words):
    """Writes words[rank, lane, column]."""
    source, file = k.tensor(name, words), k.registers(name, words.shape[-1], uint32)
    for column in range(words.shape[-1]):
        file[column] = k.load("global", source[k.rank, k.thread, column], uint32)
    k.do(m.TmemStore, "32x32b", address + k.warp * (32 << 16), file[:])
    k.do(m.TmemWait, "st")


def get(k, address, count, shape="32x32b", packed=False):
    out, file = k.output("out", (k.blocks, 128, count), np.uint32), k.registers("loaded", count, uint32)
    k.do(m.TmemLoad, shape, file[:], address + k.warp * (32 << 16), packed)
    k.do(m.TmemWait, "ld")
    for index in range(count):
        k.store("global", out[k.rank, k.thread, index], file[index])
    return out.array


def finish(k, base, columns):
    k.cluster_sync()
    with k.when(k.warp == 0):
        k.do(m.TmemFree, base, columns, k.cluster == 2)


def through_shared(k, name, matrix):
    """Gives each block its share of the rows, K-major with the 32-byte swizzle."""
    rows, landed = len(matrix) // k.blocks, k.barriers(f"{name}_landed", 1)
    tile, source = (
        k.shared(f"{name}_tile", rows * 32),
        k.tensor_map(k.tensor(name, matrix), (rows, matrix.shape[1]), 32),
    )
    with k.when(k.thread == 0):
        k.do(m.MbarrierArrive, landed, rows * 32)
        k.do(m.TmaLoad, tile, source, (0, k.rank * rows), landed)
        k.do(m.MbarrierWait, landed, 0)
    return descriptor(tile, 0, 256, 32, tcgen05=True)


def home(rows, blocks, row, column):
    """The block, lane and column of an element of D."""
    if rows // blocks == 128:
        return row // 128, row % 128, column
    if blocks == 1:
        return 0 * row, 32 * (row // 16) + row % 16, column
    return row // 64, row % 64 + 64 * (column // (N // 2)), column % (N // 2)


@pytest.mark.parametrize("a_in_tmem", [False, True], ids=["shared", "tensor"])
@pytest.mark.parametrize(
    ("rows", "blocks", "dtype", "result"),
    [
        *((rows, blocks, bfloat16, float32) for rows, blocks in ((128, 1), (64, 1), (256, 2), (128, 2))),
        *(
            (128, 1, *types)
            for types in ((float16, float16), (e4m3, float16), (tfloat32, float32), (int8, int32))
        ),
    ],
    ids=str,
)
def test_products(rows, blocks, dtype, result, a_in_tmem):
    k, rng, pair = Builder("sm_100a", 128, blocks, blocks), np.random.default_rng(0), blocks == 2
    a, b = (
        rng.integers(-3, 4, (count, 32 // dtype.itemsize)).astype(numpy_type(dtype)) for count in (rows, N)
    )
    done, base = k.barriers("done", 1), allocate_tensor_memory(k, 64, pair)
    where = home(rows, blocks, *np.indices((rows, N)))
    put(k, base, "zeros", np.zeros((blocks, 128, N), np.uint32))
    left, right = base + 32 if a_in_tmem else through_shared(k, "a", a), through_shared(k, "b", b)
    if a_in_tmem:
        words = np.zeros((blocks, 128, 8), np.uint32)
        words[where[:2]] = a.view(np.uint32)[:, None]
        put(k, left, "a", words)
    hand_over(k)
    kind, code = KINDS[dtype]
    bits = instruction_descriptor(rows, N, {float16: 0, float32: 1, int32: 2}[result], code, code)
    with k.when((k.thread == 0) & (k.rank == 0)):
        for _ in range(2):
            k.do(m.Tcgen05Mma, kind, base, left, right, bits, True, a_in_tmem, pair)
        k.do(m.Tcgen05Commit, done, pair, 3 if pair else None)
    k.do(m.MbarrierWait, done, 0)
    k.do(m.Fence, "tcgen05.after_thread_sync")
    out = get(k, base, N * result.itemsize // 4, packed=result is float16)
    finish(k, base, 64)
    k.run()
    expected = np.zeros((blocks, 128, N))
    expected[where] = 2 * a.astype(np.float64) @ b.astype(np.float64).T
    np.testing.assert_array_equal(out.view(numpy_type(result)), expected)


@pytest.mark.parametrize(
    ("shape", "thread", "cells"),
    [
        ("32x32b", 5, [(5, 0), (5, 1), (5, 2), (5, 3)]),
        ("16x256b", 31, [(7, 6), (7, 7), (15, 6), (15, 7)]),
    ],
)
def test_the_shapes_of_a_load(shape, thread, cells):
    k = Builder("sm_100a", 128)
    base, words = allocate_tensor_memory(k, 32), np.arange(128 * 8, dtype=np.uint32).reshape(1, 128, 8)
    put(k, base, "words", words)
    out = get(k, base, 4, shape)
    finish(k, base, 32)
    k.run()
    assert out[0, 64 + thread].tolist() == [words[0, 64 + lane, column] for lane, column in cells]


def test_an_unpacking_store_gives_each_half_a_column():
    k = Builder("sm_100a", 128)
    base, file = allocate_tensor_memory(k, 32), k.registers("halves", 1, uint32)
    file[0] = k.thread * 0x10001 + 0x10000
    k.do(m.TmemStore, "32x32b", base + k.warp * (32 << 16), file[:], True)
    k.do(m.TmemWait, "st")
    out = get(k, base, 2)
    finish(k, base, 32)
    k.run()
    np.testing.assert_array_equal(out[0] & 0xFFFF, np.arange(128)[:, None] + [0, 1])


@pytest.mark.parametrize(
    ("steps", "pattern"),
    [
        ("wait before sync after", None),
        ("before sync after", "race on tensor memory(?s:.*)wait for the store"),
        ("before wait sync after", "missing tcgen05 fence(?s:.*)before_thread_sync"),
        ("wait before after sync", "missing tcgen05 fence(?s:.*)after_thread_sync"),
    ],
)
def test_handing_lanes_to_another_warp(steps, pattern):
    k = Builder("sm_100a", 160)
    base, file = allocate_tensor_memory(k, 32), k.registers("file", 2, uint32)
    file.fill(1)
    with k.when(k.warp == 0):
        k.do(m.TmemStore, "32x32b", base, file[:])
    for step in steps.split():
        if step in ("before", "after"):
            k.do(m.Fence, f"tcgen05.{step}_thread_sync")
        else:
            k.do(m.TmemWait, "st") if step == "wait" else k.sync()
    with k.when(k.warp == 4):
        k.do(m.TmemLoad, "32x32b", file[:], base)
        k.do(m.TmemWait, "ld")
    finish(k, base, 32)
    check_hazard(k, pattern, RaceError, pattern)


@pytest.mark.parametrize(
    ("steps", "error", "pattern"),
    [
        ("alloc:256 alloc:128 free:128 alloc:128 free:128", SimulationError, "leak: .* 256 columns"),
        ("alloc:512 free:512 alloc:32 store:30 free:32", None, None),
        ("alloc:512 alloc:32", DeadlockError, "for 32 free columns"),
        ("alloc:48", SimulationError, "48 columns"),
        ("alloc:32 alloc:64", SimulationError, "no more than any earlier"),
        ("relinquish:0 alloc:32", SimulationError, "relinquished"),
        ("alloc:64 free:32", SimulationError, "freed, but not allocated"),
        ("alloc:32 store:31", SimulationError, "out of bounds"),
        ("alloc:32 free:32 store:0", SimulationError, "out of bounds"),
        ("alloc:32 store:0 free:32 alloc:32 load:0", SimulationError, "uninitialised read"),
        ("alloc:32 pair:32", SimulationError, "cannot mix"),
    ],
)
def test_allocation(steps, error, pattern):
    k = Builder("sm_100a")
    slot, file = k.shared("slot", 4), k.registers("file", 2, uint32)
    file.fill(0)
    actions = {
        "alloc": lambda count: k.do(m.TmemAllocate, slot, count, False),
        "pair": lambda count: k.do(m.TmemAllocate, slot, count, True),
        "relinquish": lambda _: k.do(m.TmemRelinquish, False),
        "free": lambda count: k.do(m.TmemFree, k.load("shared", slot), count, False),
        "store": lambda column: k.do(m.TmemStore, "32x32b", k.load("shared", slot) + column, file[:]),
        "load": lambda column: k.do(m.TmemLoad, "32x32b", file[:], k.load("shared", slot) + column),
    }
    for name, number in (step.split(":") for step in steps.split()):
        actions[name](int(number))
        k.do(m.TmemWait, "st")
    check_hazard(k, pattern, error, pattern, seeds=1)
