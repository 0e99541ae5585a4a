"""Decides which products of a list share a launch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gemmsmith.backends.lists.member import Member
from gemmsmith.backends.lists.recipe import ListRecipe
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.integers import ceildiv
from gemmsmith.dispatch import validation
from gemmsmith.products.listed import Listed
from gemmsmith.runtime.gpu import Gpu


class _Limits(NamedTuple):
    """From where on a product gains clearly more from a kernel of its own than that launch costs."""

    flops: float
    # A shared launch never cuts K, so one long sum can outlast all the others.
    k: int


_ALIGNED, _STRIDED, _PLAIN = _Limits(math.inf, 8192), _Limits(2 * 1024**3, 4096), _Limits(2 * 512**3, 2048)
# By how much a sum must exceed a multiprocessor's even share to be taken out.
_UNEVEN = 8

# Products by their places in the list.
_Members = dict[int, Member]


class Sharing(NamedTuple):
    # The products of each shared launch, by their places in the list, and its recipe.
    launches: list[tuple[list[int], ListRecipe]]
    # Why each of the others is an ordinary call.
    alone: dict[int, str]


def share(products: Sequence[Listed]) -> Sharing:
    home, gpu, is_forced = products[0].result.device, products[0].gpu, products[0].request.impl is not None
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
            alone[index] = (
                "the vendor is the default on this card until `gemmsmith selftest` has passed on it"
            )
        else:
            members[index] = member
    if gpu is None:
        return Sharing([], alone)
    # Under batch invariance a product's size must not choose its kernel.
    if not is_forced and not products[0].request.batch_invariant:
        alone = dict(sorted((alone | dict(_faster_alone(members, gpu))).items()))
        members = {index: member for index, member in members.items() if index not in alone}
    groups = [group for kind in _by_kind(members) for group in ([kind] if is_forced else _by_speed(kind))]
    return Sharing([launch for group in groups for launch in _launches(group, gpu)], alone)


def _faster_alone(members: _Members, gpu: Gpu) -> Iterator[tuple[int, str]]:
    even_share = sum(member.tile_depth for member in members.values()) / gpu.multiprocessors
    for index, member in members.items():
        limits = _ALIGNED if member.is_aligned else _unaligned_limits(member)
        if member.flops >= limits.flops:
            yield index, "it is large, and its types or strides would be slow in a shared launch"
        elif member.problem.k > max(limits.k, _UNEVEN * even_share):
            yield index, "its K is long enough to be worth cutting"


def _unaligned_limits(member: Member) -> _Limits:
    return _STRIDED if member.is_16_bit else _PLAIN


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
    """Much aligned work is not made to wait in the slower kernel that the rest would need."""
    layouts: dict[Hashable, _Members] = {}
    for index, member in members.items():
        if member.is_aligned and member.problem.k:
            layouts.setdefault(member.aligned_layout, {})[index] = member
    much = _unaligned_limits(next(iter(members.values()))).flops
    apart = [x for x in layouts.values() if sum(each.flops for each in x.values()) >= much]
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
