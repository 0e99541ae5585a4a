"""`gs.compile`: its switches, and the kernel that it gives."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import hashlib
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from gemmsmith.api.array import public
from gemmsmith.arrays import registry
from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.compiler.options import Options
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, UnavailableError
from gemmsmith.core.memo import Memo
from gemmsmith.core.targets import TARGETS, VECTOR_BYTES, Target
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.ir import machine, tile
from gemmsmith.ir.expr import Var
from gemmsmith.ir.text import show
from gemmsmith.language import PrimFunc
from gemmsmith.runtime import nvrtc
from gemmsmith.runtime.gpu import gpu_for, setting, target_named
from gemmsmith.runtime.protocols import Arguments, Function, Gpu, Launch
from gemmsmith.runtime.simulated import SimulatedFunction
from gemmsmith.tile_jit.interface import (
    Interface,
    OutIndex,
    default_library,
    present_gpu,
    variables_of,
    view_of,
)
from gemmsmith.tile_jit.profiler import Profiler, TensorSupplyType
from gemmsmith.tile_jit.report import Report, report_on
from gemmsmith.tile_jit.variants import Variant as Variant  # Pickled kernels look for it here.
from gemmsmith.tile_jit.variants import Variants


class PassConfigKey(enum.StrEnum):
    """The keys of `pass_configs`, under TileLang's names.

    They govern what the compiler picks, never an explicit operation.
    """

    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    # Leaves it to the author to order the accesses of single threads.
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    # Hints, which change nothing: this compiler takes no permission to be less accurate, shares bytes between
    # buffers whenever it must, and tells what ptxas said in `Kernel.report`.
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"


def options_from(pass_configs: Mapping[Any, Any] | None) -> Options:
    given = dict(pass_configs or {})
    for key in given:
        if key not in list(PassConfigKey):
            known = ", ".join(member.name for member in PassConfigKey)
            raise ArgumentError(f"pass_configs has the unknown key {key!r}: gs.PassConfigKey has {known}")
    return Options(
        warp_specialise=not given.get(PassConfigKey.TL_DISABLE_WARP_SPECIALIZED),
        tma=not given.get(PassConfigKey.TL_DISABLE_TMA_LOWER),
        wgmma=not given.get(PassConfigKey.TL_DISABLE_WGMMA),
        orders_threads=not given.get(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC),
    )


class _Prepared(NamedTuple):
    """Everything that calls with arrays of the same description share."""

    launch: Launch
    library: Library
    device: Device
    outputs: list[View]
    # The positions of the inputs that the kernel writes.
    written: list[int]


class Kernel:
    """A compiled tile kernel. Call it with an array or a number for each parameter that is not a result."""

    # `gs.autotune` sets these on the kernel that it chose. In the simulator the latencies stay None.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None
    # Those of each `T.Kernel` after the first.
    _following: tuple[Variants, ...] = ()

    def __init__(
        self, function: PrimFunc, interface: Interface, variants: Sequence[Variants], target: Target | None
    ) -> None:
        self.prim_func, self.interface = function, interface
        self._variants, self._following, self._target = variants[0], tuple(variants[1:]), target
        self._prepared: Memo[Hashable, _Prepared] = Memo(1024)
        sizes = {var for p in interface.parameters if isinstance(p, tile.Buffer) for var in variables_of(p)}
        # For each input, what its key holds beyond its usual description: an alignment that a probe does not
        # see, or for a scalar, whether its value is a size.
        self._kinds = [
            (False, item in sizes) if isinstance(item, Var) else (True, _extra_alignment(item))
            for item in interface.inputs
        ]
        places = {item.name: place for place, item in enumerate((*interface.inputs, *interface.outputs))}
        self._late, self._returned = list(places), [places[name] for name in interface.returned]

    def __repr__(self) -> str:
        return f"<kernel {self.interface.name}({', '.join(self.interface.names)})>"

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        """Like a function, it is shared by the copies of whatever holds it."""
        return self

    @property
    def _launches(self) -> tuple[Variants, ...]:
        return self._variants, *self._following

    @property
    def target(self) -> str:
        """The GPU generation: the one that was named, or else that of the simulated or current device."""
        return self._present_target().name

    @property
    def cubin(self) -> bytes:
        """The binary for aligned arrays. With a named target it is built without a GPU."""
        if self._following:
            raise ArgumentError(f"{self.interface.name} launches {len(self._launches)} kernels: use `cubins`")
        return self.cubins[0]

    @property
    def cubins(self) -> tuple[bytes, ...]:
        """One for each `T.Kernel`."""
        return tuple(variants.cubin(self._present_target()) for variants in self._launches)

    def get_kernel_source(self) -> str:
        """The CUDA source for aligned arrays: that of each `T.Kernel` in turn."""
        return "\n".join(map(print_kernel, self.all_lowered()))

    def get_ptx(self) -> str:
        """The PTX that NVRTC makes of that source."""
        return "\n".join(nvrtc.build(print_kernel(each), self.target).ptx for each in self.all_lowered())

    def export_sources(self, kernel_path: str | Path) -> None:
        Path(kernel_path).write_text(self.get_kernel_source())

    def export_ptx(self, path: str | Path) -> None:
        Path(path).write_text(self.get_ptx())

    def report(self) -> Report:
        """Where each buffer lives, and what the kernel takes of a multiprocessor.

        After a call in the simulator it describes the variant which that call ran, and what each line issued.
        """
        if simulated := self._variants.simulated:
            return Report(tuple(report_on(each.kernel, each.by_line) for each in simulated))
        return Report(tuple(report_on(each, {}) for each in self.all_lowered()))

    def lowered(self, launch: int = 0) -> machine.Kernel:
        """The Machine IR of one `T.Kernel`, for aligned arrays."""
        return self._launches[launch].lowered(self._present_target(), self._launches[launch].aligned)

    def all_lowered(self) -> list[machine.Kernel]:
        return [self.lowered(launch) for launch in range(len(self._launches))]

    def get_profiler(
        self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto, **values: Any
    ) -> Profiler:
        """`values` gives the dynamic sizes and scalars of the inputs that the profiler makes up."""
        whole = Interface(PrimFunc(self.prim_func.program, workspaces=self.prim_func.workspaces), None)
        in_place = Kernel(self.prim_func, whole, self._launches, self._target)
        return Profiler(self, in_place, tensor_supply_type, values)

    def __call__(self, *arguments: Any, stream: Any = None, **named: Any) -> Any:
        """Starts the kernel on `stream`, or on the current stream of the first array's library."""
        if named or len(arguments) != len(self._kinds):
            arguments = self.interface.ordered(arguments, named)
        try:
            key, late = self._probe(arguments)
            prepared = self._prepared.get(key)
        except Exception:
            # Whatever is wrong with an argument, the full checks say so by name.
            prepared = None
        if prepared is None:
            return self._call_checked(arguments, stream)
        return self._start(prepared, arguments, late, stream)

    def load(self, arguments: Sequence[Any]) -> Function:
        """Checks a call's arguments and compiles for them, but runs nothing. Gives the first `T.Kernel`."""
        return self._load(self._views(arguments, None))[0][0]

    def bound(self, arguments: Sequence[Any]) -> tuple[list[Function], Arguments]:
        """As `load`, with every `T.Kernel` and all their arguments. The results have no addresses yet."""
        return self._load(self._views(arguments, None))[:2]

    def written(self, arguments: Sequence[Any]) -> set[str]:
        """As `load`, but gives the names of the tensors that the call would write."""
        return _written(self._load(self._views(arguments, None))[0])

    def _probe(self, arguments: Sequence[Any]) -> tuple[Hashable, list[Any]]:
        keys: list[Any] = [setting()]
        late = []
        for argument, (is_tensor, extra) in zip(arguments, self._kinds, strict=True):
            kind = type(argument)
            if is_tensor:
                key, address = registry.library_for(kind).probe(argument)
                keys += kind, key, extra and address % extra
                late.append(address)
            else:
                keys += kind, extra and argument
                late.append(argument)
        return tuple(keys), late

    def _start(self, prepared: _Prepared, arguments: Sequence[Any], late: list[Any], stream: Any) -> Any:
        launch, library, device, outputs, written = prepared
        handle = None if stream is None else stream_handle(stream, device)
        results = list(arguments)
        for view in outputs:
            array, address = library.empty(view.shape, view.dtype, device, handle)
            results.append(array)
            late.append(address)
        if handle is None:
            handle = 0 if device.kind == "cpu" else library.current_stream(device)
        launch(handle, *late)
        for place in written:
            registry.library_of(arguments[place]).mark_written(arguments[place])
        count = len(arguments)
        returned = [results[n] if n < count else public(library.export(results[n])) for n in self._returned]
        return returned[0] if self.interface.returns_one else tuple(returned) or None

    def _call_checked(self, arguments: Sequence[Any], stream: Any) -> Any:
        handle = None if stream is None else stream_handle(stream)
        inputs = self._views(arguments, handle)
        views = [value for value in inputs.values() if isinstance(value, View)]
        arrays = [item for item, (is_tensor, _) in zip(arguments, self._kinds, strict=True) if is_tensor]
        functions, everything, device = self._load(inputs)
        library = registry.maker_of(arrays[0]).placed(views) if arrays else default_library(device)
        written = _written(functions)
        prepared = _Prepared(
            self._in_turn(functions, everything),
            library,
            device,
            [view for name, view in everything.items() if name not in inputs and isinstance(view, View)],
            [place for place, name in enumerate(inputs) if name in written],
        )
        late = [value.address if isinstance(value, View) else value for value in inputs.values()]
        key, probed = self._probe(arguments)
        # An array that had to be copied or borrowed is not where a probe finds it.
        if all(a is b or a == b for a, b in zip(probed, late, strict=True)):
            self._prepared.keep(key, prepared)
        result = self._start(prepared, arguments, late, stream)
        if views:
            hold_until_read(views, library, handle)
        return result

    def _in_turn(self, functions: Sequence[Function], everything: Arguments) -> Launch:
        launches = [function.prepare(everything, self._late) for function in functions]
        simulated = tuple(function for function in functions if isinstance(function, SimulatedFunction))
        if len(launches) == 1 and not simulated:
            return launches[0]

        first = self._variants

        def launch(stream: int, /, *late_values: int | float) -> None:
            first.simulated = simulated
            for each in launches:
                each(stream, *late_values)

        return launch

    def _views(self, arguments: Sequence[Any], stream: int | None) -> Arguments:
        return {
            name: view_of(argument, f"{self.interface.name}: {name}", stream) if is_tensor else argument
            for name, argument, (is_tensor, _) in zip(
                self.interface.names, arguments, self._kinds, strict=True
            )
        }

    def _load(self, inputs: Arguments) -> tuple[list[Function], Arguments, Device]:
        gpu = self.gpu_for(inputs)
        everything, values = self.interface.with_outputs(inputs, gpu.device)
        target = self._target or gpu.target
        functions = [each.loaded(gpu, target, each.offered_by(values)) for each in self._launches]
        return functions, everything, gpu.device

    def gpu_for(self, inputs: Arguments) -> Gpu:
        devices = {name: value.device for name, value in inputs.items() if isinstance(value, View)}
        if not devices:
            return present_gpu()
        gpu = gpu_for(max(devices.values(), key=lambda device: device != CPU))
        if gpu is None:
            raise ArgumentError(
                f"{self.interface.name}: {next(iter(devices))} is on the cpu, but tile kernels run on a GPU: "
                "move it there, or call the kernel inside `with gs.simulate(...)`"
            )
        return gpu

    def _present_target(self) -> Target:
        return self._target or present_gpu().target


def kernel_digest(kernel: Kernel) -> str:
    """Names it in a framework's graphs: by its source, and all that a launch adds to that."""
    return _digest_for(kernel, kernel.target)


@functools.lru_cache(maxsize=1024)
def _digest_for(kernel: Kernel, target: str) -> str:
    interface, about = kernel.interface, []
    for signature in (each.signature for each in kernel.all_lowered()):
        about += [show(signature.grid), str(signature.launch_shared_bytes)]
        parts: list[Any] = [*signature.tensors, *signature.tensor_maps]
        about += [show(getattr(each, field.name)) for each in parts for field in dataclasses.fields(each)]
    text = repr((target, kernel.get_kernel_source(), about, interface.names))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _written(functions: Sequence[Function]) -> set[str]:
    return {tensor.name for function in functions for tensor in function.signature.tensors if tensor.written}


def _extra_alignment(tensor: tile.Buffer) -> int:
    return tensor.address.multiple if tensor.address and tensor.address.multiple > VECTOR_BYTES else 0


def named_target(target: str | None) -> Target | None:
    """TileLang's "sm_90" and "cuda -arch=sm_90" name "sm_90a" too."""
    if target in (None, "cuda", "auto"):
        return None
    if isinstance(target, str):
        if re.match(r"hip|rocm|metal|webgpu|llvm|c$|cpu", target):
            raise ArgumentError(f"the target {target!r} is left out: tile kernels run on NVIDIA's GPUs only")
        target = target.removeprefix("cuda -arch=")
        target += "a" * (f"{target}a" in TARGETS)
    return target_named(target)


def compile(
    func: PrimFunc,
    out_idx: OutIndex = None,
    target: str | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    *,
    execution_backend: str | None = None,
    compile_flags: Sequence[str] | str | None = None,
    verbose: bool | None = None,
) -> Kernel:
    """Compiles a `@T.prim_func`.

    Args:
        out_idx: The positions of the parameters that each call allocates and returns.
        target: "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a" or "sm_120". With None or "cuda", each call
            uses that of its arrays' device, real or simulated.
        pass_configs: Values for the members of `gs.PassConfigKey`.
        execution_backend, compile_flags, verbose: TileLang's hints, which change nothing.
    """
    kernel = unlowered(func, out_idx, target, pass_configs)
    # Lowering now reports mistakes here. Without a device to lower for, that waits for the first call.
    with contextlib.suppress(UnavailableError):
        kernel.all_lowered()
    return kernel


def unlowered(
    func: PrimFunc, out_idx: OutIndex, target: str | None, pass_configs: Mapping[Any, Any] | None
) -> Kernel:
    if not isinstance(func, PrimFunc):
        raise ArgumentTypeError(f"a kernel is made from a function marked @T.prim_func, not from {func!r}")
    variants = [Variants(program, options_from(pass_configs)) for program in (func.program, *func.following)]
    return Kernel(func, Interface(func, out_idx), variants, named_target(target))
