"""What `import gemmsmith` offers, and what it leaves unloaded."""

import os
import subprocess
import sys

import pytest

import gemmsmith as gs


def test_every_public_name_resolves():
    assert set(gs._EXPORTS) <= set(gs.__all__) <= set(dir(gs))
    assert all(callable(getattr(gs, name)) for name in gs.__all__ if name != "ops")
    assert callable(gs.ops.relu)
    with pytest.raises(AttributeError, match="no attribute 'matmull'"):
        gs.matmull  # noqa: B018


def test_importing_matmul_loads_no_algorithm():
    code = "import sys; from gemmsmith import matmul; print(*sys.modules)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert "gemmsmith.call.caller" in loaded
    assert not {"gemmsmith.backends", "gemmsmith.planner", "gemmsmith.runtime.native.compiler"} & set(loaded)


def test_a_host_product_loads_no_framework_and_no_compiler():
    code = "import sys, gemmsmith as gs; gs.matmul([[1.0]], [[2.0]]); print(*sys.modules)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    heavy = {
        "torch",
        "cupy",
        "jax",
        "warp",
        "cuda.bindings",
        "rich",
        "gemmsmith.compiler",
        "gemmsmith.language",
    }
    assert not heavy & set(loaded)
