"""`gs.jit`: the decorator that compiles a kernel function once for each set of compile-time arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self, overload

import numpy as np

from gemmsmith.arrays import registry
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.memo import Memo
from gemmsmith.core.view import View
from gemmsmith.language import PrimFunc
from gemmsmith.language.python.functions import SizeSource, Template, TraceKey, plain_function
from gemmsmith.language.tracing.tensors import TensorType
from gemmsmith.tile_jit import kernel as kernels
from gemmsmith.tile_jit.interface import OutIndex, view_of
from gemmsmith.tile_jit.kernel import Kernel, options_from
from gemmsmith.tile_jit.keys import Surroundings


class Settings(NamedTuple):
    """The arguments of `gs.compile`."""

    out_idx: OutIndex
    target: str | None
    pass_configs: Mapping[Any, Any] | None


class Jit:
    """A function that stands for a family of kernels, each compiled when it is first needed."""

    def __init__(self, function: Callable[..., Any], template: Template, settings: Settings) -> None:
        functools.update_wrapper(self, function)
        self.name, self.signature = function.__name__, template.signature
        self._function, self._template, self._settings = function, template, settings
        self.surroundings = Surroundings(plain_function(function, "gs.jit"))
        self._kernels: Memo[Hashable, Kernel] = Memo()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.compile(*arguments, **named)

    def compile(self, *arguments: Any, **named: Any) -> Kernel:
        """The kernel for these arguments."""
        key = self.key(arguments, named)
        kernel = self._kernels.get(key)
        if kernel is None:
            function = self._function(*arguments, **named)
            self.surroundings.settle(key[0])
            if not isinstance(function, PrimFunc):
                raise ArgumentTypeError(
                    f"{self.name} returned {function!r}: a @gs.jit function returns a @T.prim_func, or "
                    "annotates its tensors as in `A: T.Tensor(shape, dtype)`"
                )
            kernel = self._kernels.keep(key, kernels.compile(function, *self._settings))
        return kernel

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        """Like a function, it is shared by the copies of whatever holds it."""
        return self

    def with_pass_configs(self, pass_configs: Mapping[Any, Any]) -> Jit:
        """The same function, with these switches over its own."""
        merged = {**(self._settings.pass_configs or {}), **pass_configs}
        return type(self)(self._function, self._template, self._settings._replace(pass_configs=merged))

    def get_tir(self, *arguments: Any, **named: Any) -> PrimFunc:
        """The traced kernel for these arguments, for `gs.compile`."""
        return self.compile(*arguments, **named).prim_func

    def get_kernel_source(self, *arguments: Any, **named: Any) -> str:
        return self.compile(*arguments, **named).get_kernel_source()

    def key(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Hashable, ...]:
        """Equal for calls that need the same kernel, on arrays of the same shapes."""
        return *self.surroundings.key((*arguments, *named.values())), *named


class DirectJit(Jit):
    """The direct style: a call runs the kernel, and `compile` needs `T.const` sizes in place of arrays."""

    def __init__(self, function: Callable[..., Any], template: Template, settings: Settings) -> None:
        super().__init__(function, template, settings)
        items = self.signature.parameters.values()
        if any(item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in items):
            raise ArgumentTypeError(f"{self.name} must name each of its parameters, without * or **")
        self._positional = [item.name for item in items if item.kind != item.KEYWORD_ONLY]
        self._defaults = {
            item.name: item.default
            for item in items
            if item.default is not inspect.Parameter.empty and not isinstance(item.default, TensorType)
        }
        self.run_time = frozenset(template.run_time)
        self._by_call: Memo[Hashable, Kernel] = Memo(1024)
        self._sources: Memo[Hashable, dict[str, SizeSource | None]] = Memo()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        stream = None if "stream" in self.signature.parameters else named.pop("stream", None)
        given = self.by_name(arguments, named)
        key = self._key(given)
        kernel = self._by_call.get(key) or self._by_call.keep(key, self._kernel(given, kernels.unlowered))
        return kernel(*self.inputs(kernel, given), stream=stream)

    def compile(self, *arguments: Any, **named: Any) -> Kernel:
        """The kernel for these arguments. Arrays may be left out if keywords give the `T.const` sizes."""
        return self._kernel(self.by_name(arguments, named), kernels.compile)

    def key(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Hashable, ...]:
        return self._key(self.by_name(arguments, named))

    def by_name(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self._positional, arguments, strict=False))
        if len(arguments) > len(given) or not given.keys().isdisjoint(named):
            raise ArgumentTypeError(f"{self.name} takes {', '.join(self.signature.parameters)}, once each")
        return {**self._defaults, **given, **named}

    def inputs(self, kernel: Kernel, given: Mapping[str, Any]) -> list[Any]:
        try:
            return [given[name] for name in kernel.interface.names]
        except KeyError as missing:
            raise ArgumentTypeError(f"{self.name} needs a value for {missing.args[0]}") from None

    def _key(self, given: dict[str, Any]) -> tuple[Hashable, ...]:
        run_time = self.run_time
        parts = [self._describe(name, v) for name, v in given.items() if name in run_time]
        return (
            *self.surroundings.key([v for name, v in given.items() if name not in run_time]),
            *given,
            *parts,
        )

    def _describe(self, name: str, value: Any) -> Hashable:
        if not _is_array(value):
            return value is None
        try:
            key, address = registry.library_of(value).probe(value)
        except Exception:
            # Whatever is wrong with the array, taking its view says so by name.
            key, address = None, 0
        return key if address else self._view(name, value)[1:4]

    def _view(self, name: str, value: Any) -> View:
        return view_of(value, f"{self.name}: {name}")

    def _kernel(self, given: dict[str, Any], make: Callable[..., Kernel]) -> Kernel:
        views = {
            name: self._view(name, v) for name, v in given.items() if name in self.run_time and _is_array(v)
        }
        case = TraceKey(self._compile_time(given), {name: view.dtype for name, view in views.items()})
        constants = {
            name: self._size(name, v) for name, v in given.items() if name not in self.signature.parameters
        }
        token, values = self.surroundings.key([case.values])

        def key() -> Hashable:
            types = frozenset(case.types.items()) if self._template.reads_types else None
            return token, values, frozenset(constants.items()), types

        sources = self._sources.get(key())
        if sources is None:
            sources = self._template.sources(case, constants)
            self._sources.keep(key(), sources)
        constants |= {name: self._read(name, source, views) for name, source in sources.items()}
        kernel = self._kernels.get(key())
        if kernel is None:
            kernel = make(self._template.trace(case, constants), *self._settings)
            kernel = self._kernels.keep(key(), kernel)
        self.surroundings.settle(token)
        return kernel

    def _compile_time(self, given: dict[str, Any]) -> dict[str, Any]:
        names = [name for name in self.signature.parameters if name not in self.run_time]
        for name in names:
            if name not in given:
                raise ArgumentTypeError(f"{self.name} needs a value for {name}")
            if hasattr(type(given[name]), "__dlpack__") and getattr(given[name], "shape", None) != ():
                raise ArgumentTypeError(
                    f"{self.name}: {name} is an array, but has no annotation `{name}: T.Tensor(shape, dtype)`"
                )
        absent = [name for name in self._template.run_time if given.get(name, True) is None]
        return {name: given[name] for name in (*names, *absent)}

    def _size(self, name: str, value: Any) -> int:
        if not isinstance(value, Integral):
            raise ArgumentTypeError(
                f"{self.name} has no parameter {name}, and {value!r} cannot be a T.const size"
            )
        return int(value)

    def _read(self, name: str, source: SizeSource | None, views: Mapping[str, View]) -> int:
        if source is None or source.parameter not in views:
            array = "" if source is None else f"an array for {source.parameter}, or "
            raise ArgumentError(f"{self.name} needs the size {name}: pass {array}{name}=...")
        view = views[source.parameter]
        if len(view.shape) != source.rank:
            raise ArgumentError(
                f"{self.name}: {source.parameter} must have {source.rank} axes, but its shape is {view.shape}"
            )
        size = int(getattr(view, source.field)[source.axis])
        value, rest = divmod(size - source.offset, source.factor)
        if rest:
            form = f"{source.factor} * {name}" + f" + {source.offset}" * (source.offset != 0)
            raise ArgumentError(
                f"{self.name}: axis {source.axis} of {source.parameter} must be {form}, but is {size}"
            )
        return value


def _is_array(value: Any) -> bool:
    return not (value is None or isinstance(value, int | float | np.generic))


@overload
def jit(func: Callable[..., Any], /) -> Jit: ...


@overload
def jit(
    *,
    out_idx: OutIndex = None,
    target: str | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    execution_backend: str | None = None,
    compile_flags: Sequence[str] | str | None = None,
    verbose: bool | None = None,
) -> Callable[[Callable[..., Any]], Jit]: ...


def jit(
    func: Callable[..., Any] | None = None,
    /,
    *,
    out_idx: OutIndex = None,
    target: str | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    execution_backend: str | None = None,
    compile_flags: Sequence[str] | str | None = None,
    verbose: bool | None = None,
) -> Any:
    """Compiles a function's kernels on demand, with the options of `gs.compile`.

    If the function returns a `@T.prim_func`, calling it gives that kernel, compiled. If it annotates tensors
    among its own parameters, calling it runs the kernel. Its other parameters are compiled in.
    """
    kernels.named_target(target)
    options_from(pass_configs)

    def decorate(function: Callable[..., Any]) -> Jit:
        template = Template(plain_function(function, "gs.jit"))
        return (DirectJit if template.is_direct else Jit)(
            function, template, Settings(out_idx, target, pass_configs)
        )

    return decorate if func is None else decorate(func)
