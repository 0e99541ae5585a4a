import dataclasses

import pytest

from gemmsmith.bench import workloads
from gemmsmith.bench.measure import measure
from gemmsmith.bench.rows import fused
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime.timing import HostClock

ROWS = workloads.select(Device("cuda"), ["fused", "quantized"])


def small(row):
    return dataclasses.replace(row.subject, m=40, n=136, k=256)


@pytest.fixture
def bench():
    bench = Workbench(CPU, rotated_bytes=1)
    bench._clock = HostClock()
    return bench


@pytest.mark.parametrize("row", ROWS, ids=lambda row: str(row.subject))
def test_the_check_passes_a_right_result_and_no_other(bench, row):
    case = small(row)
    right = fused.ours(bench, case)

    def flawed(a, b, out, *extras):
        right.multiply(a[:, :-8], b[:-8], out, *extras)

    operands = fused.FusedOperands(case, bench.allocate, 1)
    outcomes = bench.compare(operands, {"right": right, "flawed": Contender(flawed)}, seconds=0)
    assert outcomes["right"].fault is None
    assert "not within" in outcomes["flawed"].fault
    assert case.problem(CPU).is_fused == bool(case.ending)


def test_numpys_integer_product_is_an_exact_peer(bench):
    (row,) = workloads.select(CPU, ["quantized"])
    found = measure(bench, dataclasses.replace(row, subject=small(row), seconds=0))
    assert (found.error, list(found.peers), list(found.notes)) == (None, ["NumPy int32"], [])
