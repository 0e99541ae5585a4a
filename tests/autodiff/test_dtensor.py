"""Sharded products, on two local processes."""

import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo and fork"
)
def test_rows_columns_k_and_batch_need_no_messages_and_give_exact_gradients(tmp_path):
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "support.two_ranks", str(tmp_path / "meeting")]
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=200
    )
    if torch.__version__ < "2.9":
        assert process.returncode and "a product of DTensors needs PyTorch 2.9" in process.stderr
        return
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("gram") == 2
