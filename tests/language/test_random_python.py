"""Random assignments, branches and loops give in a kernel what they give as plain Python."""

import os
import random
import runpy
import textwrap

import numpy as np
import pytest

import gemmsmith.language as T
from support.tile_kernels import assert_equal, each_thread

pytestmark = pytest.mark.targets("sm_90a")

PROGRAM = """
from types import SimpleNamespace

@T.macro
def body(x, y):
    def variable(start):
        return T.alloc_var("int32", start) if isinstance(x, T.Value) else start

    def bump(amount):
        nonlocal v
        v += amount % 3
        return v

    def poke(value):
        array[0] = value % 5
        return array[1] + 1

    def shifted(count):
        for j in range(count):
            yield j + v

    u, v, record, items = variable(x), variable(y), SimpleNamespace(w=variable(2)), [variable(1)]
    array = T.alloc_local(3, "int32") if isinstance(x, T.Value) else [0] * 3
    array[0] = array[1] = array[2] = 0
{}
    return u + 3 * v + 7 * record.w + 11 * items[0] + 13 * array[0] + 17 * array[1] + 19 * array[2]
"""
PLACES = ("u", "v", "record.w", "items[0]", "array[0]", "array[x % 3]", "array[u % 3]")
BODIES = ("arm", "other", "loop")
OPERATIONS = (
    *("{} + {}", "{} - {}", "{} * {} % 7", "{} // 3", "min({}, {})", "{} and {}", "{} or {}"),
    *("{} if {} else {}", "0 + (not {})", "0 + ({} < {} <= {})", "u := {}", "bump({})", "poke({})"),
)


def expression(rng, names, depth=2):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice([*names, *PLACES, str(rng.randint(-2, 4))])
    return f"({rng.choice(OPERATIONS).format(*(expression(rng, names, depth - 1) for _ in range(3)))})"


def block(rng, names, depth, in_loop=False):
    """Each statement is a form to fill: `a` and `b` are places, and `e` and `f` expressions."""
    lines = []
    for _ in range(rng.randint(1, 3)):
        name = f"name_{len(names)}_{depth}"
        forms = ["{a} = {e}", "{a} += {e}", "{a}, {b} = {e}, {f}", "{a} = {b} = {e}", "{name} = {e}"]
        forms += ["if {e}:\n    break", "if {e}:\n    continue"] * in_loop
        fields = {"name": name, "a": rng.choice(PLACES), "b": rng.choice(PLACES)}
        fields |= {key: expression(rng, names) for key in "ef"}
        if depth:
            forms += ["if {e}:\n{arm}", "if {e}:\n{arm}\nelse:\n{other}"]
            forms += ["for i{name} in range({e} % 3):\n{loop}", "for i{name} in shifted({e} % 3):\n{loop}"]
            forms += ["c{name} = variable(0)\nwhile c{name} < 2 and {e}:\n    c{name} += 1\n{loop}"]
            fields |= {key: block(rng, names, depth - 1, in_loop or key == "loop") for key in BODIES}
        form = rng.choice(forms)
        lines.append(form.format(**fields))
        names = [*names, name] if form.startswith("{name}") else names
    return textwrap.indent("\n".join(lines), "    ")


def test_a_random_macro_means_what_python_means(machine, tmp_path):
    x, y = (np.ravel(axis).astype(np.int32) for axis in np.mgrid[-2:6, -1:3])
    for seed in range(int(os.environ.get("GEMMSMITH_FUZZ_SOURCES", "40"))):
        path = tmp_path / f"program_{seed}.py"
        path.write_text(PROGRAM.format(block(random.Random(seed), ["x", "y"], depth=2)))
        body = runpy.run_path(str(path), {"T": T})["body"]
        print(path)
        expected = [body(int(a), int(b)) for a, b in zip(x, y, strict=True)]
        assert_equal(each_thread(machine, body, "int32", x, y), expected)
