"""Decides which products of a list share a launch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gemmsmith.backends.lists.member import Member, refusal
from gemmsmith.backends.lists.recipe import ListRecipe
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import View
from gemmsmith.dispatch import validation
from gemmsmith.products.request import Description, Request
from gemmsmith.runtime.gpu import Gpu

# From this much work on, a faster kernel gains clearly more than its launch costs.
_ENOUGH_FLOPS = 2 * 1024**3

# Products by their places in the list.
_Members = dict[int, Member]


class Sharing(NamedTuple):
    # The products of each shared launch, by their places in the list, and its recipe.
    launches: list[tuple[list[int], ListRecipe]]
    # Why each of the others is an ordinary call.
    alone: dict[int, str]


def share(requests: Sequence[Request], descriptions: Sequence[Description], gpu: Gpu | None) -> Sharing:
    alone: dict[int, str] = {}
    members: _Members = {}
    is_trusted, is_forced = validation.is_trusted(gpu), requests[0].impl is not None
    for index, (request, described) in enumerate(zip(requests, descriptions, strict=True)):
        if (problem := described.problem) is None:
            alone[index] = "its result is empty"
        elif gpu is None:
            alone[index] = "the CPU has no launches to save"
        elif reason := _obstacle(request, described, problem, is_trusted):
            alone[index] = reason
        elif (
            (member := Member(problem, gpu.target)).is_aligned or is_forced or not _is_worth_leaving(problem)
        ):
            members[index] = member
        else:
            alone[index] = "it is large, and its types or strides would be slow in a shared launch"
    if gpu is None:
        return Sharing([], alone)
    groups = [group for kind in _by_kind(members) for group in ([kind] if is_forced else _by_speed(kind))]
    return Sharing([launch for group in groups for launch in _launches(group, gpu)], alone)


def _is_worth_leaving(problem: Problem) -> bool:
    """Under batch invariance a product's size must not choose its kernel."""
    return problem.flops >= _ENOUGH_FLOPS and not problem.batch_invariant


def _obstacle(request: Request, described: Description, problem: Problem, is_trusted: bool) -> str | None:
    if request.impl not in (None, "tile"):
        return f"impl={request.impl!r} is forced"
    if request.impl is None and not is_trusted:
        return "the vendor is the default on this card until `gemmsmith selftest` has passed on it"
    for scalar, negated in ((request.alpha, described.alpha_negated), (request.beta, described.beta_negated)):
        if isinstance(scalar, View):
            is_lazy = negated or scalar.negated or scalar.conjugated or described.result.conjugated
            if is_lazy or scalar.dtype is not problem.scalar_type:
                return f"a scalar on the device must first be converted to {problem.scalar_type}"
    return refusal(problem)


def _by_kind(members: _Members) -> list[_Members]:
    """Each product joins the first group of its kind whose addends do not contradict its own."""
    kinds: dict[Hashable, list[tuple[dict[str, Hashable], _Members]]] = {}
    for index, member in members.items():
        groups, own = kinds.setdefault(member.kind, []), member.addends
        fitting = (group for group in groups if group[0] | own == own | group[0])
        if (group := next(fitting, None)) is None:
            groups.append(group := ({}, {}))
        group[0].update(own)
        group[1][index] = member
    return [group for groups in kinds.values() for _, group in groups]


def _by_speed(members: _Members) -> list[_Members]:
    """Much aligned work is not made to wait in the slower kernel that the rest would need."""
    layouts: dict[Hashable, _Members] = {}
    for index, member in members.items():
        if member.is_aligned and member.problem.k:
            layouts.setdefault(member.aligned_layout, {})[index] = member
    apart = [x for x in layouts.values() if sum(each.problem.flops for each in x.values()) >= _ENOUGH_FLOPS]
    rest = {index: member for index, member in members.items() if not any(index in x for x in apart)}
    if apart and not any(member.problem.k for member in rest.values()):
        return [apart[0] | rest, *apart[1:]]
    return [*apart, rest]


def _launches(members: _Members, gpu: Gpu) -> Iterator[tuple[list[int], ListRecipe]]:
    """One, unless the list is too long for the parameters of a launch. Then it is cut evenly."""
    places, recipe = sorted(members), ListRecipe([members[index] for index in sorted(members)], gpu)
    count = ceildiv(len(places), recipe.config.capacity)
    if count == 1:
        yield places, recipe
        return
    length = ceildiv(len(places), count)
    for first in range(0, len(places), length):
        yield from _launches({index: members[index] for index in places[first : first + length]}, gpu)
