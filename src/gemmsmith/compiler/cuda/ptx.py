"""The PTX spelling of each instruction of Machine IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gemmsmith.compiler.cuda.expressions import expression
from gemmsmith.compiler.cuda.scalars import UNSIGNED, type_name
from gemmsmith.compiler.cuda.source import CudaSource, Effects, Slot
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith
from gemmsmith.ir import machine as m
from gemmsmith.ir.arith import cast, constant
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.machine import Registers
from gemmsmith.ir.signature import TensorMap

# A PTX instruction with Machine IR operands, and the call that runs it.


@dataclass(frozen=True)
class Results:
    """Variables that the instruction binds. `zeroed` ones are 0 if it does not write them."""

    variables: Var | tuple[Var, ...]
    zeroed: bool = False


@dataclass(frozen=True)
class Written:
    """Registers that the instruction overwrites, or reads and overwrites."""

    registers: Registers
    also_read: bool = True


@dataclass(frozen=True)
class Predicate:
    condition: Expr


@dataclass(frozen=True)
class MapAddress:
    """Where a tensor map lies among the parameters: that of one entry, if the launch passes a list."""

    tensor_map: TensorMap
    entry: Expr | None = None


# Tuples and registers are vector operands: `$name` stands for them with their braces.
Operand = Expr | tuple[Expr, ...] | Registers | MapAddress | Results | Written | Predicate


@dataclass(frozen=True)
class Instruction:
    """A PTX template and its operands."""

    template: str
    operands: Mapping[str, Operand] = field(default_factory=dict)
    effects: Effects = "memory"
    # For the helper, where the template's last mnemonic does not describe it.
    name: str = ""


def ptx(template: str, **operands: Operand) -> Instruction:
    """An instruction that no memory access may move across."""
    return Instruction(template, operands)


def word(value: Expr) -> Expr:
    """An integer for a 32-bit register."""
    return value if value.dtype.itemsize == 4 else cast(value, dtypes.int32)


def emit(source: CudaSource, instruction: Instruction) -> None:
    passed = [_pass(source, name, operand) for name, operand in instruction.operands.items()]
    slots = tuple(slot for slot, _ in passed)
    helper = source.helpers.instruction(instruction.template, slots, instruction.effects, instruction.name)
    source.line(f"{helper}({', '.join(text for _, text in passed)});")


def _pass(source: CudaSource, name: str, operand: Operand) -> tuple[Slot, str]:
    """The helper's parameter for an operand, and the call's arguments for it."""
    match operand:
        case Expr():
            return Slot(name, operand.dtype), expression(source, operand)
        case tuple():
            values = ", ".join(expression(source, value) for value in operand)
            return Slot(name, operand[0].dtype, length=len(operand)), values
        case Predicate(condition):
            return Slot(name, dtypes.bool_, "predicate"), expression(source, condition)
        case MapAddress(tensor_map, entry):
            element = "" if entry is None else f".at[{expression(source, entry)}]"
            return Slot(name, dtypes.uint64), f"u64(&{source.name_of(tensor_map)}{element})"
        case Registers(file, start, count):
            return Slot(name, file.dtype, length=count, array=True), f"&{source.name_of(file)}[{start}]"
        case Written(registers, also_read):
            slot, text = _pass(source, name, registers)
            return slot._replace(access="update" if also_read else "write"), text
        case Results(variables, zeroed):
            each = (variables,) if isinstance(variables, Var) else variables
            names = [source.declare(var) for var in each]
            source.line(
                f"{type_name(each[0].dtype)} {', '.join(f'{n} = 0' if zeroed else n for n in names)};"
            )
            length = None if isinstance(variables, Var) else len(each)
            return Slot(name, each[0].dtype, "update" if zeroed else "write", length), ", ".join(names)


# Loads, stores, atomics and asynchronous copies.
#
# Each is volatile assembly, so the C++ compiler keeps it in order with barriers and fences. The PTX itself is
# not volatile: ptxas still issues independent loads together.

_SPACES = {"global": "global", "shared": "shared", "cluster": "shared::cluster"}


def _spell_memory(statement: m.Statement, target: Target) -> Instruction | None:
    match statement:
        case m.Load():
            return _load(statement)
        case m.Store():
            return _store(statement)
        case m.Atomic() if has_instruction(statement, target):
            return _add_vector(statement) if statement.further else _atomic(statement)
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
        case m.TmaPrefetch(tensor_map, coordinates):
            template = f"cp.async.bulk.prefetch.tensor.{len(coordinates)}d.L2.global [$map, $at];"
            return ptx(template, map=MapAddress(tensor_map), at=tuple(map(word, coordinates)))
        case m.StoreAsync():
            return _store_async(statement)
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


def _store_async(store: m.StoreAsync) -> Instruction:
    vector = f".v{len(store.values)}" if len(store.values) > 1 else ""
    return ptx(
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{vector}.b32 [$at], $value, [$barrier];",
        at=word(store.address),
        value=store.values if vector else store.values[0],
        barrier=word(store.barrier),
    )


def guarded_store(store: m.Store, condition: Expr) -> Instruction:
    plain = _store(store)
    return ptx(f"@$wanted {plain.template}", **plain.operands, wanted=Predicate(condition))


def has_instruction(atomic: m.Atomic, target: Target) -> bool:
    dtype = atomic.value.dtype
    if not dtype.is_float:
        return True
    is_lacking = dtype is dtypes.tfloat32 or (dtype is dtypes.bfloat16 and target.capability < 90)
    return atomic.operator == "add" and not is_lacking


def _add_vector(atomic: m.Atomic) -> Instruction:
    values, kind = (atomic.value, *atomic.further), type_name(atomic.value.dtype)
    if atomic.value.dtype.itemsize == 2:
        values, kind = tuple(arith.pack(values[at : at + 2]) for at in range(0, len(values), 2)), f"{kind}x2"
    form = f"{'.noftz' if kind != 'f32' else ''}{f'.v{len(values)}' if values[1:] else ''}.{kind}"
    template = f"red.relaxed.gpu.global.add{form} [$address], $value;"
    return ptx(template, address=atomic.address, value=values if values[1:] else values[0])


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


def compare_and_swap_loop(source: CudaSource, atomic: m.Atomic) -> None:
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
    # GPUs from sm_120 on emulate the cluster form in software.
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


# Barriers, fences, waits and exchanges within a warp.

_FENCES = {
    "proxy.async": "fence.proxy.async.shared::cta;",
    "mbarrier_init": "fence.mbarrier_init.release.cluster;",
    "gpu": "fence.acq_rel.gpu;",
    "wgmma": "wgmma.fence.sync.aligned;",
    "tcgen05.before_thread_sync": "tcgen05.fence::before_thread_sync;",
    "tcgen05.after_thread_sync": "tcgen05.fence::after_thread_sync;",
}
_COMMITS = {
    "cp.async": "cp.async.commit_group",
    "cp.async.bulk": "cp.async.bulk.commit_group",
    "wgmma": "wgmma.commit_group.sync.aligned",
}
_WAITS = {
    "cp.async": "cp.async.wait_group",
    "cp.async.bulk": "cp.async.bulk.wait_group",
    "cp.async.bulk.read": "cp.async.bulk.wait_group.read",
    "wgmma": "wgmma.wait_group.sync.aligned",
}
_ELECT = ".reg .pred elected;\nelect.sync _|elected, 0xffffffff;\nselp.u16 $d, 1, 0, elected;"
# The driver passes the workspace of a cooperative launch in two registers. Its second word is the counter.
_SYNC_GRID = """\
.reg .b32 high, low, before, now; .reg .b64 workspace; .reg .pred waits;
mov.u32 high, %%envreg1; mov.u32 low, %%envreg2; mov.b64 workspace, {low, high};
atom.release.gpu.add.u32 before, [workspace+4], $weight;
again: ld.acquire.gpu.u32 now, [workspace+4];
xor.b32 now, now, before; setp.ge.s32 waits, now, 0;
@waits bra again;"""


def _spell_synchronisation(statement: m.Statement, target: Target) -> Instruction | None:
    match statement:
        case m.Fence(kind):
            return ptx(_FENCES[kind])
        case m.CommitGroup(queue):
            return ptx(f"{_COMMITS[queue]};")
        case m.WaitGroup(queue, pending):
            return ptx(f"{_WAITS[queue]} {pending};")
        case m.Shuffle(result, value, mode, lane, mask):
            operands: dict[str, Operand] = {"d": Results(result), "value": value, "lane": word(lane)}
            return Instruction(f"shfl.sync.{mode}.b32 $d, $value, $lane, 31, {mask:#x};", operands, "ordered")
        case m.Vote(result, condition, mask):
            operands = {"d": Results(result), "holds": Predicate(condition)}
            return Instruction(f"vote.sync.ballot.b32 $d, $holds, {mask:#x};", operands, "ordered")
        case m.SyncGrid(weight):
            return Instruction(_SYNC_GRID, {"weight": weight}, name="sync_grid")
        case m.Elect(result):
            return Instruction(_ELECT, {"d": Results(result)}, "ordered", name="elect_sync")
        case m.SyncWarp(mask):
            return ptx(f"bar.warp.sync {mask:#x};")
        case m.SyncThreads():
            return _sync_threads(statement)
        case m.ClusterArrive(order):
            return ptx(f"barrier.cluster.arrive.{order}.aligned;")
        case m.ClusterWait():
            return ptx("barrier.cluster.wait.acquire.aligned;")
        case m.SetMaxRegisters(count, increase):
            return ptx(f"setmaxnreg.{'inc' if increase else 'dec'}.sync.aligned.u32 {count};")
        case m.GridDependency(action):
            return ptx(f"griddepcontrol.{action};")
    return _mbarrier(statement, target)


def _sync_threads(sync: m.SyncThreads) -> Instruction:
    threads = "" if sync.threads is None else f", {sync.threads}"
    if constant(sync.barrier) is not None:
        return ptx(f"bar.sync {constant(sync.barrier)}{threads};")
    return ptx(f"bar.sync $barrier{threads};", barrier=word(sync.barrier))


def _mbarrier(statement: m.Statement, target: Target) -> Instruction | None:
    match statement:
        case m.MbarrierInit(address, count):
            return ptx(f"mbarrier.init.shared::cta.b64 [$barrier], {count};", barrier=word(address))
        case m.MbarrierArrive():
            return _arrive(statement)
        case m.MbarrierExpect(address, size):
            template = "mbarrier.expect_tx.shared::cta.b64 [$barrier], $bytes;"
            return ptx(template, barrier=word(address), bytes=word(size))
        case m.MbarrierWait():
            return _wait(statement, target)
        case m.CopyAsyncArrive(address):
            return ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];", barrier=word(address))
    return None


def _arrive(arrive: m.MbarrierArrive) -> Instruction:
    scope = ".release.cluster" if arrive.scope == "cluster" else ""
    form = f"{scope}.shared::{'cluster' if arrive.remote else 'cta'}.b64 _, [$barrier]"
    barrier = word(arrive.address)
    if arrive.expect_bytes is None:
        return ptx(f"mbarrier.arrive{form};", barrier=barrier)
    return ptx(f"mbarrier.arrive.expect_tx{form}, $bytes;", barrier=barrier, bytes=word(arrive.expect_bytes))


def _wait(wait: m.MbarrierWait, target: Target) -> Instruction:
    test = "try_wait" if target.capability >= 90 else "test_wait"
    scope = ".acquire.cluster" if wait.scope == "cluster" else ""
    template = (
        ".reg .pred over;\n"
        f"again: mbarrier.{test}.parity{scope}.shared::cta.b64 over, [$barrier], $parity;\n"
        "@!over bra again;"
    )
    operands = {"barrier": word(wait.address), "parity": word(wait.parity)}
    return Instruction(template, operands, name=f"mbarrier_wait{scope}")


# `mma.sync`, the tensor-core instruction that every target has.


def _spell_mma(statement: m.Statement, target: Target) -> Instruction | None:
    if not isinstance(statement, m.Mma):
        return None
    d, a, b = map(type_name, (statement.d_type, statement.a_type, statement.b_type))
    shape = "m{}n{}k{}".format(*statement.shape)
    operands: dict[str, Operand] = {"d": Written(statement.d), "a": statement.a, "b": statement.b}
    return Instruction(
        f"mma.sync.aligned.{shape}.row.col.{d}.{a}.{b}.{d} $d, $a, $b, $d;", operands, "ordered"
    )


# Hopper's warpgroup products.


def _spell_wgmma(statement: m.Statement, target: Target) -> Instruction | None:
    match statement:
        case m.Wgmma():
            return _wgmma(statement)
        case m.PinRegisters(registers):
            return Instruction("", {"d": Written(registers)}, name="pin_registers")
    return None


def _wgmma(product: m.Wgmma) -> Instruction:
    types = ".".join(map(type_name, (product.d_type, product.a_type, product.b_type)))
    form = f"m64n{product.n}k{32 // product.a_type.itemsize}.{types}"
    arguments = ", ".join(["$d, $a, $b, $accumulate", *map(str, _immediates(product))])
    operands: dict[str, Operand] = {
        "d": Written(product.d),
        "a": product.a,
        "b": product.b,
        "accumulate": Predicate(product.accumulate),
    }
    return Instruction(f"wgmma.mma_async.sync.aligned.{form} {arguments};", operands, name=f"wgmma.{form}")


def _immediates(product: m.Wgmma) -> list[int]:
    """The signs of A and B, then which are transposed, as far as these types have them."""
    if product.a_type.is_integer:
        return []
    if product.a_type.itemsize != 2:
        return [1, 1]
    a_major = [] if isinstance(product.a, m.Registers) else [int(product.a_mn_major)]
    return [1, 1, *a_major, int(product.b_mn_major)]


# Blackwell's products and tensor memory.

_REGISTERS_PER_REPEAT = {"32x32b": 1, "16x256b": 4}


def _spell_tcgen05(statement: m.Statement, target: Target) -> Instruction | None:
    match statement:
        case m.TmemAllocate(slot, columns, pair):
            return ptx(
                f"tcgen05.alloc{_group(pair)}.sync.aligned.shared::cta.b32 [$slot], {columns};",
                slot=word(slot),
            )
        case m.TmemRelinquish(pair):
            return ptx(f"tcgen05.relinquish_alloc_permit{_group(pair)}.sync.aligned;")
        case m.TmemFree(address, columns, pair):
            return ptx(f"tcgen05.dealloc{_group(pair)}.sync.aligned.b32 $at, {columns};", at=word(address))
        case m.Tcgen05Mma():
            return _tcgen05_mma(statement)
        case m.Tcgen05Copy(address, source, pair):
            return ptx(
                f"tcgen05.cp{_group(pair)}.32x128b.warpx4 [$at], $rows;", at=word(address), rows=source
            )
        case m.Tcgen05Commit():
            return _commit(statement)
        case m.TmemLoad(shape, registers, address, packed):
            form = _transfer_form(shape, registers, ".pack::16b" if packed else "")
            return ptx(
                f"tcgen05.ld{form} $d, [$at];", d=Written(registers, also_read=False), at=word(address)
            )
        case m.TmemStore(shape, address, registers, packed):
            form = _transfer_form(shape, registers, ".unpack::16b" if packed else "")
            return ptx(f"tcgen05.st{form} [$at], $value;", at=word(address), value=registers)
        case m.TmemWait(access):
            return ptx(f"tcgen05.wait::{access}.sync.aligned;")
    return None


def _group(pair: bool) -> str:
    return f".cta_group::{2 if pair else 1}"


def _transfer_form(shape: m.TmemShape, registers: m.Registers, packing: str) -> str:
    return f".sync.aligned.{shape}.x{registers.count // _REGISTERS_PER_REPEAT[shape]}{packing}.b32"


def _tcgen05_mma(product: m.Tcgen05Mma) -> Instruction:
    a = "[$a]" if product.a_in_tmem else "$a"
    shape, form, scaled = arith.const(product.instruction_descriptor, dtypes.uint32), str(product.kind), ""
    scales: dict[str, Operand] = {}
    if product.scales:
        scales = {"scale_a": word(product.scales[0]), "scale_b": word(product.scales[1])}
        shape, form, scaled = (
            arith.add(shape, product.scales[2]),
            f"{form}.block_scale",
            " [$scale_a], [$scale_b],",
        )
    return ptx(
        f"tcgen05.mma{_group(product.pair)}.kind::{form} [$d], {a}, $b, $shape,{scaled} $accumulate;",
        d=word(product.d),
        a=word(product.a) if product.a_in_tmem else product.a,
        b=product.b,
        shape=shape,
        **scales,
        accumulate=Predicate(product.accumulate),
    )


def _commit(commit: m.Tcgen05Commit) -> Instruction:
    start = f"tcgen05.commit{_group(commit.pair)}.mbarrier::arrive::one.shared::cluster"
    barrier = word(commit.barrier)
    if commit.multicast is None:
        return ptx(f"{start}.b64 [$barrier];", barrier=barrier)
    ranks = arith.cast(commit.multicast, dtypes.uint16)
    return ptx(f"{start}.multicast::cluster.b64 [$barrier], $ranks;", barrier=barrier, ranks=ranks)


# Each gives None for a statement of another family.
SPELLERS = (_spell_memory, _spell_synchronisation, _spell_mma, _spell_wgmma, _spell_tcgen05)
