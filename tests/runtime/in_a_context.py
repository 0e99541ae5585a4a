"""Runs every kind of launch behind slow work in a context of the caller, "green" or "plain"."""

import gc
import sys
from contextlib import contextmanager

import numpy as np
from cuda.bindings import driver as cuda

import gemmsmith as gs
import gemmsmith.language as T

SIZE = 2048
DELAY_BYTES = 1 << 30


def checked(status, *results):
    assert int(status) == 0, status
    return results[0] if results else None


@contextmanager
def green():
    import torch

    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    try:
        yield
    finally:
        context.pop_context()
        torch.cuda.synchronize()


@contextmanager
def plain():
    parameters = [None] if cuda.CUDA_VERSION >= 13000 else []
    context = checked(*cuda.cuCtxCreate(*parameters, 0, checked(*cuda.cuDeviceGet(0))))
    try:
        yield
    finally:
        checked(*cuda.cuCtxSynchronize())
        checked(*cuda.cuCtxDestroy(context))


@gs.jit
def spread(x):
    M, N = T.const("M, N")
    x: T.Tensor[[M, N], T.float16]
    y = T.empty((M, N), "float32")
    with T.Kernel(M, threads=128) as row:
        for j in T.Parallel(N):
            y[row, j] = T.cast(x[row, j], "float32") * N
    return y


def fill_late(array, delay):
    """Zeros now, and ones after some tens of milliseconds of work on the current context's default stream."""
    checked(*cuda.cuMemsetD16Async(array.view.address, 0, SIZE * SIZE, 0))
    checked(*cuda.cuCtxSynchronize())
    for _ in range(50):
        checked(*cuda.cuMemsetD8Async(delay, 0, DELAY_BYTES, 0))
    checked(*cuda.cuMemsetD16Async(array.view.address, 0x3C00, SIZE * SIZE, 0))


def replayed(a, b, out):
    with gs.capture() as graph:
        gs.matmul(a, b, out=out, impl="tile")
    return lambda: graph.replay() or out


def main(context):
    if context is green:
        import torch

        torch.zeros(1, device="cuda")
    a, b, out = (gs.array(np.ones((SIZE, SIZE), np.float16), device="cuda") for _ in range(3))
    calls = {
        "tile": lambda: gs.matmul(a, b, impl="tile"),
        "cublas": lambda: gs.matmul(a, b, impl="cublas"),
        "two passes": lambda: gs.matmul(a, b, bias=0.0, epilogue="relu", impl="cublas"),
        "list": lambda: gs.grouped_matmul([a, a], [b, b], impl="tile")[1],
        "jit": lambda: spread(a),
    }
    for call in calls.values():
        call()
    wrong, survivors = [], []
    # The second context may get the handle of the first.
    for _ in range(2):
        with context():
            own, delay = int(checked(*cuda.cuCtxGetCurrent())), checked(*cuda.cuMemAlloc(DELAY_BYTES))
            for name, call in (calls | {"graph": replayed(a, b, out)}).items():
                # Loading a kernel may wait for the device.
                call()
                fill_late(a, delay)
                result = call()
                assert int(checked(*cuda.cuCtxGetCurrent())) == own, name
                if not (result.numpy() == SIZE).all():
                    wrong.append(name)
                survivors.append(result)
            checked(*cuda.cuMemFree(delay))
        assert (survivors[0].numpy() == SIZE).all()
        del call, result
        survivors.clear()
        gc.collect()
        assert all((call().numpy() == SIZE).all() for call in calls.values())
    assert not wrong, wrong


if __name__ == "__main__":
    main({"green": green, "plain": plain}[sys.argv[1]])
