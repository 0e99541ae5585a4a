"""Fuzzes the public calls on many processes, and prints each failure with its seed.

python tests/fuzz/run.py --cases 20000 --seconds 150
python tests/fuzz/run.py --kinds moe loss --seconds 30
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
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "src"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gemmsmith as gs
from gemmsmith.planner.steps import Kernel
from support.fuzz.judge import CASES_IN_A_SETUP, Machine
from support.fuzz.kinds import KINDS, kind_of, machine_for
from support.fuzz.transformations import TRANSFORMATIONS
from support.machines import card_target

MACHINES = ("cpu", "cuda", "simulated-card", "fake-cublas", "sm_80", "sm_90a", "sm_100a")
# A worker that neither ends a case nor begins a kernel for so long has hung. Each transformation's compiler
# gets as long again, and the simulator ten times as long.
PATIENCE_SECONDS = 40
FAILURES_SHOWN_FOR_A_SETUP = 2
# A campaign that is behind its pace runs up to so many times the usual cases of a setup.
MOST_REPEATS = 25


class Orders(NamedTuple):
    machine: str
    kinds: list[str]
    under: list[str]
    # The usual number of cases in a setup.
    each: int
    next_setup: Any
    # Whether the campaign is too slow to reach its number of cases in time.
    is_behind: Any
    # The seconds that a worker has for a case.
    pace: float


def check(machine: Machine, under: list[str], case: Any, seed: int) -> bool:
    if not under:
        return machine.check(case, seed)
    return all(machine.check_under(name, case, seed) for name in under)


def work(orders: Orders, pipe: Connection) -> None:
    """Takes whole setups, so that no other process compiles their kernels. Reports each case twice."""
    lower, seed = Kernel.lower, 0

    def reported(*arguments: Any) -> Any:
        pipe.send((seed, "kernels", ""))
        return lower(*arguments)

    mock.patch.object(Kernel, "lower", reported).start()
    while True:
        with orders.next_setup.get_lock():
            number = orders.next_setup.value
            orders.next_setup.value += 1
        if kind_of(number) not in orders.kinds:
            continue
        machine = machine_for(number, orders.machine)
        setup, failures = machine.setup(number), 0
        for seed in seeds_of(number, machine.size_classes[setup.size_class].share, orders):
            pipe.send((seed, "started", ""))
            try:
                is_served = check(machine, orders.under, machine.case(seed, setup), seed)
                pipe.send((seed, "right" if is_served else "refused", ""))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                title = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
                pipe.send((seed, "failed", f"{title}: {str(error)[:600]}\n    {setup}"))
                if isinstance(error, gs.DeviceError):
                    # The card stays broken for this process.
                    return
                is_served, failures = True, failures + 1
            if failures > FAILURES_SHOWN_FOR_A_SETUP or not is_served:
                break


def seeds_of(number: int, share: float, orders: Orders) -> Iterator[int]:
    """The usual ones, and more while the campaign is behind and these cases are quick."""
    usual, slow = max(round(orders.each * share), 2), 0
    for done in range(min(MOST_REPEATS * usual, CASES_IN_A_SETUP)):
        if done >= usual and (slow > 2 or not orders.is_behind.value):
            return
        start = time.monotonic()
        yield number * CASES_IN_A_SETUP + done
        slow = slow + 1 if time.monotonic() - start > orders.pace else 0


class Campaign:
    def __init__(self, given: argparse.Namespace) -> None:
        # This process never starts CUDA, so it can fork.
        self._context, self._given = multiprocessing.get_context("fork"), given
        shared = (self._context.Value("q", given.first), self._context.Value("b", False))
        pace = given.seconds * given.processes / given.cases
        self._orders = Orders(given.machine, given.kinds, given.under, given.each, *shared, pace)
        self._patience = PATIENCE_SECONDS * (1 + len(given.under) + 9 * Machine(given.machine).is_simulated)
        self._workers: dict[Any, Any] = {}
        # For each worker inside a case: its seed, and when it was last heard.
        self._busy: dict[Any, tuple[int, float]] = {}
        self._failures: Counter[int] = Counter()
        self._kinds: dict[int, str] = {}
        # By kind: the cases of each outcome, the setups, and the kernels that were built.
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.total: Counter[str] = Counter()

    def run(self) -> None:
        given, start = self._given, time.monotonic()
        # Elsewhere a setup's further cases cost about as much as a new setup's.
        is_paced = given.machine == "cuda" and not given.under
        try:
            while (spent := (time.monotonic() - start) / given.seconds) < 1 and self.cases < given.cases:
                # It aims to end a little early.
                self._orders.is_behind.value = is_paced and self.cases < 1.1 * spent * given.cases
                while len(self._workers) < given.processes:
                    self._start()
                for pipe in wait(list(self._workers), 0.2):
                    self._hear(pipe)
                for pipe, (_, since) in list(self._busy.items()):
                    if time.monotonic() - since > self._patience:
                        self._bury(pipe, "hung")
            for seed, since in self._busy.values():
                if (waited := time.monotonic() - since) > self._patience / 3:
                    print(f"seed {seed} had been silent for {waited:.0f} s at the end", flush=True)
        finally:
            for worker in self._workers.values():
                worker.kill()

    @property
    def cases(self) -> int:
        return self.total["right"] + self.total["failed"]

    def _start(self) -> None:
        ours, theirs = self._context.Pipe(duplex=False)
        self._workers[ours] = self._context.Process(target=work, args=(self._orders, theirs))
        self._workers[ours].start()
        theirs.close()

    def _hear(self, pipe: Any) -> None:
        try:
            seed, news, details = pipe.recv()
        except EOFError:
            return self._bury(pipe, "crashed")
        if news in ("started", "kernels"):
            self._busy[pipe] = (seed, time.monotonic())
        else:
            del self._busy[pipe]
        return self._count(seed, news, details)

    def _bury(self, pipe: Any, how: str) -> None:
        self._workers.pop(pipe).kill()
        if pipe in self._busy:
            self._count(self._busy.pop(pipe)[0], "failed", f"the process {how}")

    def _count(self, seed: int, news: str, details: str) -> None:
        setup = seed // CASES_IN_A_SETUP
        is_new = setup not in self._kinds
        kind = self._kinds[setup] = self._kinds.get(setup) or kind_of(setup)
        for counts in (self.total, self.counts[kind]):
            counts.update({news: 1, "setups": int(is_new)})
        if news == "failed":
            self._failures[setup] += 1
            is_shown = self._failures[setup] <= FAILURES_SHOWN_FOR_A_SETUP
            print(f"FAILED seed {seed}, {kind}" + f": {details}" * is_shown, flush=True)


def best_machine() -> str:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return "cpu" if pool.apply(card_target) is None else "cuda"


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--machine", choices=MACHINES)
    parser.add_argument("--kinds", choices=KINDS, nargs="+", help="only these kinds of call")
    parser.add_argument("--cases", type=int, default=20_000, help="stop after so many")
    parser.add_argument("--seconds", type=float, default=150, help="or after so long")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--each", type=int, help="the usual number of cases that share their kernels")
    parser.add_argument("--first", type=int, default=0, help="the number of the first setup")
    parser.add_argument(
        "--replay", type=int, nargs="+", metavar="SEED", help="run only these, in this process"
    )
    parser.add_argument(
        "--under", choices=TRANSFORMATIONS, nargs="+", default=[], help="compare these with eager calls"
    )
    given = parser.parse_args()
    given.machine = given.machine or best_machine()
    able = ["products"] if given.under else [x for x in KINDS if (x, given.machine) != ("offload", "cpu")]
    given.kinds = given.kinds or able
    if not set(given.kinds) <= set(able) or (given.under and Machine(given.machine).is_simulated):
        parser.error("offload needs a GPU, and --under takes products on the machines cpu and cuda")
    given.each = given.each or (20 if given.machine == "cuda" and not given.under else 3)
    return given


def main() -> int:
    given = parsed()
    if given.replay:
        for seed in given.replay:
            machine = machine_for(seed // CASES_IN_A_SETUP, given.machine)
            print(case := machine.case(seed), flush=True)
            check(machine, given.under, case, seed)
        return 0
    with suppress(ImportError):
        # Once, and not in each worker.
        importlib.import_module("torch")
    campaign, start = Campaign(given), time.monotonic()
    campaign.run()
    total = campaign.total
    print(
        f"{campaign.cases} cases of {total['setups']} setups on {given.machine} in "
        f"{time.monotonic() - start:.0f} s: {total['failed']} failed. "
        f"cuBLAS, when forced, refused {total['refused']} more."
    )
    for kind in given.kinds:
        right, failed, setups, kernels = (
            campaign.counts[kind][x] for x in ("right", "failed", "setups", "kernels")
        )
        print(
            f"{kind:>13}: {right + failed:6} cases, {setups:4} setups, {kernels:4} kernels, {failed} failed"
        )
    return int(total["failed"] > 0 or total["right"] == 0)


if __name__ == "__main__":
    sys.exit(main())
