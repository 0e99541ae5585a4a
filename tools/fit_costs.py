"""Fits the rates of Hopper's cost model to the timings that `gemmsmith tune --save` wrote.

    python tools/fit_costs.py times.json [more.json ...]

It prints the fields of `Rates` in `backends/tile/gemm/hopper_costs.py`, and changes no file.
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

from gemmsmith.backends.tile.gemm import hopper_costs, offers
from gemmsmith.backends.tile.gemm.hopper_costs import Rates
from gemmsmith.backends.tile.gemm.knobs import parse
from gemmsmith.backends.tile.gemm.recipe import Recipe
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
    """One problem's tilings on one card, and the microseconds that each took."""

    title: str
    gpu: Gpu
    recipes: list[Recipe]
    times: Vector

    def estimates(self, rates: Rates) -> Vector:
        with mock.patch.object(hopper_costs, "RATES", rates):
            return np.array([offers.microseconds(recipe, self.gpu) for recipe in self.recipes])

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
        if not device or device.get("target") != "sm_90a":
            continue
        target, fields = TARGETS["sm_90a"], ("layout", "batch", "structure", "precision")
        case = Case(tuned["m"], tuned["n"], tuned["k"], dtypes.named(tuned["dtype"]), *map(tuned.get, fields))
        # Every candidate was screened under the same load, while only a few ran in the final.
        timed = [
            (Recipe(problem_of(case, CPU), choice, target), x["screened"])
            for x in tuned["candidates"]
            if (x["family"], x["name"]) == ("tile", offers.NAME) and x["screened"]
            if not isinstance(choice := parse(x["knobs"]), str)
        ]
        if timed:
            recipes, times = zip(*timed, strict=True)
            gpu = cast(Gpu, SimpleNamespace(**device | {"target": target}))
            yield Race(f"{case} on {gpu.name}", gpu, list(recipes), np.array(times))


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
    present = hopper_costs.RATES
    fitted = fit(races, present)
    print("The model's choice over the fastest tiling, with the present rates and with the fitted ones:")
    for race in races:
        print(f"  {race.regret(present):.2f} {race.regret(fitted):.2f}  {race.title}")
    for name, old, new in zip(Rates._fields, present, fitted, strict=True):
        print(f"{name}: float = {new:.3g}  # was {old:.3g}")


if __name__ == "__main__":
    main()
