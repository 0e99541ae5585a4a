import dataclasses

import pytest

import gemmsmith as gs
from gemmsmith.bench import workloads
from gemmsmith.bench.measure import measure
from gemmsmith.bench.rows import weights
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.core.view import CPU, Device

ROWS = {
    (x.subject.format, x.subject.experts): x for x in workloads.select(Device("cuda"), ["weight-formats"])
}


def small(row):
    return dataclasses.replace(row.subject, m=96, n=40, k=256)


@pytest.mark.parametrize("row", ROWS.values(), ids=map(str, ROWS))
def test_a_row_is_checked_and_timed(row):
    row = dataclasses.replace(row, subject=small(row), peers=("our bfloat16",), seconds=0)
    found = measure(Workbench(CPU, rotated_bytes=1), row)
    assert (found.error, list(found.peers)) == (None, ["our bfloat16"])
    assert row.subject.problem(CPU).b.quantization.format == row.subject.format


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_the_check_tells_the_quantised_weights_from_the_original_ones(name):
    bench = Workbench(CPU, rotated_bytes=1)
    flawed = Contender(lambda x, weight, out: gs.matmul(x, weight.dense.T, out=out))
    operands = weights.WeightsOperands(small(ROWS[name, 0]), bench.allocate, 1)
    assert "not within" in bench.compare(operands, {"flawed": flawed}, seconds=0)["flawed"].fault
