"""The schedule and the writer that save work, on problems of several tiles, and the work that they save."""

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import Path
from support.pinning import Pin
from support.planning import idle_gpu
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    reference,
    small_integers,
)
from support.structured import factor, multiply
from support.tensor_cores import guarded, with_knobs

on_hopper = pytest.mark.targets("sm_90a")
SQUARE = {"block_m": 64, "block_n": 64, "block_k": 64, "band": 2}
_PRODUCTS = ("wgmma.mma_async", "tcgen05.mma", "mma.sync")


def forced(machine, pin, a, b, c=None, **options):
    """The result, and in the simulator the tensor-core instructions that made it."""
    before = sum(machine.instructions[name] for name in _PRODUCTS) if machine.simulated else 0
    result = multiply(Path(machine.target, machine, "tile"), a, b, c, pin=pin, **options)
    return result, machine.simulated and sum(machine.instructions[name] for name in _PRODUCTS) - before


def check(machine, pin, kinds, size, *, dtype="bfloat16", batch=(), other=72):
    """`kinds` has "lower", "upper" or None for each operand."""
    rng = np.random.default_rng(0)
    shapes = ((size if kinds[0] else other, size), (size, size if kinds[1] else other))
    a, b = (
        factor(rng, (*batch, *shape), dtype, "triangular" if uplo else "general", uplo=uplo)
        for shape, uplo in zip(shapes, kinds, strict=True)
    )
    result, instructions = forced(machine, pin, a, b)
    assert_exact(result, a.dense @ b.dense)
    return instructions


def check_gram(machine, pin, shape, *, dtype="bfloat16", result=None, layout="n"):
    rng, a = np.random.default_rng(0), factor(np.random.default_rng(1), shape, dtype, "general")
    c = small_integers(rng, (*shape[:-1], shape[-2]), dtype)
    bias = small_integers(rng, shape[-2:-1], "float32")
    out = guarded(poisoned(c.shape, result or dtype), layout)
    _, instructions = forced(machine, pin, a, None, c, beta=2, bias=bias, epilogue="relu", out=out)
    assert_exact(out, np.maximum(reference(a.dense, a.dense.mT, c, beta=2) + bias, 0))
    assert_surroundings_intact(out)
    return instructions


def test_a_triangle_skips_its_zero_tiles(machine):
    whole = check(machine, with_knobs(**SQUARE), (None, None), 192, other=64)
    # Three tiles take one, two and three steps, where the dense product's one tile takes three.
    assert check(machine, with_knobs(**SQUARE), ("lower", None), 192, other=64) == 2 * whole


def test_gram_computes_half_and_finishes_each_side_on_its_own(machine):
    instructions = check_gram(machine, with_knobs(**SQUARE), (192, 64))
    # Six tiles of nine.
    assert instructions == 6 * check(machine, with_knobs(**SQUARE), (None, None), 64, other=64)


@on_hopper
@pytest.mark.parametrize(
    "kinds",
    [
        ("upper", None),
        (None, "upper"),
        ("lower", "upper"),
        ("upper", "lower"),
    ],
    ids=str,
)
def test_either_side_and_both_may_be_triangular(machine, kinds):
    check(machine, with_knobs(**SQUARE), kinds, 200)


@on_hopper
@pytest.mark.parametrize(
    "knobs",
    [{"cluster_m": 2}, {"cluster_n": 2}, {"teams": 2, "ping_pong": True}, {"block_n": 128, "defer": True}],
    ids=str,
)
def test_the_blocks_of_a_cluster_and_their_teams_agree_on_the_steps(machine, knobs):
    check(machine, with_knobs(**SQUARE | knobs), ("lower", "lower"), 136, batch=(2,))


@pytest.mark.sweep
@on_hopper
@pytest.mark.parametrize(
    ("knobs", "size", "options"),
    [
        ({"cluster_m": 2, "block_n": 128}, 264, {}),
        ({"block_n": 96}, 200, {}),
        ({"block_m": 128, "block_n": 128, "teams": 2, "ping_pong": True}, 200, {}),
        ({"teams": 2, "ping_pong": True}, 197, {"layout": "dense"}),
        ({"block_n": 128}, 136, {"result": "float32", "layout": "t"}),
    ],
    ids=str,
)
def test_mirrors_take_every_route_out(machine, knobs, size, options):
    check_gram(machine, with_knobs(**SQUARE | knobs), (size, 24) if size > 136 else (2, size, 24), **options)


@pytest.mark.targets("sm_100a")
def test_a_pair_of_blocks_mirrors(machine):
    pair = with_knobs(**SQUARE | {"block_m": 128, "block_n": 128, "cluster_m": 2})
    check_gram(machine, pair, (264, 24))


def saves_work(plan):
    assert any("skipping" in step.note or "mirrored" in step.note for step in plan.steps)


NARROW = {"block_m": 64, "block_n": 64, "teams": 1, "parts": 1, "cluster_m": 1, "swap": False}
SPLIT_AND_SAVING = Pin("split", NARROW, saves_work)


@on_hopper
def test_split_products_skip_and_mirror(machine):
    with gs.precision("tf32x3"):
        check(machine, SPLIT_AND_SAVING, ("upper", None), 200, dtype="float32", other=8)
        check_gram(machine, SPLIT_AND_SAVING, (136, 72), dtype="float32")


@on_hopper
def test_complex_products_skip_and_mirror(machine):
    a = factor(np.random.default_rng(0), (100, 20), "complex64", "general")
    c = small_integers(np.random.default_rng(1), (100, 100), "complex64")
    with gs.precision("bf16"):
        check(machine, SPLIT_AND_SAVING, ("upper", "upper"), 136, dtype="complex64")
        assert_exact(forced(machine, SPLIT_AND_SAVING, a, None, c)[0], a.dense @ a.dense.mT.conj() + c)


def check_in_place(machine, kinds, knobs, *, turns=("", ""), uplo="lower", batch=()):
    """The side is one whole diagonal block and a ragged one."""
    rng, size = np.random.default_rng(0), 328 if machine.simulated else 1096
    shapes = [(24 if kinds[0] == "general" else size, size), (size, 24 if kinds[1] == "general" else size)]
    a, b = (
        factor(rng, (*lead, *shape), "bfloat16", kind, uplo=uplo, turn=turn, layout="padded")
        for lead, shape, kind, turn in zip((batch, ()), shapes, kinds, turns, strict=True)
    )
    result, _ = forced(machine, with_knobs("stored", **SQUARE | knobs), a, b, out_dtype="float32")
    assert_exact(result, a.dense @ b.dense)


@on_hopper
@pytest.mark.parametrize(
    ("kinds", "knobs", "options"),
    [
        (("unit", "general"), {"parts": 2}, {"turns": ("T", ""), "batch": (2,)}),
        (("triangular", "unit"), {"cluster_m": 2}, {"turns": ("", "T"), "uplo": "upper"}),
        (("symmetric", "general"), {"block_m": 128, "teams": 2, "cluster_n": 2}, {"turns": ("T", "")}),
        (("general", "hermitian"), {"swap": True}, {"uplo": "upper"}),
    ],
    ids=str,
)
def test_stored_halves_are_read_where_they_lie(machine, kinds, knobs, options):
    check_in_place(machine, kinds, knobs, **options)


@pytest.mark.targets("sm_100a")
def test_a_pair_reads_a_stored_half(machine):
    check_in_place(machine, ("general", "triangular"), {"block_m": 128, "block_n": 128, "cluster_m": 2})


def test_a_stored_half_is_chosen_only_where_it_can_be_read():
    x = np.zeros((2048, 2056), np.float16)
    with gs.simulate("sm_90a"):
        aligned, shifted = (gs.explain(gs.symmetric(x[:, n : n + 2048]), x) for n in (0, 1))
    assert "copies only the diagonal blocks of a" in aligned.candidates[0].reason
    assert "copies a with its other triangle filled in" in shifted.candidates[0].reason
    assert "stored: cannot serve: a stored half needs aligned rows" in str(shifted)


@pytest.mark.targets("sm_80", "sm_90a")
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_an_unaligned_gram_operand_is_copied_once(machine, layout):
    values = small_integers(np.random.default_rng(0), (2, 75, 43), "float16")
    a, out = machine.put(laid_out(values, layout)), machine.put(poisoned((2, 75, 75), "float32"))
    plan = gs.plan(gs.gram, a, out=out, kernel="gemm")
    assert [step.name for step in plan.steps] == ["repack", "gemm"]
    assert_exact(machine.get(plan(a, out=out)), reference(values, values.mT))


@on_hopper
@pytest.mark.parametrize(("side", "tile"), [(2304, (128, 192)), (3000, (128, 128)), (5952, (192, 192))])
def test_gram_takes_a_tile_that_fills_its_last_wave(machine, side, tile):
    with idle_gpu():
        knobs = gs.explain(gs.gram, np.empty((side, side), np.float16)).candidates[0].knobs
    assert (knobs["block_m"], knobs["block_n"]) == tile
    values = small_integers(np.random.default_rng(0), (392, 64), "float16")
    a, out = machine.put(values), machine.put(poisoned((392, 392), "float16"))
    gs.plan(gs.gram, a, out=out, kernel="gemm", knobs=knobs)(a, out=out)
    assert_exact(machine.get(out), reference(values, values.T))
