"""Measures the steps of docs/tutorial.md beside cuBLAS on a Hopper card, and each example's cold compile.

Without a card it prints the compile times alone. An argument replaces the size, 4096.
"""

import functools
import importlib
import os
import sys
import tempfile
import time

import gemmsmith as gs
from gemmsmith.bench import contenders
from gemmsmith.bench.case import Case
from gemmsmith.bench.workbench import Contender, Workbench, describe
from gemmsmith.core.view import Device
from gemmsmith.runtime.gpu import gpu_for

NO_TMA = {gs.PassConfigKey.TL_DISABLE_TMA_LOWER: True}
NO_WGMMA = {gs.PassConfigKey.TL_DISABLE_WGMMA: True}
SQUARE = {"M": 4096, "N": 4096, "K": 4096}
# Each example's kernel, and sizes to compile it for.
EXAMPLES = {
    "01_plain": ("matmul", SQUARE),
    "02_persistent": ("matmul", {**SQUARE, "blocks": 132}),
    "03_split_k": ("matmul_add", {"M": 128, "N": 4096, "K": 16384, "splits": 4}),
    "04_stream_k": ("matmul", {**SQUARE, "blocks": 132}),
    "05_grouped": ("matmul", {"G": 8, "N": 4096, "K": 4096}),
    "06_block_sparse": ("matmul", SQUARE),
    "07_float8_block_scales": ("matmul", SQUARE),
    "08_warp_specialised": ("matmul", {**SQUARE, "clusters": 66}),
    "09_attention": ("attention", {"H": 32, "L": 4096, "D": 128}),
    "10_int4": ("matmul", {**SQUARE, "M": 16}),
    "11_attention_backward": ("gradients", {"H": 32, "L": 4096, "D": 64}),
    "12_split_decoder": ("decode", {"H": 8, "G": 8, "L": 32768, "D": 128}),
    "13_convolution": ("convolve", {"N": 32, "H": 56, "W": 56, "C": 128, "R": 3, "F": 128}),
    "14_blackwell_persistent": ("matmul", {**SQUARE, "pairs": 74}),
    "15_blackwell_block_scales": ("matmul", SQUARE),
}


def kernel_of(example, **options):
    """The example's kernel, with other options for `gs.jit`."""
    original = getattr(importlib.import_module(example), EXAMPLES[example][0])
    return gs.jit(**options)(original.__wrapped__)


def steps(multiprocessors):
    """The kernel of each step, and of four variants, to call as `step(a, b, c)`."""

    def step(example, pass_configs=None, **settings):
        return functools.partial(kernel_of(example, pass_configs=pass_configs), **settings)

    square = {"block_n": 128, "block_k": 64, "stages": 3, "threads": 128, "panel": 0}
    wide = {"block_n": 256, "block_k": 64, "threads": 256}
    return {
        "1. A serial loop": step("01_plain", NO_TMA | NO_WGMMA, **square | {"stages": 0}),
        "2. Three stages of `cp.async`": step("01_plain", NO_TMA | NO_WGMMA, **square),
        "3. `wgmma`": step("01_plain", NO_TMA, **square),
        "4. 128x256 tiles, fed by TMA": step("01_plain", **wide),
        "5. Persistent blocks": step("02_persistent", **wide, stages=3, blocks=multiprocessors),
        "Step 3 with only the larger tiles": step("01_plain", NO_TMA, **wide),
        "Step 3 with only TMA": step("01_plain", **square),
        "Step 4 with `block_k=32`, the default": step("01_plain"),
        "Step 5 by hand, in clusters": step("08_warp_specialised", clusters=multiprocessors // 2),
    }


def print_compile_times():
    print("| Example | Cold compile, s |\n|---|---:|")
    for example, (_, sizes) in EXAMPLES.items():
        start = time.perf_counter()
        try:
            target = "sm_100a" if "blackwell" in example else "sm_90a"
            _ = kernel_of(example, target=target).compile(**sizes).cubins
            print(f"| `{example}.py` | {time.perf_counter() - start:.2f} |")
        except Exception as error:
            print(f"| `{example}.py` | failed |")
            print(describe(error), file=sys.stderr)


def print_speeds(gpu, size):
    bench = Workbench(gpu.device)
    field = {
        name: Contender(functools.partial(multiply, step, bench.stream), convert=gs.array)
        for name, step in steps(gpu.multiprocessors).items()
    }
    try:
        field["cuBLAS"] = contenders.cublas(bench)
    except gs.UnavailableError as error:
        print(f"cuBLAS is left out: {error}", file=sys.stderr)
    operands = bench.operands(Case.parse(str(size), dtype="bfloat16", layout="nt"))
    # The first two steps draw little power, which leaves the clock high for whoever comes next. So they race
    # apart from the rest.
    slow = {name: field.pop(name) for name in list(field)[:2]}
    outcomes = bench.compare(operands, slow) | bench.compare(operands, field, seconds=0.5)
    peer = outcomes["cuBLAS"].seconds if "cuBLAS" in outcomes else None
    print(f"\n{gpu.name}, bfloat16, {size}^3, A @ B.T\n")
    print("| Step | us | TFLOP/s | Of cuBLAS |\n|---|---:|---:|---:|")
    for name, (seconds, fault) in outcomes.items():
        if fault is None:
            teraflops, ratio = 2e-12 * size**3 / seconds, f"{peer / seconds:.2f}" if peer else ""
            print(f"| {name} | {seconds * 1e6:.0f} | {teraflops:.0f} | {ratio} |")
        else:
            print(f"| {name} | failed | | |")
            print(fault, file=sys.stderr)


def multiply(step, stream, a, b, out):
    # The benchmark's `b` is K by N, stored by columns.
    step(a, b.T, out, stream=stream)


def main():
    with tempfile.TemporaryDirectory() as empty:
        os.environ["GEMMSMITH_CACHE_DIR"] = empty
        print_compile_times()
        try:
            gpu = gpu_for(Device("cuda", 0))
        except gs.UnavailableError as error:
            print(f"\nNo step is timed: {error}")
        else:
            print_speeds(gpu, int(sys.argv[1]) if len(sys.argv) > 1 else 4096)


if __name__ == "__main__":
    main()
