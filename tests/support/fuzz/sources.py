"""Damages a kernel's source as a slip of the hand would, and compiles and runs what is left."""

from __future__ import annotations

import ast
import contextlib
import copy
import random
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.compiler.driver import INTERNAL_ERROR
from support.tile_kernels import integers

EXAMPLES = Path(__file__).parents[3] / "examples" / "language"
VOCABULARY = Path(__file__).with_name("vocabulary.py")
_EXPRESSIONS = ast.parse(
    """0, 1, -1, 3, 48, 1 << 30, 1 << 40, 0.5, None, True, 'x', (), (1, 2, 3), [], ..., T, slice(0, 8), \
    T.int8, T.uint64, T.float64, T.bool, T.get_thread_binding(), T.alloc_var(T.int32), T.dynamic('L')""",
    mode="eval",
).body.elts
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.BitAnd, ast.RShift, ast.MatMult)


class _Lowered(BaseException):
    """Ends a demonstration at its first launch."""


def kernels_of(module: ast.Module) -> list[ast.FunctionDef]:
    return [node for node in module.body if isinstance(node, ast.FunctionDef) and node.decorator_list]


def multiply(path: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The `X` and `Y` of a kernel like those of `VOCABULARY`, after it has run on its own target."""
    kernel = runpy.run_path(str(path))[name]
    x, y = integers((128, 32), "float16"), np.zeros((128, 128), np.float32)
    compiled = kernel.compile(x, y)
    compiled.get_kernel_source()
    # A damaged loop may never end.
    limit = mock.patch("gemmsmith.simulator.instructions.control.ITERATION_LIMIT", 200)
    with gs.simulate(compiled.target), limit:
        compiled(x, y)
    return x, y


def outcome(seed: int, folder: Path) -> str:
    """Gives "compiled" or "refused". Anything but a refusal that shows the user's file is raised."""
    rng, path = random.Random(seed), folder / f"damaged_{seed}.py"
    original = VOCABULARY if seed % 3 else rng.choice(sorted(EXAMPLES.glob("0*.py")))
    module = ast.parse(original.read_text())
    kernel = rng.choice(kernels_of(module))
    nodes = [node for statement in kernel.body for node in ast.walk(statement)]
    while not _damage(rng, rng.choice(nodes), nodes):
        pass
    path.write_text(ast.unparse(module))
    try:
        if original is VOCABULARY:
            multiply(path, kernel.name)
        else:
            _lower_example(path, rng.choice(["sm_90a", "sm_90a", "sm_80", "sm_100a"]))
    except (gs.CompileError, gs.SimulationError) as error:
        if f"--> {path}:" not in str(error) or (isinstance(error, gs.CompileError) and _is_unclear(error)):
            raise
        return "refused"
    except (gs.ArgumentError, gs.ArgumentTypeError):
        return "refused"
    return "compiled"


def _is_unclear(error: gs.CompileError) -> bool:
    """Whether it lacks a remedy, or only wraps an exception from gemmsmith's own code."""
    cause = error.__cause__
    if cause and not isinstance(cause, gs.Error | TypeError | ZeroDivisionError):
        raised_in = Path(traceback.extract_tb(cause.__traceback__)[-1].filename)
        # `bindings.py` reads attributes and items on the author's behalf.
        if raised_in.is_relative_to(Path(gs.__file__).parent) and raised_in.name != "bindings.py":
            return True
    return INTERNAL_ERROR in str(error) or not error.remedy


def _lower_example(path: Path, target: str) -> None:
    with (
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        mock.patch("gemmsmith.simulator.launch.run", side_effect=_Lowered),
        gs.simulate(target),
        contextlib.suppress(_Lowered),
    ):
        runpy.run_path(str(path))["demo"](lambda array: array)


def _damage(rng: random.Random, node: Any, nodes: list[ast.AST]) -> bool:
    """False if this node offers nothing to damage."""
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return False
    if isinstance(node, ast.BinOp) and rng.random() < 0.5:
        node.op = rng.choice(_OPERATORS)()
    elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "T" and rng.random() < 0.5:
        node.attr = rng.choice(T.__all__)
    elif isinstance(node, ast.For | ast.While | ast.With | ast.If):
        statement = node.body[place := rng.randrange(len(node.body))]
        node.body[place] = ast.Pass()
        if rng.random() < 0.6:
            node.body.insert(rng.randrange(len(node.body) + 1), statement)
    elif isinstance(node, ast.keyword | ast.Assign | ast.AugAssign):
        node.value = _expression(rng, nodes)
    elif items := getattr(node, "args" if isinstance(node, ast.Call) else "elts", None):
        items[rng.randrange(len(items))] = _expression(rng, nodes)
    else:
        return False
    return True


def _expression(rng: random.Random, nodes: list[ast.AST]) -> Any:
    """An odd constant, or something else that the kernel says."""
    if rng.random() < 0.5:
        return rng.choice(_EXPRESSIONS)
    others = [node for node in nodes if isinstance(node, ast.Name | ast.Subscript | ast.Call | ast.BinOp)]
    return copy.deepcopy(rng.choice(others))
