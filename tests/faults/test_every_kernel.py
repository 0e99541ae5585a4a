"""The faults of arithmetic and addressing, on each kernel and routine, whichever dispatch would prefer.

The tests of one route share their sizes, layouts and kinds of scalar, and so their compiled kernel.
"""

import numpy as np
import pytest

from gemmsmith.backends.tile.algorithms import DENSE
from support.paths import CARD_PATHS, on_paths
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    dtype_of,
    laid_out,
    poisoned,
    small_integers,
    widened,
)
from support.routes import Route

ODD, SQUARE_B, SQUARE_OUT, DEEP = (9, 13, 17), (9, 17, 17), (13, 13, 17), (9, 13, 257)
BLAS = [
    Route("triangular", "float32", SQUARE_B, "trmm"),
    Route("symmetric", "float32", SQUARE_B, "symm"),
    Route("gram", "float32", SQUARE_OUT, "syrk"),
]
CPU = [
    *BLAS,
    Route("matmul", "float32", ODD, "direct"),
    *(Route("matmul", dtype, ODD, name) for dtype in ("float16", "float32") for name in ("gemm", "numpy")),
    Route("matmul", "float32", (3, 5, 7), "tiny"),
    Route("matmul", "float32", ODD, options={"batch_invariant": True}),
    *(
        Route(call, dtype, SQUARE_B)
        for call in ("diagonal", "ragged", "outer", "list")
        for dtype in ("float16", "float32")
    ),
]
CUBLAS = [
    *BLAS,
    *(Route("matmul", dtype, ODD, "gemm") for dtype in ("float16", "float32")),
    Route("triangular", "float16", SQUARE_B, "gemm"),
]
# Each generation runs these on a main loop of its own.
HALVES = [
    Route("matmul", "float16", ODD, "gemm"),
    Route("triangular", "float16", SQUARE_B, "gemm"),
    Route("gram", "float16", SQUARE_OUT, "gemm"),
    Route("ragged", "float16", ODD, "ragged"),
    Route("outer", "float16", ODD, "ragged"),
]
TENSOR_CORES = [
    *HALVES,
    Route("matmul", "float16", DEEP, "gemm", {"parts": 2}),
    Route("matmul", "float32", DEEP, "split"),
    Route("matmul", "float32", ODD, "split", {"scheme": "f16x3"}, {"precision": "tf32x3"}),
    Route("list", "float16", ODD),
]
OTHER_TILE_KERNELS = [
    Route("matmul", "float16", ODD, "small"),
    *(Route("matmul", "float64", ODD, name) for name in ("float64", "residues")),
    *(Route("matmul", dtype, (3, 5, 7), "tiny") for dtype in ("float16", "float32")),
    Route("matmul", "float16", (3, 5, 289), "vector", {"parts": 2}),
    Route("matmul", "float32", (3, 13, 17), "vector"),
    *(Route("matmul", dtype, ODD, "plain") for dtype in ("float16", "float32")),
    Route("matmul", "float16", (3, 5, 65), "plain", {"width": 1, "parts": 2}),
    *(Route("diagonal", dtype, SQUARE_B, "diagonal") for dtype in ("float16", "float32")),
    *(Route(call, "float32", ODD, "ragged plain") for call in ("ragged", "outer")),
    Route("list", "float32", ODD),
]
# The simulator would take long over these.
LARGE = [
    *(Route(call, "float32", (265, 265, 265), "ragged split") for call in ("ragged", "outer")),
    *(Route(call, "float16", (9, 265, 265), "stored") for call in ("triangular", "symmetric")),
    *(Route(call, "float32", (265, 265, 265), "split") for call in ("triangular", "symmetric", "gram")),
    *(Route(call, "float16", (521, 521, 521)) for call in ("matmul", "gram", "ragged", "outer", "list")),
]
ROUTES = {
    "cpu": CPU,
    "fake-cublas": CUBLAS,
    "sm_90a": TENSOR_CORES + OTHER_TILE_KERNELS,
    "sm_80": HALVES,
    "sm_100a": HALVES,
    "card-cublas": CUBLAS,
    "card-tile": TENSOR_CORES + OTHER_TILE_KERNELS + LARGE,
    "card-sm_80-tile": TENSOR_CORES,
}


class Trial:
    """Multiplies views of buffers that are otherwise NaN, and compares with double precision."""

    def __init__(self, path, route):
        self.path, self.route, self.dtype = path, route, dtype_of(route.dtype)
        m, n, k = route.sizes
        self._shapes = ((m, k), (k, n), (m, n))

    def filled(self, *values):
        """`a`, `b` and `c`."""
        return [np.full(shape, value, self.dtype) for shape, value in zip(self._shapes, values, strict=True)]

    def integers(self):
        rng = np.random.default_rng(0)
        return [small_integers(rng, shape, self.dtype) for shape in self._shapes]

    def check(self, a, b, c, alpha=0.5, beta=2, epilogue=None):
        terms = [(alpha, self.route.product_of(a, b)), (beta, widened(c))]
        expected = sum((scalar * term for scalar, term in terms if scalar), np.zeros(c.shape))
        expected = np.maximum(expected, 0) if epilogue == "relu" else expected
        views = [laid_out(x, "padded") for x in (a, b, c, poisoned(c.shape, self.dtype))]
        a, b, c, out = map(self.path.put, views)
        alpha, beta = self.path.put((alpha, beta))
        self.route.run(self.path, a, b, out, c=c, alpha=alpha, beta=beta, epilogue=epilogue)
        views[-1].base[...] = self.path.machine.get_base(out)
        with np.errstate(over="ignore"):
            assert_exact(views[-1], expected)
        assert_surroundings_intact(views[-1])


def the_tail_of_k_reads_a_neighbour_or_a_store_passes_the_edge(trial):
    trial.check(*trial.integers())


def the_running_sum_is_kept_in_16_bits(trial):
    a, b, c = trial.filled(1, 1, 0)
    a[:, 0], a[:, -1] = 2048, -2048
    trial.check(a, b, c, alpha=2**-8)


def partial_sums_or_alpha_are_narrowed(trial):
    a, b, c = trial.filled(256, 256, 0)
    a[:, : a.shape[1] // 3] = -256
    trial.check(a, b, c, alpha=2**-26)
    # It is one more kernel, which the simulator is spared.
    if trial.path.name in CARD_PATHS:
        trial.check(a, b, c, alpha=2**-26, epilogue="relu")


def the_product_is_rounded_before_c_is_added(trial):
    a, b, c = trial.filled(0, 683, 1024)
    # The product, 2049, lies between two float16 values.
    a[:, 0] = 3
    trial.check(a, b, c, alpha=-1.5, beta=3)


def infinity_and_nan_trade_places_or_leave_their_rows(trial):
    a, b, c = trial.filled(1, 1, 1)
    a[:2, 0] = np.inf
    # The NaN that masking its low bits would make infinite.
    a.view(f"u{a.itemsize}")[1, 0] += 1
    trial.check(a, b, c)


def an_input_loses_bits_or_overflows_on_the_way(trial):
    a, b, c = trial.filled(0, 1, 0)
    # In float32 it has more bits than TF32, and no more than "tf32x3" promises.
    fine = 1 + max(2**-20, np.finfo(trial.dtype).eps)
    a[0, 0], a[1, 1], b[1] = fine, 1, fine
    if trial.route.call != "gram":
        a[2, 0] = np.finfo(trial.dtype).max
    trial.check(a, b, c)


def a_zero_on_the_device_still_multiplies(trial):
    zero = np.array(0, np.float32)
    if trial.path.name == "cpu":
        # There the call reads the scalars, and no routine is left to choose.
        trial = Trial(trial.path, trial.route._replace(kernel=None))
    trial.check(*trial.filled(np.nan, np.nan, np.nan), alpha=zero, beta=zero)


FAULTS = (
    the_tail_of_k_reads_a_neighbour_or_a_store_passes_the_edge,
    the_running_sum_is_kept_in_16_bits,
    partial_sums_or_alpha_are_narrowed,
    the_product_is_rounded_before_c_is_added,
    infinity_and_nan_trade_places_or_leave_their_rows,
    an_input_loses_bits_or_overflows_on_the_way,
    a_zero_on_the_device_still_multiplies,
)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("path", "route"),
    [
        pytest.param(path, route, id=f"{path}-{route}", marks=[pytest.mark.gpu] * (path in CARD_PATHS))
        for path, routes in ROUTES.items()
        for route in routes
    ],
    indirect=["path"],
)
def test_it_has_none_of_the_faults(path, route):
    for fault in FAULTS:
        fault(Trial(path, route))


def test_every_tile_kernel_has_a_route():
    assert {each.name for each in DENSE} <= {route.kernel for route in ROUTES["sm_90a"]}


@on_paths("card-tile", "card-sm_80-tile")
@pytest.mark.parametrize(
    "route", [x for x in ROUTES["card-tile"] if x.call == "matmul" and x.sizes[2] < 20], ids=str
)
def test_a_batch_is_not_limited_by_a_grid_axis(path, route):
    rng, (m, n, k) = np.random.default_rng(0), route.sizes
    a, b = (small_integers(rng, (65537, *shape), route.dtype) for shape in ((m, k), (k, n)))
    route.run(path, path.put(a), path.put(b), out := path.put(poisoned((65537, m, n), route.dtype)))
    assert_exact(path.machine.get(out), route.product_of(a, b))


class FarMemory:
    """Holds matrices whose last rows lie more than 2^31 elements from their first."""

    def __init__(self, path, folder):
        widest = 8 if any(route.dtype == "float64" for route in ROUTES[path.name]) else 4
        self._path, size = path, widest * (2**31 + 2**23)
        if path.name in CARD_PATHS:
            torch = pytest.importorskip("torch")
            self._tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
        else:
            # The file is nearly all holes.
            self._file = np.memmap(folder / "holes", np.uint8, "w+", shape=size)
            (folder / "holes").unlink()

    def put(self, values, place):
        """Matrices with different `place`s interleave."""
        step, first = (2**31 // (len(values) - 1) // 4096 + 1) * 4096, 1024 * place
        if self._path.name in CARD_PATHS:
            near = self._path.put(values)
            return self._tensor.view(near.dtype).as_strided(values.shape, (step, 1), first).copy_(near)
        size = values.itemsize
        far = np.ndarray(values.shape, values.dtype, self._file, first * size, (step * size, size))
        far[...] = values
        return far


@on_paths("cpu", "fake-cublas", "sm_90a", "card-cublas", "card-tile", "card-sm_80-tile")
def test_offsets_do_not_wrap(path, tmp_path):
    """One test for all routes, since few such buffers fit on a card at a time."""
    far = FarMemory(path, tmp_path)
    for route in ROUTES[path.name]:
        a, b, c = Trial(path, route).integers()
        values, expected = (a, b, c, poisoned(c.shape, c.dtype)), route.product_of(a, b) / 2 + 2 * widened(c)
        # An `out` among the inputs would be written through a temporary array.
        for places in ((0, 1, 2), (3,)):
            a, b, c, out = (
                far.put(x, place) if place in places else path.put(laid_out(x, "padded"))
                for place, x in enumerate(values)
            )
            route.run(path, a, b, out, c=c, alpha=0.5, beta=2)
            np.testing.assert_array_equal(path.machine.get(out), expected.astype(route.dtype), str(route))
