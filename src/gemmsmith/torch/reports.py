"""`report`: who multiplies for each layer of a model, and why."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gemmsmith.arrays.libraries.torch_internals import TorchDispatchMode
from gemmsmith.autodiff.torch import ambient
from gemmsmith.torch import policy
from gemmsmith.torch.bindings import binding_of
from gemmsmith.torch.models import check_module
from gemmsmith.torch.policy import Options, thread
from gemmsmith.torch.quantized import Linear

# PyTorch's products, each with the place of its first factor.
_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm", "_grouped_mm"), 0),
    **dict.fromkeys(("_weight_int8pack_mm", "mkldnn_linear", "grouped_mm_fallback"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), 1),
}
_TF32 = (
    "PyTorch's TF32 flag is on, but gemmsmith keeps float32's full precision, which is slower. "
    'accelerate(model, precision="tf32") restores that speed.'
)


class Row(NamedTuple):
    """The products of one layer that went the same way."""

    layer: str
    is_routed: bool
    reason: str
    flops: int


@dataclass(frozen=True)
class Report:
    """The products of one forward pass. Convolutions and fused attention do not count."""

    rows: tuple[Row, ...]
    notes: tuple[str, ...]

    @property
    def routed(self) -> float:
        """The share of their FLOPs that gemmsmith served."""
        return sum(row.flops for row in self.rows if row.is_routed) / max(self._flops, 1)

    @property
    def _flops(self) -> int:
        return sum(row.flops for row in self.rows)

    def __str__(self) -> str:
        names = [repr(row.layer)[1:-1] for row in self.rows]
        width = max(map(len, names), default=0)
        lines = [
            f"{name:{width}}  {row.flops / max(self._flops, 1):6.1%}  "
            f"{'gemmsmith' if row.is_routed else 'PyTorch  '}  {row.reason}"
            for name, row in zip(names, self.rows, strict=True)
        ]
        total = f"gemmsmith serves {self.routed:.1%} of {self._flops:.3g} matmul FLOPs."
        return "\n".join([*lines, total, *self.notes])

    __repr__ = __str__


class _Tally(TorchDispatchMode):  # type: ignore[misc]
    """Sees PyTorch's products, and is told of ours. It adds no hook, which would stop layers from fusing."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self._names = {id(x): name or type(x).__name__ for name, x in model.named_modules()}
        is_accelerated = any(binding_of(x) or isinstance(x, Linear) for x in model.modules())
        self._unrouted = "accelerate does not route this call" if is_accelerated else "it is not accelerated"
        self.flops: Counter[tuple[str, bool, str]] = Counter()
        self.notes: set[str] = set()
        # Why the next product is PyTorch's.
        self.reason: str | None = None

    def _running_module(self) -> Any:
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "_call_impl" and id(frame.f_locals["self"]) in self._names:
                return frame.f_locals["self"]
            frame = frame.f_back
        return self._model

    def served(self, flops: int, how: str | None, x: Any, options: Options, module: Any = None) -> None:
        dtype, keywords = policy.working_type(x), policy.keywords_for(options)
        precision = keywords["precision"] or ambient.precision
        facts = [how, str(dtype).removeprefix("torch.")]
        if precision == "float8" or dtype in (torch.float32, torch.complex64):
            facts.append(f'precision="{precision}"')
            if precision in ("full", "native", "tf32x3") and _allows_tf32():
                self.notes.add(_TF32)
        if keywords["batch_invariant"] or ambient.batch_invariant:
            facts.append("batch-invariant")
        layer = self._names[id(self._running_module() if module is None else module)]
        self.flops[layer, True, ", ".join(filter(None, facts))] += flops
        self.reason = None

    def __torch_dispatch__(self, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        place = (
            _FACTORS.get(function.overloadpacket.__name__) if hasattr(function, "overloadpacket") else None
        )
        if place is None:
            # Under `inference_mode`, such operators as `linear` arrive whole.
            with self:
                result = function.decompose(*operands, **keywords)
            return function(*operands, **keywords) if result is NotImplemented else result
        result, module = function(*operands, **keywords), self._running_module()
        flops = 2 * math.prod(result.shape) * operands[place].shape[-1]
        self.flops[self._names[id(module)], False, self.reason or self._unrouted] += flops
        self.reason = None
        return result


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Reading the older flag fails once the newer one has been set.
    return bool(matmul.fp32_precision == "tf32" if torch.__version__ >= (2, 9) else matmul.allow_tf32)


def report(model: Any, /, *inputs: Any, **keywords: Any) -> Report:
    """Runs `model(*inputs, **keywords)` once, uncompiled, and says who made each layer's products."""
    tally, outer = _Tally(check_module("report", model)), (thread.tally, thread.extra_observers)
    try:
        thread.tally, thread.extra_observers = tally, thread.extra_observers - 1
        with torch.compiler.set_stance("force_eager"), tally:
            model(*inputs, **keywords)
    finally:
        thread.tally, thread.extra_observers = outer
    return Report(tuple(Row(*key, flops) for key, flops in tally.flops.items()), tuple(tally.notes))
