"""Fits the rates of Hopper's cost model to the timings that `gemmsmith tune --save` wrote.

    python tools/fit_costs.py times.json [more.json ...]

It prints the fields of `Rates` in `backends/tile/sm90.py`, and changes no file.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from gemmsmith.backends.tile import sm90, tensor_cores
from gemmsmith.backends.tile.gemm import Gemm, Operands
from gemmsmith.backends.tile.sm90 import Rates
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.core import dtypes
from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU
from gemmsmith.runtime.gpu import Gpu

Vector = NDArray[np.float64]

# An error that all of a problem's tilings share does not change their order, so this much of it is forgiven.
_FORGIVEN = 0.6
# Errors beyond this, as logarithms, pull less and less.
_OUTLIER = 0.05
# Holds a rate at its present value where the timings say little about it.
_INERTIA = 0.08
_ROUNDS = 12
_NUDGE = 1e-3


class Race(NamedTuple):
    """One problem's tilings on one GPU, and the microseconds that each took."""

    title: str
    gpu: Gpu
    gemms: list[Gemm]
    times: Vector

    def estimates(self, rates: Rates) -> Vector:
        with mock.patch.object(sm90, "RATES", rates):
            return np.array([tensor_cores.microseconds(gemm, self.gpu) for gemm in self.gemms])

    def errors(self, rates: Rates) -> Vector:
        """Logarithms, weighted towards the fast tilings, among which the model has to choose."""
        errors, weights = np.log(self.estimates(rates) / self.times), (self.times.min() / self.times) ** 2
        return np.asarray((errors - _FORGIVEN * np.average(errors, weights=weights)) * weights)

    def regret(self, rates: Rates) -> float:
        """The time of the model's choice over that of the fastest tiling."""
        return float(self.times[self.estimates(rates).argmin()] / self.times.min())


def races_in(report: dict[str, Any]) -> Iterator[Race]:
    for tuned in report["problems"]:
        device = tuned["winner"] and tuned["winner"]["device"]
        # Only a dense operand reaches the kernel as the case describes it.
        if not device or device.get("target") != "sm_90a" or tuned["structure"] not in ("", None, "gram"):
            continue
        target, fields = TARGETS["sm_90a"], ("layout", "batch", "structure", "precision")
        case = Case(tuned["m"], tuned["n"], tuned["k"], dtypes.named(tuned["dtype"]), *map(tuned.get, fields))
        # Every candidate was screened under the same load, while only a few ran in the final.
        timed = [
            (Operands(problem_of(case, CPU), target, x["knobs"]["swap"]).tiled(x["knobs"]), x["screened"])
            for x in tuned["candidates"]
            if (x["family"], x["name"]) == ("tile", "gemm") and x["screened"]
        ]
        if timed:
            gemms, times = zip(*timed, strict=True)
            gpu = cast(Gpu, SimpleNamespace(**device | {"target": target}))
            yield Race(f"{case} on {gpu.name}", gpu, list(gemms), np.array(times))


def fit(races: Sequence[Race], start: Rates) -> Rates:
    """Reweighted Gauss-Newton steps on the rates' logarithms, which keeps them positive."""

    def rates(change: Vector) -> Rates:
        return Rates(*(np.array(start) * np.exp(change)).tolist())

    def errors(change: Vector) -> Vector:
        return np.concatenate([*(race.errors(rates(change)) for race in races), _INERTIA * change])

    change = np.zeros(len(start))
    for _ in range(_ROUNDS):
        now = errors(change)
        slopes = np.column_stack([errors(change + nudge) - now for nudge in _NUDGE * np.eye(len(start))])
        trust = (1 + (now / _OUTLIER) ** 2) ** -0.25
        step = np.linalg.lstsq(trust[:, None] * slopes / _NUDGE, -trust * now, rcond=None)[0]
        # Half a step, since the model has corners that a whole one would jump back and forth across.
        change += step / 2
    return rates(change)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path)
    reports = [json.loads(path.read_text()) for path in parser.parse_args(arguments).reports]
    races = [race for report in reports for race in races_in(report)]
    if not races:
        parser.error("the reports hold no timings of the tensor-core product on sm_90a")
    present = sm90.RATES
    fitted = fit(races, present)
    print("The model's choice over the fastest tiling, with the present rates and with the fitted ones:")
    for race in races:
        print(f"  {race.regret(present):.2f} {race.regret(fitted):.2f}  {race.title}")
    for name, old, new in zip(Rates._fields, present, fitted, strict=True):
        print(f"{name}: float = {new:.3g}  # was {old:.3g}")


if __name__ == "__main__":
    main()
