"""A contraction as products and regroupings of axes, which a framework or a tape can differentiate."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gemmsmith.arrays.marked import Marks, last_two_swapped
from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.autodiff.running import stand_in
from gemmsmith.call.call import Call, Shape
from gemmsmith.call.einsum import Einsum, adopt_einsum, check_scales, result_of
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.promotion import promote, resolve_types
from gemmsmith.core.subscripts import Contraction, Label, Labels, Typing, bind, distinct, stages

Groups = Sequence[Labels]

# A product takes this many batch axes in one launch, whatever their strides.
_SEPARATE_BATCH_AXES = 2


class Regrouping(NamedTuple):
    """A linear map. It takes diagonals, sums the labels that no group has, and makes each group one axis.

    A group of which the array has some labels is broadcast to all of them.
    """

    # Those that count through the array in row-major order, however its own axes divide them.
    labels: Labels
    groups: Groups
    sizes: Mapping[Label, int]
    dtype: DType
    # Whether a view of the array will not do.
    is_copy: bool = False

    def shape(self, groups: Groups) -> Shape:
        return tuple(math.prod(self.sizes[label] for label in group) for group in groups)

    @property
    def filled(self) -> Groups:
        return [group if set(group) & set(self.labels) else () for group in self.groups]

    def diagonals(self, ops: Algebra, x: Any) -> tuple[Any, list[Label]]:
        """With one axis for each label. It is a view wherever `x` has strides."""
        labels = list(self.labels)
        x = _reshaped(ops, x, self.shape([(label,) for label in labels]))
        for label in distinct(labels):
            while labels.count(label) > 1:
                first = labels.index(label)
                second = labels.index(label, first + 1)
                x = ops.diagonal(x, first, second)
                labels = [*(each for place, each in enumerate(labels) if place not in (first, second)), label]
        return x, labels

    def order(self, labels: Sequence[Label]) -> tuple[list[int], Shape, Shape]:
        """The axes with the summed ones last, and the others' shape before and after broadcasting."""
        kept = [label for group in self.filled for label in group]
        axes = sorted(
            range(len(labels)), key=lambda x: kept.index(labels[x]) if labels[x] in kept else len(kept)
        )
        return axes, self.shape([(x,) * (x in labels) for x in kept]), self.shape([(x,) for x in kept])

    def apply(self, ops: Algebra, x: Any) -> Any:
        x, labels = self.diagonals(ops, x)
        summed = [
            axis for axis, label in enumerate(labels) if not any(label in group for group in self.groups)
        ]
        if summed or ops.dtype(x) is not self.dtype:
            x = ops.sum(x, summed, self.dtype)
        axes, narrow, wide = self.order(labels)
        x = x if axes == sorted(axes) else ops.permute(x, axes)
        if narrow != wide:
            x = ops.broadcast(_reshaped(ops, x, narrow), wide)
        return _reshaped(ops, x, self.shape(self.filled))


def _reshaped(ops: Algebra, x: Any, shape: Shape) -> Any:
    return x if tuple(x.shape) == shape else ops.reshape(x, shape)


class ContractionOps(NamedTuple):
    """What a contraction needs of a framework or a tape."""

    dtype: Callable[[Any], DType]
    # In any unit, or None where arrays have none.
    strides: Callable[[Any], Sequence[int] | None]
    regroup: Callable[[Any, Regrouping], Any]
    product: Callable[[Call], Any]
    # The number one, as an array with no axes beside another array.
    one: Callable[[DType, Any], Any]

    @staticmethod
    def of(ops: Algebra, product: Callable[[Call], Any]) -> ContractionOps:
        return ContractionOps(
            ops.dtype,
            ops.strides,
            lambda x, how: how.apply(ops, x),
            product,
            lambda dtype, x: ops.ones((), dtype, x),
        )


class _Tensor(NamedTuple):
    array: Any
    # As `Regrouping` takes them.
    labels: Labels
    # The distinct ones, from the outermost in memory.
    order: Labels
    is_conjugated: bool = False


def check(einsum: Einsum, dtype: Callable[[Any], DType]) -> tuple[Contraction, Typing, DType]:
    """Raises as the plain call would. Its arrays may have no memory yet, and symbolic sizes."""
    call, names = einsum.call, einsum.names
    for name, marks in call.marks.items():
        if marks.structure or marks.quantization or name not in names:
            raise ArgumentTypeError(f"{name} must be a plain array, or if it is an operand gs.conj of one")
    check_scales(call.terms)

    def outlined(name: str, x: Any) -> Any:
        # A symbolic length counts only as equal to another or not.
        shape = tuple(size if not is_symbolic or size == 1 else 2 + lengths.index(size) for size in x.shape)
        return stand_in(shape, dtype(x), is_array=name in (*names, "c"))

    lengths = [size for x in call.arrays.values() for size in x.shape]
    is_symbolic = not all(type(size) is int for size in lengths)
    shapes = [operand_shape(call, name) for name in names]
    contraction = bind(einsum.subscripts, shapes)
    views = call.with_terms({name: outlined(name, x) for name, x in call.arrays.items()}).with_marked_terms()
    adopted = adopt_einsum(einsum.with_call(views)).call
    # Where it will run is not known.
    adopted = adopted._replace(options=adopted.options._replace(impl=None))
    outline = bind(einsum.subscripts, [adopted.terms[name].shape for name in names])
    result, typing = result_of(einsum.with_call(adopted), outline, None)
    return contraction, typing, result.dtype


def contracted(ops: ContractionOps, einsum: Einsum) -> Any:
    """The result of a settled call with no `out`."""
    return _Evaluation(ops, einsum).result()


class _Evaluation:
    """One contraction, a pair of operands at a time. Each pair is regrouped into a batch of matrices."""

    def __init__(self, ops: ContractionOps, einsum: Einsum) -> None:
        self._ops, self._einsum, self._call = ops, einsum, einsum.call
        self._contraction, typing, self._dtype = check(einsum, ops.dtype)
        self._sizes, is_invariant = self._contraction.sizes, einsum.call.options.batch_invariant
        self._stages = stages(self._contraction, einsum.optimize, is_invariant)
        self._typing = typing.over(self._contraction, self._stages, is_invariant)

    def result(self) -> Any:
        ops, call, names, typing = self._ops, self._call, self._einsum.names, self._typing
        tensors = [self._tensor(*each) for each in zip(names, self._contraction.inputs, strict=True)]
        *earlier, last = self._stages
        for sources, labels in earlier:
            a, b = (tensors[place] for place in sources)
            kind = typing.intermediate(ops.dtype(a.array), ops.dtype(b.array))
            tensors.append(self._multiplied(a, b, labels, Call("matmul", {}, {}, call.options, None, kind)))
        # The last product has the call's other terms, and its epilogue.
        ending = call.without(*names)._replace(kind="matmul", out_dtype=self._dtype)
        output = [() if x is None else (x,) for x in self._contraction.output]
        x, *others = (tensors[place] for place in last.sources)
        if not others:
            own, has_sum = ops.dtype(x.array), len(last.labels) < len(x.order)
            is_bare = not (ending.terms or ending.function or x.is_conjugated)
            if is_bare and self._dtype in (own, typing.intermediate(own)):
                return ops.regroup(
                    x.array, Regrouping(x.labels, output, self._sizes, self._dtype, not has_sum)
                )
            # A product with the number one applies the rest.
            wide = resolve_types(own, own, {}, None).accumulator if has_sum else own
            x = self._reduced(x, tuple(label for label in x.order if label in last.labels), wide)
            others = [_Tensor(ops.one(wide, x.array), (), ())]
        return self._regrouped(self._multiplied(x, others[0], last.labels, ending), output)

    def _tensor(self, name: str, labels: Sequence[Label | None]) -> _Tensor:
        array, marks = self._call.terms[name], self._call.marks.get(name, Marks())
        labels = last_two_swapped(labels) if marks.transposed else labels
        steps = self._ops.strides(array) or range(len(labels), 0, -1)
        axes = sorted(range(len(labels)), key=lambda axis: -abs(steps[axis]))
        order = distinct(labels[axis] for axis in axes)
        return _Tensor(array, tuple(x for x in labels if x is not None), order, marks.conjugated)

    def _regrouped(self, x: _Tensor, groups: Groups, dtype: DType | None = None) -> Any:
        how = Regrouping(x.labels, groups, self._sizes, dtype or self._ops.dtype(x.array))
        return self._ops.regroup(x.array, how)

    def _reduced(self, x: _Tensor, kept: Labels, dtype: DType) -> _Tensor:
        return _Tensor(self._regrouped(x, [kept], dtype), kept, kept, x.is_conjugated)

    def _factors(self, a: _Tensor, b: _Tensor, labels: Labels) -> list[_Tensor]:
        """In the type of their product, and summed over the labels that only one has and nothing needs."""
        pair, dtype, typing = [a, b], self._ops.dtype, self._typing
        for place, (x, other) in enumerate(((a, b), (b, a))):
            kept = tuple(y for y in x.order if y in other.order or y in labels)
            kinds = [dtype(y.array) for y in pair]
            if len(kept) < len(x.order):
                pair[place] = self._reduced(x, kept, typing.intermediate(kinds[place]))
            elif promote(*kinds) is not typing.working(*kinds):
                pair[place] = self._reduced(x, kept, typing.working(kinds[place]))
        return pair

    def _multiplied(self, a: _Tensor, b: _Tensor, labels: Labels, rest: Call) -> _Tensor:
        """Their product, which keeps `labels`. `rest` is the call without its factors."""
        a, b = pair = self._factors(a, b, labels)
        larger = max(pair, key=lambda x: math.prod(self._sizes[label] for label in x.order))
        # Nothing but the subscripts may decide the order of a batch-invariant sum.
        order = distinct(a.labels) if self._call.options.batch_invariant else larger.order
        k = tuple(label for label in order if label not in labels)
        m, n = (tuple(label for label in x.order if label not in y.order) for x, y in ((a, b), (b, a)))
        shared = tuple(label for label in larger.order if label in labels and label not in (*m, *n))
        batch = [(x,) for x in shared] if len(shared) <= _SEPARATE_BATCH_AXES else [shared]
        terms = {"a": self._regrouped(a, [*batch, m, k]), "b": self._regrouped(b, [*batch, k, n])}
        for name, x in rest.arrays.items():
            if len(x.shape):
                last_first = zip(self._contraction.output[::-1], x.shape[::-1], strict=False)
                axes = [label if size != 1 else None for label, size in last_first]
                terms[name] = self._regrouped(self._tensor(name, axes[::-1]), [*batch, m, n])
        marks = {role: Marks(conjugated=True) for role, x in zip("ab", pair, strict=True) if x.is_conjugated}
        made = self._ops.product(rest._replace(terms={**rest.terms, **terms}, marks=marks))
        return _Tensor(made, (*shared, *m, *n), (*shared, *m, *n))
