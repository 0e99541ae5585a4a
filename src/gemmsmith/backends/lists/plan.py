"""Hands the products of a list to their kernel."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gemmsmith.backends.lists.entry import EntryArguments, Values
from gemmsmith.backends.lists.member import Member, tile_count
from gemmsmith.backends.lists.recipe import ListRecipe
from gemmsmith.backends.protocol import Scalar, log
from gemmsmith.backends.tile.loading import load
from gemmsmith.core.memo import Memo
from gemmsmith.kernels.gemm.spec import GemmSpec
from gemmsmith.runtime.gpu import Entry

# The rows of tiles that are visited together, so that those in progress share their inputs.
_BAND = 8


class _Bound(NamedTuple):
    entry: Entry
    late: list[str]
    pick: Callable[[Values], Sequence[Scalar]]


# By product and kernel. A new list of known products then only needs its tiles counted.
_bound: Memo[tuple[Member, str], _Bound] = Memo(4096)


class ListPlan:
    def __init__(self, recipe: ListRecipe) -> None:
        self._config, members = recipe.config, recipe.members
        function, key = load(recipe.gpu, *self._config.kernel), repr(self._config)
        # The longest sums start first, so that the short ones fill the end.
        order = sorted(range(len(members)), key=lambda index: -members[index].problem.k)
        counts = (tile_count(members[index].problem, recipe.tile) for index in order)
        *starts, tiles = itertools.accumulate(counts, initial=0)
        common = {"products": len(members), "tile_count": tiles}
        if isinstance(product := self._config.product, GemmSpec):
            resident = max(function.resident_blocks() // product.tiling.cluster_size, 1)
            # Blocks that load for themselves have nothing to gain from staying.
            clusters = tiles if product.main_loop == "mma" else min(tiles, resident)
            common |= {"clusters": clusters, "group_m": _BAND}
        numbers = [{**common, "first_tile": start} for start in starts]

        def bind(member: Member) -> _Bound:
            own = EntryArguments(member, self._config)
            entry = function.prepare_entry({**own.late, **own.fixed, **numbers[0]})
            return _bound.keep((member, key), _Bound(entry, list(own.late), own.picker()))

        bound = [_bound.get((members[index], key)) or bind(members[index]) for index in order]
        self._launch = function.prepare_list([each.entry for each in bound], numbers, bound[0].late)
        self._pickers = [(index, each.pick) for index, each in zip(order, bound, strict=True)]

    def run(self, values: Sequence[Values], stream: int) -> None:
        if log.isEnabledFor(logging.DEBUG):
            log.debug("grouped(%s, %s)", self._config, values)
        self._launch(stream, [pick(values[index]) for index, pick in self._pickers])
