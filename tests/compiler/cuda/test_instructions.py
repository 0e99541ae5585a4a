"""Every statement of Machine IR, in each of its forms, assembles for the targets that have it."""

import functools
import itertools

import pytest

from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.core import dtypes as t
from gemmsmith.core.targets import TARGETS
from gemmsmith.ir import arith, walk
from gemmsmith.ir import machine as m
from gemmsmith.ir.arith import const
from gemmsmith.ir.expr import Var
from gemmsmith.runtime import nvrtc
from gemmsmith.simulator import instructions
from gemmsmith.simulator.program import MODELS, model_of
from support.handwritten import Skeleton, do, register, size

BOTH = (False, True)


class Catalogue(Skeleton):
    """Each method yields the statements of one family."""

    def __init__(self, target):
        super().__init__(target, threads=128)
        self.pointer, self.number = self.scalar("pointer", t.int64), self.scalar("number")
        self.flag, self.descriptor = self.scalar("flag", t.bool_), self.scalar("descriptor", t.uint64)
        self.word, self.at = self.scalar("word", t.uint32), self.shared(arith.mul(self.lane, 16))
        self.files = {d: self.file(f"{d}_file", d, 16) for d in (t.float32, t.int32, t.uint32, t.float64)}
        self.spaces = {"global": self.pointer, "shared": self.at}
        if TARGETS[target].has_tma:
            self.spaces["cluster"] = self.number

    def registers(self, dtype, count):
        return m.Registers(self.files[t.uint32 if dtype is t.float16 else dtype], 0, count)

    def control(self):
        i, half, file = size("i"), Var("half", dtype=t.int32), self.files[t.int32]
        yield do(m.Let, half, arith.floordiv(self.number, 2))
        for unroll, step in ((None, self.number), (False, const(-3)), (True, const(4))):
            stop = const(16) if unroll else half
            skip = do(m.If, self.flag, (do(m.Continue),), (do(m.Assign, register(file, i), i),))
            yield do(m.For, i, const(0), stop, step, (skip,), unroll)
        numbers = (arith.cast(self.number, dtype) for dtype in (t.float32, t.float64, t.int64, t.uint64))
        yield do(m.If, self.flag, (do(m.Print, ("%n", *numbers)), do(m.Trap, '"')))
        yield do(m.Loop, (do(m.If, self.flag, (do(m.Break),)), do(m.SyncWarp)))

    def accesses(self):
        types = (t.bool_, t.int8, t.float8_e5m2, t.bfloat16, t.int16, t.float32, t.uint32, t.int64, t.float64)
        for (space, address), dtype, count in itertools.product(self.spaces.items(), types, (1, 2, 4)):
            if count * dtype.itemsize <= 16 and (space == "global" or dtype.itemsize == 4):
                values = tuple(Var("value", dtype=dtype) for _ in range(count))
                yield do(m.Load, space, values, address, self.flag if count < 4 else None)
                yield do(m.Store, space, address, values)
        for count, (load, store) in itertools.product(
            (1, 4), (("relaxed", "relaxed"), ("acquire", "release"))
        ):
            values = tuple(Var("value", dtype=t.int32) for _ in range(count))
            yield do(m.Load, "global", values, self.pointer, order=load)
            yield do(m.Store, "global", self.pointer, values, store)

    def atomics(self):
        types = (t.int32, t.uint32, t.int64, t.uint64, t.float16, t.bfloat16, t.float32, t.float64)
        orders = itertools.cycle(("relaxed", "acquire", "release", "acq_rel", "relaxed"))
        for (space, address), dtype in itertools.product(self.spaces.items(), types):
            value = arith.cast(self.number, dtype)
            for operator, result in (("add", None), ("add", Var("old", dtype=dtype)), ("min", None)):
                yield do(m.Atomic, space, operator, address, value, result, next(orders))
            yield do(m.Atomic, space, "max", address, value, Var("old", dtype=dtype))

    def vector_sums(self):
        forms = [(t.float16, 2)]
        if TARGETS[self.target].capability >= 90:
            forms += [(t.float16, 8), (t.bfloat16, 2), (t.bfloat16, 4), (t.float32, 2), (t.float32, 4)]
        for dtype, count in forms:
            value = arith.cast(self.number, dtype)
            yield do(m.Atomic, "global", "add", self.pointer, value, further=(value,) * (count - 1))

    def ampere(self):
        yield do(m.Vote, Var("votes", dtype=t.uint32), self.flag, 0xFFFF)
        yield do(m.SyncGrid, self.word)
        for count, transposed in itertools.product((1, 2, 4), BOTH):
            yield do(
                m.LoadMatrix, tuple(Var("part", dtype=t.uint32) for _ in range(count)), self.at, transposed
            )
        for length in (4, 8, 16):
            yield from (
                do(m.CopyAsync, self.at, self.pointer, length, n) for n in (const(length), self.number)
            )
        yield from (
            do(m.CommitGroup, "cp.async"),
            do(m.WaitGroup, "cp.async", 1),
            do(m.CopyAsyncArrive, self.at),
        )
        for mode, dtype in (("idx", t.int32), ("bfly", t.float32)):
            yield do(m.Shuffle, Var("got", dtype=dtype), arith.cast(self.lane, dtype), mode, self.number)
        yield from (
            do(m.SyncThreads, const(0), None),
            do(m.SyncThreads, self.warp, 32),
            do(m.SyncWarp, 0xFFFF),
        )
        yield from (do(m.Fence, "gpu"), do(m.MbarrierInit, self.at, 2), do(m.MbarrierArrive, self.at))
        yield from (do(m.MbarrierWait, self.at, parity) for parity in (self.number, const(1)))

    def mma(self):
        rows = [
            ((16, 8, 16), t.float32, t.bfloat16, t.bfloat16, 4),
            ((16, 8, 8), t.float32, t.float16, t.float16, 2),
            ((16, 8, 16), t.float16, t.float16, t.float16, 4),
            ((16, 8, 8), t.float32, t.tfloat32, t.tfloat32, 4),
            ((16, 8, 32), t.int32, t.int8, t.uint8, 4),
        ]
        if TARGETS[self.target].has_float8:
            rows.append(((16, 8, 32), t.float32, t.float8_e4m3fn, t.float8_e5m2, 4))
        for shape, d, a, b, words in rows:
            accumulator = self.registers(d, 2 if d is t.float16 else 4)
            yield do(m.Mma, shape, d, a, b, accumulator, (self.word,) * words, (self.word,) * (words // 2))
        double = (arith.cast(self.lane, t.float64),)
        yield do(
            m.Mma, (8, 8, 4), t.float64, t.float64, t.float64, self.registers(t.float64, 2), double, double
        )

    def tma(self):
        pairs = BOTH if self.target == "sm_100a" else (False,)
        for rank in (1, 2, 5):
            tensor = self.tensor(f"tensor{rank}", t.float16, [size(f"n{rank}")] * rank, aligned=16)
            tensor_map, at = self.tensor_map(tensor, (8,) * rank), (self.number,) * rank
            yield do(m.PrefetchTensorMap, tensor_map)
            yield do(m.ClusterArrive, "relaxed")
            yield do(m.TmaPrefetch, tensor_map, at)
            yield do(m.StoreAsync, self.at, (self.word,) * min(rank, 4), self.shared())
            for mask, pair, eviction in itertools.product((None, const(3)), pairs, (None, "first")):
                if mask is None or self.target != "sm_120":
                    yield do(m.TmaLoad, self.at, tensor_map, at, self.shared(), mask, pair, eviction)
            for add, eviction in itertools.product(BOTH, (None, "last")):
                yield do(m.TmaStore, self.at, tensor_map, at, add, eviction)
        yield do(m.CommitGroup, "cp.async.bulk")
        yield from (do(m.WaitGroup, queue, 0) for queue in ("cp.async.bulk", "cp.async.bulk.read"))

    def entries(self):
        tensor_map = self.tensor_map(self.tensor("tensor", t.float16, [size("n")], aligned=16), (8,))
        yield do(m.ReadParameter, Var("own", dtype=t.int64), 0, self.number)
        yield do(m.TmaLoad, self.at, tensor_map, (self.number,), self.shared(), entry=self.number)
        yield do(m.TmaStore, self.at, tensor_map, (self.number,), entry=self.number)

    def clusters(self):
        remote = Var("remote", dtype=t.int32)
        yield do(m.MapShared, remote, self.at, self.rank)
        for expected, is_remote, scope in itertools.product((None, self.number), BOTH, ("cta", "cluster")):
            yield do(m.MbarrierArrive, remote if is_remote else self.at, expected, is_remote, scope)
        yield from (
            do(m.MbarrierExpect, self.at, const(64)),
            do(m.MbarrierWait, self.at, const(0), "cluster"),
        )
        yield from (do(m.Elect, Var("elected", dtype=t.bool_)), do(m.ClusterArrive), do(m.ClusterWait))
        yield from (do(m.Fence, kind) for kind in ("proxy.async", "mbarrier_init"))
        yield from (do(m.GridDependency, action) for action in ("wait", "launch_dependents"))
        for count, transposed in itertools.product((1, 2, 4), BOTH):
            yield do(m.StoreMatrix, self.at, (self.word,) * count, transposed)

    def wgmma(self):
        rows = [
            (t.float32, t.bfloat16, t.bfloat16),
            (t.float16, t.float16, t.float16),
            (t.float32, t.tfloat32, t.tfloat32),
            (t.float32, t.float8_e4m3fn, t.float8_e5m2),
            (t.int32, t.uint8, t.int8),
        ]
        fragment = m.Registers(self.file("fragment", t.uint32, 4), 0, 4)
        for (d, a, b), left in itertools.product(rows, (self.descriptor, fragment)):
            accumulator, major = self.registers(d, 4 if d is t.float16 else 8), a.itemsize == 2
            yield from (do(m.PinRegisters, accumulator), do(m.Fence, "wgmma"))
            yield do(
                m.Wgmma,
                16,
                d,
                a,
                b,
                accumulator,
                left,
                self.descriptor,
                self.flag,
                major and left is not fragment,
                major,
            )
            yield from (do(m.CommitGroup, "wgmma"), do(m.WaitGroup, "wgmma", 0))
        yield from (do(m.SetMaxRegisters, 232, True), do(m.SetMaxRegisters, 200, False))

    def tcgen05(self, pair):
        yield from (do(m.TmemAllocate, self.shared(), 64, pair), do(m.TmemRelinquish, pair))
        for kind, in_tmem in itertools.product(("f16", "tf32", "f8f6f4", "i8"), BOTH):
            a = self.number if in_tmem else self.descriptor
            yield do(
                m.Tcgen05Mma, kind, self.number, a, self.descriptor, 0x08200010, self.flag, in_tmem, pair
            )
        operands = self.number, self.descriptor, self.descriptor, 0x08A00000, self.flag, False, pair
        yield do(m.Tcgen05Mma, "mxf8f6f4", *operands, (self.number, self.number, self.word))
        yield do(m.Tcgen05Copy, self.number, self.descriptor, pair)
        yield from (do(m.Tcgen05Commit, self.at, pair, mask) for mask in (None, const(3)))
        for shape, packed in itertools.product(("32x32b", "16x256b"), BOTH):
            registers = self.registers(t.uint32 if packed else t.float32, 8)
            yield from (do(m.TmemLoad, shape, registers, self.number, packed), do(m.TmemWait, "ld"))
            yield from (do(m.TmemStore, shape, self.number, registers, packed), do(m.TmemWait, "st"))
        yield from (do(m.Fence, f"tcgen05.{side}_thread_sync") for side in ("before", "after"))
        yield do(m.TmemFree, self.number, 64, pair)


def everything(target, pair=False, listed=False):
    k = Catalogue(target)
    if listed:
        return k.kernel([*k.entries()], shared_bytes=1024, capacity=4)
    families = [] if pair else [k.control(), k.accesses(), k.atomics(), k.vector_sums(), k.ampere(), k.mma()]
    if TARGETS[target].has_tma and (pair or target != "sm_100a"):
        families += [k.tma(), k.clusters()]
    families += {"sm_90a": [k.wgmma()], "sm_100a": [k.tcgen05(pair)]}.get(target, [])
    cluster = (2, 1, 1) if TARGETS[target].has_tma else (1, 1, 1)
    return k.kernel([*itertools.chain(*families)], cluster=cluster, shared_bytes=1024)


KERNELS = [
    *((target, {}) for target in ("sm_80", "sm_90a", "sm_100a", "sm_120")),
    ("sm_100a", {"pair": True}),
    ("sm_90a", {"listed": True}),
]


@pytest.mark.parametrize(("target", "options"), KERNELS, ids=str)
def test_every_form_assembles(target, options):
    build = nvrtc.build(print_kernel(everything(target, **options)), target)
    assert build.cubin.startswith(b"\x7fELF")


@functools.cache
def catalogued():
    return {
        type(statement)
        for target, options in KERNELS
        for statement in walk.statements(everything(target, **options).body)
    }


@pytest.mark.parametrize("kind", m.Statement.__subclasses__(), ids=lambda kind: kind.__name__)
def test_every_statement_is_spelled_and_modelled(kind):
    name = kind.__name__
    assert kind in catalogued(), f"add {name} to `Catalogue`, which checks its spelling in cuda/ptx.py"
    assert kind in MODELS, f"{name} needs a function marked `@models` in {instructions.__name__}"


@pytest.mark.parametrize(("target", "options"), KERNELS, ids=str)
def test_the_simulator_grants_each_target_what_assembles_for_it(target, options):
    for statement in walk.statements(everything(target, **options).body):
        model_of(statement, TARGETS[target])
