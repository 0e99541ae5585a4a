"""The subscripts of `einsum` under NumPy's rules, and the order in which its operands are contracted."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gemmsmith.core.dtypes import DType, float32
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.promotion import promote, real_part, resolve_types

# A letter, a number of the interleaved form, or "...N" for the Nth axis from the end of an ellipsis.
Label = str | int
Labels = tuple[Label, ...]
# For each step, the places of its operands in a list that loses them and gains the result at its end.
Path = tuple[tuple[int, ...], ...]
# A path, or a function of `opt_einsum` or its name, each with any limit on an intermediate's elements.
Optimize = tuple[Path | str | Callable[..., Any] | None, int | None]

ELLIPSIS = "..."
# A product of so many terms takes a GPU no longer than a launch, in any type.
_FEW_TERMS = 1 << 20


class Subscripts(NamedTuple):
    """As they were written. Without an `output`, it follows from the inputs."""

    inputs: tuple[Labels, ...]
    output: Labels | None

    def __str__(self) -> str:
        inputs = ",".join(map(spelled, self.inputs))
        return inputs if self.output is None else f"{inputs}->{spelled(self.output)}"


class Contraction(NamedTuple):
    """Subscripts that have met their operands. An axis of length one addresses nothing, and has no label."""

    inputs: tuple[tuple[Label | None, ...], ...]
    output: tuple[Label | None, ...]
    sizes: Mapping[Label, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if label is None else self.sizes[label] for label in self.output)


class Stage(NamedTuple):
    """One or two tensors, contracted into a new one. The operands come first in the list of tensors."""

    sources: tuple[int, ...]
    labels: Labels


def operand_name(place: int) -> str:
    return f"operand {place}"


def spelled(labels: Iterable[Label]) -> str:
    words = [str(label) for label in labels]
    return "".join(words) if all(x.isalpha() or x == ELLIPSIS for x in words) else f"[{' '.join(words)}]"


def distinct(labels: Iterable[Label | None]) -> Labels:
    return tuple(label for label in dict.fromkeys(labels) if label is not None)


def parse(subscripts: Any, arguments: Sequence[Any]) -> tuple[Subscripts, Sequence[Any]]:
    """The subscripts and the operands of either form of a call."""
    if isinstance(subscripts, (str, bytes)):
        return parse_text(subscripts), arguments
    if not arguments:
        raise ArgumentTypeError(
            f"subscripts must be a string, or an operand and its labels, not {type(subscripts).__name__}"
        )
    given = [subscripts, *arguments]
    count = len(given) // 2
    return parse_lists(given[1 : 2 * count : 2], given[2 * count :]), given[: 2 * count : 2]


@functools.lru_cache(maxsize=1024)
def parse_text(given: str | bytes) -> Subscripts:
    text = given if isinstance(given, str) else given.decode("latin-1")
    inputs, arrow, output = text.partition("->")

    def labels(term: str, owner: str) -> Labels:
        found = tuple(re.findall(r"\.\.\.|[^ ]", term))
        for label in found:
            # Beyond 52 letters, opt_einsum goes on through Unicode.
            if not (label == ELLIPSIS or label.isalpha() or label >= "\xc0"):
                raise ArgumentError(f"the subscripts {text!r} have {label!r} for {owner}, which is no letter")
        return found

    terms = (labels(term, operand_name(place)) for place, term in enumerate(inputs.split(",")))
    return Subscripts(tuple(terms), labels(output, "the output") if arrow else None)


def parse_lists(inputs: Sequence[Any], output: Sequence[Any]) -> Subscripts:
    """The interleaved form. `output` has one list, or none."""

    def labels(term: Any, owner: str) -> Labels:
        try:
            found = tuple(ELLIPSIS if x is Ellipsis else operator.index(x) for x in term)
        except TypeError:
            raise ArgumentTypeError(
                f"the labels of {owner} must be a list of integers and Ellipsis, not {term!r:.60}"
            ) from None
        if negative := [x for x in found if isinstance(x, int) and x < 0]:
            raise ArgumentError(f"{owner} has the label {negative[0]}, but labels count from 0")
        return found

    terms = (labels(term, operand_name(place)) for place, term in enumerate(inputs))
    return Subscripts(tuple(terms), labels(output[0], "the output") if output else None)


def of_tensordot(ranks: Sequence[int], axes: Any) -> Subscripts:
    """`axes` counts the last axes of `a` and the first of `b`, or has a list for each."""
    try:
        if hasattr(axes, "__len__") and getattr(axes, "ndim", None) != 0:
            left, right = ([*map(operator.index, x if hasattr(x, "__iter__") else [x])] for x in axes)
        elif 0 <= (count := operator.index(axes)) <= min(ranks):
            left, right = [*range(-count, 0)], [*range(count)]
        else:
            raise ArgumentError(
                f"axes={count} must be from 0 to {min(ranks)}: a has {ranks[0]} and b {ranks[1]}"
            )
    except (TypeError, ValueError) as error:
        if isinstance(error, ArgumentError):
            raise
        raise ArgumentTypeError(f"axes must be an integer or a pair of lists of them, not {axes!r}") from None
    if len(left) != len(right):
        raise ArgumentError(f"axes lists {len(left)} of a, but {len(right)} of b")
    left, right = checked_axes(left, ranks[0], "a"), checked_axes(right, ranks[1], "b")
    partners = dict(zip(right, left, strict=True))
    a, b = tuple(range(ranks[0])), tuple(partners.get(axis, ranks[0] + axis) for axis in range(ranks[1]))
    return Subscripts((a, b), tuple(label for label in (*a, *b) if label not in left))


def checked_axes(axes: Sequence[int], rank: int, name: str) -> list[int]:
    """As distinct numbers from 0."""
    for axis in axes:
        if not -rank <= axis < rank:
            raise ArgumentError(f"axes names the axis {axis} of {name}, which has {rank}")
    found = [axis % rank for axis in axes]
    if len(set(found)) < len(found):
        raise ArgumentError(f"axes names an axis of {name} twice, in {tuple(axes)}")
    return found


def bind(subscripts: Subscripts, shapes: Sequence[Sequence[int]]) -> Contraction:
    """Raises unless the operands' shapes fit the subscripts and each other."""
    if len(shapes) != len(subscripts.inputs):
        raise ArgumentError(
            f"'{subscripts}' is for {len(subscripts.inputs)} operands, but there are {len(shapes)}"
        )

    def described(place: int) -> str:
        return f"{operand_name(place)} ('{spelled(subscripts.inputs[place])}', shape {tuple(shapes[place])})"

    inputs, widest = [], 0
    for place, (labels, shape) in enumerate(zip(subscripts.inputs, shapes, strict=True)):
        if labels.count(ELLIPSIS) > 1:
            raise ArgumentError(f"{described(place)} has more than one ellipsis")
        unnamed = len(shape) - len(labels) + (ELLIPSIS in labels)
        if unnamed < 0 or (unnamed and ELLIPSIS not in labels):
            raise ArgumentError(
                f"{described(place)} has {len(shape)} axes, but {len(shape) - unnamed} labels"
            )
        inputs.append(_expanded(labels, unnamed))
        widest = max(widest, unnamed)

    sizes: dict[Label, int] = {}
    # The last operand that has each label, unless its length there is one.
    owners: dict[Label, int] = {}
    for place, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        own: dict[Label, int] = {}
        for label, size in zip(labels, shape, strict=True):
            if own.setdefault(label, size) != size:
                raise ArgumentError(
                    f"{_in_words(label)} takes a diagonal of {described(place)}, but has the lengths "
                    f"{own[label]} and {size} there"
                )
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ArgumentError(
                    f"{_in_words(label)} has length {sizes[label]} in {described(owners[label])}, but {size} "
                    f"in {described(place)}"
                )
            if size != 1:
                owners[label] = place
    return Contraction(
        tuple(
            tuple(None if size == 1 else label for label, size in zip(*each, strict=True))
            for each in zip(inputs, shapes, strict=True)
        ),
        tuple(label if label in sizes else None for label in _expanded(_output(subscripts, widest), widest)),
        sizes,
    )


def _expanded(labels: Labels, count: int) -> Labels:
    if ELLIPSIS not in labels:
        return labels
    at = labels.index(ELLIPSIS)
    return (*labels[:at], *(f"{ELLIPSIS}{number}" for number in range(count, 0, -1)), *labels[at + 1 :])


def _in_words(label: Label) -> str:
    if isinstance(label, int):
        return f"the label {label}"
    return f"axis -{label[3:]} of the ellipsis" if label.startswith(ELLIPSIS) else f"the letter {label!r}"


def _output(subscripts: Subscripts, unnamed: int) -> Labels:
    inputs, output = subscripts
    counts = Counter(label for labels in inputs for label in labels if label != ELLIPSIS)
    if output is None:
        return (ELLIPSIS, *sorted(label for label, count in counts.items() if count == 1))
    for label, count in Counter(output).items():
        words = "an ellipsis" if label == ELLIPSIS else _in_words(label)
        if count > 1:
            raise ArgumentError(f"the output of '{subscripts}' has {words} more than once")
        if label != ELLIPSIS and label not in counts:
            raise ArgumentError(f"the output of '{subscripts}' has {words}, which no operand has")
    if unnamed and ELLIPSIS not in output:
        raise ArgumentError(
            f"an ellipsis in '{subscripts}' stands for {unnamed} axes, so the output needs one"
        )
    return output


def check_optimize(optimize: Any) -> Optimize:
    """Takes what NumPy and `opt_einsum` do. None in the result stands for left to right."""
    if optimize is None or isinstance(optimize, bool):
        return "auto" if optimize else None, None
    if isinstance(optimize, str) or callable(optimize):
        return optimize, None
    try:
        steps = list(optimize)
        if len(steps) == 2 and isinstance(steps[0], str) and isinstance(steps[1], int | float):
            return steps[0], int(steps[1])
        steps = steps[1:] if steps[:1] == ["einsum_path"] else steps
        return tuple(tuple(map(operator.index, step)) for step in steps), None
    except (TypeError, ValueError, OverflowError):
        raise ArgumentTypeError(
            f"optimize must be a flag, a name such as 'greedy', or a list of pairs, not {optimize!r:.60}"
        ) from None


def stages(contraction: Contraction, optimize: Optimize, batch_invariant: bool = False) -> list[Stage]:
    """In the order of the path. Each keeps only the labels that something later needs."""
    tensors, output = [distinct(labels) for labels in contraction.inputs], distinct(contraction.output)
    uses = Counter(label for labels in (*tensors, output) for label in labels)
    found = []
    for sources in _pairs(_path(tensors, output, contraction.sizes, optimize, batch_invariant), len(tensors)):
        met = [label for place in sources for label in tensors[place]]
        uses.subtract(met)
        tensors.append(tuple(label for label in distinct(met) if uses[label]))
        uses.update(tensors[-1])
        found.append(Stage(sources, tensors[-1]))
    return [*found[:-1], Stage(found[-1].sources if found else (0,), output)]


def _path(
    tensors: Sequence[Labels], output: Labels, sizes: Mapping[Label, int], optimize: Optimize, is_fixed: bool
) -> Path:
    how, limit = optimize
    if isinstance(how, tuple):
        return how
    in_turn = (tuple(range(len(tensors))),)
    if how is None or (how == "auto" and len(tensors) <= 2):
        return in_turn
    from opt_einsum import paths

    try:
        search = paths.get_path_fn(how) if isinstance(how, str) else how
    except KeyError:
        raise ArgumentError(
            f"optimize={how!r} is not a method of opt_einsum, such as 'auto', 'greedy', 'dp' or 'optimal'"
        ) from None
    if is_fixed or len(tensors) <= 2:
        return in_turn
    # Unlike sets of letters, sets of numbers have the same order in every process.
    numbers = {label: number for number, label in enumerate(sizes)}
    *inputs, kept = (frozenset(map(numbers.__getitem__, labels)) for labels in (*tensors, output))
    return tuple(map(tuple, search(inputs, kept, {numbers[x]: int(sizes[x]) for x in sizes}, limit)))


def _pairs(path: Path, count: int) -> Iterator[tuple[int, int]]:
    """By places in a list that only grows. A step of more than two goes from left to right."""
    live, operands = list(range(count)), count
    for step in path:
        if not step or len(set(step)) < len(step) or not all(0 <= place < len(live) for place in step):
            raise ArgumentError(
                f"the step {step} of optimize does not name distinct ones of {len(live)} tensors"
            )
        total, *others = (live[place] for place in sorted(step))
        for other in others:
            yield total, other
            total, count = count, count + 1
        live = [*(x for place, x in enumerate(live) if place not in step), total]
    if len(live) > 1:
        raise ArgumentError(f"the path of optimize leaves {len(live)} of {operands} operands uncontracted")


class Typing(NamedTuple):
    """The types of a contraction. As in NumPy, no stage computes in less than all operands promote to."""

    # The two whose product has the result's default type.
    factors: tuple[DType, DType]
    # The least for intermediates: the result's, if that was asked for.
    wanted: DType | None

    @staticmethod
    def of(operands: Sequence[DType], wanted: DType | None) -> Typing:
        for place, dtype in enumerate(operands):
            try:
                resolve_types(dtype, dtype, {}, None)
            except ArgumentTypeError:
                raise ArgumentTypeError(
                    f"{operand_name(place)} is {dtype}, which products do not take"
                ) from None
        kinds = list(dict.fromkeys(operands))
        kinds = kinds if len(kinds) <= 2 else [functools.reduce(promote, kinds)]
        return Typing((kinds[0], kinds[-1]), wanted)

    def over(self, contraction: Contraction, order: Sequence[Stage], batch_invariant: bool) -> Typing:
        """With float32 intermediates for 16-bit operands, if tensor cores would gain nothing on them."""
        if batch_invariant or promote(*self.factors).itemsize != 2:
            return self
        tensors = [*map(distinct, contraction.inputs), *(stage.labels for stage in order)]
        for sources, kept in order:
            uses = Counter(label for labels in (kept, *(tensors[x] for x in sources)) for label in labels)
            # Labels that one tensor alone has are summed first, into an intermediate.
            reads_intermediate = max(sources) >= len(contraction.inputs) or 1 in uses.values()
            terms = math.prod(contraction.sizes[label] for label, count in uses.items() if count > 1)
            if reads_intermediate and terms > _FEW_TERMS:
                return self
        return self._replace(wanted=float32)

    def working(self, *sources: DType) -> DType:
        """What these are to be multiplied or summed in. Real ones stay real."""
        own, common = functools.reduce(promote, sources), promote(*self.factors)
        return promote(own, common if own.is_complex else real_part(common))

    def intermediate(self, *sources: DType) -> DType:
        """That of their product, but float32 for 16-bit ones if the result is wider than they are."""
        working = self.working(*sources)
        are_bytes = working is promote(*self.factors) and {x.itemsize for x in self.factors} == {1}
        types = resolve_types(*(self.factors if are_bytes else (working, working)), {}, None)
        is_wider = self.wanted is not None and self.wanted.itemsize > types.result.itemsize
        return types.accumulator if is_wider else types.result
