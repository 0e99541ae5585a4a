"""The row that times products under `jax.jit`."""

import pytest

import gemmsmith as gs
from gemmsmith.bench.results import Goal
from gemmsmith.bench.rows.host_costs import chain_under_jit
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import UNDER_JIT, Workload
from gemmsmith.core.view import CPU
from support.machines import CARD

jax = pytest.importorskip("jax")
ROW = Workload("host", UNDER_JIT, Goal(), seconds=0)


@pytest.mark.parametrize("device", [CPU, pytest.param(CARD, marks=pytest.mark.gpu)], ids=str)
def test_it_is_timed_beside_jaxs_own(device):
    measured = chain_under_jit(Workbench(device), ROW)
    assert measured.error is None and measured.seconds > 0 and list(measured.peers) == ["JAX"]


def test_a_wrong_result_has_no_time(monkeypatch):
    monkeypatch.setattr(gs, "matmul", lambda a, b, impl: a)
    assert chain_under_jit(Workbench(CPU), ROW).error == "the result is wrong"
