"""The entries of a grouped launch: the spec that fits every product, and each product's arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.backends.tile.arguments import epilogue_arguments
from gemmsmith.backends.tile.gemm import Gemm
from gemmsmith.backends.tile.grouped.members import NOTHING, SIDES, Group, Member, MemberArguments, tile_count
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.ir.signature import PARAMETER_BYTES, TENSOR_MAP_BYTES
from gemmsmith.kernels.gemm.spec import GemmSpec, LoadMixed, LoadSlices, Route, Schedule, Store, chunks
from gemmsmith.kernels.spec import EpilogueSpec, SimtSpec, TensorSpec
from gemmsmith.planner.builder import Builder, KernelArguments, Tensor, distinct_shape
from gemmsmith.planner.steps import Constants, GroupedLaunch, Kernel, Ref

_ROUTES_FROM_WEAKEST: tuple[Route, ...] = ("direct", "staged", "tma")
# An entry's sizes, and the numbers that place its tiles.
_FIXED_BYTES = 48


class Common(NamedTuple):
    """What each product's own kernel would also promise."""

    epilogue: EpilogueSpec
    route: Route
    multiples: tuple[int, int, int]

    @staticmethod
    def of(own: Sequence[Gemm]) -> Common:
        specs = [gemm.spec for gemm in own]
        m, n, k = (math.gcd(*known) for known in zip(*(spec.multiples for spec in specs), strict=True))
        route = min((spec.store.route for spec in specs), key=_ROUTES_FROM_WEAKEST.index)
        return Common(common_epilogue([spec.epilogue for spec in specs]), route, (m, n, k))

    def spec(self, typical: GemmSpec, batch_axes: int) -> GemmSpec:
        spec = replace(
            typical,
            epilogue=self.epilogue,
            store=Store(self.route),
            batch_axes=batch_axes,
            multiples=self.multiples,
        )
        return replace(spec, schedule=Schedule(capacity=entry_capacity(spec)))


def common_epilogue(specs: Sequence[EpilogueSpec]) -> EpilogueSpec:
    """That of a product with every addend, in tensors that fit all products."""
    specs, inputs = list(dict.fromkeys(specs)), []
    for column in itertools.zip_longest(*(spec.inputs for spec in specs)):
        tensor = _common_tensor([None if each is None else each.tensor for each in column])
        inputs.append(replace(next(filter(None, column)), tensor=tensor))
    out, c = _common_tensor([spec.out for spec in specs]), _common_tensor([spec.c for spec in specs])
    assert out is not None
    optional = ["c"] * bool(c and not all(spec.c for spec in specs))
    optional += [f"input{len(inputs) - 1}"] * any(len(spec.inputs) < len(inputs) for spec in specs)
    with_c = next((spec for spec in specs if spec.c), specs[0])
    # A product's own kernel may leave out an alpha of one, but every entry has the same parameters.
    return replace(
        with_c, alpha=with_c.alpha or "host", out=out, c=c, inputs=tuple(inputs), optional=tuple(optional)
    )


def _common_tensor(tensors: Sequence[TensorSpec | None]) -> TensorSpec | None:
    """A spec that all of these meet, where None is a tensor with no rows."""
    first = next((tensor for tensor in tensors if tensor is not None), None)
    if first is None or all(tensor == first for tensor in tensors):
        return first
    unaligned = replace(first, alignment=first.dtype.itemsize)
    if all(tensor in (unaligned, replace(first, alignment=MAX_ALIGNMENT)) for tensor in tensors):
        return unaligned
    return replace(unaligned, unit_axis=None, repeated=())


def input_tensors(epilogue: EpilogueSpec) -> dict[str, TensorSpec]:
    """The arrays that it reads, by the names of their parameters."""
    tensors = {"c": epilogue.c} | {f"input{n}": each.tensor for n, each in enumerate(epilogue.inputs)}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def entry_capacity(spec: GemmSpec | SimtSpec) -> int:
    """The entries that fit a launch's parameters, from an upper bound on one's bytes."""
    epilogue, axes = spec.epilogue, spec.batch_axes + 2

    def tensor_bytes(has_unit_axis: bool, axes: int = axes) -> int:
        """An address, strides, and perhaps sizes of its own."""
        return 8 + 8 * (axes - has_unit_axis) + 4 * axes

    size = _FIXED_BYTES + sum(
        tensor_bytes(bool(x.unit_axis)) for x in (epilogue.out, *input_tensors(epilogue).values())
    )
    size += sum(each.tensor is None for each in epilogue.inputs) * epilogue.scalar_type.itemsize
    for kind in filter(None, (epilogue.alpha, epilogue.beta)):
        size += max(epilogue.scalar_type.itemsize, 8 if kind == "device" else 0)
    if isinstance(spec, SimtSpec):
        return PARAMETER_BYTES // (size + 2 * tensor_bytes(False))
    for load in (spec.a, spec.b):
        size += tensor_bytes(not (isinstance(load, LoadMixed) and load.strided))
        size += tensor_bytes(False, axes + 1) * isinstance(load, LoadSlices)
    if spec.main_loop != "mma":
        # The results need a tensor map for each width of chunk that they leave in.
        widths = {width for _, width in chunks(spec.tiling.block_n, epilogue.out.dtype)}
        size += TENSOR_MAP_BYTES * (2 + len(widths) * (spec.store.route == "tma"))
    return PARAMETER_BYTES // size


def longest_first(group: Group, tile: tuple[int, int]) -> dict[int, int]:
    """Each product's count of tiles. The longest sums start first, so that the short ones fill the end."""
    problems = {place: member.problem for place, member in group.by_place.items()}
    return {
        place: tile_count(problems[place], tile) for place in sorted(problems, key=lambda x: -problems[x].k)
    }


def split_into_launches(tiles: Mapping[int, int], capacity: int) -> Iterator[dict[int, int]]:
    """One, unless the list is too long for the parameters of a launch. Then it is cut evenly."""
    length = ceildiv(len(tiles), ceildiv(len(tiles), capacity))
    launch_of = {place: rank // length for rank, place in enumerate(sorted(tiles))}
    launches: list[dict[int, int]] = [{} for _ in range(ceildiv(len(tiles), length))]
    for place, count in tiles.items():
        launches[launch_of[place]][place] = count
    return iter(launches)


def add_launch(
    plan: Builder,
    name: str,
    kernel: Kernel,
    group: Group,
    tiles: Mapping[int, int],
    arguments: MemberArguments,
    constants: Constants,
    *about: Any,
    **more: Any,
) -> None:
    """`tiles` has the products' places, in the order of their entries, each with its count of tiles."""
    key, entries = f"{name}: {kernel.key}", []
    refs: list[Ref | int] = []
    *firsts, count = itertools.accumulate(tiles.values(), initial=0)
    for place, first in zip(tiles, firsts, strict=True):
        entry = group.by_place[place].entry(key, arguments)
        entries.append((entry.arguments, first))
        refs += [x if isinstance(x, int) else Ref(f"{x.name}[{place}]", 0, x.part) for x in entry.refs]
    operation = GroupedLaunch(
        kernel,
        tuple(entries),
        {**constants, "products": len(tiles), "tile_count": count},
        tuple(sorted(tiles)),
    )
    plan.add(f"grouped {name}", operation, refs, *about, **more)


def tile_arguments(member: Member, spec: GemmSpec) -> KernelArguments:
    problem = completed(member, spec)
    found: dict[str, Tensor | int] = {}
    for side, load, operand in zip(SIDES, (spec.a, spec.b), (problem.a, problem.b), strict=True):
        k_major = load.k_major
        if isinstance(load, LoadMixed) and load.transposing:
            lies_k_major = member.factor(side).k_major
            found |= {f"{side}_transposed": int(lies_k_major != k_major), "K": problem.k}
            # TMA takes a matrix in the order of memory, and threads in that of the tile.
            k_major = k_major if load.strided else lies_k_major
        *batch, rows, columns = distinct_shape(operand, problem.shape_of(operand))
        if k_major != (side == "a"):
            operand, rows, columns = operand.transposed(), columns, rows
        found[side] = unless_empty(problem, Tensor.of(operand, (*batch, rows, columns)))
    return {**found, **entry_epilogue_arguments(member, spec)}


def unless_empty(problem: Problem, factor: Tensor) -> Tensor:
    """An empty sum's factors may have any address, even one that a tensor map refuses."""
    return factor if problem.k else factor._replace(name=NOTHING)


def completed(member: Member, spec: GemmSpec | SimtSpec) -> Problem:
    """With the batch axis and the addends that the kernel has."""
    problem, epilogue = member.problem, spec.epilogue
    nothing = Operand(problem.scalar_type, (0,) * len(problem.batch), 0, 0, name=NOTHING)
    if epilogue.c is not None and problem.c is None:
        c = replace(nothing, dtype=epilogue.c.dtype, role="c")
        problem = replace(problem, inputs=(problem.a, problem.b, c, *problem.inputs[2:]), beta="host")
    if len(problem.epilogue_inputs) < len(epilogue.inputs):
        tensor = epilogue.inputs[-1].tensor
        bias = (
            replace(nothing, role="bias", is_number=True)
            if tensor is None
            else replace(nothing, role="bias", dtype=tensor.dtype)
        )
        problem = replace(problem, inputs=(*problem.inputs, bias))
    return problem.with_batch_axis() if spec.batch_axes else problem


def entry_epilogue_arguments(member: Member, spec: GemmSpec | SimtSpec) -> KernelArguments:
    """An addend that the product lacks has no rows, and so reads as zeros."""
    problem = completed(member, spec)
    arguments = epilogue_arguments(problem, loose=True)
    for name, tensor in input_tensors(spec.epilogue).items():
        given = arguments[name]
        assert isinstance(given, Tensor)
        *batch, rows, columns = tensor.collapsed(given.shape, 1)
        arguments[name] = given._replace(shape=(*batch, 0 if given.name == NOTHING else rows, columns))
    if member.problem.c is None:
        arguments |= {name: 0 for name in arguments if name.startswith("beta")}
    return arguments
