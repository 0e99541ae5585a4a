"""Shares a call among the devices of a mesh, so that sharded arrays stay sharded.

Each labelled axis gets some of the mesh's axes, and each device runs the call on its own parts. On `Auto`
axes XLA asks for that choice after it has propagated shardings. `Explicit` axes are `Auto` for the length of
a call, and its result's type follows from the same choice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from gemmsmith.arrays.marked import last_two_swapped
from gemmsmith.autodiff import contractions, rules
from gemmsmith.autodiff.algebra import Algebra, with_arrays
from gemmsmith.autodiff.axes import Label, Labels, axes_of
from gemmsmith.autodiff.jax.custom_call import Site
from gemmsmith.autodiff.jax.modes import telling_jax
from gemmsmith.autodiff.layers.compounds import described
from gemmsmith.call.call import FACTORS, Call, Options
from gemmsmith.call.einsum import Einsum
from gemmsmith.call.outputs import SECOND, has_outputs, ordinary, outputs_of
from gemmsmith.runtime.gpu import defaulting_to

MeshAxes = tuple[Any, ...]
# The mesh's axes along which each label is cut.
Cuts = dict[Label, MeshAxes]


class Rule(NamedTuple):
    """How a call may be cut."""

    inputs: Sequence[Labels]
    results: Sequence[Labels]
    # Gives one device's results from its parts of the inputs. It takes the cuts before and after the sum.
    local: Callable[[Sequence[Any], Cuts, Cuts], Sequence[Any]]
    # The places of the inputs that are read only after the sum.
    late: Collection[int] = ()


def product_rule(ops: Algebra, call: Call, run: Any = None) -> Rule:
    """How a product may be cut. `run` is `ops.product` or `ops.outputs` on a device's parts."""
    axes, names = axes_of(call), list(call.arrays)
    # A range is checked against the largest element of all.
    axes = axes.whole() if call.options.checked else axes
    dropped = [x.axes for x in described(ops, call)] if has_outputs(call) else [()]
    axes = axes.without(*(axes.result[axis] for each in dropped for axis in each))
    axes = axes if _sums_in_parts(ops, call) else axes.without("k")
    results = [
        [x for axis, x in enumerate(axes.result, -len(axes.result)) if axis not in each] for each in dropped
    ]

    def local(parts: Sequence[Any], before: Cuts, after: Cuts) -> Sequence[Any]:
        own = with_arrays(call, parts)
        if "k" in before:
            return _summed(ops, own, run, axes.result, before, after)
        made = run(_with_own_ends(own, before, own.terms["a"]))
        return made if has_outputs(call) else [made]

    late = [place for place, name in enumerate(names) if name in ("bias", *call.argument_names)]
    return Rule(list(axes.arrays.values()), results, local, late)


def _sums_in_parts(ops: Algebra, call: Call) -> bool:
    """Whether devices can add up their sums with no loss, in an order that no batch's size decides."""
    if call.options.batch_invariant or (has_outputs(call) and not _only_adds(call)):
        return False
    types = ops.types(ordinary(call) if has_outputs(call) else call)
    return types.accumulator is types.scalar is ops.nearest(types.scalar)


def _only_adds(call: Call) -> bool:
    """Whether its several outputs are sums of its products, as the gradients of a gated MLP are."""
    pairs = zip(outputs_of(call).parts, call.out_dtype, strict=True)
    return call.terms.keys() <= {*FACTORS, *SECOND, "alpha"} and all(
        x.reduction is None
        and dtype
        and dtype.itemsize > 1
        and all(y.operator == "add" for y in x.function.steps)
        for x, dtype in pairs
    )


def _summed(
    ops: Algebra, call: Call, run: Callable[[Call], Any], labels: Labels, before: Cuts, after: Cuts
) -> Sequence[Any]:
    """The devices add up unrounded sums, and the bias and the epilogue apply to the total."""
    if has_outputs(call):
        parts = run(call._replace(out_dtype=(ops.types(ordinary(call)).scalar,) * len(call.out_dtype)))
        totals = [_added(part, labels, before, after) for part in parts]
        return [ops.sum(total, (), dtype) for total, dtype in zip(totals, call.out_dtype, strict=True)]
    types = ops.types(call)
    part = _with_own_ends(call.before_epilogue(types.scalar).without("bias"), before, call.terms["a"])
    if "c" in part.terms:
        c = part.terms["c"]
        part = part.with_terms({"c": jnp.where(jax.lax.axis_index(before["k"]) == 0, c, jnp.zeros_like(c))})
    total = _added(run(part), labels, before, after)
    if call.function is None and "bias" not in call.terms and types.result.itemsize > 1:
        return [ops.sum(total, (), types.result)]
    last = rules.from_preactivation(ops, call, total, types.scalar)
    last = last._replace(options=Options("native"), out_dtype=types.result)
    if "bias" in call.terms:
        marks = {name: x for name, x in call.marks.items() if name == "bias"}
        last = last.with_terms({"bias": call.terms["bias"]})._replace(marks={**last.marks, **marks})
    return [ops.product(_with_own_ends(last, after, total))]


def _added(part: Any, labels: Labels, before: Cuts, after: Cuts) -> Any:
    """The sum over the devices that share K. It is scattered along those axes that then cut the result."""
    remaining = before["k"]
    for axis, label in enumerate(labels):
        if further := after.get(label, ())[len(before.get(label, ())) :]:
            part = jax.lax.psum_scatter(part, further, scatter_dimension=axis, tiled=True)
            remaining = tuple(name for name in remaining if name not in further)
    return jax.lax.psum(part, remaining) if remaining else part


def _with_own_ends(call: Call, cuts: Cuts, rows: Any) -> Call:
    """With the groups' ends counted within this device's rows."""
    if call.ragged not in cuts:
        return call
    count, ends = rows.shape[0], call.terms["ends"].astype(int)
    first = jax.lax.axis_index(cuts[call.ragged]).astype(int) * count
    return call.with_terms({"ends": jnp.clip(ends, first, first + count) - first})


class _Placed(NamedTuple):
    """An array's labels and sizes, and the mesh's axes along which each of its own is cut."""

    labels: Labels
    shape: Sequence[int]
    cuts: Sequence[MeshAxes]


def _chosen(mesh: Any, inputs: Sequence[_Placed], results: Sequence[_Placed]) -> tuple[Cuts, Cuts]:
    """The cuts before and after the sum. Each of the mesh's axes goes to the first label that has it."""

    def wishes(arrays: Iterable[_Placed]) -> list[tuple[Label, int, MeshAxes]]:
        return [wish for x in arrays for wish in zip(*x, strict=True) if wish[0] is not None]

    def grant(cuts: Cuts, wanted: Iterable[tuple[Label, int, MeshAxes]], free: list[Any]) -> Cuts:
        for label, size, names in wanted:
            for name in names:
                longer = (*cuts.get(label, ()), name)
                if name in free and size % math.prod(mesh.shape[each] for each in longer) == 0:
                    cuts[label] = longer
                    free.remove(name)
        return cuts

    sums = [wish for wish in wishes(inputs) if wish[0] == "k"]
    # Where both factors are cut along K, as for a weight's gradient, neither has to move.
    agreed = [
        ("k", size, tuple(x for x in names if all(x in each[2] for each in sums))) for _, size, names in sums
    ]
    others = [wish for wish in wishes(inputs) if wish[0] != "k"]
    free = [name for name in mesh.axis_names if mesh.shape[name] > 1]
    before = grant({}, [*agreed, *wishes(results), *others, *sums], free)
    after = {label: names for label, names in before.items() if label != "k"}
    return before, grant(after, wishes(results), list(before.get("k", ())))


def _sharding(mesh: Any, labels: Labels, cuts: Cuts) -> Any:
    return NamedSharding(mesh, PartitionSpec(*map(cuts.get, labels)))


def _cuts_of(mesh: Any, array: Any) -> list[MeshAxes]:
    """Of a sharding in XLA's form, which may cut along a part of an axis: that then counts as all of it."""
    rank, origin = len(array.shape), (0,) * mesh.devices.ndim
    parts = array.sharding.devices_indices_map((mesh.size,) * rank)

    def start(index: Sequence[int], axis: int) -> int:
        return parts[mesh.devices[tuple(index)]][axis].start or 0

    cuts = []
    for axis in range(rank):
        steps = {
            name: start([*origin[:place], -1, *origin[place + 1 :]], axis) - start(origin, axis)
            for place, name in enumerate(mesh.axis_names)
        }
        cuts.append(tuple(sorted(filter(steps.get, steps), key=lambda name: -abs(steps[name]))))
    return cuts


def partitioned(
    rule: Rule, arrays: Sequence[Any], results: Sequence[Any], site: Site, digest: str
) -> Sequence[Any]:
    """The results, by a call that XLA cuts up while it compiles."""
    is_wide = jax.config.jax_enable_x64

    def partition(mesh: Any, given: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        inputs, outputs = (
            [_Placed(labels, x.shape, _cuts_of(mesh, x)) for labels, x in zip(*pair, strict=False)]
            for pair in ((rule.inputs, given), (rule.results, wanted))
        )
        before, after = _chosen(mesh, inputs, outputs)

        def local(*parts: Any) -> list[Any]:
            # XLA may compile on another thread, or on this one inside the user's mesh.
            no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
            simulated = defaulting_to(simulation=site.simulated)
            with jax.enable_x64(is_wide), simulated, telling_jax("simulation", site.simulated), no_mesh:
                return list(rule.local(parts[:-1], before, after))

        taken = [_sharding(mesh, x, after if n in rule.late else before) for n, x in enumerate(rule.inputs)]
        return (
            mesh,
            local,
            [_sharding(mesh, x, after) for x in rule.results],
            (*taken, _sharding(mesh, [], {})),
        )

    # Only the types of these results are used.
    call = custom_partitioning(lambda *_: [jax.lax.empty(x.shape, x.dtype) for x in results])
    text, whole = _notation([*rule.inputs, [None]], rule.results)
    call.def_partition(partition, decode_shardings=False, sharding_rule=text, need_replication_factors=whole)
    # Without this operand, JAX's compilation cache would take any two such calls for the same.
    made: Sequence[Any] = call(*arrays, jnp.asarray(np.frombuffer(digest.encode(), np.uint8)))
    return made


def _notation(inputs: Sequence[Labels], results: Sequence[Labels]) -> tuple[str, tuple[str, ...]]:
    """Shardy's rule, which is like `einsum`'s, and its factors that are never cut."""
    whole: list[str] = []

    def factor(label: Label) -> str:
        if label is None:
            whole.append(f"w{len(whole)}")
            return whole[-1]
        return label if isinstance(label, str) else f"b{-label}"

    sides = [", ".join(" ".join(map(factor, labels)) for labels in side) for side in (inputs, results)]
    return " -> ".join(sides), tuple(whole)


def explicit_mesh(arrays: Iterable[Any]) -> Any:
    """The mesh of the first array whose type says that it is sharded, or None."""
    shardings = (jax.typeof(x).sharding for x in arrays)
    return next((each.mesh for each in shardings if any(each.spec)), None)


def typed_results(rule: Rule, arrays: Sequence[Any]) -> list[Any]:
    """The results' shardings, where those of the arrays are in their types."""
    mesh = explicit_mesh(arrays)
    inputs = [_Placed(labels, x.shape, _typed_cuts(x)) for labels, x in zip(rule.inputs, arrays, strict=True)]
    return [_sharding(mesh, labels, _chosen(mesh, inputs, [])[1]) for labels in rule.results]


def typed_contraction(einsum: Einsum, ops: Algebra) -> Any:
    """The sharding of an `einsum`'s result: each axis as that of the first operand which has it."""
    call, (contraction, *_) = einsum.call, contractions.check(einsum, ops.dtype)
    places = {label: place for place, label in enumerate(contraction.output) if label is not None}
    inputs: list[Labels] = [[None] * x.ndim for x in call.arrays.values()]
    for name, labels in zip(einsum.names, contraction.inputs, strict=True):
        is_transposed = name in call.marks and call.marks[name].transposed
        stored = last_two_swapped(labels) if is_transposed else labels
        inputs[list(call.arrays).index(name)] = [places.get(label) for label in stored]  # type: ignore[arg-type]
    rule = Rule(inputs, [list(range(len(contraction.output)))], lambda *_: ())
    return typed_results(rule, list(call.arrays.values()))[0]


def _typed_cuts(x: Any) -> list[MeshAxes]:
    return list(map(_names, jax.typeof(x).sharding.spec))


def _names(entry: Any) -> MeshAxes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def left_to_xla(function: Callable[..., Any], arrays: Sequence[Any], shardings: Any) -> Any:
    """Calls it with `Explicit` axes as `Auto` ones. Its results then get those shardings."""
    axes = jax.tree.leaves(shardings)[0].mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*arrays)


def by_products(layer: Callable[[Call], Any], call: Call) -> Any:
    """A layer whose products are each cut by their own rule. Its result is sharded as its tokens are."""
    arrays, x = call.arrays, call.terms["x"]
    tokens = NamedSharding(explicit_mesh(arrays.values()), PartitionSpec(*jax.typeof(x).sharding.spec[:-1]))
    return left_to_xla(
        lambda *given: layer(with_arrays(call, given)),
        list(arrays.values()),
        tokens,
    )


# The layers that sort their tokens or take them in pieces, and the terms that have a row for each token.
_LOSSES = ("cross_entropy_mean", "cross_entropy_sum", "cross_entropy_none")
_OF_TOKENS = {"moe": ("x", "ids", "weights"), **dict.fromkeys(_LOSSES, ("x", "labels"))}


def token_mesh(call: Call) -> Any:
    """The mesh whose devices should each run this layer on their own tokens, or None."""
    arrays = call.arrays.values() if call.kind in _OF_TOKENS else ()
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return explicit_mesh(arrays) or next(filter(_free_axes, meshes), None)


def _free_axes(mesh: Any) -> list[Any]:
    return [name for name, size in mesh.shape.items() if size > 1 and name not in mesh.manual_axes]


def by_tokens(layer: Callable[[Call], Any], call: Call) -> Any:
    """Each device runs it with all the weights. Where no type places the tokens, they spread evenly."""
    mesh, x, arrays = token_mesh(call), call.terms["x"], call.arrays
    cuts = _typed_cuts(x)[:-1]
    for name in _free_axes(mesh):
        if (
            cuts
            and name in mesh.auto_axes
            and x.shape[0] % math.prod(mesh.shape[n] for n in (*cuts[0], name)) == 0
        ):
            cuts[0] = (*cuts[0], name)
    tokens, is_reduced = PartitionSpec(*(names or None for names in cuts)), call.kind in _LOSSES[:2]
    specs = [tokens if name in _OF_TOKENS[call.kind] else PartitionSpec() for name in arrays]

    def local(*parts: Any) -> Any:
        own = with_arrays(call, parts)
        if not is_reduced:
            return layer(own)[0]
        return jax.lax.psum(layer(own._replace(kind="cross_entropy_sum"))[0], sum(cuts, ()))

    def typed(spec: Any) -> Any:
        explicit = [tuple(n for n in _names(each) if n in mesh.explicit_axes) or None for each in spec]
        return NamedSharding(mesh, PartitionSpec(*explicit))

    given = list(arrays.values())
    given = jax.sharding.reshard(given, list(map(typed, specs))) if mesh.explicit_axes else given
    result = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=PartitionSpec() if is_reduced else tokens,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
    )(*given)
    if call.kind == "cross_entropy_mean":
        count = jnp.sum(call.terms["labels"].astype(int) != call.terms["ignore_index"])
        # The mean of no tokens is NaN, and its gradient is zero.
        result = result / jnp.maximum(count, 1) + jnp.where(count == 0, jnp.nan, 0)
    return [result]
