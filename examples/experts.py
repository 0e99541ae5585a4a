"""A mixture-of-experts layer with its router, forward and backward, timed beside plain PyTorch.

    python examples/experts.py [--device cuda] [--tokens 16384] [--experts 64] [--width 2048] [--hidden 1024]

A router picks a few gated MLPs for each token. `gs.moe` does the rest, and never waits for the device. Plain
PyTorch loops over the experts, and must bring the size of each one's share to the host.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch

import gemmsmith as gs


def plain_moe(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    y = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        token, choice = torch.where(ids == expert)
        gate, up = (x[token] @ first.T).chunk(2, dim=-1)
        y.index_add_(
            0, token, (torch.nn.functional.silu(gate) * up) @ second.T * weights[token, choice, None]
        )
    return y


class Experts(torch.nn.Module):
    def __init__(self, experts: int, width: int, hidden: int, chosen: int) -> None:
        super().__init__()
        shapes = (experts, width), (experts, 2 * hidden, width), (experts, width, hidden)
        self.router, self.gate_up, self.down = (
            torch.nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5) for shape in shapes
        )
        self.chosen = chosen

    def forward(self, x: torch.Tensor, moe: Callable[..., torch.Tensor] = gs.moe) -> torch.Tensor:
        # Close scores would choose other experts in each type, so they are made in float64.
        scores, ids = (x.double() @ self.router.double().T).topk(self.chosen)
        return moe(x, self.gate_up, self.down, ids, scores.softmax(-1).to(x.dtype))


def step(layer: Experts, moe: Callable[..., torch.Tensor], x: torch.Tensor) -> list[torch.Tensor]:
    """The result, and the gradients of `x`, the router and the experts."""
    y = layer(x, moe)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], x.detach())]


def milliseconds(layer: Experts, moe: Callable[..., torch.Tensor], x: torch.Tensor) -> float:
    """The median of several steps, each of which ends by reading an element."""
    times = []
    for _ in range(9):
        start = time.perf_counter()
        step(layer, moe, x)[-1][0, 0, 0].item()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a mixture-of-experts layer.")
    parser.add_argument(
        "--device", default="cpu", help="cpu, which computes in float32, or cuda, in bfloat16"
    )
    for name, default in (("tokens", 2048), ("experts", 16), ("width", 256), ("hidden", 256), ("chosen", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16

    torch.manual_seed(0)
    with torch.device(options.device):
        layer = Experts(options.experts, options.width, options.hidden, options.chosen).to(dtype)
        x = torch.randn(options.tokens, options.width, dtype=dtype, requires_grad=True)
    exact = step(copy.deepcopy(layer).double(), plain_moe, x.double())
    for name, moe in (("gemmsmith", gs.moe), ("PyTorch", plain_moe)):
        pairs = zip(step(layer, moe, x), exact, strict=True)
        error = max((found - wanted).norm() / wanted.norm() for found, wanted in pairs)
        print(f"{name}: {milliseconds(layer, moe, x):.2f} ms, relative error {error:.1e} against float64")


if __name__ == "__main__":
    main()
