"""Generated code and the threads that run it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import gemmsmith as gs
from gemmsmith.backends.cpu import threads
from support.cpu import Product, assert_close, laid_out, random
from support.processors import emulating

pytestmark = pytest.mark.usefixtures("four_cores")
BLAS_LIBRARIES = threads._blas_libraries


@pytest.mark.usefixtures("llvmlite")
@pytest.mark.parametrize(
    ("left", "right", "dtype", "layout"),
    [
        ((65535, 3, 3), (65535, 3, 3), "float32", "rows"),
        ((65536, 4, 4), (65536, 4, 4), "float64", "columns"),
        ((163837, 2, 4), (163837, 4, 3), "float32", "rows"),
        ((70001, 3, 3), (3, 3), "float32", "rows"),
        ((3, 3), (3, 200003), "float64", "rows"),
        ((3, 3), (70001, 3, 3), "float32", "rows"),
        ((70001, 3, 3), (70001, 3, 1), "float16", "rows"),
        ((301, 1, 2, 2), (173, 2, 2), "complex64", "strided"),
        ((5000, 16, 9), (5000, 9, 16), "float32", "padded"),
    ],
)
def test_long_batches_of_tiny_matrices(left, right, dtype, layout):
    rng = np.random.default_rng(0)
    product = Product(random(rng, left, dtype), laid_out(random(rng, right, dtype), layout))
    assert product.best.name == "tiny"
    product.candidates = ["tiny"]
    assert_close(product)


@pytest.mark.usefixtures("llvmlite")
def test_a_new_batch_or_scalar_compiles_nothing(caplog):
    def run(count, alpha):
        a = np.ones((5, 5, count), np.float32).T
        Product(a, a, alpha=alpha).assert_gives(5 * alpha)

    run(70, 2.0)
    with caplog.at_level("DEBUG", "gemmsmith"):
        run(9000, 0.5)
    assert "tiny(" in caplog.text
    assert "compiling" not in caplog.text


@pytest.fixture
def oldest_processor(llvmlite):
    """The least that x86 guarantees: short vectors, and no F16C."""
    with emulating("x86-64"):
        yield


@pytest.mark.usefixtures("oldest_processor")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex128"])
def test_code_for_an_old_processor(dtype):
    rng = np.random.default_rng(1)
    assert_close(Product(random(rng, (70, 300), dtype), random(rng, (300, 19), dtype), batch_invariant=True))
    assert_close(Product(random(rng, (9, 3, 5), dtype), random(rng, (9, 5, 3), dtype)))


@pytest.mark.usefixtures("either_install")
def test_threads_that_share_a_plan_see_only_their_own_values():
    shape = (9000, 2, 6)
    plan = gs.plan(np.ones(shape, np.float16), np.ones(shape, np.float16).mT)

    def multiply(value):
        a = np.full(shape, value, np.float16)
        return (plan(a, a.mT) == 6 * value**2).all()

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(multiply, list(range(12)) * 8))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 4),
        ({"OMP_NUM_THREADS": "3,2"}, 3),
        ({"OMP_NUM_THREADS": "64"}, 4),
        ({"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "2"}, 2),
        ({"OMP_NUM_THREADS": "many", "MKL_NUM_THREADS": "0"}, 4),
    ],
)
def test_thread_count(environment, expected, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert threads.count() == expected


def test_threadpoolctl_limits_the_threads(monkeypatch):
    monkeypatch.setattr(threads, "_blas_libraries", BLAS_LIBRARIES)
    for limit in (3, 1):
        with threadpoolctl.threadpool_limits(limit):
            assert threads.count() == limit


def test_a_helper_takes_part_and_its_error_is_raised():
    both, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def task(_):
        both.wait()
        if threading.current_thread() is not caller:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        threads.for_each(task, range(2))


def test_a_helper_is_waited_for_even_if_submitting_it_raised(monkeypatch):
    both, caller, done = threading.Barrier(2, timeout=30), threading.current_thread(), []
    submit = threads._pool().submit

    def queue_and_fail(*work):
        submit(*work)
        raise RuntimeError("can't start new thread")

    def task(item):
        both.wait()
        if threading.current_thread() is not caller:
            threading.Event().wait(0.05)
        done.append(item)

    monkeypatch.setattr(threads._pool(), "submit", queue_and_fail)
    threads.for_each(task, range(2))
    assert len(done) == 2


AFTER_FORK_AND_AT_EXIT = """
import atexit, os, threading
from gemmsmith.backends.cpu import threads

threads.count = lambda: 2
def meet():
    both = threading.Barrier(2, timeout=30)
    threads.for_each(lambda _: both.wait(), range(2))

meet()
if os.fork() == 0:
    meet()
    os._exit(0)
assert os.wait()[1] == 0
atexit.register(threads.for_each, print, ["late", "later"])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_after_a_fork_and_at_exit():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", AFTER_FORK_AND_AT_EXIT]
    finished = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True, timeout=90
    )
    assert finished.stdout.split() == ["late", "later"]
