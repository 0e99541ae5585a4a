"""Plans the pass that turns a ragged product's ends into the tables that its kernel reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gemmsmith.backends.protocol import SCRATCH_ALIGNMENT
from gemmsmith.backends.tile.loading import load
from gemmsmith.core import dtypes
from gemmsmith.core.integers import round_up
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.core.view import View, dense_strides
from gemmsmith.runtime.gpu import Gpu

PASS_MICROSECONDS = 2.0

_SOME_ADDRESS = 1 << 20
_WIDEST_UNIT = 8


@dataclass(frozen=True)
class Tables:
    """They lie at the start of the scratch. Tiles are `height` long on the ragged axis."""

    problem: RaggedProblem
    height: int

    @property
    def most_tiles(self) -> int:
        """Whatever the ends are."""
        length = self.problem.length
        return min(length // self.height + self.problem.groups, length)

    @property
    def tiles_offset(self) -> int:
        return round_up(4 * (self.problem.groups + 1), SCRATCH_ALIGNMENT)

    @property
    def bytes(self) -> int:
        return self.tiles_offset + round_up(8 * (self.most_tiles + 1), SCRATCH_ALIGNMENT)

    def views(self) -> dict[str, View]:
        shapes = {"bounds": (self.problem.groups + 1,), "tiles": (self.most_tiles + 1, 2)}
        return {
            name: View(_SOME_ADDRESS, shape, dense_strides(shape), dtypes.int32, self.problem.device)
            for name, shape in shapes.items()
        }

    def build(self, gpu: Gpu) -> Callable[[int, int, int, int], tuple[int, int]]:
        """Takes the stream, the ends, `out` and the scratch, and gives the addresses of the tables."""
        problem, rest, offset = self.problem, self._rest(), self.tiles_offset
        ends = View(_SOME_ADDRESS, problem.batch, (problem.ends_stride,), problem.ends_dtype, problem.device)
        late = {"ends": ends, "rest": rest, **self.views()}
        blocks = min(problem.length, gpu.multiprocessors) if rest.shape[1] else 1
        function = load(gpu, "ragged", ends.dtype, rest.dtype)
        launch = function.prepare(
            {**late, "height": self.height, "blocks": blocks, "origin": problem.first}, list(late)
        )

        def run(stream: int, ends: int, out: int, scratch: int) -> tuple[int, int]:
            launch(stream, ends, out, scratch, scratch + offset)
            return scratch, scratch + offset

        return run

    def _rest(self) -> View:
        problem = self.problem.transposed() if self.problem.axis == "n" else self.problem
        out, width = problem.out, problem.n * (problem.axis == "m")
        unit = dtypes.named(f"uint{8 * min(out.dtype.itemsize, out.alignment, _WIDEST_UNIT)}")
        pieces = out.dtype.itemsize // unit.itemsize
        strides = (out.row_stride * pieces, out.column_stride * pieces, 1)
        return View(_SOME_ADDRESS, (problem.length, width, pieces), strides, unit, problem.device)
