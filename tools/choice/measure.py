"""Times shortlisted tilings, and cuBLAS, on seeded draws of products. It needs a Hopper GPU and PyTorch.

    python tools/choice/measure.py --seed 1 --count 800 --kernels 2400 timings.jsonl

No draw holds a published layer or a published size. `fit.py` reads what it writes.
"""

from __future__ import annotations

import argparse
import json
import lzma
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rig import Entry, Rig

from gemmsmith.backends.tile import learnt, tensor_cores
from gemmsmith.backends.tile.gemm import Gemm
from gemmsmith.bench import layers
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.rows.fused import FusedCase
from gemmsmith.core import dtypes
from gemmsmith.core.integers import round_up
from gemmsmith.planner.algorithm import Knobs
from gemmsmith.runtime.gpu import Gpu

_FINALISTS, _FAVOURITES = 5, 4


def cases(seed: int, count: int) -> Iterator[Case]:
    """Mostly layers, but also float8 layers, and products of any sizes and layout."""
    generator = random.Random(seed)
    for m, n, k, layout in layers.draw(seed, count * 2 // 3):
        # Products of a few rows are many, and much alike.
        if m > 64 or generator.random() < 0.4:
            yield Case(m, n, k, layout=layout)
    for m, n, k, layout in layers.draw_float8(seed + 1, count // 6):
        rows = generator.choice((m, m, m, max(m // 32, 1)))
        yield FusedCase(rows, n, k, dtypes.float8_e4m3fn, layout, ending="row scales")
    for _ in range(count // 6):
        # Sizes that are published are powers of two or odd, and so are left out.
        m, n, k = (
            round_up(round(2 ** generator.uniform(low, high)), generator.choice((8, 64, 64, 128)))
            for low, high in ((4, 14.5), (4, 14.5), (8, 15))
        )
        if any(size & size - 1 for size in (m, n, k)):
            yield Case(m, n, k, layout=generator.choice(("nn", "nn", "nt", "tn", "tt")))


def within(drawn: Iterable[Case], least: float, most: float) -> list[Case]:
    """Those of that many GFLOP. The longest products only repeat their waves."""
    return [case for case in drawn if least <= 2e-9 * case.m * case.n * case.k <= most]


def shortlisted(case: Case, gpu: Gpu) -> list[Gemm]:
    """Best first, by the present network."""
    operands, shape = tensor_cores.by_rows(problem_of(case, gpu.device), gpu)
    return list(tensor_cores.learnt_gemms(operands, shape)) if shape else []


def _row(knobs: Knobs, itemsize: int) -> learnt.Table:
    return learnt.row_of(knobs, itemsize)._replace(prefetches=0)


def _timed_before() -> set[tuple[str, learnt.Table]]:
    """The layouts and tilings of the stored timings."""
    with lzma.open(Path(__file__).with_name("timings.jsonl.xz"), "rt") as file:
        return {
            (layout, _row(knobs, dtypes.named(dtype).itemsize))
            for line in map(json.loads, file)
            for *_, dtype, layout in [line["case"]]
            for family, name, knobs, *_ in line["timings"]
            if (family, name) == ("tile", "gemm")
        }


def jobs(drawn: list[Case], gpu: Gpu, kernels: int, each: int) -> list[tuple[Case, list[Entry]]]:
    """Compiling takes most of the time, so the products share the kernels that they rank highest.

    After the network's favourites come the tilings that it has never seen.
    """
    listed, seen = {}, _timed_before()
    for case in drawn:
        gemms = shortlisted(case, gpu)
        is_seen = {id(x): (case.layout, _row(x.knobs(), case.dtype.itemsize)) in seen for x in gemms}
        if gemms:
            listed[case] = gemms[:_FAVOURITES] + sorted(gemms[_FAVOURITES:], key=lambda x: is_seen[id(x)])
    votes: dict[object, float] = Counter()
    for gemms in listed.values():
        for place, gemm in enumerate(gemms):
            votes[gemm.spec] += 1 / (1 + place)
    built = set(sorted(votes, key=votes.__getitem__, reverse=True)[:kernels])
    found = []
    for case, gemms in listed.items():
        able = [gemm for gemm in gemms if gemm.spec in built]
        # Half are the favourites, and half keep the network honest about the others.
        first, rest = able[: each // 2], able[each // 2 :]
        chosen = first + random.Random(str(case)).sample(rest, min(len(rest), each - len(first)))
        others = [Entry("cublas", "gemm")] * (case.dtype.itemsize == 2) + [Entry("tile", "vector")]
        found.append((case, [*others, *(Entry("tile", "gemm", gemm.knobs()) for gemm in chosen)]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=800, help="the products to draw")
    parser.add_argument("--kernels", type=int, default=2400, help="the most kernels to compile")
    parser.add_argument("--each", type=int, default=32, help="the most tilings to time on one product")
    parser.add_argument("--gflop", type=float, nargs=2, default=(0, 1500), help="the least and most to keep")
    arguments = parser.parse_args()
    rig, drawn = Rig(), within(cases(arguments.seed, arguments.count), *arguments.gflop)
    random.Random(arguments.seed).shuffle(drawn)
    with arguments.file.open("w") as file:
        for case, timings in rig.run(jobs(drawn, rig.gpu, arguments.kernels, arguments.each), _FINALISTS):
            line = {
                "gpu": [rig.gpu.name, rig.gpu.multiprocessors],
                "seed": arguments.seed,
                "case": [case.m, case.n, case.k, case.dtype.name, case.layout],
                "timings": [
                    [*x.entry, round(x.burst, 2), x.sustained and round(x.sustained, 2)] for x in timings
                ],
            }
            print(json.dumps(line), file=file, flush=True)


if __name__ == "__main__":
    main()
