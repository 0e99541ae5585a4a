"""The expert layer's row, at a tiny size on the CPU."""

import pytest

torch = pytest.importorskip("torch")

from gemmsmith.bench.rows import experts, models  # noqa: E402


def test_the_peer_computes_the_same_layer():
    torch.manual_seed(0)
    layers = {"ours": experts.moe, "PyTorch": experts.plain_moe}
    found = models.compare_layers(layers, experts.arguments(24, 32, 16, 4, 2), 2e-2, seconds=0)
    assert found.error is None and found.peers.keys() == {"PyTorch"}
