"""PyTorch helpers. `gs.matmul` needs none of them to work with autograd or `torch.compile`."""

from gemmsmith.torch.models import accelerate, from_pretrained, restore
from gemmsmith.torch.quantized import Linear
from gemmsmith.torch.reports import report

__all__ = ["Linear", "accelerate", "from_pretrained", "report", "restore"]
