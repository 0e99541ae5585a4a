"""`gs.autotune`: tries a `gs.jit` function with each configuration, and keeps the fastest that is right."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Self

import numpy as np

from gemmsmith.api.simulate import simulate
from gemmsmith.arrays.types import as_dtype
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, CompileError, Error
from gemmsmith.core.memo import Memo
from gemmsmith.ir.expr import Var
from gemmsmith.language import Buffer
from gemmsmith.runtime.gpu import setting, simulation
from gemmsmith.tile_jit.interface import Parameter
from gemmsmith.tile_jit.jit import DirectJit, Jit
from gemmsmith.tile_jit.kernel import Kernel
from gemmsmith.tile_jit.keys import Surroundings
from gemmsmith.tile_jit.profiler import (
    KernelTrial,
    MismatchError,
    Results,
    TensorSupplyType,
    compare,
    poison_byte,
)

_LOGGER = logging.getLogger("gemmsmith")
Config = Mapping[str, Any]
# In a configuration, this key holds switches of the compiler.
_SWITCHES = "pass_configs"
# What `set_autotune_inputs` has set.
INPUTS: contextvars.ContextVar[Sequence[Any] | None] = contextvars.ContextVar(
    "gemmsmith inputs", default=None
)


@dataclass(frozen=True)
class _Rules:
    configs: Sequence[Config] | Callable[..., Iterable[Config]]
    warmup: float
    rep: float
    ref_prog: Callable[..., Any] | None
    supply_prog: Callable[[Sequence[Any]], Sequence[Any]] | None
    rtol: float
    atol: float
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    max_mismatched_ratio: float = 0
    manual_check_prog: Callable[[Any, Any], object] | None = None


@dataclass
class _Candidate:
    config: dict[str, Any]
    kernel: Kernel
    trial: KernelTrial
    # How many elements of its results it left as they were allocated.
    unwritten: int = 0
    # Milliseconds on a GPU, and instructions in the simulator.
    cost: float = 0


class Autotuned:
    """An autotuned `gs.jit` function. It is called without the parameters that the configurations set."""

    def __init__(self, function: Jit, rules: _Rules) -> None:
        functools.update_wrapper(self, function, updated=())
        self._jit, self._rules = function, rules
        self._best: Memo[Hashable, Kernel] = Memo()
        self._listing = Surroundings(rules.configs) if isinstance(rules.configs, FunctionType) else None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if not isinstance(self._jit, DirectJit):
            return self.compile(*arguments, **named)
        stream = None if "stream" in self._jit.signature.parameters else named.pop("stream", None)
        kernel = self.compile(*arguments, **named)
        return kernel(*self._jit.inputs(kernel, self._jit.by_name(arguments, named)), stream=stream)

    def compile(self, *arguments: Any, **named: Any) -> Kernel:
        """The best kernel for these arguments, with its `config` and `latency`."""
        # A function that gives the configurations has surroundings of its own.
        listing = self._listing and self._listing.key()[0]
        key = self._jit.key(arguments, named), listing, _device_key()
        kernel = self._best.get(key)
        if kernel is None:
            kernel = self._best.keep(key, self._tune(arguments, named))
            if self._listing is not None:
                self._listing.settle(listing)
        return kernel

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        """Like a function, it is shared by the copies of whatever holds it."""
        return self

    def _configs(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> list[dict[str, Any]]:
        """Each distinct configuration, less what the caller has fixed."""
        configs, parameters = self._rules.configs, self._jit.signature.parameters
        fixed = {*list(parameters)[: len(arguments)], *named}
        distinct: dict[Hashable, dict[str, Any]] = {}
        for config in configs(*arguments, **named) if callable(configs) else configs:
            if not isinstance(config, Mapping) or not set(config) <= {*parameters, _SWITCHES}:
                raise ArgumentError(f"{config!r} is not a dictionary of parameters of {self._jit.name}")
            free = {name: value for name, value in config.items() if name not in fixed}
            distinct.setdefault(self._jit.surroundings.key(sorted(free.items()))[1], free)
        if not distinct:
            raise ArgumentError(f"there is no configuration to try for {self._jit.name}")
        return list(distinct.values())

    def _tune(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Kernel:
        configs = self._configs(arguments, named)
        if configs == [{}]:
            return self._jit.compile(*arguments, **named)
        failures: list[tuple[Config, Error]] = []
        candidates = self._measured(self._compiled(configs, arguments, named, failures), failures)
        for config, error in failures:
            _LOGGER.info("%s: skipped %s: %s", self._jit.name, config, error)
        if not candidates:
            config, error = failures[0]
            error.add_note(f"No configuration of {self._jit.name} works. This was the first, {config}.")
            raise error
        best = min(candidates, key=lambda candidate: (candidate.unwritten, candidate.cost))
        kernel = copy.copy(best.kernel)
        kernel.config, kernel.latency = best.config, None if simulation() else best.cost
        if self._rules.ref_prog is not None and not simulation():
            kernel.ref_latency = best.trial.milliseconds(
                self._rules.ref_prog, self._rules.warmup, self._rules.rep
            )
        if simulation():
            _LOGGER.warning(
                "%s: the simulator keeps no time, so instruction counts chose %s", self._jit.name, best.config
            )
        return kernel

    def _compiled(
        self,
        configs: list[dict[str, Any]],
        arguments: tuple[Any, ...],
        named: dict[str, Any],
        failures: list[tuple[Config, Error]],
    ) -> list[_Candidate]:
        # Kernels with the same parameters share one set of inputs.
        inputs: dict[Hashable, Sequence[Any]] = {}

        def trace(config: dict[str, Any]) -> Kernel:
            own, function = dict(config), self._jit
            if _SWITCHES not in function.signature.parameters and (switches := own.pop(_SWITCHES, None)):
                function = function.with_pass_configs(switches)
            return function.compile(*arguments, **named, **own)

        builds, candidates = [], []
        # NVRTC runs without the interpreter's lock, so the builds overlap.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "gemmsmith-autotune") as pool:
            traces = [pool.submit(contextvars.copy_context().run, trace, config) for config in configs]
            for config, traced in zip(configs, traces, strict=True):
                with _noting(failures, config):
                    kernel = traced.result()
                    key = tuple(map(_description, kernel.interface.inputs))
                    # In the caller's thread, whose device, stream and modes the user's supplier expects.
                    given = inputs.get(key) or inputs.setdefault(key, self._inputs(kernel, arguments, named))
                    build = pool.submit(contextvars.copy_context().run, kernel.get_profiler().trial, given)
                    builds.append((config, kernel, build))
            for config, kernel, build in builds:
                with _noting(failures, config):
                    candidates.append(_Candidate(config, kernel, build.result()))
        failures.sort(key=lambda failure: configs.index(dict(failure[0])))
        return candidates

    def _inputs(self, kernel: Kernel, arguments: tuple[Any, ...], named: dict[str, Any]) -> Sequence[Any]:
        given = self._jit.by_name(arguments, named) if isinstance(self._jit, DirectJit) else {}
        if given and all(name in given for name in kernel.interface.names):
            return [given[name] for name in kernel.interface.names]
        if (inputs := INPUTS.get()) is not None:
            return inputs
        if self._rules.supply_prog is not None:
            tensors = [item for item in kernel.interface.inputs if not isinstance(item, Var)]
            return self._rules.supply_prog([Buffer(tensor) for tensor in tensors])
        scalars = {name: given[name] for name in kernel.interface.names if name in given}
        return kernel.get_profiler(self._rules.supply_type, **scalars).made_up_inputs()

    def _measured(
        self, candidates: list[_Candidate], failures: list[tuple[Config, Error]]
    ) -> list[_Candidate]:
        rules, right = self._rules, []
        references: dict[tuple[int, ...], Any] = {}
        for candidate in candidates:
            trial = candidate.trial
            try:
                results, candidate.cost = _run(trial)
                if rules.ref_prog is not None:
                    if trial.identity not in references:
                        references[trial.identity] = trial.expected(rules.ref_prog)
                    _check(rules, trial, results, references[trial.identity])
            except (MismatchError, ArgumentError) as error:
                failures.append((candidate.config, error))
                continue
            if rules.ref_prog is None:
                candidate.unwritten = sum(map(_unwritten, results.values()))
            if simulation() is None:
                candidate.cost = trial.milliseconds(None, rules.warmup, rules.rep)
            right.append(candidate)
        return right


def _check(rules: _Rules, trial: KernelTrial, results: Results, expected: Sequence[Any]) -> None:
    if rules.manual_check_prog is None or rules.ref_prog is None:
        compare(results, expected, rules.atol, rules.rtol, rules.max_mismatched_ratio)
        return
    try:
        rules.manual_check_prog(
            *(trial.in_library_of(rules.ref_prog, x) for x in (results.values(), expected))
        )
    except AssertionError as error:
        raise MismatchError(f"manual_check_prog failed: {error}") from error


def _description(parameter: Parameter) -> Hashable:
    layout = () if isinstance(parameter, Var) else (parameter.shape, parameter.strides)
    return parameter.name, parameter.dtype, *layout


@contextlib.contextmanager
def _noting(failures: list[tuple[Config, Error]], config: Config) -> Iterator[None]:
    try:
        yield
    except (CompileError, ArgumentError) as error:
        failures.append((config, error))


def _run(trial: KernelTrial) -> tuple[Results, int]:
    """The results, and how many instructions they took if they were simulated."""
    gpu = simulation()
    if gpu is None:
        return trial.results(), 0
    # A simulation of its own keeps the trials out of the user's counts.
    with simulate(gpu.target.name, multiprocessors=gpu.multiprocessors) as own:
        return trial.results(), own.instructions.total()


def _unwritten(result: Any) -> int:
    octets = np.ascontiguousarray(result).view(np.uint8).reshape(-1, result.itemsize)
    return int((octets == poison_byte(as_dtype(result.dtype))).all(axis=1).sum())


def _device_key() -> object:
    current = setting()
    return current and (current.simulation and current.simulation.target, current.lowered_to)


def autotune(
    *,
    configs: Sequence[Config] | Callable[..., Iterable[Config]],
    warmup: float = 25,
    rep: float = 100,
    ref_prog: Callable[..., Any] | None = None,
    supply_prog: Callable[[Sequence[Any]], Sequence[Any]] | None = None,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    skip_check: bool = False,
    supply_type: TensorSupplyType = TensorSupplyType.Auto,
    max_mismatched_ratio: float = 0,
    manual_check_prog: Callable[[Any, Any], object] | None = None,
    cache_input_tensors: bool = True,
    early_stop: bool = False,
    early_stop_factor: float = 2.0,
    timeout: float | None = None,
) -> Callable[[Jit], Autotuned]:
    """Stacks above `gs.jit`, and chooses among configurations once for each set of arguments and shapes.

    Args:
        configs: Dictionaries of values for the function's parameters, or a function of the call's arguments
            that gives them. Those that do not compile, or whose requirements the arguments fail, are skipped.
        warmup, rep: Milliseconds to warm up and to measure each.
        ref_prog: A function of the inputs. Unless `skip_check`, a configuration is skipped if any element
            of its results is further from this function's than `rtol` and `atol` allow.
        supply_prog: Makes the inputs where the call has none, from each tensor's `shape` and `dtype`.
        supply_type: The values of inputs that nothing else gives.
        max_mismatched_ratio: The share of a result's elements that may be further off.
        manual_check_prog: Takes the place of that check. It gets a list of results and one of the
            reference's, and raises `AssertionError`.
        cache_input_tensors, early_stop, early_stop_factor, timeout: TileLang's hints, which change nothing.
    """
    listed = configs if callable(configs) else list(configs)
    rules = _Rules(
        listed,
        warmup,
        rep,
        None if skip_check else ref_prog,
        supply_prog,
        rtol,
        atol,
        supply_type,
        max_mismatched_ratio,
        manual_check_prog,
    )

    def decorate(function: Jit) -> Autotuned:
        if not isinstance(function, Jit):
            raise ArgumentTypeError("@gs.autotune goes directly above @gs.jit")
        return Autotuned(function, rules)

    return decorate
