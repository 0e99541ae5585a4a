"""Seeded random kernels give what NumPy and Python give. Set GEMMSMITH_FUZZ_PROGRAMS to run more of them."""

import os
import runpy
import zlib

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.compiler.lowering.storage import SharedOverflowError
from gemmsmith.core.targets import TARGETS
from support.random_programs import numbers, reference
from support.random_programs.draft import THREE
from support.random_programs.steps import generate
from support.tile_kernels import run

PROGRAMS = int(os.environ.get("GEMMSMITH_FUZZ_PROGRAMS", "25"))


def defined(path, source, language):
    path.write_text(source)
    return runpy.run_path(str(path), {"T": language, "np": np})["kernel"]


def expected_arrays(draft, folder):
    arrays = [reference.Global(array) for array in draft.arrays.values()]
    for block in range(draft.blocks):
        defined(folder / "reference.py", draft.source(reference=True), reference.language(block))(
            THREE, *arrays
        )
    return [array.content() for array in arrays]


def compiled_draft(seed, target, folder):
    """A draft whose tiles are too large for the GPU is drawn again, so that every test runs a kernel."""
    for attempt in range(10):
        draft = generate(seed + (attempt << 32), target)
        print(draft.source())
        try:
            return draft, gs.compile(defined(folder / f"kernel{attempt}.py", draft.source(), T))
        except SharedOverflowError:
            assert draft.most_shared_bytes > target.shared_limit
    raise AssertionError("no draft fits")


# Random tiles need not fit in registers.
@pytest.mark.filterwarnings("ignore:kernel spills:RuntimeWarning")
@pytest.mark.parametrize("number", range(PROGRAMS))
@pytest.mark.sweep
def test_a_random_program(machine, tmp_path, number):
    # Each generation gets programs of its own.
    seed = zlib.crc32(machine.target.encode()) + number
    draft, kernel = compiled_draft(seed, TARGETS[machine.target], tmp_path)
    arguments = [machine.put(array.copy()) for array in draft.arrays.values()]
    kernel(THREE, *arguments)
    for name, actual, expected in zip(draft.arrays, arguments, expected_arrays(draft, tmp_path), strict=True):
        assert not np.isnan(expected).any()
        np.testing.assert_array_equal(machine.get(actual).astype(np.float64), expected, err_msg=name)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("seed", range(PROGRAMS))
@pytest.mark.sweep
def test_random_arithmetic_near_the_limits(machine, tmp_path, seed):
    """A card runs the same programs as the simulator, so whatever the CUDA leaves undefined shows there."""
    sheet = numbers.Sheet(seed)
    print(sheet.source())
    actual = run(machine, defined(tmp_path / "kernel.py", sheet.source(), T), *sheet.arrays)
    for result, values in zip(sheet.results, actual.tolist(), strict=True):
        for row, (expected, value) in enumerate(zip(result.values, values, strict=True)):
            if expected is not None:
                assert value == numbers.wrapped(expected, "int64"), f"row {row} of {result.text}"
