"""Walking, rewriting, verifying and showing statements."""

import dataclasses

import pytest

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Var
from gemmsmith.ir.text import dump
from gemmsmith.ir.verify import launch_variables, verify_program
from gemmsmith.ir.walk import restated


@T.prim_func
def halve(x: T.Tensor((T.dynamic("n"),), "float32")):
    with T.Kernel(1):
        for step in T.serial(3):
            if step != 1:
                x[step] = x[step] * 0.5


PROGRAM = halve.program
LOOP, BRANCH, STORE = walk.statements(PROGRAM.body)
AT = {"location": STORE.location}


def test_a_dump_has_a_line_for_each_statement():
    assert dump(PROGRAM.body).splitlines() == [
        "For var=step start=0 stop=3 step=1",
        "  If condition=(step != 1)",
        "    Store buffer=x indices=(step) value=(x[step] * 0.5)",
    ]


def test_a_rewrite_keeps_what_it_does_not_change():
    assert walk.rewrite(PROGRAM.body, lambda statement: [statement]) == (LOOP,)
    (loop,) = walk.replace_statements(PROGRAM.body, {STORE: [STORE, STORE]})
    assert loop is not LOOP and loop.body[0].then == (STORE, STORE)


def test_a_clone_binds_variables_of_its_own():
    loop, branch, store = walk.statements(walk.clone(PROGRAM.body))
    assert loop.var is not LOOP.var and store.indices == (loop.var,)
    assert dump([loop]) == dump([LOOP]) and branch is not BRANCH


def test_a_buffer_gains_a_leading_axis():
    staged = dataclasses.replace(STORE.buffer, name="staged")
    (store,) = walk.replace_buffers((STORE,), {STORE.buffer: staged}, (arith.const(2),))
    assert dump([store]) == "Store buffer=staged indices=(2, step) value=(staged[2, step] * 0.5)"


def test_a_size_becomes_a_constant_everywhere():
    address, size = launch_variables(PROGRAM)
    program = restated(PROGRAM, {size: arith.const(5)})
    *_, store = walk.statements(program.body)
    assert store.buffer is program.parameters[0] and store.buffer.extents == (5,)
    assert launch_variables(program) == (address,)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ((LOOP, STORE), "`step` has no value here"),
        ((tile.Break(**AT),), "outside a loop"),
        ((tile.Let(Var("v", dtype=dtypes.int64), arith.const(1), **AT),), "is int64 but is given int32"),
        ((tile.If(arith.const(1), (), **AT),), "not bool"),
        ((tile.Store(STORE.buffer, (arith.const(0),), arith.const(1), **AT),), "does not fit"),
    ],
)
def test_the_verifier_refuses(body, words):
    verify_program(PROGRAM)
    with pytest.raises(CompileError, match=words):
        verify_program(dataclasses.replace(PROGRAM, body=body))
