"""Loads, stores, atomics and asynchronous copies.

Each is volatile assembly, so the C++ compiler keeps it in order with barriers and fences. The PTX itself is
not volatile: ptxas still issues independent loads together.
"""

from __future__ import annotations

from gemmsmith.compiler.cuda.expressions import expression
from gemmsmith.compiler.cuda.instructions import (
    Instruction,
    MapAddress,
    Operand,
    Predicate,
    Results,
    emit,
    ptx,
    word,
)
from gemmsmith.compiler.cuda.scalars import UNSIGNED, type_name
from gemmsmith.compiler.cuda.source import Source
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith
from gemmsmith.ir import machine as m
from gemmsmith.ir.expr import Expr, Var

_SPACES = {"global": "global", "shared": "shared", "cluster": "shared::cluster"}


def spell(statement: m.Statement, target: Target) -> Instruction | None:
    match statement:
        case m.Load():
            return _load(statement)
        case m.Store():
            return _store(statement)
        case m.Atomic() if has_instruction(statement, target):
            return _atomic(statement)
        case m.LoadMatrix(results, address, transposed):
            form = _matrix_form(len(results), transposed)
            return ptx(f"ldmatrix{form} $d, [$address];", d=Results(results), address=word(address))
        case m.StoreMatrix(address, values, transposed):
            form = _matrix_form(len(values), transposed)
            return ptx(f"stmatrix{form} [$address], $value;", address=word(address), value=values)
        case m.MapShared(result, address, rank):
            operands: dict[str, Operand] = {
                "d": Results(result),
                "address": word(address),
                "rank": word(rank),
            }
            return Instruction("mapa.shared::cluster.u32 $d, $address, $rank;", operands, "pure")
        case m.CopyAsync():
            return _copy_async(statement)
        case m.TmaLoad():
            return _tma_load(statement, target)
        case m.TmaStore():
            return _tma_store(statement)
        case m.PrefetchTensorMap(tensor_map):
            return ptx("prefetch.tensormap [$map];", map=MapAddress(tensor_map))
    return None


def _address(space: m.Space, address: Expr) -> Expr:
    return address if space == "global" else word(address)


def _access(space: m.Space, order: str | None, dtype: DType, count: int = 1) -> str:
    ordering = f".{order}.gpu" if order else ""
    vector = f".v{count}" if count > 1 else ""
    return f"{ordering}.{_SPACES[space]}{vector}.b{dtype.bits}"


def _matrix_form(count: int, transposed: bool) -> str:
    return f".sync.aligned.m8n8.x{count}{'.trans' if transposed else ''}.shared.b16"


def _load(load: m.Load) -> Instruction:
    results = load.results if len(load.results) > 1 else load.results[0]
    template = (
        f"ld{_access(load.space, load.order, load.results[0].dtype, len(load.results))} $d, [$address];"
    )
    address = _address(load.space, load.address)
    if load.predicate is None or load.predicate == arith.TRUE:
        return ptx(template, d=Results(results), address=address)
    zeroed = Results(results, zeroed=True)
    return ptx(f"@$wanted {template}", d=zeroed, address=address, wanted=Predicate(load.predicate))


def _store(store: m.Store) -> Instruction:
    access = _access(store.space, store.order, store.values[0].dtype, len(store.values))
    value = store.values if len(store.values) > 1 else store.values[0]
    return ptx(f"st{access} [$address], $value;", address=_address(store.space, store.address), value=value)


def guarded_store(store: m.Store, condition: Expr) -> Instruction:
    plain = _store(store)
    return ptx(f"@$wanted {plain.template}", **plain.operands, wanted=Predicate(condition))


def has_instruction(atomic: m.Atomic, target: Target) -> bool:
    dtype = atomic.value.dtype
    if not dtype.is_float:
        return True
    is_lacking = dtype is dtypes.tfloat32 or (dtype is dtypes.bfloat16 and target.capability < 90)
    return atomic.operator == "add" and not is_lacking


def _atomic(atomic: m.Atomic) -> Instruction:
    dtype = atomic.value.dtype
    kind = "u64" if dtype is dtypes.int64 and atomic.operator == "add" else type_name(dtype)
    exact = ".noftz" if dtype.itemsize == 2 else ""
    form = f".{atomic.order}.gpu.{_SPACES[atomic.space]}.{atomic.operator}{exact}.{kind}"
    address = _address(atomic.space, atomic.address)
    if atomic.result is None and atomic.order in ("relaxed", "release"):
        return ptx(f"red{form} [$address], $value;", address=address, value=atomic.value)
    old = Results(atomic.result or Var("unused", dtype=dtype))
    return ptx(f"atom{form} $old, [$address], $value;", old=old, address=address, value=atomic.value)


def compare_and_swap_loop(source: Source, atomic: m.Atomic) -> None:
    """An atomic that the hardware lacks. The first guess at the old value is zero."""
    dtype = atomic.value.dtype
    bits = UNSIGNED[dtype.itemsize]
    guess, found = Var("guess", dtype=bits), Var("found", dtype=bits)
    old = arith.bitcast(guess, dtype)
    name = source.declare(guess)
    source.line(f"{type_name(bits)} {name} = 0;")
    source.line("while (true) {")
    with source.indented():
        template = (
            f"atom.{atomic.order}.gpu.{_SPACES[atomic.space]}.cas.b{bits.bits} $d, [$at], $old, $update;"
        )
        update = arith.bitcast(arith.apply(atomic.operator, old, atomic.value), bits)
        at = _address(atomic.space, atomic.address)
        emit(source, ptx(template, d=Results(found), at=at, old=guess, update=update))
        source.line(f"if ({source.name_of(found)} == {name}) break;")
        source.line(f"{name} = {source.name_of(found)};")
    source.line("}")
    if atomic.result is not None:
        value = expression(source, old)
        source.line(f"const {type_name(dtype)} {source.declare(atomic.result)} = {value};")


def _copy_async(copy: m.CopyAsync) -> Instruction:
    # Only whole 16-byte copies can bypass L1.
    start = (
        f"cp.async.{'cg' if copy.size == 16 else 'ca'}.shared.global [$destination], [$source], {copy.size}"
    )
    destination = word(copy.destination)
    if arith.constant(copy.read_bytes) == copy.size:
        return ptx(f"{start};", destination=destination, source=copy.source)
    return ptx(f"{start}, $bytes;", destination=destination, source=copy.source, bytes=word(copy.read_bytes))


def _tma_load(load: m.TmaLoad, target: Target) -> Instruction:
    # Cards from sm_120 on emulate the cluster form in software.
    space = "cta" if target.capability >= 120 and load.multicast is None else "cluster"
    mnemonic = (
        f"cp.async.bulk.tensor.{len(load.coordinates)}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    )
    arguments = "[$destination], [$map, $at], [$barrier]"
    operands: dict[str, Operand] = {
        "destination": word(load.destination),
        "map": MapAddress(load.tensor_map, load.entry),
        "at": tuple(map(word, load.coordinates)),
        "barrier": word(load.barrier),
    }
    if load.multicast is not None:
        mnemonic, arguments = f"{mnemonic}.multicast::cluster", f"{arguments}, $ranks"
        operands["ranks"] = arith.cast(load.multicast, dtypes.uint16)
    if load.pair:
        mnemonic += ".cta_group::2"
    name = "tma_load" if load.multicast is None else "tma_multicast"
    return _with_eviction(name, mnemonic, arguments, operands, load.eviction)


def _tma_store(store: m.TmaStore) -> Instruction:
    form = f"async.bulk.tensor.{len(store.coordinates)}d.global.shared::cta"
    mnemonic = f"cp.reduce.{form}.add.bulk_group" if store.add else f"cp.{form}.bulk_group"
    operands: dict[str, Operand] = {
        "map": MapAddress(store.tensor_map, store.entry),
        "at": tuple(map(word, store.coordinates)),
        "source": word(store.source),
    }
    name = "tma_add" if store.add else "tma_store"
    return _with_eviction(name, mnemonic, "[$map, $at], [$source]", operands, store.eviction)


def _with_eviction(
    name: str, mnemonic: str, arguments: str, operands: dict[str, Operand], eviction: str | None
) -> Instruction:
    if eviction is None:
        return Instruction(f"{mnemonic} {arguments};", operands, name=name)
    policy = f".reg .b64 policy; createpolicy.fractional.L2::evict_{eviction}.b64 policy, 1.0;"
    template = f"{policy}\n{mnemonic}.L2::cache_hint {arguments}, policy;"
    return Instruction(template, operands, name=f"{name}_evict_{eviction}")
