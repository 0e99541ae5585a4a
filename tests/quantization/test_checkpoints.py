"""Other programs' layouts, against their own packages. GPTQ, AWQ and ModelOpt have only a description."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import gemmsmith as gs
from support.products import dtype_of
from support.quantized import DISTINCT, E2M1, Kind, exact, packed_words, reordered

STORED = Path(__file__).parents[1] / "stored" / "quantized-1.npz"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_values(q, expected):
    np.testing.assert_array_equal(
        np.asarray(q.dequantize("float32")), np.asarray(expected, np.float32), strict=True
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 160), (4, 48), (8, 64), (3, 128), (2, 32)])
@pytest.mark.parametrize("order", ["none", "plain", "shuffled"])
def test_gptq(version, bits, group, order, rng):
    g_idx = np.arange(160 if group != 48 else 144, dtype=np.int32) // group
    g_idx = rng.permutation(g_idx) if order == "shuffled" else g_idx
    codes, zeros = (
        rng.integers(2**bits, size=(32, len(g_idx))),
        rng.integers(2**bits, size=(g_idx.max() + 1, 32)),
    )
    scales = rng.standard_normal(zeros.shape).astype(np.float16)
    qzeros = packed_words((zeros - (version == 1)) % 2**bits, bits)
    given = None if order == "none" else g_idx
    # Three groups of 144 would be taken for the usual 64.
    options = {"bits": bits, "version": version, "group": group if group == 48 else None}
    q = gs.Quantized.from_gptq(packed_words(codes, bits).T, qzeros, scales, given, **options)
    assert (q.shape, q.dtype, q.format) == (codes.shape, np.float16, "int8" if bits == 8 else "int4")
    assert_values(q, (codes - zeros[g_idx].T) * scales[g_idx].T.astype(np.float32))


def test_a_symmetric_gptq_layer_keeps_no_zero_points():
    qweight, qzeros = np.full((16, 8), 0x76543210, np.int32), np.full((1, 1), 0x77777777, np.int32)
    q = gs.Quantized.from_gptq(qweight, qzeros, np.ones((1, 8), np.float16), np.zeros(128, np.int32))
    assert q.group == 128 and not {"zeros", "order"} & q.state_dict().keys()
    assert_values(q, np.tile(np.arange(-8, 0), (8, 16)))


def test_awq(rng):
    codes, zeros = rng.integers(16, size=(2, 96, 16)), rng.integers(16, size=(2, 2, 16))
    scales = rng.standard_normal(zeros.shape).astype(dtype_of("bfloat16"))
    columns = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15]
    qweight, qzeros = (np.stack([packed_words(each[:, columns], 4) for each in x]) for x in (codes, zeros))
    groups = np.arange(96) // 64
    expected = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)
    assert_values(gs.Quantized.from_awq(qweight, qzeros, scales), expected.mT)


def test_model_optimizers_nvfp4(rng):
    codes, scales = (
        rng.integers(16, size=(5, 40), dtype=np.uint8),
        rng.random((5, 3)).astype(dtype_of("float8_e4m3fn")),
    )
    q = gs.Quantized.from_nvfp4(codes[:, ::2] | codes[:, 1::2] << 4, scales, np.float32(0.3))
    assert q.dtype == dtype_of("bfloat16")
    assert_values(q, E2M1[codes] * (scales.astype(np.float32) * np.float32(0.3)).repeat(16, 1)[:, :40])


@pytest.mark.parametrize("shape", [(130, 300), (100, 100), (1, 300)])
def test_block_float8_with_ragged_edges(shape, rng):
    kind = Kind("float8_e4m3fn", (128, 128))
    codes, scales = (
        rng.standard_normal(shape).astype(dtype_of(kind.format)),
        rng.random(kind.scales_shape(shape), np.float32),
    )
    assert_values(
        gs.Quantized.from_codes(codes, scales, kind.format),
        codes.astype(np.float32) * kind.spread(scales, shape),
    )


def test_a_vector_has_a_scale_for_each_row_and_codes_may_be_of_four_bit_types(rng):
    codes, zeros, scales = rng.integers(-8, 8, (3, 200)), np.int8([0, 1, 2]), np.float32([1, 2, 4])
    q = gs.Quantized.from_codes(
        codes.astype(dtype_of("int4")), scales, "int4", zeros=zeros, group=np.int64(-1)
    )
    assert_values(q, (codes - zeros[:, None]) * scales[:, None])


def test_one_scale_or_zero_point_serves_all():
    codes = np.arange(256, dtype=np.uint8).reshape(1, -1).repeat(3, 0)
    assert_values(gs.Quantized.from_codes(codes, 0.5, "int8", zeros=3), (codes - 3.0) / 2)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_gguf_against_its_package(kind, rng):
    gguf = pytest.importorskip("gguf")
    named = gguf.GGMLQuantizationType[kind]
    for shape in ((2, 5, 96), (3, 32)):
        data = gguf.quantize(rng.standard_normal(shape, np.float32), named)
        for q in (gs.Quantized.from_gguf(data, kind), gs.Quantized.from_gguf(data, named)):
            assert (q.group, q.dtype) == (32, np.float16)
            assert_values(q, gguf.dequantize(data, named))


def test_mxfp4_against_transformers(rng):
    torch, mxfp4 = pytest.importorskip("torch"), pytest.importorskip("transformers.integrations.mxfp4")
    blocks = torch.tensor(rng.integers(256, size=(2, 6, 3, 16), dtype=np.uint8))
    scales = torch.tensor(rng.integers(100, 150, size=(2, 6, 3), dtype=np.uint8))
    q = gs.Quantized.from_mxfp4(blocks, scales)
    assert torch.equal(q.mT.dequantize(), mxfp4.convert_moe_packed_tensors(blocks, scales))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "block"), [((160, 128), 64), ((6, 96), 64), ((3, 256), 128), ((9, 100), 64), ((7, 37), 64)]
)
def test_nf4_against_bitsandbytes(nested, shape, block, rng):
    torch, functional = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes.functional")
    w = torch.tensor(rng.standard_normal(shape, np.float32))
    packed, state = functional.quantize_4bit(w, blocksize=block, quant_type="nf4", compress_statistics=nested)
    tensors = {"weight": packed, **{f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}}
    q, expected = gs.Quantized.from_bitsandbytes(tensors), functional.dequantize_4bit(packed, state)
    assert q.dtype == np.float32 and torch.equal(q.dequantize(), expected)
    if shape[1] == 128 and not nested:
        assert torch.equal(gs.quantize(w, "nf4").dequantize(), expected)


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        *(("W4A16", "int4"), ("W4A16_ASYM", "int4"), ("W8A16", "int8"), ("W8A8", "int8")),
        *(("FP8", "float8_e4m3fn"), ("FP8_DYNAMIC", "float8_e4m3fn"), ("FP8_BLOCK", "float8_e4m3fn")),
        *(("NVFP4A16", "nvfp4"), ("MXFP4A16", "mxfp4"), ("MXFP8A16", "mxfp8")),
    ],
)
def test_compressed_tensors_against_its_package(preset, format, rng):
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layer, scheme = torch.nn.Linear(384, 256, bias=False), theirs.preset_name_to_scheme(preset, ["Linear"])
    w = layer.weight.data = torch.tensor(rng.standard_normal((256, 384), np.float32))
    theirs.initialize_module_for_quantization(layer, scheme)
    rows, columns = (1, 1, *layer.weight_scale.shape)[-2:]
    groups = w.reshape(rows, 256 // rows, columns, -1)
    factor = generate_gparam(w.min(), w.max()) if format == "nvfp4" else None
    scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), scheme.weights, factor)
    for name, value in {
        "weight_scale": scale,
        "weight_zero_point": zero,
        "weight_global_scale": factor,
    }.items():
        if hasattr(layer, name):
            getattr(layer, name).data = value.reshape(getattr(layer, name).shape)
    compress_module(layer)
    q = gs.Quantized.from_compressed_tensors(layer.state_dict())
    decompress_module(layer)
    assert q.format == format and (layer.weight - w).norm() < 0.2 * w.norm()
    # It expands nvfp4 in bfloat16, and the other formats exactly.
    torch.testing.assert_close(
        q.dequantize("float32"), layer.weight.float(), rtol=2**-7 * (format == "nvfp4"), atol=0
    )


@pytest.mark.parametrize("order", ["none", "unset", "shuffled"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_compressed_tensors_has_whole_groups_in_any_order(order, is_packed, rng):
    codes, scales = rng.integers(-8, 8, (5, 192), np.int8), rng.random((5, 2), np.float32)
    g_idx = np.arange(192, dtype=np.int32) // 96
    g_idx = rng.permutation(g_idx) if order == "shuffled" else g_idx
    packed = {"weight_packed": packed_words(codes + 8, 4), "weight_shape": np.array(codes.shape)}
    given = {"none": None, "unset": np.full_like(g_idx, -1), "shuffled": g_idx}[order]
    tensors = (packed if is_packed else {"weight": codes}) | {"weight_scale": scales, "weight_g_idx": given}
    assert_values(gs.Quantized.from_compressed_tensors(tensors), codes * scales[:, g_idx])


@pytest.mark.parametrize(
    ("columns", "group", "size", "warns"),
    [
        (192, None, 128, True),
        (192, 96, 96, False),
        (192, 128, 128, False),
        (200, 100, 100, False),
        (191, None, 128, False),
    ],
)
def test_shapes_that_fit_two_sizes_of_group_are_never_read_in_silence(
    columns, group, size, warns, rng, caplog
):
    codes, scales = rng.integers(-8, 8, (3, columns), np.int8), rng.random((3, 2), np.float32)
    q = gs.Quantized.from_codes(codes, scales, "int4", group=group)
    for each in (q, pickle.loads(pickle.dumps(q))):
        assert_values(each, codes * scales[:, np.arange(columns) // size])
    assert ("If they are all 96 long" in caplog.text) == bool(caplog.text) == warns


WORDS, ZEROS, SCALES = np.zeros((16, 16), np.int32), np.zeros((2, 2), np.int32), np.ones((2, 16), np.float16)
BYTES, CODES = np.zeros((4, 2, 16), np.uint8), np.zeros((4, 576), np.int8)
Q = gs.Quantized


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: Q.from_gptq(WORDS.astype(np.int64), ZEROS, SCALES),
            "qweight must be int32 or uint32, not int64",
        ),
        (lambda: Q.from_gptq(WORDS[0], ZEROS, SCALES), r"qweight must be \(K \* 4 / 32, N\)"),
        (lambda: Q.from_gptq(WORDS, ZEROS, SCALES.T), r"scales has shape \(16, 2\), not \(16, 16\).* N = 16"),
        (lambda: Q.from_gptq(WORDS, ZEROS, SCALES, bits=8), r"qzeros has shape \(2, 2\), not \(2, 4\)"),
        (lambda: Q.from_gptq(WORDS, ZEROS, SCALES.astype(int)), "scales must be float16 or bfloat16"),
        (lambda: Q.from_gptq(WORDS, ZEROS, SCALES, bits=5), "bits must be 2, 3, 4 or 8"),
        (lambda: Q.from_gptq(WORDS, ZEROS, SCALES, version=3), "version must be 1"),
        (lambda: Q.from_gptq(WORDS, ZEROS, SCALES, np.arange(64)), r"g_idx has shape \(64,\), not \(128,\)"),
        (
            lambda: Q.from_gptq(WORDS, ZEROS, SCALES, np.arange(128)),
            "g_idx runs from 0 to 127, not within 0 to 1",
        ),
        (lambda: Q.from_gptq(WORDS, ZEROS, SCALES, (np.arange(128) > 15) * 1), "g_idx must give every group"),
        (lambda: Q.from_awq(WORDS, ZEROS, SCALES), r"scales has shape \(2, 16\), not \(2, 128\)"),
        (
            lambda: Q.from_mxfp4(BYTES[..., :8], BYTES[..., 0]),
            r"blocks has shape \(4, 2, 8\), not \(4, 2, 16\)",
        ),
        (lambda: Q.from_mxfp4(BYTES, SCALES[:, :4].T), "scales must be float8_e8m0fnu or uint8"),
        (lambda: Q.from_nvfp4(BYTES[0], BYTES[0], 1.0), r"weight_scale has shape \(2, 16\), not \(2, 2\)"),
        (lambda: Q.from_gguf(BYTES, "Q4_0"), "data has 16 bytes in a row, but Q4_0 has blocks of 18"),
        (lambda: Q.from_gguf(BYTES, "Q4_K"), "kind must be 'Q4_0' or 'Q8_0'"),
        (
            lambda: Q.from_codes(CODES + 9, 1.0, "int4"),
            "codes runs from 9 to 9, not within -8 to 7.* zero points",
        ),
        (lambda: Q.from_codes(CODES + 9, 1.0, "int4", zeros=-1), "both signed or both unsigned"),
        (lambda: Q.from_codes(CODES, 1.0, "nf4", zeros=0), "nf4 has no zero points"),
        (lambda: Q.from_codes(CODES, 1.0, "float8_e5m2"), "codes must be float8_e5m2 or uint8, not int8"),
        (lambda: Q.from_codes(CODES, np.ones((3, 5)), "int8"), r"scales has shape \(3, 5\), but codes"),
        (lambda: Q.from_codes(CODES, np.ones((4, 3)), "int8"), "either 192 or 256 long"),
        (lambda: Q.from_codes(CODES, np.ones((4, 7)), "int8"), "no usual multiple of 16"),
        (lambda: Q.from_codes(CODES, np.ones((4, 9), np.uint8), "mxfp4"), "scales has 9 groups .* need 18"),
        (lambda: Q.from_codes(CODES, np.full((4, 1), 1e-60), "int8"), "scales has values beyond the range"),
        (lambda: Q.from_codes(CODES, np.full((4, 1), 1e60), "int8"), "scales has values beyond the range"),
        (lambda: Q.from_gptq(WORDS, ZEROS, SCALES, bits=4.0), "bits must be"),
        (lambda: Q(CODES, Q.from_codes(CODES, 1.0, "int8").marks).state_dict(), "quantised array has shape"),
        (lambda: Q.from_compressed_tensors({"weight": CODES}), "the layer has no 'weight_scale'"),
        (lambda: Q.from_bitsandbytes({"weight": CODES}), "the layer has no 'weight.quant_state"),
        (lambda: Q.from_bitsandbytes(CODES), "tensors must be a dictionary"),
    ],
)
def test_errors_name_the_tensor_and_what_was_expected(call, words):
    with pytest.raises(gs.Error, match=words):
        call()


def examples():
    """With their values."""
    rng = np.random.default_rng(0)
    made = {str(kind): exact(rng, (2, 3, 37), kind) for kind in DISTINCT}
    q, values = reordered(rng, (8, 40), 16)
    return made | {"reordered": (q.T, values.T)}


def test_a_state_survives_every_container(tmp_path):
    from safetensors.numpy import load, save

    for q, values in examples().values():
        np.savez(tmp_path / "q", **q.state_dict())
        with np.load(tmp_path / "q.npz") as file:
            twins = [Q.from_state_dict(file), Q.from_state_dict(load(save(q.state_dict())))]
        for twin in (*twins, pickle.loads(pickle.dumps(q))):
            assert (twin.marks, twin.array.tobytes()) == (q.marks, q.array.tobytes())
            assert_values(twin, values)


def test_what_version_1_stored_still_opens():
    with np.load(STORED) as file:
        names = {key.partition("/")[0] for key in file}
        assert len(names) == 10
        for name in names:
            state = {key.partition("/")[2]: file[key] for key in file if key.startswith(f"{name}/")}
            values, pickled = state.pop("values"), state.pop("pickle").tobytes()
            assert_values(Q.from_state_dict(state), values)
            assert_values(pickle.loads(pickled), values)


def test_a_damaged_state_is_refused():
    state = examples()["reordered"][0].state_dict()
    for key, entry in state.items():
        damaged = [
            {**state, key: entry[..., :-1] if entry.ndim else entry[None].repeat(2)},
            {**state, key: entry.astype(np.float32)},
            {name: x for name, x in state.items() if name != key},
        ]
        for each in damaged:
            with pytest.raises(gs.Error):
                Q.from_state_dict(each)
    with pytest.raises(gs.ArgumentError, match="has version 2"):
        Q.from_state_dict(state | {"version": np.array(2)})
    for key, entry in {"transposed": 7, "group": (1, 2**40), "optional": (0, 1)}.items():
        with pytest.raises(gs.ArgumentError, match="the state is damaged"):
            Q.from_state_dict(state | {key: np.array(entry)})
    with pytest.raises(gs.ArgumentError, match="not a permutation"):
        Q.from_state_dict(state | {"order": state["order"] // 2})
