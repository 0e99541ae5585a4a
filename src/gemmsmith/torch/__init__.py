"""PyTorch helpers. `gs.matmul` needs none of them to work with autograd or `torch.compile`."""

from gemmsmith.api.accelerate import accelerate

__all__ = ["accelerate"]
