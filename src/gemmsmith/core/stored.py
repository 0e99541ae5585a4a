"""Migrates the problems in pickled explanations of the first release, which had a field for each role."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

_DENSE_FIELDS = 21


class Fields:
    """Stands in for a class that is gone."""

    def __setstate__(self, fields: list[Any]) -> None:
        self.fields = fields


def problem_state(old: list[Any], operand: Any) -> list[Any]:
    """Today's fields of a `Problem`, dense or ragged. `operand` is the class."""
    batch, scalar, (scales, extras, *others) = old[1], old[11], old[16:_DENSE_FIELDS]
    roles = zip(("a", "b", "c", "out"), old[5:9], strict=True)
    *inputs, out = (replace(x, name=role, role=role) for role, x in roles if x)
    for name, side, span, x, negated in (each.fields for each in scales):
        inputs.append(replace(x, name=name, role=f"{side}_scales", span=span, negated=negated))
    number = operand(scalar, (0,) * len(batch), 0, 0, is_number=True)
    for name, role, x, negated in (each.fields for each in extras):
        inputs.append(replace(x or number, name=name, role=role, negated=negated))
    axis, dtype, stride, origin = old[_DENSE_FIELDS:] or (None, None, 0, 0)
    if dtype:
        inputs.append(operand(dtype, (stride,), 0, 0, dtype.itemsize, name="ends", role="ends"))
    return [*old[:5], tuple(inputs), (out,), *old[9:16], *others, axis, origin]
