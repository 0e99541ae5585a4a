"""Fits a sparse Gaussian process in float64, and times the fit beside PyTorch's own operations.

    python examples/gaussian_process.py [--device cuda --samples 131072 --inducing 4096]

The model is Titsias's, with inducing points (2009). The data are noisy values of Friedman's first test
function (1991). Nearly all the work is in two products: the kernel matrix, whose exponential is an epilogue,
and its Gram matrix, of which only half is computed.
"""

import argparse
import time

import torch

import gemmsmith as gs

NOISE, LENGTH, VARIANCE, JITTER = 0.5, 1.0, 100.0, 1e-6


def friedman(x: torch.Tensor) -> torch.Tensor:
    a, b, c, d, e = x.T
    return 10 * torch.sin(torch.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


class Gemmsmith:
    gram = staticmethod(gs.gram)

    @staticmethod
    def kernel(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        def gaussian(dot, x_norm, y_norm):
            return VARIANCE * gs.ops.exp((dot - x_norm - y_norm) / LENGTH**2)

        norms = x.square().sum(1, keepdim=True) / 2, y.square().sum(1) / 2
        return gs.matmul(x, y.T, epilogue=gaussian, epilogue_args=norms)


class PyTorch:
    @staticmethod
    def gram(k: torch.Tensor, c: torch.Tensor, beta: float) -> torch.Tensor:
        return torch.addmm(c, k, k.T, beta=beta)

    @staticmethod
    def kernel(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        k = (x @ y.T).sub_(x.square().sum(1, keepdim=True) / 2).sub_(y.square().sum(1) / 2)
        return k.div_(LENGTH**2).exp_().mul_(VARIANCE)


def fit(library, x: torch.Tensor, y: torch.Tensor, inducing: torch.Tensor) -> torch.Tensor:
    """The weights of the inducing points in the posterior mean."""
    cross, prior = library.kernel(inducing, x), library.kernel(inducing, inducing)
    prior.diagonal().add_(JITTER * len(x))
    factor = torch.linalg.cholesky(library.gram(cross, prior, beta=NOISE**2))
    return torch.cholesky_solve((cross @ y)[:, None], factor)[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits a sparse Gaussian process.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=16384)
    parser.add_argument("--inducing", type=int, default=1024)
    given = parser.parse_args()

    torch.manual_seed(0)
    x, unseen = (torch.rand(n, 5, dtype=torch.float64, device=given.device) for n in (given.samples, 1000))
    y, inducing = friedman(x) + NOISE * torch.randn_like(x[:, 0]), x[: given.inducing]
    for name, library in (("gemmsmith", Gemmsmith), ("PyTorch", PyTorch)):
        times = []
        # The first fit compiles.
        for _ in range(3):
            start = time.perf_counter()
            weights = fit(library, x, y, inducing)
            weights.sum().item()
            times.append(time.perf_counter() - start)
        error = (library.kernel(unseen, inducing) @ weights - friedman(unseen)).square().mean().sqrt()
        print(f"{name}: {min(times) * 1e3:.1f} ms, error {error:.4f} on unseen points, with noise of {NOISE}")


if __name__ == "__main__":
    main()
