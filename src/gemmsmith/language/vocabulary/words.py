"""Operations on 32-bit words: packing narrow values, taking them out, and rearranging bits and bytes."""

from __future__ import annotations

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir import arith
from gemmsmith.ir.expr import Expr
from gemmsmith.language.tracing.buffers import Buffer, Element, box, run
from gemmsmith.language.tracing.codes import decoded
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.values import (
    Scalar,
    Value,
    code_type,
    int32,
    operand,
    operate,
    resolve,
    static,
)


def _word(value: Scalar, what: str) -> Expr:
    """The bits of a 32-bit value, or a Python integer, as a uint32."""
    given = operand(value, f"for {what}")
    if isinstance(given, int) and -(1 << 31) <= given < 1 << 32:
        return arith.const(given, dtypes.uint32)
    if not isinstance(given, Expr) or given.dtype.itemsize != 4:
        found = given.dtype if isinstance(given, Expr) else given
        raise error(f"{what} must be a 32-bit word, not {found}", "convert it with T.uint32, or use T.pack")
    return arith.bitcast(given, dtypes.uint32)


def _is_part(dtype: DType) -> bool:
    return dtype.itemsize < 4 and dtype is not dtypes.bool_


def pack(*values: Value) -> Value:
    """A uint32 of two 16-bit values or four 8-bit ones, of one type. The first is in the lowest bits."""
    parts = [arith.as_expr(operand(value)) for value in values]
    types = {part.dtype for part in parts}
    if len(types) != 1 or not _is_part(parts[0].dtype) or len(parts) * parts[0].dtype.itemsize != 4:
        raise error(
            f"T.pack cannot fill a word with {[part.dtype for part in parts]}",
            "pass two values of one 16-bit type, or four of one 8-bit type",
        )
    return Value(arith.pack(parts))


def extract(word: Scalar, index: Scalar, dtype: object = None) -> Value:
    """Element `index` of a word, counted from the lowest bits, and modulo their number.

    A pair needs no `dtype`. Where a loop takes out every element of a word in its order and stores them side
    by side, the word is stored as it is.
    """
    if codes := code_type(dtype):
        place = Value(int32(index, "the index of T.extract")) % (32 // codes.bits)
        bits = Value(_word(word, "the source of T.extract")) >> place * codes.bits
        return decoded(bits & (1 << codes.bits) - 1, codes)
    if dtype is None and isinstance(word, Value):
        dtype = dtypes.HALVES.get(resolve(word.dtype))
    if dtype is None or not _is_part(element := resolve(dtype)):
        raise error(f"T.extract cannot take {dtype} out of a word", "name a type of 16 bits or fewer")
    number = arith.mod(int32(index, "the index of T.extract"), 4 // element.itemsize)
    return Value(arith.extract(_word(word, "the source of T.extract"), number, element))


def lop3(a: Scalar, b: Scalar, c: Scalar, table: int) -> Value:
    """Any bitwise function of three words, in one instruction. `table` is its value at 0xF0, 0xCC, 0xAA."""
    words = [_word(each, "an operand of T.lop3") for each in (a, b, c)]
    entries = arith.const(static(table, "the table of T.lop3", low=0, high=0xFF), dtypes.uint32)
    return Value(arith.on_words("lop3", *words, entries))


def prmt(a: Scalar, b: Scalar, selector: Scalar) -> Value:
    """Four bytes picked from `a` (0 to 3) and `b` (4 to 7), by the four lowest nibbles of `selector`.

    A nibble's top bit fills its byte with the sign of the one that it picks.
    """
    return Value(arith.on_words("prmt", *(_word(each, "an operand of T.prmt") for each in (a, b, selector))))


def dp4a(A: Buffer | Element, B: Buffer | Element, C: Buffer | Element) -> None:
    """Adds to the int32 element `C` the products of the four int8 elements from `A` on and from `B` on."""
    a, b = (run(side, 4, "T.dp4a") for side in (A, B))
    total = C if isinstance(C, Element) else box(C, "C of T.dp4a")[(0,) * len(C.shape)]
    if (a.dtype, b.dtype, total.dtype) != ("int8", "int8", "int32"):
        raise error(f"T.dp4a is given {a.dtype}, {b.dtype} and {total.dtype}", "sum int8 times int8 in int32")
    words = [pack(*(side[place] for place in range(4))).expr for side in (a, b)]
    total.store(Value(arith.bitcast(arith.on_words("dp4a", *words, _word(total, "the sum")), dtypes.int32)))


def shift_left(x: Scalar, distance: Scalar) -> Scalar:
    is_static = isinstance(x, int) and isinstance(distance, int)
    return int(x) << int(distance) if is_static else operate("shl", x, distance)


def shift_right(x: Scalar, distance: Scalar) -> Scalar:
    is_static = isinstance(x, int) and isinstance(distance, int)
    return int(x) >> int(distance) if is_static else operate("shr", x, distance)
