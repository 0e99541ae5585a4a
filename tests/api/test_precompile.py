"""`gs.precompile`: afterwards no call at one of its numbers of rows builds anything."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.dispatch.tuning import workers
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime import binaries, nvrtc, simulated
from gemmsmith.runtime.native import compiler
from support import fake_driver
from support.planning import idle_gpu
from support.products import assert_exact, reference, small_integers
from support.tuning import use_empty_cache

ROWS = [*range(1, 12), 16, 31, 64, 65, 127, 200, 513, 1000, 2049, 4096, 7001]
N, K = 1536, 1024


def empty(*shape, dtype=np.float16):
    return np.empty(shape, dtype)


def in_place(m):
    c = empty(m, N, dtype=np.float32)
    return (empty(m, K), empty(K, N), c), {"out": c}


def scaled(rows_of_scales, columns):
    def call(m):
        a, w = (empty(x, K, dtype=ml_dtypes.float8_e4m3fn) for x in (m, N))
        return (a, w.T), {"scale_a": empty(rows_of_scales(m), columns, dtype=np.float32)}

    return call


CALLS = {
    "forward": lambda m: ((empty(m, K), empty(N, K).T), {}),
    "by columns": lambda m: ((empty(K, m).T, empty(K, N)), {"out": empty(N, m).T}),
    "batch": lambda m: ((empty(3, m, K), empty(3, K, 64)), {"bias": empty(1, 64)}),
    "slice of a buffer": lambda m: ((empty(2, 8192, K)[:, :m], empty(K, N)), {}),
    "vector": lambda m: ((empty(m, K), empty(K), empty(m)), {}),
    "float32": lambda m: ((empty(m, K, dtype=np.float32), empty(K, N, dtype=np.float32)), {}),
    "in place": in_place,
    "gate": lambda m: (
        (empty(m, K), empty(K, N)),
        {"epilogue": lambda x, y: x * y, "epilogue_args": (empty(m, N),)},
    ),
    "row scales": scaled(lambda m: m, 1),
    "block scales": scaled(lambda m: -(-m // 128), K // 128),
    "outputs": lambda m: (
        (empty(m, K), empty(K, N)),
        {
            "epilogue": lambda x: (x, gs.ops.reduce_max(x, -1), gs.ops.reduce_sum(x, -2)),
            "out": (empty(N, m).T, empty(m), empty(N)),
        },
    ),
    "ragged": lambda m: (
        (gs.ragged_matmul, empty(m, K), empty(5, K, N), np.zeros(5, np.int32)),
        {"bias": empty(5, N)},
    ),
    "ragged outer": lambda m: ((gs.ragged_outer, empty(m, 256), empty(m, 128), np.zeros(5, np.int32)), {}),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "example"), [*((name, 5) for name in CALLS), ("forward", 1), ("by columns", 8)]
)
def test_it_loads_exactly_the_kernels_that_later_calls_load(name, example):
    with idle_gpu() as ahead:
        arguments, options = CALLS[name](example)
        count = gs.precompile(*arguments, rows=ROWS, **options)
    with idle_gpu() as later:
        for arguments, options in map(CALLS[name], ROWS):
            gs.plan(*arguments, **options)
    assert ahead.keys == later.keys
    assert count == len(later.keys) > 1


LAYERS = {
    "gated_mlp": lambda m: (empty(2, m, 256), empty(512, 256), empty(512, 256), empty(256, 512)),
    "moe": lambda m: (
        empty(m, 256),
        empty(4, 512, 256),
        empty(4, 256, 256),
        np.zeros((m, 2), int),
        empty(m, 2),
    ),
    "linear_cross_entropy": lambda m: (empty(m, 256), empty(1000, 256), np.zeros(m, int)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_it_loads_exactly_the_kernels_that_a_layer_runs(name):
    layer, rows = getattr(gs, name), [1, 9, 130, 1500]
    with idle_gpu() as ahead:
        count = gs.precompile(layer, *LAYERS[name](5), rows=rows)
    with idle_gpu() as later:
        for m in rows:
            layer(*LAYERS[name](m))
    assert ahead.keys == later.keys
    assert count == len(later.keys) > 1


@pytest.mark.parametrize("format", [None, "int8", "mxfp4"])
def test_operands_may_be_quantised(format):
    rows, w = [1, 2, 7, 16, 33, 130], gs.quantize(np.ones((256, 256), np.float16), format or "int4")
    inputs = [np.ones((m, 256), np.float16) for m in (5, *rows)]
    example, *others = [gs.quantize(x, format) for x in inputs] if format else inputs
    with idle_gpu() as ahead:
        gs.precompile(example, w.T, rows=rows)
    with idle_gpu() as later:
        for x in others:
            gs.plan(x, w.T)
    assert ahead.keys == later.keys


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "gemmsmith"])
def test_any_librarys_arrays_describe_the_call(library):
    module = pytest.importorskip(library)
    convert = gs.array if module is gs else module.asarray
    x, w = np.ones((4, 512), np.float16), np.ones((512, 256), np.float16)
    with idle_gpu() as theirs:
        gs.precompile(convert(x), convert(w), rows=ROWS)
    with idle_gpu() as numpys:
        gs.precompile(x, w, rows=ROWS)
    assert theirs.keys == numpys.keys != set()


def test_no_later_call_is_lowered_for_the_simulator(monkeypatch):
    rng, rows = np.random.default_rng(0), (1, 3, 20)
    x, w = small_integers(rng, (20, 64), "float16"), small_integers(rng, (40, 64), "float16")
    simulated._kernel_slot.cache_clear()
    with gs.simulate("sm_90a"):
        gs.precompile(x[:2], w.T, rows=rows)
        monkeypatch.setattr(Kernel, "lower", lambda *_: pytest.fail("a kernel was lowered"))
        for m in rows:
            assert_exact(gs.matmul(x[:m], w.T), reference(x[:m], w.T))


@pytest.mark.parametrize(("dtype", "options"), [("bfloat16", {}), ("float32", {"batch_invariant": True})])
def test_no_later_call_compiles_for_the_cpu(dtype, options):
    pytest.importorskip("llvmlite")
    rng, rows = np.random.default_rng(0), (1, 3, 70)
    x, w = small_integers(rng, (70, 256), dtype), small_integers(rng, (192, 256), dtype)
    compiler._load.cache_clear()
    assert gs.precompile(x[:2], w.T, rows=rows, out_dtype="float32", **options) == 0
    loaded = compiler._load.cache_info().misses
    for m in rows:
        assert_exact(gs.matmul(x[:m], w.T, out_dtype="float32", **options), reference(x[:m], w.T))
    assert compiler._load.cache_info().misses == loaded > 0


def test_other_processes_build_a_cards_kernels(tmp_path, monkeypatch):
    use_empty_cache(tmp_path, monkeypatch)
    monkeypatch.setattr(workers, "processors", lambda: 2)
    monkeypatch.setattr(nvrtc, "build", lambda *_: pytest.fail("a kernel was built in this process"))
    with fake_driver.installed():
        x, w = (gs.array(np.ones(shape, np.float32), device="cuda") for shape in ((2, 64), (64, 64)))
        assert gs.precompile(x, w, rows=range(1, 5), kernel="vector") == 4


@pytest.mark.gpu
def test_no_later_call_on_a_card_needs_a_binary(monkeypatch):
    rng, rows = np.random.default_rng(0), (1, 5, 40, 300, 1100)
    x, w = small_integers(rng, (1100, 328), "float16"), small_integers(rng, (328, 712), "float16")
    weights, options = gs.array(w, device="cuda"), {"impl": "tile", "out_dtype": "float32"}
    assert gs.precompile(gs.array(x[:2], device="cuda"), weights, rows=rows, **options) > 1
    monkeypatch.setattr(binaries, "obtain", lambda *_: pytest.fail("a kernel was built or read"))
    for m in rows:
        result = gs.matmul(gs.array(x[:m], device="cuda"), weights, **options)
        assert_exact(result.numpy(), reference(x[:m], w))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((), {"rows": 512}, TypeError, "rows must hold integers"),
        ((), {"rows": [1.5]}, TypeError, "rows must hold integers"),
        ((), {"rows": [4, -1]}, ValueError, "negative"),
        ((), {"rows": range(10**12)}, ValueError, "more than 131072"),
        ((), {"row": [1]}, TypeError, "no option 'row'"),
        ((), {"rows": [], "bias": empty(7)}, ValueError, "does not broadcast"),
        ((empty(4), empty(4, 4)), {}, ValueError, "axis of rows"),
        ((empty(0, 4), empty(4, 4)), {}, ValueError, "no rows"),
        ((empty(1, 4), empty(4, 4), empty(1, 4)), {}, ValueError, "at least two rows"),
        ((gs.triangular(empty(4, 4)), empty(4, 4)), {}, ValueError, "structured"),
        ((gs.einsum, "ij,jk", empty(4, 4), empty(4, 4)), {}, ValueError, "gs.plan builds its kernels"),
        ((gs.gated_mlp, empty(4), *[empty(4, 4)] * 3), {}, ValueError, "a few rows"),
        ((gs.gated_mlp, empty(4, 5), *[empty(4, 4)] * 3), {"rows": []}, ValueError, "shape"),
        ((gs.gram, empty(4, 4)), {}, ValueError, "structured"),
        ((gs.grouped_matmul, [empty(4, 4)], [empty(4, 4)]), {}, ValueError, "one product"),
    ],
)
def test_refusals(arguments, options, error, words):
    with pytest.raises(error, match=words):
        gs.precompile(*(arguments or (empty(4, 4), empty(4, 4))), **options)
