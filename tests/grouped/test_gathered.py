"""The products inside `gs.moe` on Hopper: gathered rows, halves of `b`, and outputs side by side."""

from itertools import pairwise

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff.running import run, run_outputs
from gemmsmith.call.call import Call, Options, argument_name
from gemmsmith.core.formula import Outputs
from gemmsmith.dispatch.ranking import Pin
from gemmsmith.epilogue.tracing import trace
from support.paths import on_paths
from support.products import assert_exact, poisoned

# A group that ends in each half of a tile, an empty one, and rows in no group.
ENDS, ROWS, DEPTH, WIDTH = np.array([70, 70, 201], np.int32), 204, 72, 136
GROUPS = np.searchsorted(ENDS, np.arange(ROWS), side="right")
SHARED = {"block_m": 128, "teams": 2, "block_k": 64, "stages": 2, "swap": False, "parts": 1}
TILINGS = {
    "deferred": {"block_n": 256, "defer": True},
    "pair": {"block_n": 256, "defer": True, "cluster_m": 2},
    "ping-pong": {"block_n": 128, "ping_pong": True},
}
pytestmark = [on_paths("sm_90a", "card-tile"), pytest.mark.sweep, pytest.mark.parametrize("tiling", TILINGS)]


def signs(seed, *shape):
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float16)


def gathered(width, ends=ENDS):
    """The stored rows, of which none but those of the groups is a number; the picks; and what they give."""
    stored, picks = (
        signs(0, 50, width),
        np.random.default_rng(1).integers(1, 50, ends[-1] + 3).astype(np.int32),
    )
    stored[0], picks[ends[-1] :] = np.nan, 0
    return stored, picks, np.where(picks[:, None] > 0, stored[picks], 0).astype(float)


def by_groups(rows, weights):
    return np.einsum("mk,mkn->mn", rows, weights[GROUPS % len(ENDS)].astype(float))


def call_of(path, tiling, kind, terms, **more):
    if path.machine.target != "sm_90a":
        pytest.skip("only Hopper gathers as it loads")
    knobs = {"ping_pong": False, "defer": False, "cluster_m": 1, "cluster_n": 1} | SHARED | TILINGS[tiling]
    if "b_rows" in terms:
        knobs |= {"cluster_m": 1, "cluster_n": knobs["cluster_m"]}
    arrays = {name: path.put(x) for name, x in {"ends": ENDS, **terms}.items()}
    call = Call(kind, arrays | {"alpha": 1}, {}, Options("full"), pin=Pin("gather", tuple(knobs.items())))
    return call._replace(**more)


def outputs_of(path, call, *layouts):
    outs = tuple(path.put(poisoned(*layout)) for layout in layouts)
    return map(path.machine.get, run_outputs(call._replace(out_dtype=(None,) * len(outs)), outs))


def test_halves_of_b(path, tiling):
    (x, picks, rows), w = gathered(DEPTH), signs(2, len(ENDS), 2 * WIDTH, DEPTH)
    outputs = trace(lambda gate, up: (gate * up, gate, up), 1, takes_outputs=True)
    call = call_of(
        path, tiling, "ragged_matmul", {"a": x, "b": w, "a_rows": picks}, marks={"b": Marks(None, True)}
    )
    call = call._replace(function=outputs._replace(may_round=True, has_halves=True))
    gate, up = np.split(by_groups(rows, w.mT), 2, axis=1)
    found = outputs_of(path, call, *[(gate.shape, np.float16)] * 3)
    for ours, wanted in zip(found, (gate * up, gate, up), strict=True):
        assert_exact(ours, wanted)


def test_outputs_side_by_side_and_a_sum(path, tiling):
    (x, picks, rows), w = gathered(DEPTH), signs(2, len(ENDS), DEPTH, WIDTH)
    gate, up, weight = given = (
        signs(3, ROWS, WIDTH),
        signs(4, ROWS, WIDTH),
        signs(5, ROWS, 1).astype(np.float32),
    )

    def several(z, gate, up, weight):
        return z * up, z * gate + 1, gate * weight, gs.ops.reduce_sum(z * gate * up + 1, -1)

    right, *parts = trace(several, 3, takes_outputs=True).parts
    terms = {"a": x, "b": w, "a_rows": picks} | {
        argument_name(place): each for place, each in enumerate(given)
    }
    outputs = Outputs(4, tuple(parts), may_round=True, beside=right.function)
    call = call_of(path, tiling, "ragged_matmul", terms, function=outputs)
    z, is_inside = by_groups(rows, w), GROUPS[:, None] < len(ENDS)
    both, third, sums = outputs_of(
        path, call, ((ROWS, 2 * WIDTH), np.float16), (z.shape, np.float16), ((ROWS,), np.float32)
    )
    assert_exact(both, np.hstack([z * gate + 1, z * up]) * is_inside)
    assert_exact(third, gate * weight * is_inside)
    assert_exact(sums, ((z * gate * up + 1) * is_inside).sum(1))


def test_rows_along_a_ragged_k(path, tiling):
    """The last group has more K tiles than one look-up serves."""
    side, ends = "a" if tiling == "ping-pong" else "b", np.array([30, 30, 590], np.int32)
    (x, picks, rows), other = gathered(WIDTH, ends), signs(6, ends[-1] + 3, DEPTH)
    terms = {"a": other, "b": other, "ends": ends} | {side: x, f"{side}_rows": picks}
    found = path.machine.get(run(call_of(path, tiling, "ragged_outer", terms)))
    wanted = np.stack([rows[start:stop].T @ other[start:stop] for start, stop in pairwise([0, *ends])])
    assert_exact(found, wanted if side == "a" else wanted.mT)
