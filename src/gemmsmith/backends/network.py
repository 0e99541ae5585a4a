"""A small neural network that corrects a rough estimate of time. `tools/choice/` fits its weights."""

from __future__ import annotations

import functools
import json
from importlib import resources

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


@functools.cache
def _layers(package: str) -> list[tuple[Array, Array]]:
    stored = json.loads(resources.files(package).joinpath("network.json").read_bytes())
    return [(np.array(layer["weights"]), np.array(layer["biases"])) for layer in stored["layers"]]


def corrected(package: str, rough: Array, features: Array) -> Array:
    """By the network in that package's `network.json`. `features` has a row for each estimate."""
    *hidden, (weights, biases) = _layers(package)
    for inner, offsets in hidden:
        # It saturates, so a product unlike any that was timed keeps close to its rough estimate.
        features = np.tanh(features @ inner + offsets)
    # Rounded, so that no BLAS's order of summation decides between two tilings.
    return rough * np.exp(np.round(features @ weights + biases, 6)[:, 0])
