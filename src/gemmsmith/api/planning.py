"""`gs.explain`, `gs.plan`, `gs.precompile` and `gs.tune`: what can be done with a product short of a run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from gemmsmith.api import contractions, layer_plans, layers
from gemmsmith.api.array import parse_device
from gemmsmith.api.lists import grouped_matmul
from gemmsmith.api.plans import GramPlan, GroupedPlan, Plan, RaggedPlan
from gemmsmith.api.products import matmul, ragged_matmul, ragged_outer
from gemmsmith.api.structured import adjoint, gram
from gemmsmith.arrays.storage import OWN
from gemmsmith.arrays.wrappers import leaving_unread
from gemmsmith.call.adopt import Adopted, adopt_detached
from gemmsmith.call.call import Call, check_options, parse_call, split_list
from gemmsmith.call.describe import describe
from gemmsmith.call.grouped import listed, parse_list
from gemmsmith.call.offload import Offload
from gemmsmith.call.output_plans import PlannedOutputs
from gemmsmith.call.outputs import has_outputs, separated, with_outs
from gemmsmith.call.precompile import build_for_rows, check_rows, product_at_rows
from gemmsmith.call.sharing import for_each, share
from gemmsmith.call.small_blocks import adopted_as_blocks
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, Error
from gemmsmith.core.problem import Problem
from gemmsmith.dispatch import explanation
from gemmsmith.dispatch.explanation import Explanation
from gemmsmith.dispatch.ranking import Pin, check_pin
from gemmsmith.dispatch.tuning import progress, store
from gemmsmith.planner.steps import GroupedLaunch
from gemmsmith.runtime import streams
from gemmsmith.runtime.gpu import gpu_for

_Result = TypeVar("_Result")
_CONTRACTIONS = (contractions.einsum, contractions.tensordot)


class _Subject(NamedTuple):
    """A call of a product that has been adopted, and is not going to run."""

    plan_class: Callable[[list[Adopted], dict[str, Any], Pin | None], Any]
    # One, unless it is a list.
    products: list[Adopted]
    options: dict[str, Any]
    pin: Pin | None = None

    @property
    def is_list(self) -> bool:
        return self.plan_class is GroupedPlan

    @property
    def offload(self) -> Offload | None:
        return Offload(self.products[0].call, self.options["device"]) if "device" in self.options else None

    @property
    def running(self) -> list[Adopted]:
        """Its products, or with a `device` the one that stands for those of its panels."""
        if (offload := self.offload) is None or offload.is_empty:
            return self.products
        return [Adopted(offload.first_part(), self.products[0].stand_ins, OWN, offload.gpu)]

    def pinned(self, pin: Pin | None) -> _Subject:
        return self._replace(
            products=[x._replace(call=x.call._replace(pin=pin)) for x in self.products], pin=pin
        )

    def plan(self) -> Any:
        return self.plan_class(self.products, self.options, self.pin)


def _adopted(kind: str, *operands: Any, **options: Any) -> Adopted:
    call = parse_call(kind, *operands, **{**options, "takes_outputs": True})
    return adopt_detached(with_outs(*separated(call)) if has_outputs(call) else call)


def _matmul(verb: str, /, a: Any, b: Any, c: Any = None, **options: Any) -> _Subject:
    device = options.pop("device", None)
    check_options(verb, options)
    adopted = _adopted("matmul", a, b, c, **options)
    if device is not None and (device := parse_device(device)) != adopted.call.terms["a"].device:
        options["device"] = device
    return _Subject(Plan, [adopted], options)


def _gram(verb: str, /, a: Any, c: Any = None, **options: Any) -> _Subject:
    return _matmul(verb, a, adjoint(a), c, **options)._replace(plan_class=GramPlan)


def _ragged_matmul(verb: str, /, x: Any, w: Any, ends: Any, **options: Any) -> _Subject:
    check_options(verb, options)
    return _Subject(RaggedPlan, [_adopted("ragged_matmul", x, w, ends=ends, **options)], options)


def _ragged_outer(verb: str, /, x: Any, y: Any, ends: Any, **options: Any) -> _Subject:
    check_options(verb, options)
    return _Subject(RaggedPlan, [_adopted("ragged_outer", x, y, ends=ends, **options)], options)


def _grouped(verb: str, /, a_list: Any, b_list: Any, c_list: Any = None, **options: Any) -> _Subject:
    calls = parse_list(split_list(a_list, b_list, c_list, options))
    return _Subject(GroupedPlan, for_each(adopt_detached, calls), options)


# Each takes the name of the public function, for its messages, and then the product's own arguments.
_SUBJECTS: dict[Callable[..., Any], Callable[..., _Subject]] = {
    matmul: _matmul,
    gram: _gram,
    ragged_matmul: _ragged_matmul,
    ragged_outer: _ragged_outer,
    grouped_matmul: _grouped,
}


@dataclass(frozen=True, repr=False)
class GroupedExplanation(Explanation):
    """`impl` is "tile" if any products share a launch on a GPU, and otherwise that of the first."""

    # The products of each shared launch, by their places in the list, and how it works.
    launches: tuple[tuple[tuple[int, ...], str], ...] = ()
    # Each of the others, why it runs on its own, and how.
    alone: tuple[tuple[int, str, Explanation], ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"product{'s' * (len(places) > 1)} {', '.join(map(str, places))}: one launch, {how}"
            for places, how in self.launches
        ]
        for index, reason, own in self.alone:
            lines += [f"product {index}: on its own, since {reason}"]
            lines += [f"  {line}" for line in str(own).splitlines()]
        return "\n".join(lines) or "the list is empty, so nothing runs"


def _taken_pin(options: dict[str, Any]) -> Pin | None:
    return check_pin(options.pop("kernel", None), options.pop("knobs", None))


def _starts_with(arguments: tuple[Any, ...], functions: Iterable[object]) -> bool:
    return bool(arguments) and any(arguments[0] is function for function in functions)


def _layer_call(layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
    if _taken_pin(options) is not None:
        raise ArgumentError(f"gs.{layer.__name__} has several products, so it takes neither kernel nor knobs")
    return layers.parse_layer(layer, arguments, options)


def _subject(verb: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> _Subject:
    """From a product and its arguments, or those of `matmul` alone."""
    product, *operands = arguments if arguments and callable(arguments[0]) else (matmul, *arguments)
    about = next((about for known, about in _SUBJECTS.items() if known is product), None)
    if about is None:
        raise ArgumentTypeError(
            f"gs.{verb} takes an array or a product such as gs.matmul first, not {product!r}"
        )
    try:
        inspect.signature(about).bind(verb, *operands, **options)
    except TypeError as error:
        raise ArgumentTypeError(f"gs.{verb} of {product.__name__}: {error}") from None
    pin = None if verb == "tune" else _taken_pin(options)
    # A plan keeps its numbers.
    with leaving_unread(scalars=verb == "explain"):
        return about(verb, *operands, **options).pinned(pin)


def _of_contraction(verb: str, product: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    pin = None if verb == "tune" else _taken_pin(options)
    subject = contractions.Subject(product, arguments, options, pin)
    if verb == "explain":
        return contractions.explained(subject)
    if verb == "tune":
        for problem in dict.fromkeys(problem for way in subject.planned().ways for problem in way.problems):
            _measure(subject.adopted, problem)
    return contractions.ContractionPlan(subject)


def _of_layer(verb: str, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    given = _layer_call(layer, arguments, options)
    call = layer_plans.outlined(given)
    if verb == "explain":
        return layer_plans.explained(call, _explained)
    for product in layer_plans.products(call) if verb == "tune" else ():
        for problem in dict.fromkeys(_problems(product)[0]):
            _measure(product, problem)
    return layer_plans.LayerPlan(call, given.stream)


def _of_any_product(verb: Callable[[_Subject], _Result]) -> Callable[..., _Result]:
    """Makes the public function of a verb."""

    @functools.wraps(verb)
    def function(*arguments: Any, **options: Any) -> Any:
        if _starts_with(arguments, _CONTRACTIONS):
            return _of_contraction(verb.__name__, arguments[0], arguments[1:], options)
        if _starts_with(arguments, layers.LAYERS):
            return _of_layer(verb.__name__, arguments[0], arguments[1:], options)
        return verb(_subject(verb.__name__, arguments, options))

    # What `help` and `inspect.signature` show.
    usual = inspect.signature(functools.partial(_matmul, verb.__name__))
    vars(function)["__signature__"] = usual.replace(return_annotation=verb.__annotations__["return"])
    return function


@_of_any_product
def explain(call: _Subject) -> Explanation:
    """Says how `matmul` would serve these arguments, and why, without compiling or running anything.

    Another product may come first, as in `explain(gs.gram, a)`. It takes `kernel` and `knobs` as `plan` does.
    """
    found = _explained_list(call.products, call.options) if call.is_list else _explained(*call.running)
    return found if call.offload is None else replace(found, tuning=(str(call.offload), *found.tuning))


@_of_any_product
def plan(call: _Subject) -> Any:
    """Prepares `matmul(a, b, c, ...)` without running it. A plan keeps no matrix alive.

    Another product may come first, as in `plan(gs.ragged_matmul, x, w, ends)`. `kernel` pins a candidate by
    the name that `explain` gives it, and `knobs` some of its knobs.
    """
    return call.plan()


@_of_any_product
def tune(call: _Subject) -> Any:
    """Measures every way to compute `matmul(a, b, c, ...)`, stores the fastest, and returns its plan.

    The arrays only describe the problem: they are neither read nor written. Later calls with the same or a
    nearly equal description use the winner, in this process and in new ones. Another product may come first.
    """
    products = call.running
    if call.is_list and products:
        # One of each kind among those that run on their own.
        checked = listed(products)
        products = list({checked[place].problem: products[place] for place in share(checked).alone}.values())
    for each in products:
        for problem in _problems(each)[0]:
            _measure(each, problem)
    return call.plan()


def precompile(*arguments: Any, rows: Iterable[int] = range(1, 8193), **options: Any) -> int:
    """Builds and loads every kernel that `matmul(a, b, c, ...)` needs at these numbers of rows in `a`.

    The arrays only describe the call, and may have any number of rows. A GPU's kernels compile in parallel
    processes, and their number is returned. A ragged product or a layer may come first, and the rows are then
    those of `x`. It takes `kernel` and `knobs` as `plan` does.
    """
    counts = check_rows(rows)
    if _starts_with(arguments, _CONTRACTIONS):
        raise ArgumentError("a contraction has no rows for gs.precompile to vary: gs.plan builds its kernels")
    if _starts_with(arguments, layers.LAYERS):
        layer = layer_plans.outlined(_layer_call(arguments[0], arguments[1:], options))
        parts_at, gpu = layer_plans.at_rows(layer), gpu_for(layer.terms["x"].device)
    else:
        call = _subject("precompile", arguments, options)
        if "device" in call.options:
            raise ArgumentError("gs.precompile takes no device: gs.plan builds the kernels of such a call")
        if call.is_list:
            raise ArgumentError("gs.precompile varies the rows of one product, and takes no list")
        parts_at, gpu = product_at_rows(call.products[0]), call.products[0].gpu
    with progress.on_terminal("gs.precompile") as show:
        return build_for_rows(parts_at, gpu, counts, show)


def _explained(product: Adopted) -> Explanation:
    call, gpu = product.call, product.gpu
    (problems, notes), mode, impl = _problems(product), call.options.precision, call.options.impl
    if not problems:
        return Explanation(impl or ("blas" if gpu is None else "tile"), precision=mode)
    found = explanation.explain(problems[0], gpu, impl, call.pin)
    return replace(found, precision=mode, tuning=(*notes, *found.tuning))


def _problems(product: Adopted) -> tuple[list[Problem], list[str]]:
    """Its own, or for several outputs those of its panels, with a line on how they are used."""
    call, gpu = product.call, product.gpu
    if has_outputs(call):
        planned = PlannedOutputs(call, gpu)
        return planned.products, [f"for each panel of the outputs: {planned.plan}"]
    problem = describe(call, gpu).problem
    return [] if problem is None else [problem], []


def _explained_list(products: list[Adopted], options: dict[str, Any]) -> Explanation:
    if not products:
        return GroupedExplanation("blas")
    groups, alone = share(listed(products))
    launches = []
    if blocks := adopted_as_blocks(products, options):
        launches.append((blocks.small_places, "generated code for small blocks of any size"))
        alone = dict.fromkeys(sorted(alone.keys() - blocks.small_places), "it is not a small block")
    others = tuple((place, reason, _explained(products[place])) for place, reason in alone.items())
    for _, candidate in groups:
        copies = dict.fromkeys(copy for step in candidate.plan.steps for copy in step.copies)
        for step in candidate.plan.steps:
            if isinstance(step.operation, GroupedLaunch) and not step.copies:
                launches.append(
                    (step.operation.places, "; ".join([step.note, *copies]) + f" ({candidate.name})")
                )
    return GroupedExplanation(
        "tile" if groups else "blas" if blocks else others[0][2].impl,
        precision=products[0].call.options.precision,
        arithmetic=next((x.arithmetic for _, x in groups if x.arithmetic != "native"), "native"),
        launches=tuple(launches),
        alone=others,
    )


def _measure(product: Adopted, problem: Problem) -> None:
    """Races the candidates and stores the winner."""
    # The tuner is slow to import.
    from gemmsmith.dispatch.tuning.search import search

    call, _, library, gpu = product
    if problem.device.kind == "cuda":
        stream = library.current_stream(problem.device) if call.stream is None else call.stream
        if streams.is_capturing(problem.device, stream):
            raise ArgumentError("gs.tune waits for the GPU, which a graph capture forbids: tune before it")
    with progress.on_terminal(str(problem)) as show:
        found = search(problem, gpu, show, impl=call.options.impl)
    if not found.records:
        first = found.outcomes[0]
        raise Error(f"no candidate for {problem} passed its check. The first was {first}: {first.fault}")
    store.add(found.records)
