"""Fits the two networks that estimate Hopper's tilings and cuBLAS, and reports regret. It needs PyTorch.

    python tools/choice/fit.py tools/choice/timings.jsonl.xz [more.jsonl ...]

A fifth of the products, chosen by their weights' shape, are held out. It rewrites both `network.json`.
"""

from __future__ import annotations

import argparse
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from gemmsmith.backends import cublas, network, tile
from gemmsmith.backends.cublas import costs
from gemmsmith.backends.tile import learnt
from gemmsmith.backends.tile.gemm import Operands
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.core import dtypes
from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU

# An error that all of a product's tilings share does not change their order, so this much of it is forgiven.
_FORGIVEN = 0.7
# Errors beyond this, as logarithms, pull less and less.
_OUTLIER = 0.02
# cuBLAS's estimate is this quantile of its times, so that our kernels take only what they clearly win.
_QUANTILE = 0.15
_HELD_BACK = 0.002


class Race(NamedTuple):
    """One product's timings. Each has a burst time, and a sustained one or NaN."""

    case: Case
    tilings: learnt.Estimates
    times: np.ndarray
    # None for float8.
    cublas: tuple[float, np.ndarray, np.ndarray] | None

    @property
    def is_held_out(self) -> bool:
        return zlib.crc32(str(sorted((self.case.n, self.case.k))).encode()) % 5 == 0


def read(path: Path) -> list[Race]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        return [race for line in file if (race := _race(json.loads(line)))]


def _race(line: dict[str, Any]) -> Race | None:
    (m, n, k, dtype, layout), (name, num_sms) = line["case"], line["gpu"]
    gpu: Any = SimpleNamespace(name=name, multiprocessors=num_sms)
    case = Case(m, n, k, dtypes.named(dtype), layout)
    problem = problem_of(case, CPU, out_dtype=dtypes.bfloat16)
    shape = learnt.shape_of(Operands(problem, TARGETS["sm_90a"]), gpu)
    ours = [x for x in line["timings"] if x[:2] == ["tile", "gemm"]]
    if shape is None or not ours:
        return None
    is_throttled = any(x[4] for x in line["timings"])

    def times(timings: Sequence[Any]) -> np.ndarray:
        return np.array([(x[3], x[4] or np.nan) if is_throttled else (x[3], x[3]) for x in timings])

    table = learnt.Table(*np.array([learnt.row_of(x[2], shape.itemsize) for x in ours], np.float64).T)
    peer = [x for x in line["timings"] if x[0] == "cublas"]
    known = (*costs.rough_estimate(problem, gpu), times(peer)[0]) if peer else None
    return Race(case, learnt.Estimates(shape, table), times(ours), known)


def train(
    features: np.ndarray, loss: Callable[[torch.Tensor], torch.Tensor], width: int, steps: int, decay: float
) -> list[dict[str, Any]]:
    """`loss` takes the outputs for short and for long turns. The layers that it gives keep the second."""
    torch.manual_seed(0)
    mean, scale = features.mean(0), np.maximum(features.std(0), 0.1)
    inputs = torch.tensor((features - mean) / scale, dtype=torch.float32)
    linear = [torch.nn.Linear(*sizes) for sizes in ((len(mean), width), (width, width), (width, 2))]
    model = torch.nn.Sequential(linear[0], torch.nn.Tanh(), linear[1], torch.nn.Tanh(), linear[2])
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=steps)
    for _ in range(steps):
        optimiser.zero_grad()
        # Long turns are few, so what they add to the short ones is held back.
        (loss(0.2 * model(inputs).cumsum(1)) + _HELD_BACK * linear[2].weight[1].square().sum()).backward()
        optimiser.step()
        schedule.step()
    (first, offsets), middle, last = (
        (x.weight.detach().double().numpy().T, x.bias.detach().double().numpy()) for x in linear
    )
    first = first / scale[:, None]
    layers = (first, offsets - mean @ first), middle, [0.2 * x.sum(-1, keepdims=True) for x in last]
    return [{"weights": w.round(4).tolist(), "biases": b.round(4).tolist()} for w, b in layers]


def fit_tilings(races: Sequence[Race], steps: int) -> list[dict[str, Any]]:
    def joined(arrays: Iterable[np.ndarray]) -> torch.Tensor:
        return torch.tensor(np.nan_to_num(np.concatenate(list(arrays))), dtype=torch.float32)

    target = joined(np.log(race.times / race.tilings.rough[:, None]) for race in races)
    # The choice is among the fast ones.
    weight = joined((np.fmin.reduce(race.times) / race.times) ** 6 for race in races)
    group = torch.repeat_interleave(torch.tensor([len(race.times) for race in races]))

    def sums(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(races), 2).index_add(0, group, values)

    def loss(predicted: torch.Tensor) -> torch.Tensor:
        errors = predicted - target
        errors = errors - _FORGIVEN * (sums(errors * weight) / (sums(weight) + 1e-6))[group]
        return (weight * torch.sqrt(errors**2 + _OUTLIER**2)).mean()

    return train(np.concatenate([race.tilings.features() for race in races]), loss, 48, steps, 0.15)


def fit_cublas(races: Sequence[Race], steps: int) -> list[dict[str, Any]]:
    known = [race.cublas for race in races if race.cublas]
    features = np.array([row for _, row, _ in known])
    target = torch.tensor([np.log(times[1] / rough) for rough, _, times in known], dtype=torch.float32)

    def loss(predicted: torch.Tensor) -> torch.Tensor:
        errors = target - predicted[:, 1]
        return torch.maximum(_QUANTILE * errors, (_QUANTILE - 1) * errors).mean()

    return train(features, loss, 8, steps // 4, 0.5)


def report(title: str, races: Sequence[Race]) -> None:
    """Regret is the time of the choice over that of the fastest tiling timed, both in short turns."""
    regrets, rough_regrets, ours, default = [], [], [], []
    for race in races:
        estimates = network.corrected(tile.__name__, race.tilings.rough, race.tilings.features())
        chosen, times = estimates.argmin(), race.times[:, 0]
        regrets.append(times[chosen] / times.min())
        rough_regrets.append(times[race.tilings.rough.argmin()] / times.min())
        if race.cublas:
            rough, features, theirs = race.cublas
            column = 0 if np.isnan(race.times[chosen, 1]) else 1
            ours.append(theirs[column] / race.times[chosen, column])
            rival = network.corrected(cublas.__name__, np.array([rough]), features[None])
            is_ours = estimates[chosen] < costs.MARGIN * rival
            default.append(ours[-1] if is_ours else 1)
    print(f"{title}: {len(races)} products")
    for name, values, sign in (
        ("regret", regrets, 1),
        ("regret of the rough estimate", rough_regrets, 1),
        ('cuBLAS over impl="tile"', ours, -1),
        ("cuBLAS over the default", default, -1),
    ):
        tail, worst = sign * np.quantile(sign * np.array(values), [0.95, 1])
        mean = np.exp(np.log(values).mean())
        print(f"  {name}: geometric mean {mean:.3f}, 19 in 20 {tail:.3f}, worst {worst:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    races = [race for path in arguments.files for race in read(path)]
    fitted = [race for race in races if not race.is_held_out]
    for package, fit in ((tile, fit_tilings), (cublas, fit_cublas)):
        layers = fit(fitted, arguments.steps)
        Path(package.__path__[0], "network.json").write_text(json.dumps({"layers": layers}) + "\n")
    report("Fitted", fitted)
    report("Held out", [race for race in races if race.is_held_out])


if __name__ == "__main__":
    main()
