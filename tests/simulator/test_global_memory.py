"""Bounds of global memory, tensor maps, and synchronisation between blocks."""

import dataclasses
import mmap

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from gemmsmith.core.dtypes import bfloat16, float32
from gemmsmith.core.errors import DeadlockError, RaceError, SimulationError
from gemmsmith.ir import machine as m
from gemmsmith.simulator.instructions import control
from support.machine_builder import Builder, check_hazard, const, twins

VIEWS = {
    "padded": lambda base: base[1:5, 2:7],
    "transposed": lambda base: base[1:5, 2:7].T,
    "reversed": lambda base: base[6:1:-2, ::-3],
    "broadcast": lambda base: as_strided(base[2, 1:], (5, 3), (0, 8)),
    "windows": lambda base: as_strided(base[1], (4, 3), (12, 8)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_exactly_the_elements_of_a_view_are_in_bounds(view):
    base = np.arange(64, dtype=np.int32).reshape(8, 8)
    array = VIEWS[view](base)
    for element in range(64):
        k = Builder()
        source, out = k.tensor("source", array), k.output("out", 1)
        k.store("global", out[0], k.load("global", source[0, 0] + 4 * (element - int(array[0, 0]))))
        check_hazard(k, element not in array, SimulationError, "out of bounds: a read of 4 bytes", seeds=1)
        assert element not in array or out.array[0] == element


def test_rows_may_lie_more_than_two_gigabytes_apart():
    memory = np.frombuffer(mmap.mmap(-1, (1 << 32) + 128, flags=mmap.MAP_PRIVATE), np.int32)
    k = Builder()
    rows = k.tensor("rows", as_strided(memory, (3, 32), (1 << 31, 4)), written=True)
    with k.range(3) as row:
        k.store("global", rows[row, k.lane], row + k.lane)
    k.run()
    np.testing.assert_array_equal(rows.array, np.arange(3)[:, None] + np.arange(32))


@twins
def test_a_tensor_is_written_only_if_the_signature_says_so(flawed):
    k = Builder()
    out = k.tensor("out", np.zeros(32, np.int32), written=not flawed)
    k.store("global", out[k.lane], 1)
    check_hazard(k, flawed, SimulationError, "a write at byte 0 of `out`.*read-only")
    assert out.array.sum() == (0 if flawed else 32)


@twins
def test_a_predicate_keeps_a_load_in_bounds(flawed):
    k = Builder()
    source, out = k.tensor("source", np.ones(20, np.int32)), k.output("out", 32)
    k.store("global", out[k.lane], k.load("global", source[k.lane], predicate=k.lane < 20 + flawed))
    check_hazard(k, flawed, SimulationError, "out of bounds: a read of 4 bytes at byte 80 of `source`")
    assert flawed or out.array.tolist() == [1] * 20 + [0] * 12


@twins
def test_a_vector_is_aligned(flawed):
    k = Builder()
    k.load("global", k.tensor("source", np.ones(8, np.int32))[2 if flawed else 4], count=4)
    check_hazard(k, flawed, SimulationError, "misaligned access: 16 bytes at byte 8 of `source`")


@twins
def test_an_output_may_alias_an_input_element_for_element(flawed):
    k, array = Builder(blocks=2), np.arange(64, dtype=np.int32)
    source, out = k.tensor("source", array), k.tensor("out", array, written=True)
    index = k.block * 32 + k.lane
    k.store("global", out[index], k.load("global", source[63 - index if flawed else index]) * 2 + 1)
    check_hazard(k, flawed, RaceError, "race on `source` or `out`")
    assert flawed or array.tolist() == list(range(1, 128, 2))


def test_blocks_race_even_if_they_never_run_together():
    k = Builder(blocks=3)
    k.store("global", k.output("out", 32)[k.lane], k.block)
    with pytest.raises(RaceError, match=r"block \(1, 0, 0\) writes.*block \(0, 0, 0\)"):
        k.run(resident_blocks=1)


@pytest.mark.parametrize(
    ("steps", "flawed"),
    [
        ("sync acq_rel sync", False),
        ("sync fence relaxed fence sync", False),
        ("fence sync relaxed sync fence", False),
        ("sync release fence sync", False),
        ("sync relaxed sync", True),
        ("sync release sync", True),
        ("sync acquire sync", True),
        ("fence relaxed fence sync", True),
        ("acq_rel sync", True),
    ],
)
def test_the_last_block_to_count_sums_the_others_work(steps, flawed):
    k = Builder(threads=64, blocks=5)
    parts, out = k.output("parts", (5, 64)), k.output("out", 64)
    counter, ticket = k.tensor("counter", np.zeros(1, np.int32), written=True), k.shared("ticket", 4)
    k.store("global", parts[k.block, k.thread], k.block + k.thread)
    for step in steps.split():
        if step in ("sync", "fence"):
            k.sync() if step == "sync" else k.do(m.Fence, "gpu")
        else:
            with k.when(k.thread == 0):
                k.store("shared", ticket, k.atomic(counter[0], 1, step))
    with k.when(k.load("shared", ticket) == 4):
        k.store("global", out[k.thread], sum(k.load("global", parts[block, k.thread]) for block in range(5)))
        with k.when(k.thread == 0):
            k.store("global", counter[0], 0)
    check_hazard(k, flawed, RaceError, "race on `parts`")
    assert flawed or (out.array.tolist() == list(range(10, 330, 5)) and counter.array[0] == 0)


def relay(direction, order="acquire", patient=False):
    """Each block waits for its neighbour's flag, and adds one to its neighbour's value."""
    k = Builder(blocks=6)
    values, flags = k.output("values", 6), k.tensor("flags", np.zeros(6, np.int32), written=True)
    neighbour, value, polls = (
        k.block + direction,
        k.registers("value", 1, values.dtype),
        k.registers("polls", 1),
    )
    value[0], polls[0] = 0, 0
    with k.when(k.lane == 0):
        with k.when((neighbour >= 0) & (neighbour < 6)):
            with k.forever():
                if patient:
                    polls[0] = polls[0] + 1.0
                with k.when(k.load("global", flags[neighbour], order=order) == 1):
                    k.do(m.Break)
            value[0] = k.load("global", values[neighbour])
        k.store("global", values[k.block], value[0] + 1)
        k.store("global", flags[k.block], 1, order="release")
    return k


@twins
def test_a_spin_acquires_what_the_flag_released(flawed):
    k = relay(-1, "relaxed" if flawed else "acquire")
    check_hazard(k, flawed, RaceError, "race on `values`")
    assert flawed or k.tensors["values"].array.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_spin_on_a_later_block_needs_it_to_be_resident():
    k = relay(1)
    with pytest.raises(DeadlockError, match="in a loop, for memory that nothing will change"):
        k.run(resident_blocks=5)
    k.run(resident_blocks=6)
    assert k.tensors["values"].array.tolist() == [6, 5, 4, 3, 2, 1]


def test_a_loop_that_keeps_changing_ends_at_the_limit(monkeypatch):
    monkeypatch.setattr(control, "ITERATION_LIMIT", 100)
    with pytest.raises(DeadlockError, match="round this loop 100 times"):
        relay(1, patient=True).run(resident_blocks=2)


def test_atomics_combine_every_lane_of_every_block():
    k = Builder(blocks=3)
    sums = k.tensor("sums", np.zeros(2, ml_dtypes.bfloat16), written=True)
    largest, tickets = k.tensor("largest", np.zeros(1, np.float32), written=True), k.output("tickets", 96)
    counter = k.tensor("counter", np.zeros(1, np.int32), written=True)
    k.do(m.Atomic, "global", "add", sums[k.lane % 2], const(1, bfloat16))
    k.do(m.Atomic, "global", "max", largest[0], (k.lane * k.block).to(float32))
    k.store("global", tickets[k.block * 32 + k.lane], k.atomic(counter[0], 1))
    k.run()
    assert sums.array.tolist() == [48, 48]
    assert largest.array[0] == 62
    assert sorted(tickets.array) == list(range(96))


def test_a_global_float32_atomic_flushes_subnormals():
    k = Builder()
    sums = k.tensor("sums", np.zeros(32, np.float32), written=True)
    k.do(m.Atomic, "global", "add", sums[k.lane], k.lane.to(float32) * 2.0**-128)
    k.run()
    assert sums.array.tolist() == [lane * 2.0**-128 * (lane >= 4) for lane in range(32)]


def test_a_kernel_that_may_start_early_waits_for_its_predecessor():
    def run(action):
        k = Builder(threads=64)
        with k.when(k.warp == 0):
            k.do(m.GridDependency, action)
        k.sync()
        k.load("global", k.tensor("source", np.zeros(1, np.int32))[0])
        signature = dataclasses.replace(k.kernel().signature, dependent_launch=True)
        k.run(kernel=dataclasses.replace(k.kernel(), signature=signature))

    run("wait")
    with pytest.raises(RaceError, match="race with the previous kernel"):
        run("launch_dependents")


def tma_store(array, box, corner, swizzle=0, offset=0, wait="cp.async.bulk"):
    k = Builder()
    out, tile = k.tensor("out", array, written=True), k.shared("tile", 2048)
    with k.range(2048, start=4 * k.lane, step=128) as byte:
        k.store("shared", tile + byte, 7)
    k.do(m.Fence, "proxy.async")
    with k.elected():
        k.do(m.TmaStore, tile + offset, k.tensor_map(out, box, swizzle), corner[::-1])
        k.do(m.CommitGroup, "cp.async.bulk")
        k.do(m.WaitGroup, wait, 0)
    return k


@pytest.mark.parametrize(
    ("view", "options", "pattern"),
    [
        (np.s_[:, :12], {}, None),
        (np.s_[:, :13], {}, "overwrites 12 bytes past the end of each row of `out`"),
        (np.s_[:, :13], {"box": (4, 8)}, None),
        (np.s_[:, 1:], {}, "invalid tensor map.*an address that is a multiple of 16"),
        (np.s_[::-1], {}, "invalid tensor map.*strides"),
        (np.s_[:], {"box": (4, 6)}, "invalid tensor map.*multiple of 16 bytes"),
        (np.s_[:], {"box": (257, 4)}, "invalid tensor map.*from 1 to 256"),
        (np.s_[:], {"swizzle": 32}, "invalid tensor map.*as wide as the swizzle"),
        (np.s_[:], {"swizzle": 64, "offset": 256}, "misaligned access.*multiple of 512"),
        (np.s_[:], {"corner": (0, 2)}, "misaligned access.*starts at element 2"),
        (np.s_[:], {"corner": (-1, 0)}, "out of bounds: a TMA store"),
    ],
)
def test_the_rules_of_a_tma_store(view, options, pattern):
    base, options = np.zeros((3, 32), np.int32), {"box": (4, 16), "corner": (0, 0)} | options
    check_hazard(tma_store(base[view], **options), pattern, SimulationError, pattern, seeds=1)
    written = 0 if pattern else min(options["box"][1], base[view].shape[1])
    assert base.tolist() == [[7] * written + [0] * (32 - written)] * 3


@twins
def test_a_tma_store_is_read_back_only_after_a_full_wait(flawed):
    k = tma_store(np.zeros((3, 32), np.int32), (4, 16), (0, 0), wait="cp.async.bulk" + ".read" * flawed)
    k.sync()
    k.load("global", k.tensors["out"][0, k.lane])
    check_hazard(k, flawed, RaceError, "race on `out`(?s:.*)by a TMA store")


def test_tma_does_not_load_what_threads_of_the_same_kernel_wrote():
    k = Builder()
    staging, tile, landed = k.output("staging", 32), k.shared("tile", 128), k.barriers("landed", 1)
    k.store("global", staging[k.lane], k.lane)
    k.do(m.Fence, "proxy.async")
    with k.elected():
        k.do(m.MbarrierArrive, landed, 128)
        k.do(m.TmaLoad, tile, k.tensor_map(staging, (32,)), (0,), landed)
    k.do(m.MbarrierWait, landed, 0)
    check_hazard(k, True, RaceError, "missing proxy fence on `staging`")
