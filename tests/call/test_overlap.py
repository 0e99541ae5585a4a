"""Finding arrays that share memory, and writing a result that overlaps an input."""

import itertools
import sys

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.arrays.numpy import NUMPY
from gemmsmith.call.overlap import mapped_twice, overlapping_pair


def test_a_pair_is_found_just_when_there_is_one():
    rng, whole, outcomes = np.random.default_rng(0), np.zeros((6, 14, 14), np.float32), set()

    def cut(size):
        start, step = rng.integers(size), rng.integers(1, 4)
        return slice(start, start + rng.integers(1, 6), step)

    for _ in range(400):
        shapes = [whole, whole[::-1, :, ::-1], whole.reshape(-1)[5:1097].reshape(6, 13, 14), whole.view("i2")]
        arrays = [(x := shapes[rng.integers(4)])[tuple(map(cut, x.shape))].mT for _ in range(12)]
        written = int(rng.integers(13))
        pairs = itertools.combinations(range(12), 2)
        expected = [(i, j) for i, j in pairs if i < written and np.shares_memory(arrays[i], arrays[j])]
        found = overlapping_pair([NUMPY.view(x) for x in arrays], written)
        assert found in expected if expected else found is None
        outcomes.add(found is None)
    assert outcomes == {True, False}


def _calls_made_by(work):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


def _list_of(count, layout):
    """Its `a`s and its `out`s."""
    side = int(count**0.5)
    whole = np.ones((2 * side, 4 * count))
    if layout == "shared":
        return [whole[:2, :2]] * count, list(np.empty((count, 2, 2)))
    if layout == "windows":
        return [whole[:2, i : i + 2] for i in range(count)], list(np.empty((count, 2, 2)))
    if layout == "columns":
        blocks = np.split(whole[:2], 2 * count, 1)
        return blocks[::2], blocks[1::2]
    tiles = [whole[2 * i : 2 * i + 2, 2 * j : 2 * j + 2] for i in range(side) for j in range(side)]
    return [whole[:2, -2:]] * count, tiles


@pytest.mark.parametrize("layout", ["shared", "windows", "columns", "tiles"])
def test_the_work_grows_with_the_length_of_the_list(layout):
    b = np.ones((2, 2))

    def calls(count):
        a, out = _list_of(count, layout)
        found = _calls_made_by(lambda: gs.grouped_matmul(a, [b] * count, out=out))
        assert (np.array(out) == 2).all()
        return found

    # Long enough to load the generated loop for small blocks.
    calls(64)
    assert calls(400) < 4.5 * calls(100)


WRITERS = {
    "matmul": lambda a, b, out: gs.matmul(a, b, out=out),
    "plan": lambda a, b, out: gs.plan(a, b, bias=0.0, out=out)(a, b, out=out),
    "einsum": lambda a, b, out: gs.einsum("ij,jk->ik", a, b, bias=0.0, out=out),
    "outputs": lambda a, b, out: gs.matmul(a, b, epilogue=lambda x: (x,), out=(out,)),
    "list": lambda a, b, out: gs.grouped_matmul([b, a], [b, b], out=[np.empty_like(b), out]),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_two_maps_of_one_file_overlap(write, tmp_path):
    values = np.random.default_rng(0).integers(-4, 5, (3, 40, 40)).astype("f")
    values.tofile(tmp_path / "x"), values.tofile(tmp_path / "y")
    # The first call overlaps nothing, and is remembered.
    for name in "yx":
        a = np.memmap(tmp_path / name, "f", "r", offset=40 * 4, shape=(80, 40))[39:79]
        out = np.memmap(tmp_path / "x", "f", "r+", offset=40 * 40 * 4, shape=(40, 40))
        out[...] = values[1]
        write(a, values[2], out)
        assert (out == values[1].astype(float) @ values[2]).all()


def test_maps_overlap_only_where_they_share_bytes_of_one_file(tmp_path):
    def mapped(name, offset, size):
        return NUMPY.view(np.asarray(np.memmap(tmp_path / name, "u1", "r", offset, size + 1)[1:]))

    for name in "xy":
        (tmp_path / name).write_bytes(bytes(10_000))
    first = mapped("x", 5000, 100)
    found = [mapped_twice([first], [mapped("x", start, 100)]) for start in (4900, 4901, 5099, 5100)]
    assert found == [set(), {0}, {0}, set()]
    assert not mapped_twice([first], [other := mapped("y", 5000, 100)])
    (tmp_path / "y").unlink()
    assert mapped_twice([first], [other]) == {0}


def test_results_that_overlap_are_refused_although_copies_stand_in_for_them():
    a, whole = np.ones((2, 2), "f"), np.zeros((3, 2), ">f4")
    with pytest.raises(gs.ArgumentError, match=r"out\[0\] overlaps out\[1\]"):
        gs.matmul(a, a, epilogue=lambda x: (x, -x), out=(whole[:2], whole[1:]))
    assert not whole.any()
