"""Ragged products in float64."""

import itertools

import numpy as np

import gemmsmith as gs
from support.products import widened


def groups_of(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *map(int, ends)])]


def by_rows(x, w, ends, finish=lambda product, group, rows: product):
    result = np.zeros((len(x), w.shape[2]), np.result_type(widened(x), widened(w)))
    for group, rows in enumerate(groups_of(ends)):
        result[rows] = finish(widened(x[rows]) @ widened(w[group]), group, rows)
    return result


def outer(x, y, ends):
    return np.array([widened(x[rows]).T @ widened(y[rows]) for rows in groups_of(ends)])


def ragged_reference(product, x, other, ends):
    return (outer if product is gs.ragged_outer else by_rows)(x, other, ends)
