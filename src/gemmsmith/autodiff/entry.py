"""Where a product goes when a tape, autograd or a transformation watches one of its arrays."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from gemmsmith.arrays.library import Library, WatchedError
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.registry import library_of
from gemmsmith.autodiff.call import Call, parse
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.products.arguments import Arguments, gather
from gemmsmith.runtime.gpu import default_precision

_Product = TypeVar("_Product", bound=Callable[..., Any])

# By the name of the library. Each module has `apply(call, out, stream)`. That of a framework which
# differentiates by itself also has `ALGEBRA` and `adopted(call)`; that of a tape, `is_recording` and
# `record`.
_BINDINGS = {"gemmsmith": "tape", "PyTorch": "torch.binding", "JAX": "jax", "Warp": "warp"}

# The functions that `torch.compile` traces another in place of.
SUBSTITUTED: list[Callable[..., Any]] = []


def watched(kind: str, *, out: Any = None, stream: Any = None, **arguments: Any) -> Any:
    """Serves a call that raised `WatchedError`."""
    call, binding = settled(kind, out, **arguments)
    return binding.apply(call, out, stream)


def settled(kind: str, other: Any, /, **arguments: Any) -> tuple[Call, Any]:
    """The call, and the binding for its arrays and one other."""
    call = parse(kind, default_precision(), **arguments)
    binding = binding_for([*call.arrays.values(), other])
    if arguments.get("precision") is None and hasattr(binding, "default_mode"):
        call = call._replace(options=call.options._replace(precision=binding.default_mode()))
    return call, binding


def binding_for(arrays: Iterable[Any]) -> Any:
    """The module for the first array that is watched or has to be cast, if there is one."""
    for array, library in _with_libraries(arrays):
        if library.is_watched(array) or library.is_cast(array):
            return _module(library.name)
    return None


@functools.cache
def _module(library: str) -> Any:
    return importlib.import_module(f"gemmsmith.autodiff.{_BINDINGS[library]}")


def divert_casts(a: Any, b: Any, out: Any) -> None:
    """Raises `WatchedError` where autocast applies, which as in PyTorch is never with `out`."""
    if out is None and any(library.is_cast(array) for array, library in _with_libraries((a, b))):
        raise WatchedError("autocast applies to it")


def gather_unless_cast(a: Any, b: Any, c: Any, alpha: Any, beta: Any, out: Any, *rest: Any) -> Arguments:
    """For the public products. Plans and tile kernels keep their types."""
    divert_casts(a, b, out)
    return gather(a, b, c, alpha, beta, out, *rest)


def _with_libraries(arrays: Iterable[Any]) -> Iterator[tuple[Any, Library]]:
    """Whatever is not an array is left for the product to refuse."""
    for array in arrays:
        inner = array.array if isinstance(array, Marked) else array
        with suppress(ArgumentTypeError):
            yield inner, library_of(inner)


def compiled_as(kind: str, **names: str) -> Callable[[_Product], _Product]:
    """Makes `torch.compile` trace an operator in place of the product.

    `names` has the product's positional parameters, each with the name that `matmul` would give it.
    """

    def traced(*operands: Any, **options: Any) -> Any:
        from gemmsmith.autodiff.torch.compiling import compiled

        positional = dict(zip(list(names.values())[: len(operands)], operands, strict=True))
        return compiled(kind, **positional, **{names.get(name, name): x for name, x in options.items()})

    return traced_as(traced)


def traced_as(substitute: Callable[..., Any]) -> Callable[[_Product], _Product]:
    """Makes `torch.compile` trace another function. An eager call pays nothing for it."""

    def mark(product: _Product) -> _Product:
        SUBSTITUTED.append(product)
        # The first applies where compiled code calls the product, and the others to `torch.compile(product)`.
        vars(product).update(
            _torchdynamo_inline=substitute,
            _torchdynamo_orig_callable=substitute,
            _torchdynamo_wrapper_id=id(product),
        )
        return product

    return mark
