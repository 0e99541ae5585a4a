"""The keywords of `gs.matmul`, for the functions that take them as `**options`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gemmsmith.arrays.registry import detached
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.products.arguments import Arguments, Options, gather
from gemmsmith.products.fusion import Fusion, fusion_of, in_groups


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

    def named(self) -> dict[str, Any]:
        """`_asdict`, for code that `torch.compile` traces."""
        return dict(zip(_NAMES, self, strict=True))

    def fusion(self) -> Fusion | None:
        return fusion_of(self.bias, self.epilogue, self.epilogue_args, self.scale_a, self.scale_b)

    def gather(self, a: Any, b: Any, fusion: Fusion | None) -> Arguments:
        return gather(a, b, self.c, self.alpha, self.beta, self.out, self.stream, self.options, fusion)

    def gather_detached(self, a: Any, b: Any, groups: tuple[Any, RaggedAxis] | None = None) -> Arguments:
        """For a function that is only about the product, and so has no gradient to lose.

        `groups` has the ends and the axis of a ragged one.
        """
        fusion = self.fusion() if groups is None else in_groups(self.fusion(), *groups)
        if fusion is not None:
            fusion = fusion._replace(extras={name: detached(x) for name, x in fusion.extras.items()})
        a, b, c, alpha, beta, out = map(detached, (a, b, self.c, self.alpha, self.beta, self.out))
        return gather(a, b, c, alpha, beta, out, self.stream, self.options, fusion)


_NAMES = Keywords._fields


def keywords(product: str, given: Mapping[str, Any]) -> Keywords:
    try:
        return Keywords(**given)
    except TypeError:
        unknown = min(given.keys() - set(Keywords._fields))
        raise ArgumentTypeError(f"gs.{product} has no option {unknown!r}") from None
