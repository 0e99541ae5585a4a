"""Each mistake that the front end can see is reported with its line, its cause and a remedy.

A case is the body of a kernel. `# !` marks the line to blame, and gives words that the message must hold.
"""

import linecache
import re
import runpy
import textwrap

import pytest

import gemmsmith as gs
import gemmsmith.language as T

HEADER = """\
@T.prim_func
def kernel(A: T.Tensor((T.dynamic("M"), 64), "float16"), n: T.int32, x: T.float32):
"""
PRELUDE = """\
with T.Kernel(1, threads=256) as block:
    S, F = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((32, 32), "float32")
    bars, t = T.alloc_barrier([1, 1]), T.get_thread_binding()
"""

IN_KERNEL = """\
total = 0
for i in T.serial(n):
    total = total + i  # ! `total` is read and then assigned in a run-time loop ... T.alloc_var

step = 1
if n > 0:
    step = 2
A[0, 0] = step  # ! `step` is assigned in a run-time branch and used outside ... T.alloc_var

for i in range(4):
    last = A[i, 0]
A[0, 0] = last  # ! `last` is assigned in a run-time loop ... T.alloc_var

step = 1
for i in range(n):
    if i == 0:
        step = 2
    else:
        A[i, 0] = step  # ! `step` is assigned ... T.alloc_var

count = 0
while count < n:
    count += 1  # ! `count` is read and then assigned ... T.alloc_var

state = SimpleNamespace(count=0)
for i in range(n):
    state.count += 1  # ! `count` is read and then assigned ... T.alloc_var

counts = [0]
for i in range(n):
    counts[0] += 1  # ! item 0 is read and then assigned ... T.alloc_var

kept = []
for i in range(n):
    kept.append(i + 1)
A[0, 0] = kept[0]  # ! used outside the run-time loop or branch ... T.alloc_var

for count, i in enumerate(T.serial(n)):  # ! `enumerate` sees only one step ... T.alloc_var
    A[i, 0] = count

for i, size in zip(T.serial(2), (4, 5)):  # ! `zip` sees only one step
    A[i, 0] = size

A[0, 0] = plain_branch(n)

A[0, 0] = plain_early_exit(n)

A[0, 0] = [1, 2][n]  # ! Python needs a number here ... list(range(n))

if n > 0:
    return  # ! `return` is inside a run-time loop or branch

for size in (1, 2):
    if n > size:
        break  # ! its loop is run by Python

for i in T.Parallel(32):
    if i > n:
        continue  # ! `continue` is in T.Parallel

for i, j in T.grid(2, 2):
    if i > n:
        break  # ! several nested loops

for i in range(4):
    if i > n:
        break  # ! has an `else`
else:
    A[0, 0] = 1

for i in with_more_work(A):
    if i > n:
        continue  # ! would not resume this loop's generator

for i in with_more_work(A):
    if i > n:
        break  # ! would not resume this loop's generator

assert A[0, 0] > 0  # ! can be checked neither

assert 1 == 2, "too big"  # ! AssertionError: too big

A[0, 0] = undefined  # ! NameError ... undefined

T.aloc_shared(4, "float32")  # ! no attribute 'aloc_shared' ... use T.alloc_shared

T.rng_rand()  # ! has no such name

for i in T.grid():  # ! T.grid has no extent
    pass

for i in T.Parallel(1 << 32):  # ! an extent of T.Parallel is 4294967296
    pass

for i in T.Parallel(1 << 16):  # ! that the threads share is 4294967296 ... to 2147483647
    for j in T.Parallel(1 << 16):
        A[i, j] = 0

for i in range(0, n, 0):  # ! step is zero
    pass

for i in range(x):  # ! must be an integer, not float32
    pass

for i in T.Parallel(32):
    T.copy(A[0, 0], S)  # ! T.copy is inside T.Parallel ... T.serial

for i in T.Parallel(32):
    A[i, 0] = 1
    for j in T.Parallel(32):  # ! inside T.Parallel ... T.Parallel(M, N)
        F[i, j] = 0

for i in T.Parallel(32):
    if i > n:
        T.clear(S)  # ! T.fill or T.clear is inside T.Parallel

for i in T.Parallel(32):
    for j in T.serial(2):
        for k in T.Parallel(2):  # ! inside T.Parallel
            F[i, j + k] = 0

for i in T.Parallel(4):
    T.sync_threads()  # ! T.sync_threads is inside T.Parallel

for k in T.Pipelined(4, num_stages=n):  # ! num_stages must be known
    pass

T.copy(S[:, 0::2], F)  # ! `S` is sliced with a step ... S[i, 2 * j]

T.copy(S, F)  # ! from `S` to `F` has unequal shapes, (32, 64) and (32, 32)

T.copy(A[0:n, :], S)  # ! tile of `A` is known only when the kernel runs

T.copy(S[0, 48], F)  # ! 48:80 is out of range for axis 1 of `S`

T.copy(S[8:4, :], F)  # ! length -4

T.copy(A[0 : 1 << 30, :], A[1, 0])  # ! elements in this tile of `A` is 68719476736

T.copy(3, F)  # ! must be a tile, not 3

T.copy(bars, F)  # ! cannot be the barrier buffer `bars`

T.copy(T.alloc_local((32, 32), "float32"), F)  # ! cannot pair local buffer

T.copy(T.alloc_shared(1024, "float32")[0], F)  # ! too few axes

S[32, 0] = 1  # ! index 32 is out of range for axis 0 of `S`

S[0, 1 - 2] = 1  # ! only an index that is written as a negative number counts from the end

S[0, 0, 0] = 1  # ! is given 3 indices

S[0] = 1  # ! only one element can be ... T.fill

S[x, 0] = 1  # ! an index into `S` must be an integer

S[0, 0] = F  # ! a number is needed here, not fragment buffer `F`

F *= 2  # ! `F` of shape (32, 32) is used as one number ... T.Parallel

if S[0]:  # ! `S` of shape (64,) is used as one number
    pass

S[0, 0] = S[0] == 0  # ! is used as one number

A[1 << 64, 0] = 1  # ! an index into `A` is 18446744073709551616

S[0, 0] = n + (1 << 64)  # ! no integer type can hold

S[0, 0] = n << -1  # ! a shift of int32 is -1 ... at least 0

S[0, 0] = sum([x] * 100_000)  # ! more than 1000 operations deep ... T.alloc_var

S[0, 0] = bars[0]  # ! `bars` is a barrier, not a number

S[0, 0] = T.alloc_tmem((128, 32), "float32")[0, 0]  # ! is in tensor memory ... fragment

S[0, 0] = x & 1  # ! a bit operator is applied to float32

S[0, 0] = n // 0  # ! division by zero

S[0, 0] = T.reinterpret(x, "int16")  # ! float32 cannot be reinterpreted as int16

S[0, 0] = T.infinity("int32")  # ! int32 has no infinity

for row in S:  # ! cannot be iterated
    pass

T.alloc_shared((n, 4), "float16")  # ! must be known when the kernel is compiled

T.alloc_shared((0, 4), "float16")  # ! is 0 ... at least 1

T.alloc_shared(1 << 32, "float16")  # ! is 4294967296 ... to 2147483647

T.alloc_shared((None, 4), "float16")  # ! a number is needed for a size of a shared buffer, not None

T.alloc_fragment(4, "complex64")  # ! 'complex64' is not an element type

T.alloc_tmem(128, "float32")  # ! needs rows and columns

T.alloc_barrier([1, 0])  # ! an arrival count is 0

T.view(S, (32, 64), "float32")  # ! does not have as many bytes as `S`

T.view(S[:16], (16, 64))  # ! a view needs all of a row-major buffer

T.gemm(S, S, F)  # ! multiplies `S` (32x64) by `S` (32x64) into `F` (32x32) ... transpose_B

T.gemm(S[0], S, F)  # ! A of T.gemm must be a matrix

T.gemm(S[0, 0], S, F)  # ! not one element of `S`

T.gemm(T.alloc_shared((2, 32, 64), "float16"), S, F, transpose_B=True)  # ! batches of [2], [] and []

many = T.alloc_shared((1 << 20, 8, 8), "float32")
T.gemm(many, many, many)  # ! matrices in a batch of T.gemm is 1048576 ... to 1024

T.gemm(S, S, F, transpose_B=True, policy="rows")  # ! T.GemmWarpPolicy

T.reduce_sum(S, F)  # ! along dim -1 does not fit ... (32,)

T.reduce_sum(F, F, dim=2)  # ! from -2 to 1

T.reduce_max(A[0:32, :], F[0])  # ! cannot be the global buffer `A`

T.atomic_add(F[0, 0], 1)  # ! cannot be the fragment buffer `F`

T.atomic_add(S, 1, return_prev=True)  # ! no one value to return

T.atomic_add(A[0, 0], None)  # ! a number is needed here, not None

T.atomic_load(A[0, 0], "release")  # ! memory_order 'release' ... acquire

T.tma_copy(A[0, 0], S)  # ! a TMA load needs a barrier

T.tma_copy(S, A[0, 0], barrier=bars[0])  # ! a TMA store takes no barrier

T.tma_copy(A[0, 0], S, barrier=bars[0], eviction="soon")  # ! eviction 'soon'

T.tma_copy(A[0, 0], F, barrier=bars[0])  # ! cannot convert `A` from float16 to float32

T.tma_copy(A[0, 0], S, barrier=bars[0], cluster_mask=0b11)  # ! cluster_mask is 3 ... from 0 to 1

T.async_copy(S, A[0, 0])  # ! cannot be the shared buffer `S`

T.mbarrier_arrive(bars)  # ! `bars` holds 2 ... bars[stage]

T.mbarrier_arrive(S[0, 0])  # ! needs a barrier, not `S`

T.mbarrier_arrive(bars[0], cta_id=1)  # ! cta_id is 1

T.mbarrier_expect_tx(bars[0], 1 << 20)  # ! the count of bytes is 1048576

T.ptx_wait_group(1 << 30)  # ! the number of groups is 1073741824

T.mbarrier_wait_parity(bars[0], 2)  # ! the parity is 2

if t < 32:
    T.sync_threads(1, 64)  # ! waits for 64 threads, but 32 reach this line

T.set_max_nreg(100, True)  # ! a multiple of 8

with T.ws(2):  # ! the warp group is 2 ... from 0 to 1
    pass

with T.teams(96):  # ! 256 threads do not form whole teams of 96
    pass

T.use_swizzle(8, order="diagonal")  # ! order 'diagonal'

T.assume(1 > 2)  # ! this assumption is false

T.empty((4,), "float32")  # ! T.empty is inside T.Kernel

A[0, 0] = T.dynamic("other")  # ! no argument gives `other` a value

with T.Kernel(1):  # ! T.Kernel is inside another
    pass
"""

AT_TOP = """\
A[0, 0] = 1  # ! is outside T.Kernel

S = T.alloc_shared(4, "float32")  # ! an allocation is outside T.Kernel

with T.Kernel(1, 1, 1, 1):  # ! the grid has 4 axes
    pass

with T.Kernel(1, 70000):  # ! along y is 70000
    pass

with T.Kernel(1, threads=(64, 32)):  # ! the number of threads is 2048
    pass

with T.ClusterKernel(3, cluster_dims=2):  # ! not a multiple of the cluster's
    pass

with T.ClusterKernel(32, cluster_dims=32):  # ! blocks in a cluster is 32 ... to 16
    pass

with T.Kernel(T.int32(T.exp(n / 128))):  # ! does only basic arithmetic ... T.ceildiv
    pass

if n > 0:
    with T.Kernel(1):  # ! T.Kernel is under a condition ... move the `if` inside
        A[0, 0] = 1

T.dynamic(4)  # ! 4 is not a list of names

K = T.const("K")  # ! the T.const size `K` has no value

T.parameter("n", T.int32)  # ! 'n' cannot name a parameter

T.StridedTensor((4, 4), (1,))  # ! 2 axes has 1 strides

T.Tensor((4, -1))  # ! negative size

T.Tensor(4, "float32", alignment=24)  # ! a power of two

T.dynamic("K", "float32")  # ! a size cannot be float32
"""

HELPERS = """
from types import SimpleNamespace

def plain_branch(n):
    return 1 if n > 0 else 2

def plain_early_exit(n):
    for i in T.serial(n):
        return 1

def with_more_work(A):
    for i in T.serial(4):
        yield i
        A[i, 0] = 1
    A[0, 0] = 2
"""
IN_HELPERS = {
    "plain_branch(n)": ("return 1 if n > 0 else 2", "Python needs this condition now ... @T.macro"),
    "plain_early_exit(n)": ("for i in T.serial(n):", "Python left this run-time loop ... @T.macro"),
}


def run_cell(monkeypatch, text):
    """Runs source as a notebook does: it is in no file, but `linecache` knows it."""
    monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, text.splitlines(True), "<cell>"))
    scope = {"T": T, "gs": gs}
    exec(compile(text, "<cell>", "exec"), scope)
    return scope


def check(monkeypatch, case, body):
    with pytest.raises(gs.CompileError) as caught:
        run_cell(monkeypatch, HELPERS + HEADER + textwrap.indent(re.sub("  # !.*", "", body), "    "))
    marked = re.search(r"(\S.*)  # ! (.*)", case)
    line, words = marked.groups() if marked else IN_HELPERS[case.split(" = ")[1].strip()]
    error = caught.value
    assert re.search(rf"--> <cell>:{error.location.line}:\s+{re.escape(line)}\n", str(error))
    assert error.remedy
    for part in words.split(" ... "):
        assert part in f"{error.message} {error.remedy}"


def cases(text):
    return pytest.mark.parametrize("case", text.split("\n\n"), ids=lambda case: case.split("# ! ")[-1][:40])


@cases(IN_KERNEL)
def test_a_mistake_inside_the_kernel(monkeypatch, case):
    check(monkeypatch, case, PRELUDE + textwrap.indent(case, "    "))


@cases(AT_TOP)
def test_a_mistake_around_the_kernel(monkeypatch, case):
    check(monkeypatch, case, case)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("def f(A):\n    pass", "`A` has no tensor or scalar type"),
        ("def f(A: T.Tensor(4)):\n    pass", "`f` launches no kernel"),
        ("def f(A: T.Tensor('A')):\n    with T.Kernel(1): pass", "`A` names more than one"),
        ("def f(A: T.Tensor(T.dynamic('K') // 2)):\n    with T.Kernel(1): pass", "no argument gives `K`"),
        ("def f(A: T.Tensor(4)):\n    with T.Kernel(1): pass\n    return 1", "returns something other"),
    ],
)
def test_a_mistake_in_the_function_as_a_whole(monkeypatch, function, words):
    with pytest.raises(gs.CompileError, match=words) as caught:
        run_cell(monkeypatch, f"@T.prim_func\n{function}\n")
    assert caught.value.location.line == 2


def test_a_postponed_annotation_that_has_lost_its_names(monkeypatch):
    text = "def outer(n):\n    def f(A: 'T.Tensor(n)'):\n        pass\n    return f\nT.prim_func(outer(4))"
    with pytest.raises(gs.CompileError, match=r"uses `n`, which is not in reach\s+--> <cell>:2"):
        run_cell(monkeypatch, text)


def test_a_function_without_source_is_refused():
    with pytest.raises(gs.CompileError, match="source of `f` cannot be found"):
        exec("@T.prim_func\ndef f():\n    pass", {"T": T})


def test_a_file_that_has_changed_since_it_was_run_is_refused(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f():\n    pass\n")
    function = runpy.run_path(str(path))["f"]
    path.write_text("def f(:\n")
    with pytest.raises(gs.CompileError, match="reload it"):
        T.prim_func(function)


def test_an_operation_outside_any_kernel_is_refused():
    with pytest.raises(gs.CompileError, match="belongs in a kernel"):
        T.alloc_shared(4, "float32")


def test_an_endless_python_loop_is_refused(monkeypatch):
    monkeypatch.setattr("gemmsmith.language.tracing.control._MOST_ITERATIONS", 100)
    case = "while 1 < 2:  # ! never becomes false\n    pass"
    check(monkeypatch, case, case)
