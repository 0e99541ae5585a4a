import pytest

from gemmsmith.bench import measure, workloads
from gemmsmith.bench.case import LAYOUTS
from gemmsmith.bench.rows import structured
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU, Device

CARD = Device("cuda")


def groups_of(rows):
    return list(dict.fromkeys(row.group for row in rows))


@pytest.mark.parametrize("device", [CPU, CARD])
def test_every_row_names_what_exists(device):
    for row in workloads.select(device):
        assert not isinstance(row.subject, str) or row.subject in measure.PROBES
        assert set(row.peers or workloads.usual_peers(device)) <= set(
            structured.PEERS if row.group == "structured" else measure.PEERS
        )
        assert row.goal.floor is None or row.goal.allowance is None


def test_groups_come_once_and_in_the_order_asked():
    rows = workloads.select(CARD, ["odd", "decode", "odd"])
    assert [row.group for row in rows] == ["odd"] * 3 + ["decode"] * 4


def test_a_quick_run_has_the_sweep_only_when_asked():
    assert groups_of(workloads.select(CARD, quick=True)) == [
        "dense",
        "decode",
        "odd",
        "batched",
        "float32",
        "host",
    ]
    assert workloads.select(CARD, ["sweep"], quick=True) == workloads.select(CARD, ["sweep"])[:20]


def test_an_unknown_group_lists_those_of_the_device():
    with pytest.raises(ArgumentError, match="cpu has no group 'decode': use any of dense, 16-bit"):
        workloads.select(CPU, ["decode"])


def test_the_sweep_is_seeded_varied_and_bounded():
    cases = [row.subject for row in workloads.select(CARD, ["sweep"])]
    assert cases == workloads.random_cases(200) != workloads.random_cases(200, seed=1)
    sizes = [size for case in cases for size in (case.m, case.n, case.k)]
    assert min(sizes) == 1
    assert 12000 < max(sizes) <= 16384
    assert sum(size % 2 for size in sizes) > 100
    assert sum(case.m % 8 == case.n % 8 == case.k % 8 == 0 for case in cases) > 70
    assert 25 < sum(case.batch > 1 for case in cases) < 75
    assert {case.layout for case in cases} == set(LAYOUTS)
    assert {case.dtype.name for case in cases} == {"float16", "bfloat16", "float32"}
    assert all(case.flops <= 2**37 and case.nbytes <= 2**28 for case in cases)
