"""Every candidate against float64 or exact references."""

import itertools

import numpy as np
import pytest

from support.cpu import LAYOUTS, POISON, Product, assert_close, laid_out, poisoned, random

FLOATS = ("float32", "float64", "complex64", "complex128", "float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
BATCHES = [((), ()), ((), ()), ((5,), (5,)), ((3,), ()), ((), (3,)), ((2, 1), (3,)), ((3, 1, 2), (2, 2))]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_product(rng, dtype, sizes, **options):
    m, n, k = (pick(rng, sizes) for _ in range(3))
    batch_a, batch_b = pick(rng, BATCHES)
    shape = (*np.broadcast_shapes(batch_a, batch_b), m, n)
    other = dtype if rng.random() < 0.8 else pick(rng, ("float16", "float32", "float8_e5m2", "int8"))
    a = laid_out(random(rng, (*batch_a, m, k), dtype), pick(rng, LAYOUTS))
    b = laid_out(random(rng, (*batch_b, k, n), other), pick(rng, LAYOUTS))
    is_complex = dtype.startswith("complex")
    stored = "complex64" if is_complex else pick(rng, ("float32", "float64"))
    out = laid_out(
        poisoned(shape, dtype if dtype in FLOATS and rng.random() < 0.8 else stored), pick(rng, LAYOUTS)
    )
    c = pick(rng, [None, None, out, random(rng, (1, n), "float64"), random(rng, shape, dtype)])
    if c is out:
        out[...] = random(rng, shape, out.dtype)
    scalars = [1, 1, -0.75, 2.5 - 1j] if is_complex else [1, 1, -0.75]
    conjugate = "".join(name for name in ("ab" if c is out else "abc") if rng.random() < 0.3)
    alpha, beta = pick(rng, scalars), pick(rng, scalars)
    return Product(a, b, c, alpha=alpha, beta=beta, out=out, conjugate=conjugate, **options), conjugate


@pytest.mark.usefixtures("either_install")
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("dtype", FLOATS + FLOAT8)
@pytest.mark.sweep
def test_any_layout_batch_and_scalars(dtype, batch_invariant):
    rng = np.random.default_rng([*dtype.encode(), batch_invariant])
    for _ in range(25):
        assert_close(*random_product(rng, dtype, (1, 2, 3, 7, 17, 33, 70), batch_invariant=batch_invariant))


@pytest.mark.usefixtures("either_install", "small_panels")
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_panels_cover_the_problem(dtype, batch_invariant):
    rng = np.random.default_rng([*dtype.encode(), batch_invariant])
    for _ in range(6):
        assert_close(*random_product(rng, dtype, (19, 67, 131), batch_invariant=batch_invariant))


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize(("m", "n", "k"), [(19, 23, 18), (1, 23, 18), (19, 1, 18), (1, 1, 18), (19, 23, 1)])
def test_every_transposition_and_conjugation(dtype, m, n, k):
    rng = np.random.default_rng(0)
    a, b, c = (random(rng, shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    for *layouts, conjugate in itertools.product(*[("padded", "padded columns")] * 3, ("", "a", "b", "ab")):
        left, right, out = map(laid_out, (a, b, c), layouts)
        assert_close(Product(left, right, out, beta=0.5, out=out, conjugate=conjugate), conjugate)


@pytest.mark.usefixtures("either_install")
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128"])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 3, 3), (7, 13, 33), (1, 13, 33), (130, 131, 33)])
def test_nothing_is_read_or_written_past_an_edge(dtype, m, n, k, batch_invariant):
    a, b = (laid_out(np.ones((2, *shape), dtype), "padded") for shape in ((m, k), (k, n)))
    wide = poisoned((2, m + 1, n + 5), dtype)
    Product(a, b, out=wide[:, :m, :n], batch_invariant=batch_invariant).assert_gives(complex(k))
    for margin in (wide[:, m:], wide[:, :, n:]):
        assert (margin.copy().view(np.uint8) == POISON).all()


def test_rows_that_overlap_or_repeat():
    signal = np.arange(60.0)
    windows = np.lib.stride_tricks.sliding_window_view(signal, 20)
    repeated = np.broadcast_to(signal[:30], (20, 30))
    Product(windows, repeated).assert_gives(windows.copy() @ repeated.copy())


@pytest.mark.usefixtures("either_install")
@pytest.mark.parametrize("batch_invariant", [False, True])
class TestKnownFaults:
    def test_float32_keeps_every_bit(self, batch_invariant):
        b = np.full((256, 256), 1 + 2**-12, np.float32)
        Product(np.eye(256, dtype=np.float32), b, batch_invariant=batch_invariant).assert_gives(1 + 2**-12)

    def test_sums_are_not_kept_in_16_bits(self, batch_invariant, small_panels):
        ones = np.ones((4, 1024), "bfloat16")
        Product(ones, ones.T, batch_invariant=batch_invariant).assert_gives(1024.0)
        a = np.repeat(np.array([[256, -256]] * 16, np.float16), 4096, axis=1)
        Product(a, np.ones((8192, 3), np.float16), batch_invariant=batch_invariant).assert_gives(0.0)

    def test_alpha_is_not_narrowed(self, batch_invariant):
        a = np.full((16, 64), 256, np.float16)
        Product(a, a.T, alpha=2**-26, batch_invariant=batch_invariant).assert_gives(0.0625)

    @pytest.mark.parametrize("size", [4, 70])
    @pytest.mark.parametrize(("bits", "first"), [(0x7F800000, np.inf), (0x7F800001, np.nan)])
    def test_inf_and_nan_stay_in_their_row_silently(self, size, bits, first, batch_invariant):
        a = np.ones((size, size), np.float32)
        a.view(np.uint32)[0, 0] = bits
        expected = np.full((size, 1), float(size))
        expected[0] = first
        for stored in ("float32", "bfloat16"):
            with np.errstate(all="raise"):
                product = Product(a, np.ones_like(a), out_dtype=stored, batch_invariant=batch_invariant)
                product.assert_gives(expected)

    def test_overflow_is_silent(self, batch_invariant):
        a = np.full((4, 4), 60000, np.float16)
        with np.errstate(all="raise"):
            Product(a, a, np.full((4, 4), 1e300), batch_invariant=batch_invariant).assert_gives(np.inf)

    def test_zero_scalars_read_nothing(self, batch_invariant):
        ones, nan = np.ones((5, 5), np.float32), poisoned((5, 5), np.float32)
        Product(ones, ones, nan, beta=0, batch_invariant=batch_invariant).assert_gives(5.0)
        Product(nan, nan, ones, alpha=0, beta=3, batch_invariant=batch_invariant).assert_gives(3.0)

    @pytest.mark.parametrize("dtype", ["float64", "float16", "int8"])
    def test_an_empty_sum_is_zero(self, dtype, batch_invariant):
        a = np.ones((3, 0), dtype)
        Product(a, a.T, batch_invariant=batch_invariant).assert_gives(0.0)


@pytest.mark.usefixtures("either_install")
@pytest.mark.parametrize(("left", "right"), list(itertools.product(["int8", "uint8"], repeat=2)))
class TestBytes:
    @pytest.mark.parametrize(
        ("batch", "m", "n", "k"), [((), 70, 65, 2500), ((), 3, 1, 70001), ((9,), 3, 4, 5)]
    )
    def test_sums_are_exact(self, left, right, batch, m, n, k):
        rng = np.random.default_rng(1)
        a, b = random(rng, (*batch, m, k), left), laid_out(random(rng, (*batch, k, n), right), "columns")
        Product(a, b).assert_gives(a.astype(np.int64) @ b)

    @pytest.mark.parametrize(("size", "k"), [(64, 2049), (2, 300_001)])
    def test_the_largest_sums_are_exact_and_wrap(self, left, right, size, k):
        x, y = ({"int8": -127, "uint8": 255}[name] for name in (left, right))
        wrapped = (x * y * k + 2**31) % 2**32 - 2**31
        a, b = np.full((size, k), x, left), np.full((k, size), y, right)
        Product(a, b).assert_gives(wrapped)
        Product(a, b, alpha=0.5).assert_gives(np.float32(wrapped) / 2)

    def test_integer_scalars_wrap(self, left, right):
        rng = np.random.default_rng(2)
        a, b, c = (
            random(rng, (70, 1100), left),
            random(rng, (1100, 60), right),
            random(rng, (70, 60), "int32"),
        )
        expected = (99_991 * (a.astype(np.int64) @ b) - 7 * c.astype(np.int64)).astype(np.int32)
        Product(a, b, c, alpha=99_991, beta=-7, out=c).assert_gives(expected)

    def test_8_bit_results_saturate(self, left, right):
        rng = np.random.default_rng(3)
        a, b = random(rng, (40, 20), left) // 16, random(rng, (20, 40), right) // 32
        exact = a.astype(np.int64) @ b
        Product(a, b, out_dtype="int8").assert_gives(exact.clip(-128, 127))
        Product(a, b, alpha=0.5, out_dtype="uint8").assert_gives(np.rint(exact / 2).clip(0, 255))


@pytest.mark.parametrize(
    ("left", "right"),
    [("int16",) * 2, ("int32",) * 2, ("uint64",) * 2, ("int8", "int64"), ("int16", "uint16")],
)
def test_wide_integers_wrap_as_in_numpy(left, right, small_panels):
    rng = np.random.default_rng(4)
    a, b = laid_out(random(rng, (2, 90, 200), left), "reversed"), random(rng, (200, 70), right)
    expected = a @ b
    Product(a, b).assert_gives(expected)
    Product(a, b, expected, alpha=3, beta=-2).assert_gives(expected)


def test_offsets_beyond_2_to_the_31():
    memory = np.zeros(2**31 + 64, np.int8)  # Only the pages that are touched exist.
    a = np.lib.stride_tricks.as_strided(memory, (3, 64), (2**30, 1))
    a[...] = [[1], [2], [3]]
    Product(a, np.ones((64, 2), np.int8)).assert_gives(np.array([[64], [128], [192]]))
    Product(a[:, :4], np.ones((4, 2), np.float32)).assert_gives(np.array([[4.0], [8], [12]]))
