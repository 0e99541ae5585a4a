"""A call as text, arrays and numbers, which is what the graphs of PyTorch and JAX can hold."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.call.call import Call, Options, arrays_of, is_number
from gemmsmith.call.conversion import Conversion
from gemmsmith.core import dtypes
from gemmsmith.core.formula import Formula, Output, Outputs, Step
from gemmsmith.core.quantization import Quantization
from gemmsmith.core.structure import Structure

_NUMBER_TYPES = {"int": int, "float": float, "complex": complex}


def encode(
    call: Call, dumps: Callable[[Any], str] = json.dumps, rulers: Mapping[str, Any] | None = None
) -> tuple[list[Any], list[Any], str]:
    """The arrays, the numbers and the recipe.

    A quantised factor whose rows are symbolic has a ruler: an empty array of that length, after the others.
    """
    rulers = {} if rulers is None else rulers
    numbers = {name: value for name, value in call.terms.items() if is_number(value)}
    fields = (
        call.kind,
        list(arrays_of(call)),
        # Graphs take 1 and 1.0 for the same number, but an integer product does not.
        [(name, _type_name(value)) for name, value in numbers.items()],
        [(name, *_marks_fields(marks, name in rulers)) for name, marks in call.marks.items()],
        tuple(call.options),
        formula_fields(call.function),
        _type_names(call.out_dtype),
    )
    values = list(numbers.values())
    if any(isinstance(x, float) for x in values):
        # `torch.export.save` takes no list of mixed types.
        values = [float(x) if isinstance(x, int) and abs(x) <= 2**53 else x for x in values]
    return [*arrays_of(call).values(), *rulers.values()], values, dumps(fields)


def decode(arrays: Sequence[Any], numbers: Sequence[Any], recipe: str) -> Call:
    """The call's `arrays` are in the order of those given."""
    call, names, types = _parsed(recipe)
    terms = dict(zip(names, arrays[: len(names)], strict=True))
    if rulers := arrays[len(names) :]:
        unsized = [name for name, x in call.marks.items() if x.quantization and x.quantization.rows is None]
        call = with_rows(call, {name: x.shape[0] for name, x in zip(unsized, rulers, strict=True)})
    terms.update({name: _NUMBER_TYPES[kind](x) for (name, kind), x in zip(types, numbers, strict=True)})
    return call.with_terms(terms)


def with_rows(call: Call, rows: Mapping[str, Any]) -> Call:
    """With those stored rows in its quantised factors."""
    changed = {
        name: marks._replace(quantization=marks.quantization._replace(rows=rows[name]))
        for name, marks in call.marks.items()
        if name in rows and marks.quantization
    }
    return call._replace(marks={**call.marks, **changed})


def _type_names(dtype: Any) -> Any:
    if isinstance(dtype, dtypes.DType):
        return dtype.name
    return None if dtype is None else [_type_names(each) for each in dtype]


def _types_from(names: Any) -> Any:
    return tuple(map(_types_from, names)) if isinstance(names, list) else names and dtypes.named(names)


def formula_fields(function: Formula | Outputs | None) -> Any:
    """Plain values, which JSON can hold."""
    if isinstance(function, Outputs):
        parts = [(formula_fields(x.function), x.reduction, x.axis) for x in function.parts]
        return {
            "inputs": function.inputs,
            "outputs": parts,
            "flags": (function.may_round, function.is_softmax, function.has_halves),
            "beside": formula_fields(function.beside),
        }
    return (
        None if function is None else (function.inputs, [tuple(s) for s in function.steps], function.result)
    )


def formula_from(fields: Any) -> Any:
    if fields is None:
        return None
    if isinstance(fields, dict):
        parts = tuple(Output(formula_from(x), *rest) for x, *rest in fields["outputs"])
        outputs = Outputs(fields["inputs"], parts, True, *fields.get("flags", ()))
        return outputs._replace(beside=formula_from(fields.get("beside")))
    inputs, steps, result = fields
    return Formula(inputs, tuple(Step(op, tuple(operands), x) for op, operands, x in steps), result)


def _type_name(number: complex) -> str:
    return "int" if isinstance(number, int) else "float" if isinstance(number, float) else "complex"


def _marks_fields(marks: Marks, omits_rows: bool) -> tuple[Any, ...]:
    structure, *flags, matrix = marks
    stored = None if structure is None else (structure.kind, structure.uplo, structure.unit)
    return (stored, *flags) if matrix is None else (stored, *flags, _matrix_fields(matrix, omits_rows))


def _marks_from(
    structure: Any, transposed: bool, conjugated: bool, mirrors_a: bool, matrix: Any = None
) -> Marks:
    return Marks(
        structure and Structure(*structure),
        transposed,
        conjugated,
        mirrors_a,
        matrix and _matrix_from(matrix),
    )


def _matrix_fields(matrix: Any, omits_rows: bool) -> list[Any]:
    format, rows, *others = [field.name if isinstance(field, dtypes.DType) else field for field in matrix]
    return [format, None if omits_rows else rows, *others]


def _matrix_from(fields: Any) -> Quantization:
    matrix = Quantization(*fields)
    return matrix._replace(scale_type=dtypes.named(fields[5]), dtype=dtypes.named(fields[6]))


def encode_conversion(conversion: Conversion, dumps: Callable[[Any], str] = json.dumps) -> str:
    """What is to be quantised tells its own rows."""
    matrix, dtype = conversion
    return dumps((_matrix_fields(matrix, dtype is None), None if dtype is None else dtype.name))


def decode_conversion(recipe: str, shape: Sequence[Any]) -> Conversion:
    matrix, dtype = conversion = _parsed_conversion(recipe)
    return Conversion(matrix._replace(rows=shape[-2])) if dtype is None else conversion


@functools.lru_cache(maxsize=1024)
def _parsed_conversion(recipe: str) -> Conversion:
    matrix, dtype = json.loads(recipe)
    return Conversion(_matrix_from(matrix), dtype and dtypes.named(dtype))


@functools.lru_cache(maxsize=1024)
def _parsed(recipe: str) -> tuple[Call, list[str], list[tuple[str, str]]]:
    kind, names, types, marks, options, function, out_dtype = json.loads(recipe)
    marks = {name: _marks_from(*fields) for name, *fields in marks}
    return (
        Call(kind, {}, marks, Options(*options), formula_from(function), _types_from(out_dtype)),
        names,
        types,
    )
