"""TileLang's classes for compiling and tuning, over `gs.compile` and `gs.autotune`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from gemmsmith.core.blocks import Assignment, block
from gemmsmith.language import PrimFunc
from gemmsmith.tile_jit.autotune import INPUTS, Config, autotune
from gemmsmith.tile_jit.jit import Jit, jit
from gemmsmith.tile_jit.kernel import Kernel, compile


class _KernelType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Kernel)


class JITKernel(metaclass=_KernelType):
    """The type of compiled kernels. Calling it is `gs.compile`."""

    def __new__(cls, func: PrimFunc, out_idx: Any = None, **options: Any) -> Any:
        return compile(func, out_idx, **options)


@block
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Within the block, tuning runs kernels on these arguments, which may also come as one list."""
    is_listed = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
    with Assignment(INPUTS, list(inputs[0] if is_listed else inputs)):
        yield


class AutotuneResult(NamedTuple):
    """In the simulator the latencies are None."""

    kernel: Kernel
    config: dict[str, Any] | None
    latency: float | None
    ref_latency: float | None


class AutoTuner:
    """`gs.jit` and `gs.autotune` for a function that returns a `T.prim_func`, with their options in steps."""

    def __init__(
        self, fn: Callable[..., Any], configs: Sequence[Config] | Callable[..., Iterable[Config]]
    ) -> None:
        self._function = fn
        self._compiling: dict[str, Any] = {}
        self._tuning: dict[str, Any] = {"configs": configs}

    @classmethod
    def from_kernel(
        cls, kernel: Callable[..., Any], configs: Sequence[Config] | Callable[..., Iterable[Config]]
    ) -> Self:
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: Any = None, **options: Any) -> Self:
        """Those of `gs.jit`."""
        self._compiling = {"out_idx": out_idx, **options}
        return self

    def set_profile_args(self, *, backend: str = "event", **options: Any) -> Self:
        """Those of `gs.autotune`. Every `backend` is timed by events."""
        self._tuning |= options
        return self

    def run(
        self,
        warmup: float = 25,
        rep: float = 100,
        timeout: float | None = None,
        *,
        use_pipeline: bool = False,
        enable_grouped_compile: bool = False,
        group_compile_size: int = 2,
        early_stop: bool = False,
        early_stop_factor: float = 2.0,
    ) -> AutotuneResult:
        """Tunes. All but the first two arguments are hints, which change nothing."""
        function = (
            self._function if isinstance(self._function, Jit) else jit(**self._compiling)(self._function)
        )
        kernel = autotune(**{**self._tuning, "warmup": warmup, "rep": rep})(function).compile()
        return AutotuneResult(kernel, kernel.config, kernel.latency, kernel.ref_latency)
