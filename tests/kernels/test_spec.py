"""What a GemmSpec reports of its kernel, against the kernel that is compiled from it."""

import subprocess
import sys
from dataclasses import replace

import pytest

from gemmsmith.compiler.driver import lower
from gemmsmith.compiler.options import Options
from gemmsmith.core.dtypes import (
    bfloat16,
    complex128,
    float8_e4m3fn,
    float16,
    float32,
    float64,
    int8,
    int32,
    uint32,
)
from gemmsmith.core.precision import SCHEMES
from gemmsmith.core.quantization import NF4_VALUES
from gemmsmith.core.structure import Pattern, Structure
from gemmsmith.core.targets import TARGETS
from gemmsmith.kernels.gemm.kernel import kernel
from gemmsmith.kernels.gemm.spec import (
    Decode,
    Fragments,
    GemmSpec,
    GroupScales,
    Guard,
    Load,
    LoadBeside,
    LoadCodes,
    LoadFloat64,
    LoadGathered,
    LoadJoined,
    LoadMicroscaled,
    LoadMixed,
    LoadRepeatingRows,
    LoadSlices,
    LoadTriangle,
    LoadUnsplit,
    Microscale,
    Part,
    Promote,
    Schedule,
    Split,
    Store,
    StoreComplex,
    Tiling,
)
from gemmsmith.kernels.residues.spec import PASSED, StoreResidues, StoreVerdicts
from gemmsmith.kernels.slices.spec import SourceSpec
from gemmsmith.kernels.spec import BlockScaleSpec, EpilogueSpec, RaggedSpec, TensorSpec

HALVES, FLOATS = TensorSpec(float16, -1, 16), TensorSpec(float32, -1, 16)
SM80, SM90, SM100 = ALL = "sm_80", "sm_90a", "sm_100a"
MOST_SPARE_BYTES = 5 * 1024


def spec_for(target, tiling=(), **parts):
    main_loop, load = TARGETS[target].tensor_core, Load(float16, k_major=True)
    store = Store("staged" if main_loop == "mma" else "tma")
    tiles = replace(Tiling(128, 64, 64, 2, 2), **dict(tiling))
    dense = GemmSpec(
        main_loop, tiles, load, load, float32, EpilogueSpec(HALVES, float32), store, 1, (1, 8, 8)
    )
    return replace(dense, **parts)


def sliced(name):
    scheme = SCHEMES[name]
    load = LoadSlices(scheme.dtype, True, scheme, SourceSpec(FLOATS, k_major=True))
    return {"a": load, "b": load, "accumulate": Guard(scheme), "tiling": {"block_k": 32}}


def unsplit():
    load = LoadUnsplit(float32, True, SCHEMES["bf16x6"], SourceSpec(FLOATS, k_major=True), has_ranges=True)
    return {
        **sliced("bf16x6"),
        "a": load,
        "b": load,
        "transform": Split(),
        "tiling": {"block_k": 32, "block_n": 32},
    }


def scaled(dtype, span):
    scales = BlockScaleSpec("a", 1, float32, True), BlockScaleSpec("b", span, float32, True)
    return {"a": Load(dtype, True), "b": Load(dtype, True), "accumulate": Promote(scales)}


def residues(store):
    epilogue, load = EpilogueSpec(TensorSpec(int8, -1, 16), int32), Load(int8, True)
    parts = {"accumulator": int32, "epilogue": epilogue, "store": store, "multiples": (1, 16, 1)}
    return {"a": load, "b": load, "schedule": Schedule(only=PASSED), **parts}


PAIRS = TensorSpec(complex128, None, 16)
COMPLEX = {
    **dict.fromkeys("ab", LoadFloat64(complex128, True, PAIRS)),
    "accumulator": float64,
    "epilogue": EpilogueSpec(PAIRS, complex128),
    "transform": Fragments(),
    "store": StoreComplex("direct"),
    "tiling": {"block_m": 64, "block_n": 16, "block_k": 8},
}
DECODED = {"a": LoadCodes(int8, True), "b": Load(bfloat16, True), "transform": Decode()}
NF4 = LoadCodes(uint32, True, NF4_VALUES, GroupScales(float32, 32))
PREFETCHED = {
    "store": Store("tma", ("c",)),
    "epilogue": EpilogueSpec(HALVES, float32, HALVES, "host", "host"),
}
# Each with the generations that have it.
PARTS = {
    "dense": (ALL, {}),
    "pair": ([SM100], {"tiling": {"cluster_m": 2}}),
    "repeating rows": (
        [SM90],
        {"a": LoadRepeatingRows(float16, True), "tiling": {"block_m": 64, "num_consumers": 1}},
    ),
    "gathered": ([SM90], {"a": LoadGathered(float16, True), "schedule": Schedule(ragged=RaggedSpec("m"))}),
    "triangle": ([SM90, SM100], {"a": LoadTriangle(float16, True, Structure("triangular", "lower"))}),
    "transposing": ([SM90], {"a": LoadMixed(float16, True, False, True), "schedule": Schedule(capacity=2)}),
    "strided": (
        [SM80],
        {
            "a": LoadMixed(float16, True, True, True),
            "schedule": Schedule(capacity=2),
            "tiling": {"num_stages": 1},
        },
    ),
    "bytes": ([SM90], DECODED),
    "nibbles": ([SM80, SM90], {**DECODED, "a": NF4}),
    "microscaled": (
        [SM100],
        {
            **dict.fromkeys("ab", LoadMicroscaled(float8_e4m3fn, True)),
            "transform": Microscale(),
            "tiling": {"block_n": 128, "block_k": 128},
        },
    ),
    "beside": ([SM90], {"b": LoadBeside(float16, True), "tiling": {"block_n": 128}}),
    "joined": ([SM90, SM100], dict.fromkeys("ab", LoadJoined(float16, True))),
    "cluster split-K": ([SM90], {"tiling": {"cluster_k": 3}}),
    "transposed": (
        [SM90],
        {
            "store": Store("tma", transposed=True),
            "epilogue": EpilogueSpec(TensorSpec(float16, -2, 16), float32),
        },
    ),
    "mirrored": (ALL, {"schedule": Schedule(pattern=Pattern(gram=True))}),
    "ragged split-K": (
        ALL,
        {"schedule": Schedule(True, ragged=RaggedSpec("m")), "epilogue": EpilogueSpec(FLOATS, float32)},
    ),
    "block scales": ([SM90, SM100], scaled(float8_e4m3fn, 128)),
    "column scales": (ALL, scaled(float16, 1)),
    **{name: (ALL, sliced(name)) for name in ("bf16x6", "f16x3")},
    "split in the kernel": ([SM80, SM90], unsplit()),
    "complex128": ([SM80], COMPLEX),
    "residues": ([SM90, SM100], residues(StoreResidues("tma"))),
    "verdicts": (ALL, residues(StoreVerdicts("direct"))),
    "direct": (ALL, {"store": Store("direct")}),
    "narrow last chunk": ([SM90, SM100], {"tiling": {"block_n": 160}}),
    "deferred": ([SM90], {"tiling": {"defer_store": True}}),
    "prefetched": ([SM90], {**PREFETCHED, "tiling": {"block_m": 64, "ping_pong": True}}),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "target"), [(name, x) for name, (targets, _) in PARTS.items() for x in targets]
)
def test_a_spec_bounds_its_kernels_shared_memory_closely(name, target):
    spec = spec_for(target, **PARTS[name][1])
    compiled = lower(kernel(spec).program, TARGETS[target], Options(warp_specialise=False, tma=False))
    reported = spec.fixed_shared_bytes + spec.tiling.num_stages * spec.stage_bytes
    assert 0 <= reported - compiled.signature.launch_shared_bytes <= MOST_SPARE_BYTES
    assert spec.stages_within(reported) == spec.tiling.num_stages


def test_every_kind_of_part_is_measured():
    def kinds(base):
        return {kind for each in base.__subclasses__() for kind in (each, *kinds(each))}

    specs = (spec_for(targets[0], **parts) for targets, parts in PARTS.values())
    assert {type(part) for spec in specs for part in spec.parts} == kinds(Part)


@pytest.mark.parametrize(
    ("target", "parts", "cause"),
    [
        (SM100, DECODED, "mma or wgmma"),
        (SM90, {**DECODED, "a": Load(int8, True)}, "only Decode takes codes"),
        (SM100, unsplit(), "mma or wgmma"),
        (SM90, {"schedule": Schedule(True, Pattern(a="lower"))}, "neither split-K"),
        (SM90, {**sliced("f16"), "schedule": Schedule(capacity=2)}, "fallback mask"),
        (SM90, {"schedule": Schedule(ragged=RaggedSpec("k"))}, "K-major operand"),
        (SM90, {"schedule": Schedule(ragged=RaggedSpec("n"))}, "next group"),
    ],
)
def test_parts_that_conflict_are_refused(target, parts, cause):
    with pytest.raises(ValueError, match=cause):
        kernel(spec_for(target, **parts))


def test_specs_load_no_language():
    script = "import sys, gemmsmith.kernels.gemm.spec; assert 'gemmsmith.language' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
