"""What the examples share: their data, a device to run on, and a check against float64.

python 01_plain.py          # on the card, or in the simulator if there is none
python 01_plain.py sm_80    # in the simulator, as that generation

The examples for Blackwell use the simulator, unless the argument is `cuda`.
"""

import sys

import ml_dtypes
import numpy as np

import gemmsmith as gs

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape).astype(ml_dtypes.bfloat16)


def unwritten(*shape):
    """Room for a result. Any element that a kernel misses stays NaN."""
    return np.full(shape, np.nan, ml_dtypes.bfloat16)


def exact(array):
    return array.astype(np.float64)


def check(result, expected):
    """Allows each element one bfloat16 step of its own size, and one of the typical size in its row."""
    typical = np.sqrt(np.mean(expected**2, axis=-1, keepdims=True))
    error = np.abs(exact(result) - expected)
    wrong = ~(error <= 2**-7 * (np.abs(expected) + typical))
    assert not wrong.any(), f"{wrong.sum()} elements are wrong, the first at {np.argwhere(wrong)[0]}"
    return error.max()


def run(demo, target="cuda"):
    """Runs `demo(put)`, which returns a result and what it should be. `put` moves an array to the device."""
    target = sys.argv[1] if len(sys.argv) > 1 else target
    if target == "cuda":
        try:
            result, expected = demo(lambda array: gs.array(array, device="cuda"))
            result = result.numpy()
        except gs.UnavailableError as error:
            print(f"Using the simulator: {error}")
            target = "sm_90a"
    if target != "cuda":
        with gs.simulate(target):
            result, expected = demo(lambda array: array)
    print(f"Right on {target}: the largest error is {check(result, expected):.2g}.")
