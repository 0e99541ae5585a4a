"""Each kind of product: its arrays in an arena, and the dense products that it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from support.fuzz.arena import Arena, Layout, Slot
from support.fuzz.setups import Reading, Setup, pick
from support.fuzz.values import Values
from support.products import poisoned
from support.quantized import Kind
from support.structured import Factor

Shape = tuple[int, ...]


class Piece(NamedTuple):
    """`result[index]` is an ordinary product of these."""

    index: Any
    a: Factor
    b: Factor
    terms: dict[str, Any]


class Product:
    """That of `gs.matmul`, with or without structure."""

    def __init__(self, setup: Setup, rng: np.random.Generator, arena: Arena, values: Values) -> None:
        self.setup, self._rng, self._arena, self._values = setup, rng, arena, values
        # By the offset of their buffers, the marks and the values of quantised factors.
        self._codes: dict[int, tuple[Any, np.ndarray]] = {}
        self._layouts = setup.other_layouts if setup.other_layouts and rng.random() < 0.4 else setup.layouts
        self.m, self.n, self.k = self._squared(*self._sizes())
        a_shape, b_shape, self.shape = self._shapes()
        self.terms = {name: self._term(name, form) for name, form in setup.terms.items()}
        self.a = self._factor(a_shape, 0)
        self.b = self.a if setup.product == "gram" else self._factor(b_shape, 1)
        self.out = self.terms["c"] if setup.out == "c" else None
        if setup.out in ("apart", "over b"):
            over = self.b if setup.out == "over b" else None
            self.out = arena.reserve(self.shape, setup.result_type, self._layouts["out"], over)

    def __str__(self) -> str:
        numbers = {name: value for name, value in self.terms.items() if not isinstance(value, Slot)}
        return f"{self.a.shape} by {self.b.shape} {numbers or ''}"

    def arguments(self, place: Any) -> tuple[list[Any], dict[str, Any]]:
        """The factors and the keywords, in the arrays that `place.put` gives."""
        given = {name: place.put(x) if isinstance(x, Slot) else x for name, x in self.terms.items()}
        if self.out is not None:
            given["out"] = place.put(self.out)
        readings = zip((self.a, self.b), self.setup.readings, strict=True)
        return [self.factor_on(place, slot, how) for slot, how in readings], given

    def factor_on(self, place: Any, slot: Slot, how: Reading) -> Any:
        if slot.offset not in self._codes:
            return Factor(slot, *how).on(place)
        operand = gs.Quantized(place.put(slot), self._codes[slot.offset][0])
        return operand.T if how.turn in ("T", "H") else operand

    def _stored(self, slot: Slot, memory: np.ndarray) -> np.ndarray:
        return self._codes[slot.offset][1] if slot.offset in self._codes else slot.within(memory)

    def pieces(self, memory: np.ndarray) -> Iterator[Piece]:
        """The result is zero outside them."""
        terms = {name: x.within(memory) if isinstance(x, Slot) else x for name, x in self.terms.items()}
        a_reading, b_reading = self.setup.readings
        yield Piece(
            ...,
            Factor(self._stored(self.a, memory), *a_reading),
            Factor(self._stored(self.b, memory), *b_reading),
            terms,
        )

    def _sizes(self) -> tuple[int, int, int]:
        setup, rng = self.setup, self._rng
        m, n, k = sizes = setup.sizes[1:]
        if setup.size_class == "edge":
            m, n, k = (size * (rng.random() < 0.8) for size in sizes)
        elif setup.size_class not in ("tiny", "small"):
            # Those two classes have a kernel for each size.
            m, n, k = (self._shrunk(size, size // 8) for size in sizes)
        return m, n, k

    def _squared(self, m: int, n: int, k: int) -> tuple[int, int, int]:
        a_is_square, b_is_square = (how.kind != "general" for how in self.setup.readings)
        k = m if a_is_square else n if b_is_square else k
        return m, k if b_is_square else n, k

    def _shrunk(self, size: int, most: int) -> int:
        return size - self.setup.grain * int(self._rng.integers(most // self.setup.grain + 1))

    def _batch(self) -> Shape:
        count, axes = self.setup.sizes[0], len(self.setup.batch_axes[0])
        last = max(int(self._rng.integers(count // 2, count + 1)) >> max(axes - 1, 0), 2)
        last *= self.setup.size_class != "edge" or self._rng.random() < 0.8
        return (2,) * (axes - 1) + (last,) * (axes > 0)

    def _shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of `a`, `b` and the result."""
        setup, batch = self.setup, self._batch()
        is_marked = any(how.kind != "general" or how.turn in ("T", "H") for how in setup.readings)

        def shape(axes: tuple[bool, ...], matrix: Shape, side: int) -> Shape:
            if any(axes) or self._rng.random() < 0.5:
                return (*(size if has else 1 for size, has in zip(batch, axes, strict=True)), *matrix)
            is_vector = (
                side == 1 and not is_marked and "scale_a" not in setup.terms and not any(setup.quantized)
            )
            return (self.k,) if is_vector else matrix

        a = shape(setup.batch_axes[0], (self.m, self.k), self.m)
        b = shape(setup.batch_axes[1], (self.k, self.n), self.n)
        return a, b, (*batch, *[self.m][: len(a) - 1], *[self.n][: len(b) - 1])

    def _factor(self, shape: Shape, side: int) -> Slot:
        how, layout = self.setup.readings[side], self._layouts["ab"[side]]
        if how.turn in ("T", "H"):
            shape = (*shape[:-2], shape[-1], shape[-2])
        if (kind := self.setup.quantized[side]) is not None:
            return self._quantized(shape, kind, side)
        values = self._values.array(shape[:-1] if how.kind == "diagonal" else shape, self.setup.types[side])
        if how.kind not in ("general", "diagonal") and layout.kind != "repeated":
            used = np.tri(shape[-1], k=-(how.kind == "unit"), dtype=bool)
            values = np.where(used if how.uplo == "lower" else used.T, values, poisoned((), values.dtype))
        return self._arena.place(values, layout)

    def _quantized(self, shape: Shape, kind: Kind, side: int) -> Slot:
        """Mostly with its groups along K. Rows of bytes lie in the arena, and a batch may have gaps."""
        is_turned = self.setup.readings[side].turn in ("T", "H")
        is_transposed = ((side == 1) != is_turned) != (self.setup.sizes[3] % 5 == 0)
        stored = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
        operand, values = self._values.quantized(stored, kind, self.setup.types[side])
        operand, values = (operand.T, values.mT) if is_transposed else (operand, values)
        slot = self._arena.place(operand.array, Layout("dense" if self.setup.grain > 1 else "aligned"))
        self._codes[slot.offset] = operand.marks, values
        return slot

    def _term(self, name: str, form: str) -> Any:
        setup, shape = self.setup, self._term_shape(name, form)
        layout = self._layouts["extras" if name != "c" else "out" if setup.out == "c" else "c"]
        if form == "zero":
            return setup.number(0)
        if name.startswith("scale"):
            values = self._values.scales(shape)
        elif form in ("number", "device"):
            # On the host a zero picks another kernel, so it is the setup's to draw.
            number = self._values.number(may_be_zero=form == "device")
            values = np.array(number, {int: setup.result_type, float: "f4", complex: "c8"}[setup.number])
        else:
            values = self._values.array(shape, setup.addend_type)
        return values.item() if form == "number" else self._arena.place(values, layout)

    def _term_shape(self, name: str, form: str) -> Shape:
        if name.startswith("scale"):
            steps = -(-self.k // 128)
            blocks = (self.m, steps) if name == "scale_a" else (steps, -(-self.n // 128))
            return {"column": (self.m, 1), "row": (1, self.n), "blocks": blocks}.get(form, ())
        column = (*self.shape[-2:-1], 1) if self.shape else ()
        return {"full": self.shape, "matrix": self.shape[-2:], "row": self.shape[-1:], "column": column}.get(
            form, ()
        )


class Gram(Product):
    def pieces(self, memory: np.ndarray) -> Iterator[Piece]:
        (piece,) = super().pieces(memory)
        adjoint = {"": "H", "H": "", "T": "conj", "conj": "T"}[piece.a.turn]
        yield piece._replace(b=replace(piece.a, turn=adjoint))

    def _shapes(self) -> tuple[Shape, Shape, Shape]:
        self.n, batch = self.m, self._batch()
        return (*batch, self.m, self.k), (), (*batch, self.m, self.m)


class Member(Product):
    """One of the products of `gs.grouped_matmul`."""

    def _sizes(self) -> tuple[int, int, int]:
        m, n, k = (self._shrunk(size, size) for size in self.setup.sizes[1:])
        return m, n, k


class Ragged(Product):
    """That of `gs.ragged_matmul`."""

    def __init__(self, setup: Setup, rng: np.random.Generator, arena: Arena, values: Values) -> None:
        most = {"tiny": 300, "small": 40, "medium": 8}.get(setup.size_class, 3)
        self._groups = int(rng.integers(setup.size_class != "edge", most + 1))
        super().__init__(setup, rng, arena, values)
        rows = self._shapes()[0][0]
        # Coarse ends give groups that are empty, or that end where a tile does.
        ends = np.sort(rng.integers(0, rows + 1, self._groups)) // (unit := pick(rng, (1, 1, 16, 64))) * unit
        ends[-1:] = pick(rng, (rows, ends.max(initial=0)))
        if setup.has_bad_ends and ends.size:
            ends[rng.integers(ends.size)] = pick(rng, (-(2**31), -1, 0, rows + 1, 2**31 - 1))
        self._ends = np.maximum.accumulate(ends.clip(0, rows)).tolist()
        layout = Layout(pick(rng, {"dense": 4, "stepped": 1, "reversed": 1}))
        self._ends_slot = arena.place(ends.astype(("int32", "int64")[setup.sizes[0] % 2]), layout)

    def __str__(self) -> str:
        return f"{super().__str__()} ends {self._ends}"

    def arguments(self, place: Any) -> tuple[list[Any], dict[str, Any]]:
        factors, given = super().arguments(place)
        return [*factors, place.put(self._ends_slot)], given

    def pieces(self, memory: np.ndarray) -> Iterator[Piece]:
        ((_, a, b, terms),) = super().pieces(memory)
        for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise([0, *self._ends]))):
            own = {name: self._part(name, x, group, rows) if np.ndim(x) else x for name, x in terms.items()}
            index, x, y = self._factors_of(a.stored, b.stored, group, rows)
            yield Piece(index, replace(a, stored=x), replace(b, stored=y), own)

    def _factors_of(self, x: np.ndarray, w: np.ndarray, group: int, rows: slice) -> tuple[Any, ...]:
        return rows, x[rows], w[group]

    def _part(self, name: str, term: np.ndarray, group: int, rows: slice) -> np.ndarray:
        if name in ("bias", "scale_b"):
            return term[group] if term.ndim > 1 else term
        return (term if name == "scale_a" else np.broadcast_to(term, self.shape))[rows]

    def _shapes(self) -> tuple[Shape, Shape, Shape]:
        return (self.m, self.k), (self._groups, self.k, self.n), (self.m, self.n)

    def _term_shape(self, name: str, form: str) -> Shape:
        shape = super()._term_shape(name, form)
        if name == "bias" and len(shape) == 2:
            return self._groups, self.n
        return (self._groups, *shape) if name == "scale_b" and shape else shape


class RaggedOuter(Ragged):
    def _factors_of(self, x: np.ndarray, y: np.ndarray, group: int, rows: slice) -> tuple[Any, ...]:
        return group, x[rows].T, y[rows]

    def _part(self, name: str, term: np.ndarray, group: int, rows: slice) -> np.ndarray:
        return term[group] if term.ndim == 3 else term

    def _shapes(self) -> tuple[Shape, Shape, Shape]:
        return (self.k, self.m), (self.k, self.n), (self._groups, self.m, self.n)

    def _term_shape(self, name: str, form: str) -> Shape:
        return (Product if name == "bias" else Ragged)._term_shape(self, name, form)
