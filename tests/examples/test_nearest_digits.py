import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

SCRIPT = str(Path(__file__).parents[2] / "examples" / "nearest_digits.py")


@pytest.fixture(scope="module")
def nearest_neighbours():
    return runpy.run_path(SCRIPT)["nearest_neighbours"]


@pytest.fixture(scope="module")
def images():
    return load_digits().data


def by_definition(images):
    distances = np.array([np.square(images - image).sum(axis=1) for image in images])
    np.fill_diagonal(distances, np.inf)
    return distances.argmin(axis=1), distances.min(axis=1)


def test_neighbours_are_exact_on_the_cpu(nearest_neighbours, images):
    np.testing.assert_array_equal(nearest_neighbours(images), by_definition(images))


@pytest.mark.targets("sm_90a")
def test_neighbours_are_exact_through_our_kernel(nearest_neighbours, images, machine):
    some = images[:72] if machine.simulated else images
    found = nearest_neighbours(some, str(machine.device), impl="tile")
    np.testing.assert_array_equal(found, by_definition(some))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_script_classifies_as_float64_does(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--device", device])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "1776 of 1797 digits have the label of their nearest neighbour.",
        "The largest difference from float64 is 0.",
    ]
