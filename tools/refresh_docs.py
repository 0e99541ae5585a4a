"""Writes saved runs into the manual, between each `<!-- NAME -->` and the next `<!-- end -->`.

    python tools/refresh_docs.py --gpu gpu.json --cpu cpu.json --accuracy accuracy.json --by-data by_data.json

`--layers` and `--models` take further runs on a card. Any of them may be left out.
The README's figures are then taken from results.md and accuracy.json.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
# What the README calls each headline, and a pattern for the workloads of the GPU's run that it sums up.
HEADLINES = {
    "float32 4096³, at full precision": r"float32 nn 4096,4096,4096",
    "bfloat16 with odd sizes, such as GPT-2's output layer": r"bfloat16 \w\w \S*(4097|50257)\S*",
    "A million float32 3x3 matrices": r"float32 nn 1000000 x 3,3,3",
    "int8 8192³": r"int8 nt 8192,8192,8192",
}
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
# The long groups that it sums up.
SUMMARIES = {
    "sweep": "random problems",
    "layers": "bfloat16 products of language models' layers",
    "float8-layers": "float8 products of those layers, against `torch._scaled_mm`",
    "weights": "products with int4 weights, against Humming",
}


def _region(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def read(page: Path, name: str) -> str:
    (text,) = _region(name).findall(page.read_text())
    return text.strip()


def write(page: Path, name: str, text: str) -> None:
    read(page, name)
    page.write_text(_region(name).sub(lambda _: f"{text.strip()}\n\n", page.read_text()))


def derived() -> list[tuple[Path, str, str]]:
    """Each page and region that repeats figures from elsewhere, with the text that it should have."""
    accuracy = json.loads((DOCS / "accuracy.json").read_text())
    by_data = json.loads((DOCS / "by_data.json").read_text())
    models, *runs = (read(DOCS / "results.md", name) for name in ("models", "gpu", "layers"))
    return [
        (DOCS.parent / "README.md", "models", _models(models, *runs)),
        (DOCS.parent / "README.md", "headlines", _headlines(*runs, accuracy)),
        (DOCS / "precision.md", "accuracy", _accuracy_table(accuracy)),
        (DOCS / "precision.md", "by-data", _by_data_table(by_data)),
    ]


def _speedups(run: str) -> list[tuple[str, str]]:
    return re.findall(r"^\| (.+?) \|.*? \| ([\d.]+)x \|", run, re.MULTILINE)


def _models(*runs: str) -> str:
    """Each from the first run that measured it, if any did."""
    rows = []
    for title, (pattern, cause) in MODELS.items():
        found = [(x, run) for run in runs for name, x in _speedups(run) if re.fullmatch(pattern, name)]
        for figure, run in found[:1]:
            card = "" if _card(run) == _card(runs[0]) else f" ({_card(run)})"
            rows.append((title + card, f"{figure}x", cause))
    return (
        f"On an {_card(runs[0])}, against the same Transformers model without `accelerate`, with random "
        "weights, and in bfloat16 unless a row says otherwise:\n\n"
        + _table(("Model", "Speed-up", "Why"), "|---|--:|---|", rows)
    )


def _headlines(results: str, layers: str, accuracy: dict) -> str:
    speedups = _speedups(results)
    rows = []
    for title, pattern in HEADLINES.items():
        found = sorted({figure for name, figure in speedups if re.fullmatch(pattern, name)}, key=float)
        rows.append((title, f"{found[0]}x" + f" to {found[-1]}x" * (len(found) > 1)))
    for run in (results, layers):
        card = "" if _card(run) == _card(results) else f" ({_card(run)})"
        for group, text in re.findall(r"^### (.*?)\n(.*?)(?=^###|\Z)", run, re.MULTILINE | re.DOTALL):
            if group in SUMMARIES:
                count, mean, worst = re.search(
                    r"of (\d+) problems.*mean ([\d.]+), worst ([\d.]+),", text
                ).groups()
                rows.append(
                    (f"{count} {SUMMARIES[group]}{card}: geometric mean; worst", f"{mean}x; {worst}x")
                )

    modes = {(row["library"], row["mode"]): row for row in accuracy["rows"]}
    ours, cublas = modes["gemmsmith", "full"], modes["cuBLAS", "native"]
    return (
        f"On an {_card(results)}, against the faster of cuBLAS and PyTorch, in one process and on the same "
        "data:\n\n"
        f"{_table(('Product', 'Speed-up'), '|---|--:|', rows)}\n\n"
        f'The picture is a separate run. There the default, `"full"`, is '
        f"{cublas['microseconds'] / ours['microseconds']:.1f}x as fast as cuBLAS, with an error of "
        f"{_error(ours)} against its {_error(cublas)} on {accuracy['data']} data. Where one or two terms "
        "dominate each sum, [cuBLAS has less error](docs/precision.md#error-by-kind-of-data)."
    )


def _accuracy_table(accuracy: dict) -> str:
    machine, headings = accuracy["machine"], ("Library", "Mode", "µs", "TFLOP/s", "Relative error")
    rows = [
        (x["library"], f"`{x['mode']}`", f"{x['microseconds']:.0f}", f"{x['teraflops']:.0f}", _error(x))
        for x in accuracy["rows"]
    ]
    return (
        f"From `gemmsmith accuracy --json` on an {_card(str(machine))}, for {accuracy['problem']} and "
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
        f"From `gemmsmith accuracy --by-data --json` on an {_card(str(survey['machine']))}, for "
        f'{survey["problem"]}, with cuBLAS {survey["machine"]["cuBLAS"]}. `"full"` ran as '
        f"`{survey['arithmetic']}`. The errors are relative, and the last column is the worst element's "
        "share of `gs.error_bound`:\n\n" + _table(headings, "|---|--:|--:|--:|--:|", rows)
    )


def _card(description: str) -> str:
    return re.search(r"NVIDIA \w+", description).group()


def _error(row: dict, column: str = "error") -> str:
    return f"{row[column]:.1e}".replace("e-0", "e-")


def _table(headings: tuple[str, ...], rule: str, rows: list[tuple[str, ...]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([first, rule, *others])


def _gemmsmith(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "gemmsmith", *map(str, arguments)], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu", type=Path, help="from `gemmsmith bench --save FILE` on a card")
    parser.add_argument("--layers", type=Path, help="the same for the groups of layers and weights")
    parser.add_argument("--models", type=Path, help="the same for the group of `accelerate`")
    parser.add_argument("--cpu", type=Path, help="the same with `--device cpu`")
    parser.add_argument("--accuracy", type=Path, help="what `gemmsmith accuracy --json` printed on a card")
    parser.add_argument(
        "--by-data", type=Path, help="the same for `gemmsmith accuracy 2048 --by-data --json`"
    )
    given = parser.parse_args()
    for name in ("gpu", "layers", "models", "cpu"):
        if (run := getattr(given, name)) is not None:
            write(DOCS / "results.md", name, _gemmsmith("bench", "--load", run, "--markdown", "--goals"))
    if given.accuracy is not None:
        _gemmsmith("accuracy", "--load", given.accuracy, "--plot", DOCS / "accuracy.png")
        (DOCS / "accuracy.json").write_text(given.accuracy.read_text())
    if given.by_data is not None:
        (DOCS / "by_data.json").write_text(given.by_data.read_text())
    for page, name, text in derived():
        write(page, name, text)


if __name__ == "__main__":
    main()
