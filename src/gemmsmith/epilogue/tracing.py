"""The tracer that turns an epilogue, as a user gives it, into a formula."""

from __future__ import annotations

import inspect
import linecache
import re
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, EpilogueError
from gemmsmith.core.formula import Formula, Output, Outputs
from gemmsmith.core.location import Location
from gemmsmith.epilogue import ops
from gemmsmith.epilogue.values import Recording, Reduced, UntraceableError

# What other libraries call our functions.
_SYNONYMS = {
    **{name: name for name in ops.__all__},
    **dict.fromkeys(("max", "fmax"), "maximum"),
    **dict.fromkeys(("min", "fmin"), "minimum"),
    **dict.fromkeys(("fabs", "absolute"), "abs"),
    "clamp": "clip",
    "expit": "sigmoid",
    "swish": "silu",
    "conjugate": "conj",
}

_ONE_OUTPUT = "the function returns a tuple or a reduction, but this call is about one matrix"


class SeveralOutputsError(ArgumentError):
    """`gs.grouped_matmul` catches it, and runs its products one by one."""


def record(function: Callable[..., Any], recording: Recording) -> Any:
    """A `Formula`, or `Outputs` if the function returns a tuple or a reduction."""
    returned = function(*recording.stand_ins())
    if not isinstance(returned, (tuple, Reduced)):
        result = recording.number_of(returned)
        return Formula(recording.inputs, tuple(recording.steps), result)
    given = returned if isinstance(returned, tuple) else (returned,)
    if not given:
        raise UntraceableError("it returns an empty tuple", "return at least one value")
    results = [recording.number_of(x.value if isinstance(x, Reduced) else x) for x in given]
    steps, parts = tuple(recording.steps), []
    for place, x in enumerate(given):
        formula = Formula(recording.inputs, steps, results[place])
        parts.append(Output(formula, x.reduction, x.axis) if isinstance(x, Reduced) else Output(formula))
    return Outputs(recording.inputs, tuple(parts), isinstance(returned, tuple))


ACTIVATIONS: dict[str, Formula] = {
    name: record(getattr(ops, name), Recording(1)) for name in ("relu", "gelu", "gelu_tanh", "silu")
}


def trace(epilogue: Any, arguments: int, values: Sequence[Any] = (), takes_outputs: bool = False) -> Formula:
    """The formula of the sum and that many more arguments. The last are like `values`, the others floats.

    A function is run at every call. That takes microseconds, and nothing that it reads can then go stale.
    A caller that `takes_outputs` may get `Outputs` instead, as `call.outputs` describes.
    """
    if type(epilogue) is Formula:
        return epilogue
    if isinstance(epilogue, Outputs):
        raise SeveralOutputsError(_ONE_OUTPUT)
    if isinstance(epilogue, str):
        if epilogue not in ACTIVATIONS:
            names = ", ".join(map(repr, ACTIVATIONS))
            raise ArgumentError(f"epilogue must be a function or one of {names}, not {epilogue!r}")
        if arguments:
            raise ArgumentError(f"epilogue={epilogue!r} takes no epilogue_args, but there are {arguments}")
        return ACTIVATIONS[epilogue]
    if not callable(epilogue):
        raise ArgumentTypeError(f"epilogue must be a function or a name, not {type(epilogue).__name__}")
    try:
        traced: Formula = record(epilogue, Recording(1 + arguments, values))
    except Exception as error:
        raise _explained(error, epilogue, arguments) from error
    if not takes_outputs and type(traced) is not Formula:
        raise SeveralOutputsError(_ONE_OUTPUT)
    return traced


def _explained(error: Exception, function: Callable[..., Any], arguments: int) -> EpilogueError:
    location = _culprit(error, function)
    if not _accepts(function, 1 + arguments):
        cause = f"the epilogue cannot be called with the sum and {arguments} of epilogue_args: {error}"
        return EpilogueError(cause, location)
    cause, *remedies = error.args if isinstance(error, UntraceableError) else (repr(error),)
    line = linecache.getline(location.file, location.line) if location else ""
    called = [name for name in re.findall(r"(?<!ops\.)\b(\w+)\(", line) if name in _SYNONYMS]
    # A builtin such as max() or a library's function says so only through the operation that it tries.
    named = [*called, *re.findall(r"ufunc '(\w+)'", cause), getattr(function, "__name__", "")]
    remedies += [f"use `gs.ops.{_SYNONYMS[name]}`" for name in dict.fromkeys(named) if name in _SYNONYMS]
    remedy = "; or ".join(remedies) or f"use operators and `gs.ops`: {', '.join(ops.__all__)}"
    return EpilogueError(f"the epilogue cannot be traced: {cause}", location, remedy=remedy)


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        # Some built-in functions have no signature.
        pass
    return True


def _culprit(error: Exception, function: Callable[..., Any]) -> Location | None:
    """The innermost of the user's lines: not ours, and if there is a choice, not another library's."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [Location(frame.f_code.co_filename, line) for frame, line in frames]
    places = [place for place in places if Path(place.file).parent != Path(__file__).parent]
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    if places:
        return next((place for place in places[::-1] if not place.file.startswith(libraries)), places[0])
    code = getattr(function, "__code__", None)
    return code and Location(code.co_filename, code.co_firstlineno)
