import pytest

from gemmsmith.bench import contenders
from gemmsmith.bench.case import Case
from gemmsmith.bench.measure import measure
from gemmsmith.bench.results import Goal
from gemmsmith.bench.rows import lists
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.bench.workloads import Workload
from gemmsmith.core.view import CPU, Device

CASE = lists.ListCase((Case(5, 16, 8, layout="nt"), Case(9, 16, 24, layout="tn"), Case(2, 16, 8)))


def test_a_list_is_named_by_its_ranges():
    assert str(CASE) == "bfloat16 mixed list of 3: 2-9,16,8-24"


def test_every_product_is_checked():
    bench = Workbench(CPU, rotated_bytes=5000)
    loop = lists.in_a_loop(contenders.ours(bench))
    field = {
        "ours": lists.ours(bench, None),
        "loop": loop,
        "short": Contender(lambda *arrays: loop.multiply(*arrays[:-3])),
        "wrong": Contender(lambda *arrays: loop.multiply(*arrays[:-3], -arrays[-3], *arrays[-2:])),
    }
    operands = lists.ListOperands(CASE, bench.allocate, bench.rotated_bytes)
    faults = {name: found.fault for name, found in bench.compare(operands, field, seconds=0).items()}
    assert len(operands.sets) == 3
    assert faults.pop("wrong").startswith("in product 2, element")
    assert faults == {"ours": None, "loop": None, "short": "32 of 32 elements were never written"}


@pytest.mark.parametrize("device", [CPU, pytest.param(Device("cuda"), marks=pytest.mark.gpu)], ids=str)
def test_a_row_is_checked_and_timed(device):
    row = Workload("lists", CASE, Goal(), peers=("torch.mm loop",), seconds=0)
    found = measure(Workbench(device, rotated_bytes=1), row)
    assert found.error is None
    assert found.impl == ("blas list, 3 on their own" if device == CPU else "tile list")
