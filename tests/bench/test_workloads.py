import pytest

from gemmsmith.bench import layers, measure, workloads
from gemmsmith.bench.case import LAYOUTS, Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.rows import structured
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch.ranking import rank
from support.planning import IdleGpu

CARD = Device("cuda")


def groups_of(rows):
    return list(dict.fromkeys(row.group for row in rows))


@pytest.mark.parametrize("device", [CPU, CARD])
def test_every_row_names_what_exists(device):
    for row in workloads.select(device):
        assert not isinstance(row.subject, str) or row.subject in measure.PROBES
        assert set(row.peers or workloads.usual_peers(device)) <= set(
            structured.PEERS if getattr(row.subject, "structure", "") else measure.PEERS
        )
        assert row.goal.floor is None or row.goal.allowance is None


def test_every_kind_of_case_can_be_planned_without_its_arrays():
    cases = (row.subject for row in workloads.select(CARD) if isinstance(row.subject, Case))
    for case in {(type(x), x.dtype, x.structure): x for x in cases}.values():
        assert rank(problem_of(case, CPU), IdleGpu(), None).ranked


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


def test_the_published_layers_have_a_row_for_the_default_and_one_for_our_kernels():
    rows = [row for each in workloads.select(CARD, ["layers"]) for row in each.rows]
    assert [row.impl for row in rows] == [None, "tile"] * 120
    names = {str(row.subject) for row in rows}
    assert len(names) == 120
    assert {"bfloat16 nt 750,768,3072", "bfloat16 nn 6000,18944,3584", "bfloat16 tn 3584,18944,6000"} <= names


def test_drawn_layers_are_seeded_varied_aligned_and_unpublished():
    products = layers.draw(3, 1000)
    assert products[:50] == layers.draw(3, 50) != layers.draw(4, 50)
    assert len(set(products)) == 1000
    assert 150 < sum(x.layout != "nt" for x in products) < 250
    tokens = [x.m for x in products if x.layout == "nt"]
    assert (
        min(tokens) == 1 and max(tokens) > 12000 and 0.4 < sum(m <= 128 for m in tokens) / len(tokens) < 0.6
    )
    weights = {frozenset((x.m, x.n) if x.layout == "tn" else (x.n, x.k)) for x in products}
    assert len(weights) > 400 and not weights & set(map(frozenset, layers.PUBLISHED_WEIGHTS))
    assert all(size % 16 == 0 for pair in weights for size in pair)


@pytest.mark.parametrize("group", workloads.DRAWN_GROUPS)
def test_a_seed_gives_a_group_other_problems(group):
    usual, drawn = (workloads.select(CARD, [group], draw=x) for x in (None, workloads.Draw(5)))
    assert len(usual) == len(drawn) and not set(usual) & set(drawn)
    assert workloads.select(CARD, [group], draw=workloads.Draw(5, 7)) == drawn[:7]
