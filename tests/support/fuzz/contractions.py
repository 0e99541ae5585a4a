"""Random calls of `gs.einsum`, and of `gs.matmul` with `device`. Their values are small integers."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import gemmsmith as gs
from gemmsmith.call import offload
from support import contractions, machines
from support.fuzz.cases import Wrong
from support.fuzz.judge import Machine
from support.fuzz.setups import pick
from support.products import dtype_of

TYPES = [
    ("float32",),
    ("float64",),
    ("bfloat16",),
    ("float16", "float32"),
    ("complex64", "float32"),
    ("int8",),
]
# A case draws one value of each.
OPTIONS = {
    "alpha": {1: 3, -2: 1, 0: 0.1},
    "epilogue": {None: 3, "negate": 1},
    "precision": {None: 4, "native": 1},
    "batch_invariant": {None: 5, True: 1},
}
ORDERS = {"auto": 3, "greedy": 1, False: 1}
# Beyond these, NumPy's reference is slow.
_MOST_TERMS = 1 << 23


class Setup(NamedTuple):
    size_class: str = "medium"


class ContractionsMachine(Machine):
    """Its cases share no kernels, so each is drawn whole from its seed."""

    def setup(self, seed: int) -> Any:
        return Setup()

    def case(self, seed: int, setup: Any = None) -> Any:
        rng = np.random.default_rng([seed, 5])
        types, options = (
            TYPES[rng.integers(len(TYPES))],
            {x: pick(rng, values) for x, values in OPTIONS.items()},
        )
        if self.name != "cpu" and rng.random() < 0.15:
            m, n, k = (
                int(side ** rng.random())
                for side in ((700, 700, 3000) if self.name == "cuda" else (200, 20, 300))
            )
            values = (contractions.small_integers(rng, x, types[0]) for x in ((m, k), (k, n)))
            return contractions.Drawn(
                "ij,jk->ik", [contractions.laid_out(rng, x) for x in values]
            ), options | {"device": "cuda"}
        lengths = (1, 2, 3, 4, 8, 11) if self.is_simulated else (1, 2, 3, 5, 8, 16, 24, 33, 64, 130)
        drawn = (
            contractions.draw([seed, turn], types, lengths=lengths, most=_MOST_TERMS) for turn in range(99)
        )
        return next(x for x in drawn if x is not None), options | {"optimize": pick(rng, ORDERS)}

    def check(self, case: Any, seed: int) -> bool:
        (drawn, options), rng = case, np.random.default_rng([seed, 6])
        wanted, options = options["alpha"] * drawn.exact(), dict(options)
        # Intermediates are as wide as the result, so that they are exact too.
        dtype = np.result_type("f4", *(x.dtype for x in drawn.operands if x.itemsize > 2))
        dtype = (
            dtype_of("int32") if drawn.operands[0].dtype.kind == "i" and not options["epilogue"] else dtype
        )
        arrays = {}
        for name, shape in (("c", wanted.shape), ("bias", wanted.shape[-1:])):
            if rng.random() < 0.25:
                arrays[name] = contractions.laid_out(rng, contractions.small_integers(rng, shape, "int8"))
                wanted = wanted + arrays[name]
        if options["epilogue"]:
            options["epilogue"], wanted = lambda x: -x, -wanted
        if rng.random() < 0.4:
            arrays["out"] = contractions.laid_out(rng, np.full(np.shape(wanted), 99, dtype))
        with self._entered(seed), contextlib.ExitStack() as stack:
            machine = machines.SimulatedMachine("", {})
            if "device" in options:
                stack.enter_context(mock.patch.object(offload, "SMALLEST_PANEL", 1))
                found = gs.matmul(*drawn.operands, **arrays, **options, out_dtype=dtype)
            else:
                if rng.random() < 0.5:
                    stack.enter_context(contractions.any_sharing(rng))
                machine = stack.enter_context(machines.opened("card")) if self.name == "cuda" else machine
                moved = {name: machine.put(x) for name, x in arrays.items()}
                impl = "cublas" if self.name == "fake-cublas" and not options["batch_invariant"] else None
                operands = map(machine.put, drawn.operands)
                found = gs.einsum(drawn.subscripts, *operands, **moved, **options, out_dtype=dtype, impl=impl)
            found = machine.get(found)
        if not np.array_equal(found, wanted):
            raise Wrong(
                f"the result of shape {found.shape} differs from NumPy's, of shape {np.shape(wanted)}"
            )
        return True
