"""Bad calls raise a `gs.Error` that names the cause, before anything is written."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from numpy.lib.stride_tricks import as_strided

import gemmsmith as gs
from gemmsmith.core import dtypes
from gemmsmith.core.view import Device, View

ON_A_GPU = gs.Array(View(256, (3, 4), (4, 1), dtypes.float32, Device("cuda", 0)))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def frozen(array):
    array.flags.writeable = False
    return array


CASES = [
    (
        {"b": ones(5, 4)},
        ValueError,
        r"a of shape \(2, 3\) by b of shape \(5, 4\).*3 columns but b has 5 rows",
    ),
    ({"a": ones(2, 2, 3), "b": ones(3, 3, 4)}, ValueError, r"batch axes \(2,\) and \(3,\)"),
    ({"a": ones()}, ValueError, "at least one axis"),
    ({"c": ones(3)}, ValueError, r"c of shape \(3,\) does not broadcast to the shape \(2, 4\)"),
    ({"c": ones(2, 2, 4)}, ValueError, "does not broadcast"),
    ({"out": ones(4, 2)}, ValueError, r"out has shape \(4, 2\), not the shape \(2, 4\)"),
    ({"out": frozen(ones(2, 4))}, ValueError, "read-only"),
    ({"out": as_strided(ones(8), (2, 4), (12, 4))}, ValueError, "overlaps itself"),
    ({"out": as_strided(ones(8), (2, 4), (0, 4))}, ValueError, "overlaps itself"),
    ({"out": [[0.0] * 4] * 2}, TypeError, "written in place"),
    ({"out_dtype": "float16"}, TypeError, "out_dtype is float16, but out holds float32"),
    ({"out_dtype": "i4,("}, TypeError, "is not a supported"),
    ({"out_dtype": "float7"}, TypeError, "'float7' is not a supported"),
    ({"out": ones(2, 4, dtype=np.int32)}, TypeError, "cannot be stored as int32"),
    ({"b": ones(3, 4, dtype=np.complex64)}, TypeError, r"a \(float32\) times b \(complex64\) is complex"),
    ({"c": ones(4, dtype=np.complex64)}, TypeError, "c is complex, but the product"),
    ({"alpha": 1j}, TypeError, "alpha is complex"),
    ({"alpha": "2"}, TypeError, "alpha must be a number"),
    ({"alpha": None}, TypeError, "alpha must be a number"),
    ({"alpha": ones(1)}, ValueError, r"0-d array, but its shape is \(1,\)"),
    ({"alpha": 1e60}, ValueError, "beyond the range of float32"),
    ({"beta": 2}, ValueError, "there is no c"),
    ({"a": ones(2, 3, dtype=bool)}, TypeError, "a is bool"),
    ({"a": ones(2, 3, dtype=object)}, TypeError, "a cannot be used: object is not a supported"),
    ({"a": np.ma.ones((2, 3), np.float32)}, TypeError, "a cannot be used: it is a masked array"),
    ({"b": scipy.sparse.csr_array(ones(3, 4))}, TypeError, "b cannot be used: it is a sparse array"),
    ({"b": [[1, 2], [3]]}, ValueError, "not a rectangular block"),
    ({"b": None}, TypeError, "NoneType, not an array"),
    ({"b": ON_A_GPU}, ValueError, "a is on cpu but b is on cuda:0"),
    ({"impl": "fast"}, ValueError, "impl must be None or one of"),
    ({"impl": ["tile"]}, ValueError, "impl must be None or one of"),
    ({"batch_invariant": "no"}, TypeError, "True or False"),
    ({"stream": 0}, ValueError, "host memory"),
    ({"stream": "default"}, TypeError, "must be a CUDA stream"),
]


@pytest.mark.parametrize(("changes", "kind", "words"), CASES)
def test_a_bad_call_is_refused_even_after_a_good_one(changes, kind, words):
    good = {"a": ones(2, 3), "b": ones(3, 4), "out": ones(2, 4), "alpha": 2.0}
    gs.matmul(**good)
    good["out"][...] = 7
    with pytest.raises(kind, match=words) as caught:
        gs.matmul(**good | changes)
    assert isinstance(caught.value, gs.Error)
    assert (good["out"] == 7).all()


def test_out_is_refused_exactly_when_two_of_its_elements_coincide():
    a, b = np.arange(6.0).reshape(2, 3, 1), np.arange(1.0, 3.0)[None]
    for steps in itertools.product((-3, 0, 1, 2, 5), repeat=3):
        out = as_strided(np.zeros(64)[32:], (2, 3, 2), [8 * step for step in steps])
        if len({np.dot(index, steps) for index in np.ndindex(out.shape)}) < out.size:
            with pytest.raises(gs.ArgumentError, match="overlaps itself"):
                gs.matmul(a, b, out=out)
        else:
            np.testing.assert_array_equal(gs.matmul(a, b, out=out), a @ b)


def test_diagnose_takes_structured_factors_and_refuses_a_result_of_no_possible_type():
    a = np.arange(9.0).reshape(3, 3)
    assert gs.diagnose(gs.symmetric(a), a, gs.symmetric(a) @ a).likely == "full"
    for left, d in [(a, a > 0), (1j * a, a)]:
        with pytest.raises(gs.ArgumentTypeError, match=f"d is {d.dtype}, which cannot hold"):
            gs.diagnose(left, a, d)


def test_an_impossible_result_says_how_much_it_needs():
    column = np.broadcast_to(np.float32(1), (2**28, 1))
    with pytest.raises(gs.OutOfMemoryError, match=f"{2**58:,} bytes"):
        gs.matmul(column, column.T)
