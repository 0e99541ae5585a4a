import os

import pytest

from gemmsmith.backends.cpu import panels, threads
from gemmsmith.backends.cpu.native import product
from gemmsmith.runtime.native import compiler
from support.processors import emulating


@pytest.fixture
def llvmlite():
    pytest.importorskip("llvmlite")


@pytest.fixture(params=["with llvmlite", "without llvmlite"])
def either_install(request, monkeypatch):
    if request.param == "with llvmlite":
        request.getfixturevalue("llvmlite")
    else:
        monkeypatch.setattr(compiler, "available", lambda: False)


@pytest.fixture
def small_panels(monkeypatch):
    """Cuts even a small problem along every axis."""
    monkeypatch.setattr(panels, "_SMALLEST_PANEL_BYTES", 2**14)
    monkeypatch.setattr(panels, "_LARGEST_PANEL_BYTES", 2**14)


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(threads, "_blas_libraries", list)
    for name in list(os.environ):
        if name.endswith("_THREADS"):
            monkeypatch.delenv(name)


@pytest.fixture
def processor(request):
    with emulating(request.param):
        yield compiler.processor()


@pytest.fixture
def small_blocks(monkeypatch):
    """Even a small product has several tasks, and several blocks of K."""
    monkeypatch.setattr(product, "block_bytes", lambda _: 2**16)
    monkeypatch.setattr(threads, "worth", lambda _: threads.count())
