"""Lists of products: their operands, our call and its peer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gemmsmith as gs
from gemmsmith.api.planning import GroupedExplanation
from gemmsmith.bench import contenders
from gemmsmith.bench.arena import Arena
from gemmsmith.bench.case import Case
from gemmsmith.bench.workbench import Contender, Operands, Workbench, count_sets
from gemmsmith.core.dtypes import DType
from gemmsmith.planner.algorithm import Family


@dataclass(frozen=True)
class ListCase:
    """The products of one `gs.grouped_matmul`."""

    products: tuple[Case, ...]

    @property
    def flops(self) -> int:
        return sum(case.flops for case in self.products)

    def __str__(self) -> str:
        def span(sizes: Sequence[int]) -> str:
            return str(sizes[0]) if min(sizes) == max(sizes) else f"{min(sizes)}-{max(sizes)}"

        first, layouts = self.products[0], {case.layout for case in self.products}
        sizes = ",".join(map(span, zip(*((x.m, x.n, x.k) for x in self.products), strict=True)))
        layout = first.layout if len(layouts) == 1 else "mixed"
        return f"{first.dtype} {layout} list of {len(self.products)}: {sizes}"


class ListOperands:
    """Each set is flat: the first product's `a`, `b` and result, then the second's, and so on."""

    def __init__(self, case: ListCase, allocate: Callable[[DType, int], Arena], rotated_bytes: int) -> None:
        count = count_sets(sum(each.nbytes for each in case.products), rotated_bytes)
        self._products = [Operands(each, allocate, count * each.nbytes) for each in case.products]
        self.sets = [tuple(x for each in self._products for x in each.sets[i]) for i in range(count)]

    def poison(self) -> None:
        for product in self._products:
            product.poison()

    def fault(self) -> str | None:
        for index, product in enumerate(self._products):
            if fault := product.fault():
                return f"in product {index}, {fault}"
        return None


def ours(bench: Workbench, impl: Family | None) -> Contender:
    def multiply(*arrays: Any) -> None:
        gs.grouped_matmul(arrays[::3], arrays[1::3], out=arrays[2::3], impl=impl, stream=bench.stream)

    return Contender(multiply)


def served_by(a_list: Sequence[Any], b_list: Sequence[Any], impl: Family | None) -> str:
    explanation = gs.explain(gs.grouped_matmul, a_list, b_list, impl=impl)
    assert isinstance(explanation, GroupedExplanation)
    alone = len(explanation.alone)
    return f"{explanation.impl} list" + f", {alone} on their own" * bool(alone)


def in_a_loop(single: Contender) -> Contender:
    def multiply(*arrays: Any) -> None:
        product = single.multiply
        for a, b, out in zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True):
            product(a, b, out)

    return dataclasses.replace(single, multiply=multiply)


PEERS: dict[str, Callable[[Workbench], Contender]] = {
    "torch.mm loop": lambda bench: in_a_loop(contenders.pytorch(bench)),
    "NumPy loop": lambda bench: in_a_loop(contenders.numpy(bench)),
}
