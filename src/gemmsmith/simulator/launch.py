"""The simulator's entry point: checks a launch, and runs it."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gemmsmith.core.errors import SimulationError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.location import Location
from gemmsmith.core.targets import TARGETS, Target
from gemmsmith.ir import machine
from gemmsmith.ir.evaluate import evaluate
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.signature import Signature
from gemmsmith.simulator import expressions, lanes
from gemmsmith.simulator import instructions as _instructions  # noqa: F401  It registers the models.
from gemmsmith.simulator.expressions import OUTERMOST
from gemmsmith.simulator.memory.spaces import BASE, RANK_SHIFT, GlobalMemory, GlobalTensor
from gemmsmith.simulator.memory.tensor_maps import EncodedMap
from gemmsmith.simulator.program import TranslatedKernel, translate
from gemmsmith.simulator.scheduler import Budget, Pauses, Scheduler
from gemmsmith.simulator.state import Cluster, Grid, ListEntry, Warp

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


# Runs one launch of a kernel to its end, or to its first hazard.

Index = tuple[int, int, int]


def run(
    kernel: machine.Kernel,
    arguments: Mapping[Var, int | float],
    *further_entries: Mapping[Var, int | float],
    seed: int,
    resident_blocks: int,
    instructions: Counter[str],
    by_line: dict[Location, Counter[str]] | None = None,
) -> None:
    """Runs `kernel` on host memory and adds what it issued to `instructions`, and to `by_line`.

    `resident_blocks` blocks run at once, in whole clusters, interleaved as `seed` decides.
    """
    signature, target = kernel.signature, TARGETS[kernel.signature.target]

    # Overflow and NaN are the kernel's business, as they are on a GPU.
    with np.errstate(all="ignore"):
        try:
            grid = _sizes(signature.grid, arguments)
            check_launch(signature, grid, target)
            if signature.cooperative and math.prod(grid) > resident_blocks:
                raise SimulationError(
                    f"invalid launch: `{signature.name}` waits for all of its {math.prod(grid)} blocks, "
                    f"but only {resident_blocks} run at once",
                    remedy="launch one block for each multiprocessor, or raise `min_blocks` of `T.Kernel`",
                )
            program = translate(kernel)
            if not all(grid):
                return
            entries = [arguments, *further_entries]
            memory = GlobalMemory([tensor for each in entries for tensor in _tensors(signature, each)])
            listed = [_entry(signature, each) for each in entries]
            budget = Budget(math.prod(grid) * ceildiv(signature.threads, 32))
            launch = Grid(kernel, program.layout, memory, listed, Scheduler(seed), budget)
            dispatcher = _Dispatcher(launch, program, _clusters(grid, signature.cluster))
            for _ in range(max(1, resident_blocks // math.prod(signature.cluster))):
                dispatcher.start_cluster()
            try:
                launch.scheduler.run()
            finally:
                for statement, counts in launch.issued.items():
                    instructions.update(counts)
                    if by_line is not None:
                        by_line.setdefault(statement.location, Counter()).update(counts)
        except SimulationError as error:
            error.location = error.location or kernel.location
            raise


def _sizes(exprs: Sequence[Expr], arguments: Mapping[Var, int | float], scale: int = 1) -> list[int]:
    return [int(evaluate(expr, arguments)) * scale for expr in exprs]


def _tensors(signature: Signature, arguments: Mapping[Var, int | float]) -> Iterator[GlobalTensor]:
    for tensor in signature.tensors:
        item = tensor.dtype.itemsize
        shape, strides = _sizes(tensor.shape, arguments), _sizes(tensor.strides, arguments, item)
        yield GlobalTensor(
            tensor.name, int(arguments[tensor.address]), tuple(shape), tuple(strides), item, tensor.written
        )


def _entry(signature: Signature, arguments: Mapping[Var, int | float]) -> ListEntry:
    maps = {
        each: EncodedMap(
            each,
            int(arguments[each.address]),
            _sizes(each.extents, arguments),
            _sizes(each.strides, arguments),
        )
        for each in signature.tensor_maps
    }
    return ListEntry(
        [expressions.host_constant(arguments[var], var.dtype) for var in signature.parameters], maps
    )


def _clusters(grid: list[int], shape: Index) -> Iterator[list[Index]]:
    """The blocks of each cluster by rank, with x fastest throughout."""
    members = list(itertools.product(*map(range, reversed(shape))))
    for z, y in itertools.product(range(0, grid[2], shape[2]), range(0, grid[1], shape[1])):
        for x in range(0, grid[0], shape[0]):
            yield [(x + i, y + j, z + k) for k, j, i in members]


class _Dispatcher:
    """Starts clusters in order, each when an earlier one has exited."""

    def __init__(self, launch: Grid, program: TranslatedKernel, waiting: Iterator[list[Index]]) -> None:
        self._launch, self._program, self._waiting = launch, program, waiting
        self._parameters = dict(
            zip(launch.kernel.signature.parameters, launch.entry(0).parameters, strict=True)
        )

    def start_cluster(self) -> None:
        indices = next(self._waiting, None)
        if indices is not None:
            for block in Cluster(self._launch, indices).blocks:
                for warp in block.warps:
                    self._launch.budget.start(warp)
                    self._launch.scheduler.start(warp, self._life(warp))

    def _life(self, warp: Warp) -> Pauses:
        kernel, block = self._launch.kernel, warp.block
        values = {
            **self._parameters,
            **dict(zip(kernel.block, block.index, strict=True)),
            kernel.warp: warp.number,
            kernel.lane: lanes.LANE,
            kernel.cluster_rank: block.rank,
            kernel.shared_base: BASE + (block.rank << RANK_SHIFT),
        }
        warp.scopes = [{} for _ in range(self._program.scope_count)]
        warp.scopes[OUTERMOST] = {node: values[var] for var, node in self._program.inputs.items()}
        yield from self._program.run(warp)
        self._launch.budget.finish(warp)
        # Histories refer to the warp for as long as the launch lasts, and need none of its data.
        warp.scopes, warp.banks = [], []
        clock = warp.release(warp.everyone)
        block.barriers.leave(warp, clock)
        block.cluster.barriers.leave(warp, clock)
        if not block.barriers.running:
            block.exit()
        if not block.cluster.barriers.running:
            self.start_cluster()
