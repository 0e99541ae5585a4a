"""Measures one workload in this process."""

from __future__ import annotations

from typing import Any

import gemmsmith as gs
from gemmsmith.bench import contenders
from gemmsmith.bench.case import Case
from gemmsmith.bench.limits import limits_of
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.rows import (
    contractions,
    extremes,
    fused,
    host_costs,
    language_models,
    layers,
    lists,
    models,
    ragged,
    structured,
    weights,
)
from gemmsmith.bench.workbench import Checked, Contender, Workbench, describe
from gemmsmith.bench.workloads import Workload, usual_peers
from gemmsmith.core.errors import UnavailableError
from gemmsmith.planner.algorithm import Family

PEERS = contenders.PEERS | fused.PEERS | ragged.PEERS | lists.PEERS | weights.PEERS
PROBES = contractions.PROBES | host_costs.PROBES | layers.PROBES | models.PROBES | language_models.PROBES


def measure(bench: Workbench, workload: Workload) -> Measurement:
    """The workload's first row."""
    return measure_rows(bench, workload)[0]


def measure_rows(bench: Workbench, workload: Workload) -> list[Measurement]:
    """Never raises: a row that needs something absent is skipped, and any other error is the row's result."""
    try:
        subject = workload.subject
        if isinstance(subject, str):
            return [PROBES[subject](bench, workload)]
        # The cuBLAS peer follows the mode too, as far as it has one.
        with gs.precision(subject.precision if isinstance(subject, Case) else "full"):
            return _product(bench, subject, workload)
    except UnavailableError as error:
        return [Measurement(notes=[f"Skipped: {error}."])] * len(workload.rows)
    except Exception as error:
        return [Measurement(error=describe(error))] * len(workload.rows)


def _operands(bench: Workbench, case: Case | lists.ListCase) -> Checked:
    if isinstance(case, lists.ListCase):
        return lists.ListOperands(case, bench.allocate, bench.rotated_bytes)
    if isinstance(case, weights.WeightsCase):
        return weights.WeightsOperands(case, bench.allocate, bench.rotated_bytes)
    if isinstance(case, ragged.RaggedCase):
        return ragged.RaggedOperands(case, bench.allocate, bench.rotated_bytes)
    if isinstance(case, fused.FusedCase):
        return fused.FusedOperands(case, bench.allocate, bench.rotated_bytes)
    if isinstance(case, extremes.ExtremeCase):
        return extremes.ExtremeOperands(case, bench.allocate, bench.rotated_bytes)
    if isinstance(case, structured.UpdateCase):
        return structured.UpdateOperands(case, bench.rotated_bytes)
    return bench.operands(case)


def _entry(
    bench: Workbench, case: Case | lists.ListCase, arrays: tuple[Any, ...], impl: Family | None
) -> tuple[str, Contender]:
    """The implementation that serves one set of the operands, and our contender."""
    if isinstance(case, lists.ListCase):
        return lists.served_by(arrays[::3], arrays[1::3], impl), lists.ours(bench, impl)
    if isinstance(case, weights.WeightsCase):
        x, weight, _, *ends = arrays
        server = contenders.served_by(case.product, x, weight.quantized.mT, *ends, impl=impl)
        return server, weights.ours(bench, case, impl)
    if isinstance(case, ragged.RaggedCase):
        x, other, _, *ends = arrays
        return contenders.served_by(case.product, x, other, *ends, impl=impl), ragged.ours(bench, case, impl)
    if isinstance(case, fused.FusedCase):
        a, b, out, *extras = arrays
        server = contenders.served_by(a, b, out=out, impl=impl, **case.keywords(*extras))
        return server, fused.ours(bench, case, impl)
    server = contenders.served_by(*structured.factors(case, *arrays[:2]), impl=impl)
    return server, structured.ours(case, contenders.ours(bench, impl))


def _peer(name: str, bench: Workbench, case: Case | lists.ListCase) -> Contender:
    """Raises `UnavailableError` if its library is absent."""
    if isinstance(case, Case) and case.structure:
        return structured.PEERS[name](bench, case)
    return PEERS[name](bench)


def _product(bench: Workbench, case: Case | lists.ListCase, workload: Workload) -> list[Measurement]:
    operands, notes = _operands(bench, case), []
    entries = {f"gemmsmith {x.impl}": _entry(bench, case, operands.sets[0], x.impl) for x in workload.rows}
    field = {name: contender for name, (_, contender) in entries.items()}
    for name in usual_peers(bench.device) if workload.peers is None else workload.peers:
        try:
            field[name] = _peer(name, bench, case)
        except UnavailableError as error:
            notes.append(f"{name} is left out: {error}.")

    outcomes = bench.compare(operands, field, workload.seconds)
    ours = [(server, outcomes.pop(name)) for name, (server, _) in entries.items()]
    # A peer that trades accuracy for speed still counts: it is what its users get.
    peers = {name: peer.seconds for name, peer in outcomes.items() if peer.seconds is not None}
    for name, peer in outcomes.items():
        if peer.fault is not None:
            state = f"is less accurate on {case}" if name in peers else "is left out"
            notes.append(f"{name} {state}: {peer.fault}.")
    limit = _limit_seconds(bench, case)
    return [Measurement(None if x.fault else x.seconds, peers, by, x.fault, notes, limit) for by, x in ours]


def _limit_seconds(bench: Workbench, case: Case | lists.ListCase) -> float | None:
    limits = limits_of(bench.device, bench.rotated_bytes)
    cases = case.products if isinstance(case, lists.ListCase) else (case,)
    return limits and limits.seconds([problem_of(each, bench.device) for each in cases], case.flops)
