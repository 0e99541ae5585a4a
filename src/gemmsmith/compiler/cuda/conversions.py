"""Casts, bit casts and packing. Every cast rounds once, as `gemmsmith.ir.expr` defines it."""

from __future__ import annotations

from gemmsmith.compiler.cuda.helpers import Helpers, Slot
from gemmsmith.compiler.cuda.scalars import UNSIGNED, literal, type_name
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.targets import Target
from gemmsmith.ir.expr import STORAGE_TYPES
from gemmsmith.ir.facts import limits

# The last bit records whether anything was cut off, so that rounding to a narrower type rounds only once.
_ROUND_TO_ODD = """
    f32 $name({source} x) {{
      const f32 cut = {truncate}(x);
      return __uint_as_float(__float_as_uint(cut) | ({source}(cut) != x));
    }}"""
_TRUNCATE = {
    dtypes.float64: "__double2float_rz",
    dtypes.int32: "__int2float_rz",
    dtypes.uint32: "__uint2float_rz",
    dtypes.int64: "__ll2float_rz",
    dtypes.uint64: "__ull2float_rz",
}

# Masking alone would turn a NaN with a small payload into an infinity.
_TO_TFLOAT32 = """
    tf32 $name(f32 x) {
      return __uint_as_float((x != x ? 0x7fffffffu : __float_as_uint(x) + 0x1000u) & 0xffffe000u);
    }"""

_TO_FLOAT8 = """
    u8 $name(f32 x) {{
      const u32 sign = __float_as_uint(x) >> 24 & 0x80u;
      const f32 size = fminf(fabsf(x), {largest}.0f);
      const u32 bits = __float_as_uint(size);
      const u32 normal = ((bits + {half}u + (bits >> {cut} & 1u)) >> {cut}) - {rebias}u;
      const u32 subnormal = __float2uint_rn(size * {per_step}.0f);
      return x != x ? 0x7fu : sign | (size < {smallest_normal}f ? subnormal : normal);
    }}"""
# The mantissa's bits, the exponent's bias and the largest value.
_FLOAT8_FORMATS = {dtypes.float8_e4m3fn: (3, 7, 448), dtypes.float8_e5m2: (2, 15, 57344)}

# The same bits as a float16 are 256 times too small.
_FROM_E4M3 = """
    f32 $name(e4m3 x) {{
      return 256.0f * {from_half}((x & 0x7f) == 0x7f ? 0x7fff : (x & 0x80) << 8 | (x & 0x7f) << 7);
    }}"""

_NAN_TO_ZERO = """
    {result} $name({source} x) {{
      return x != x ? 0 : {convert}(x);
    }}"""

_AS_BITS = {"f32": "__float_as_uint", "tf32": "__float_as_uint", "f64": "__double_as_longlong"}
_FROM_BITS = {"f32": "__uint_as_float", "tf32": "__uint_as_float", "f64": "__longlong_as_double"}


def bitcast(value: str, source: DType, result: DType) -> str:
    if type_name(source) in _AS_BITS:
        value = f"{_AS_BITS[type_name(source)]}({value})"
    return f"{_FROM_BITS.get(type_name(result), type_name(result))}({value})"


class Conversions:
    """Each method takes C++ expressions and gives one that needs no parentheses."""

    def __init__(self, helpers: Helpers, target: Target) -> None:
        self._helpers, self._target = helpers, target

    def cast(self, value: str, source: DType, result: DType) -> str:
        if result in STORAGE_TYPES:
            return self._narrow(self.before_narrowing(value, source), result)
        if source in STORAGE_TYPES:
            value, source = self._widen(value, source), dtypes.float32
            if result is source:
                return value
        if source.is_float and result.is_integer:
            return self._to_integer(value, source, result)
        return f"{type_name(result)}({value})"

    def before_narrowing(self, value: str, source: DType) -> str:
        """A float32 that rounds to any storage type as `value` itself would."""
        if source in _TRUNCATE:
            definition = _ROUND_TO_ODD.format(source=type_name(source), truncate=_TRUNCATE[source])
            return f"{self._helpers.function(f'round_to_odd_{type_name(source)}', definition)}({value})"
        return value if source is dtypes.float32 else self.cast(value, source, dtypes.float32)

    def narrows_pairs(self, result: DType) -> bool:
        return result in STORAGE_TYPES and (result.itemsize == 2 or self._target.has_float8)

    def narrow_pair(self, low: str, high: str, result: DType) -> str:
        """Two float32 values, rounded and packed by one instruction."""
        saturate = ".satfinite" if result.itemsize == 1 else ""
        template = f"cvt.rn{saturate}.{type_name(result)}x2.f32 $d, $high, $low;"
        pair = UNSIGNED[2 * result.itemsize]
        packed = f"{self._pure(template, pair, low=dtypes.float32, high=dtypes.float32)}({low}, {high})"
        if result is dtypes.float16 and self._target.capability == 80:
            # Older cards get this target's simple kernels, and round one value at a time.
            apart = self.join_halves(self._narrow(low, result), self._narrow(high, result))
            return f"(__CUDA_ARCH__ >= 800 ? {packed} : {apart})"
        return packed

    def approximate(self, operator: str, value: str) -> str:
        """One of `FAST_OPERATORS`."""
        mnemonic = {"fast_exp2": "ex2", "fast_reciprocal": "rcp"}[operator]
        return (
            f"{self._pure(f'{mnemonic}.approx.ftz.f32 $d, $x;', dtypes.float32, x=dtypes.float32)}({value})"
        )

    def join_halves(self, low: str, high: str) -> str:
        join = self._pure("mov.b32 $d, {$low, $high};", dtypes.uint32, low=dtypes.uint16, high=dtypes.uint16)
        return f"{join}({low}, {high})"

    def _widen(self, value: str, source: DType) -> str:
        if source is dtypes.tfloat32:
            return f"f32({value})"
        if source is dtypes.bfloat16:
            return f"__uint_as_float(u32({value}) << 16)"
        from_half = self._pure("cvt.f32.f16 $d, $x;", dtypes.float32, x=dtypes.float16)
        if source is dtypes.float16:
            return f"{from_half}({value})"
        if source is dtypes.float8_e5m2:
            return f"{from_half}(u32({value}) << 8)"
        if self._target.has_float8:
            to_halves = self._pure("cvt.rn.f16x2.e4m3x2 $d, $x;", dtypes.uint32, x=dtypes.uint16)
            return f"{from_half}(f16({to_halves}({value})))"
        return f"{self._helpers.function('from_e4m3', _FROM_E4M3.format(from_half=from_half))}({value})"

    def _narrow(self, value: str, result: DType) -> str:
        name = type_name(result)
        if result is dtypes.tfloat32:
            return f"{self._helpers.function('to_tf32', _TO_TFLOAT32)}({value})"
        if result.itemsize == 2:
            return f"{self._pure(f'cvt.rn.{name}.f32 $d, $x;', result, x=dtypes.float32)}({value})"
        if self._target.has_float8:
            return f"{name}({self.narrow_pair(value, '0.0f', result)})"
        mantissa, bias, largest = _FLOAT8_FORMATS[result]
        definition = _TO_FLOAT8.format(
            largest=largest,
            cut=23 - mantissa,
            half=(1 << 22 - mantissa) - 1,
            rebias=127 - bias << mantissa,
            per_step=1 << bias - 1 + mantissa,
            smallest_normal=2.0 ** (1 - bias),
        )
        return f"{self._helpers.function(f'to_{name}', definition)}({value})"

    def _to_integer(self, value: str, source: DType, result: DType) -> str:
        if result.itemsize < 4:
            low, high = (literal(limit, dtypes.int32) for limit in limits(result)[:2])
            whole = self._to_integer(value, source, dtypes.int32)
            return f"{type_name(result)}(::min(::max({whole}, {low}), {high}))"
        names = {"result": type_name(result), "source": type_name(source)}
        convert = self._pure("cvt.rzi.{result}.{source} $d, $x;".format(**names), result, x=source)
        if 8 in (source.itemsize, result.itemsize):
            # Only the 32-bit instruction turns NaN into zero.
            definition = _NAN_TO_ZERO.format(convert=convert, **names)
            convert = self._helpers.function("{source}_to_{result}".format(**names), definition)
        return f"{convert}({value})"

    def _pure(self, template: str, result: DType, **inputs: DType) -> str:
        slots = (Slot("d", result, "return"), *(Slot(name, dtype) for name, dtype in inputs.items()))
        return self._helpers.instruction(template, slots, "pure")
