"""Decodes quantised weights in registers, 64 columns at a time.

A 4-bit code is looked up once for each byte of its float32 value that is not always zero, by the byte shuffle
that x86 and Arm both have, and the bytes are then interleaved. Columns stay in the order that this leaves,
and the activations are packed in that order too.

In the tables of a job, `a` is followed by its scales, any zero points, and any global scale.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemmsmith.backends.cpu.memory import CACHE_LINE
from gemmsmith.backends.cpu.native import narrow
from gemmsmith.backends.cpu.native.arithmetic import Arithmetic, ExponentWatch, may_underflow
from gemmsmith.backends.cpu.native.job import PACK, SWEEP, Block, Job, Matrix
from gemmsmith.backends.cpu.native.pack import interleaved, joined, whole_tile
from gemmsmith.backends.cpu.native.streamed import lane_sums
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.quantization import FORMATS, MMA_GROUP, UNIT_COLUMNS, UNIT_ROWS, Format, Quantization
from gemmsmith.quantization.packing import COLUMN_OF_BYTE
from gemmsmith.runtime.native.builder import FLOAT, INT8, INT16, INT32, Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

# Rows n and n + 8 of a unit share their bytes.
_PAIRS = UNIT_ROWS // 2
_TABLE_BYTES = 16
# The exponent field of the smallest code that is not zero, a half.
_LEAST_CODE_EXPONENT = 126


class Codes(NamedTuple):
    """What decoding needs to know of a matrix, whatever its size."""

    format: str
    group: int
    group_rows: int
    scale_type: DType
    has_zeros: bool

    @staticmethod
    def of(matrix: Quantization) -> Codes:
        return Codes(matrix.format, matrix.group, matrix.group_rows, matrix.scale_type, matrix.has_zeros)

    @property
    def kind(self) -> Format:
        return FORMATS[self.format]

    @property
    def stretch(self) -> int:
        """The columns of a unit that share a scale."""
        return min(self.group or UNIT_COLUMNS, UNIT_COLUMNS)

    @property
    def planes(self) -> list[list[int]]:
        """Each byte of the 4-bit codes' values, from the lowest that is not always zero."""
        values = struct.pack("<16f", *(x - self.kind.zero * (not self.has_zeros) for x in self.kind.values))
        planes = [list(values[byte::4]) for byte in range(4)]
        return planes if any(planes[0] + planes[1]) else planes[2:]

    @property
    def are_bfloat16(self) -> bool:
        """Whether a lookup gives bfloat16s that need only be scaled."""
        return self.kind.bits == 4 and len(self.planes) == 2 and not self.has_zeros

    def can_decode(self, processor: Processor) -> bool:
        types = self.scale_type, self.kind.code_type or dtypes.uint8
        shuffles = (
            processor.is_arm
            or {16: "ssse3", 32: "avx2"}.get(processor.vector_bytes, "avx512bw") in processor.features
        )
        is_coarse = self.group % MMA_GROUP == 0
        return is_coarse and shuffles and all(narrow.can_widen(each, processor) for each in types)

    def columns(self, processor: Processor, *, in_pairs: bool = False) -> list[list[int]]:
        """The column of each element of each vector that a row of a unit is decoded into."""
        size = processor.vector_bytes
        if self.kind.bits == 8:
            return [list(range(first, first + size // 4)) for first in range(0, UNIT_COLUMNS, size // 4)]
        pieces = [COLUMN_OF_BYTE[first : first + size].tolist() for first in range(0, UNIT_COLUMNS, size)]
        halves = [[piece[i] for i in _half(size, _TABLE_BYTES, half)] for piece in pieces for half in (0, 1)]
        if in_pairs:
            return halves
        if len(self.planes) == 2:
            return [each[first::2] for each in halves for first in (0, 1)]
        return [
            [each[i] for i in _half(size // 2, _TABLE_BYTES // 2, half)] for each in halves for half in (0, 1)
        ]


def _half(lanes: int, side: int, half: int) -> list[int]:
    """The lanes in the lower or upper half of each `side` lanes."""
    return [lane for lane in range(lanes) if lane % side // (side // 2) == half]


def _unpacked(low: Value, high: Value, wider: Type) -> list[Value]:
    """Pairs of elements, from the lower halves of each 16 bytes and then from the upper."""
    lanes, side = low.type.lanes or 1, 8 * _TABLE_BYTES // low.type.bits
    picks = ([i for lane in _half(lanes, side, half) for i in (lane, lanes + lane)] for half in (0, 1))
    return [low.shuffled(each, high).viewed(wider) for each in picks]


class _Decoder:
    def __init__(self, code: Builder, codes: Codes, processor: Processor, table: Value) -> None:
        self.code, self.codes, self.processor = code, codes, processor
        self.size, self.lanes = processor.vector_bytes, processor.vector_bytes // FLOAT.size
        self.matrix, self._table = Matrix.read(table), table
        self.scales = Matrix.read(table, 1)
        self.zeros = Matrix.read(table, 2) if codes.has_zeros else None
        self.zero_type = codes.kind.code_type or dtypes.uint8
        # Knowing this mask, LLVM would use a blend, which fewer of a core's pipes can run.
        self._upper_half = code.constant(INT32, -0x10000).pinned().splat(self.lanes)

    def split(self, pairs: Value) -> list[Value]:
        """The first and the second bfloat16 of each word, as float32."""
        words = pairs.viewed(INT32)
        return [(words << 16).viewed(FLOAT), (words & self._upper_half).viewed(FLOAT)]

    def address(self, row: Value, k: Value) -> Value:
        """Of a row's 64 bytes in the unit at `k`."""
        if self.codes.kind.bits == 8:
            return self.matrix.at(row, k)
        return self.matrix.at(row & -UNIT_ROWS, k * _PAIRS) + (row & _PAIRS - 1) * UNIT_COLUMNS

    def group_addresses(self, section: Matrix, row: Value, k: Value, end: Value) -> list[Value]:
        """Of the scale or zero point of each stretch of a unit. The last stands for any beyond `end`."""
        codes, line = self.codes, row // self.codes.group_rows
        starts = (self.code.minimum(k + first, end - 1) for first in range(0, UNIT_COLUMNS, codes.stretch))
        return [section.at(line, start // codes.group if codes.group else k * 0) for start in starts]

    def scale(self, stored: Value) -> Value:
        value = narrow.widened(stored, self.codes.scale_type, FLOAT)
        if self.codes.format != "nvfp4":
            return value
        return value * self.code.load(FLOAT, Matrix.read(self._table, 2).address).splat(value.type.lanes or 1)

    def bytes_at(self, address: Value) -> Iterator[Value]:
        """A row's 8-bit codes in a unit."""
        dtype = self.codes.kind.code_type
        assert dtype is not None
        for first in range(0, UNIT_COLUMNS, self.lanes):
            yield narrow.widened(self.code.load(INT8.vector(self.lanes), address + first), dtype, FLOAT)

    def nibbles(self, octets: Value, shift: Value | int, *, in_pairs: bool = False) -> list[Value]:
        """One vector of bytes' low or high codes."""
        indices = (octets.viewed(INT16) >> shift).viewed(INT8) & 15
        planes = [self._looked_up(plane, indices) for plane in self.codes.planes]
        upper = _unpacked(planes[-2], planes[-1], INT16)
        if len(planes) == 2:
            return upper if in_pairs else [each for pairs in upper for each in self.split(pairs)]
        halves = zip(_unpacked(planes[0], planes[1], INT16), upper, strict=True)
        return [each for low, high in halves for each in _unpacked(low, high, FLOAT)]

    def _looked_up(self, plane: list[int], indices: Value) -> Value:
        names = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}
        name = "aarch64.neon.tbl1.v16i8" if self.processor.is_arm else names[self.size]
        table = self.code.constant(indices.type, plane * (self.size // _TABLE_BYTES))
        return self.code.intrinsic(f"llvm.{name}", indices.type, table, indices)


@dataclass(frozen=True)
class Decode:
    """A pack that makes lines of the weights' values, in their own order. K starts at a whole unit."""

    codes: Codes
    dtype: DType
    # Whether it is for a sweep: it then pads with zeros, and returns the smallest exponent of bfloat16s.
    pads: bool

    SIGNATURE: ClassVar[tuple[Type, ...]] = PACK

    def write(self, code: Builder, processor: Processor) -> None:
        table, first_row, first_k, lines, depth, target, width, pitch = code.parameters
        decoder, size = _Decoder(code, self.codes, processor, table), self.dtype.itemsize
        watch, spare = ExponentWatch(code, decoder.lanes), code.slot(UNIT_COLUMNS * size)
        is_watched = self.pads and self.dtype is dtypes.bfloat16
        with code.loop(lines) as line, code.loop(depth, UNIT_COLUMNS) as k:
            values = self._unit(decoder, first_row + line, first_k + k, first_k + depth)
            place, is_cut = target + (line * pitch + k * size), depth - k < UNIT_COLUMNS
            start, count = code.select(is_cut, spare, place), 4 // size
            for i in range(0, len(values), count):
                elements = narrow.rounded(joined(values[i : i + count]), self.dtype)
                code.store(elements, start + i * decoder.lanes * size)
                if is_watched:
                    watch.see(elements)
            with code.when(is_cut, likely=False):
                if self.pads:
                    code.clear(place, UNIT_COLUMNS * size)
                code.copy(spare, place, (depth - k) * size)
        if self.pads:
            with code.loop(lines.round_up(width), 1, lines) as line:
                code.clear(target + line * pitch, depth.round_up(UNIT_COLUMNS) * size)
        if is_watched:
            code.result.set(watch.smallest())

    def _unit(self, decoder: _Decoder, row: Value, k: Value, end: Value) -> list[Value]:
        code, codes, lanes = decoder.code, self.codes, decoder.lanes
        address = decoder.address(row, k)
        code.prefetch(address + decoder.matrix.line_stride * UNIT_ROWS, 2)
        if codes.kind.bits == 8:
            extents = code.index(1), end - k
            tile, _ = whole_tile(address, decoder.matrix[1:], extents, INT8, (1, UNIT_COLUMNS))
            values = list(decoder.bytes_at(tile))
        else:
            # The bytes are first put where the lookups will leave them in order.
            slots, stored = _flat(codes.columns(decoder.processor)), COLUMN_OF_BYTE.tolist()
            sources = [stored.index(slots.index(column)) for column in stored]
            octets, size = code.load(INT8.vector(UNIT_COLUMNS), address), decoder.size
            shift = ((row & _PAIRS) >> 1).cast("trunc", INT16).splat(size // 2)
            pieces = (
                octets.shuffled(sources[first : first + size]) for first in range(0, UNIT_COLUMNS, size)
            )
            values = [each for piece in pieces for each in decoder.nibbles(piece, shift)]

        def each_stretch(section: Matrix, dtype: DType) -> Iterator[Value]:
            for each in decoder.group_addresses(section, row, k, end):
                code.prefetch(each + CACHE_LINE, 2)
                yield code.load(narrow.stored(dtype), each).splat(lanes)

        if decoder.zeros is not None:
            stored_zeros = each_stretch(decoder.zeros, decoder.zero_type)
            zeros = [narrow.widened(each, decoder.zero_type, FLOAT) for each in stored_zeros]
            values = [value - zeros[i * lanes // codes.stretch] for i, value in enumerate(values)]
        scales = [decoder.scale(each) for each in each_stretch(decoder.scales, codes.scale_type)]
        return [value * scales[i * lanes // codes.stretch] for i, value in enumerate(values)]


def _flat(vectors: Sequence[Sequence[int]]) -> list[int]:
    return [each for vector in vectors for each in vector]


@dataclass(frozen=True)
class DecodedDot:
    """A sweep for a `b` of few columns, which reads the codes once and in order.

    It sums the unscaled codes' products in each unit, and scales that sum. If that could underflow, or if a
    sum is not finite, those rows are summed again with each weight scaled first.
    """

    codes: Codes
    arithmetic: Arithmetic
    columns: int

    SIGNATURE: ClassVar[tuple[Type, ...]] = SWEEP

    def order(self, processor: Processor) -> tuple[int, ...]:
        """That in which each 64 of K must be packed in `b`."""
        return tuple(_flat(self.codes.columns(processor, in_pairs=self.arithmetic.flushes)))

    def write(self, code: Builder, processor: Processor) -> None:
        _DecodedDots(code, self, processor).write()


class _DecodedDots:
    def __init__(self, code: Builder, spec: DecodedDot, processor: Processor) -> None:
        self.code, self.spec, self.codes = code, spec, spec.codes
        self.job, self.block = Job.read(code.parameters[0]), Block(*code.parameters[1:])
        self.decoder = _Decoder(code, spec.codes, processor, self.block.a)
        self.vector, self.stretches = FLOAT.vector(self.decoder.lanes), UNIT_COLUMNS // spec.codes.stretch
        # A vector for each column and each of a unit's rows.
        self.totals_bytes = spec.columns * UNIT_ROWS * self.vector.size
        self.totals = code.slot(self.totals_bytes)
        # For each row and each of its stretches.
        self.scales, self.zeros = (code.slot(UNIT_ROWS * self.stretches * FLOAT.size) for _ in range(2))

    def write(self) -> None:
        code, block, strip = self.code, self.block, FLOAT.vector(UNIT_ROWS)
        with code.loop(block.rows, UNIT_ROWS) as row, code.loop(block.columns, self.spec.columns) as column:
            sums = [code.variable(code.constant(strip, 0)) for _ in range(self.spec.columns)]
            is_doubtful = code.variable(code.index(0) > 0)
            if self.spec.arithmetic.flushes:
                is_doubtful.set(may_underflow(code.index(_LEAST_CODE_EXPONENT), block.b_exponent))
            for scales_first in (False, True):
                with code.when(
                    is_doubtful.get() if scales_first else ~is_doubtful.get(), likely=not scales_first
                ):
                    self._sum_strip(row, column, scales_first)
                    for j, each in enumerate(sums):
                        each.set(
                            lane_sums(
                                [
                                    code.load(self.vector, self._total(code.index(i), j))
                                    for i in range(UNIT_ROWS)
                                ]
                            )
                        )
                        # Zero unless one of them is infinite or NaN.
                        residue = lane_sums([each.get() - each.get()]).lane(0)
                        is_doubtful.set(is_doubtful.get() | ~residue.equals(0.0))
            for j, each in enumerate(sums):
                place = block.sums + ((column + j) * self.job.sums_column + row * FLOAT.size)
                code.store(code.select(block.k > 0, code.load(strip, place) + each.get(), each.get()), place)

    def _total(self, row: Value, column: int) -> Value:
        return self.totals + (row + column * UNIT_ROWS) * self.vector.size

    def _sum_strip(self, row: Value, column: Value, scales_first: bool) -> None:
        code, block, decoder, codes = self.code, self.block, self.decoder, self.codes
        first_row, bits = block.row + row, codes.kind.bits
        code.clear(self.totals, self.totals_bytes)
        with code.loop(block.depth, UNIT_COLUMNS) as k:
            is_new = (block.k + k) % (codes.group or 1 << 40) < UNIT_COLUMNS
            with code.when(is_new | k.equals(0)):
                self._read_groups(row, k)
            unit, pitch = decoder.address(first_row, block.k + k), code.index(UNIT_COLUMNS)
            if bits == 8:
                extents, shape = (block.rows - row, block.depth - k), (UNIT_ROWS, UNIT_COLUMNS)
                unit, pitch = whole_tile(unit, decoder.matrix[1:], extents, INT8, shape)
            # A strip's bytes are contiguous, so the next one is fetched in their order.
            ahead = decoder.matrix.at(first_row + UNIT_ROWS, (block.k + k) * (2 * bits))
            b = block.b + (column * self.job.b_pitch + k * self.spec.arithmetic.element.size)
            with code.loop(_PAIRS) as pair:
                for line in range(bits // 4):
                    code.prefetch(ahead + (pair * (bits // 4) + line) * CACHE_LINE, 2)
                for half in (0, 1):
                    own = pair + half * _PAIRS
                    values = self._values(unit + (own if bits == 8 else pair) * pitch, half, scales_first)
                    # LLVM would hoist the loads from `b`, and spill them.
                    self._add_row(own, values, b.pinned(), scales_first)

    def _read_groups(self, row: Value, k: Value) -> None:
        code, block, decoder, codes = self.code, self.block, self.decoder, self.codes
        sections = [(decoder.scales, codes.scale_type, self.scales)]
        sections += [] if decoder.zeros is None else [(decoder.zeros, decoder.zero_type, self.zeros)]
        for section, dtype, target in sections:
            element, vectors = narrow.stored(dtype), []
            for address in decoder.group_addresses(
                section, block.row + row, block.k + k, block.k + block.depth
            ):
                code.prefetch(address + CACHE_LINE, 2)
                if codes.group_rows > 1:
                    stored = code.load(element, address).splat(UNIT_ROWS)
                else:
                    strides, extents = (
                        (section.stride, section.line_stride),
                        (code.index(1), block.rows - row),
                    )
                    tile, _ = whole_tile(address, strides, extents, element, (1, UNIT_ROWS))
                    stored = code.load(element.vector(UNIT_ROWS), tile)
                is_scale = target is self.scales
                vectors.append(decoder.scale(stored) if is_scale else narrow.widened(stored, dtype, FLOAT))
            code.store(interleaved(vectors), target)

    def _values(self, address: Value, half: int, scales_first: bool) -> Iterator[Value]:
        decoder = self.decoder
        if self.codes.kind.bits == 8:
            yield from decoder.bytes_at(address)
            return
        for first in range(0, UNIT_COLUMNS, decoder.size):
            octets = self.code.load(INT8.vector(decoder.size), address + first)
            yield from decoder.nibbles(
                octets, 4 * half, in_pairs=self.spec.arithmetic.flushes and not scales_first
            )

    def _add_row(self, row: Value, values: Iterator[Value], b: Value, scales_first: bool) -> None:
        code, arithmetic, vector = self.code, self.spec.arithmetic, self.vector
        in_pairs = arithmetic.flushes and not scales_first
        layout = self.codes.columns(self.decoder.processor, in_pairs=in_pairs)

        def of_lanes(table: Value, stretches: tuple[int, ...]) -> Value:
            start = table + row * (self.stretches * FLOAT.size)
            if len(set(stretches)) == 1:
                return code.load(FLOAT, start + stretches[0] * FLOAT.size).splat(len(stretches))
            return code.load(FLOAT.vector(self.stretches), start).shuffled(stretches)

        def term(i: int, j: int) -> Value:
            start = b + self.job.b_pitch * j
            if arithmetic.flushes and scales_first:
                return self.decoder.split(code.load(vector, start + i // 2 * vector.size))[i % 2]
            return code.load(vector, start + i * vector.size)

        # For each pattern of stretches in the lanes, the sum for each column. One long chain is cut in two.
        partials: dict[tuple[tuple[int, ...], int], list[Value]] = {}
        chains = 2 if len(layout) > 4 and self.stretches == self.spec.columns == 1 else 1
        add_products = (arithmetic if in_pairs else Arithmetic("fma", dtypes.float32)).add_products
        for i, (value, columns) in enumerate(zip(values, layout, strict=True)):
            stretches = tuple(column // self.codes.stretch for column in columns[:: 1 + in_pairs])
            if self.codes.has_zeros:
                value = value - of_lanes(self.zeros, stretches)
            if scales_first:
                value = value * of_lanes(self.scales, stretches)
            earlier = partials.get((stretches, i % chains), [code.constant(vector, 0)] * self.spec.columns)
            partials[stretches, i % chains] = [
                add_products(total, value, term(i, j)) for j, total in enumerate(earlier)
            ]
        for j in range(self.spec.columns):
            total = code.load(vector, self._total(row, j))
            for (stretches, _), sums in partials.items():
                scale = code.constant(vector, 1.0) if scales_first else of_lanes(self.scales, stretches)
                total = code.multiply_add(sums[j], scale, total)
            code.store(total, self._total(row, j))
