"""Turns generated functions into machine code for this processor, and keeps that on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import inspect
import logging
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from gemmsmith.core import forks
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.version import __version__
from gemmsmith.runtime import cache
from gemmsmith.runtime.native.builder import DOUBLE, ENTRY, Builder, Type

MISSING = "needs llvmlite: pip install 'gemmsmith[cpu]'"

log = logging.getLogger("gemmsmith")
_compiling = threading.RLock()


@contextlib.contextmanager
def _llvm_at_rest() -> Iterator[None]:
    """Waits for a compilation, and for llvmlite's finalisers, which take its own lock on any thread."""
    with _compiling, _llvm().ffi.lib._lock if _llvm.cache_info().currsize else contextlib.nullcontext():
        yield


forks.waits_for(_llvm_at_rest)


class Processor(NamedTuple):
    """What code is generated for, in LLVM's names."""

    triple: str
    name: str
    features: frozenset[str]

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.vector_bytes == 64 else 16

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "f16c" in self.features


class Function(Protocol):
    """A frozen dataclass whose fields say all about one generated function. Its `repr` keys the cache."""

    SIGNATURE: ClassVar[tuple[Type, ...]]

    def __hash__(self) -> int: ...

    def write(self, code: Builder, processor: Processor) -> None: ...


class Kernel:
    """Machine code, which lives as long as this object or either of its calls. `call` releases the GIL.

    Threads that load one function at the same time each get their own, and only one of those is cached.
    """

    def __init__(self, engine: Any, signature: tuple[Type, ...]) -> None:
        self.address: int = engine.get_function_address(ENTRY)
        types = [
            ctypes.c_double if each == DOUBLE else ctypes.c_void_p if each.kind == "p" else ctypes.c_int64
            for each in signature
        ]
        self.call = ctypes.CFUNCTYPE(ctypes.c_int64, *types)(self.address)
        self.call_with_gil = ctypes.PYFUNCTYPE(ctypes.c_int64, *types)(self.address)
        vars(self.call)["engine"] = vars(self.call_with_gil)["engine"] = engine


@functools.cache
def available() -> bool:
    """Whether the extra is installed. Asking imports nothing."""
    return importlib.util.find_spec("llvmlite") is not None


@functools.cache
def processor() -> Processor:
    with _compiling:
        llvm = _llvm()
        try:
            features = llvm.get_host_cpu_features()
        except RuntimeError:  # Some systems do not tell: the processor's name then implies them.
            features = {}
        present = frozenset(name for name, is_present in features.items() if is_present)
        # A virtual machine may hide features that the name implies.
        absent = frozenset(f"-{name}" for name in features.keys() - present)
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), present | absent)


def load(function: Function) -> Kernel:
    """From memory, from the disk cache, or else compiled."""
    return _load(function, processor())


@functools.lru_cache(maxsize=512)
def _load(function: Function, target: Processor) -> Kernel:
    with _compiling:
        llvm, machine = _llvm(), _machine(target)
        digest = _generator_digest(Path(inspect.getfile(type(function))).parent)
        about = digest, llvm.llvm_version_info, target[:2], sorted(target.features), function
        name = hashlib.sha256(ascii(about).encode()).hexdigest()[:40]
        if (binary := cache.read(name)) is None:
            log.debug("compiling %s for %s", function, target.name)
            binary = machine.emit_object(_optimised(function, target, machine))
            cache.write(name, binary)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        engine.finalize_object()
        return Kernel(engine, function.SIGNATURE)


def assembly(function: Function, target: Processor) -> str:
    """The function's instructions on any processor that LLVM has been initialised for."""
    with _compiling:
        machine = _machine(target)
        return str(machine.emit_assembly(_optimised(function, target, machine)))


def _machine(target: Processor) -> Any:
    features = ",".join(sorted(name if name[0] == "-" else f"+{name}" for name in target.features))
    made = _llvm().Target.from_triple(target.triple)
    return made.create_target_machine(cpu=target.name, features=features, opt=2, jit=True)


def _optimised(function: Function, target: Processor, machine: Any) -> Any:
    llvm, code = _llvm(), Builder(function.SIGNATURE)
    function.write(code, target)
    module = llvm.parse_assembly(code.finish())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The generators write vectors, and unroll what pays. More only slows compilation.
    tuning.loop_vectorization = tuning.loop_interleaving = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


@functools.cache
def _generator_digest(folder: Path) -> str:
    """Stands for the source in that folder and this one, so that no edit or upgrade meets a stale entry."""
    sources = (
        path.read_bytes() for path in sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    )
    return hashlib.sha256(b"\0".join([__version__.encode(), *sources])).hexdigest()


@functools.cache
def _llvm() -> Any:
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        raise UnavailableError(f"llvmlite does not load ({error}); reinstall it, or remove it") from error
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm
