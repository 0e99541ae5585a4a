"""A real GPU."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gemmsmith.core.errors import ArgumentError, CompileError, DeviceError, UnavailableError
from gemmsmith.core.targets import Target
from gemmsmith.core.view import Device
from gemmsmith.runtime import architectures, binaries, driver, launcher, list_launcher, nvrtc
from gemmsmith.runtime.protocols import Arguments, Entry, Function, Launch, ListLaunch, nearest_target

if TYPE_CHECKING:
    from gemmsmith.ir import machine
    from gemmsmith.runtime.native.program import Script


class Card:
    simulated = False

    def __init__(self, ordinal: int, lowered_to: Target | None) -> None:
        self.context = driver.context(ordinal)
        self.device = Device("cuda", ordinal)
        self.name = self.context.name
        self.multiprocessors = self.context.attribute("MULTIPROCESSOR_COUNT")
        self.architecture = architectures.architecture(self.context.capability)
        self._shared_limit = self.context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        if lowered_to is not None and not architectures.runs_on(lowered_to, self.context.capability):
            raise ArgumentError(f"{self.name} lacks the instructions of {lowered_to.name}")
        self._lowered_to = lowered_to
        # A module is never unloaded, because anyone's captured graph may still run it.
        self._by_key: dict[str, Function] = {}
        self._by_binary: dict[str, Function] = {}

    @cached_property
    def target(self) -> Target:
        """Raises `UnavailableError` on a card that is too old for tile kernels."""
        return self._lowered_to or architectures.best_target(self.context.capability, self._shared_limit)

    def load(self, key: str | None, build: Callable[[], machine.Kernel]) -> Function:
        function = None if key is None else self._by_key.get(key)
        if function is None:
            binary = self._binary(key, build)
            function = self._by_binary.get(binary.name)
            if function is None:
                function = self._by_binary.setdefault(binary.name, CardFunction(self.context, binary))
            if key is not None:
                self._by_key[key] = function
        return function

    def _binary(self, key: str | None, build: Callable[[], machine.Kernel]) -> binaries.Binary:
        """The kernel's cubin for this card, from the disk cache if it is there."""
        needed, supported = nvrtc.version()[0], driver.version()[0]
        if supported < needed:
            raise UnavailableError(
                f"the NVIDIA driver supports CUDA {supported} but NVRTC builds for CUDA {needed}: "
                f"pip install 'gemmsmith[cuda{supported}]', or update the driver"
            )
        target = nearest_target(self).name
        try:
            return binaries.obtain(key, lambda: self._checked(build()), target, self.architecture)
        except CompileError as error:
            if self.context.capability >= 80:
                raise
            lacking = ", ".join(dict.fromkeys(re.findall(r"'([^']+)' requires", str(error)))) or "features"
            raise UnavailableError(
                f"this kernel uses {lacking} of compute capability 8.0, and {self.name} has "
                f"{self.context.capability / 10}: convert the arrays to float16 or float32"
            ) from error

    def _checked(self, kernel: machine.Kernel) -> machine.Kernel:
        signature = kernel.signature
        architectures.check_runs_on(signature, self.context.capability, self.name)
        if signature.launch_shared_bytes > self._shared_limit:
            raise CompileError(
                f"{signature.name} needs {signature.launch_shared_bytes} bytes of shared memory, but "
                f"{self.name} has {self._shared_limit}",
                kernel.location,
                remedy="use smaller tiles or fewer stages",
            )
        return kernel


@functools.cache
def card(ordinal: int, lowered_to: Target | None, /) -> Card:
    return Card(ordinal, lowered_to)


class CardFunction:
    def __init__(self, context: driver.Context, binary: binaries.Binary) -> None:
        self.signature, self.spill_bytes = binary.signature, binary.spill_bytes
        self._context, self._binary = context, binary
        self._handles: dict[driver.Context, int] = {}
        self._function = self._handle_in(context)

    def _handle_in(self, context: driver.Context) -> int:
        """The `CUfunction`. Each context needs a module of its own."""
        if context not in self._handles:
            with context.outside_capture():
                module = driver.call("cuModuleLoadData", self._binary.cubin)
                function = driver.call("cuModuleGetFunction", module, self._binary.symbol.encode())
                _set(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", self.signature.launch_shared_bytes)
                if math.prod(self.signature.cluster) > 8:
                    _set(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
            self._handles.setdefault(context, int(function))
        return self._handles[context]

    def resident_blocks(self) -> int:
        return self._resident_blocks

    def prepare(self, arguments: Arguments, late: Sequence[str] = ()) -> Launch:
        return launcher.prepare(self._loaded, arguments, late)

    def script(self, arguments: Arguments, late: Sequence[str]) -> Script | None:
        """`prepare`, for the native launcher."""
        return launcher.script(self._loaded, arguments, late)

    def prepare_entry(self, arguments: Arguments) -> Entry:
        return list_launcher.entry(self._loaded, arguments)

    def prepare_list(
        self, entries: Sequence[Entry], numbers: Sequence[Mapping[str, int]], late: Sequence[str]
    ) -> ListLaunch:
        return list_launcher.Parameters(self._loaded, entries, numbers, late).launch

    @cached_property
    def _loaded(self) -> launcher.Loaded:
        return launcher.Loaded(self._context, self._handle_in, self.signature)

    @cached_property
    def _resident_blocks(self) -> int:
        """On the whole card, as plans outlive contexts. In a part of it the same blocks take turns."""
        signature, cluster = self.signature, math.prod(self.signature.cluster)
        with self._context.outside_capture():
            if cluster > 1:
                blocks = cluster * driver.call(
                    "cuOccupancyMaxActiveClusters", self._function, self._one_cluster()
                )
            else:
                blocks = self._context.attribute("MULTIPROCESSOR_COUNT") * driver.call(
                    "cuOccupancyMaxActiveBlocksPerMultiprocessor",
                    self._function,
                    signature.threads,
                    signature.launch_shared_bytes,
                )
        if not blocks:
            raise DeviceError(
                f"{signature.name} does not fit on {self._context.name}: use fewer threads, less shared "
                "memory or a smaller cluster"
            )
        return int(blocks)

    def _one_cluster(self) -> Any:
        """A launch of one cluster, whose shape the kernel itself declares."""
        config = driver.bindings().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.signature.cluster
        config.blockDimX, config.blockDimY, config.blockDimZ = self.signature.threads, 1, 1
        config.sharedMemBytes = self.signature.launch_shared_bytes
        return config


def _set(function: object, name: str, value: int) -> None:
    attribute = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    driver.call("cuFuncSetAttribute", function, attribute, value)
