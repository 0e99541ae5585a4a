"""NumPy's unusual arrays, and the names of types."""

import tempfile
import warnings
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import gemmsmith as gs

A = np.arange(9.0).reshape(3, 3)


def unaligned(values):
    array = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), offset=1)
    array[...] = values
    return array


def field(values):
    records = np.zeros(values.shape, [("value", values.dtype), ("flag", "u1")])
    records["value"] = values
    return records["value"]


def matrix(values):
    with warnings.catch_warnings(action="ignore"):
        return np.matrix(values)


def mapped(values, mode="r+"):
    with tempfile.TemporaryFile() as file:
        values.tofile(file)
        return np.memmap(file, values.dtype, mode, shape=values.shape)


UNUSUAL = [unaligned, field, matrix, mapped, lambda values: values.astype(">f8"), np.asfortranarray]


@pytest.mark.parametrize(
    "make", [*UNUSUAL, np.ndarray.tolist, lambda x: np.frombuffer(x.tobytes()).reshape(3, 3)]
)
def test_unusual_inputs_give_a_plain_array(make):
    for _ in range(2):
        result = gs.matmul(make(A), make(A), make(A))
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, A @ A + A, strict=True)


@pytest.mark.parametrize("make", UNUSUAL)
def test_an_unusual_out_is_written(make):
    for _ in range(2):
        out = make(A)
        assert gs.matmul(A, A, out, out=out) is out
        np.testing.assert_array_equal(out, A @ A + A)


@pytest.mark.parametrize("make", [unaligned, lambda values: values.astype(">f8")])
def test_an_out_that_is_written_through_a_copy_must_not_overlap_itself(make):
    with pytest.raises(gs.ArgumentError, match="overlaps itself"):
        gs.matmul(A, A, out=np.lib.stride_tricks.as_strided(make(np.zeros(5)), (3, 3), (8, 8)))


ENDS = np.array([1, 3])
# Each passes every array through `f`.
PUBLIC_CALLS = {
    "extras": lambda f: gs.matmul(
        A, A, bias=f(A), scale_b=f(A[:1]), epilogue=gs.ops.maximum, epilogue_args=[f(A)]
    ),
    "structured": lambda f: gs.symmetric(f(A)) @ gs.conj(gs.triangular(f(A))),
    "gram": lambda f: gs.gram(f(A), f(A)),
    "grouped": lambda f: gs.grouped_matmul([f(A), A], [A, f(A)], [f(A), None]),
    "ragged": lambda f: gs.ragged_outer(f(A), f(A), ENDS),
    "plan": lambda f: gs.plan(A, A)(f(A), f(A)),
    "explain": lambda f: gs.explain(f(A), f(A)).impl,
    "error_bound": lambda f: gs.error_bound(f(A), f(A), f(A)),
    "diagnose": lambda f: gs.diagnose(f(A), f(A), f(A @ A)).bits,
    "array": lambda f: gs.array(f(A)).numpy(),
    "sum": lambda f: gs.sum(f(A)),
    "backward": lambda f: gs.matmul_backward(f(A), f(A), f(A), f(A)),
}


@pytest.mark.parametrize("name", PUBLIC_CALLS)
def test_every_public_call_reads_unusual_arrays_or_refuses_them_by_name(name):
    call = PUBLIC_CALLS[name]
    for make in [*UNUSUAL, np.ndarray.tolist, lambda x: mapped(x, "r")]:
        np.testing.assert_array_equal(call(make), call(np.asarray), strict=True)
    refused = {"masked": np.ma.array, "sparse": scipy.sparse.csr_array, "object": lambda x: x.astype(object)}
    for word, make in refused.items():
        with pytest.raises(gs.ArgumentTypeError, match=word):
            call(make)


def test_a_gradient_is_not_lost_inside_a_list():
    with gs.Tape(), pytest.raises(gs.ArgumentTypeError, match="holds an array that needs a gradient"):
        gs.matmul([gs.array(A[0], requires_grad=True)], A)


def test_a_file_that_is_mapped_for_reading_is_read_and_never_written():
    np.testing.assert_array_equal(gs.matmul(mapped(A, "r"), A), A @ A, strict=True)
    with pytest.raises(gs.ArgumentError, match="read-only"):
        gs.matmul(A, A, out=mapped(A, "r"))


class Wrapper:
    def __array__(self, dtype=None, copy=None):
        return np.ma.array(A, mask=A > 4)


@pytest.mark.parametrize("a", [list(np.ma.array(A, mask=A > 4)), [[1, np.ma.masked, 2]], Wrapper()])
def test_a_mask_is_not_lost_inside_a_list_or_a_wrapper(a):
    with pytest.raises(gs.ArgumentTypeError, match="a cannot be used: it holds a masked array"):
        gs.matmul(a, A)


def test_a_number_becomes_an_array_that_can_be_a_scalar():
    np.testing.assert_array_equal(gs.matmul(A, A, alpha=gs.array(2, "float32")), 2 * A @ A)


def test_arrays_from_broadcast_arrays_raise_no_warning():
    row, _ = np.broadcast_arrays(A[0].astype(">f8"), A)
    np.testing.assert_array_equal(gs.matmul(row, A), row @ A)


@pytest.mark.parametrize(
    "alpha", [np.float32(2), np.int8(2), np.array(2.0), ml_dtypes.bfloat16(2), Fraction(2)], ids=repr
)
def test_any_kind_of_number_is_a_scalar(alpha):
    np.testing.assert_array_equal(gs.matmul(A, A, alpha=alpha, bias=alpha), 2 * A @ A + 2, strict=True)


def test_scalars_are_read_anew_at_each_call():
    for alpha, beta in [(2, 3), (1, 1), (4, 0), (0, 5), (-1, 1), (6, 7)]:
        np.testing.assert_array_equal(gs.matmul(A, A, A, alpha=alpha, beta=beta), alpha * A @ A + beta * A)


@pytest.mark.parametrize("name", ["float16", "half", np.float16, np.dtype("f2"), ml_dtypes.bfloat16])
def test_a_type_has_many_names(name):
    assert gs.matmul(A, A, out_dtype=name).dtype == np.dtype(name)
