"""Saves runs in docs/, and writes their figures between each `<!-- NAME -->` and the next `<!-- end -->`.

    python tools/refresh_docs.py --gpu gpu.json --cpu cpu.json --accuracy accuracy.json --by-data by_data.json

Any of them may be left out. A run's rows replace those of the same name in docs/runs/, and the others stay.
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

from gemmsmith.bench import report, workloads
from gemmsmith.bench.results import Result, Run
from gemmsmith.core.view import CPU, Device

DOCS = Path(__file__).resolve().parents[1] / "docs"
RUNS = DOCS / "runs"
# Each headline of the README: its name, its peer, and a pattern for the "group: workload" of its rows.
HEADLINES = (
    ("A million float32 3x3 matrices", "cuBLAS", r"batched: float32 nn 1000000 x 3,3,3"),
    ("bfloat16 with odd sizes, such as GPT-2's output layer", "cuBLAS", r"odd: .*"),
    ("float32 at full precision, 1024³ to 8192³", "cuBLAS", r"float32: float32 \w\w [\d,]+"),
    ("complex128, 4096³ and 8192³", "cuBLAS", r"float64: complex128 nn (4096|8192),[\d,]+"),
    ("float64, 4096³ and 8192³", "cuBLAS", r"float64: float64 nn (4096,4096,4096|8192,8192,8192)"),
    ("int8 8192³", "`torch._int_mm`", r"quantized: int8 .*"),
    ("int4 weights, 1 to 2048 tokens", "Humming", r"weights: .*"),
    ("Language models' layers, bfloat16", "cuBLAS", r"layers: .*"),
    ("Language models' layers, float8", "`torch._scaled_mm`", r"float8-layers: .*"),
    ("Random sizes, layouts and types", "cuBLAS", r"sweep: .*"),
    ("Random two-operand `einsum`", "PyTorch, CuPy", r"einsum: .*"),
    ("Large 16-bit products, 2048³ and up", "cuBLAS", r"dense: \w*float16 \w\w (?!1024).*"),
    ("float64 below 2048³ or with a short K", "cuBLAS", r"float64: float64 nn (1536,.*|.*,256)"),
    ("float64 data that the guard rejects", "cuBLAS", r"float64: .*graded"),
    (
        "NF4, int8 and float8 weights, 2048 tokens",
        "cuBLAS in bfloat16",
        r"weight-formats: .* x (nf4|\w+8\w*) 2048,.*",
    ),
    ("Host time of a small call", "PyTorch", r"host: (repeated call|planned call|call on a Parameter)"),
    (
        "Host time of a small call with gradients, or compiled",
        "PyTorch, JAX",
        r"host: (forward and backward|each of .*)",
    ),
)
# A geometric mean between these is a tie.
LOSS, WIN = 0.97, 1.05
# For each model: a pattern for its workload, and where the gain comes from.
MODELS = {
    "Llama-3.2-1B, training": (
        r"Llama-3.2-1B training step, .*, eager",
        "The loss stores no logits, the MLP has no elementwise pass, and norms use PyTorch's fused kernel",
    ),
    "The same, with layers and loss compiled": (
        r"Llama-3.2-1B training step, .* compiled",
        "The compiler already fuses the rest, and cuBLAS is near the card's limit",
    ),
    'Llama-3-8B\'s layers, training, compiled, `precision="float8"`': (
        r"four Llama-3-8B layers.*",
        "Products run on float8 tensor cores, with about 4% error in each",
    ),
    "Qwen3-30B-A3B's layers, training": (
        r"four Qwen3-30B-A3B layers.*",
        "The experts' gathering and gating are fused into their products",
    ),
    "Llama-3.2-1B, eager `generate`": (
        r"Llama-3.2-1B generate.*",
        "Python sets the pace. PyTorch keeps every product, and only the norms change",
    ),
    'Llama-3-8B, one token in a CUDA graph, `quantize="int4"`': (
        r"Llama-3-8B, one token.*",
        "The weights are a quarter of bfloat16's bytes, at some cost in quality",
    ),
    "GPT-2 small, training": (
        r"GPT-2 small training step, .*, bfloat16",
        "cuBLAS is slow on a vocabulary of 50257, and the loss is fused",
    ),
    "BERT-base, inference, float32": (r"BERT-base.*", "float32 runs on tensor cores at full precision"),
}


def _region(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def read(page: Path, name: str) -> str:
    (text,) = _region(name).findall(page.read_text())
    return text.strip()


def write(page: Path, name: str, text: str) -> None:
    read(page, name)
    page.write_text(_region(name).sub(lambda _: f"{text.strip()}\n\n", page.read_text()))


def saved(device: str) -> dict[Path, Run]:
    """Those of "gpu" or "cpu", oldest first."""
    paths = sorted(RUNS.glob(f"{device}-*.json"), key=lambda path: int(path.stem[4:]))
    return {path: Run.load(path) for path in paths}


def keep(device: str, new: Run) -> None:
    names, runs = {(row.group, row.workload) for row in new.results}, []
    for path, run in saved(device).items():
        path.unlink()
        runs.append(Run(run.machine, [x for x in run.results if (x.group, x.workload) not in names]))
    for number, run in enumerate([*(run for run in runs if run.results), new], 1):
        # A line for each row.
        text = json.dumps(json.loads(run.to_json())).replace('{"group"', '\n{"group"').replace(", \n", ",\n")
        (RUNS / f"{device}-{number}.json").write_text(text + "\n")


def by_machine(device: str) -> list[Run]:
    """The saved rows of each kind of machine, the one with the most rows first."""
    merged: dict[str, Run] = {}
    for run in reversed(saved(device).values()):
        merged.setdefault(str(run.machine), Run(run.machine)).results.extend(run.results)
    groups = [each.group for each in workloads.select(CPU if device == "cpu" else Device("cuda"))]
    for run in merged.values():
        run.results.sort(key=lambda row: groups.index(row.group.partition(",")[0]))
    return sorted(merged.values(), key=lambda run: -len(run.results))


def derived() -> list[tuple[Path, str, str]]:
    """Each page and region that shows saved figures, with the text that it should have."""
    accuracy = json.loads((DOCS / "accuracy.json").read_text())
    by_data = json.loads((DOCS / "by_data.json").read_text())
    gpu, cpu = map(by_machine, ("gpu", "cpu"))
    return [
        (DOCS / "results.md", "gpu", "\n\n".join(report.markdown(run, goals=True) for run in gpu)),
        (DOCS / "results.md", "cpu", "\n\n".join(report.markdown(run, goals=True) for run in cpu)),
        (DOCS.parent / "README.md", "models", _models(gpu)),
        (DOCS.parent / "README.md", "headlines", _headlines(gpu, accuracy)),
        (DOCS / "precision.md", "accuracy", _accuracy_table(accuracy)),
        (DOCS / "precision.md", "by-data", _by_data_table(by_data)),
    ]


def _speedups(runs: list[Run], pattern: str) -> tuple[list[float], str]:
    """From the first machine that has any, and its card in brackets unless it is the usual one."""

    def matches(row: Result) -> bool:
        return bool(row.speedup and re.fullmatch(pattern, f"{row.group}: {row.workload}"))

    for run in runs:
        if found := [row.speedup for row in run.results if matches(row)]:
            return found, f" ({_card(run.machine)})" * (_card(run.machine) != _card(runs[0].machine))
    return [], ""


def _models(runs: list[Run]) -> str:
    runs = [run for run in runs if any(row.group == "accelerate" for row in run.results)]
    rows = [
        (title + card, f"{figure:.2f}x", cause)
        for title, (pattern, cause) in MODELS.items()
        for figures, card in [_speedups(runs, rf"\w+: {pattern}")]
        for figure in figures
    ]
    return (
        f"On an {_card(runs[0].machine)}, against the same Transformers model without `accelerate`, with "
        "random weights, and in bfloat16 unless a row says otherwise:\n\n"
        + _table(("Model", "Speed-up", "Why"), "|---|--:|---|", rows)
    )


def _headlines(runs: list[Run], accuracy: dict) -> str:
    found = [
        (statistics.geometric_mean(figures), figures, title + card, peer)
        for title, peer, pattern in HEADLINES
        for figures, card in [_speedups(runs, pattern)]
        if figures
    ]
    rows = []
    for outcome, alike in itertools.groupby(sorted(found, reverse=True), lambda row: _outcome(row[0])):
        for number, (mean, figures, title, peer) in enumerate(alike):
            spread = f"{min(figures):.2f} to {max(figures):.2f}" * (len(figures) > 1)
            rows.append((f"**{outcome}**" * (number == 0), title, peer, f"{mean:.2f}x", spread))
    modes = {(row["library"], row["mode"]): row for row in accuracy["rows"]}
    ours, cublas = modes["gemmsmith", "full"], modes["cuBLAS", "native"]
    return (
        f"Untuned, on an {_card(runs[0].machine)}, in one process and on the same data. Where PyTorch "
        "is faster than cuBLAS, it is the peer. Several rows give their geometric mean.\n\n"
        f"{_table(('We', 'On', 'Against', 'Speed-up', 'Range'), '|---|---|---|--:|--:|', rows)}\n\n"
        f'In the picture, the default for float32, `"full"`, has an error of {_error(ours)} against '
        f"cuBLAS's {_error(cublas)} on {accuracy['data']} data. Where one or two terms "
        "dominate each sum, [cuBLAS has less error](docs/precision.md#error-by-kind-of-data)."
    )


def _outcome(speedup: float) -> str:
    return "win" if speedup >= WIN else "lose" if speedup < LOSS else "tie"


def _accuracy_table(accuracy: dict) -> str:
    machine, headings = accuracy["machine"], ("Library", "Mode", "µs", "TFLOP/s", "Relative error")
    rows = [
        (x["library"], f"`{x['mode']}`", f"{x['microseconds']:.0f}", f"{x['teraflops']:.0f}", _error(x))
        for x in accuracy["rows"]
    ]
    return (
        f"From `gemmsmith accuracy --json` on an {_card(machine)}, for {accuracy['problem']} and "
        f"{accuracy['data']} data, with cuBLAS {machine['cuBLAS']} and PyTorch {machine['PyTorch']}:\n\n"
        + _table(headings, "|---|---|--:|--:|--:|", rows)
    )


def _by_data_table(survey: dict) -> str:
    headings = ("Data", '`"full"`', "cuBLAS", "Ratio", "Share of the bound")
    rows = [
        (
            f"`{x['data']}`",
            _error(x, "full"),
            _error(x, "native"),
            f"{ratio:.2f}" if (ratio := x["full"] / x["native"]) < 10 else f"{ratio:.0f}",
            f"{x['share_of_bound']:.2%}",
        )
        for x in survey["rows"]
    ]
    return (
        f"From `gemmsmith accuracy --by-data --json` on an {_card(survey['machine'])}, for "
        f'{survey["problem"]}, with cuBLAS {survey["machine"]["cuBLAS"]}. `"full"` ran as '
        f"`{survey['arithmetic']}`. The errors are relative, and the last column is the worst element's "
        "share of `gs.error_bound`:\n\n" + _table(headings, "|---|--:|--:|--:|--:|", rows)
    )


def _card(machine: dict) -> str:
    return re.search(r"NVIDIA \w+", str(machine)).group()


def _error(row: dict, column: str = "error") -> str:
    return f"{row[column]:.1e}".replace("e-0", "e-")


def _table(headings: tuple[str, ...], rule: str, rows: list[tuple[str, ...]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([first, rule, *others])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu", type=Path, help="from `gemmsmith bench --save FILE` on a card")
    parser.add_argument("--cpu", type=Path, help="the same with `--device cpu`")
    parser.add_argument("--accuracy", type=Path, help="what `gemmsmith accuracy --json` printed on a card")
    parser.add_argument(
        "--by-data", type=Path, help="the same for `gemmsmith accuracy 2048 --by-data --json`"
    )
    given = parser.parse_args()
    for device, path in (("gpu", given.gpu), ("cpu", given.cpu)):
        if path is not None:
            keep(device, Run.load(path))
    if given.accuracy is not None:
        draw = ("accuracy", "--load", given.accuracy, "--plot", DOCS / "accuracy.png")
        subprocess.run([sys.executable, "-m", "gemmsmith", *draw], check=True)
        (DOCS / "accuracy.json").write_text(given.accuracy.read_text())
    if given.by_data is not None:
        (DOCS / "by_data.json").write_text(given.by_data.read_text())
    for page, name, text in derived():
        write(page, name, text)


if __name__ == "__main__":
    main()
