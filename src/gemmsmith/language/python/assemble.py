"""Makes a finished trace into a `Program`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.evaluate import can_launch
from gemmsmith.ir.expr import Var
from gemmsmith.ir.restate import restated
from gemmsmith.language.tracing.builder import Builder


def assemble(builder: Builder, name: str, order: Sequence[str]) -> tile.Program:
    """`order` names the parameters that come first."""
    launch, location = builder.launch, builder.top.location
    if launch is None:
        raise CompileError(
            f"`{name}` launches no kernel", location, remedy="put its work inside `with T.Kernel(...)`"
        )
    first = [key for key in order if key in builder.parameters]
    program = tile.Program(
        name,
        tuple(builder.parameters[key] for key in dict.fromkeys((*first, *builder.parameters))),
        tuple(builder.requirements),
        launch.grid,
        math.prod(launch.threads),
        launch.cluster,
        launch.thread,
        launch.block,
        launch.cluster_rank,
        launch.frame.body(),
        location,
        launch.block_order,
        launch.min_blocks,
        builder.capacity,
    )
    _check_sizes(program, builder, launch.frame.location)
    return restated(program, builder.refined) if builder.refined else program


def _check_sizes(program: tile.Program, builder: Builder, launch: Location) -> None:
    """A launch must be able to compute the sizes and the grid, and whatever the kernel does not bind."""
    tensors = [item for item in program.parameters if isinstance(item, tile.Buffer)]
    known = {item for item in program.parameters if isinstance(item, Var)}
    for tensor in tensors:
        if tensor not in builder.results:
            known |= {size for size in (*tensor.shape, *tensor.strides) if isinstance(size, Var)}
    uses = [(size, tensor.location) for tensor in tensors for size in (*tensor.shape, *tensor.strides)]
    uses += [(size, launch) for size in program.grid]
    for size, location in uses:
        if not can_launch(size):
            raise CompileError(
                "a launch must compute this size, and does only basic arithmetic",
                location,
                remedy="use `//` and T.ceildiv, or pass the size as an integer parameter",
            )
    uses += [(item.condition, program.location) for item in program.requirements]
    uses += [
        (expr, item.location) for item in walk.statements(program.body) for expr in walk.expressions(item)
    ]
    bound = {*known, *builder.homes, *(tensor.address for tensor in tensors)}
    for expr, location in uses:
        for var in arith.variables(expr):
            if var not in bound:
                raise CompileError(
                    f"no argument gives `{var.name}` a value",
                    location,
                    remedy="use it on its own as a size or stride of an input, or make it a scalar parameter",
                )
    for name, count in Counter([*(item.name for item in tensors), *(var.name for var in known)]).items():
        if count > 1:
            raise CompileError(
                f"`{name}` names more than one parameter or size",
                program.location,
                remedy="rename one, or declare the size once and use that value everywhere",
            )
