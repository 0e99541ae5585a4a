"""Fuzzes the public calls on many processes, and prints each failure with its seed.

python tests/fuzz/run.py --cases 20000 --seconds 60
python tests/fuzz/run.py --machine sm_90a --replay 17003
python tests/fuzz/run.py --under jit shard_map remat compile checkpoint
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "src"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gemmsmith as gs
from support.fuzz.contractions import ContractionsMachine
from support.fuzz.experts import ExpertsMachine
from support.fuzz.judge import CASES_IN_A_SETUP, Machine
from support.fuzz.layers import LayersMachine
from support.fuzz.transformations import TRANSFORMATIONS
from support.machines import card_target

MACHINES = ("cpu", "cuda", "simulated-card", "fake-cublas", "sm_80", "sm_90a", "sm_100a")
# A worker that has said nothing for so long has hung. Each transformation's compiler gets as long again.
PATIENCE_SECONDS = 30
FAILURES_SHOWN_FOR_A_SETUP = 2


def check(machine: Machine, under: list[str], case: Any, seed: int) -> bool:
    if not under:
        return machine.check(case, seed)
    return all(machine.check_under(name, case, seed) for name in under)


def work(machine: Machine, under: list[str], usual: int, next_setup: Any, pipe: Connection) -> None:
    """Takes whole setups, so that no other process compiles their kernels. Reports each case twice."""
    while True:
        with next_setup.get_lock():
            number = next_setup.value
            next_setup.value += 1
        setup = machine.setup(number)
        count = min(max(round(usual * machine.size_classes[setup.size_class].share), 2), CASES_IN_A_SETUP)
        for seed in range(number * CASES_IN_A_SETUP, number * CASES_IN_A_SETUP + count):
            pipe.send((seed, "started", ""))
            case = machine.case(seed, setup)
            try:
                pipe.send((seed, "right" if check(machine, under, case, seed) else "refused", ""))
            except Exception as error:
                pipe.send((seed, "failed", f"{type(error).__name__}: {str(error)[:600]}\n    {case}"))
                if isinstance(error, gs.DeviceError):
                    # The card stays broken for this process.
                    return


class Campaign:
    def __init__(self, machine: Machine, under: list[str], usual: int, first_setup: int) -> None:
        # This process never starts CUDA, so it can fork.
        self._context = multiprocessing.get_context("fork")
        self._arguments = (machine, under, usual, self._context.Value("q", first_setup))
        self._patience = PATIENCE_SECONDS * (1 + len(under))
        self._workers: dict[Any, Any] = {}
        # For each worker inside a case: its seed, and when it began.
        self._busy: dict[Any, tuple[int, float]] = {}
        self._failures: Counter[int] = Counter()
        self.outcomes: Counter[str] = Counter()
        self.setups: set[int] = set()

    def run(self, processes: int, cases: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        try:
            while time.monotonic() < deadline and self.outcomes["right"] + self.outcomes["failed"] < cases:
                while len(self._workers) < processes:
                    self._start()
                for pipe in wait(list(self._workers), 0.2):
                    self._hear(pipe)
                for pipe, (_, since) in list(self._busy.items()):
                    if time.monotonic() - since > self._patience:
                        self._bury(pipe, "hung")
            for seed, since in self._busy.values():
                if (waited := time.monotonic() - since) > self._patience / 3:
                    print(f"seed {seed} had run for {waited:.0f} s at the end", flush=True)
        finally:
            for worker in self._workers.values():
                worker.kill()

    def _start(self) -> None:
        ours, theirs = self._context.Pipe(duplex=False)
        self._workers[ours] = self._context.Process(target=work, args=(*self._arguments, theirs))
        self._workers[ours].start()
        theirs.close()

    def _hear(self, pipe: Any) -> None:
        try:
            seed, outcome, details = pipe.recv()
        except EOFError:
            return self._bury(pipe, "crashed")
        if outcome == "started":
            self._busy[pipe] = (seed, time.monotonic())
        else:
            del self._busy[pipe]
            self._count(seed, outcome, details)
        return None

    def _bury(self, pipe: Any, how: str) -> None:
        self._workers.pop(pipe).kill()
        if pipe in self._busy:
            self._count(self._busy.pop(pipe)[0], "failed", f"the process {how}")

    def _count(self, seed: int, outcome: str, details: str) -> None:
        setup = seed // CASES_IN_A_SETUP
        self.outcomes[outcome] += 1
        self.setups.add(setup)
        if outcome == "failed":
            self._failures[setup] += 1
            is_shown = self._failures[setup] <= FAILURES_SHOWN_FOR_A_SETUP
            print(f"FAILED seed {seed}" + f": {details}" * is_shown, flush=True)


def best_machine() -> str:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return "cpu" if pool.apply(card_target) is None else "cuda"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--machine", choices=MACHINES)
    parser.add_argument("--cases", type=int, default=20_000, help="stop after so many")
    parser.add_argument("--seconds", type=float, default=60, help="or after so long")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--each", type=int, help="the usual number of cases that share their kernels")
    parser.add_argument("--first", type=int, default=0, help="the number of the first setup")
    parser.add_argument(
        "--replay", type=int, nargs="+", metavar="SEED", help="run only these, in this process"
    )
    parser.add_argument(
        "--under", choices=TRANSFORMATIONS, nargs="+", default=[], help="compare these with eager calls"
    )
    parser.add_argument("--experts", action="store_true", help="call gs.moe, in place of the products")
    parser.add_argument("--contractions", action="store_true", help="call gs.einsum, and matmul with device")
    parser.add_argument("--layers", action="store_true", help="call gs.gated_mlp and the loss instead")
    given = parser.parse_args()
    kinds = {"experts": ExpertsMachine, "contractions": ContractionsMachine, "layers": LayersMachine}
    kind = next((each for name, each in kinds.items() if getattr(given, name)), Machine)
    machine = kind(given.machine or best_machine())
    if given.under and (machine.is_simulated or kind is not Machine):
        parser.error("--under takes products, on the machines cpu and cuda")
    if given.replay:
        for seed in given.replay:
            print(case := machine.case(seed), flush=True)
            check(machine, given.under, case, seed)
        return 0
    with suppress(ImportError):
        # Once, and not in each worker.
        importlib.import_module("torch")
    usual = 40 if machine.name == "cuda" and not given.under else 3
    campaign = Campaign(machine, given.under, given.each or usual, given.first)
    start = time.monotonic()
    campaign.run(given.processes, given.cases, given.seconds)
    right, failed, refused = (campaign.outcomes[name] for name in ("right", "failed", "refused"))
    print(
        f"{right + failed} cases of {len(campaign.setups)} setups on {machine.name} in "
        f"{time.monotonic() - start:.0f} s: {failed} failed. cuBLAS, when forced, refused {refused} more."
    )
    return int(failed > 0 or right == 0)


if __name__ == "__main__":
    sys.exit(main())
