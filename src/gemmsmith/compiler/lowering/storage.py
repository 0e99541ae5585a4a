"""Storage allocation: each buffer's shared memory or registers, and each element's address."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.transfers import crossings
from gemmsmith.compiler.layouts import tensor_memory
from gemmsmith.compiler.layouts.inference import Fragments
from gemmsmith.compiler.layouts.shared import Demand, choose_shared_layouts, flat_index
from gemmsmith.compiler.limits import check_registers
from gemmsmith.compiler.products import sum_type
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.integers import round_up
from gemmsmith.core.location import Location
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith, linear, machine, tile, walk
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.signature import SHARED_ALIGNMENT


class SharedOverflowError(CompileError):
    """The buffers do not fit in a block's shared memory."""


class BufferStorage:
    """The shared memory and registers of every buffer in a program."""

    def __init__(
        self,
        program: tile.Program,
        fragments: Fragments,
        demands: Iterable[Demand],
        overlaid: Mapping[tile.Buffer, int],
    ) -> None:
        self._buffers = buffers = effects.buffers(program.body)
        self.shared_base = Var("shared", 0, None, SHARED_ALIGNMENT, dtype=dtypes.int32)
        shared = [buffer for buffer in buffers if buffer.scope == "shared"]
        self.layouts = choose_shared_layouts(shared, demands, set(_transposed(program, fragments)))
        self.barriers = [buffer for buffer in buffers if buffer.scope == "barrier"]
        self.tensor_memory = tensor_memory.TensorMemoryLayout(program)
        self.allocations = [machine.Allocation(b.name, at, b.bytes, b.location) for b, at in overlaid.items()]
        self.register_files: list[machine.RegisterFile] = []
        self._offsets = dict(overlaid)
        self._files: dict[tile.Buffer, machine.RegisterFile] = {}
        # The strictest alignment goes first, so that no bytes are lost to padding.
        for buffer, layout in sorted(self.layouts.items(), key=lambda item: -item[1].alignment):
            if buffer.transpose_of is None:
                self._place(buffer, layout.alignment)
        for buffer, layout in self.layouts.items():
            if buffer.transpose_of is not None:
                # Both consist of the same squares.
                assert layout.width == self.layouts[buffer.transpose_of].width == 128
                self._offsets[buffer] = self._offsets[buffer.transpose_of]
        for buffer in self.barriers:
            self._place(buffer, 8)
        self._give_registers(program, buffers, fragments)

    @property
    def shared_bytes(self) -> int:
        return max((allocation.offset + allocation.size for allocation in self.allocations), default=0)

    def allocate(self, name: str, size: int, alignment: int, location: Location) -> int:
        """The offset of new bytes of shared memory."""
        offset = round_up(self.shared_bytes, alignment)
        self.allocations.append(machine.Allocation(name, offset, size, location))
        return offset

    def new_file(self, name: str, dtype: DType, size: int) -> machine.RegisterFile:
        self.register_files.append(machine.RegisterFile(name, dtype, size))
        return self.register_files[-1]

    def file(self, buffer: tile.Buffer) -> machine.RegisterFile:
        return self._files[buffer.storage]

    def is_packed(self, buffer: tile.Buffer) -> bool:
        """Whether a fragment's narrow elements share 32-bit words, which saves registers."""
        return self.file(buffer).dtype is dtypes.uint32 and buffer.dtype is not dtypes.uint32

    def shared_offset(self, buffer: tile.Buffer, indices: Sequence[Expr], *, swizzled: bool = True) -> Expr:
        """In bytes from `shared_base`."""
        narrow = [arith.cast(index, dtypes.int32) for index in indices]
        if buffer.scope == "barrier":
            inner = arith.mul(flat_index(buffer.extents, narrow), 8)
        else:
            inner = self.layouts[buffer.storage].offset(buffer, narrow, swizzled=swizzled)
        return arith.add(inner, self._offsets[buffer.storage])

    def address(self, buffer: tile.Buffer, indices: Sequence[Expr], *, swizzled: bool = True) -> Expr:
        if buffer.address is None:
            return arith.add(self.shared_base, self.shared_offset(buffer, indices, swizzled=swizzled))
        # The constants come last, so that neighbouring elements share the rest and its multiplications.
        varying, fixed = zip(*map(linear.separate, indices), strict=True) if indices else ((), ())
        steps = (
            arith.mul(arith.cast(index, dtypes.int64), arith.cast(stride, dtypes.int64))
            for index, stride in zip((*varying, *fixed), buffer.strides * 2, strict=True)
        )
        return arith.add(buffer.address, *(arith.mul(step, buffer.dtype.itemsize) for step in steps))

    def placements(self, fragments: Fragments) -> tuple[machine.Placement, ...]:
        layouts = {**self.layouts, **fragments.layouts}
        sizes = {buffer: file.size * file.dtype.itemsize for buffer, file in self._files.items()}
        buffers = dict.fromkeys(buffer.storage for buffer in self._buffers)
        return tuple(machine.Placement(b, layouts.get(b), sizes.get(b, 0)) for b in buffers)

    def check_fits(self, target: Target, location: Location) -> None:
        available = target.shared_limit - SHARED_ALIGNMENT
        if self.shared_bytes > available:
            largest = sorted(self.allocations, key=lambda allocation: -allocation.size)[:4]
            raise SharedOverflowError(
                f"the kernel needs {self.shared_bytes} bytes of shared memory, and {target.name} gives it "
                f"{available}",
                location,
                notes=[(f"`{item.name}` takes {item.size} bytes", item.location) for item in largest],
                remedy="use smaller tiles or fewer stages",
            )

    def _place(self, buffer: tile.Buffer, alignment: int) -> None:
        if buffer not in self._offsets:
            self._offsets[buffer] = self.allocate(buffer.name, buffer.bytes, alignment, buffer.location)

    def _give_registers(
        self, program: tile.Program, buffers: Sequence[tile.Buffer], fragments: Fragments
    ) -> None:
        sums = {gemm.c.buffer: sum_type(gemm) for gemm in fragments.products}
        operands = {region.buffer for gemm in fragments.products for region in (gemm.a, gemm.b)}
        operands |= {tensor_memory.sides(copy)[1].buffer for copy in walk.find(program.body, tile.Copy)}
        for buffer in dict.fromkeys(buffer.storage for buffer in buffers):
            if buffer.scope == "local":
                dtype, size = buffer.dtype, buffer.size
            elif buffer in fragments.layouts:
                dtype, size = sums.get(buffer, buffer.dtype), len(fragments.layouts[buffer].slots)
                fills_words = (
                    dtype.itemsize < 4 and size * dtype.itemsize % 4 == 0 and dtype is not dtypes.bool_
                )
                if fills_words or (buffer in operands and buffer not in sums and dtype.itemsize <= 4):
                    dtype, size = dtypes.uint32, size * dtype.itemsize // 4
            else:
                continue
            check_registers(buffer, size)
            self._files[buffer] = self.new_file(buffer.name, dtype, size)


def _transposed(program: tile.Program, fragments: Fragments) -> Iterator[tile.Buffer]:
    for loop in walk.find(program.body, tile.Parallel):
        yield from crossings(loop)
    for product in fragments.products.values():
        # With no `ldmatrix` for them, lanes gather these from rows that are four apart.
        yield from (
            x.buffer.storage for x in (product.a, product.b) if x.dtype.itemsize == 1 and not x.k_major
        )
