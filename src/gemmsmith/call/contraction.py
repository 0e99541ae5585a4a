"""Plans a contraction: each stage as a product of matrices, or as one pass that reads its tensors in place.

Two tensors are matrices once their summed axes count as one K, and some of each one's own axes as M or N. The
rest become the batch. An operand whose strides do not allow that is permuted, by a pass of its own or by the
one that splits it. A new result takes whichever layout its product writes. The estimates choose among these.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.backends import roofline
from gemmsmith.backends.cpu import contraction as cpu_passes
from gemmsmith.backends.cublas import costs as cublas_costs
from gemmsmith.backends.tile import contraction as gpu_passes
from gemmsmith.call.call import Call, Options
from gemmsmith.call.describe import Description, describe
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.integers import round_up
from gemmsmith.core.normalise import Axis, merge_axes
from gemmsmith.core.problem import Folded, Problem
from gemmsmith.core.promotion import promote, real_part, resolve_types
from gemmsmith.core.subscripts import Label, Labels, Stage, Typing, spelled
from gemmsmith.core.view import Device, View, dense_strides
from gemmsmith.dispatch.families import misplaced
from gemmsmith.dispatch.ranking import Pin
from gemmsmith.planner.algorithm import Candidate, offer
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.planner.rewrites import scratch_limit
from gemmsmith.planner.steps import SCRATCH_ALIGNMENT, Plan, Ref
from gemmsmith.runtime.gpu import Gpu

# As `kernel=`, it pins the pass that reads its tensors in place.
DIRECT = "direct"
# The splitting pass reads a permuted tensor well if that is contiguous for a sector.
_SHORTEST_FOLD = 8
# Each further summed axis costs the direct pass a division for each term, and a kernel of its own.
_MOST_SUMMED_AXES = 6
# Where it has more terms than these, for each element and in all, it is not worth an estimate.
_MOST_REUSE, _MOST_DIRECT_TERMS = 64, 1 << 24
# For NumPy's loops: the terms that cost less than a product's set-up, the longest float32 sum, and the axes.
_FEW_TERMS, _LONGEST_LOOP, _MOST_LOOPS = 2048, 2048, 32

# The best candidate for a problem, and its plan within the limit on scratch.
Chooser = Callable[[Problem, Pin | None], tuple[Candidate, Plan]]


class Tensor(NamedTuple):
    """A buffer, with a stride for each of its labels."""

    name: str
    # For its type, its lazy signs and the alignment of its address.
    view: View
    strides: Mapping[Label, int]

    @staticmethod
    def of(name: str, view: View, labels: Iterable[Label | None]) -> Tensor:
        """A label that repeats follows the diagonal."""
        strides: dict[Label, int] = {}
        for label, step in zip(labels, view.strides, strict=True):
            if label is not None:
                strides[label] = strides.get(label, 0) + step
        return Tensor(name, view, strides)

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    def with_sign(self, negated: bool) -> Tensor:
        return self._replace(view=self.view._replace(negated=negated))

    def in_order(self, labels: Iterable[Label]) -> Labels:
        """Outermost in memory first, after those along which it repeats."""
        return tuple(sorted(labels, key=lambda label: -abs(self.strides.get(label, 0) or math.inf)))

    @property
    def innermost(self) -> Label | None:
        return [None, *self.in_order(label for label, step in self.strides.items() if step)][-1]


class Ending(NamedTuple):
    """What a stage does with its sums."""

    name: str
    labels: Labels
    dtype: DType
    # With no factors, and of its terms only the numbers and the arrays with no axes.
    call: Call
    # Its other terms. With `out` among them, the result's layout is given.
    tensors: Mapping[str, Tensor] = {}

    @property
    def is_bare(self) -> bool:
        return not (self.call.function or self.call.terms) and self.tensors.keys() <= {"out"}


class Way(NamedTuple):
    """One way to compute a stage."""

    plan: Plan
    result: Tensor
    # The product that applies the ending's terms, whose frame has their values.
    last: Description | None
    # Those that an algorithm was chosen for.
    problems: tuple[Problem, ...] = ()
    # The microseconds by which it may well pass its plan's estimate.
    doubt: float = 0

    @property
    def microseconds(self) -> float:
        return self.plan.microseconds + self.doubt


class Planner:
    """Lowers the stages of one contraction. Its labels are all longer than one."""

    def __init__(
        self,
        sizes: Mapping[Label, int],
        typing: Typing,
        call: Call,
        device: Device,
        gpu: Gpu | None,
        choose: Chooser,
    ) -> None:
        self._sizes, self._typing, self._device, self._gpu = sizes, typing, device, gpu
        self._options, self._pin, self._choose = call.options, call.pin, choose
        self._passes: Any = cpu_passes if gpu is None else gpu_passes
        self._numbers = itertools.count()
        if (impl := call.options.impl) is not None and (reason := misplaced(impl, gpu)):
            raise ArgumentError(f"impl={impl!r} cannot serve this call: {reason}")
        self._pins_direct = call.pin is not None and call.pin.kernel in (DIRECT, f"tile {DIRECT}")
        is_able = gpu is not None and impl != "cublas" and not call.options.batch_invariant
        if self._pins_direct and not (is_able and call.pin and not call.pin.knobs):
            raise ArgumentError(
                f"{call.pin} cannot serve this call: that pass is one of our GPU kernels, has no knobs, and "
                "is not batch invariant"
            )

    def lower(self, operands: Sequence[Tensor], stages: Sequence[Stage], ending: Ending) -> list[Way]:
        """A way for each stage."""
        # Only the last stage has scalars to take a lazy negation.
        is_negated = sum(x.view.negated for x in operands) % 2 == 1
        tensors, ways = [x.with_sign(False) for x in operands], []
        for place, (sources, labels) in enumerate(stages):
            first, *others = (tensors[source] for source in sources)
            if place == len(stages) - 1:
                first, wanted = first.with_sign(is_negated), ending
            else:
                dtype = self._typing.intermediate(*(x.dtype for x in (first, *others)))
                wanted = self._bare(f"intermediate {place}", labels, dtype)
            ways.append(self._pair(first, others[0], wanted) if others else self._single(first, wanted))
            tensors.append(ways[-1].result)
        return ways

    def without_product(self, ending: Ending) -> Way:
        """For a sum of no terms."""
        result, groups = self._result(ending, ending.labels), [*([x] for x in ending.labels), [], []]
        a, b = (self._scratch_view(dtype) for dtype in self._typing.factors)
        shape, zeros = self._shape(groups[:-2]), (0,) * len(groups)
        a, b = a._replace(shape=(*shape, 1, 0), strides=zeros), b._replace(shape=(0, 1), strides=(0, 0))
        described = self._described(a, b, ending, result, groups)
        assert described.problem is not None
        # Its factors are never read, so any address will do.
        plan = self._choose(described.problem, None)[1].renamed({"a": result.name, "b": result.name})
        return Way(plan, result, described, (described.problem,))

    def _single(self, x: Tensor, ending: Ending) -> Way:
        """One tensor, with any of its axes summed."""
        summed = [label for label in x.strides if label not in ending.labels]
        result = self._result(ending, x.in_order(ending.labels))
        is_bare = ending.is_bare and not (x.view.negated or result.view.negated)
        if is_bare and not summed and (x.dtype, x.view.conjugated) == (result.dtype, result.view.conjugated):
            return self._permuted(x, result)
        working = self._typing.working(x.dtype)
        if self._gpu is not None and not (summed and self._options.batch_invariant):
            return self._direct([x], working, ending)
        if self._options.batch_invariant and summed:
            ones = self._ones(tuple(summed), working)
            return self._chain([ones, self._pair(x, ones.result, ending)])
        if is_bare and result.dtype in (working, self._typing.intermediate(working), _accumulator(working)):
            plan, groups = Builder(None), [[label] for label in (*ending.labels, *summed)]
            axes = range(len(ending.labels), len(groups))
            cpu_passes.reduce(plan, self._seen(x, groups), axes, self._seen(result, groups[: axes.start]))
            return _pass(plan, [x], result)
        earlier = [self._ones((), working)]
        if summed:
            plain = x.with_sign(False)
            earlier.append(
                self._single(plain, self._bare(self._name("sums"), ending.labels, _accumulator(working)))
            )
            x = earlier[-1].result.with_sign(x.view.negated)
        return self._chain([*earlier, self._pair(x, earlier[0].result, ending)])

    def _pair(self, a: Tensor, b: Tensor, ending: Ending) -> Way:
        working, ways = self._typing.working(a.dtype, b.dtype), []
        summed = {label for x in (a, b) for label in x.strides if label not in ending.labels}
        is_widened = promote(a.dtype, b.dtype) is not working
        is_free = self._pin is None and self._options.impl != "cublas" and len(summed) <= _MOST_SUMMED_AXES
        terms = math.prod(self._shape([summed, ending.labels]))
        largest = max(self._count(a), self._count(b), math.prod(self._shape([ending.labels])))
        is_free = is_free and terms <= max(_MOST_REUSE * largest, _MOST_DIRECT_TERMS)
        if self._gpu is not None and (self._pins_direct or is_free):
            if not (summed and self._options.batch_invariant):
                ways.append(self._direct([a, b], working, ending))
            if self._pins_direct or not summed:
                return ways[0]
        if self._gpu is None and not is_widened and self._suits_loops(a, b, ending):
            return self._loops(a, b, ending)
        earlier, pair = [], [a, b]
        for place, (x, other) in enumerate(((a, b), (b, a))):
            kept = tuple(label for label in x.strides if label in other.strides or label in ending.labels)
            if len(kept) < len(x.strides) or (is_widened and x is min(pair, key=self._count)):
                own = self._typing.working(x.dtype)
                dtype = self._typing.intermediate(own) if len(kept) < len(x.strides) else own
                plain = x.with_sign(False)
                earlier.append(self._single(plain, self._bare(self._name("reduced"), kept, dtype)))
                made, is_widened = earlier[-1].result, False
                pair[place] = made.with_sign(x.view.negated)
        if earlier:
            ways.append(self._chain([*earlier, self._pair(pair[0], pair[1], ending)]))
        else:
            ways += self._products(a, b, ending)
        return min(ways, key=lambda way: way.microseconds)

    def _products(self, a: Tensor, b: Tensor, ending: Ending) -> list[Way]:
        """Raises what ruled out the first, if a pin or `impl` rules out all."""
        ways, refusals = [], []
        for layout in self._layouts(a, b, ending):
            try:
                ways.append(self._product(a, b, ending, layout))
            except ArgumentError as refusal:
                refusals.append(refusal)
            else:
                if layout.is_plain:
                    break
        if not ways:
            raise refusals[0]
        return ways

    def _layouts(self, a: Tensor, b: Tensor, ending: Ending) -> Iterator[_Layout]:
        """Those with the fewest copies first."""
        summed = tuple(label for label in a.strides if label not in ending.labels)
        rows, columns = (
            tuple(x for x in one.strides if x not in other.strides) for one, other in ((a, b), (b, a))
        )
        given, out = list(ending.tensors.values()), ending.tensors.get("out")
        if self._options.batch_invariant:
            # Nothing but the subscripts may decide the order of a sum.
            packs = not self._merge([a], rows, summed), not self._merge([b], columns, summed)
            yield _Layout(rows, columns, summed, packs, not self._merge(given, rows, columns), True)
            return
        for is_indirect in (False, True) if given else (False,):
            others = [] if is_indirect else given
            for packs in ((False, False), (False, True), (True, False), (True, True)):
                lying = [x for x, is_packed in zip((a, b), packs, strict=True) if not is_packed]
                k = (lying or [max((a, b), key=self._count)])[0].in_order(summed)
                m, n = self._side(a, rows, k, packs[0], others), self._side(b, columns, k, packs[1], others)
                if m is None or n is None or not self._merge(lying, k):
                    continue
                # A copy of what is a matrix already would gain nothing.
                copied = [
                    (x, side) for x, side, is_packed in zip((a, b), (m, n), packs, strict=True) if is_packed
                ]
                if any(
                    self._side(x, side, k, False, others) == side and self._merge([x], k)
                    for x, side in copied
                ):
                    continue
                if is_indirect or out is None or not (m or n) or out.innermost in (*m[-1:], *n[-1:]):
                    is_whole = len(m) + len(n) == len(rows) + len(columns)
                    yield _Layout(m, n, k, packs, is_indirect, is_whole and not (copied or is_indirect))

    def _merge(self, tensors: Sequence[Tensor], *groups: Labels) -> bool:
        """Whether each group of labels counts as one axis in each tensor."""
        return all(len(self._runs(labels, tensors)) <= 1 for labels in groups)

    def _side(
        self, x: Tensor, own: Labels, k: Labels, is_packed: bool, others: Sequence[Tensor]
    ) -> Labels | None:
        """Those of a factor's own labels that count as its M or N, or None if it cannot be read in place."""
        if is_packed:
            runs = self._runs((others[-1] if others else x).in_order(own), others)
            innermost = others[-1].innermost if others else None
        else:
            runs, innermost = self._runs(x.in_order(own), [x, *others]), x.innermost
            if innermost is not None and innermost not in (*own, *k) and (own or k):
                return None
            if innermost not in own and others:
                innermost = others[-1].innermost
        return max(runs, key=lambda run: (innermost in run, math.prod(self._shape([run]))), default=())

    def _runs(self, labels: Labels, tensors: Sequence[Tensor]) -> list[Labels]:
        """The labels, cut wherever two neighbours do not count as one axis in each tensor."""
        runs: list[Labels] = []
        for outer, inner in zip((None, *labels), labels, strict=False):
            steps = ((x.strides.get(outer, 0), x.strides.get(inner, 0)) for x in tensors if outer is not None)
            if runs and all(far == self._sizes[inner] * near for far, near in steps):
                runs[-1] += (inner,)
            else:
                runs.append((inner,))
        return runs

    def _product(self, a: Tensor, b: Tensor, ending: Ending, layout: _Layout) -> Way:
        m, n, k, packs, is_indirect, _ = layout
        if is_indirect:
            return self._through_scratch(a, b, ending, layout)
        given = ending.tensors.get("out")
        batch = tuple(label for label in ending.labels if label not in (*m, *n))
        batch = (given or max((a, b), key=self._count)).in_order(batch) if any(packs) else batch
        result = self._result(ending, ending.labels)
        suits = result.innermost in (*m[-1:], *n[-1:]) and self._merge([result], m, n)
        if given is None and not suits:
            result = self._result(ending, (*max((a, b), key=self._count).in_order(batch), *m, *n))
        batch = result.in_order(batch)
        sides, axes = ((m, k), (k, n)), [(label,) for label in batch]
        copies = {
            role: self._permuted(x, self._packed(x, batch, *side, k_axis=1 - place))
            for place, (role, x, side) in enumerate(zip("ab", (a, b), sides, strict=True))
            if packs[place]
        }

        def described(folded: Iterable[str] = ()) -> tuple[dict[str, Tensor], Description]:
            read = {"a": a, "b": b} | {role: x.result for role, x in copies.items() if role not in folded}
            views = [self._seen(x, [*axes, *side]) for x, side in zip(read.values(), sides, strict=True)]
            return read, self._described(views[0], views[1], ending, result, [*axes, m, n], bool(folded))

        def way(plan: Plan, read: Mapping[str, Tensor], last: Description) -> Way:
            plan = plan.renamed({"a": read["a"].name, "b": read["b"].name, "out": result.name})
            earlier = [x for role, x in copies.items() if x.result is read[role]]
            return self._chain([*earlier, Way(plan, result, last, (problem,), doubt)])

        read, last = described()
        problem: Any = last.problem
        best, plan = self._choose(problem, self._pin)
        doubt = self._doubt(problem, best)
        ways = [way(plan, read, last)]
        folds = {
            role: Folded(
                *(tuple((self._sizes[label], x.strides[label]) for label in group) for group in side)
            )
            for role, x, side in zip("ab", (a, b), sides, strict=True)
            if role in copies and best.name == "split" and self._can_fold(x, side)
        }
        if folds:
            read, last = described(folds)
            problem_folded: Any = last.problem
            found = self._folding(
                best, problem_folded.map_operands(lambda x: replace(x, encoding=folds[x.role]), folds)
            )
            ways += [way(found, read, last)] if found else []
        return min(ways, key=lambda each: each.microseconds)

    def _doubt(self, problem: Problem, best: Candidate) -> float:
        """Estimates count one read of a factor, but a batch that shares a large one reads it many times."""
        if self._gpu is None:
            return 0
        repeated = 0
        for factor, elements in ((problem.a, problem.m * problem.k), (problem.b, problem.k * problem.n)):
            axes = zip(problem.batch, factor.batch_strides, strict=True)
            # Only what lies between two uses of an entry must stay in the cache.
            inner = list(itertools.dropwhile(lambda axis: axis[1], axes))
            size = elements * factor.dtype.itemsize
            if inner and size * math.prod(length for length, step in inner if step) > roofline.CACHED_BYTES:
                repeated += size * problem.batch_count
        waiting = max(roofline.memory_microseconds(repeated, self._gpu) - best.microseconds, 0)
        return waiting + (
            cublas_costs.doubt(problem, best.microseconds, self._gpu) if best.family == "cublas" else 0
        )

    def _can_fold(self, x: Tensor, side: tuple[Labels, Labels]) -> bool:
        inner = x.innermost
        is_contiguous = inner is not None and x.strides[inner] == 1 and self._sizes[inner] >= _SHORTEST_FOLD
        is_last = all(side) and inner in (side[0][-1], side[1][-1]) and [*x.strides.values()].count(1) == 1
        return x.dtype is dtypes.float32 and is_contiguous and is_last

    def _folding(self, best: Candidate, problem: Problem) -> Plan | None:
        """The split product on folded operands. Its knobs stay, unless they split one in the kernel."""
        for knobs in (best.knobs, None)[: 1 + (self._pin is None or not self._pin.knobs)]:
            found = offer(best.algorithm, problem, self._gpu, knobs)
            if isinstance(found, Candidate) and found.plan.scratch_bytes <= scratch_limit(
                problem.bytes_moved
            ):
                return found.plan
        return None

    def _through_scratch(self, a: Tensor, b: Tensor, ending: Ending, layout: _Layout) -> Way:
        """For an ending whose arrays the product cannot follow."""
        layout, name = layout._replace(is_indirect=False), self._name("sums")
        out = ending.tensors.get("out")
        if out is not None and len(ending.tensors) == 1 and not (out.view.conjugated or out.view.negated):
            product = self._product(a, b, ending._replace(name=name, tensors={}), layout)
            return self._chain([product, self._permuted(product.result, out)])._replace(last=product.last)
        dtype = resolve_types(a.dtype, b.dtype, {}, None).accumulator
        plain = a.with_sign(False)
        product = self._product(plain, b, self._bare(name, ending.labels, dtype), layout)
        sums = product.result.with_sign(a.view.negated)
        if self._gpu is not None:
            return self._chain([product, self._direct([sums], dtype, ending)])
        # Each element is a product of its own, which any strides allow.
        one = self._ones((), dtype)
        finish = self._product(sums, one.result, ending, _Layout((), (), (), (False, False), False, True))
        return self._chain([product, one, finish])

    def _packed(self, x: Tensor, batch: Labels, rows: Labels, columns: Labels, k_axis: int) -> Tensor:
        """Aligned matrices, contiguous along the same label as `x` if they can be, and else along K."""
        groups = [*((label,) for label in batch if label in x.strides), rows, columns]
        own = (rows, columns)[1 - k_axis]
        is_k_major = x.innermost not in own[-1:] or (x.dtype.itemsize == 1 and self._gpu is not None)
        is_k_major = (is_k_major and bool((rows, columns)[k_axis])) or not own
        row_bytes = None if rows and columns and self._gpu else x.dtype.itemsize
        layout = staged(
            "", x.dtype, self._shape(groups), by_columns=is_k_major != bool(k_axis), row_bytes=row_bytes
        )
        strides = {
            label: step * inner
            for group, step in zip(groups, layout.operand.strides, strict=True)
            for label, inner in zip(group, dense_strides(self._shape([x] for x in group)), strict=True)
        }
        # It holds the same bits, and so has the same lazy signs.
        view = x.view._replace(address=0, shape=layout.shape, strides=layout.operand.strides, read_only=False)
        return Tensor(self._name("permuted"), view, strides)

    def _permuted(self, x: Tensor, target: Tensor) -> Way:
        plan, groups = Builder(self._gpu), [(label,) for label in x.strides]
        note = f"permutes {x.name} to {spelled(target.in_order(x.strides))}"
        self._passes.permute(plan, self._seen(x, groups), self._seen(target, groups), note)
        return _pass(plan, [x], target)

    def _direct(self, factors: Sequence[Tensor], working: DType, ending: Ending) -> Way:
        """The pass that reads up to two tensors in place."""
        by_size, order = sorted(factors, key=self._count), self._order_like(factors, ending.labels)
        result, groups = self._result(ending, order), [*((label,) for label in order), (), ()]
        absent = Tensor("", self._scratch_view(working), {})
        a, b = (self._seen(x, groups) for x in (*factors, absent, absent)[:2])
        # The problem's types are those of the whole contraction, whatever these two would promote to.
        widened = b if len(factors) < 2 or promote(a.dtype, b.dtype) is working else b._replace(dtype=working)
        last = self._described(a, widened, ending, result, groups, keeps_batch=True)
        problem: Any = last.problem
        problem = problem.replacing(b=replace(problem.b, dtype=b.dtype))
        labels = dict.fromkeys(label for x in factors for label in x.strides if label not in order)
        summed = merge_axes(
            [Axis(self._sizes[x], tuple(y.strides.get(x, 0) for y in by_size)) for x in labels]
        )
        if by_size != list(factors):
            summed = [Axis(size, strides[::-1]) for size, strides in summed]
        plan = Builder(self._gpu)
        gpu_passes.contract(plan, problem, len(factors), summed)
        return _pass(plan, factors, result, last)

    def _order_like(self, factors: Sequence[Tensor], labels: Labels) -> Labels:
        """A pass lays out a new result like its larger factor, unless the given order reads as well."""
        larger = max(factors, key=self._count, default=None)
        is_small = larger is None or self._count(larger) <= math.prod(self._shape([labels])) // 16
        reads_well = all(x.innermost in labels[-1:] for x in factors if x.strides.keys() & labels[-1:])
        return labels if larger is None or (is_small and reads_well) else larger.in_order(labels)

    def _suits_loops(self, a: Tensor, b: Tensor, ending: Ending) -> bool:
        """Whether NumPy's loops beat a product on the CPU: where no element is used again, or few are."""
        views = [x.view for x in (a, b, *ending.tensors.values())]
        is_plain = all(x.dtype is ending.dtype and not (x.conjugated or x.negated) for x in views)
        is_plain = is_plain and ending.is_bare and ending.dtype.itemsize >= 4
        if not is_plain or self._pin or self._options.batch_invariant:
            return False
        labels = a.strides.keys() | b.strides.keys()
        terms, results = (math.prod(self._shape([x])) for x in (labels, ending.labels))
        # They add in one chain, whose error grows faster than that of BLAS's blocks.
        is_short = terms // results <= _LONGEST_LOOP or real_part(ending.dtype) is not dtypes.float32
        is_streamed = terms in (results, self._count(a), self._count(b))
        if not (is_short and (is_streamed or terms <= _FEW_TERMS) and len(labels) <= _MOST_LOOPS):
            return False
        has_matrices = terms > results and a.strides.keys() != b.strides.keys()
        has_lone_sum = not a.strides.keys() ^ b.strides.keys() <= set(ending.labels)
        return has_lone_sum or not (has_matrices and any(x.is_plain for x in self._layouts(a, b, ending)))

    def _loops(self, a: Tensor, b: Tensor, ending: Ending) -> Way:
        plan, result = Builder(None), self._result(ending, self._order_like([a, b], ending.labels))
        groups = [(label,) for label in dict.fromkeys((*ending.labels, *a.strides, *b.strides))]
        target = self._seen(result, groups[: len(ending.labels)])
        cpu_passes.contract(plan, self._seen(a, groups), self._seen(b, groups), target)
        return _pass(plan, [a, b], result)

    def _ones(self, labels: Labels, dtype: DType) -> Way:
        ending = self._bare(self._name("ones"), labels, dtype)
        if self._gpu is not None:
            return self._direct([], dtype, ending)
        plan, result = Builder(None), self._result(ending, labels)
        cpu_passes.ones(plan, result.view)
        return _pass(plan, [], result)

    def _described(
        self,
        a: View,
        b: View,
        ending: Ending,
        result: Tensor,
        groups: Sequence[Sequence[Label]],
        keeps_batch: bool = False,
    ) -> Description:
        views = {name: self._seen(x, groups) for name, x in {**ending.tensors, "out": result}.items()}
        return describe(ending.call.with_terms({"a": a, "b": b, **views}), self._gpu, keeps_batch)

    def _chain(self, ways: Sequence[Way]) -> Way:
        """One after another, with the results of all but the last in scratch."""
        plan = Builder(self._gpu)
        for way in ways[:-1]:
            plan.scratch(way.result.name, way.result.view.span[1])
        _include(plan, ways)
        problems = tuple(problem for way in ways for problem in way.problems)
        return ways[-1]._replace(plan=plan.finish(), problems=problems, doubt=sum(way.doubt for way in ways))

    def _bare(self, name: str, labels: Labels, dtype: DType) -> Ending:
        return Ending(name, labels, dtype, Call("matmul", {}, {}, Options(*self._options[:3])))

    def _result(self, ending: Ending, order: Labels) -> Tensor:
        """The ending's `out`, or a new tensor with its labels in that order."""
        shape = self._shape([label] for label in order)
        view = self._scratch_view(ending.dtype)._replace(shape=shape, strides=dense_strides(shape))
        return ending.tensors.get("out") or Tensor.of(ending.name, view, order)

    def _scratch_view(self, dtype: DType) -> View:
        return View(0, (), (), dtype, self._device)

    def _name(self, kind: str) -> str:
        return f"{kind} {next(self._numbers)}"

    def _shape(self, groups: Iterable[Iterable[Label]]) -> tuple[int, ...]:
        return tuple(math.prod(self._sizes[label] for label in group) for group in groups)

    def _count(self, x: Tensor) -> int:
        return math.prod(self._shape([x.strides]))

    def _seen(self, x: Tensor, groups: Sequence[Sequence[Label]]) -> View:
        """With an axis for each group of labels, which has the stride of its last."""
        strides = tuple(x.strides.get(group[-1], 0) if group else 0 for group in groups)
        return x.view._replace(shape=self._shape(groups), strides=strides)


class _Layout(NamedTuple):
    """A pair of tensors as matrices."""

    m: Labels
    n: Labels
    k: Labels
    # Whether each factor is permuted first, and whether the sums pass through scratch.
    packs: tuple[bool, bool]
    is_indirect: bool
    # Whether no other could be better.
    is_plain: bool


def _accumulator(dtype: DType) -> DType:
    return resolve_types(dtype, dtype, {}, None).accumulator


def _pass(plan: Builder, factors: Sequence[Tensor], result: Tensor, last: Description | None = None) -> Way:
    """From a pass whose steps call their buffers "a", "b" and "out"."""
    names = dict(zip("ab", (x.name for x in factors), strict=False))
    return Way(plan.finish().renamed({**names, "out": result.name}), result, last)


def _include(plan: Builder, ways: Sequence[Way]) -> None:
    """Their own scratch shares the room above what is reserved."""
    for place, way in enumerate(ways):
        is_taken = not way.plan.scratch.keys().isdisjoint(plan.finish().scratch)
        plan.include(way.plan, {}, f"_{place}" * is_taken)


def joined(ways: Sequence[Way], stages: Sequence[Stage], gpu: Gpu | None) -> Plan:
    """One plan, in which an intermediate tensor takes the first gap that those still in use leave."""
    plan, operands = Builder(gpu), len(stages) + (len(stages[0].sources) > 1)
    live: dict[int, range] = {}
    top = 0
    for place, (way, stage) in enumerate(zip(ways[:-1], stages, strict=False), operands):
        size, start = round_up(way.result.view.span[1], SCRATCH_ALIGNMENT), 0
        for taken in sorted(live.values(), key=lambda each: each.start):
            if start + size > taken.start:
                start = taken.stop
        live = {x: each for x, each in live.items() if x not in stage.sources} | {
            place: range(start, start + size)
        }
        plan.alias(way.result.name, Ref("intermediates", start))
        top = max(top, start + size)
    plan.scratch("intermediates", top)
    _include(plan, ways)
    return plan.finish()
