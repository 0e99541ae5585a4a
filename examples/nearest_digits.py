"""Classifies handwritten digits by their nearest neighbours, with one matrix product.

    python examples/nearest_digits.py [--device cuda]

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import gemmsmith as gs


def nearest_neighbours(
    images: np.ndarray, device: str = "cpu", impl: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the index of the closest other one, and the square of its distance.

    The epilogue makes |x - y|^2 = |x|^2 + |y|^2 - 2 x.y and reduces it, so the distances are never stored.
    Pixels are integers from 0 to 16, so float16 holds them and float32 holds every sum: nothing is rounded.
    """
    x = gs.array(images, dtype="float16", device=device)
    norms = gs.array(np.square(images).sum(axis=1)[None], dtype="float32", device=device)
    numbers = gs.array(np.arange(len(images))[None], device=device)

    def closest(dot, row_norm, column_norm, row, column):
        distance = gs.ops.where(row == column, np.inf, row_norm + column_norm - 2 * dot)
        return gs.ops.reduce_argmin(distance, -1), gs.ops.reduce_min(distance, -1)

    arguments = norms.T, norms, numbers.T, numbers
    index, distance = gs.matmul(x, x.T, epilogue=closest, epilogue_args=arguments, impl=impl)
    return index.numpy(), distance.numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description="Classifies handwritten digits by their nearest neighbours.")
    parser.add_argument("--device", default="cpu", help="cpu, or cuda for gemmsmith's own kernel")
    device = parser.parse_args().device

    images, labels = load_digits(return_X_y=True)
    index, distance = nearest_neighbours(images, device, impl=None if device == "cpu" else "tile")
    error = np.abs(distance - np.square(images - images[index]).sum(axis=1)).max()
    right = np.count_nonzero(labels[index] == labels)
    print(f"{right} of {len(labels)} digits have the label of their nearest neighbour.")
    print(f"The largest difference from float64 is {error:g}.")


if __name__ == "__main__":
    main()
