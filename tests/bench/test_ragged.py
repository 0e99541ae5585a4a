import dataclasses

import numpy as np
import pytest

from gemmsmith.bench import workloads
from gemmsmith.bench.measure import measure
from gemmsmith.bench.rows import ragged
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.core.view import CPU, Device

ROWS = workloads.select(Device("cuda"), ["grouped"])
pytestmark = pytest.mark.parametrize("row", [ROWS[0], ROWS[-2]], ids=["matmul", "outer"])


def small(row):
    return dataclasses.replace(row.subject, m=96, n=24, k=32)


def test_the_check_finds_an_end_that_is_off_by_one(row):
    bench, case = Workbench(CPU, rotated_bytes=1), small(row)
    right = ragged.ours(bench, case)
    flawed = Contender(lambda x, w, out, ends: right.multiply(x, w, out, np.minimum(ends + 1, case.m)))
    operands = ragged.RaggedOperands(case, bench.allocate, 1)
    assert "not within" in bench.compare(operands, {"flawed": flawed}, seconds=0)["flawed"].fault


def test_a_row_is_checked_and_timed(row):
    found = measure(
        Workbench(CPU, rotated_bytes=1), dataclasses.replace(row, subject=small(row), peers=(), seconds=0)
    )
    assert (found.error, found.impl) == (None, "blas ragged")
    assert small(row).problem(CPU).batch == (8,)
