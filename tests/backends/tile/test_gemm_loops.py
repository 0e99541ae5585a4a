"""What is peculiar to each generation's main loop, and any valid setting of the knobs."""

from __future__ import annotations

import random

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.planner.algorithm import Candidate, offer
from support import products
from support.machines import SimulatedMachine
from support.pinning import Pin, multiply
from support.planning import algorithm_for
from support.scales import powers_of_two, scaled_reference
from support.tensor_cores import check, with_knobs

on_ampere = pytest.mark.targets("sm_80")
on_hopper = pytest.mark.targets("sm_90a")
on_blackwell = pytest.mark.targets("sm_100a")
PAIR = {"block_m": 128, "cluster_m": 2}
# Odd numbers of tiles, so that some blocks of a cluster lie wholly outside the result.
UNEVEN = ((), 300, 88, 88)


@pytest.mark.sweep
@on_hopper
@pytest.mark.parametrize(
    ("down", "across", "order"),
    [(2, 1, "nt"), (1, 2, "tn"), (2, 2, "tn"), (1, 4, "nt"), (4, 1, "nn"), (3, 1, "nt"), (2, 3, "tn")],
)
def test_clusters_share_their_loads(machine, down, across, order):
    check(machine, with_knobs(cluster_m=down, cluster_n=across), UNEVEN, order + "n")


@on_hopper
@pytest.mark.parametrize(
    ("knobs", "layouts"),
    [
        ({"cluster_k": 2}, "ntnn"),
        ({"cluster_k": 3, "block_n": 8}, "ntn"),
        ({"cluster_k": 4, "block_n": 40, "swap": True, "occupancy": 2}, "ntn"),
        ({"cluster_k": 2, "cluster_m": 2, "block_n": 144, "teams": 2, "block_m": 256}, ("n", "n", "shifted")),
    ],
    ids=str,
)
def test_a_cluster_splits_k(machine, knobs, layouts):
    """Five K tiles leave uneven shares, and each cluster takes several tiles."""
    check(machine, with_knobs(**knobs), ((2,), 140, 152, 150), layouts)


@on_hopper
def test_a_cluster_adds_in_the_order_of_k(machine):
    """In float32, only that order loses the first one and keeps the second."""
    a, b = np.zeros((64, 128), np.float16), np.zeros((128, 32), np.float16)
    a[:, ::32], b[::32] = (4096, 1, -4096, 1), np.array([[4096], [1], [4096], [1]])
    assert (multiply(machine, with_knobs(cluster_k=4), a, b, out_dtype="float32") == 1).all()


@on_hopper
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_cluster_splits_a_k_of_bytes(machine, dtype):
    result = "int32" if dtype == "int8" else "float32"
    check(machine, with_knobs(cluster_k=2, block_k=64), ((), 70, 40, 330), dtype=dtype, result=result)


@on_hopper
@pytest.mark.parametrize(
    ("knobs", "options", "reason"),
    [
        ({"cluster_k": 4}, {}, "K is too short"),
        ({"cluster_k": 2}, {"batch_invariant": True}, "a row's bits"),
        ({"cluster_k": 2, "parts": 2}, {}, "the whole of one K"),
        ({"cluster_k": 2, "defer": True}, {}, "deferred"),
        ({"cluster_k": 3, "cluster_m": 3}, {}, "up to 8 blocks"),
    ],
    ids=str,
)
def test_a_cluster_refuses_what_it_cannot_split(machine, knobs, options, reason):
    a, b = np.ones((64, 96), np.float16), np.ones((96, 32), np.float16)
    with pytest.raises(gs.ArgumentError, match=reason):
        multiply(machine, with_knobs(**knobs), a, b, **options)


@on_hopper
@pytest.mark.parametrize(
    "knobs",
    [
        {"block_n": 104, "cluster_m": 2},
        {"block_n": 88, "block_m": 256, "teams": 2, "defer": True},
        {"block_n": 24, "teams": 2, "ping_pong": True},
    ],
    ids=str,
)
def test_a_transposed_product_leaves_through_tma(machine, knobs):
    check(machine, with_knobs(swap=True, **knobs), ((), 230, 296, 40), "ntnn", alpha=2, beta=-3)
    if machine.simulated:
        assert machine.instructions["stmatrix"]
        assert not machine.instructions["st.global"]


@on_hopper
@pytest.mark.parametrize(
    "knobs",
    [
        {"cluster_m": 2},
        {"swap": True, "block_n": 40, "cluster_n": 2, "defer": True},
        {"swap": True, "block_n": 16, "cluster_k": 2},
        {"parts": 2},
    ],
    ids=str,
)
def test_the_last_tile_moves_back_inside(machine, knobs):
    check(machine, with_knobs(**knobs), ((), 131, 72, 40))


@on_hopper
def test_an_update_in_place_adds_to_each_element_once(machine):
    a, b, c = np.ones((100, 32), np.float16), np.ones((32, 32), np.float16), np.ones((100, 32), np.float16)
    multiply(machine, with_knobs(), a, b, c, out=c)
    assert (c == 33).all()


@pytest.mark.targets("sm_90a", "sm_100a")
@pytest.mark.parametrize(("prefetch", "k_tiles"), [(0, 0), (2, 2), (8, 3)])
def test_the_first_k_tiles_are_prefetched(machine, prefetch, k_tiles):
    check(machine, with_knobs(prefetch=prefetch), ((), 64, 32, 88))
    if machine.simulated:
        assert machine.instructions["cp.async.bulk.prefetch.tensor"] == 2 * k_tiles


@on_hopper
@pytest.mark.parametrize(("teams", "rows"), [(3, 192), (2, 256)])
def test_teams_share_a_tile(machine, teams, rows):
    check(machine, with_knobs(teams=teams, block_m=rows), UNEVEN, "tnn" if teams == 2 else "ntn")


@on_hopper
@pytest.mark.parametrize(
    "knobs", [{"teams": 2}, {"teams": 3, "stages": 5}, {"teams": 2, "cluster_m": 2}], ids=str
)
@pytest.mark.parametrize("sizes", [((), 10, 8, 20), UNEVEN], ids=["one tile", "many"])
def test_teams_take_turns(machine, knobs, sizes):
    check(machine, with_knobs(ping_pong=True, **knobs), sizes)


@on_hopper
def test_turns_over_parts_of_unequal_length(machine):
    check(machine, with_knobs(ping_pong=True, teams=2, parts=2), ((), 150, 72, 150))


@on_hopper
@pytest.mark.parametrize("k", [16, 200], ids=["fewer steps than chunks", "more"])
@pytest.mark.parametrize("columns", [88, 85], ids=["tma", "staged"])
def test_deferred_results(machine, k, columns):
    check(machine, with_knobs(defer=True, block_n=80), ((), 300, columns, k), "ntnn", alpha=2, beta=-3)


@on_hopper
@pytest.mark.parametrize("columns", [112, 107], ids=["tma", "staged"])
@pytest.mark.parametrize(("result", "k"), [("int8", 8), ("float8_e4m3fn", 1)])
def test_deferred_results_of_one_byte(machine, columns, result, k):
    check(machine, with_knobs(defer=True, block_n=96), ((), 300, columns, k), result=result)


@on_hopper
@pytest.mark.parametrize(("rows", "loads_of_a"), [(9, 4), (48, 4), (49, 1)])
def test_a_short_tile_is_filled_up_with_rows_that_exist(machine, rows, loads_of_a):
    check(machine, with_knobs(), ((), rows, 32, 32))
    if machine.simulated:
        # One more loads B, and one stores the results.
        assert machine.instructions["cp.async.bulk.tensor"] == loads_of_a + 2


@on_blackwell
@pytest.mark.parametrize("order", ["nt", "nn", "tn", "tt"])
def test_a_pair_shares_each_product(machine, order):
    check(machine, with_knobs(**PAIR), UNEVEN, order + "n")
    if machine.simulated:
        # Two by three tiles of the pair, in three steps of two instructions.
        assert machine.instructions["tcgen05.mma"] == 2 * 3 * 3 * 2


@on_blackwell
@pytest.mark.parametrize(
    ("knobs", "layouts"),
    [
        ({"parts": 2}, "ntnn"),
        ({"swap": True}, "ntt"),
        ({"teams": 2, "block_n": 80}, ("n", "t", "shifted")),
        ({"block_n": 256, "block_k": 64}, "nnn"),
    ],
    ids=str,
)
def test_a_pair_under_other_knobs(machine, knobs, layouts):
    check(machine, with_knobs(**PAIR | knobs), ((2,), 140, 136, 72), layouts)


@on_blackwell
def test_a_pair_promotes_its_sums_under_block_scales(machine):
    """The warpgroups divide the columns at 80, and the scales at 128."""
    rng = np.random.default_rng(0)
    a, b = (products.small_integers(rng, shape, "float8_e4m3fn") for shape in ((140, 400), (400, 168)))
    scales = {"scale_a": powers_of_two(rng, (140, 4)), "scale_b": powers_of_two(rng, (4, 2))}
    pin = with_knobs(**PAIR, teams=2, block_n=160, block_k=128, stages=6)
    result = multiply(machine, pin, a, b, **scales, out_dtype="bfloat16")
    products.assert_exact(result, scaled_reference(a, b, **scales))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("target", "knobs"),
    [
        ("sm_100a", {"block_m": 128}),
        ("sm_100a", PAIR),
        ("sm_90a", {"cluster_m": 2, "cluster_n": 2}),
        ("sm_80", {}),
    ],
    ids=str,
)
def test_any_interleaving_on_one_cluster(target, knobs, seed):
    """Stages and accumulators are used many times over, and by tiles of one step too."""
    with gs.simulate(target, seed, multiprocessors=1) as simulation:
        machine = SimulatedMachine(target, simulation.instructions)
        check(machine, with_knobs(**knobs), ((), 130, 136, 72 if seed % 2 else 8))


@on_ampere
@pytest.mark.parametrize("k", [8, 200], ids=["fewer steps than stages", "more"])
def test_two_warpgroups_and_a_deep_pipeline(machine, k):
    check(machine, with_knobs(teams=2, block_m=128, stages=4), ((), 150, 104, k))


@on_ampere
def test_a_tile_narrowed_for_an_unaligned_c(machine):
    check(machine, with_knobs(block_m=128, block_n=96), ((), 130, 101, 40), ("n", "n", "n", "shifted"))


@pytest.mark.targets("sm_86", "sm_89", "sm_120")
def test_cards_with_less_shared_memory(machine):
    check(machine, Pin("gemm"), ((), 130, 136, 72))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(3))
def test_random_valid_knobs_sizes_and_layouts(machine, seed):
    pick = random.Random(f"{machine.target} {seed}").choice
    sizes = (pick([(), (), (2,)]), *(pick([pick(range(1, 160)), pick(range(8, 160, 8))]) for _ in "mnk"))
    layouts = [pick(["n", "t", "n", "t", "dense", "shifted"]) for _ in range(pick([3, 4]))]
    result = pick(["bfloat16", "float32"])

    def knobs(problem, gpu):
        gemm = algorithm_for(problem, "gemm")
        offered = (offer(gemm, problem, gpu, _random_knobs(pick)) for _ in range(10_000))
        return next(each.knobs for each in offered if isinstance(each, Candidate))

    check(machine, Pin("gemm", knobs), sizes, layouts, result=result)


def _random_knobs(pick):
    return {
        "block_m": pick([64, 128, 192]),
        "block_n": pick(range(8, 88, 8)),
        "block_k": pick([32, 64, 128]),
        **{name: pick([1, 2, 3]) for name in ("teams", "store_buffers", "parts", "band")},
        **{name: pick([1, 2]) for name in ("cluster_m", "cluster_n")},
        **{name: pick([False, True]) for name in ("ping_pong", "defer", "swap")},
        "stages": pick([2, 3, 5]),
    }
