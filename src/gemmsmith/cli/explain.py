"""`gemmsmith explain`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Annotated

import typer

import gemmsmith as gs
from gemmsmith.bench.arena import placeholders
from gemmsmith.bench.case import Case
from gemmsmith.cli import options
from gemmsmith.core.choices import check_impl
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU

_H100_SMS = 132

_Simulate = Annotated[
    str | None,
    typer.Option("--simulate", callback=options.target, help="Explain for this GPU target, as sm_90a."),
]
_Multiprocessors = Annotated[int, typer.Option("--multiprocessors", help="How many the simulated GPU has.")]


def explain(
    sizes: options.Sizes,
    dtype: options.DType = "bfloat16",
    layout: options.Layout = "nn",
    batch: options.Batch = 1,
    impl: options.Impl = None,
    precision: options.Precision = "full",
    device_name: options.DeviceName = None,
    simulate: _Simulate = None,
    multiprocessors: _Multiprocessors = _H100_SMS,
    as_json: options.Json = False,
) -> None:
    """Show which implementation would serve a product, and why the others would not."""
    if simulate and device_name:
        raise ArgumentError("choose one of --device and --simulate")
    case = Case.parse(sizes, dtype, layout, batch, precision)
    device = CPU if simulate else options.device_named(device_name)
    a, b = placeholders(case, device)
    with gs.simulate(simulate, multiprocessors=multiprocessors) if simulate else nullcontext():
        explanation = gs.explain(a, b, impl=check_impl(impl), precision=case.precision)
    if as_json:
        options.print_json(
            {
                "problem": str(case),
                "device": simulate or str(device),
                "impl": explanation.impl,
                "precision": explanation.precision,
                "arithmetic": explanation.arithmetic,
                "candidates": [x._asdict() | {"knobs": dict(x.knobs)} for x in explanation.candidates],
            }
        )
    else:
        print(explanation)
