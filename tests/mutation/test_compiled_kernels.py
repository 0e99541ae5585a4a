"""The simulator catches every harmful change to the synchronisation or the descriptors of real kernels."""

from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.simulator import launch as simulator
from support import blackwell_kernels, machines
from support.mutants import Launch, mutants
from support.tensor_cores import check, with_knobs
from support.tile_kernels import assert_equal, integers, product, run

SEEDS = range(3)


class Specimen(NamedTuple):
    target: str
    multiply: Callable[[machines.Machine], None]
    harmless: dict[str, str]


def staged_gemm():
    """Two tiles in turn, so that stages and the result's tile are used again."""

    def matrix(rows, columns, dtype="bfloat16"):
        return T.Tensor((rows, columns), dtype, alignment=16)

    @T.prim_func
    def kernel(A: matrix(32, 128), B: matrix(64, 128), C: matrix(32, 64, "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((32, 32), "bfloat16"), T.alloc_shared((32, 32), "bfloat16")
            total, c = T.alloc_fragment((32, 32), "float32"), T.alloc_shared((32, 32), "float32")
            for tile in T.serial(2):
                T.clear(total)
                for step in T.Pipelined(4, num_stages=3):
                    T.copy(A[0, step * 32], a)
                    T.copy(B[tile * 32, step * 32], b)
                    T.gemm(a, b, total, transpose_B=True)
                T.copy(total, c)
                T.copy(c, C[0, tile * 32])

    return kernel


def written(build):
    def multiply(machine):
        kernel = build()
        a, b = (integers(p.extents, "bfloat16", seed) for seed, p in enumerate(kernel.program.parameters[:2]))
        assert_equal(run(machine, kernel, a, b), product(a, b.T))

    return multiply


def library(sizes, **knobs):
    return lambda machine: check(machine, with_knobs(**knobs), sizes)


# Each mutant that may survive, and why it is harmless. A line's mutants of one kind are numbered in order.
ALWAYS_HARMLESS = {
    "drop SyncWarp at `internal.tma_prefetch(*": "a prefetch changes nothing that a thread could see",
    "drop Fence mbarrier_init at *": "the barrier that follows releases the initialisation too",
    "drop SyncWarp at `def *": "no branch is open, so the warp is whole before the cluster's barrier",
    "drop SyncWarp at `T.tma_copy(*": "it only rejoins the warp, whose other lanes wait at barriers "
    "themselves",
    "drop SyncWarp at `T.tcgen05_*": "likewise, after the elected lane has issued",
    "drop Fence tcgen05.before_thread_sync at `def *": "the allocation's address is an ordinary shared write",
    "drop Fence tcgen05.after_thread_sync at `def *": "freeing needs only the barrier, as every access has "
    "ended",
}
AFTER_THE_LOOP = {
    "* WaitGroup cp.async at `for * in T.Pipelined(*` #2": "the groups still open after the loop are empty",
    "drop SyncThreads at `for * in T.Pipelined(*` #2": "the result's barriers come before any refill",
}
ONE_ACCUMULATOR = {
    "drop SyncThreads at `T.copy(sums, C)` #1": "every thread has itself waited for the last product",
    "drop Fence tcgen05.before_thread_sync at `T.copy(sums, C)` #1": "only the freeing follows this load",
}
SPECIMENS = {
    "cp.async": Specimen("sm_80", written(staged_gemm), AFTER_THE_LOOP),
    "library, mma.sync": Specimen("sm_80", library(((), 64, 32, 160), stages=3), AFTER_THE_LOOP),
    "library, wgmma in a cluster": Specimen("sm_90a", library(((), 128, 96, 64), cluster_m=2), {}),
    "library, tcgen05 in a pair": Specimen(
        "sm_100a",
        library(((), 256, 128, 32), block_m=128, cluster_m=2),
        {
            "drop MbarrierWait at `*self.empty*state.stage*` #1": "the last sums are committed after the "
            "last stages, and the other warps wait for those"
        },
    ),
    "tcgen05 from tensor memory": Specimen(
        "sm_100a",
        written(lambda: blackwell_kernels.through_tensor_memory(16, 192)),
        ONE_ACCUMULATOR
        | {
            "drop SyncThreads at `T.copy(A*` #1": "every thread has itself waited for the product that read "
            "A",
            "drop SyncWarp at `T.gemm(*` #1": "it only rejoins the warp, whose lanes all wait for the "
            "product",
        },
    ),
    "tcgen05, pipelined": Specimen(
        "sm_100a",
        written(lambda: blackwell_kernels.pipelined(16, 256, waits_itself=True)),
        ONE_ACCUMULATOR
        | {
            "drop Fence tcgen05.after_thread_sync at `T.tcgen05_gemm(*": "no other thread has used the sums",
            "drop Fence proxy.async at `T.mbarrier_wait_parity(*": "no thread has read the stage itself",
            "drop SyncWarp at `T.mbarrier_wait_parity(*": "likewise",
        },
    ),
    "tcgen05, a pair with roles": Specimen(
        "sm_100a", written(lambda: blackwell_kernels.persistent(256, 128, 128, width=32, blocks=2)), {}
    ),
}


def numbered(names):
    seen = Counter()
    for name in names:
        seen[name] += 1
        yield f"{name} #{seen[name]}"


@pytest.mark.parametrize("name", SPECIMENS)
def test_every_harmful_mutant_is_caught(monkeypatch, name):
    target, multiply, harmless = SPECIMENS[name]
    fates = []

    def run_mutants(kernel, arguments, *, instructions, **options):
        launch = Launch(kernel, arguments, resident_blocks=2)
        right = launch.results(seed=0)
        assert all(launch.results(seed) == right for seed in SEEDS[1:])
        fates.extend((mutant.name, launch.fate(mutant, right, SEEDS)) for mutant in mutants(kernel))
        launch.results(seed=0)
        monkeypatch.undo()
        simulator.run(kernel, arguments, instructions=instructions, **options)

    monkeypatch.setattr(simulator, "run", run_mutants)
    # With so few blocks, each goes round its loop over tiles.
    with gs.simulate(target, multiprocessors=2) as simulation:
        multiply(machines.SimulatedMachine(target, simulation.instructions))

    excuses = ALWAYS_HARMLESS | harmless
    by_name = dict(zip(numbered(mutant for mutant, _ in fates), (fate for _, fate in fates), strict=True))
    escaped = {
        mutant: fate
        for mutant, fate in by_name.items()
        if fate == "missed" or (fate == "survived" and not any(fnmatchcase(mutant, e) for e in excuses))
    }
    assert not escaped, "\n".join(f"{fate}: {mutant}" for mutant, fate in escaped.items())
    assert Counter(by_name.values())["caught"] >= 5
