"""Views become parameter values, or an error that names the parameter."""

import dataclasses

import pytest

from gemmsmith.core import dtypes as t
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.ir import arith
from gemmsmith.ir.signature import Requirement
from gemmsmith.runtime.binding import bind
from support.handwritten import Skeleton, axpy, size

A = View(0x1000, (6, 16), (24, 1), t.float16, CPU)
D = View(0x2000, (6, 11), (11, 1), t.float32, CPU)


def signature(**changes):
    k, m, depth, half = Skeleton(), size("m"), size("k", 8), size("half")
    k.tensor("a", t.float16, [m, depth], aligned=16)
    k.tensor("d", t.tfloat32, [m, arith.add(arith.mul(half, 2), 1)], written=True)
    parts = k.scalar("parts", low=0)
    requirements = (Requirement(arith.le(parts, depth), "no more parts than columns"),)
    kernel = k.kernel([], "example", (arith.floordiv(depth, parts), m), requirements=requirements)
    return dataclasses.replace(kernel.signature, **changes)


def values(**changes):
    binding = bind(signature(), {"a": A, "d": D, "parts": 2, **changes}, CPU)
    return {var.name: value for var, value in binding.values.items()} | {"grid": binding.grid}


def test_sizes_and_strides_are_read_off_the_views():
    sizes = {"m": 6, "k": 16, "half": 5, "parts": 2, "grid": (8, 6, 1)}
    assert values() == {"a_address": 0x1000, "d_address": 0x2000, "a_stride0": 24, "d_stride0": 11, **sizes}


@pytest.mark.parametrize(("rows", "address", "strides"), [(1, 0x1000, (-3, 1)), (0, 3, (5, 7))])
def test_what_no_element_depends_on_is_ignored(rows, address, strides):
    bound = values(a=View(address, (rows, 16), strides, t.float16, CPU), d=D._replace(shape=(rows, 11)))
    assert (bound["a_stride0"] % 8, bound["a_address"] % 16, bound["grid"][1]) == (0, 0, rows)


def tall(rows):
    return {"a": A._replace(shape=(rows, 16)), "d": D._replace(shape=(rows, 11))}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": None}, "no value for a"),
        ({"extra": 1}, "no parameter named 'extra'"),
        ({"a": A._replace(device=Device("cuda", 1))}, "a is on cuda:1, but the kernel runs on cpu"),
        ({"a": A._replace(shape=(6,), strides=(1,))}, r"a must have 2 axes, but its shape is \(6,\)"),
        ({"a": A._replace(negated=True)}, "a is lazily negated"),
        ({"d": D._replace(read_only=True)}, "d is read-only"),
        ({"a": A._replace(address=0x1002)}, "a must be aligned to 16 bytes"),
        ({"a": A._replace(shape=(6, 12))}, "axis 1 of a .* multiple of 8, but is 12"),
        ({"d": D._replace(shape=(7, 11))}, "axis 0 of d .* must be m = 6, but is 7"),
        ({"d": D._replace(shape=(6, 10))}, "axis 1 of d .* but is 10"),
        ({"a": A._replace(strides=(20, 1))}, "stride 0 of a .* multiple of 8, but is 20"),
        ({"d": D._replace(strides=(1, 6))}, "stride 1 of d .* must be 1, but is 6"),
        (tall(2**31), "axis 0 of a .* between 0 and 2147483647"),
        ({"d": D._replace(shape=(6, 2**31 + 1))}, "axis 1 of d .* does not fit in int32"),
        (tall(65536), r"grid \(8, 65536, 1\) is beyond"),
        ({"parts": -1}, "parts must be between 0 and"),
        ({"parts": 0}, "divides by an argument that is 0"),
        ({"parts": 17}, r"requires no more parts than columns \(.*parts = 17"),
    ],
)
def test_bad_values(changes, message):
    with pytest.raises(ArgumentError, match=f"example: .*{message}"):
        values(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": A._replace(dtype=t.bfloat16)}, "a must hold float16, not bfloat16"),
        ({"a": 3}, "a must be an array, not int"),
        ({"parts": 2.0}, "parts must be a number of type int32, not float"),
    ],
)
def test_bad_types(changes, message):
    with pytest.raises(ArgumentTypeError, match=message):
        values(**changes)


def test_a_missing_scalar_and_a_ragged_cluster():
    with pytest.raises(ArgumentError, match="no value for parts"):
        bind(signature(), {"a": A, "d": D}, CPU)
    with pytest.raises(ArgumentError, match="not a whole number of clusters"):
        bind(signature(cluster=(1, 4, 1)), {"a": A, "d": D, "parts": 2}, CPU)


def test_an_integer_beyond_every_float_is_refused():
    x = View(256, (4,), (1,), t.float32, CPU)
    with pytest.raises(ArgumentError, match="alpha is too large"):
        bind(axpy().signature, {"x": x, "y": x, "alpha": 10**400}, CPU)
