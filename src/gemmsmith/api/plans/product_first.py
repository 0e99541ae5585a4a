"""Lets `gs.explain`, `gs.plan` and `gs.tune` take the product that they are about before its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import gemmsmith
from gemmsmith.core.errors import ArgumentTypeError

_Result = TypeVar("_Result")


def product_first(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function(gs.matmul, a, b)` means `function(a, b)`."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> _Result:
        if arguments and callable(arguments[0]):
            result: _Result = _about(arguments[0], function)(*arguments[1:], **options)
            return result
        return function(*arguments, **options)

    return wrapper


def _about(product: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    if product is gemmsmith.matmul:
        return function
    if product is gemmsmith.gram:
        from gemmsmith.api.calls.structured import about_gram

        return functools.partial(about_gram, function)
    if product is gemmsmith.ragged_matmul or product is gemmsmith.ragged_outer:
        from gemmsmith.api.calls.ragged import about_ragged

        return functools.partial(about_ragged, function.__name__, product)
    if product is gemmsmith.grouped_matmul:
        from gemmsmith.api.plans.grouped import about_grouped

        return functools.partial(about_grouped, function.__name__)
    raise ArgumentTypeError(
        f"gs.{function.__name__} takes an array or a product such as gs.matmul first, not {product!r}"
    )
