"""`gemmsmith.torch.as_op`: users' kernels under `torch.compile` and autograd."""

import pytest

import gemmsmith as gs
import gemmsmith.language as T

torch = pytest.importorskip("torch")

from gemmsmith.torch import as_op  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ramp(request):
    """Makes a matrix of small, distinct integers that needs a gradient."""

    def make(rows, columns=4):
        values = torch.arange(rows * columns, dtype=torch.float32, device=request.param)
        return values.reshape(rows, columns).clone().requires_grad_()

    torch.compiler.reset()
    if request.param == "cuda":
        yield make
    else:
        # The setting must reach the backward pass, which on the CPU runs on this thread.
        with gs.simulate("sm_90a"):
            yield make


@gs.jit
def power(x, scale: T.float32, exponent=2):
    M, N = T.dynamic("M"), T.const("N")
    x: T.Tensor[[M, N], T.float32]
    y = T.empty((M, N), "float32")
    with T.Kernel(M, threads=32) as row:
        for j in T.Parallel(N):
            y[row, j] = scale * (x[row, j] * x[row, j] if exponent == 2 else x[row, j])
    return y


@gs.jit
def accumulate(x, total):
    M, N = T.const("M, N")
    x: T.Tensor[[M, N], T.float32]
    total: T.Tensor[[M, N], T.float32]
    doubled, first = T.empty((M, N), "float32"), T.empty(2 * M, "float32")
    with T.Kernel(M, threads=32) as row:
        for j in T.Parallel(N):
            total[row, j] += 3 * x[row, j]
            doubled[row, j] = 2 * x[row, j]
        for j in T.Parallel(2):
            first[2 * row + j] = x[row, 0]
    return doubled, first


@gs.jit(out_idx=[-1])
def negation(rows, columns):
    @T.prim_func
    def main(x: T.Tensor((rows, columns), "float32"), y: T.Tensor((rows, columns), "float32")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(rows, columns):
                y[i, j] = -x[i, j]

    return main


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


both_ways = pytest.mark.parametrize("way", [lambda function: function, compiled], ids=["eager", "compiled"])


@both_ways
def test_a_backward_may_be_a_kernel_too(ramp, way):
    linear = as_op(power)
    square = as_op(power, lambda change, x, scale: change * linear(x, 2 * scale, exponent=1))
    x = ramp(3)
    y = way(lambda x: square(x + 1, scale=3.0) + 1)(x)
    y.sum().backward()
    assert torch.equal(y, 3 * (x + 1) ** 2 + 1) and torch.equal(x.grad, 6 * (x + 1))


def test_a_dynamic_size_needs_one_graph_and_a_constant_one_needs_more(ramp):
    graphs, square = [], as_op(power)
    run = torch.compile(
        lambda x: square(x, 2.0),
        backend=lambda graph, _: graphs.append(graph) or graph,
        dynamic=True,
        fullgraph=True,
    )
    for shape, count in [((3, 4), 1), ((5, 4), 1), ((6, 4), 1), ((6, 8), 2)]:
        x = ramp(*shape).detach()
        assert torch.equal(run(x), 2 * x * x) and len(graphs) == count


@both_ways
def test_several_results_and_a_written_argument(ramp, way):
    def backward(changes, x, total, result):
        assert len(result) == 3
        doubled, first, summed = changes
        column = torch.nn.functional.pad(first.view(-1, 2).sum(1, keepdim=True), (0, 3))
        return 2 * doubled + 3 * summed + column, summed

    def ours(x, start):
        doubled, first = operation(x, total := start * 1)
        return doubled.square().sum() + first.sum() + total.square().sum()

    def theirs(x, start):
        return (2 * x).square().sum() + 2 * x[:, 0].sum() + (start + 3 * x).square().sum()

    operation, inputs = as_op(accumulate, backward), (ramp(2), ramp(2))
    found, wanted = way(ours)(*inputs), theirs(*inputs)
    assert found == wanted
    assert all(map(torch.equal, *(torch.autograd.grad(y, inputs) for y in (found, wanted))))
    x, total = (each.detach() for each in inputs)
    way(operation)(x, total)
    assert torch.equal(total, 4 * x)


@both_ways
def test_a_function_that_makes_kernels(ramp, way):
    make = as_op(negation, lambda change, x: -change)
    run = way(lambda x: make(*x.shape)(x))
    for x in (ramp(2), ramp(3)):
        (y := run(x)).backward(x.detach())
        assert torch.equal(y, -x) and torch.equal(x.grad, -x)


def test_a_compiled_kernel_is_exported_and_passes_pytorchs_checks(ramp):
    operation, x = as_op(negation(2, 4)), ramp(2).detach()
    program = torch.export.export(
        type("M", (torch.nn.Module,), {"forward": lambda _, x: operation(x)})(), (x,)
    )
    assert torch.equal(program.module()(x + 1), -x - 1)
    (node,) = (node for node in program.graph.nodes if "gemmsmith" in str(node.target))
    torch.library.opcheck(node.target, ([], [x], [], node.args[-1]))
    with pytest.raises(gs.ArgumentError, match="holds the kernel main"):
        node.target([], [x], [], "main(y) of another program")


def test_what_cannot_work_is_refused(ramp):
    x = ramp(2)
    with pytest.raises(gs.ArgumentError, match="power has no gradient"):
        as_op(power)(x, 1.0).sum().backward()
    with pytest.raises(gs.ArgumentError, match="2 arguments, but its backward gave 3"):
        as_op(power, lambda *given: given)(x, 1.0).sum().backward()
    with pytest.raises(gs.ArgumentError, match="stream"):
        as_op(power)(x, 1.0, stream=0)
    with pytest.raises(gs.ArgumentError, match=r"axis 0 of x .* must be 3"):
        as_op(negation(3, 4))(x)
    with pytest.raises(gs.ArgumentTypeError, match=r"takes a @gs\.jit function"):
        as_op(torch.neg)
