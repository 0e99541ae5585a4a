"""Runs a case through the public calls, and says what is wrong with the outcome."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import gemmsmith as gs
from gemmsmith.call import offload
from gemmsmith.dispatch import families
from gemmsmith.planner.algorithm import Candidate, pinned
from gemmsmith.runtime.gpu import lowered_to
from support import fake_cublas
from support.fuzz.arena import Copy, Slot
from support.fuzz.cases import EPILOGUES, Case, Wrong
from support.fuzz.products import Product
from support.fuzz.setups import (
    REAL_SIZES,
    SIMULATED_SIZES,
    SMOOTH,
    Setup,
    SizeClass,
    draw_setup,
    with_rare_features,
)
from support.fuzz.transformations import TRANSFORMATIONS, check_transformed
from support.products import dtype_of, is_integer, poisoned, small_integers, widened
from support.structured import Factor

# A case's seed is its setup's times this, plus its own number.
CASES_IN_A_SETUP = 1000
LIBRARIES = ("gemmsmith", "numpy", "torch")
_CARDS = ("cuda", "simulated-card")
_H100_MULTIPROCESSORS = 132
_SUMMED_IN_32_BITS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "complex64")
# How often each family is forced. Simulated targets have only one.
_IMPLS = {
    "cpu": {None: 3, "blas": 1},
    **{name: {"tile": 6, None: 2, "cublas": 2} for name in _CARDS},
    "fake-cublas": {"cublas": 1},
}
# Runs a public function on its operands, the keywords that a plan takes anew, and the other keywords.
Way = Callable[[Any, Any, Any, Any], Any]


class Machine(NamedTuple):
    """Its name is "cpu", "cuda", "simulated-card", "fake-cublas", or a target to simulate.

    "simulated-card" gives each seed the case that "cuda" gives it, and the tile kernel of an H100.
    """

    name: str

    @property
    def is_simulated(self) -> bool:
        return self.name not in ("cpu", "cuda")

    @property
    def is_like_card(self) -> bool:
        return self.name in _CARDS

    @property
    def size_classes(self) -> dict[str, SizeClass]:
        return REAL_SIZES if self.name in ("cpu", *_CARDS) else SIMULATED_SIZES

    @property
    def impls(self) -> dict[str | None, float]:
        return _IMPLS.get(self.name, {"tile": 1, None: 1})

    def setup(self, seed: int) -> Setup:
        return with_rare_features(draw_setup(seed, self.size_classes, self.impls), seed)

    def case(self, seed: int, setup: Setup | None = None) -> Case:
        return Case(setup or self.setup(seed // CASES_IN_A_SETUP), np.random.default_rng([seed, 1]))

    def check(self, case: Any, seed: int) -> bool:
        """Raises for any fault. False means that cuBLAS was forced, and refused with a reason."""
        # A small simulated GPU would take too long over residues.
        favoured = case.setup.favoured if self.is_like_card or case.setup.favoured != "residues" else None
        with self._entered(seed), favouring(favoured) if favoured else nullcontext():
            try:
                self._check(case, seed)
            except gs.ArgumentError as error:
                if "impl='cublas' cannot serve" in str(error):
                    return False
                raise
        return True

    def _check(self, case: Case, seed: int) -> None:
        library, setup = LIBRARIES[seed % len(LIBRARIES)], case.setup
        results = self._run(case, library, _called if setup.variant is None else self._as_tuned(case, seed))
        for product, result in zip(case.products, results, strict=True):
            _compare(case, product, result)
        if setup.variant is None and seed % 8 == 7:
            for way in (_planned, _explained_and_called):
                again = self._run(case, library, way)
                if [each.tobytes() for each in again] != [each.tobytes() for each in results]:
                    raise Wrong(f"the bits differ when it is {way.__name__.replace('_', ' ').strip()}")
        if setup.options.get("batch_invariant"):
            self._check_one_row_alone(case, results[0])
        if setup.outputs:
            self._check_outputs(case, library)
        elif "device" not in setup.options and seed // CASES_IN_A_SETUP % 2:
            self._check_gradients(case)

    def _as_tuned(self, case: Case, seed: int) -> Way:
        """Pins what the setup's first case would take, if that can serve, so that cases share kernels."""
        pin = None if case.is_list else _first_pin(type(self), self.name, seed // CASES_IN_A_SETUP)

        def way(function: Any, operands: Any, given: Any, fixed: Any) -> Any:
            try:
                if pin is not None:
                    return _planned(function, operands, given, fixed | pin)
            except gs.ArgumentError as error:
                if "cannot serve" not in str(error):
                    raise
            with as_if_tuned(case.setup.variant):
                return _planned(function, operands, given, fixed)

        return way

    def check_under(self, name: str, case: Case, seed: int) -> bool:
        """As `check`, for the call under one of `TRANSFORMATIONS`, which must agree with the eager one."""
        if self.is_simulated:
            raise ValueError("XLA's threads know nothing of a simulation")
        try:
            results = check_transformed(TRANSFORMATIONS[name], case, self._device, seed)
        except gs.ArgumentError as error:
            if "impl='cublas' cannot serve" in str(error):
                return False
            raise
        for product, result in zip(case.products, results, strict=True):
            _compare(case, product, result)
        return True

    @contextmanager
    def _entered(self, seed: int) -> Iterator[None]:
        """A card runs one setup in eight with the instructions of sm_80."""
        is_lowered = seed // CASES_IN_A_SETUP % 8 == 7
        with ExitStack() as stack:
            if self.name == "fake-cublas":
                stack.enter_context(fake_cublas.installed())
                stack.enter_context(gs.simulate("sm_90a", seed))
            elif self.name == "simulated-card":
                target = "sm_80" if is_lowered else "sm_90a"
                stack.enter_context(gs.simulate(target, seed, multiprocessors=_H100_MULTIPROCESSORS))
            elif self.is_simulated:
                stack.enter_context(gs.simulate(self.name, seed))
            elif self.name == "cuda" and is_lowered:
                stack.enter_context(lowered_to("sm_80"))
            yield

    @property
    def _device(self) -> str:
        return "cuda" if self.name == "cuda" else "cpu"

    def _copy(self, case: Case, library: str = "gemmsmith") -> Copy:
        return Copy(case.memory, self._device, library)

    def _run(self, case: Case, library: str, way: Way) -> list[np.ndarray]:
        copy = self._copy(case, library)
        function, operands, given = case.call(copy)
        # A way may take `out` away.
        returned = way(function, operands, given, case.fixed)
        returned, outs = (x if case.is_list else [x] for x in (returned, given.get("out")))
        if given.get("out") is None:
            written(copy, case.memory, [])
            return [gs.array(each).numpy() for each in returned]
        if any(map(operator.is_not, returned, outs)):
            raise Wrong("the call did not return out")
        return written(copy, case.memory, [product.out for product in case.products])

    def _check_outputs(self, case: Case, library: str) -> None:
        """The same call with a tuple: its result, that unrounded, and a reduction, which must agree."""
        setup, products, others = case.setup, case.products, []
        kind = "sum" if any(0 in each.shape for each in products) else setup.outputs.reduction
        axis = (setup.outputs.axis, -1, None)[max(map(_vectors, products))]
        own = EPILOGUES[setup.epilogue][0] or (lambda x: x)
        reduce, activation = getattr(gs.ops, f"reduce_{kind}"), getattr(gs.ops, str(own), own)
        unrounded, reduced = _output_types(setup, kind)

        def several(*inputs: Any) -> tuple[Any, ...]:
            return activation(*inputs), activation(*inputs), reduce(activation(*inputs), axis)

        def way(function: Any, operands: Any, given: Any, fixed: Any) -> Any:
            if case.is_list or setup.out is None:
                given["out"], types, out = None, (setup.result_type, unrounded, None), None
            else:
                shape = products[0].shape
                left = np.shape(reduce(np.zeros(shape or 1), axis if shape else -1))
                more = (poisoned(shape, unrounded), poisoned(left, reduced))
                types, out = None, (given["out"], *(gs.array(x, device=self._device) for x in more))
            found = function(
                *operands, **given | fixed | {"epilogue": several, "out_dtype": types, "out": out}
            )
            others.extend(each[1:] for each in (found if case.is_list else [found]))
            return [each[0] for each in found] if case.is_list else found[0]

        for product, result, rest in zip(products, self._run(case, library, way), others, strict=True):
            _compare(case, product, result)
            whole, found = (gs.array(x).numpy() for x in rest)
            _compare_reduction(kind, axis, whole, found)
        if case.values.kind == "exact" and setup.epilogue not in SMOOTH and not case.is_list:
            # With no matrix to store, another kernel may serve.
            function, operands, given = case.call(self._copy(case, library))
            fixed = {**case.fixed, "epilogue": lambda *inputs: several(*inputs)[2], "out_dtype": None}
            alone = function(*operands, **{**given, "out": None}, **fixed)
            _compare_reduction(kind, axis, whole, gs.array(alone).numpy())

    def _check_gradients(self, case: Case) -> None:
        """Those of a plain floating product of matrices, for a seed of small integers."""
        product, setup = case.products[0], case.setup
        if (
            (setup.product, case.values.kind, setup.epilogue) != ("matmul", "exact", None)
            or setup.terms.keys() - {"alpha", "c", "beta"}
            or setup.types != (setup.result_type,) * 2
            or setup.options.get("impl") == "cublas"
            or setup.number is int
            or any(how.turn for how in setup.readings)
            or dtype_of(setup.result_type).itemsize == 1
            or min(len(product.a.shape), len(product.b.shape)) < 2 - any(setup.quantized)
            or all(setup.quantized)
        ):
            return
        ((_, a, b, terms),) = product.pieces(case.memory)
        seed = small_integers(np.random.default_rng(0), product.shape, setup.result_type)
        factors, given = product.arguments(self._copy(case))
        scalars = {name: given[name] for name in ("alpha", "beta") if name in given}
        found = gs.matmul_backward(
            *factors, given.get("c"), gs.array(seed, device=self._device), **scalars, **setup.options
        )
        scaled = np.conj(widened(terms.get("alpha", 1))) * widened(seed)
        wanted = (scaled @ b.dense.mT.conj(), a.dense.mT.conj() @ scaled)
        for name, factor, gradient, whole in zip("ab", (a, b), found, wanted, strict=False):
            if setup.quantized[name == "b"]:
                continue
            shape = factor.stored.shape
            padded = (1,) * (whole.ndim - len(shape)) + shape
            summed = whole.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)
            if not np.array_equal(gradient.numpy(), summed.astype(seed.dtype)):
                raise Wrong(f"the gradient of {name} is wrong")

    def _check_one_row_alone(self, case: Case, result: np.ndarray) -> None:
        product, setup = case.products[0], case.setup
        if setup.product != "matmul" or setup.terms.keys() - {"alpha"} or setup.quantized[0]:
            return
        if len(product.a.shape) > 1 and product.m > 1 and (len(product.b.shape) > 1 or setup.quantized[1]):
            a = product.a._replace(shape=(*product.a.shape[:-2], 1, product.k))
            (_, b), given = product.arguments(copy := self._copy(case))
            a = Factor(a, *setup.readings[0]).on(copy)
            row = widened(gs.matmul(a, b, alpha=given.get("alpha", 1), **case.fixed).numpy())
            if not np.array_equal(row, widened(result[..., :1, :]), equal_nan=True):
                raise Wrong("the first row alone has other bits")


class OffloadMachine(Machine):
    """Its products have host arrays and a `device`, and are cut into the smallest panels."""

    def setup(self, seed: int) -> Setup:
        drawn = (super(OffloadMachine, self).setup(seed + (turn << 32)) for turn in range(99))
        setup = next(each for each in drawn if each.product in ("matmul", "structured", "gram"))
        return replace(setup, options={**setup.options, "device": "cuda"}, outputs=None)

    @property
    def _device(self) -> str:
        return "cpu"

    def _check(self, case: Case, seed: int) -> None:
        # Thousands of tiny matrices would each be a panel.
        with mock.patch.object(offload, "SMALLEST_PANEL", 1 << 12):
            super()._check(case, seed)


def written(copy: Copy, before: np.ndarray, outs: Sequence[Slot]) -> list[np.ndarray]:
    """What a call left in these slots. It must have changed nothing else."""
    after = copy.read()
    results = [out.within(after).copy() for out in outs]
    for out in outs:
        out.within(after)[...] = out.within(before)
    if not np.array_equal(after, before):
        changed = np.flatnonzero(after != before)
        raise Wrong(f"{changed.size} bytes outside out ({outs[:1]}) changed, from {changed[0]}")
    return results


def pulled_back(
    library: str, function: Callable[..., Any], arrays: dict[Any, Any], trained: Sequence[Any], seed: Any
) -> dict[Any, np.ndarray]:
    """`function(arrays)` as "out", and the gradients of some, under PyTorch or else our tape."""
    if library == "torch" and find_spec("torch"):
        leaves = {name: arrays[name].detach().requires_grad_() for name in trained}
        result = function(arrays | leaves)
        gradients = importlib.import_module("torch").autograd.grad(result, list(leaves.values()), seed)
        result = result.detach()
    else:
        leaves = {name: gs.array(arrays[name], requires_grad=True) for name in trained}
        with gs.Tape() as tape:
            result = function(arrays | leaves)
        tape.backward(grads={result: seed})
        gradients = [leaf.grad for leaf in leaves.values()]
    return {
        name: gs.array(x).numpy() for name, x in zip(("out", *trained), (result, *gradients), strict=True)
    }


def _vectors(product: Product) -> int:
    """How many of its factors have one axis. Those of diagonal and quantised ones are not their arrays'."""
    factors = zip((product.a, product.b), product.setup.readings, product.setup.quantized, strict=True)
    return sum(len(slot.shape) == 1 and how.kind != "diagonal" and not kind for slot, how, kind in factors)


def _called(function: Any, operands: Any, given: Any, fixed: Any) -> Any:
    return function(*operands, **given, **fixed)


def _planned(function: Any, operands: Any, given: Any, fixed: Any) -> Any:
    return gs.plan(function, *operands, **given, **fixed)(*operands, **given)


def _explained_and_called(function: Any, operands: Any, given: Any, fixed: Any) -> Any:
    """The call is a repeated one by now, and its mode comes from a block."""
    fixed = dict(fixed)
    with gs.precision(fixed.pop("precision", "full")):
        assert str(gs.explain(function, *operands, **given, **fixed))
        return function(*operands, **given, **fixed)


@functools.lru_cache(maxsize=1)
def _first_pin(kind: type[Machine], name: str, number: int) -> dict[str, Any] | None:
    case = (machine := kind(name)).case(number * CASES_IN_A_SETUP)
    function, operands, given = case.call(machine._copy(case))
    with as_if_tuned(case.setup.variant):
        found = gs.explain(function, *operands, **given, **case.fixed).candidates
    return {"kernel": f"{found[0].family} {found[0].name}", "knobs": dict(found[0].knobs)} if found else None


def as_if_tuned(variant: float) -> Any:
    """Patches dispatch, to take the candidate that far along the list of all that tuning could choose."""
    usual = families.offers

    def offers(family: Any, problem: Any, gpu: Any) -> Any:
        untuned = usual(family, problem, gpu)
        able = [x for x in (*untuned, *families.variants(family, problem, gpu)) if isinstance(x, Candidate)]
        # Residues offer themselves only for large products. A small simulated GPU would take too long.
        if gpu is not None and (not gpu.simulated or gpu.multiprocessors >= _H100_MULTIPROCESSORS):
            able += _asked("residues", family, problem, gpu) * len(able)
        return [able[int(variant * len(able))]] if able else untuned

    return mock.patch.object(families, "offers", offers)


def favouring(name: str) -> Any:
    """Patches dispatch, to take that algorithm for every product that it can serve, in layers too."""
    usual = families.offers

    def offers(*question: Any) -> Any:
        return [replace(x, microseconds=0) for x in _asked(name, *question)] or usual(*question)

    return mock.patch.object(families, "offers", offers)


def _asked(name: str, family: Any, problem: Any, gpu: Any) -> list[Candidate]:
    if family != "tile" or gpu is None:
        return []
    asked = (pinned(x, problem, gpu, {}) for x in families.algorithms(family, problem) if x.name == name)
    return [each for each in asked if isinstance(each, Candidate)]


def _output_types(setup: Setup, kind: str) -> tuple[str, str]:
    """Of the unrounded matrix, and of a reduction's `out`, which is no wider than the arithmetic."""
    single, double = ("complex64", "complex128") if "complex" in setup.result_type else ("float32", "float64")
    is_wide = setup.outputs.is_wide or not {*setup.types, setup.result_type} <= set(_SUMMED_IN_32_BITS)
    reduced = double if {"float64", "complex128"} & set(setup.types) else single
    return double if is_wide else single, "int64" if kind.startswith("arg") else reduced


def _compare_reduction(kind: str, axis: int | None, whole: np.ndarray, found: np.ndarray) -> None:
    reduce, whole = getattr(gs.ops, f"reduce_{kind}"), widened(whole)
    with np.errstate(all="ignore"):
        wanted = reduce(whole, axis) if whole.ndim else reduce(whole[None], -1)
        sizes = gs.ops.reduce_sum(abs(whole), axis) if kind == "sum" and whole.ndim else abs(wanted) + 1
        slack = 32 * np.finfo(found.dtype).eps * sizes if kind in ("sum", "logsumexp") else 0
        is_right = (abs(found - wanted) <= slack) | (found == wanted.astype(found.dtype))
    if found.shape != np.shape(wanted) or not np.all(is_right | _agree_beyond_the_finite(found, wanted)):
        raise Wrong(f"reduce_{kind} along {axis} is {found}, not {wanted}")


def _compare(case: Case, product: Product, result: np.ndarray) -> None:
    dtype = dtype_of(case.setup.result_type)
    if (result.shape, result.dtype) != (product.shape, dtype):
        raise Wrong(f"the result is {result.dtype} {result.shape}, not {dtype} {product.shape}")
    with np.errstate(all="ignore"):
        found, expected = widened(result), case.expected(product)
        if case.values.kind == "random":
            bound = case.bound(product)
            is_right = (np.abs(found - expected) <= bound) | (bound == np.inf)
        elif case.setup.epilogue in SMOOTH:
            slack = 1e-6 * np.abs(expected) + 5e-7
            low, high = (widened(_rounded(expected + sign * slack, dtype)) for sign in (-1, 1))
            is_right = (low <= found) & (found <= high)
        else:
            expected = widened(_rounded(expected, dtype))
            is_right = (found == expected) | _agree_beyond_the_finite(found, expected)
    if not is_right.all():
        wrong = np.argwhere(~is_right)
        first, last = (tuple(map(int, wrong[end])) for end in (0, -1))
        raise Wrong(
            f"{len(wrong)} of {is_right.size} elements are wrong, from {first} to {last}: "
            f"{found[first]} should be {expected[first]}"
        )


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.itemsize == 1:
        limits = np.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)
        values = np.clip(values, float(limits.min), float(limits.max))
    return np.asarray(np.rint(values).astype(np.int64) if is_integer(dtype) else values).astype(dtype)


def _agree_beyond_the_finite(found: np.ndarray, expected: np.ndarray) -> Any:
    """Which part of a complex number is infinite and which is NaN depends on the order of its terms."""
    if np.iscomplexobj(found):
        return ~np.isfinite(found) & ~np.isfinite(expected)
    return np.isnan(found) & np.isnan(expected)
