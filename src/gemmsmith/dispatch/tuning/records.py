"""Tuning records and their text: one JSON object a line, each with its own format number."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from gemmsmith.core.choices import Family
from gemmsmith.dispatch.tuning.keys import Key

if TYPE_CHECKING:
    from gemmsmith.planner.algorithm import Knobs

FORMAT = 1

_FAMILIES = get_args(Family)
_NEWER = "which needs a newer gemmsmith"


class Record(NamedTuple):
    device: Key
    problem: Key
    # The only family that raced, or None if all did.
    impl: Family | None
    family: Family
    name: str
    knobs: Knobs
    # None from the simulator, which keeps no time.
    microseconds: float | None
    # Of the package that measured it.
    version: str

    @property
    def sizes(self) -> tuple[int, ...]:
        problem = self.problem
        return (*problem["batch"], problem["m"], problem["n"], problem["k"])

    @property
    def question(self) -> str:
        """What it answers. A later record for the same question replaces it."""
        return json.dumps((self.device, self.problem, self.impl), sort_keys=True)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self._asdict(), "knobs": dict(self.knobs)}


class Contents(NamedTuple):
    """What a file holds. Where two records answer the same question, the later one counts."""

    records: tuple[Record, ...] = ()
    # For each line that was skipped, its number and why.
    skipped: tuple[str, ...] = ()

    @property
    def newer(self) -> int:
        """How many of those are records that only a later version reads."""
        return sum(line.endswith(_NEWER) for line in self.skipped)


def serialise(records: Iterable[Record]) -> bytes:
    return "".join(json.dumps(record.to_json()) + "\n" for record in records).encode()


def parse(text: bytes) -> Contents:
    """Takes any bytes. A bad line costs only itself."""
    records, skipped = [], []
    for number, line in enumerate(text.split(b"\n"), 1):
        if line.strip():
            parsed = _parse_line(line)
            if isinstance(parsed, Record):
                records.append(parsed)
            else:
                skipped.append(f"line {number} {parsed}")
    return Contents(tuple(records), tuple(skipped))


def in_force(records: Iterable[Record]) -> list[Record]:
    """Those that no later record replaces, in their order."""
    latest: dict[str, Record] = {}
    for record in records:
        latest.pop(asked := record.question, None)
        latest[asked] = record
    return list(latest.values())


def _parse_line(line: bytes) -> Record | str:
    try:
        # Given bytes, `json` would guess an encoding for each line.
        fields = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return "is damaged: it is not JSON"
    number = fields.get("format") if isinstance(fields, dict) else None
    if type(number) is not int or number < 1:
        return "is damaged: it has no format number"
    if number > FORMAT:
        return f"has format {number}, {_NEWER}"
    for name, is_valid in _FIELDS.items():
        if name not in fields or not is_valid(fields[name]):
            return f'is damaged: its "{name}" is missing or malformed'
    record = Record(**{name: fields[name] for name in _FIELDS})
    if record.impl not in (None, record.family):
        return 'is damaged: its "family" is not its "impl"'
    return record


def _are_integers(values: Any, least: int = -(2**63)) -> bool:
    return isinstance(values, list) and all(type(value) is int and least <= value < 2**63 for value in values)


def _is_operand(operand: Any, batch_axes: int) -> bool:
    return (
        isinstance(operand, dict)
        and isinstance(operand.get("dtype"), str)
        and _are_integers([operand.get("row_stride"), operand.get("column_stride")])
        and _are_integers(operand.get("batch_strides"))
        and len(operand["batch_strides"]) == batch_axes
    )


def _is_problem(problem: Any) -> bool:
    """Other fields may be anything: a problem with one that this version lacks matches no call."""
    return (
        isinstance(problem, dict)
        and _are_integers(problem.get("batch"), least=1)
        and _are_integers([problem.get(size) for size in "mnk"], least=0)
        and all(_is_operand(problem.get(name), len(problem["batch"])) for name in ("a", "b", "out"))
        and (problem.get("c") is None or _is_operand(problem["c"], len(problem["batch"])))
        and all(
            _are_inputs(problem.get(name, []), len(problem["batch"])) for name in ("block_scales", "extras")
        )
    )


def _are_inputs(inputs: Any, batch_axes: int) -> bool:
    return isinstance(inputs, list) and all(
        isinstance(each, dict)
        and "operand" in each
        and (each["operand"] is None or _is_operand(each["operand"], batch_axes))
        for each in inputs
    )


_FIELDS: dict[str, Callable[[Any], bool]] = {
    "device": lambda value: isinstance(value, dict) and isinstance(value.get("name"), str),
    "problem": _is_problem,
    "impl": lambda value: value is None or value in _FAMILIES,
    "family": lambda value: value in _FAMILIES,
    "name": lambda value: isinstance(value, str),
    "knobs": lambda value: isinstance(value, dict),
    "microseconds": lambda value: value is None or (type(value) in (int, float) and 0 <= value < 2**63),
    "version": lambda value: isinstance(value, str),
}
