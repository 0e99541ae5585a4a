"""The writers of several outputs. They reduce only rows, and only accumulators that are in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import gemmsmith.language as T
from gemmsmith.kernels.epilogue import Epilogue, Placement
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.spec import GemmSpec, LoadBeside
from gemmsmith.kernels.gemm.store import Accumulators, HeldPlace, Writer, clip_of, writer_for
from gemmsmith.kernels.outputs import Outputs
from gemmsmith.kernels.ragged import Bounds
from gemmsmith.kernels.softmax import Softmax
from gemmsmith.kernels.spec import OutputSpec, SoftmaxSpec
from gemmsmith.kernels.tensors import Index
from gemmsmith.language import internal

# The elements of a tile that a consumer holds in registers beside the accumulators while it reduces them.
_REDUCED_AT_ONCE = 4096
# The columns of several results that it computes at a time. More would spill, or outlast the MMAs in flight.
_COMPUTED_COLUMNS = 16
# Deferred tiles of up to this width leave registers for twice as many.
_ROOMY_WIDTH = 192
# The columns of the narrowest slice of wgmma's accumulators.
_NARROWEST = 8
_Step = Callable[[], None]


class _OutputsWriter(Writer):
    """Makes several outputs of each tile. Matrices that are laid out like `out` take turns in its buffers.

    For transposed chunks it declares `output0_transposed` and so on.
    """

    def __init__(self, spec: GemmSpec, epilogue: Epilogue, outputs: Outputs, bounds: Bounds | None) -> None:
        super().__init__(spec, epilogue, clip_of(spec, bounds), None)
        self._outputs, self._columns = outputs, spec.result_tiling.block_n
        self._staged = {
            name: (x, self._target_for(x.out, name))
            for name, x in outputs.matrices.items()
            if x.spec.out == epilogue.spec.out and spec.store.route != "direct"
        }

    def write(self, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        place = work.place(first_row)
        for matrix, target in self._staged.values():
            staging = self._staging.towards(target)
            for number, (start, width) in enumerate(self._chunks):
                moved, buffer = _moved(place, start), staging.buffer(number, consumer, wait=True)
                second = self._second(acc, start, width)
                staging.finish(self._clipped(matrix, place), acc(start, width), moved, buffer, second)
                staging.send(buffer, (*moved.matrix, moved.row, moved.column))
        for start, width in self._chunks:
            self._write_unstaged(acc, place, start, width, self._second(acc, start, width))
        totals: list[Sequence[T.Buffer]] = []
        widest = max(_REDUCED_AT_ONCE // self._rows // 8, 1) * 8
        for start in range(0, self._columns, widest):
            width = min(widest, self._columns - start)
            self._reduce(totals, acc, place, start, width, self._second(acc, start, width))
        self._write_totals(totals, place)

    def _second(self, acc: Accumulators, start: int, width: int) -> dict[str, T.Buffer]:
        """Any second product's sums, by the name of the epilogue's last input."""
        if not isinstance(self._spec.b, LoadBeside):
            return {}
        return {f"input{len(self.epilogue.spec.inputs) - 1}": acc(self._columns + start, width)}

    def _clipped(self, matrix: Epilogue, place: Placement) -> Epilogue:
        clip = self._clip
        return matrix if clip is None else matrix.clipped(clip.axis, clip.bounds.stop(place.matrix[-1]))

    def _write_unstaged(
        self, acc: Accumulators, place: Placement, start: int, width: int, fetched: Mapping[str, T.Buffer]
    ) -> None:
        for name, matrix in self._outputs.matrices.items():
            if name not in self._staged:
                self._clipped(matrix, place).apply(acc(start, width), _moved(place, start), fetched=fetched)

    def _reduce(
        self,
        totals: list[Sequence[T.Buffer]],
        acc: Accumulators,
        place: Placement,
        start: int,
        width: int,
        fetched: Mapping[str, T.Buffer],
    ) -> None:
        self._outputs.add(
            totals, lambda i, j: (acc(start, width)[i, j],), (self._rows, width), place, start, fetched
        )

    def _write_totals(self, totals: Sequence[Sequence[T.Buffer]], place: Placement) -> None:
        stop = self._clip.bounds.stop(place.matrix[-1]) if totals and self._clip else None
        self._outputs.write(totals, place, (0, place.column // self._columns), stop)


class _SteppingWriter(_OutputsWriter):
    """Takes each chunk through a few steps, each of which starts a transfer. Chunks are all of one width.

    TMA brings a chunk of each prefetched input into the buffers from which the results then leave.
    """

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        super().allocate(consumers, rows, buffers)
        self._buffers, self._width = min(buffers, len(self._chunks)), self._chunks[0][1]
        columns, tiling = range(self._width), self._spec.tiling
        step = _COMPUTED_COLUMNS * (2 if tiling.defer_store and tiling.block_n <= _ROOMY_WIDTH else 1)
        self._pieces = [columns[start : start + step] for start in columns[::step]]
        if self._spec.store.prefetched:
            self._landed, self._parity = T.alloc_barrier([1] * consumers), T.alloc_var("int32")
        self._sums = {each: T.alloc_reducer((rows,), T.float32) for each in self._outputs.take_sums()}

    def prefetch(self, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        self._request(work.place(first_row), consumer)

    def write(self, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        place = work.place(first_row)
        totals: list[Sequence[T.Buffer]] = []
        self._clear_sums()
        for start, width in self._chunks:
            moved, fetched = _moved(place, start), self._second(acc, start, width) | self._inputs(consumer)
            if start:
                self._request(moved, consumer)
            self._await_inputs(consumer)
            self._write_unstaged(acc, place, start, width, fetched)
            self._reduce(totals, acc, place, start, width, fetched)
            dtype, count = self.epilogue.spec.out.dtype, len(self._staged) - self._buffers
            waiting = [T.alloc_fragment((self._rows, width), dtype) for _ in range(count)]
            for columns in self._pieces:
                self._compute(acc(start, width), moved, consumer, fetched, waiting, columns)
            self._send_buffers(moved, consumer)
            for number, results in enumerate(waiting, self._buffers):
                self._send_one(number, results, moved, consumer, None)
        self._write_totals(totals, place)
        self._write_sums(place)

    def _clear_sums(self) -> None:
        for total in self._sums.values():
            T.clear(total)

    def _write_sums(self, place: Placement) -> None:
        for each, total in self._sums.items():
            stop = self._clip.bounds.stop(place.matrix[-1]) if self._clip else None
            each.write([total], place, (0, place.column // self._columns), stop)

    def _inputs(self, consumer: T.Scalar) -> dict[str, T.Buffer]:
        names = self._spec.store.prefetched
        return {name: self._staging.buffer(slot, consumer, wait=False) for slot, name in enumerate(names)}

    @T.macro
    def _request(self, place: Placement, consumer: T.Scalar) -> None:
        T.tma_store_wait(0)
        for name, buffer in self._inputs(consumer).items():
            source = self.epilogue.tensors[name].buffer
            T.tma_copy(source[*place.matrix, place.row, place.column], buffer, barrier=self._landed[consumer])
            if (place.column + self._width) % self._columns != 0:
                internal.tma_prefetch(source[*place.matrix, place.row, place.column + self._width], buffer)
        if T.shuffle_elect(128):
            T.mbarrier_arrive(self._landed[consumer])

    @T.macro
    def _await_inputs(self, consumer: T.Scalar) -> None:
        T.mbarrier_wait_parity(self._landed[consumer], self._parity)
        self._parity = self._parity ^ 1

    def _compute(
        self,
        sums: T.Buffer,
        place: Placement,
        consumer: T.Scalar,
        fetched: Mapping[str, T.Buffer],
        waiting: Sequence[T.Buffer],
        columns: range,
    ) -> None:
        """Those columns of a chunk of every result, into the buffers and then into `waiting`."""
        buffers = [self._staging.buffer(slot, consumer, wait=False) for slot in range(self._buffers)]
        # Rows of the next group may be read, since `send` drops their results.
        matrices = [matrix for matrix, _ in self._staged.values()]
        for i, step in T.Parallel(self._rows, len(columns)):
            j = columns.start + step
            inputs = {name: x[i, j] for name, x in fetched.items()}
            # All are computed before any overwrites an input.
            results = [
                x.value((sums[i, j],), place.element(i, j), inputs)[0].named("result") for x in matrices
            ]
            for each, total in self._sums.items():
                total[i] += each.term(sums[i, j], place.element(i, j), inputs)
            for result, into in zip(results, (*buffers, *waiting), strict=False):
                into[i, j] = result

    def _send_buffers(self, place: Placement, consumer: T.Scalar) -> None:
        for slot, (_, target) in zip(range(self._buffers), self._staged.values(), strict=False):
            buffer = self._staging.buffer(slot, consumer, wait=False)
            self._staging.towards(target).send(buffer, (*place.matrix, place.row, place.column))

    def _send_one(
        self,
        number: int,
        values: T.Buffer,
        place: Placement,
        consumer: T.Scalar,
        fetched: Mapping[str, T.Buffer] | None,
    ) -> None:
        """`values` are the results, or with `fetched` the sums."""
        (matrix, target), slot = list(self._staged.values())[number], number % self._buffers
        # The store before this one may go on, unless it reads the same buffer.
        is_other = slot != (number - 1) % len(self._staged) % self._buffers
        T.tma_store_wait(int(is_other and self._clip is None))
        staging = self._staging.towards(target)
        buffer = staging.buffer(slot, consumer, wait=False)
        if fetched is None:
            staging.copy(values, buffer)
        else:
            staging.finish(self._clipped(matrix, place), values, place, buffer, fetched)
        staging.send(buffer, (*place.matrix, place.row, place.column))


class _DeferringOutputsWriter(_SteppingWriter):
    """Keeps a tile's sums in 16 bits, and takes the steps during the next, so that MMAs hide the arithmetic.

    The steps always work on the first held chunk, and then the others move up. So there is code for one chunk
    only, and none that the compiler could lift out of the main loop at the price of registers.
    """

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        super().allocate(consumers, rows, buffers)
        starts, dtype = range(0, self._spec.tiling.block_n, self._width), self.epilogue.spec.out.dtype
        self._held = {start: T.alloc_fragment((rows, self._width), dtype) for start in starts}
        self._place = HeldPlace(self._spec, self.epilogue.out)
        self._steps_left = T.alloc_var("int32")

    def prefetch(self, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        """Its inputs are wanted only during the next tile."""

    @T.macro
    def write(self, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        self.finish(consumer)
        for start, held in self._held.items():
            for i, j in T.Parallel(*held.shape):
                held[i, j] = T.cast(acc(start, self._width)[i, j], held.dtype)
        self._place.keep(work.place(first_row))
        self._steps_left = len(self._steps(consumer)) * len(self._chunks)
        self._clear_sums()

    @T.macro
    def store_next_chunk(self, consumer: T.Scalar, k_tile: T.Scalar, k_tiles: T.Scalar) -> None:
        count = len(self._steps(consumer)) * len(self._chunks)
        # Consumers take their steps at different K tiles, so that one keeps the tensor cores busy.
        if self._steps_left > 0 and (k_tile - consumer) * count >= (count - self._steps_left) * k_tiles:
            self._take_step(consumer)

    @T.macro
    def finish(self, consumer: T.Scalar) -> None:
        while self._steps_left > 0:
            self._take_step(consumer)

    @T.macro
    def _take_step(self, consumer: T.Scalar) -> None:
        steps = self._steps(consumer)[::-1]
        self._steps_left -= 1
        phase = self._steps_left % len(steps)
        for number, step in enumerate(steps):
            if phase == number:
                step()
        if self._sums and self._steps_left == 0:
            self._write_sums(self._place.recall())
        if phase == 0:
            self._place.advance(self._width)
            for start in [x for x in self._held if (x + self._width) % self._columns]:
                T.copy(self._held[start + self._width], self._held[start])

    def _steps(self, consumer: T.Scalar) -> Sequence[_Step]:
        """Those of the first held chunk."""
        sums, second = self._held[0], self._second(lambda start, width: self._held[start], 0, self._width)

        def compute(columns: range) -> None:
            if columns.start == 0:
                self._await_inputs(consumer)
            # The sums are of no more use, and lend their registers.
            self._compute(
                sums, self._place.recall(), consumer, second | self._inputs(consumer), [sums], columns
            )
            if columns.stop == self._width:
                self._send_buffers(self._place.recall(), consumer)

        def send(number: int, values: T.Buffer, fetched: Mapping[str, T.Buffer] | None) -> _Step:
            return lambda: self._send_one(number, values, self._place.recall(), consumer, fetched)

        if self._spec.store.prefetched:
            waiting = [send(number, sums, None) for number in range(self._buffers, len(self._staged))]
            pieces = [functools.partial(compute, x) for x in self._pieces]
            return [lambda: self._request(self._place.recall(), consumer), *pieces, *waiting]
        # A result that is only a sum is held as it will be stored.
        held = {0: sums, **{len(self.epilogue.spec.inputs): x for x in second.values()}}
        found = [x.spec.function and x.spec.function.result for x, _ in self._staged.values()]
        return [send(n, held[x], None) if x in held else send(n, sums, second) for n, x in enumerate(found)]


class _SoftmaxWriter(Writer):
    """Hands a softmax's terms to an ordinary writer, in place of the accumulators."""

    def __init__(self, spec: GemmSpec, epilogue: Epilogue, softmax: Softmax) -> None:
        super().__init__(spec, epilogue, None, None)
        self._softmax = softmax
        self._inner = softmax.matrix and writer_for(spec, softmax.matrix, None)

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        self._rows = rows
        if self._inner:
            self._inner.allocate(consumers, rows, buffers)

    def write(self, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        place, columns = work.place(first_row), self._spec.tiling.block_n
        self._softmax.start(acc(0, columns), place, _NARROWEST)
        if self._inner:
            self._inner.write(self._softmax.terms, work, consumer, first_row)
        else:
            self._softmax.terms(0, columns)
        self._softmax.end()
        if self._spec.tiling.ping_pong:
            # Or else the sums would keep their registers until the next tile's first MMA.
            T.clear(acc(0, columns))

    def store_next_chunk(self, consumer: T.Scalar, k_tile: T.Scalar, k_tiles: T.Scalar) -> None:
        if self._inner:
            self._inner.store_next_chunk(consumer, k_tile, k_tiles)

    def finish(self, consumer: T.Scalar) -> None:
        if self._inner:
            self._inner.finish(consumer)


def _moved(place: Placement, columns: int) -> Placement:
    return place._replace(column=place.column + columns)


def writer_of_outputs(
    spec: GemmSpec,
    outputs: tuple[OutputSpec, ...] | SoftmaxSpec,
    epilogue: Epilogue,
    shape: Index,
    bounds: Bounds | None,
) -> Writer:
    if isinstance(outputs, SoftmaxSpec):
        return _SoftmaxWriter(spec, epilogue, Softmax(outputs, epilogue, shape))
    at_once = _SteppingWriter if spec.store.prefetched else _OutputsWriter
    kind = _DeferringOutputsWriter if spec.tiling.defer_store else at_once
    return kind(spec, epilogue, Outputs(outputs, epilogue, shape), bounds)
