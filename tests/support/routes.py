"""One product of two matrices, sent through any public call and any kernel that can serve that call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from support.paths import Path
from support.products import widened

CALLS = ("matmul", "triangular", "symmetric", "diagonal", "gram", "ragged", "outer", "list")


class Route(NamedTuple):
    # One of CALLS.
    call: str
    dtype: str
    # M, N and K. A structured `b` needs N = K, and `gram` M = N.
    sizes: tuple[int, int, int]
    # The algorithm, as `gs.explain` names it. None leaves the choice to dispatch.
    kernel: str | None = None
    knobs: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}

    def __str__(self) -> str:
        changes = (f"{name}={value}" for name, value in {**self.knobs, **self.options}.items())
        return "-".join(filter(None, (self.call, self.dtype, self.kernel, *changes)))

    def product_of(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """What the call makes of the two, in double precision."""
        a, b = widened(a), widened(b)
        with np.errstate(invalid="ignore"):
            if self.call == "diagonal":
                return a * b[0]
            mirrored = np.triu(b) + np.triu(b, 1).T if self.call == "symmetric" else None
            return a @ {"triangular": np.triu(b), "symmetric": mirrored, "gram": a.T}.get(self.call, b)

    def run(self, path: Path, a: Any, b: Any, out: Any, plan: Any = None, **options: Any) -> Any:
        """Writes `out` through a plan, which it returns and takes again. The arrays are on `path`."""
        function, factors, given = self.arguments(path, a, b, out=out, **options)
        fixed = {name: given.pop(name) for name in ("epilogue", "batch_invariant") if name in given}
        if plan is None:
            options = {**given, **fixed, **self.options, "impl": path.impl}
            plan = gs.plan(function, *factors, **options, kernel=self.kernel, knobs=self.knobs)
        plan(*factors, **given)
        return plan

    def arguments(
        self, path: Path, a: Any, b: Any, **terms: Any
    ) -> tuple[Callable[..., Any], list[Any], Any]:
        """The public function, its positional arguments and its keywords."""
        if self.call == "list":
            # The first row is a product of its own.
            lists = {name: [x[:1], x[1:]] for name, x in terms.items() if name in ("c", "out")}
            factors = [[a[:1], a[1:]], [b, b], lists.pop("c", None)]
            return gs.grouped_matmul, factors, {x: terms[x] for x in terms if x != "c"} | lists
        if self.call == "ragged":
            return gs.ragged_matmul, [a, b[None], path.put(np.array([len(a)]))], terms
        if self.call == "outer":
            stacks = {name: x[None] for name, x in terms.items() if name in ("c", "out")}
            return gs.ragged_outer, [a.T, b, path.put(np.array([len(b)]))], terms | stacks
        if self.call == "gram":
            return gs.gram, [a], terms
        if self.call != "matmul":
            b = gs.diagonal(b[0]) if self.call == "diagonal" else getattr(gs, self.call)(b, "upper")
        return gs.matmul, [a, b], terms
