"""No record file, however damaged, breaks a product of any kind."""

import json
import random

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.dispatch import ranking
from gemmsmith.dispatch.tuning import store
from gemmsmith.dispatch.tuning.records import in_force, parse
from gemmsmith.dispatch.tuning.trial import value_names
from support.planning import idle_gpu
from support.products import dtype_of
from support.tuning import record_for

ODD_VALUES = (None, True, -1, 0, 1, 3, 64, 4096, 2**62, 10**400, 1.5, float("nan"))
ODD_VALUES += ("", "tile", "\ud800", [], [[]], [0], [{}], {}, {"dtype": 3})


def ones(dtype, *shape):
    return np.ones(shape, dtype_of(dtype))


PRODUCTS = {
    "fused": lambda: gs.explain(
        ones("float16", 512, 512), ones("float16", 512, 512), bias=ones("float32", 512)
    ),
    "block scales": lambda: gs.explain(
        *[ones("float8_e4m3fn", 256, 256)] * 2, scale_a=ones("float32", 256, 2), scale_b=ones("float32", 2, 2)
    ),
    "split": lambda: gs.explain(*[ones("float32", 1024, 1024)] * 3),
    "vector": lambda: gs.explain(ones("float32", 1, 4096), ones("float32", 4096, 64)),
    "tiny": lambda: gs.explain(*[ones("float32", 999, 3, 3)] * 2),
    "small": lambda: gs.explain(*[ones("float16", 999, 32, 32)] * 2),
    "triangular": lambda: gs.explain(gs.triangular(a := ones("float16", 2048, 2048)), a),
    "ragged": lambda: gs.explain(
        gs.ragged_matmul, ones("float16", 512, 256), ones("float16", 2, 256, 256), ones("int32", 2)
    ),
}


def mutated(value, generator):
    """With one part, at any depth, replaced or left out."""
    if not (isinstance(value, dict | list) and value and generator.random() < 0.9):
        return generator.choice(ODD_VALUES)
    places = list(value) if isinstance(value, dict) else range(len(value))
    place, copy = generator.choice([*places, *["problem", "knobs"] * 8 * ("problem" in places)]), value.copy()
    if generator.random() < 0.1:
        del copy[place]
    else:
        copy[place] = mutated(value[place], generator)
    return copy


def damaged_lines(fields, generator, count):
    line = json.dumps(fields).encode()
    yield from (b"[" * 100_000, b"9" * 5000, b"\xfe\xff\x00", b'{"format": 1}')
    for _ in range(count // 4):
        start, noise = generator.randrange(len(line)), generator.randbytes(generator.randrange(3))
        yield line[:start] + noise + line[start + generator.randrange(4) :]
    for _ in range(count):
        yield json.dumps(mutated(fields, generator)).encode()


@pytest.mark.sweep
@pytest.mark.parametrize("kind", PRODUCTS)
def test_no_line_breaks_a_call_or_hides_the_next_record(kind, monkeypatch):
    with idle_gpu() as gpu:
        told = PRODUCTS[kind]()
        winner = told.candidates[0]
        fields = record_for(told.problem, winner.name, gpu, knobs=winner.knobs).to_json()
        whole, applied = json.dumps(fields).encode(), set()
        for line in damaged_lines(json.loads(whole), random.Random(0), 120):
            assert in_force(parse(line + b"\n" + whole).records)[-1].to_json() == fields
            monkeypatch.setattr(store, "own", lambda line=line: parse(line).records)
            applied.add(ranking.rank(told.problem, gpu, None).tuned.candidate is not None)
            ranking.choose(told.problem, gpu, None, None, value_names(told.problem))
    assert applied == {False, True}
