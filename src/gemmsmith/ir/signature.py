"""A compiled kernel's signature: what the host needs to launch it. Its expressions are over `parameters`."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import round_up
from gemmsmith.ir.expr import Expr, Var

# Swizzled tiles repeat every 1024 bytes and the driver promises less, so a kernel rounds its base up.
SHARED_ALIGNMENT = 1024
TENSOR_MAP_BYTES = 128
# The most that one launch passes by value.
PARAMETER_BYTES = 32764


@dataclass(frozen=True)
class TensorParameter:
    """An array in global memory. `address` is an int64 parameter; strides count elements."""

    name: str
    dtype: DType
    address: Var
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    written: bool


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A TMA descriptor that the host encodes and passes by value. Axis 0 is the contiguous one."""

    name: str
    tensor: str
    dtype: DType
    address: Var
    extents: tuple[Expr, ...]
    # In bytes, for axes 1 and up.
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    # The swizzle's width in bytes: 32, 64 or 128, or 0 for none.
    swizzle: int


@dataclass(frozen=True)
class Requirement:
    """A condition that a launch must meet, in words that complete "the kernel requires ..."."""

    condition: Expr
    description: str


@dataclass(frozen=True)
class Signature:
    name: str
    target: str
    # Addresses, sizes, strides and scalars, with distinct names. The kernel takes them in this order,
    # after its tensor maps.
    parameters: tuple[Var, ...]
    tensors: tuple[TensorParameter, ...]
    tensor_maps: tuple[TensorMap, ...]
    requirements: tuple[Requirement, ...]
    grid: tuple[Expr, Expr, Expr]
    threads: int
    cluster: tuple[int, int, int]
    # Bytes in use, counted from the aligned base.
    shared_bytes: int
    # How many blocks must fit on an SM. It fixes the register count that `setmaxnreg` starts from.
    min_resident_blocks: int = 1
    # The registers that the roles of one block claim with `setmaxnreg`, or 0 if there is none. If the block
    # starts with fewer, it would wait for ever.
    claimed_registers: int = 0
    # The kernel waits for its predecessor itself, so it may be launched early.
    dependent_launch: bool = False
    # If not 0, a launch passes a list of up to so many entries, each with all parameters and tensor maps.
    capacity: int = 0
    # Its blocks wait for one another, so all must run at once.
    cooperative: bool = False

    @property
    def entry_fields(self) -> list[Var]:
        """The parameters as an entry holds them: the widest first, which leaves no gaps."""
        return sorted(self.parameters, key=lambda var: -var.dtype.itemsize)

    @property
    def entry_bytes(self) -> int:
        sizes = [var.dtype.itemsize for var in self.parameters]
        return round_up(sum(sizes), max(sizes)) + TENSOR_MAP_BYTES * len(self.tensor_maps)

    @property
    def launch_shared_bytes(self) -> int:
        return self.shared_bytes + SHARED_ALIGNMENT if self.shared_bytes else 0
