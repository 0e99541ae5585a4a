"""PyTorch helpers. `gs.matmul` needs none of them to work with autograd or `torch.compile`."""

from typing import TYPE_CHECKING, Any

from gemmsmith.torch.models import accelerate, from_pretrained, restore
from gemmsmith.torch.quantized import Linear
from gemmsmith.torch.reports import report

if TYPE_CHECKING:
    from gemmsmith.torch.kernels import as_op

__all__ = ["Linear", "accelerate", "as_op", "from_pretrained", "report", "restore"]


def __getattr__(name: str) -> Any:
    """`as_op` imports our compiler and PyTorch's, which take seconds."""
    if name != "as_op":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gemmsmith.torch.kernels import as_op

    return as_op
