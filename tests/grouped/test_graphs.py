"""Grouped and ragged products inside a CUDA graph, where any wait for the device would be an error."""

import pytest

import gemmsmith as gs

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_a_graph_follows_the_ends(torch):
    x, w = torch.ones(32, 16, device="cuda").half(), torch.ones(4, 16, 16, device="cuda").half()
    ends, graph = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, weights = gs.ragged_matmul(x, w, ends), gs.ragged_outer(x, x, ends)
    for sizes in ([16, 0, 16, 0], [0, 3, 1, 7]):
        ends.copy_(torch.tensor(sizes).cumsum(0))
        graph.replay()
        assert rows[:, 0].tolist() == [16] * sum(sizes) + [0] * (32 - sum(sizes))
        assert weights[:, 0, 0].tolist() == sizes


def test_the_card_sees_one_launch_for_a_list(torch):
    a = [torch.ones(m, 72, device="cuda").half() for m in range(8, 400, 8)]
    b = [x.T if place % 2 else x.T.contiguous() for place, x in enumerate(a)]
    gs.grouped_matmul(a, b)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        gs.grouped_matmul(a, b)
        torch.cuda.synchronize()
    assert [event.count for event in profile.key_averages() if event.device_time_total] == [1]


def test_a_graph_keeps_its_own_list(torch):
    a, graph = [torch.ones(8, 8 * k, device="cuda").half() for k in (1, 2, 3)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gs.grouped_matmul(a, [x.T for x in a], alpha=[2, 3, 4])
    others = [torch.zeros_like(x) for x in a]
    gs.grouped_matmul(others, [x.T for x in others], alpha=[5, 6, 7])
    a[0].fill_(2)
    graph.replay()
    assert [result.unique().tolist() for result in results] == [[64], [48], [96]]
