"""Transforms two-electron integrals from atomic to molecular orbitals, and times that beside `torch.einsum`.

    python examples/integral_transformation.py [--device cuda --atoms 128 --dtype float32]

The molecule is a chain of hydrogen atoms with one Gaussian orbital on each, whose integrals have closed forms
(Szabo and Ostlund, Modern Quantum Chemistry, appendix A). The orbitals are those of the core Hamiltonian.
"""

import argparse
import math
import time

import torch

import gemmsmith as gs

# In atomic units: the best single Gaussian for hydrogen, and the distance between neighbours.
EXPONENT, SPACING = 8 / (9 * math.pi), 2.8
SUBSCRIPTS = "pqrs,pi,qj,rk,sl->ijkl"


def boys(t: torch.Tensor) -> torch.Tensor:
    root = t.sqrt().clamp_(min=1e-12)
    return torch.erf(root).div_(root).mul_(math.sqrt(math.pi) / 2)


def molecule(atoms: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The integrals (pq|rs), and the coefficients of the orthonormal molecular orbitals."""
    z = SPACING * torch.arange(atoms, dtype=torch.float64, device=device)
    apart, middle = (z[:, None] - z).square(), (z[:, None] + z) / 2
    overlap = torch.exp(-EXPONENT / 2 * apart)
    kinetic = EXPONENT / 2 * (3 - EXPONENT * apart) * overlap
    attraction = boys(2 * EXPONENT * (middle[..., None] - z).square()).sum(-1)
    core = kinetic - 2 * math.sqrt(2 * EXPONENT / math.pi) * overlap * attraction
    values, vectors = torch.linalg.eigh(overlap)
    orthonormal = vectors / values.sqrt()
    orbitals = orthonormal @ torch.linalg.eigh(orthonormal.T @ core @ orthonormal)[1]
    repulsion = boys((middle[..., None, None] - middle).square_().mul_(EXPONENT))
    repulsion.mul_(overlap[..., None, None]).mul_(2 * math.sqrt(EXPONENT / math.pi) * overlap)
    return repulsion, orbitals


def main() -> None:
    parser = argparse.ArgumentParser(description="Transforms two-electron integrals to molecular orbitals.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--atoms", type=int, default=48)
    parser.add_argument("--dtype", default="float64", choices=("float32", "float64"))
    given = parser.parse_args()

    integrals, orbitals = molecule(given.atoms, given.device)
    # The Coulomb energy of the occupied orbitals needs only their density, which checks the transformation.
    occupied = given.atoms // 2
    density = (orbitals[:, :occupied] @ orbitals[:, :occupied].T).flatten()
    wanted = 2 * density @ integrals.view(len(density), -1) @ density
    integrals, orbitals = (x.to(getattr(torch, given.dtype)) for x in (integrals, orbitals))
    for name, einsum in (("gemmsmith", gs.einsum), ("PyTorch", torch.einsum)):
        times = []
        # The first call compiles.
        for _ in range(3):
            start = time.perf_counter()
            transformed = einsum(SUBSCRIPTS, integrals, *[orbitals] * 4)
            transformed[0, 0, 0, 0].item()
            times.append(time.perf_counter() - start)
        energy = 2 * transformed.diagonal(0, 0, 1).diagonal(0, 0, 1)[:occupied, :occupied].double().sum()
        error = abs(energy / wanted - 1)
        print(f"{name}: {min(times) * 1e3:.1f} ms, Coulomb energy {energy:.6f} hartree, error {error:.1e}")


if __name__ == "__main__":
    main()
