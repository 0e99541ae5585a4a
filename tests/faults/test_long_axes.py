"""Axes so long that a 32-bit index or offset would wrap."""

import itertools

import pytest

import gemmsmith as gs

# The fast kernels take sizes below 2^30, and leave longer ones to the plain kernel.
FAST, PLAIN = 2**30 - 8, 2**31 + 24
# The shapes of `a` and `b`, with None for the long axis.
M, N, K = ((None, 3), (3, 2)), ((3, 2), (2, None)), ((3, None), (None, 1))
BATCH = ((None, 1, 3), (None, 3, 1))


def check(torch, device, shapes, length):
    """The operands are zero except at a few places along the long axis."""
    places = [0, length // 3 * 2 + 30, length - 25, length - 24, length - 1]

    def parts(tensor, axis):
        return [tensor.select(axis, place) for place in places]

    whole, few = [], []
    for shape in shapes:
        few.append(torch.randint(1, 4, [size or len(places) for size in shape]).half())
        whole.append(torch.zeros([size or length for size in shape], dtype=torch.half, device=device))
        if None not in shape:
            whole[-1].copy_(few[-1])
            continue
        for part, values in zip(
            parts(whole[-1], axis := shape.index(None)), few[-1].unbind(axis), strict=True
        ):
            part.copy_(values)
    expected = (few[0].double() @ few[1].double()).half().to(device)
    shape = [length if size == len(places) else size for size in expected.shape]
    out = gs.matmul(*whole, out=torch.full(shape, torch.nan, dtype=torch.half, device=device), impl="tile")
    if length not in shape:
        assert out.equal(expected)
        return
    for part, values in zip(parts(out, axis := shape.index(length)), expected.unbind(axis), strict=True):
        assert part.equal(values), (shapes, length)
        part.zero_()
    assert not any(piece.any() for piece in out.view(-1).split(1 << 28)), (shapes, length)


@pytest.mark.gpu
def test_the_far_end_of_each_axis_is_right():
    """One test, since only one of these products fits in memory at a time."""
    torch = pytest.importorskip("torch")
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free memory")
    for shapes, length in itertools.product((M, N, K, BATCH), (FAST, PLAIN)):
        check(torch, "cuda", shapes, length)
        torch.cuda.empty_cache()
