"""What is measured, and the speed that each row must reach."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from gemmsmith.bench import contractions, layers
from gemmsmith.bench.case import LAYOUTS, Case, Kind
from gemmsmith.bench.results import Goal
from gemmsmith.bench.rows.extremes import Data, ExtremeCase, GradedCase
from gemmsmith.bench.rows.fused import FusedCase
from gemmsmith.bench.rows.lists import ListCase
from gemmsmith.bench.rows.ragged import RaggedCase
from gemmsmith.bench.rows.structured import UpdateCase
from gemmsmith.bench.rows.weights import WeightsCase
from gemmsmith.core.dtypes import (
    DType,
    bfloat16,
    complex64,
    complex128,
    float8_e4m3fn,
    float16,
    float32,
    float64,
    int8,
)
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.precision import Mode
from gemmsmith.core.view import CPU, Device
from gemmsmith.planner.algorithm import Family
from gemmsmith.runtime.timing import DEFAULT_SECONDS

GPT2_BFLOAT16, GPT2_FLOAT32 = (f"GPT-2 small training step, 16 x 1024, {x}" for x in ("bfloat16", "float32"))
UNDER_JIT = "each of 32 products under jax.jit"
BERT_FLOAT32 = "BERT-base inference, 64 x 256, float32"
LLAMA_EAGER = "Llama-3.2-1B training step, 4 x 2048, eager"
LLAMA_COMPILED = "Llama-3.2-1B training step, 4 x 2048, layers and loss compiled"
LLAMA_FLOAT8 = 'four Llama-3-8B layers, training step, 4 x 2048, compiled, precision="float8"'
LLAMA_GENERATE = "Llama-3.2-1B generate, eager, each token"
LLAMA_INT4 = 'Llama-3-8B, one token in a CUDA graph, compiled, quantize="int4"'
QWEN_EXPERTS = "four Qwen3-30B-A3B layers, training step, 4 x 2048, eager"
GATED_MLP = "gated_mlp, forward and backward, 8192 tokens, 2048 to 8192, bfloat16"
FLOAT8_MLP = "gated_mlp in float8, forward and backward, 8192 tokens, 4096 to 14336, against bfloat16"
MOE = "moe, forward and backward, 16384 tokens, 2048 to 768, 8 of 128 experts, bfloat16"
CROSS_ENTROPY = "linear_cross_entropy, forward and backward, 8192 x 2048 x 128256, bfloat16"

# No estimate is fitted to the layers of this draw.
_UNSEEN_SEED, _UNSEEN_LAYERS = 1000, 48
_SWEEP_SIZE = 200
_QUICK_SWEEP_SIZE = 20
_SWEEP_SECONDS = 0.03
_LAYER_SECONDS = 0.05
_SWEEP_MOST_FLOPS = 1 << 37
_SWEEP_MOST_BYTES = 1 << 28


@dataclass(frozen=True)
class Workload:
    group: str
    # A product, a list of them, or the name of one of `measure.PROBES`.
    subject: Case | ListCase | str
    goal: Goal
    impl: Family | None = None
    # Names in `measure.PEERS` or `structured.PEERS`. None stands for the device's usual ones.
    peers: tuple[str, ...] | None = None
    seconds: float = DEFAULT_SECONDS
    quick: bool = False
    # With this goal, `impl="tile"` joins the same race and gets a row of its own.
    tile_goal: Goal | None = None

    @property
    def rows(self) -> list[Workload]:
        """What the report shows of it."""
        if self.tile_goal is None or self.impl is not None:
            return [self]
        return [self, replace(self, group=f'{self.group}, impl="tile"', goal=self.tile_goal, impl="tile")]


@dataclass(frozen=True)
class Draw:
    """Other problems for the groups that can draw them. By default, as many as the group has."""

    seed: int = 0
    count: int | None = None


DRAWN_GROUPS = ("layers", "float8-layers", "sweep")


def _card_workloads(draw: Draw | None) -> list[Workload]:
    sweep = draw or Draw()
    large, middle = Goal(0.97, 1.05), Goal(0.90, 1.05)
    return [
        Workload("dense", Case(4096, 4096, 4096, bfloat16, "nt"), large, "tile", quick=True),
        Workload("dense", Case(8192, 8192, 8192, bfloat16, "nt"), large, "tile"),
        Workload("dense", Case(4096, 4096, 4096, float16, "nn"), large, "tile", quick=True),
        Workload("dense", Case(4096, 4096, 4096, bfloat16, "tn"), large, "tile"),
        Workload("dense", Case(4096, 14336, 4096, bfloat16, "nt"), large, "tile"),
        Workload("dense", Case(4096, 4096, 14336, bfloat16, "nt"), large, "tile"),
        Workload("dense", Case(1024, 1024, 1024, bfloat16, "nt"), middle, "tile", quick=True),
        Workload("dense", Case(2048, 2048, 2048, bfloat16, "nt"), middle, "tile"),
        Workload("decode", Case(1, 14336, 4096, bfloat16, "nt"), Goal(0.95, 1.10), "tile", quick=True),
        Workload("decode", Case(16, 4096, 14336, bfloat16, "nt"), Goal(0.95, 1.10), "tile"),
        Workload("decode", Case(64, 6144, 4096, bfloat16, "nt"), Goal(0.95, 1.20), "tile", quick=True),
        Workload("decode", Case(128, 4096, 4096, bfloat16, "nt"), Goal(0.95, 1.20), "tile"),
        *_layer_workloads(draw),
        Workload("odd", Case(4095, 4097, 4093, bfloat16, "nt"), Goal(3.2, 4), quick=True),
        Workload("odd", Case(8192, 50257, 768, bfloat16, "nt"), Goal(4.5, 6)),
        Workload("odd", Case(768, 768, 50257, bfloat16, "nn"), Goal(2.2, 3.5)),
        Workload("batched", Case(512, 512, 64, bfloat16, "nt", 256), Goal(0.97, 1.1), quick=True),
        Workload("batched", Case(16, 32, 32, float16, "nt", 30000), Goal(1.7, 2.1)),
        Workload("batched", Case(2, 3, 4, float32, "nn", 163837), Goal(40, 50)),
        Workload("batched", Case(3, 3, 3, float32, "nn", 1000000), Goal(40, 50), quick=True),
        Workload("batched", Case(8, 8, 8, float64, "nn", 200000), Goal(5.5, 6.3)),
        *_float32_workloads(),
        *_contraction_workloads(),
        *_float64_workloads(),
        *_hard_workloads(),
        *_structured_workloads(),
        *_grouped_workloads(),
        *_list_workloads(),
        *_fused_workloads(),
        *_weight_workloads(),
        Workload("models", GATED_MLP, Goal(1.04, 1.15)),
        Workload("models", FLOAT8_MLP, Goal(1.35, 1.65)),
        Workload("models", CROSS_ENTROPY, Goal(1.04, 1.15)),
        Workload("models", MOE, Goal(1.3, 1.7)),
        Workload("models", GPT2_BFLOAT16, Goal(1.2, 1.35)),
        Workload("models", GPT2_FLOAT32, Goal(1.4, 1.6)),
        Workload("models", BERT_FLOAT32, Goal(1.5, 1.8)),
        Workload("accelerate", LLAMA_EAGER, Goal(1.18, 1.45)),
        Workload("accelerate", LLAMA_COMPILED, Goal(1.04, 1.15)),
        Workload("accelerate", LLAMA_FLOAT8, Goal(1.2, 1.45)),
        Workload("accelerate", LLAMA_GENERATE, Goal(0.98, 1.15)),
        Workload("accelerate", LLAMA_INT4, Goal(1.9, 2.6)),
        Workload("accelerate", QWEN_EXPERTS, Goal(1.2, 1.5)),
        *(
            Workload("sweep", case, Goal(0.9), peers=("cuBLAS",), seconds=_SWEEP_SECONDS)
            for case in random_cases(sweep.count or _SWEEP_SIZE, sweep.seed)
        ),
        Workload("host", "repeated call", Goal(1 / 1.25), quick=True),
        Workload("host", "planned call", Goal(1.0)),
        Workload("host", "repeated list call", Goal()),
        Workload("host", "call on a Parameter", Goal(0.95, 1.6)),
        Workload("host", "forward and backward", Goal(0.7, 1.0)),
        Workload("host", "each of 16 products under torch.compile", Goal(0.7, 1.3)),
        Workload("host", "call on int4 weights", Goal()),
        Workload("host", "gated_mlp call", Goal()),
        Workload("host", UNDER_JIT, Goal(0.8, 1.1)),
        Workload("host", "first compile", Goal(allowance=2.0)),
        Workload("host", "load from the disk cache", Goal(allowance=0.05)),
        Workload("host", "import", Goal(allowance=0.15)),
    ]


def _layer_workloads(draw: Draw | None) -> list[Workload]:
    wide, narrow = layers.PUBLISHED, layers.PUBLISHED_FLOAT8
    if draw is not None:
        wide = layers.draw(draw.seed, draw.count or len(wide))
        narrow = layers.draw_float8(draw.seed, draw.count or len(narrow))
    default, tile = (
        Goal(0.97, 1.0, mean_floor=1.04, mean_aim=1.12),
        Goal(0.9, 0.98, mean_floor=1.02, mean_aim=1.12),
    )
    groups = {"layers": wide, "drawn-layers": layers.draw(_UNSEEN_SEED, _UNSEEN_LAYERS)}
    cases = [(name, Case(m, n, k, bfloat16, way)) for name, each in groups.items() for m, n, k, way in each]
    scaled = [FusedCase(m, n, k, float8_e4m3fn, layout, ending="row scales") for m, n, k, layout in narrow]
    return [
        *(Workload(*x, default, None, ("cuBLAS",), _LAYER_SECONDS, tile_goal=tile) for x in cases),
        *(
            Workload("float8-layers", x, Goal(0.98, 1.1), None, ("torch._scaled_mm",), _LAYER_SECONDS)
            for x in scaled
        ),
    ]


def _float64_workloads() -> list[Workload]:
    """Where int8 products pay, where they do not, and where the guard leaves all to the native kernel."""
    rows = (
        (Case(8192, 8192, 8192, float64), Goal(1.35, 1.6)),
        (Case(4096, 4096, 4096, float64), Goal(1.05, 1.35)),
        (Case(8192, 8192, 8192, complex128), Goal(2.1, 2.9)),
        (Case(4096, 4096, 4096, complex128), Goal(1.7, 2.4)),
        (Case(1536, 1536, 1536, float64), Goal(0.97, 1.0)),
        (Case(8192, 8192, 256, float64), Goal(0.97, 1.0)),
        (Case(768, 768, 768, complex128), Goal(0.97, 1.0)),
        *((GradedCase(4096, 4096, 4096, dtype), Goal(0.8, 0.9)) for dtype in (float64, complex128)),
    )
    return [Workload("float64", case, goal) for case, goal in rows]


def _hard_workloads() -> list[Workload]:
    """Shapes and data at which a method that suits large squares gains nothing, or loses."""
    near, *spoilt = (ExtremeCase(4096, 4096, 4096, float32, data=data) for data in get_args(Data))
    rows = (
        (Case(256, 256, 256, float32, batch=200), Goal(1.5, 2.2)),
        (Case(1024, 1024, 64, float32, batch=96), Goal(1.35, 2.4)),
        (Case(8192, 8192, 128, float32), Goal(1.5, 2.6)),
        (Case(32, 32, 4000000, float32, "tn"), Goal(1.6, 2.4)),
        (Case(32, 8192, 8192, float32, "nt"), Goal(1.5, 2.2)),
        (Case(128, 8192, 8192, float32, "nt"), Goal(1.5, 2.2)),
        (Case(1024, 1024, 65536, float32, "tn"), Goal(1.8, 2.2)),
        (near, Goal(2.0, 2.4)),
        *((case, Goal(0.85, 1.5)) for case in spoilt),
        (Case(16, 16, 16, complex64, batch=20000), Goal(1.8, 2.6)),
        (Case(4000000, 4, 4, complex64), Goal(3, 4.4)),
    )
    gram = Case(5000, 5000, 5000, bfloat16, structure="gram")
    return [
        *(Workload("hard", case, goal) for case, goal in rows),
        Workload("hard", gram, Goal(1.7, 1.9), peers=("our dense", "cuBLAS dense")),
    ]


def _float32_workloads() -> list[Workload]:
    def row(
        size: int, goal: Goal, dtype: DType = float32, layout: str = "nn", mode: Mode = "full"
    ) -> Workload:
        case = Case(size, size, size, dtype, layout, precision=mode)
        quick = (size, dtype, layout) == (4096, float32, "nn") and mode in ("full", "tf32x3")
        return Workload("float32", case, goal, quick=quick)

    full, tf32x3, level = Goal(2.0, 2.4), Goal(3.3, 4.2), Goal(0.97, 1.0)
    return [
        *(row(4096, full, layout=layout) for layout in LAYOUTS),
        row(8192, full),
        row(4096, full, complex64),
        row(2048, Goal(1.6, 2.1)),
        row(1024, Goal(1.0, 1.8)),
        *(row(4096, tf32x3, layout=layout, mode="tf32x3") for layout in LAYOUTS),
        row(8192, tf32x3, mode="tf32x3"),
        row(4096, level, mode="tf32"),
        row(4096, level, mode="bf16"),
    ]


def _contraction_workloads() -> list[Workload]:
    cases = (*contractions.USUAL, *contractions.drawn())
    return [
        *(Workload("contractions", str(case), Goal(1.8, 2.5)) for case in contractions.CHEMISTRY),
        Workload("contractions", contractions.OFFLOADED, Goal(1.3, 2)),
        *(Workload("einsum", str(case), Goal(0.95), seconds=_SWEEP_SECONDS) for case in cases),
        *(Workload("einsum-eager", f"{case}, eager", Goal(0.95), seconds=_SWEEP_SECONDS) for case in cases),
    ]


def _structured_workloads() -> list[Workload]:
    dense, vendor = ("our dense", "cuBLAS dense"), ("cuBLAS routine", "cuBLAS dense")
    rows = (
        (bfloat16, 8192, dense, (Goal(1.5, 1.8), Goal(0.92, 1.0), Goal(1.7, 1.95))),
        (float32, 4096, vendor, (Goal(1.9, 2.6), Goal(1.9, 2.3), Goal(1.9, 2.8))),
        (float64, 4096, vendor, (Goal(0.95, 1.0),) * 3),
    )
    structures: tuple[Kind, ...] = ("triangular", "symmetric", "gram")
    return [
        Workload("structured", Case(n, n, n, dtype, structure=structure), goal, peers=peers)
        for dtype, n, peers, goals in rows
        for structure, goal in zip(structures, goals, strict=True)
    ]


def _grouped_workloads() -> list[Workload]:
    rows = (
        (8, (16384, 4096, 4096), Goal(1.0, 1.1)),
        (128, (32768, 1536, 2048), Goal(1.0, 1.3)),
        (64, (512, 2048, 2048), Goal(0.95, 1.05)),
    )
    cases = [
        *((RaggedCase(*sizes, bfloat16, "nt", groups=groups), goal) for groups, sizes, goal in rows),
        *((RaggedCase(*sizes, groups=groups, is_outer=True), Goal()) for groups, sizes, _ in rows[:2]),
    ]
    return [Workload("grouped", case, goal, peers=("torch._grouped_mm",)) for case, goal in cases]


def _list_workloads() -> list[Workload]:
    lists = (
        [Case(32 + 8 * i, 256, 256, layout="nt") for i in range(32)],
        [Case(1 + i % 16, 2048, 2048, layout="nt") for i in range(32)],
        [Case(201 + 40 * i, 1023, 1021, layout="nt") for i in range(16)],
        [Case(200 + 40 * i, 1024, 1024, layout="nt") for i in range(16)],
        [
            Case(1024, 4096, 2048, layout="nn"),
            Case(4096, 1024, 1536, layout="nt"),
            Case(2048, 2048, 4096, layout="tn"),
            Case(1536, 3072, 1024, layout="tt"),
            Case(3072, 2560, 2048, layout="nt"),
            Case(1280, 1024, 3072, layout="nn"),
            Case(2560, 4096, 1280, layout="tt"),
            Case(3584, 1792, 2560, layout="tn"),
        ],
    )
    return [Workload("lists", ListCase(tuple(each)), Goal(), peers=("torch.mm loop",)) for each in lists]


def _fused_workloads() -> list[Workload]:
    layer, cube = (8192, 3072, 768, bfloat16, "nt"), (8192, 8192, 8192)
    rows = (
        ("fused", FusedCase(*layer, ending="bias, GELU"), Goal(0.95, 1.1), "cuBLASLt"),
        ("fused", FusedCase(*layer, ending="SiLU gate"), Goal(1.6, 2.0), "eager PyTorch"),
        ("quantized", FusedCase(*cube, int8, "nt"), Goal(1.35, 1.7), "torch._int_mm"),
        (
            "quantized",
            FusedCase(*cube, float8_e4m3fn, "nt", ending="row scales"),
            Goal(0.95, 1.15),
            "torch._scaled_mm",
        ),
        (
            "quantized",
            FusedCase(*cube, float8_e4m3fn, "nt", ending="block scales"),
            Goal(0.95),
            "torch._scaled_mm",
        ),
    )
    return [Workload(group, case, goal, peers=(peer,)) for group, case, goal, peer in rows]


def _weight_workloads() -> list[Workload]:
    def case(m: int, n: int, k: int, name: str = "int4", experts: int = 0) -> WeightsCase:
        return WeightsCase(m, n, k, bfloat16, "nt", format=name, experts=experts)

    weights, dense = ((28672, 4096), (4096, 14336), (6144, 4096)), ("cuBLAS bfloat16",)
    aims = {1: 3.4, 16: 3.3, 64: 2.7, 128: 1.8, 2048: 0.97}
    floors = {"mxfp4": 2.2, "nvfp4": 2.2, "nf4": 1.8, "int8": 1.55, "float8_e4m3fn": 1.55}
    level = Goal(0.92, 1.1, mean_floor=1.05, mean_aim=1.15)
    rows = [
        *((case(m, *weights[0]), Goal(0.85 if m == 2048 else None, aim)) for m, aim in aims.items()),
        *((case(16, *weights[1], name), Goal(floor)) for name, floor in floors.items()),
        *((case(2048, *weights[1], name), Goal(0.85)) for name in floors),
    ]
    return [
        *(
            Workload("weights", case(m, n, k), level, peers=("Humming", "PyTorch int4"))
            for n, k in weights
            for m in (1, 16, 64, 128, 256, 2048)
        ),
        *(Workload("weight-formats", each, goal, peers=dense) for each, goal in rows),
        Workload("weight-formats", case(512, 2048, 2048, experts=64), Goal(2.2), peers=("our bfloat16",)),
    ]


def _cpu_workloads() -> list[Workload]:
    quick = {(float32, "nn"), (float32, "nt"), (float64, "nn")}
    return [
        *(
            Workload(
                "dense", Case(2048, 2048, 2048, dtype, layout), Goal(0.95), quick=(dtype, layout) in quick
            )
            for dtype in (float32, float64, complex128)
            for layout in LAYOUTS
        ),
        *(
            Workload(
                "16-bit",
                Case(1024, 1024, 1024, dtype),
                Goal(0.6),
                peers=("NumPy float32", "PyTorch"),
                quick=True,
            )
            for dtype in (float16, bfloat16)
        ),
        Workload("quantized", FusedCase(512, 512, 512, int8), Goal(8), peers=("NumPy int32",)),
        *_cpu_narrow_workloads(),
        Workload("batched", Case(3, 3, 3, float32, batch=1000000), Goal(3), quick=True),
        Workload("batched", Case(4, 4, 4, float32, batch=1000000), Goal(3), quick=True),
        *(
            Workload(
                "structured",
                Case(2048, 2048, 2048, float64, structure=each),
                Goal(1.5),
                peers=("NumPy dense",),
            )
            for each in ("triangular", "gram")
        ),
        *_cpu_block_workloads(),
        Workload("host", "repeated NumPy call", Goal(allowance=10e-6), quick=True),
        Workload("host", "import", Goal(allowance=0.15)),
    ]


def _cpu_narrow_workloads() -> list[Workload]:
    large, few = Goal(0.9, 1.1), Goal(1.0, 1.4)
    rows = (
        ("narrow", Case(1024, 1024, 1024, bfloat16, "nt"), large),
        ("narrow", FusedCase(1024, 1024, 1024, int8, "nt"), large),
        ("few-rows", Case(1, 4096, 4096, bfloat16, "nt"), few),
        ("few-rows", Case(16, 4096, 4096, bfloat16, "nt"), few),
        ("few-rows", Case(1, 4096, 4096, float16, "nt"), few),
        ("few-rows", FusedCase(32, 4096, 4096, int8, "nt"), few),
        ("few-rows", Case(16, 4096, 4096, float32, "nt"), Goal(1.0, 1.5)),
    )
    return [
        *(Workload(group, case, goal, peers=_cpu_peers(case.dtype)) for group, case, goal in rows),
        Workload(
            "few-rows",
            WeightsCase(1, 4096, 4096, bfloat16, "nt"),
            Goal(2.0, 3.5),
            peers=("PyTorch bfloat16",),
        ),
    ]


def _cpu_block_workloads() -> list[Workload]:
    """The parts of blocked algorithms: vectors, updates in place, and lists of small blocks."""
    sides, saving, rows = random.Random(0), Goal(1.2, 1.8), []
    sizes = [[sides.randint(4, 24) for _ in range(3)] for _ in range(500)]
    for dtype in (float64, float32):
        blocks = ListCase(tuple(Case(m, n, k, dtype) for m, n, k in sizes))
        rows += [
            Workload(
                "blocks", Case(2000, 1, 2000, dtype, structure="symmetric"), saving, peers=("our dense",)
            ),
            Workload(
                "blocks",
                UpdateCase(1280, 1280, 256, dtype, structure="gram"),
                saving,
                peers=("our dense update",),
            ),
            Workload("blocks", blocks, Goal(1.0, 3), peers=("NumPy loop", "torch.mm loop")),
        ]
    return rows


def _cpu_peers(dtype: DType) -> tuple[str, ...]:
    if dtype.itemsize > 2:
        return usual_peers(CPU)
    pytorch = ("PyTorch",) if dtype.itemsize == 2 else ("torch._int_mm",) if dtype is int8 else ()
    return "NumPy through float32", *pytorch


def random_cases(count: int, seed: int = 0) -> list[Case]:
    """Log-uniform sizes from 1 to 16384 in every layout, without those that would take too long."""
    generator = random.Random(seed)

    def size(largest: int, multiple: int = 1) -> int:
        return math.ceil(round(math.pow(largest, generator.random())) / multiple) * multiple

    cases: list[Case] = []
    while len(cases) < count:
        # Left to chance, almost no problem would have the aligned rows that most real ones have.
        multiple = generator.choice((1, 8))
        m, n, k = (size(16384, multiple) for _ in range(3))
        batch = size(4096) if generator.random() < 0.3 else 1
        case = Case(m, n, k, generator.choice((bfloat16, float16, float32)), generator.choice(LAYOUTS), batch)
        if case.flops <= _SWEEP_MOST_FLOPS and case.nbytes <= _SWEEP_MOST_BYTES:
            cases.append(case)
    return cases


def custom(case: Case, device: Device) -> Workload:
    """A product of the user's own, with no floor."""
    if case.dtype.itemsize > 1:
        return Workload("custom", case, Goal(), peers=_cpu_peers(case.dtype) if device == CPU else None)
    if case.batch > 1:
        raise ArgumentError(f"the benchmark takes no batches of {case.dtype}")
    on_cpu = _cpu_peers(case.dtype)
    narrow = FusedCase(case.m, case.n, case.k, case.dtype, case.layout)
    return Workload("custom", narrow, Goal(), peers=("cuBLAS",) if device.kind == "cuda" else on_cpu)


def usual_peers(device: Device) -> tuple[str, ...]:
    return ("cuBLAS", "PyTorch") if device.kind == "cuda" else ("NumPy", "PyTorch")


def select(
    device: Device, groups: Sequence[str] = (), *, quick: bool = False, draw: Draw | None = None
) -> list[Workload]:
    """The workloads of these groups, or of all. A quick run keeps a few of each."""
    by_group: dict[str, list[Workload]] = {}
    for workload in _card_workloads(draw) if device.kind == "cuda" else _cpu_workloads():
        by_group.setdefault(workload.group, []).append(workload)
    selected = []
    for group in dict.fromkeys(groups or by_group):
        if group not in by_group:
            raise ArgumentError(f"{device} has no group {group!r}: use any of {', '.join(by_group)}")
        rows = by_group[group]
        if quick:
            # A group with no quick rows runs only when it is asked for by name.
            rows = [row for row in rows if row.quick] or (rows[:_QUICK_SWEEP_SIZE] if groups else [])
        selected += rows
    return selected
