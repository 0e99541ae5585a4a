"""`as_op`: a user's tile kernel as an operation of JAX."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from gemmsmith.arrays.storage import Storage
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.autodiff.jax import primitives, sharding
from gemmsmith.autodiff.jax.custom_call import Job, Planned, Site, custom_call, digest_of, first_device
from gemmsmith.autodiff.jax.modes import traced_simulation
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.targets import VECTOR_BYTES
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.ir import tile
from gemmsmith.runtime.card import CardFunction
from gemmsmith.runtime.native.program import assemble
from gemmsmith.runtime.protocols import Arguments, Function
from gemmsmith.tile_jit.jit import DirectJit, Jit
from gemmsmith.tile_jit.kernel import Kernel, kernel_digest

_KERNEL = Primitive("gemmsmith_kernel")
_KERNEL.multiple_results = True
# By the digests of their code. A compiled program may run one at any time.
_kernels: dict[str, Kernel] = {}


def as_op(kernel: Kernel | Jit) -> Callable[..., Any]:
    """A kernel of `gs.jit` or `gs.compile` as a function of JAX arrays, for `jit`, `vmap` and `shard_map`.

    It takes the kernel's arguments, whose scalars are Python's numbers. JAX's arrays never change, so it
    returns the kernel's results and then a new array for each other argument that the kernel writes: a tuple,
    unless there is one. For a gradient, wrap it in `jax.custom_vjp`.
    """
    if isinstance(kernel, Kernel):
        return lambda *arguments, **named: _called(kernel, kernel.interface.ordered(arguments, named))
    if not isinstance(kernel, Jit):
        raise ArgumentTypeError(
            f"as_op takes a @gs.jit function or a compiled kernel, not a {type(kernel).__name__}; "
            "for an autotuned function, pass the kernel that its `compile` gives"
        )

    @functools.wraps(kernel, updated=())
    def operation(*arguments: Any, **named: Any) -> Any:
        if not isinstance(kernel, DirectJit):
            return as_op(kernel(*arguments, **named))
        given = kernel.by_name(arguments, named)
        arrays = {name: x for name, x in given.items() if isinstance(x, jax.Array | np.ndarray)}
        stand_ins = {name: _stand_in(x) for name, x in arrays.items() if name in kernel.run_time}
        chosen = kernel.compile(**given | stand_ins)
        return _called(chosen, kernel.inputs(chosen, given))

    return operation


def _stand_in(x: Any) -> Storage:
    """A dense array like it, with no memory, on the device that JAX would use."""
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        raise ArgumentError(f"a tile kernel needs its arrays' sizes, but one has the shape {x.shape}")
    device = (traced_simulation() is None and first_device("cuda")) or CPU
    return Storage(View(1 << 48, x.shape, dense_strides(x.shape), as_dtype(jax.typeof(x).dtype), device))


def _called(kernel: Kernel, arguments: Sequence[Any]) -> Any:
    interface, arrays, numbers = kernel.interface, {}, {}
    for parameter, x in zip(interface.inputs, arguments, strict=True):
        if isinstance(parameter, tile.Buffer):
            arrays[parameter.name] = primitives.as_jax_array(parameter.name, x)
        elif isinstance(x, jax.core.Tracer):
            raise ArgumentTypeError(
                f"{interface.name}: {parameter.name} is traced, but a kernel's scalars are constants of the "
                "program: make it a static argument, or declare it as a tensor of one element"
            )
        else:
            numbers[parameter.name] = x.item() if hasattr(x, "item") else x
    functions, everything = kernel.bound(
        [numbers[name] if name in numbers else _stand_in(arrays[name]) for name in interface.names]
    )
    changed = {x.name for function in functions for x in function.signature.tensors if x.written}
    written = [name for name in arrays if name in changed]
    names = [*(x.name for x in interface.outputs), *written]
    views = [cast(View, everything[name]) for name in names]
    for view in views:
        primitives.check_held(numpy_dtype(view.dtype))
    _kernels.setdefault(digest := digest_of(kernel_digest(kernel)), kernel)
    made = _bound(
        *arrays.values(),
        job=KernelJob(digest, tuple(map(repr, numbers.values()))),
        results=tuple((view.shape, numpy_dtype(view.dtype)) for view in views),
        aliases=tuple((list(arrays).index(name), names.index(name)) for name in written),
    )
    found = arrays | dict(zip(names, made, strict=True))
    returned = [
        found[name] for name in (*interface.returned, *(x for x in written if x not in interface.returned))
    ]
    is_one = len(returned) == 1 and (interface.returns_one or not interface.returned)
    return returned[0] if is_one else tuple(returned)


@functools.partial(jax.jit, static_argnames=("job", "results", "aliases"))
def _bound(*arrays: Any, **parameters: Any) -> Any:
    """Nothing says how a kernel's work divides, so outside `shard_map` every device does all of it."""

    def bind(*arrays: Any) -> Any:
        return _KERNEL.bind(*primitives.varying_alike(arrays), **parameters, simulated=traced_simulation())

    mesh = sharding.explicit_mesh(arrays)
    if mesh is None:
        return bind(*arrays)
    return sharding.left_to_xla(bind, arrays, jax.NamedSharding(mesh, jax.sharding.PartitionSpec()))


@dataclasses.dataclass(frozen=True)
class KernelJob(Job):
    """Its outputs are the kernel's own, and then the inputs that it writes."""

    kind = "tile kernel"
    digest: str
    # As text, since 1, 1.0 and True are equal as keys.
    numbers: Sequence[str]

    def plan(self, inputs: Sequence[Storage], outputs: Sequence[Storage]) -> Planned:
        kernel, functions, arguments = self._loaded(inputs, outputs)
        tensors = [
            x for x in (*kernel.interface.inputs, *kernel.interface.outputs) if isinstance(x, tile.Buffer)
        ]
        late = [x.name for x in tensors]
        scripts = [cast(CardFunction, function).script(arguments, late) for function in functions]
        # The handler checks no wider alignment.
        if None in scripts or any(x.address and x.address.multiple > VECTOR_BYTES for x in tensors):
            return Planned(0, None)
        script = [step for each in scripts for step in each or ()]
        return Planned(0, assemble(script, late, (*inputs, *outputs)[0].view.device.ordinal))

    def run(self, inputs: Sequence[Storage], outputs: Sequence[Storage], stream: int | None) -> None:
        _, functions, arguments = self._loaded(inputs, outputs)
        for function in functions:
            function.prepare(arguments)(stream or 0)

    def _loaded(
        self, inputs: Sequence[Storage], outputs: Sequence[Storage]
    ) -> tuple[Kernel, list[Function], Arguments]:
        if (kernel := _kernels.get(self.digest)) is None:
            raise ArgumentError(
                "this program has a tile kernel that this process has not seen: call or trace the same "
                "kernel through as_op first, on the same kind of GPU"
            )
        arrays, numbers = iter(inputs), map(_number, self.numbers)
        given = [next(arrays if isinstance(x, tile.Buffer) else numbers) for x in kernel.interface.inputs]
        functions, everything = kernel.bound(given)
        made = {x.name: array.view for x, array in zip(kernel.interface.outputs, outputs, strict=False)}
        return kernel, functions, {**everything, **made}


def _number(text: str) -> float:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _describe(*arrays: Any, results: Sequence[Any], **_: Any) -> list[Any]:
    like = arrays[0] if arrays else jax.core.ShapedArray((), np.uint8)
    return [primitives.typed_like(like, shape, dtype) for shape, dtype in results]


def _lower(site: Site, is_partitioned: bool, *arrays: Any, job: KernelJob, results: Any, aliases: Any) -> Any:
    if site.platform == "cpu" and site.simulated is None:
        raise ArgumentError("the arrays are on the cpu, but tile kernels run on a GPU, or inside gs.simulate")
    outlines = [jax.ShapeDtypeStruct(*each) for each in results]
    return custom_call(job, site, arrays, outlines, aliases=dict(aliases))


def _refuse_tangents(*arguments: Any, **parameters: Any) -> Any:
    raise ArgumentError("a tile kernel has no derivative: give it one with jax.custom_vjp")


_KERNEL.def_impl(
    lambda *arrays, simulated, **parameters: jax.disable_jit(False)(_bound)(*arrays, **parameters)
)
_KERNEL.def_abstract_eval(_describe)
primitives.register_lowering(_KERNEL, _lower)
ad.primitive_jvps[_KERNEL] = _refuse_tangents
batching.primitive_batchers[_KERNEL] = functools.partial(primitives.map_in_a_loop, _KERNEL)
