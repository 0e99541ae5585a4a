"""The library's own jobs for XLA: a product, and a conversion to or from quantised codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gemmsmith.arrays.storage import Storage
from gemmsmith.autodiff import recipes, running
from gemmsmith.autodiff.jax.custom_call import Job, Planned
from gemmsmith.call import conversion as conversions
from gemmsmith.call.outputs import has_outputs


@dataclass(frozen=True)
class ProductJob(Job):
    kind = "product"
    recipe: str
    numbers: Sequence[Any]

    def plan(self, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> Planned:
        call = recipes.decode(inputs, self.numbers, self.recipe)
        prepared, values = running.prepared(call, outputs if has_outputs(call) else outputs[0])
        # A gradient's range is checked on the host.
        program = None if call.options.checked else prepared.program(values)
        kernels = [kernel.key for step in prepared.steps for kernel in step.operation.kernels()]
        return Planned(prepared.scratch_bytes, program, repr((kernels, [x.note for x in prepared.steps])))

    def run(self, inputs: Sequence[Storage], outputs: Sequence[Storage], stream: int | None) -> None:
        call = recipes.decode(inputs, self.numbers, self.recipe)
        if has_outputs(call):
            running.run_outputs(call, outputs, stream)
        else:
            running.run(call, outputs[0], stream)


@dataclass(frozen=True)
class ConversionJob(Job):
    kind = "conversion"
    recipe: str

    def plan(self, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> Planned:
        conversion = recipes.decode_conversion(self.recipe, inputs[0].shape)
        prepared, _ = conversions.prepare(conversion, inputs[0], has_out=True)
        return Planned(prepared.scratch_bytes, prepared.program([0, 0]))

    def run(self, inputs: Sequence[Storage], outputs: Sequence[Storage], stream: int | None) -> None:
        conversion = recipes.decode_conversion(self.recipe, inputs[0].shape)
        conversions.convert(conversion, inputs[0], outputs[0].view.address, stream)
