"""A contraction as products and regroupings of axes, which a framework or a tape can differentiate."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gemmsmith.arrays.marked import Marks
from gemmsmith.arrays.storage import ALIGNMENT, Storage
from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.call.call import Call, Shape
from gemmsmith.call.einsum import Einsum, adopt_einsum, check_scales, result_of
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.promotion import promote, resolve_types
from gemmsmith.core.subscripts import Contraction, Label, Labels, Typing, bind, distinct, stages
from gemmsmith.core.view import CPU, View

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

    def stand_in(name: str, x: Any) -> Any:
        kind, shape = dtype(x), tuple(x.shape)
        if not shape and name not in (*names, "c"):
            return 2j if kind.is_complex else 2 if kind.is_integer else 2.0
        # Each length counts only as equal to another or not.
        shape = (
            tuple(size if size == 1 else 2 + lengths.index(size) for size in shape) if is_symbolic else shape
        )
        return Storage(View(ALIGNMENT, shape, (0,) * len(shape), kind, CPU))

    lengths = [size for x in call.arrays.values() for size in x.shape]
    is_symbolic = not all(type(size) is int for size in lengths)
    shapes = [operand_shape(call, name) for name in names]
    contraction = bind(einsum.subscripts, shapes)
    views = call.with_terms({name: stand_in(name, x) for name, x in call.arrays.items()}).with_marked_terms()
    adopted = adopt_einsum(einsum.with_call(views)).call
    # Where it will run is not known.
    adopted = adopted._replace(options=adopted.options._replace(impl=None))
    outline = bind(einsum.subscripts, [adopted.terms[name].shape for name in names])
    result, typing = result_of(einsum.with_call(adopted), outline, None)
    return contraction, typing, result.dtype


def contracted(ops: ContractionOps, einsum: Einsum) -> Any:
    """The result of a settled call with no `out`, a pair of operands at a time."""
    call, (contraction, typing, dtype) = einsum.call, check(einsum, ops.dtype)
    sizes, output = contraction.sizes, [() if x is None else (x,) for x in contraction.output]
    ending = call.without(*einsum.names)._replace(kind="matmul")
    plain = Call("matmul", {}, {}, call.options)

    def regrouped(x: _Tensor, groups: Groups, dtype: DType | None = None) -> Any:
        return ops.regroup(x.array, Regrouping(x.labels, groups, sizes, dtype or ops.dtype(x.array)))

    def tensor(name: str, labels: Sequence[Label | None]) -> _Tensor:
        array, marks = call.terms[name], call.marks.get(name)
        labels = (*labels[:-2], *labels[-2:][::-1]) if marks and marks.transposed else labels
        steps = ops.strides(array) or range(len(labels), 0, -1)
        order = distinct(
            labels[axis] for axis in sorted(range(len(labels)), key=lambda axis: -abs(steps[axis]))
        )
        return _Tensor(
            array, tuple(x for x in labels if x is not None), order, bool(marks and marks.conjugated)
        )

    def reduced(x: _Tensor, kept: Labels, dtype: DType) -> _Tensor:
        return _Tensor(regrouped(x, [kept], dtype), kept, kept, x.is_conjugated)

    def multiplied(a: _Tensor, b: _Tensor, labels: Labels, rest: Call) -> _Tensor:
        pair = [a, b]
        for place, (x, other) in enumerate(((a, b), (b, a))):
            kept, own = tuple(y for y in x.order if y in other.order or y in labels), ops.dtype(x.array)
            kinds = [ops.dtype(y.array) for y in pair]
            if len(kept) < len(x.order):
                pair[place] = reduced(x, kept, typing.intermediate(own))
            elif promote(*kinds) is not typing.working(*kinds):
                pair[place] = reduced(x, kept, typing.working(own))
        a, b = pair
        larger = max(pair, key=lambda x: math.prod(sizes[label] for label in x.order))
        # Nothing but the subscripts may decide the order of a batch-invariant sum.
        k = tuple(
            x
            for x in (distinct(a.labels) if call.options.batch_invariant else larger.order)
            if x not in labels
        )
        m, n = (tuple(label for label in x.order if label not in y.order) for x, y in ((a, b), (b, a)))
        shared = tuple(label for label in larger.order if label in labels and label not in (*m, *n))
        batch = [(x,) for x in shared] if len(shared) <= _SEPARATE_BATCH_AXES else [shared]
        terms = {"a": regrouped(a, [*batch, m, k]), "b": regrouped(b, [*batch, k, n])}
        for name, x in rest.arrays.items():
            if len(x.shape):
                axes = [
                    label if size != 1 else None
                    for label, size in zip(contraction.output[::-1], x.shape[::-1], strict=False)
                ]
                terms[name] = regrouped(tensor(name, axes[::-1]), [*batch, m, n])
        marks = {role: Marks(conjugated=True) for role, x in zip("ab", pair, strict=True) if x.is_conjugated}
        made = ops.product(rest._replace(terms={**rest.terms, **terms}, marks=marks))
        return _Tensor(made, (*shared, *m, *n), (*shared, *m, *n))

    tensors = [tensor(name, labels) for name, labels in zip(einsum.names, contraction.inputs, strict=True)]
    *earlier, last = stages(contraction, einsum.optimize, call.options.batch_invariant)
    typing = typing.over(contraction, [*earlier, last], call.options.batch_invariant)
    for sources, labels in earlier:
        a, b = (tensors[place] for place in sources)
        kind = typing.intermediate(ops.dtype(a.array), ops.dtype(b.array))
        tensors.append(multiplied(a, b, labels, plain._replace(out_dtype=kind)))
    x, *others = (tensors[place] for place in last.sources)
    if not others:
        own = ops.dtype(x.array)
        if not (ending.terms or ending.function or x.is_conjugated) and dtype in (
            own,
            typing.intermediate(own),
        ):
            is_copy = len(last.labels) == len(x.order)
            return ops.regroup(x.array, Regrouping(x.labels, output, sizes, dtype, is_copy))
        wide = resolve_types(own, own, {}, None).accumulator if len(last.labels) < len(x.order) else own
        x = reduced(x, tuple(label for label in x.order if label in last.labels), wide)
        others = [_Tensor(ops.one(wide, x.array), (), ())]
    return regrouped(multiplied(x, others[0], last.labels, ending._replace(out_dtype=dtype)), output)
