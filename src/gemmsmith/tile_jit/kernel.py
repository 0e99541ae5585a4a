"""`gs.compile`: its switches, the kernel that it gives, and the variants that the kernel is lowered to."""

from __future__ import annotations

import contextlib
import enum
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from gemmsmith.api.array import public
from gemmsmith.arrays import registry
from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.compiler.driver import lower, reporting_failures, specialise
from gemmsmith.compiler.options import Options
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, UnavailableError
from gemmsmith.core.memo import Memo
from gemmsmith.core.targets import Target
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Var
from gemmsmith.ir.facts import facts
from gemmsmith.ir.walk import restated
from gemmsmith.language import PrimFunc
from gemmsmith.runtime import binaries
from gemmsmith.runtime.gpu import gpu_for, setting, target_named
from gemmsmith.runtime.protocols import Arguments, Function, Gpu, Launch
from gemmsmith.tile_jit.interface import Interface, OutIndex, default_library, present_gpu, variables_of
from gemmsmith.tile_jit.profiler import Profiler, TensorSupplyType

# `gs.PassConfigKey`: the compiler's switches, under TileLang's names.


class PassConfigKey(enum.StrEnum):
    """The keys of `pass_configs`. They govern what the compiler picks, never an explicit operation."""

    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    # A permission to be less accurate, which this compiler does not use.
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"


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
    )


# One kernel, lowered for each target and for what a call's arrays offer.
#
# Wide accesses and TMA need addresses and rows on 16-byte boundaries. A kernel that assumed so would be wrong
# on a sliced array, so each call finds out what holds, and gets the variant that relies on just that.

VECTOR_BYTES = 16


class Variant(NamedTuple):
    multiples: frozenset[tuple[Var, int]]
    # The symbolic strides that are one.
    units: frozenset[Var]


class Variants:
    def __init__(self, program: tile.Program, options: Options) -> None:
        self._program, self._options = program, options
        self._factors: dict[Var, set[int]] = defaultdict(set)
        self._strides: set[Var] = set()
        innermost: set[Var] = set()
        for tensor in (item for item in program.parameters if isinstance(item, tile.Buffer)):
            assert tensor.address is not None
            self._factors[tensor.address].add(VECTOR_BYTES)
            strides = [
                step for step in tensor.strides if isinstance(step, Var) and _may_be_one(step, program)
            ]
            self._strides.update(strides)
            innermost.update(step for step in strides if step is tensor.strides[-1])
            for var in _run_lengths(tensor):
                self._factors[var].add(VECTOR_BYTES // tensor.dtype.itemsize)
        best = {var: 1 if var in innermost else VECTOR_BYTES for var in self._factors}
        # The variant for row-major arrays with every alignment.
        self.aligned = self.offered_by(best)
        self._lowered: Memo[tuple[Target, Variant], machine.Kernel] = Memo(64)
        self._loaded: Memo[tuple[Gpu, Target, Variant], Function] = Memo(64)
        self._has_warned = False

    def offered_by(self, values: Mapping[Var, int | float]) -> Variant:
        """The best variant for these addresses, sizes and strides."""
        units = frozenset(var for var in self._strides if values[var] == 1)
        multiples = {
            var: max((factor for factor in factors if _offers(values[var], factor)), default=1)
            for var, factors in self._factors.items()
        }
        return Variant(frozenset((var, n) for var, n in multiples.items() if var.multiple % n), units)

    def lowered(self, target: Target, variant: Variant) -> machine.Kernel:
        kernel = self._lowered.get((target, variant))
        if kernel is None:
            kernel = lower(_specialised(self._program, variant), target, self._options)
            kernel = self._lowered.keep((target, variant), kernel)
        return kernel

    def loaded(self, gpu: Gpu, target: Target, variant: Variant) -> Function:
        function = self._loaded.get((gpu, target, variant))
        if function is None:
            function = gpu.load(None, lambda: self.lowered(target, variant))
            self._warn_of_spills(function.spill_bytes)
            self._loaded.keep((gpu, target, variant), function)
        return function

    def cubin(self, target: Target) -> bytes:
        binary = binaries.obtain(None, lambda: self.lowered(target, self.aligned), target.name, target.name)
        self._warn_of_spills(binary.spill_bytes)
        return binary.cubin

    def _warn_of_spills(self, spill_bytes: int) -> None:
        if spill_bytes and not self._has_warned:
            self._has_warned, location = True, self._program.location
            warnings.warn_explicit(
                f"{self._program.name} spills {spill_bytes} bytes of registers in each thread, which slows "
                "it: use smaller fragments or more threads",
                RuntimeWarning,
                location.file,
                location.line,
            )


def _specialised(program: tile.Program, variant: Variant) -> tile.Program:
    with reporting_failures(program):
        if variant.units:
            program = restated(program, {var: arith.const(1, var.dtype) for var in variant.units})
        return specialise(program, dict(variant.multiples))


def _offers(value: int | float, factor: int) -> bool:
    """A negative stride counts as unaligned, since TMA cannot take one."""
    return value >= 0 and value % factor == 0


def _may_be_one(stride: Var, program: tile.Program) -> bool:
    low, high, multiple = facts(stride)
    return multiple == 1 and low <= 1 <= high and stride not in program.parameters


def _run_lengths(tensor: tile.Buffer) -> list[Var]:
    """The variables that decide where rows start and end."""
    steps = [step for step in tensor.strides if isinstance(step, Var)]
    axes = list(zip(tensor.shape, tensor.strides, strict=True))
    # Where no stride is declared to be one, any of them may be.
    rows = [size for size, step in axes if arith.constant(step) == 1] or tensor.shape
    return [*steps, *(var for size in rows for var in arith.variables(size))]


# `gs.compile`, and the kernel that it gives.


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

    def __init__(
        self, function: PrimFunc, interface: Interface, variants: Variants, target: Target | None
    ) -> None:
        self.prim_func, self.interface = function, interface
        self._variants, self._target = variants, target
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
    def target(self) -> str:
        """The GPU generation: the one that was named, or else that of the simulated or current device."""
        return self._present_target().name

    @property
    def cubin(self) -> bytes:
        """The binary for aligned arrays. With a named target it is built without a GPU."""
        return self._variants.cubin(self._present_target())

    def get_kernel_source(self) -> str:
        """The CUDA source for aligned arrays."""
        return print_kernel(self.lowered())

    def lowered(self) -> machine.Kernel:
        """The Machine IR for aligned arrays."""
        return self._variants.lowered(self._present_target(), self._variants.aligned)

    def get_profiler(
        self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto, **values: Any
    ) -> Profiler:
        """`values` gives the dynamic sizes and scalars of the inputs that the profiler makes up."""
        whole = Interface(PrimFunc(self.prim_func.program), None)
        in_place = Kernel(self.prim_func, whole, self._variants, self._target)
        return Profiler(self.interface, in_place, tensor_supply_type, values)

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
        """Checks a call's arguments and compiles for them, but runs nothing."""
        return self._load(self._views(arguments, None))[0]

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
        function, everything, device = self._load(inputs)
        library = registry.maker_of(arrays[0]).placed(views) if arrays else default_library(device)
        written = {tensor.name for tensor in function.signature.tensors if tensor.written}
        prepared = _Prepared(
            function.prepare(everything, self._late),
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

    def _views(self, arguments: Sequence[Any], stream: int | None) -> Arguments:
        return {
            name: registry.to_view(argument, f"{self.interface.name}: {name}", stream)
            if is_tensor
            else argument
            for name, argument, (is_tensor, _) in zip(
                self.interface.names, arguments, self._kinds, strict=True
            )
        }

    def _load(self, inputs: Arguments) -> tuple[Function, Arguments, Device]:
        gpu = self.gpu_for(inputs)
        everything, values = self.interface.with_outputs(inputs, gpu.device)
        function = self._variants.loaded(gpu, self._target or gpu.target, self._variants.offered_by(values))
        return function, everything, gpu.device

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


def _extra_alignment(tensor: tile.Buffer) -> int:
    return tensor.address.multiple if tensor.address and tensor.address.multiple > VECTOR_BYTES else 0


def named_target(target: str | None) -> Target | None:
    return None if target in (None, "cuda", "auto") else target_named(target)


def compile(
    func: PrimFunc,
    out_idx: OutIndex = None,
    target: str | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
) -> Kernel:
    """Compiles a `@T.prim_func`.

    Args:
        out_idx: The positions of the parameters that each call allocates and returns.
        target: "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a" or "sm_120". With None or "cuda", each call
            uses that of its arrays' device, real or simulated.
        pass_configs: Values for the members of `gs.PassConfigKey`.
    """
    kernel = unlowered(func, out_idx, target, pass_configs)
    # Lowering now reports mistakes here. Without a device to lower for, that waits for the first call.
    with contextlib.suppress(UnavailableError):
        kernel.lowered()
    return kernel


def unlowered(
    func: PrimFunc, out_idx: OutIndex, target: str | None, pass_configs: Mapping[Any, Any] | None
) -> Kernel:
    if not isinstance(func, PrimFunc):
        raise ArgumentTypeError(f"a kernel is made from a function marked @T.prim_func, not from {func!r}")
    variants = Variants(func.program, options_from(pass_configs))
    return Kernel(func, Interface(func, out_idx), variants, named_target(target))
