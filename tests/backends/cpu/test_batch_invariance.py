"""With `batch_invariant=True`, a row's bits depend on that row and `b` alone."""

import numpy as np
import pytest

from gemmsmith.backends.cpu import panels
from support.cpu import LAYOUTS, Product, assert_close, laid_out, random

pytestmark = pytest.mark.usefixtures("either_install")


def bits(array):
    return array.tobytes()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "alpha", "beta"),
    [
        ("float32", 0.3, -1.7),
        ("float64", 1, 0),
        ("float16", 0.3, 1),
        ("bfloat16", 1, 0),
        ("float8_e4m3fn", 0.3, 0),
        ("complex64", 0.3 + 0.7j, 1.1 - 0.2j),
        ("complex128", 0.3, -1.7),
    ],
)
@pytest.mark.parametrize(("n", "k"), [(1, 5), (21, 1100), (77, 270)])
def test_a_row_is_the_same_in_any_company(dtype, alpha, beta, n, k, monkeypatch):
    rng = np.random.default_rng(0)
    a, b, c = (random(rng, shape, dtype) for shape in ((257, k), (k, n), (257, n)))

    def multiply(a, b, c, **options):
        product = Product(a, b, c, alpha=alpha, beta=beta, batch_invariant=True, **options)
        assert len(product.candidates) == 1
        return product.run()

    whole = multiply(a, b, c)
    for rows in (np.s_[:1], np.s_[:2], np.s_[:17], np.s_[5:6], np.s_[-8:]):
        assert bits(multiply(a[rows], b, c[rows])) == bits(whole[rows])
    for layout in LAYOUTS:
        out = laid_out(np.zeros_like(whole[:9]), layout)
        assert bits(multiply(laid_out(a[:9], layout), laid_out(b, layout), c[:9], out=out)) == bits(whole[:9])
    stacked = multiply(a[:12].reshape(3, 4, k), np.stack([b] * 3), c[:12].reshape(3, 4, n))
    assert bits(stacked) == bits(whole[:12])
    with np.errstate(all="ignore"):
        a[1], a[2] = np.inf, 1e30
    assert bits(multiply(a[:7], b, c[:7])[[0, 3]]) == bits(whole[[0, 3]])
    monkeypatch.setattr(panels, "_LARGEST_PANEL_BYTES", 2**17)
    assert bits(multiply(a[3:40], b, c[3:40])) == bits(whole[3:40])


@pytest.mark.usefixtures("four_cores")
def test_the_thread_count_changes_no_bit(monkeypatch):
    rng = np.random.default_rng(1)
    product = Product(
        random(rng, (401, 300), "float32"), random(rng, (300, 530), "float32"), batch_invariant=True
    )
    assert_close(product)
    shared = bits(product.out)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert bits(product.run()) == shared
