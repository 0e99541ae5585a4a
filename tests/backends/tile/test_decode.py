"""16-bit activations times quantised or 8-bit weights, which are decoded in registers."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.tile.algorithms import DECODED
from gemmsmith.core.quantization import NF4_VALUES
from gemmsmith.core.targets import TARGETS
from gemmsmith.planner.steps import Plan
from support import products
from support.cubins import assert_clean_plan
from support.pinning import Pin, multiply
from support.planning import idle_gpu
from support.scales import powers_of_two, scaled_reference
from support.tensor_cores import guarded

E4, E5, E8, E2 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"
BF16, F16, F32 = "bfloat16", "float16", "float32"
SMALL = {"block_m": 64, "block_n": 16, "block_k": 64, "stages": 2, "teams": 1}
on_both, on_hopper = pytest.mark.targets("sm_80", "sm_90a"), pytest.mark.targets("sm_90a")


def decoding(machine, **changed):
    """Every knob is pinned, so that no estimate changes what a test covers."""
    defaults = {name: knob.default for name, knob in DECODED.knobs.items()}
    return Pin("decode", defaults | SMALL | {"mma_sync": machine.target == "sm_100a"} | changed)


def weights(name, shape, group, scale_type, zeros=False, exact=False, table=NF4_VALUES):
    """Random codes and scales as a `gs.Quantized`, and their float32 values by the format's own definition.

    With `exact`, scales are powers of two and codes are small, so that sums are exact in any order.
    """
    rng, (*batch, n, k) = np.random.default_rng(1), shape
    rows, length = group if isinstance(group, tuple) else (1, group or k)
    grid = (*batch, -(-n // rows), -(-k // length))
    scales = 2.0 ** rng.integers(-1, 2, grid) if exact else np.exp2(rng.uniform(-5, 3, grid))
    scales, points = scales.astype(products.dtype_of(scale_type)), None
    if name in ("int4", "int8"):
        size = 16 if name == "int4" or exact else 256
        values = codes = rng.integers(0, size, shape) - size // 2 * (not zeros)
        points = rng.integers(0, size, grid) if zeros else None
    elif name in ("nf4", "mxfp4", "nvfp4"):
        codes = rng.integers(0, 16, shape, np.uint8)
        values = np.array(table)[codes] if name == "nf4" else codes.view(products.dtype_of(E2))
    else:
        drawn = products.small_integers(rng, shape, F32) if exact else rng.standard_normal(shape) ** 3
        values = codes = drawn.astype(products.dtype_of(E5 if name == E5 else E4))

    def spread(each):
        return each.astype(np.float32).repeat(rows, -2).repeat(length, -1)[..., :n, :k]

    values = (values.astype(np.float32) - (spread(points) if zeros else 0)) * spread(scales)
    more = {"global_scale": np.full(batch, 0.5, F32)} if name == "nvfp4" else {}
    given = group if isinstance(group, int) else None
    return gs.Quantized.from_codes(codes, scales, name, zeros=points, group=given, **more), values


def run(machine, pin, x, q, *more, product=gs.matmul, **options):
    """`x @ q.T`, into a poisoned result whose surroundings must stay."""
    result_type = options.pop("out_dtype", F32)
    host = guarded(products.poisoned((*x.shape[:-1], q.shape[-2]), result_type), "n")
    placed = {name: machine.put(y) if isinstance(y, np.ndarray) else y for name, y in options.items()}
    out, weight = machine.put(host), q.to(str(machine.device)).mT
    pin.on(product)(machine.put(x), weight, *map(machine.put, more), out=out, impl="tile", **placed)
    host.base[...] = machine.get_base(out)
    products.assert_surroundings_intact(host)
    return host


def activations(shape, dtype=BF16, layout="n"):
    return guarded(products.small_integers(np.random.default_rng(0), shape, dtype), layout)


# Each way of decoding a code, with each way of applying a scale. The last is the activations' type.
FORMATS = [
    ("int4", 128, BF16, False, BF16),
    ("int4", 32, F16, True, BF16),
    ("int4", 64, F16, True, F16),
    ("int4", None, F32, False, BF16),
    ("int4", 256, BF16, False, F16),
    ("nf4", 64, F32, False, BF16),
    ("nf4", 64, F16, False, F16),
    ("mxfp4", 32, E8, False, BF16),
    ("mxfp4", 32, E8, False, F16),
    ("nvfp4", 16, E4, False, BF16),
    ("nvfp4", 16, E4, False, F16),
    ("int8", 32, F16, False, BF16),
    ("int8", 128, BF16, True, BF16),
    ("int8", 64, F16, True, F16),
    ("mxfp8", 32, E8, False, BF16),
    (E4, (128, 128), F32, False, F16),
    (E5, 64, BF16, False, BF16),
]


def check_rounding(machine, name, group, scale_type, zeros, dtype, scales_sums=False, **knobs):
    """Each row of `x` picks one column, so the result shows the decoded weights themselves."""
    q, values = weights(name, (150 if isinstance(group, tuple) else 40, 280), group, scale_type, zeros)
    columns = np.arange(16) * 17 + 24
    x = guarded(np.eye(280, dtype=products.dtype_of(dtype))[columns], "n")
    wanted = products.widened(values if scales_sums else values.astype(x.dtype)).T[columns]
    result = run(machine, decoding(machine, **knobs), x, q, batch_invariant=not scales_sums)
    products.assert_exact(result, wanted / (1 + (name == "nvfp4")))


@pytest.mark.sweep
@on_hopper
@pytest.mark.parametrize("case", FORMATS, ids=lambda case: "-".join(map(str, case)))
def test_each_weight_is_rounded_once(machine, case):
    check_rounding(machine, *case)


@pytest.mark.sweep
@pytest.mark.targets("sm_80", "sm_100a")
@pytest.mark.parametrize("case", [FORMATS[n] for n in (1, 5, 9, 15)], ids=lambda case: case[0])
def test_the_other_generations(machine, case):
    check_rounding(machine, *case, block_k=128)
    assert not machine.simulated or machine.instructions["mma.sync"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case", [("int4", 128, F16, True, BF16), (E4, (128, 128), F32, False, F16)], ids=lambda case: case[0]
)
def test_narrow_tiles_scale_their_sums_and_round_no_weight(machine, case):
    check_rounding(machine, *case, scales_sums=True, block_k=128, mma_sync=machine.target != "sm_80")


@on_hopper
def test_scaled_sums_of_nf4_round_only_its_table(machine):
    (q, _), x = weights("nf4", (40, 280), 64, F32), activations((9, 280))
    _, values = weights("nf4", (40, 280), 64, F32, table=np.array(NF4_VALUES, products.dtype_of(BF16)))
    products.assert_accurate(run(machine, decoding(machine, mma_sync=True, block_k=256), x, q), x, values.T)


@on_hopper
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_extreme_scales_of_mx_formats(machine, dtype):
    codes, scales = np.full((4, 32), 2, np.uint8), np.array([[0], [1], [254], [255]], np.uint8)
    q = gs.Quantized.from_codes(codes, scales.view(products.dtype_of(E8)), "mxfp4")
    x = guarded(np.full((1, 32), 2.0**-6, products.dtype_of(dtype)), "n")
    with np.errstate(over="ignore"):
        values = np.array([2.0**-127, 2.0**-126, 2.0**127, np.nan]).astype(x.dtype)
    products.assert_exact(run(machine, decoding(machine), x, q), products.widened(values)[None] / 2)


@on_hopper
@pytest.mark.parametrize(
    "knobs",
    [
        {"block_m": 128, "teams": 2, "block_k": 128, "cluster_k": 2, "prefetch": 1},
        {"block_m": 128, "block_n": 24, "block_k": 256},
        {"block_m": 128, "block_n": 8, "block_k": 128, "mma_sync": True, "cluster_k": 3, "occupancy": 2},
        {"block_n": 32, "teams": 2, "ping_pong": True, "cluster_m": 2},
        {"block_n": 32, "defer": True, "parts": 1},
    ],
    ids=str,
)
def test_hoppers_schedules(machine, knobs):
    (q, values), x = weights("int4", (136, 300), 64, BF16, True, exact=True), activations((20, 300))
    result = run(machine, decoding(machine, **knobs), x, q, out_dtype=BF16)
    products.assert_exact(result, products.reference(x, values.T))


@on_both
@pytest.mark.parametrize(("name", "group", "splits"), [("int4", 32, 2), ("int8", None, 1)])
def test_an_epilogue_with_and_without_split_k(machine, name, group, splits):
    (q, values), x = weights(name, (40, 200), group, F32, exact=True), activations((9, 200), F16, "t")
    rng = np.random.default_rng(2)
    c, bias = (products.small_integers(rng, shape, F32) for shape in ((9, 40), (40,)))
    options = {"alpha": 2, "beta": -3, "bias": bias, "epilogue": "relu"}
    result = run(machine, decoding(machine, parts=splits), x, q, c, **options)
    products.assert_exact(result, np.maximum(2 * products.reference(x, values.T) - 3 * c + bias, 0))


def test_experts(machine):
    (q, values), x = weights("nvfp4", (3, 40, 80), 16, E4, exact=True), activations((27, 80))
    result = run(machine, decoding(machine), x, q, np.array([5, 5, 24]), product=gs.ragged_matmul)
    parts = (
        products.reference(x[:5], values[0].T),
        products.reference(x[5:24], values[2].T),
        np.zeros((3, 40)),
    )
    products.assert_exact(result, np.concatenate(parts) / 2)


@on_hopper
def test_a_batch_of_weights_with_more_axes_than_tma_has(machine):
    (q, values), x = weights("nvfp4", (2, 1, 2, 8, 32), 16, E4, exact=True), activations((2, 2, 2, 3, 32))
    x = guarded(x.swapaxes(0, 1), "n").swapaxes(0, 1)
    products.assert_exact(run(machine, decoding(machine), x, q), products.reference(x, values.mT) / 2)


@on_hopper
def test_the_weight_may_be_the_first_factor(machine):
    (q, values), x = weights("int4", (70, 100), 32, BF16, exact=True), activations((100, 24))
    result = decoding(machine).on()(q.to(str(machine.device)), machine.put(x), out_dtype=F32, impl="tile")
    products.assert_exact(machine.get(result), products.reference(values, x))


@on_both
def test_a_row_has_the_same_bits_in_any_batch(machine):
    q, _ = weights("int4", (24, 520), 128, BF16)
    x = products.random_values(np.random.default_rng(0), (40, 520), BF16)
    whole, alone = (run(machine, Pin(None), rows, q, batch_invariant=True) for rows in (x, x[39:]))
    products.assert_exact(alone, whole[39:])


@pytest.mark.parametrize(
    ("knobs", "options", "reason"),
    [
        ({"block_k": 256}, {}, "would cut a group of 384"),
        ({"block_k": 32}, {}, "multiple of 64"),
        ({"mma_sync": True}, {"batch_invariant": True}, "only mma_sync=False"),
        ({"cluster_k": 2}, {"batch_invariant": True}, "split-K"),
    ],
)
def test_knobs_that_do_not_fit_are_refused(knobs, options, reason):
    q, _ = weights("int4", (8, 768), 384, BF16)
    with idle_gpu(), pytest.raises(gs.ArgumentError, match=reason):
        gs.plan(activations((4, 768)), q.T, kernel="decode", knobs=knobs, **options)


# Plain 8-bit arrays.


def operands(kinds, sizes, layouts="nt"):
    """8-bit integers span their whole range, and every sum is still exact in float32."""
    rng, (m, n, k) = np.random.default_rng(0), sizes
    makers = (products.random_values if products.is_integer(x) else products.small_integers for x in kinds)
    each = zip(makers, ((m, k), (k, n)), kinds, layouts, strict=True)
    return [guarded(make(rng, shape, kind), layout) for make, shape, kind, layout in each]


@pytest.mark.sweep
@on_hopper
@pytest.mark.parametrize("wide", [F16, BF16])
@pytest.mark.parametrize("narrow", ["int8", "uint8", E4, E5])
def test_every_byte_keeps_its_value(machine, narrow, wide):
    a = np.zeros((256, 16), np.uint8)
    a[range(256), np.arange(256) % 15] = range(256)
    a, b = a.view(products.dtype_of(narrow)), np.ones((16, 8), products.dtype_of(wide))
    result = multiply(machine, decoding(machine), guarded(a, "n"), guarded(b, "t"), out_dtype=F32)
    products.assert_exact(result, products.widened(a).sum(1, keepdims=True).repeat(8, 1))


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", ["decode", "gemm"])
def test_bytes_that_lie_across_k_are_copied(machine, kernel):
    """The dense algorithm widens them as it copies."""
    a, b = operands((F16, "uint8"), (20, 70, 100), "nn")
    products.assert_exact(multiply(machine, Pin(kernel), a, b, out_dtype=F32), products.reference(a, b))


@on_both
def test_block_scales(machine):
    (a, b), scale = operands((BF16, "int8"), (9, 70, 300)), powers_of_two(np.random.default_rng(1), (3, 70))
    result = multiply(machine, decoding(machine), a, b, scale_b=scale, out_dtype=F32)
    products.assert_exact(result, scaled_reference(a, b, None, scale))


@pytest.mark.parametrize(
    ("target", "name", "m"),
    [
        ("sm_90a", "int4", 1),
        ("sm_90a", "int4", 2048),
        ("sm_90a", None, 64),
        ("sm_80", "nf4", 16),
        ("sm_100a", "mxfp4", 8),
    ],
)
def test_real_layers_choose_it_and_do_not_spill(target, name, m):
    w = np.zeros((4096, 4096), np.int8)
    if name:
        w = weights(name, (16, 4096), 32 if name == "mxfp4" else 64, E8 if name == "mxfp4" else BF16)[0]
        matrix = w.marks.quantization._replace(rows=4096)
        w = gs.Quantized(np.empty(matrix.nbytes, np.uint8), w.marks._replace(quantization=matrix))
    with idle_gpu(target):
        plan = gs.plan(np.empty((m, 4096), products.dtype_of(BF16)), w.T, impl="tile")
    assert "decoding the weights" in str(plan.steps[0])
    assert_clean_plan(Plan(plan.steps), TARGETS[target])
