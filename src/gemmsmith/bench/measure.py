"""Measures one workload in this process."""

from __future__ import annotations

import gemmsmith as gs
from gemmsmith.bench import contenders
from gemmsmith.bench.case import Case
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.rows import fused, host_costs, lists, models, ragged, structured
from gemmsmith.bench.workbench import Checked, Contender, Workbench, describe
from gemmsmith.bench.workloads import Workload, usual_peers
from gemmsmith.core.errors import UnavailableError
from gemmsmith.planner.algorithm import Family

_OURS = "gemmsmith"
PEERS = contenders.PEERS | fused.PEERS | ragged.PEERS | lists.PEERS
PROBES = host_costs.PROBES | models.PROBES


def measure(bench: Workbench, workload: Workload) -> Measurement:
    """Never raises: a row that needs something absent is skipped, and any other error is the row's result."""
    try:
        subject = workload.subject
        if isinstance(subject, str):
            return PROBES[subject](bench, workload)
        # The cuBLAS peer follows the mode too, as far as it has one.
        with gs.precision(subject.precision if isinstance(subject, Case) else "full"):
            return _product(bench, subject, workload)
    except UnavailableError as error:
        return Measurement(notes=[f"Skipped: {error}."])
    except Exception as error:
        return Measurement(error=describe(error))


def _entry(
    bench: Workbench, case: Case | lists.ListCase, impl: Family | None
) -> tuple[Checked, str, Contender]:
    """The operands, the implementation that serves them, and our contender."""
    operands: Checked
    if isinstance(case, lists.ListCase):
        operands = lists.ListOperands(case, bench.allocate, bench.rotated_bytes)
        first = operands.sets[0]
        return operands, lists.served_by(first[::3], first[1::3], impl), lists.ours(bench, impl)
    if isinstance(case, ragged.RaggedCase):
        operands = ragged.RaggedOperands(case, bench.allocate, bench.rotated_bytes)
        x, other, _, ends = operands.sets[0]
        server = contenders.served_by(case.product, x, other, ends, impl=impl)
        return operands, server, ragged.ours(bench, case, impl)
    if isinstance(case, fused.FusedCase):
        operands = fused.FusedOperands(case, bench.allocate, bench.rotated_bytes)
        a, b, out, *extras = operands.sets[0]
        server = contenders.served_by(a, b, out=out, impl=impl, **case.keywords(*extras))
        return operands, server, fused.ours(bench, case, impl)
    operands = bench.operands(case)
    server = contenders.served_by(*structured.factors(case, *operands.sets[0][:2]), impl=impl)
    return operands, server, structured.ours(case, contenders.ours(bench, impl))


def _peer(name: str, bench: Workbench, case: Case | lists.ListCase) -> Contender:
    """Raises `UnavailableError` if its library is absent."""
    if isinstance(case, Case) and case.structure:
        return structured.PEERS[name](bench, case)
    return PEERS[name](bench)


def _product(bench: Workbench, case: Case | lists.ListCase, workload: Workload) -> Measurement:
    operands, impl, contender = _entry(bench, case, workload.impl)
    field, notes = {_OURS: contender}, []
    for name in usual_peers(bench.device) if workload.peers is None else workload.peers:
        try:
            field[name] = _peer(name, bench, case)
        except UnavailableError as error:
            notes.append(f"{name} is left out: {error}.")

    outcomes = bench.compare(operands, field, workload.seconds)
    ours = outcomes.pop(_OURS)
    # A peer that trades accuracy for speed still counts: it is what its users get.
    peers = {name: peer.seconds for name, peer in outcomes.items() if peer.seconds is not None}
    for name, peer in outcomes.items():
        if peer.fault is not None:
            state = f"is less accurate on {case}" if name in peers else "is left out"
            notes.append(f"{name} {state}: {peer.fault}.")
    return Measurement(None if ours.fault else ours.seconds, peers, impl, ours.fault, notes)
