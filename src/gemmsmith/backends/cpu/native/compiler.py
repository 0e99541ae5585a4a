"""Compiles a `Builder`'s function for this processor. The only module that imports llvmlite."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from gemmsmith.backends.cpu.native.builder import DOUBLE, INDEX, POINTER, Builder
from gemmsmith.core import forks
from gemmsmith.core.errors import UnavailableError
from gemmsmith.planner.algorithm import log

MISSING = "needs llvmlite: pip install 'gemmsmith[cpu]'"

_C_TYPES = {INDEX: ctypes.c_int64, POINTER: ctypes.c_void_p, DOUBLE: ctypes.c_double}

_compiling = threading.RLock()


@contextlib.contextmanager
def _llvm_at_rest() -> Iterator[None]:
    """Waits for a compilation, and for llvmlite's finalisers, which take its own lock on any thread."""
    with _compiling, _llvm().ffi.lib._lock if _llvm.cache_info().currsize else contextlib.nullcontext():
        yield


forks.waits_for(_llvm_at_rest)


class Processor(NamedTuple):
    name: str
    features: str
    vector_bytes: int
    vector_registers: int
    converts_float16: bool


class Kernel:
    """Machine code, which lives as long as this object. A call releases the GIL."""

    def __init__(self, engine: Any, code: Builder) -> None:
        self._engine = engine
        prototype = ctypes.CFUNCTYPE(None, *(_C_TYPES[value.type] for value in code.parameters))
        self._function = prototype(engine.get_function_address("kernel"))

    def __call__(self, *arguments: float) -> None:
        self._function(*arguments)


@functools.cache
def available() -> bool:
    """Whether the extra is installed. Asking imports nothing."""
    return importlib.util.find_spec("llvmlite") is not None


@functools.cache
def processor() -> Processor:
    with _compiling:
        llvm = _llvm()
        is_arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
        try:
            features = llvm.get_host_cpu_features()
        except RuntimeError:  # Some systems do not tell: the processor's name then implies them.
            features = llvm.FeatureMap()
        name = llvm.get_host_cpu_name()
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    registers = 32 if is_arm or vector_bytes == 64 else 16
    return Processor(name, features.flatten(), vector_bytes, registers, is_arm or bool(features.get("f16c")))


def compile_kernel(code: Builder, description: str, *, vectorise_loops: bool = False) -> Kernel:
    host = processor()
    log.debug("compiling %s for %s", description, host.name)
    with _compiling:
        llvm = _llvm()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu=host.name, features=host.features, opt=2, jit=True)
        module = llvm.parse_assembly(code.text())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.loop_interleaving = vectorise_loops
        tuning.loop_unrolling = False  # The generators unroll what pays; more only slows compilation.
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return Kernel(engine, code)


@functools.cache
def _llvm() -> Any:
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        raise UnavailableError(f"llvmlite does not load ({error}); reinstall it, or remove it") from error
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm
