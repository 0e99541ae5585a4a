"""Which launches each target allows."""

from __future__ import annotations

import math

from gemmsmith.core.errors import SimulationError
from gemmsmith.core.targets import Target
from gemmsmith.ir.signature import Signature

# In one launch. More would take the simulator many minutes.
MOST_THREADS = 1 << 24


def check_launch(signature: Signature, grid: list[int], target: Target) -> None:
    cluster, shared = signature.cluster, signature.launch_shared_bytes
    most_blocks = 8 if target.has_tma else 1
    grid_fits = min(grid) >= 0 and grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16
    clusters_divide = all(blocks % side == 0 for blocks, side in zip(grid, cluster, strict=True))
    rules = {
        f"{signature.threads} threads, not 1 to 1024": 1 <= signature.threads <= 1024,
        f"{shared} bytes of shared memory, more than {target.shared_limit}": shared <= target.shared_limit,
        f"a cluster of {cluster}, more than {most_blocks} blocks": 1 <= math.prod(cluster) <= most_blocks,
        f"a grid of {grid}, which is too large": grid_fits,
        f"a grid of {grid}, which clusters of {cluster} do not divide": clusters_divide,
    }
    for problem, holds in rules.items():
        if not holds:
            raise SimulationError(
                f"invalid launch: `{signature.name}` on {target.name} asks for {problem}",
                remedy="change the kernel's blocks, `threads`, `cluster_dims` or tiles to fit",
            )
    if (threads := math.prod(grid) * signature.threads) > MOST_THREADS:
        raise SimulationError(
            f"`{signature.name}` starts {threads} threads, and the simulator's limit is {MOST_THREADS}",
            remedy="simulate a smaller problem",
        )
