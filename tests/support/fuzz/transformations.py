"""Runs a case under a framework's transformation, and compares its results and gradients with eager ones."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import gemmsmith as gs
from support.fuzz.arena import Copy, Slot
from support.fuzz.cases import Case, Wrong
from support.products import is_integer, small_integers, widened

# From a case's arrays to the list of its results.
Function = Callable[..., list[Any]]


class Outcome(NamedTuple):
    results: list[np.ndarray]
    gradients: list[np.ndarray]


class Trial:
    """A case as a function of its input arrays. It has no `out`, and its mode may come from a block."""

    def __init__(self, case: Case, device: str, seed: int) -> None:
        self.case, self.device, self.rng = case, device, np.random.default_rng([seed, 2])
        self._fixed = {**case.fixed, "out_dtype": case.setup.result_type}
        self.mode = self._fixed.pop("precision", "full") if self.rng.random() < 0.5 else "full"
        self._outs = [product.out for product in case.products if case.setup.out in ("apart", "over b")]
        # By identity, since an `out` may begin where `b` does.
        slots: dict[int, Slot] = {}
        case.call(SimpleNamespace(put=lambda slot: slots.setdefault(id(slot), slot).within(case.memory)))
        self.slots = [slot for slot in slots.values() if not any(slot is out for out in self._outs)]
        self._places = {slot.offset: place for place, slot in enumerate(self.slots)}
        self.values = [slot.within(case.memory) for slot in self.slots]
        floating = [n for n, x in enumerate(self.values) if not is_integer(x.dtype) and x.itemsize > 1]
        is_wide = not is_integer(result := case.setup.result_type) and "float8" not in result
        # The places of the arrays that need a gradient.
        self.trained = [place for place in floating if is_wide and self.rng.random() < 0.7]
        self.seeds = [small_integers(self.rng, product.shape, result) for product in case.products]

    def function(self, *arrays: Any) -> list[Any]:
        function, operands, given = self.case.call(_Arguments(arrays, self._places))
        given.pop("out", None)
        results = function(*operands, **given, **self._fixed)
        return results if self.case.is_list else [results]


class _Arguments:
    def __init__(self, arrays: Sequence[Any], places: dict[int, int]) -> None:
        self._arrays, self._places = arrays, places

    def put(self, slot: Slot) -> Any:
        return self._arrays[self._places.get(slot.offset, 0)]


class Jax:
    """XLA fuses the elementwise steps of a backward pass, so its gradients are only close to eager ones."""

    sum_error = 2.0**-14

    def __init__(self, trial: Trial) -> None:
        self.jax, self.trial = importlib.import_module("jax"), trial
        self.devices = self.jax.devices(trial.device)[:4]

    def eager(self) -> Outcome:
        return self._run(self.trial.function, self.trial.values, self.trial.seeds, lambda function: function)

    def transformed(self) -> Outcome:
        return self._run(self.wrapped(self.trial.function), self.trial.values, self.trial.seeds, self.jax.jit)

    def wrapped(self, function: Function) -> Function:
        return function

    def _run(self, function: Function, values: list[Any], seeds: list[Any], jit: Any) -> Outcome:
        jax, trained = self.jax, self.trial.trained

        def both(arrays: list[Any], seeds: list[Any]) -> Any:
            def of_trained(*given: Any) -> list[Any]:
                return function(
                    *{**dict(enumerate(arrays)), **dict(zip(trained, given, strict=True))}.values()
                )

            if not trained:
                return of_trained(), []
            results, pull = jax.vjp(of_trained, *(arrays[place] for place in trained))
            return results, list(pull(seeds))

        with jax.enable_x64(True), jax.default_device(self.devices[0]), gs.precision(self.trial.mode):
            given = jax.tree.map(lambda x: jax.numpy.asarray(np.array(x, order="C")), (values, seeds))
            return Outcome(*jax.tree.map(np.asarray, jit(both)(*given)))


class Remat(Jax):
    def wrapped(self, function: Function) -> Function:
        return self.jax.checkpoint(function)


class ShardMap(Jax):
    """One array differs between the devices. The gradients of the others are sums over them."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        # Any but the ends of groups.
        is_ragged = trial.case.setup.product.startswith("ragged")
        self._place = int(trial.rng.integers(len(trial.values) - is_ragged))
        own = trial.values[self._place]
        # Along the first of three axes each triangle stays one, with its poison.
        turns = own.ndim > 2 or all(how.kind in ("general", "diagonal") for how in trial.case.setup.readings)
        self._shards = [np.roll(own, n, 0) if own.ndim and turns else own for n in range(len(self.devices))]

    def _with(self, varying: Any) -> list[Any]:
        return [varying if place == self._place else x for place, x in enumerate(self.trial.values)]

    def eager(self) -> Outcome:
        trial = self.trial
        each = [self._run(trial.function, self._with(x), trial.seeds, lambda f: f) for x in self._shards]
        results, gradients = (
            [np.stack(x) for x in zip(*part, strict=True)] for part in zip(*each, strict=True)
        )
        pairs = zip(trial.trained, gradients, strict=True)
        return Outcome(
            results, [x if n == self._place else widened(x).sum(0).astype(x.dtype) for n, x in pairs]
        )

    def transformed(self) -> Outcome:
        jax, place, count = self.jax, self._place, len(self.devices)
        spec = jax.sharding.PartitionSpec

        def on_a_device(*arrays: Any) -> list[Any]:
            return [
                x[None] for x in self.trial.function(*arrays[:place], arrays[place][0], *arrays[place + 1 :])
            ]

        sharded = jax.shard_map(
            on_a_device,
            mesh=jax.sharding.Mesh(np.array(self.devices), "i"),
            in_specs=tuple(spec("i") if n == place else spec() for n in range(len(self.trial.values))),
            out_specs=spec("i"),
        )
        seeds = [np.stack([seed] * count) for seed in self.trial.seeds]
        return self._run(sharded, self._with(np.stack(self._shards)), seeds, jax.jit)


class Sharded(Jax):
    """Each array has a random sharding on a mesh of two axes. Only small integers add up exactly in parts."""

    def transformed(self) -> Outcome:
        jax, rng = self.jax, self.trial.rng
        kind = jax.sharding.AxisType[rng.choice(["Auto", "Explicit"])]
        devices = np.reshape(self.devices, (-1, min(len(self.devices), 2)))
        mesh = jax.sharding.Mesh(devices, ("i", "j"), axis_types=(kind, kind))

        def sharding(x: Any) -> Any:
            names = zip(rng.permutation(["i", "j", *[""] * x.ndim]).tolist(), x.shape, strict=False)
            is_exact = self.trial.case.values.kind != "random"
            spec = [name if name and is_exact and size and size % 2 == 0 else None for name, size in names]
            return jax.NamedSharding(mesh, jax.P(*spec))

        def function(*arrays: Any) -> list[Any]:
            whole = jax.NamedSharding(mesh, jax.P())
            place = jax.reshard if kind.name == "Explicit" else jax.lax.with_sharding_constraint
            return [place(x, whole) for x in self.trial.function(*arrays)]

        def jit(both: Function) -> Function:
            return lambda values, seeds: jax.jit(both)(
                [jax.device_put(x, sharding(x)) for x in values], seeds
            )

        return self._run(function, self.trial.values, self.trial.seeds, jit)


class Torch:
    """The backward pass runs outside the block that gave the mode."""

    sum_error = 0.0

    def __init__(self, trial: Trial) -> None:
        self.torch, self.trial = importlib.import_module("torch"), trial

    def eager(self) -> Outcome:
        return self._run(self.trial.function)

    def _tensor(self, values: np.ndarray) -> Any:
        octets = self.torch.from_numpy(np.array(values, order="C").reshape(-1).view(np.uint8))
        dtype = getattr(self.torch, values.dtype.name)
        flat = octets.view(dtype) if values.size else self.torch.empty(0, dtype=dtype)
        return flat.reshape(values.shape).to(self.trial.device, copy=True)

    def _run(self, function: Function) -> Outcome:
        torch, trial = self.torch, self.trial
        copy = Copy(trial.case.memory, trial.device, "torch")
        # PyTorch has no negative strides.
        tensors = [copy.put(slot) for slot in trial.slots]
        tensors = [x.detach() if torch.is_tensor(x) else self._tensor(x.numpy()) for x in tensors]
        trained = [tensors[place].requires_grad_() for place in trial.trained]
        with gs.precision(trial.mode):
            results = function(*tensors)
        pairs = [
            (x, self._tensor(seed)) for x, seed in zip(results, trial.seeds, strict=True) if x.requires_grad
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in trained]
        return Outcome(*([gs.array(x.detach()).numpy() for x in part] for part in (results, gradients)))


class Compile(Torch):
    """Traces both passes, with fixed or symbolic sizes. Inductor would add only its time.

    The graph writes out lazy conjugates, so a product of the backward pass may sum in another order.
    """

    sum_error = 2.0**-18

    def transformed(self) -> Outcome:
        self.torch.compiler.reset()
        dynamic = bool(self.trial.rng.random() < 0.3)
        return self._run(
            self.torch.compile(self.trial.function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        )


class Checkpoint(Torch):
    def transformed(self) -> Outcome:
        checkpoint = importlib.import_module("torch.utils.checkpoint").checkpoint
        return self._run(lambda *tensors: checkpoint(self.trial.function, *tensors, use_reentrant=False))


TRANSFORMATIONS = {
    "jit": Jax,
    "shard_map": ShardMap,
    "remat": Remat,
    "compile": Compile,
    "checkpoint": Checkpoint,
    "sharded": Sharded,
}


def check_transformed(kind: Any, case: Case, device: str, seed: int) -> list[np.ndarray]:
    """Raises for any difference. Gives the eager results, which the caller compares with the reference."""
    trial = Trial(case, device, seed)
    way = kind(trial)
    for product in case.products:
        # Block scales have no gradient of their own.
        frozen = [product.terms[name] for name, form in case.setup.terms.items() if form == "blocks"]
        trial.trained = [n for n in trial.trained if not any(trial.slots[n] is x for x in frozen)]
    is_encoded = case.setup.quantized != (None, None)
    if case.setup.options["impl"] == "cublas" or (is_encoded and "blocks" in case.setup.terms.values()):
        # cuBLAS may refuse a product of the backward pass, and those scales have no rule beside codes.
        trial.trained = []
    if case.values.kind == "random" and isinstance(way, Jax):
        # XLA flushes subnormal numbers in the elementwise steps that it fuses.
        trial.trained = []
    expected, found = way.eager(), way.transformed()
    for number, pair in enumerate(zip(found.results, expected.results, strict=True)):
        _require(f"under {kind.__name__}, result {number}", *pair, share=0, least=0)
    for place, ours, eager in zip(trial.trained, found.gradients, expected.gradients, strict=True):
        # A few roundings to the array's own type, or those of a long sum in float32.
        share = way.sum_error and max(4 * float(ml_dtypes.finfo(eager.dtype).eps), way.sum_error)
        least = float(ml_dtypes.finfo(eager.dtype).tiny) if case.values.kind == "random" else 1
        _require(f"under {kind.__name__}, the gradient of array {place}", ours, eager, share, least)
    return [x[0] if kind is ShardMap else x for x in expected.results]


def _require(what: str, found: np.ndarray, expected: np.ndarray, share: float, least: float) -> None:
    """They may differ by a share of the largest element, or of `least` if that is more."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise Wrong(f"{what} is {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}")
    with np.errstate(all="ignore"):
        found, expected = widened(found), widened(expected)
        finite = np.isfinite(expected)
        slack = share * np.abs(expected[finite]).max(initial=least)
        is_right = np.where(finite, np.abs(found - expected) <= slack, ~np.isfinite(found))
        if not share and not np.iscomplexobj(found):
            is_right &= (found == expected) | (np.isnan(found) & np.isnan(expected))
    if not is_right.all():
        first = tuple(map(int, np.argwhere(~is_right)[0]))
        raise Wrong(
            f"{what} differs from the eager one in {np.sum(~is_right)} of {is_right.size} elements: "
            f"at {first} it is {found[first]}, not {expected[first]}"
        )
