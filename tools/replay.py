"""Shows which kernels, launches and scratch sizes differ between two commits. It needs no GPU.

    python tools/replay.py main            # main against the working tree
    python tools/replay.py v1 v2 --quick   # kernels are compared by their configs, and none is built

Each commit plans and "runs" the same seeded calls on a GPU that only takes notes: the fuzzer's cases, and
products of real sizes. Python's local names reach the CUDA text, so kernels are compared by their cubins.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np

ROOT = Path(__file__).parents[1]
CACHE = ROOT / "build" / "replay"
TARGETS = ("sm_90a", "sm_80", "sm_100a")
SMS = 132
# No size or stride is this large, and no address is smaller.
LOWEST_ADDRESS = 1 << 44
# What a kernel's code depends on, beside its config.
KERNEL_SOURCES = ("core", "ir", "language", "compiler", "kernels")


class Notes:
    """What one call did. Temporary addresses are numbered as they appear, so a new layout is no change."""

    def __init__(self, arrays):
        self.launches, self.scratch, self._owners, self._numbers = [], [], [], {}
        self._inputs = [np.lib.array_utils.byte_bounds(array) for array in arrays]

    def address(self, address):
        for number, (low, high) in enumerate(self._inputs):
            if low <= address < high:
                return f"input{number}+{address - low}"
        return address and f"buffer{self._numbers.setdefault(address, len(self._numbers))}%{address % 16}"

    def borrow(self, allocate, size):
        self.scratch.append(-(-size // 256) * 256)
        self._owners.append(allocate(size))
        return self._owners[-1]

    def vendor_call(self, name, handle, *arguments):
        numbers = [x for x in arguments if isinstance(x, int)]
        self.launches.append([name, [self.address(x) if x > LOWEST_ADDRESS else x for x in numbers]])
        return 0


class RecordingGpu:
    """Plans like a real GPU, and runs nothing."""

    multiprocessors, simulated = SMS, True

    def __init__(self, target, notes, quick):
        from gemmsmith.core.targets import TARGETS
        from gemmsmith.core.view import CPU
        from gemmsmith.runtime.simulated import SimulatedGpu

        self.name, self.target, self.device = f"recording {target}", TARGETS[target], CPU
        self._notes, self._quick, self._like = notes, quick, SimulatedGpu(TARGETS[target], 0, SMS)

    def __getattr__(self, name):
        return getattr(self._like, name)

    def load(self, key, build):
        if self._quick:
            return RecordingFunction(key, None, self._notes)
        return RecordingFunction(*built(key, build, self.target.name), self._notes)


class RecordingFunction:
    spill_bytes = 0

    def __init__(self, title, signature, notes):
        self._title, self.signature, self._notes = title, signature, notes

    def resident_blocks(self):
        if self.signature is None:
            return SMS
        cluster = int(np.prod(self.signature.cluster))
        return max(SMS * self.signature.min_resident_blocks // cluster, 1) * cluster

    def prepare(self, arguments, late=()):
        return lambda stream, *values: self._note([self._values(arguments, late, values)])

    def prepare_entry(self, arguments):
        return arguments

    def prepare_list(self, entries, numbers, late):
        def launch(stream, values):
            rows = zip(entries, numbers, values, strict=True)
            self._note([self._values({**entry, **own}, late, each) for entry, own, each in rows])

        return launch

    def _note(self, rows):
        self._notes.launches.append([self._title, rows])

    def _values(self, arguments, late, values):
        from gemmsmith.core.view import CPU, View
        from gemmsmith.runtime.binding import bind

        given, place = dict(arguments), self._notes.address
        for name, value in zip(late, values, strict=True):
            given[name] = given[name]._replace(address=value) if isinstance(given[name], View) else value
        if self.signature is None:
            return {
                name: [place(x.address), x.shape, used_strides(x), x.dtype.name]
                if isinstance(x, View)
                else x + 0.0
                for name, x in sorted(given.items())
            }
        bound, addresses = bind(self.signature, given, CPU), {x.address for x in self.signature.tensors}
        by_position = ((var in addresses, bound.values[var]) for var in self.signature.parameters)
        return [bound.grid, *(place(x) if is_address else x for is_address, x in by_position)]


def used_strides(view):
    return [step * (size > 1) for size, step in zip(view.shape, view.strides, strict=True)]


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def remembered(key, make):
    """Text that is slow to make, kept between runs."""
    path = CACHE / digest(*key)
    if not path.exists():
        (unfinished := path.with_suffix(f".{os.getpid()}")).write_text(make())
        unfinished.replace(path)
    return path.read_text()


@cache
def sources_digest(*folders):
    package = Path(sys.modules["gemmsmith"].__file__).parent
    return digest(*(path.read_bytes() for name in folders for path in sorted((package / name).rglob("*.py"))))


def built(key, build, target):
    """A kernel's title, which names its cubin, and its signature."""
    from gemmsmith.compiler.cuda.names import symbol
    from gemmsmith.compiler.cuda.printer import print_kernel
    from gemmsmith.runtime import nvrtc, serialise

    def compiled(source):
        cubin = nvrtc.build(source, target)
        return f"cubin {digest(cubin.cubin)}, {len(cubin.cubin)} bytes, {cubin.registers} registers"

    def lowered():
        signature = (kernel := build()).signature
        source = re.sub(rf"\b{symbol(signature.name)}\(", "kernel(", print_kernel(kernel))
        title = remembered((source, target, nvrtc.version()), partial(compiled, source))
        return f"{title}, {signature.shared_bytes} shared\n{serialise.to_json(signature)}"

    text = remembered((sources_digest(*KERNEL_SOURCES), key, target, nvrtc.version()), lowered)
    title, signature = text.split("\n", 1)
    return title, serialise.from_json(signature.encode())


def fuzzed_call(seed):
    from support.fuzz.arena import Copy
    from support.fuzz.cases import Case
    from support.fuzz.setups import REAL_SIZES, draw_setup

    setup = draw_setup(seed, REAL_SIZES, {"tile": 6, None: 2, "cublas": 1})
    case = Case(setup, np.random.default_rng([seed, 1]))
    copy = Copy(case.memory, "cpu", "numpy")
    function, operands, given = case.call(copy)
    return function, operands, {**given, **case.fixed}, [copy._host], setup.variant


def large_call(seed):
    """Its arrays are never touched, so they take no memory."""
    import ml_dtypes

    import gemmsmith as gs

    rng, arrays = np.random.default_rng([seed, 2]), []

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def matrix(*shape):
        is_transposed = pick(False, True)
        stored = (*shape[:-2], *shape[-2:][:: -1 if is_transposed else 1])
        arrays.append(np.empty(stored, dtype))
        return arrays[-1].mT if is_transposed else arrays[-1]

    dtype = pick(*[ml_dtypes.bfloat16] * 4, *["float32"] * 3, "int8", ml_dtypes.float8_e4m3fn, "complex64")
    m = pick(1, 8, 32, 100, 400, 1500, 4096, 4097, 8192, 20000)
    n, k = (pick(768, 2048, 3584, 4096, 4096, 8191, 14336) for _ in range(2))
    options = {"impl": pick("tile", None), "precision": pick("full", "full", "tf32x3", "bf16")}
    kind = pick(*["matmul"] * 6, "gram", "triangular", "symmetric", "ragged", "outer", "list")
    if kind in ("ragged", "outer"):
        arrays.append(ends := np.zeros(pick(8, 64), np.int32))
        if kind == "ragged":
            call = gs.ragged_matmul, [matrix(m, k), matrix(len(ends), k, 768), ends]
        else:
            call = gs.ragged_outer, [matrix(m, 768), matrix(m, n), ends]
    elif kind == "list":
        call = gs.grouped_matmul, [[matrix(x, 768) for x in (m, 300)], [matrix(768, x) for x in (n, 512)]]
    elif kind == "gram":
        call = gs.gram, [matrix(n, k)]
    else:
        call = (
            gs.matmul,
            [matrix(m, k) if kind == "matmul" else getattr(gs, kind)(matrix(k, k)), matrix(k, n)],
        )
    return *call, options, arrays, rng.random() if rng.random() < 0.15 else None


def record_case(name, quick):
    import gemmsmith as gs
    from gemmsmith.arrays import storage
    from gemmsmith.backends.cublas import library
    from gemmsmith.runtime.gpu import simulating
    from support import fake_cublas
    from support.fuzz.judge import as_if_tuned

    source, seed, target = name.split()
    function, operands, options, arrays, variant = CALLS[source](int(seed))
    notes = Notes(arrays)
    gpu, found = RecordingGpu(target, notes, quick), {"call": function.__name__}
    with ExitStack() as stack:
        stack.enter_context(simulating(gpu))
        stack.enter_context(fake_cublas.installed())
        stack.enter_context(nullcontext() if variant is None else as_if_tuned(variant))
        routines = library.session_for(gpu).functions
        products = {x: partial(notes.vendor_call, x) for x in routines if re.search("mm|rk", x)}
        stack.enter_context(mock.patch.dict(routines, products))
        try:
            explanation = gs.explain(function, *operands, **options)
            able = (each for each in explanation.candidates if each.microseconds is not None)
            found["problem"] = str(explanation.problem)
            found["ranking"] = [[x.family, x.name, dict(x.knobs), round(x.microseconds, 2)] for x in able]
            plan, allocate = gs.plan(function, *operands, **options), storage.host_memory
            for module in list(sys.modules.values()):
                if getattr(module, "__dict__", {}).get("host_memory") is allocate:
                    stack.enter_context(
                        mock.patch.object(module, "host_memory", partial(notes.borrow, allocate))
                    )
            plan(*operands, **{x: options[x] for x in options.keys() - FIXED_OPTIONS})
        except gs.Error as error:
            found["error"] = type(error).__name__
    return found | {"scratch": notes.scratch, "launches": notes.launches}


CALLS = {"fuzzed": fuzzed_call, "large": large_call}
FIXED_OPTIONS = {"impl", "precision", "epilogue", "out_dtype", "batch_invariant"}


def record(options):
    """Runs in a process of its own, on the commit that PYTHONPATH names."""
    seeds = range(options.first, options.first + options.seeds)
    names = [f"{source} {seed} {target}" for source in CALLS for seed in seeds for target in options.targets]
    with ProcessPoolExecutor(options.jobs) as pool:
        found = pool.map(partial(record_case, quick=options.quick), names, chunksize=len(options.targets))
        json.dump(dict(zip(names, found, strict=True)), sys.stdout)


def recording(commit, flags):
    """That of a commit, of a folder, or with None of the working tree."""

    def in_tree(tree):
        with tempfile.TemporaryDirectory() as cache_folder:
            environment = os.environ | {
                "PYTHONPATH": os.pathsep.join([f"{tree}/src", f"{tree}/tests"]),
                "GEMMSMITH_CACHE_DIR": cache_folder,
                "OPENBLAS_NUM_THREADS": "1",
            }
            command = [sys.executable, __file__, "--record", *flags]
            return subprocess.run(
                command, env=environment, stdout=subprocess.PIPE, text=True, check=True
            ).stdout

    def in_commit(commit):
        with tempfile.TemporaryDirectory() as tree:
            with tarfile.open(fileobj=io.BytesIO(git("archive", commit, "src", "tests"))) as archive:
                archive.extractall(tree, filter="data")
            return in_tree(tree)

    if commit is None or Path(commit, "src").is_dir():
        return json.loads(in_tree(Path(commit or ROOT).resolve()))
    commit = git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    return json.loads(remembered((commit, flags, Path(__file__).read_text()), partial(in_commit, commit)))


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], stdout=subprocess.PIPE, check=True).stdout


def differences(old, new):
    """Each aspect in which two recordings of one call differ, with its old and new value."""
    for aspect in ("problem", "error", "ranking", "scratch"):
        if old.get(aspect) != new.get(aspect):
            yield aspect, old.get(aspect), new.get(aspect)
    kernels = [[title for title, _ in each["launches"]] for each in (old, new)]
    if kernels[0] != kernels[1]:
        yield "kernels", *kernels
    arguments = [[values for _, values in each["launches"]] for each in (old, new)]
    if len(kernels[0]) == len(kernels[1]) and arguments[0] != arguments[1]:
        yield "arguments", *next(pair for pair in zip(*arguments, strict=True) if pair[0] != pair[1])


def from_first_difference(before, after):
    start = max(len(os.path.commonprefix([before, after])) - 60, 0)  # noqa: RUF071  They are no paths.
    return ["..." * bool(start) + text[start:] for text in (before, after)]


def report(old, new, shown):
    """Prints the first `shown` differences of each aspect, and gives the number of calls that differ."""
    counts, changed = Counter(), 0
    for name in old:
        found = list(differences(old[name], new[name]))
        changed += bool(found)
        for aspect, before, after in found:
            counts[new[name]["call"], aspect] += 1
            if counts[new[name]["call"], aspect] <= shown:
                print(f"{name}: {aspect} of {new[name]['call']} {new[name].get('problem')}")
                print("  - {}\n  + {}".format(*from_first_difference(str(before), str(after))))
    launches = [launch for case in new.values() for launch in case["launches"]]
    kernels = len({title for title, _ in launches})
    print(f"{changed} of {len(new)} calls differ; they make {len(launches)} launches of {kernels} kernels")
    for (call, aspect), count in sorted(counts.items()):
        print(f"  {call}: {aspect}: {count}")
    return changed


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit, or a folder with a checkout")
    parser.add_argument("new", nargs="?", help="likewise; by default the working tree")
    parser.add_argument("--seeds", type=int, default=150, help="each gives two calls on each target")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--quick", action="store_true", help="compare configs instead of cubins")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--show", type=int, default=3, help="the differences to print of each kind")
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    CACHE.mkdir(parents=True, exist_ok=True)
    if options.record:
        record(options)
        return 0
    flags = [f"--{name}={getattr(options, name)}" for name in ("seeds", "first", "jobs")]
    flags += ["--quick"] * options.quick + ["--targets", *options.targets]
    return int(report(recording(options.old, flags), recording(options.new, flags), options.show) > 0)


if __name__ == "__main__":
    sys.exit(main())
