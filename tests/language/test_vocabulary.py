"""Every name of the language works in a whole kernel, is documented, and survives a slip of the hand."""

import ast
import os
import re
from pathlib import Path

import pytest

import gemmsmith.language as T
from support.fuzz import sources
from support.tile_kernels import assert_equal, product

TEXT = sources.VOCABULARY.read_text()
# What kernels do not call: types, and the ways to declare a kernel, which test_tracing.py covers.
NOT_CALLED = (T.Buffer, T.Value, T.Scalar, T.PrimFunc, T.prim_func, T.parameter)


def test_the_kernels_use_every_name_or_another_spelling_of_it():
    used = [getattr(T, name) for name in re.findall(r"\bT\.(\w+)", TEXT)] + list(NOT_CALLED)
    meanings = {name: getattr(T, name) for name in T.__all__}
    assert not [name for name, thing in meanings.items() if thing not in used and type(thing) is not T.Dtype]


def test_every_name_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "language.md").read_text()
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert not set(T.__all__) - words


@pytest.mark.sweep
@pytest.mark.parametrize("name", [kernel.name for kernel in sources.kernels_of(ast.parse(TEXT))])
def test_the_undamaged_kernels_multiply(name):
    x, y = sources.multiply(sources.VOCABULARY, name)
    assert_equal(y, product(x, x.T))


def test_a_damaged_kernel_runs_or_is_refused_at_a_line_of_its_own(tmp_path):
    seeds = range(int(os.environ.get("GEMMSMITH_FUZZ_SOURCES", "45")))
    assert {sources.outcome(seed, tmp_path) for seed in seeds} == {"compiled", "refused"}
