"""What users may have stored: the calls and the model behind the files of `tests/stored/`.

To add a release's files, run `python -m support.stored tests/stored/COMMIT` with that release on the path.
Files that are there never change.
"""

from __future__ import annotations

import contextlib
import gzip
import importlib
import linecache
import pickle
import pkgutil
import sys
from pathlib import Path

import numpy as np

import gemmsmith as gs
from support.products import dtype_of, small_integers

TARGET, SMS = "sm_90a", 132


def blank(dtype, *shape):
    return np.empty(shape, dtype_of(dtype))


def _tuned_calls():
    """By name, a product with its arguments, and the candidate that its record names."""
    x, w, ends = blank("bfloat16", 600, 512), blank("bfloat16", 4, 512, 768), np.zeros(4, np.int32)
    wide, experts = blank("float32", 2048, 512), blank("float32", 4, 512, 768)
    square, bytes_ = blank("float16", 1024, 1024), blank("float8_e4m3fn", 512, 1024)
    fused = {
        "bias": w[0, 0],
        "epilogue": lambda v, g: v * g + 0.5,
        "epilogue_args": (2.0,),
        "scale_a": x[:, :1],
    }
    blocks = {"scale_a": blank("float32", 512, 8), "scale_b": blank("float32", 8, 4)}
    return {
        "dense": (gs.matmul, (x, w[0]), {}, "gemm"),
        "batched": (gs.matmul, (x, w[:, :, 1:]), {"c": blank("float32", 767), "alpha": 2}, "gemm"),
        "device scalar": (gs.matmul, (x[:30], w[0]), {"alpha": blank("float32")}, "gemm"),
        "fused": (gs.matmul, (x, w[0]), fused, "gemm"),
        "block scales": (gs.matmul, (bytes_, bytes_.T), blocks, "gemm"),
        "invariant": (gs.matmul, (x, w[1]), {"batch_invariant": True}, "gemm"),
        "split": (gs.matmul, (wide, experts[0]), {}, "split"),
        "split in a mode": (gs.matmul, (wide, experts[0]), {"precision": "tf32x3"}, "split"),
        "conjugated": (
            gs.matmul,
            (gs.conj(blank("complex64", 512, 512)), blank("complex64", 512, 640)),
            {},
            "split",
        ),
        "small": (gs.matmul, (blank("float16", 900, 32, 32),) * 2, {}, "small"),
        "tiny": (gs.matmul, (blank("float32", 9000, 4, 4),) * 2, {}, "tiny"),
        "vector": (gs.matmul, (square, square[0]), {}, "vector"),
        "plain": (gs.matmul, (blank("int32", 200, 900), blank("int32", 900, 100)), {}, "plain"),
        "triangular": (gs.matmul, (gs.triangular(square, "upper", unit=True), square), {}, "stored"),
        "symmetric": (gs.matmul, (square, gs.symmetric(square)), {}, "gemm"),
        "gram": (gs.gram, (square,), {}, "gemm"),
        "ragged": (gs.ragged_matmul, (x, w, ends), {"bias": w[:, 0]}, "ragged"),
        "ragged outer": (gs.ragged_outer, (x, x, np.zeros(8, np.int64)[::2]), {}, "ragged"),
        "ragged split": (gs.ragged_matmul, (wide, experts, ends), {}, "ragged split"),
        "ragged plain": (gs.ragged_outer, (wide, wide, ends), {"precision": "native"}, "ragged plain"),
    }


TUNED = _tuned_calls()

# Epilogues of a sum, an array of integers and a mask, no two of them alike.
EPILOGUES = {
    "remainder": lambda x, i, mask: x % 3,
    "other remainder": lambda x, i, mask: x % 4,
    "quotient": lambda x, i, mask: 7 // x + x // i,
    "root": lambda x, i, mask: x**0.5,
    "parity": lambda x, i, mask: gs.ops.where((i % 2 == 0) & mask, x, 0),
    "arithmetic": lambda x, i, mask: x * (2 * i**2 - 1) + gs.ops.clip(i, 0, 5),
    "signs": lambda x, i, mask: x * abs(i) + -i + mask * -2,
    "divisor": lambda x, i, mask: x + 100 // i + 9 % (i + 1),
    "choice": lambda x, i, mask: x * gs.ops.where(i, i, 1) + (i > 2.0),
}
FACTOR_TYPES = ("float16", "int8")


def explain_epilogue(name, dtype):
    x, arguments = blank(dtype, 512, 512), (blank("int32", 512), np.zeros(512, bool))
    return gs.explain(x, x.T, epilogue=EPILOGUES[name], epilogue_args=arguments)


def explanations():
    calls = {**TUNED, "list": (gs.grouped_matmul, ([blank("int32", 9, 9)],) * 2, {}, "")}
    with gs.simulate(TARGET, multiprocessors=SMS):
        return {name: gs.explain(f, *x, **options) for name, (f, x, options, _) in calls.items()}


def public(name):
    """Such as "language.copy"."""
    return pkgutil.resolve_name(f"gemmsmith.{name}")


A, B, C = (small_integers(np.random.default_rng(seed), (6, 6), "float32") for seed in range(3))
ENDS = np.array([2, 5])
# By name, a product, its operands, the arrays that each call of its plan passes, and its other options.
PLANNED = {
    "bare": (gs.matmul, (A, B), {}, {}),
    "scaled": (gs.matmul, (A, B, C), {}, {"alpha": 2, "beta": np.array(3.0), "out_dtype": "float64"}),
    "fused": (gs.matmul, (A, B), {"bias": C[0]}, {"epilogue": "relu", "scale_b": 2.0, "impl": "blas"}),
    "function": (gs.matmul, (A, B), {}, {"epilogue": gs.ops.maximum, "epilogue_args": (1.5,)}),
    "structured": (gs.matmul, (gs.triangular(A, "upper"), B), {}, {"batch_invariant": True}),
    "gram": (gs.gram, (A,), {}, {"alpha": -1, "precision": "native"}),
    "ragged": (gs.ragged_matmul, (A, np.stack([B, C]), ENDS), {}, {"bias": 1.0}),
    "ragged outer": (gs.ragged_outer, (A, B, ENDS), {}, {"alpha": 3}),
    "list": (gs.grouped_matmul, ([A, B[:2]], [B, C]), {}, {"alpha": [2, 3], "epilogue": "relu"}),
}


def model():
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.GELU(), torch.nn.Linear(5, 3))


def products(a, b, ends):
    """What the exported graph computes."""
    fused = gs.matmul(
        a, b, a, alpha=2.0, beta=0.5, bias=b[0], epilogue=lambda x, y: x * y + 1, epilogue_args=(a,)
    )
    marked = gs.matmul(gs.triangular(a, "upper", unit=True).T, b, out_dtype="float64", scale_a=b[:, :1])
    return (
        fused,
        marked,
        gs.gram(a),
        gs.ragged_matmul(a, b.expand(2, 6, 6), ends),
        gs.ragged_outer(a, b, ends),
    )


def _write_records(file, explained):
    """`explained` gives explanations, each with the candidate that its record names."""
    from gemmsmith.dispatch.tuning import keys, records, search
    from gemmsmith.runtime.gpu import simulation

    found = []
    with gs.simulate(TARGET, multiprocessors=SMS):
        for explanation, name in explained:
            problem, gpu = explanation.problem, simulation()
            *_, last = (each for each in search.field_for(problem, gpu, "tile") if each.name == name)
            key = keys.device_key(gpu), keys.problem_key(problem)
            found.append(records.Record(*key, None, "tile", name, last.knobs, None, gs.__version__))
    file.write_bytes(records.serialise(found))


def write_descriptions(folder):
    epilogues = ((explain_epilogue(name, dtype), "gemm") for dtype in FACTOR_TYPES for name in EPILOGUES)
    _write_records(folder / "epilogues.jsonl", epilogues)
    (folder / "explanations.pickle.gz").write_bytes(gzip.compress(pickle.dumps(explanations()), mtime=0))
    names = [*gs.__all__, *(f"ops.{name}" for name in gs.ops.__all__)]
    names += [f"language.{name}" for name in dir(public("language")) if not name.startswith("_")]
    references = {}
    for name in names:
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            references[name] = pickle.loads(pickle.dumps(public(name)))
    (folder / "references.pickle").write_bytes(pickle.dumps(references))


_DOUBLE = """
@T.prim_func
def double(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            B[i] = 2 * A[i]
"""


def tile_options():
    T = importlib.import_module("gemmsmith.language")
    key, supply = gs.PassConfigKey.TL_DISABLE_TMA_LOWER, gs.TensorSupplyType.Normal
    return [key, supply, T.GemmWarpPolicy.FullRow, T.float16]


def write_kernel(folder):
    # A kernel holds the name of its file, which must not be a path of the machine that wrote it.
    linecache.cache["double.py"] = (len(_DOUBLE), None, _DOUBLE.splitlines(True), "double.py")
    scope = {"__name__": "double", "T": importlib.import_module("gemmsmith.language")}
    exec(compile(_DOUBLE, "double.py", "exec", dont_inherit=True), scope)
    kernel = gs.compile(scope["double"], out_idx=[1])
    with gs.simulate(TARGET):
        kernel(np.ones(32, np.float32))
    (folder / "kernel.pickle").write_bytes(pickle.dumps((kernel, tile_options())))


def write(folder):
    torch, accelerate = (
        importlib.import_module("torch"),
        importlib.import_module("gemmsmith.torch").accelerate,
    )
    explained = explanations()
    _write_records(folder / "records.jsonl", ((explained[name], x[-1]) for name, x in TUNED.items()))
    write_descriptions(folder)
    write_kernel(folder)
    with gs.precision("tf32"):
        plans = {name: gs.plan(f, *x, **arrays, **more) for name, (f, x, arrays, more) in PLANNED.items()}
    (folder / "plans.pickle").write_bytes(pickle.dumps(plans))
    accelerated = accelerate(model())
    accelerated(torch.from_numpy(A))
    torch.save(accelerated, folder / "model.pt")
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[1.0, 2], [3, 4]])
    torch.save(accelerate(torch.nn.ModuleList([layer])), folder / "model_list.pt")
    module = type(
        "Products", (torch.nn.Module,), {"forward": lambda self, a, b, ends: products(a, b, ends)}
    )()
    program = torch.export.export(module, tuple(map(torch.from_numpy, (A, B, ENDS))))
    for node in program.graph.nodes:
        # It names files of the machine that wrote it.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "graph.pt2")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
