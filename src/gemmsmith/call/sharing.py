"""The products of a list, and which of them share a launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, TypeVar

from gemmsmith.arrays.library import Library
from gemmsmith.backends.tile.grouped.algorithms import GROUPED
from gemmsmith.backends.tile.grouped.members import Group, Member, reject_member
from gemmsmith.call.call import Call
from gemmsmith.call.describe import Frame, describe
from gemmsmith.call.prepared import Prepared
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, UnavailableError
from gemmsmith.core.view import View
from gemmsmith.dispatch import families, validation
from gemmsmith.dispatch.ranking import Pin, rank
from gemmsmith.planner.algorithm import Candidate
from gemmsmith.runtime.gpu import Gpu

_T = TypeVar("_T")
_R = TypeVar("_R")


@contextmanager
def naming(place: int) -> Iterator[None]:
    """Says in a refusal which product it is about."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"product {place}: {error}") from None


def for_each(function: Callable[[_T], _R], products: Sequence[_T]) -> list[_R]:
    """`map`, but a refusal says which product it is about."""
    results: list[_R] = []
    try:
        results.extend(map(function, products))
    except (ArgumentError, ArgumentTypeError):
        with naming(len(results)):
            raise
    return results


class Listed:
    """One checked product of a list. It is remembered, so that another list with it is quick to plan."""

    def __init__(self, call: Call, library: Library, gpu: Gpu | None) -> None:
        self.call, self.library, self.gpu = call.without_owners(), library, gpu
        described = describe(self.call, gpu)
        self.result, self.problem, self.frame = *described[:2], Frame(self.call, described, gpu)
        self._alone: dict[Library, Prepared] = {}

    def alone(self, library: Library) -> Prepared:
        """As an ordinary call, with a result of that library."""
        if library not in self._alone:
            self._alone[library] = Prepared(self.call, library, self.gpu)
        return self._alone[library]

    @cached_property
    def member(self) -> Member | str:
        """Its part in a shared launch, or why it can have none."""
        problem, impl, pin = self.problem, self.call.options.impl, self.call.pin
        if problem is None:
            return "its result is empty"
        if self.gpu is None:
            return "the CPU shares a call only among small NumPy blocks, and only with llvmlite"
        if impl not in (None, "tile"):
            return f"impl={impl!r} is forced"
        if pin is not None and not _is_grouped(pin):
            return f"{pin} is pinned"
        if self.frame.unconverted:
            return f"a scalar on the device must first be converted to {problem.scalar_type}"
        try:
            target = self.gpu.target
        except UnavailableError as error:
            return str(error)
        return reject_member(problem, target) or Member(problem, target)

    @cached_property
    def suits_vendor(self) -> bool:
        offers = families.offers("cublas", self.problem, self.gpu) if self.problem else ()
        return any(isinstance(offer, Candidate) for offer in offers)

    @cached_property
    def arrays(self) -> list[tuple[str, int, View]]:
        """Those that it touches: each one's name, its place among the terms, and its view."""
        if self.problem is None:
            return []
        views = self.call.without(*["c"] * self.problem.out_is_c).views
        return [(name, self.frame.names.index(name), x) for name, x in views.items() if 0 not in x.shape]


def _is_grouped(pin: Pin) -> bool:
    return any(pin.kernel in (each.name, f"{each.family} {each.name}") for each in GROUPED)


class _Limits(NamedTuple):
    """From where on a product gains clearly more from a kernel of its own than that launch costs."""

    flops: float
    # A shared launch never splits K, so one long sum can outlast all the others.
    k: int


_ALIGNED, _STRIDED, _SIMT = _Limits(math.inf, 8192), _Limits(2 * 1024**3, 4096), _Limits(2 * 512**3, 2048)
# By how much a sum must exceed an SM's even share to be taken out.
_UNEVEN = 8

# Products by their places in the list.
_Members = dict[int, Member]


class Sharing(NamedTuple):
    """How a list runs."""

    # The products that run together, by their places in the list, and their best candidate.
    groups: list[tuple[list[int], Candidate]]
    # Why each of the others is an ordinary call.
    alone: dict[int, str]


def share(products: Sequence[Listed]) -> Sharing:
    home, gpu, first = products[0].result.device, products[0].gpu, products[0].call
    is_forced = first.options.impl is not None or first.pin is not None
    is_allowed = is_forced or validation.is_trusted(gpu)
    alone: dict[int, str] = {}
    members: _Members = {}
    for index, product in enumerate(products):
        if product.result.device != home:
            raise ArgumentError(
                f"product {index}: it is on {product.result.device}, but the first is on {home}"
            )
        if isinstance(member := product.member, str):
            alone[index] = member
        elif not is_allowed and product.suits_vendor:
            alone[index] = "the vendor is the default on this GPU until `gemmsmith selftest` has passed on it"
        else:
            members[index] = member
    if gpu is None:
        return Sharing([], alone)
    # Under batch invariance a product's size must not choose its kernel.
    if not is_forced and not first.options.batch_invariant:
        alone = dict(sorted((alone | dict(_faster_alone(members, gpu))).items()))
        members = {index: member for index, member in members.items() if index not in alone}
    groups = [group for kind in _by_kind(members) for group in ([kind] if is_forced else _by_speed(kind))]
    ordered = [dict(sorted(group.items())) for group in groups if group]
    return Sharing([(list(x), rank(Group(x), gpu, "tile", first.pin).ranked[0]) for x in ordered], alone)


def _faster_alone(members: _Members, gpu: Gpu) -> Iterator[tuple[int, str]]:
    even_share = sum(member.tile_depth for member in members.values()) / gpu.multiprocessors
    for index, member in members.items():
        limits = _ALIGNED if member.is_aligned else _unaligned_limits(member)
        if member.flops >= limits.flops:
            yield index, "it is large, and its types or strides would be slow in a shared launch"
        elif member.problem.k > max(limits.k, _UNEVEN * even_share):
            yield index, "its K is long enough to be worth splitting"


def _unaligned_limits(member: Member) -> _Limits:
    return _STRIDED if member.is_16_bit or member.reason_not_to_split is None else _SIMT


def _by_kind(members: _Members) -> list[_Members]:
    """Each product joins the first group of its kind whose addends do not contradict its own."""
    kinds: dict[str, list[tuple[dict[str, object], _Members]]] = {}
    for index, member in members.items():
        groups, own = kinds.setdefault(member.kind, []), member.addends
        fitting = (group for group in groups if group[0] | own == own | group[0])
        if (group := next(fitting, None)) is None:
            groups.append(group := ({}, {}))
        group[0].update(own)
        group[1][index] = member
    return [group for groups in kinds.values() for _, group in groups]


def _by_speed(members: _Members) -> list[_Members]:
    """Much work that suits tensor cores is not made to wait in the slower kernel that the rest would need."""
    layouts: dict[Hashable, _Members] = {}
    for index, member in members.items():
        if member.is_aligned and member.problem.k:
            layouts.setdefault(member.aligned_layout, {})[index] = member
        elif member.reason_not_to_split is None:
            layouts.setdefault("split", {})[index] = member
    much = (_STRIDED if next(iter(members.values())).is_16_bit else _SIMT).flops
    apart = [x for x in layouts.values() if sum(each.flops for each in x.values()) >= much]
    rest = {index: member for index, member in members.items() if not any(index in x for x in apart)}
    # Empty sums can join any launch but that of slices.
    if apart and "split" not in layouts and not any(member.problem.k for member in rest.values()):
        return [apart[0] | rest, *apart[1:]]
    return [*apart, rest]
