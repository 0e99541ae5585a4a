"""The keywords of `gs.matmul`, for the functions that take them as `**options`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.products.arguments import Arguments, Options, gather
from gemmsmith.products.fusion import Fusion, fusion_of


class Keywords(NamedTuple):
    c: Any = None
    alpha: Any = 1
    beta: Any = None
    bias: Any = None
    epilogue: Any = None
    epilogue_args: Any = ()
    scale_a: Any = None
    scale_b: Any = None
    out: Any = None
    out_dtype: Any = None
    precision: Any = None
    batch_invariant: Any = False
    impl: Any = None
    stream: Any = None

    @property
    def options(self) -> Options:
        return self.out_dtype, self.batch_invariant, self.impl, self.precision

    def fusion(self) -> Fusion | None:
        return fusion_of(self.bias, self.epilogue, self.epilogue_args, self.scale_a, self.scale_b)

    def gather(self, a: Any, b: Any, fusion: Fusion | None) -> Arguments:
        return gather(a, b, self.c, self.alpha, self.beta, self.out, self.stream, self.options, fusion)


def keywords(product: str, given: Mapping[str, Any]) -> Keywords:
    try:
        return Keywords(**given)
    except TypeError:
        unknown = min(given.keys() - set(Keywords._fields))
        raise ArgumentTypeError(f"gs.{product} has no option {unknown!r}") from None


def gather_call(name: str, a: Any, b: Any, c: Any, options: Mapping[str, Any]) -> tuple[Arguments, Keywords]:
    """Checks `gs.matmul(a, b, c, **options)` for the function `gs.<name>`, which is about that call."""
    given = keywords(name, {"c": c, **options})
    return given.gather(a, b, given.fusion()), given
