"""A random kernel while it is being written: its lines, its parameters and the tiles that hold values.

Every value is an integer that its type holds exactly, so results must equal the reference bit for bit.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gemmsmith.core.targets import Target
from support.tile_kernels import integers

WIDE_TYPES = ("float32", "float32", "int32", "float64", "int64")
_EXTENTS = (1, 3, 8, 8, 13, 16, 16, 24, 32, 32, 40, 48, 64)
_THREADS = (32, 48, 64, 96, 100, 128, 128, 128, 192, 256, 256, 384)
# The value of the kernel's scalar parameter `three`, which the compiler does not know.
THREE = 3


@dataclass(eq=False)
class Tile:
    name: str
    scope: str
    dtype: str
    shape: tuple[int, ...]
    # Whether it holds sums. Any other tile's values are within 4 of zero.
    wide: bool = False
    # The indices of a leading axis, if the buffer has one.
    leading: tuple[str, ...] = ()
    is_read: bool = False

    def at(self, *indices: object) -> str:
        return f"{self.name}[{', '.join(map(str, (*self.leading, *indices)))}]"

    def box(self, origin: Sequence[object], shape: Sequence[int]) -> str:
        return self.at(*(f"{start} : {start} + {n}" for start, n in zip(origin, shape, strict=True)))

    def __str__(self) -> str:
        return self.at(*":" * len(self.shape)) if self.leading else self.name


class Draft:
    def __init__(self, seed: int, target: Target) -> None:
        self.random, self.target = random.Random(seed), target
        self.threads, self.blocks = self.pick(_THREADS), self.pick((1, 1, 2))
        self.narrow_types = (
            "float16",
            "bfloat16",
            "int8",
            "int16",
            *WIDE_TYPES[:4],
            "float8_e4m3fn",
            "float8_e5m2",
        )
        self.arrays: dict[str, np.ndarray] = {}
        self.tiles: list[Tile] = []
        # The threads that reach the next line, and the team that they are in.
        self.role, self.team = range(self.threads), "0"
        # Tiles of enclosing roles, which other threads may be reading.
        self.borrowed: list[Tile] = []
        # Integers from 0 to 4 that vary at run time.
        self.counters = ["block", "three"]
        self.depth = 0
        # What the tiles would take if all were in shared memory, and those declared there had four stages.
        self.most_shared_bytes = 0
        self._parameters: list[str] = []
        self._allocations: list[str] = []
        self._lines: list[tuple[str, str]] = []
        self._names = 0

    def pick(self, options: Sequence):
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def shape(self) -> tuple[int, int]:
        return self.pick(_EXTENTS), self.pick(_EXTENTS)

    def line(self, text: str, reference: str | None = None) -> None:
        """`reference` is how one thread does the same, if that differs."""
        indent = "    " * self.depth
        self._lines.append((indent + text, indent + (reference or text)))

    @contextlib.contextmanager
    def under(self, header: str, reference: str | None = None) -> Iterator[None]:
        self.line(header, reference)
        self.depth += 1
        yield
        self.depth -= 1

    def declare(self, stem: str, allocation: str) -> str:
        name = self.name(stem)
        self._allocations.append(f"{name} = {allocation}")
        return name

    def allocate(
        self, shape: tuple[int, ...], dtype: str, scope: str | None = None, *, wide: bool = False
    ) -> Tile:
        """Teams would share a shared tile, so they get only fragments."""
        scope = "fragment" if self.team != "0" else scope or self.pick(("shared", "fragment"))
        leading = ("1",) if self.chance(0.1) and math.prod(shape) <= 2048 else ()
        copies = 2 ** len(leading) * (4 if scope == "shared" else self.threads // len(self.role))
        self.most_shared_bytes += copies * math.prod(shape) * integers((1,), dtype).itemsize
        name = self.declare(scope, f"T.alloc_{scope}({(2,) * len(leading) + shape}, {dtype!r})")
        return Tile(name, scope, dtype, shape, wide, leading)

    def tensor(self, stem: str, array: np.ndarray, dtype: str, *, dynamic: bool = True) -> str:
        name = self.name(stem)
        sizes = [
            f"T.dynamic({self.name('n')!r})" if dynamic and self.chance(0.25) else str(n) for n in array.shape
        ]
        self._parameters.append(f"{name}: T.Tensor(({', '.join(sizes)}), {dtype!r})")
        self.arrays[name] = array
        return name

    def input(self, shape: Sequence[int], dtype: str) -> Tile:
        """A matrix of about this shape."""
        extents = tuple(max(n + self.pick((0, 0, 0, 16, 32, -5, 7)), 1) for n in shape)
        array = integers(extents, dtype, self.random.randrange(1 << 30))
        return Tile(self.tensor("x", array, dtype), "global", dtype, extents)

    def output(self, shape: Sequence[int], dtype: str) -> Tile:
        extents = tuple(max(n + self.pick((0, 0, 0, 8, -3)), 1) for n in shape)
        teams = 1 if self.team == "0" else self.threads // len(self.role)
        array = np.full((self.blocks * teams, *extents), 1, integers((1,), dtype).dtype)
        return Tile(
            self.tensor("out", array, dtype),
            "global",
            dtype,
            extents,
            leading=(f"block * {teams} + {self.team}",),
        )

    def source(self, *, reference: bool = False) -> str:
        body = [
            "thread = T.get_thread_binding()",
            *self._allocations,
            *(line[reference] for line in self._lines),
        ]
        return "\n".join(
            [
                "@T.prim_func",
                "def kernel(",
                *(f"    {parameter}," for parameter in ("three: T.int32", *self._parameters)),
                "):",
                f"    with T.Kernel({self.blocks}, threads={self.threads}) as block:",
                *(" " * 8 + line for line in body),
                "",
            ]
        )
