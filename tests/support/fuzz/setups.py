"""What a run of cases shares: all that decides which kernels are compiled."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from support.fuzz.arena import AWKWARD, FRIENDLY, Layout
from support.products import dtype_of, is_integer
from support.quantized import EVERY, Kind
from support.structured import KINDS, TURNS

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
# The types of `a`, `b` and the result, and how often they are drawn.
TYPES = {
    **{(name,) * 3: 14 for name in ("float16", "bfloat16", "float32")},
    **{(name,) * 3: 2 for name in ("float64", "complex64", "complex128")},
    **{(name,) * 3: 0.5 for name in ("int16", "int32", "int64")},
    **{(a, b, "float32"): 1.5 for a in (E4M3, E5M2) for b in (E4M3, E5M2)},
    **{(a, b, "int32"): 1.5 for a in ("int8", "uint8") for b in ("int8", "uint8")},
    ("bfloat16", "float16", "float32"): 1,
    ("float32", "float16", "float32"): 1,
    ("int8", "bfloat16", "bfloat16"): 1,
    (E4M3, "float16", "float16"): 0.5,
    ("int8", E4M3, "float32"): 0.5,
    ("int32", "float32", "float64"): 0.5,
    ("float32", "complex64", "complex64"): 0.5,
    ("complex64", "float64", "complex128"): 0.5,
}
PRODUCTS = {
    "matmul": 13,
    "structured": 4,
    "gram": 1.5,
    "ragged_matmul": 2,
    "ragged_outer": 1.5,
    "grouped_matmul": 1.5,
}
# Activations whose results are never exact.
SMOOTH = ("silu", "gelu", "gelu_tanh")
ACTIVATIONS = {"relu": 1.5, **dict.fromkeys(SMOOTH, 0.5)}
REDUCTIONS = ("sum", "max", "min", "absmax", "logsumexp", "argmax", "argmin")
# All that `gs.quantize` makes.
QUANTISED = (
    *(Kind(name, group) for name in ("int8", E4M3, E5M2) for group in (None, 32, 64, 128, (128, 128))),
    *(Kind("int4", group, zeros) for group in (32, 64, 128) for zeros in (False, True)),
    *(Kind("nf4", 64), Kind("mxfp4", 32), Kind("mxfp8", 32), Kind("nvfp4", 16)),
)
# Only checkpoints have these: columns that are sorted by group, and groups of other sizes.
REORDERED = Kind("int4", "g_idx", True)
IMPORTED = (REORDERED, Kind("int4", 96), Kind("int8", 24))
Range = tuple[int, int]


class SizeClass(NamedTuple):
    weight: float
    # Of a run's usual number of cases. A large one costs the reference much more.
    share: float
    batch: Range
    m: Range
    n: Range
    k: Range


REAL_SIZES = {
    "edge": SizeClass(1, 0.3, (1, 3), (1, 3), (1, 3), (1, 3)),
    "tiny": SizeClass(2, 1.5, (30, 4000), (1, 8), (1, 8), (1, 8)),
    "small": SizeClass(2, 1.5, (8, 100), (8, 48), (8, 48), (8, 48)),
    "vector": SizeClass(2, 1.5, (1, 3), (1, 1), (1, 700), (8, 1500)),
    "thin": SizeClass(2, 1, (1, 3), (2, 32), (64, 900), (16, 500)),
    "deep": SizeClass(2, 1, (1, 2), (2, 70), (2, 70), (600, 6000)),
    "medium": SizeClass(6, 1, (1, 4), (33, 330), (33, 330), (8, 400)),
    "heavy": SizeClass(1.5, 0.04, (1, 1), (600, 1100), (600, 1100), (500, 1200)),
    # More tiles than a card has multiprocessors.
    "wide": SizeClass(1, 0.015, (1, 1), (1900, 2600), (1900, 2600), (40, 330)),
}
SIMULATED_SIZES = {
    "edge": REAL_SIZES["edge"],
    "tiny": SizeClass(1, 1, (10, 300), (1, 5), (1, 5), (1, 5)),
    "small": SizeClass(1, 1, (4, 12), (8, 20), (8, 20), (8, 20)),
    "vector": SizeClass(1, 1, (1, 2), (1, 1), (1, 70), (8, 150)),
    "deep": SizeClass(1, 1, (1, 1), (2, 20), (2, 20), (500, 700)),
    "medium": SizeClass(4, 1, (1, 3), (10, 150), (10, 150), (8, 150)),
}


class Reading(NamedTuple):
    """See `support.structured.Factor`."""

    kind: str = "general"
    uplo: str = "lower"
    turn: str = ""


class Outputs(NamedTuple):
    """What an epilogue returns beside the result."""

    reduction: str
    axis: int | None
    # Whether the unrounded matrix has 64 bits a part, whatever the accumulator has.
    is_wide: bool


@dataclass(frozen=True)
class Setup:
    product: str
    size_class: str
    # The largest batch, M, N and K. Cases go down from them in steps of `grain`.
    sizes: tuple[int, int, int, int]
    grain: int = 1
    # For `a` and `b`, which batch axes they have in full. They broadcast along the others.
    batch_axes: tuple[tuple[bool, ...], tuple[bool, ...]] = ((), ())
    readings: tuple[Reading, Reading] = (Reading(), Reading())
    types: tuple[str, str] = ("float32", "float32")
    # Of `c` and the bias, and of numbers.
    addend_type: str = "float32"
    number: type = float
    result_type: str = "float32"
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    # Those of some of a list's products.
    other_layouts: Mapping[str, Layout] = field(default_factory=dict)
    # For each term that is given: "number", "zero", "device", or the shape of an array.
    terms: Mapping[str, str] = field(default_factory=dict)
    epilogue: str | None = None
    # None, "apart", "c", or "over b".
    out: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    # None for dispatch's choice, or how far along the list of all that tuning could choose.
    variant: float | None = None
    # A GPU clamps ends that decrease or pass the last row.
    has_bad_ends: bool = False
    # For `a` and `b`, how it is quantised, if it is.
    quantized: tuple[Kind | None, Kind | None] = (None, None)
    # An algorithm that serves wherever it can, though the estimates take it only for large products.
    favoured: str | None = None
    # Some cases are called again with these.
    outputs: Outputs | None = None


def pick(rng: np.random.Generator, choices: Sequence[Any] | Mapping[Any, float]) -> Any:
    weights = np.array(list(choices.values()) if isinstance(choices, Mapping) else [1.0] * len(choices))
    return list(choices)[rng.choice(len(choices), p=weights / weights.sum())]


def draw_setup(seed: int, size_classes: Mapping[str, SizeClass], impls: Mapping[str | None, float]) -> Setup:
    rng = np.random.default_rng([seed, 0])
    product = pick(rng, PRODUCTS)
    name = pick(rng, {name: each.weight for name, each in size_classes.items()})
    a_type, b_type, result = _types(rng, product)
    is_bytes = is_integer(result) and dtype_of(a_type).itemsize == 1
    is_whole = is_integer(result) and not (is_bytes and rng.random() < 0.5)
    number = int if is_whole else complex if "complex" in result and rng.random() < 0.6 else float
    terms = _terms(rng, product, result, is_whole)
    epilogue = _epilogue(rng, terms, result) if not is_whole else None
    if is_bytes and not is_whole:
        terms, result = {"alpha": "number", **terms}, "float32"
    addend, options = result, _options(rng, result, impls)
    if "complex" not in result and not is_whole and rng.random() < 0.2:
        addend = "float32"
    out = pick(rng, {None: 3, "apart": 6, "c": 8 * (terms.get("c") == "full"), "over b": 0.7})
    layouts = _layouts(rng)
    result = options.get("out_dtype", result)
    is_packed = any(layout.kind not in ("aligned", "odd", "shifted") for layout in layouts.values())
    has_batch = rng.random() < 0.2 if product == "grouped_matmul" else not product.startswith("ragged")
    # Tuning may change the bits of a product, unless it is batch invariant.
    is_tuned = rng.random() < 0.25 and not options.get("batch_invariant")
    setup = Setup(
        product,
        name,
        _sizes(rng, size_classes[name]),
        16 if is_packed else 1,
        _batch_axes(rng, size_classes[name]) if has_batch else ((), ()),
        _readings(rng, product),
        (a_type, b_type),
        result if out == "c" and (is_whole or dtype_of(result).itemsize > 1) else addend,
        number,
        result,
        layouts,
        _layouts(rng) if product == "grouped_matmul" else {},
        terms,
        epilogue,
        "apart" if out == "c" and dtype_of(result).itemsize == 1 and not is_whole else out,
        options,
        rng.random() if is_tuned else None,
        "tile" in impls and product.startswith("ragged") and rng.random() < 0.3,
    )
    return _with_codes(setup, np.random.default_rng([seed, 3]))


def _with_codes(setup: Setup, rng: np.random.Generator) -> Setup:
    """Some floating products get a quantised operand, or two."""
    if setup.types[0] != setup.types[1] or "float" not in setup.types[0] or "float8" in setup.types[0]:
        return setup
    if rng.random() > 0.25 or setup.size_class == "tiny":
        return setup
    sides = "a" if setup.product == "gram" else pick(rng, {"b": 5, "a": 1, "ab": 2})
    # Two of these multiply their codes.
    kinds = [each for each in EVERY if each.format.startswith(("int8", "float8"))] if sides == "ab" else EVERY
    a, b = (
        pick(rng, kinds) if side in sides and how.kind == "general" else None
        for side, how in zip("ab", setup.readings, strict=True)
    )
    out = "apart" if b and setup.out == "over b" else setup.out
    return replace(setup, quantized=(a, a if setup.product == "gram" else b), out=out)


def pick_codes(rng: np.random.Generator) -> Kind:
    """Each format is as likely as any other."""
    name = pick(rng, list(dict.fromkeys(each.format for each in QUANTISED)))
    return pick(rng, [each for each in QUANTISED if each.format == name])


def pick_favoured(rng: np.random.Generator, dtype: str, precision: str | None) -> str | None:
    is_double = dtype in ("float64", "complex128") and precision != "native"
    name = "residues" if is_double else "float8" if precision == "float8" else None
    return name if rng.random() < 0.75 else None


def with_rare_features(setup: Setup, seed: int) -> Setup:
    """Adds what a usual call lacks: any codes beside any operand, several outputs, and forced algorithms."""
    rng = np.random.default_rng([seed, 4])
    if rng.random() < 0.15 and setup.size_class != "tiny":
        setup = _with_any_codes(setup, rng)
    if rng.random() < 0.35 and not is_integer(setup.result_type):
        reduction = "sum" if "complex" in setup.result_type else pick(rng, REDUCTIONS)
        setup = replace(setup, outputs=Outputs(reduction, pick(rng, (-1, -1, -2, None)), rng.random() < 0.3))
    if setup.variant is None:
        setup = replace(setup, favoured=pick_favoured(rng, setup.types[0], setup.options.get("precision")))
    return setup


def _with_any_codes(setup: Setup, rng: np.random.Generator) -> Setup:
    """On the sides where they leave the result's type as it is."""
    (a, b), wide = setup.types, ("float16", "bfloat16", "float32", "float64")
    if a == b and a in wide:
        sides = pick(rng, ("a", "b", "b", "ab", "ab"))
    elif a == b and "complex" in a:
        sides = pick(rng, "ab")
    elif b in wide and (dtype_of(a).itemsize == 1 or (a, b) == ("float32", "float16")):
        sides = "b"
    else:
        return setup
    is_imported = len(sides) == 1 and a == b and setup.product != "gram" and rng.random() < 0.3
    first, second = (
        (pick(rng, IMPORTED) if is_imported else pick_codes(rng))
        if side in sides and how.kind == "general"
        else None
        for side, how in zip("ab", setup.readings, strict=True)
    )
    if setup.product == "gram":
        first = second = first if a in wide else None
    elif first and second and rng.random() < 0.5:
        second = first
    out = "apart" if second and setup.out == "over b" else setup.out
    return replace(setup, quantized=(first, second), out=out)


def _types(rng: np.random.Generator, product: str) -> tuple[str, str, str]:
    """Only complex numbers tell a Hermitian operand from a symmetric one, or show a lost conjugate."""
    favour = 8 if product in ("structured", "gram") else 1
    weights = {each: weight * (favour if "complex" in each[2] else 1) for each, weight in TYPES.items()}
    return pick(rng, {each: x for each, x in weights.items() if product != "gram" or each[0] == each[1]})


def draw_sizes(rng: np.random.Generator, ranges: SizeClass) -> list[int]:
    return [round(math.exp(rng.uniform(*np.log(each)))) for each in ranges[2:]]


def _sizes(rng: np.random.Generator, ranges: SizeClass) -> tuple[int, int, int, int]:
    batch, m, n, k = draw_sizes(rng, ranges)
    if rng.random() < 0.5:
        m, n, k = (size if size < 16 else size // 16 * 16 for size in (m, n, k))
    return (batch, m, n, k) if rng.random() < 0.6 else (batch, n, m, k)


def _batch_axes(rng: np.random.Generator, ranges: SizeClass) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
    least, most = ranges.batch
    count = pick(
        rng, {0: 6 * (least == 1), 1: 3 * (most > 1), 2: most > 1, 3: 0.3 * (most > 1), 4: 0.3 * (most > 1)}
    )
    axes = [pick(rng, {(True, True): 3, (True, False): 1, (False, True): 1}) for _ in range(count)]
    return tuple(a for a, _ in axes), tuple(b for _, b in axes)


def _readings(rng: np.random.Generator, product: str) -> tuple[Reading, Reading]:
    if product == "gram" and rng.random() < 0.3:
        return Reading(pick(rng, KINDS), pick(rng, ("lower", "upper")), pick(rng, TURNS)), Reading()
    if product != "structured" and not (product == "grouped_matmul" and rng.random() < 0.1):
        a, b = (Reading(turn=pick(rng, {"": 4, "conj": 1})) for _ in range(2))
        return a, b
    kinds = [pick(rng, KINDS), pick(rng, KINDS) if rng.random() < 0.15 else "general"]
    a, b = (Reading(str(kind), pick(rng, ("lower", "upper")), pick(rng, TURNS)) for kind in kinds)
    return (a, b) if rng.random() < 0.5 else (b, a)


def _layouts(rng: np.random.Generator) -> dict[str, Layout]:
    awkward = pick(rng, (0, 0.25, 0.7))
    usual = FRIENDLY if rng.random() < 0.5 else FRIENDLY[1:]

    def layout(name: str) -> Layout:
        kinds = AWKWARD[:-1] if name == "out" else AWKWARD
        transposed = rng.random() < (0.5 if name in "ab" else 0.2)
        return Layout(pick(rng, kinds if rng.random() < awkward else usual), transposed)

    return {name: layout(name) for name in ("a", "b", "c", "out", "extras")}


def _terms(rng: np.random.Generator, product: str, result: str, is_whole: bool) -> dict[str, str]:
    scalar, terms = {"number": 3, "device": 1, "zero": 0.4}, {}
    if rng.random() < 0.4:
        terms["alpha"] = pick(rng, scalar)
    if rng.random() < 0.4:
        terms["c"] = pick(rng, {"full": 6, "matrix": 1, "row": 1, "column": 1})
        terms["beta"] = pick(rng, scalar)
    if rng.random() < 0.2:
        terms["bias"] = pick(rng, {"row": 4, "column": 1, "full": 1, "number": 1})
    if not is_whole and rng.random() < (0.6 if result in ("int32", "float32") else 0.3) / 3:
        blocks = 2 * (product in ("matmul", "ragged_matmul") and "complex" not in result)
        terms["scale_a"] = pick(rng, {"number": 1, "device": 1, "column": 2, "blocks": blocks})
        terms["scale_b"] = pick(rng, {"number": 1, "device": 1, "row": 2, "blocks": blocks})
    return terms


def _epilogue(rng: np.random.Generator, terms: dict[str, str], result: str) -> str | None:
    name = pick(rng, {None: 16, "gate": 1.5} | ({} if "complex" in result else ACTIVATIONS))
    if name == "gate":
        terms["gate"] = pick(rng, ("full", "row", "column", "number"))
    return name


def _options(rng: np.random.Generator, result: str, impls: Mapping[str | None, float]) -> dict[str, Any]:
    options = {"impl": pick(rng, impls)}
    if rng.random() < 0.3:
        if "complex" in result:
            options["out_dtype"] = pick(rng, ("complex64", "complex128"))
        elif not is_integer(result):
            wanted = {"float32": 8, "float16": 2, "bfloat16": 2, "float64": 1, E4M3: 1, E5M2: 0.5, "int8": 1}
            options["out_dtype"] = pick(rng, wanted)
    if result in ("float32", "complex64") and rng.random() < 0.5:
        options["precision"] = pick(rng, ("native", "tf32x3", "tf32", "bf16"))
    if result in ("float32", "float16", "bfloat16") and rng.random() < 0.15:
        options["precision"] = "float8"
    if result in ("float64", "complex128") and rng.random() < 0.2:
        options["precision"] = pick(rng, ("native", "tf32"))
    if options["impl"] != "cublas" and rng.random() < 0.15:
        options["batch_invariant"] = True
    return options
