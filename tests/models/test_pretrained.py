"""`from_pretrained`, on checkpoints that are written here in each method's layout."""

import json
import re
import sys

import numpy as np
import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith.torch import Linear, accelerate, from_pretrained, report  # noqa: E402
from support.language_models import TOKENS, assert_close, tiny  # noqa: E402
from support.quantized import E2M1, packed_words  # noqa: E402


def drawn(rng, n, k):
    """Codes, zero points and scales for groups of 32."""
    scales = (rng.random((n, k // 32)) / 16).astype(np.float16)
    return rng.integers(16, size=(n, k)), rng.integers(16, size=scales.shape), scales


# Each writer gives a layer's tensors, and the weight that they stand for.
def gptq(rng, weight, is_ordered=False, offset=1):
    codes, zeros, scales = drawn(rng, *weight.shape)
    groups = np.arange(weight.shape[1], dtype=np.int32) // 32
    groups = rng.permutation(groups) if is_ordered else groups
    tensors = {"qweight": packed_words(codes, 4).T, "qzeros": packed_words((zeros.T - offset) % 16, 4)}
    tensors |= {"scales": scales.T, "g_idx": groups, "bias": np.zeros(len(weight), np.float16)}
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)


def awq(rng, weight):
    codes, zeros, scales = drawn(rng, *weight.shape)
    order = (np.arange(0, len(weight), 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    tensors = {"qweight": packed_words(codes[order].T, 4), "qzeros": packed_words(zeros[order].T, 4)}
    return tensors | {"scales": scales.T}, (codes - zeros.repeat(32, 1)) * scales.repeat(32, 1).astype("f")


def compressed(rng, weight):
    codes, _, scales = drawn(rng, *weight.shape)
    tensors = {"weight_packed": packed_words(codes, 4), "weight_shape": np.array(codes.shape)}
    return tensors | {"weight_scale": scales}, (codes - 8) * scales.repeat(32, 1).astype("f")


def nf4(rng, weight):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    tensors = {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    return tensors | {"weight": codes}, functional.dequantize_4bit(codes, state)


def float8(rng, weight):
    codes, scales = (weight * 64).to(torch.float8_e4m3fn), torch.full((1, 1), 1 / 50)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * scales


METHODS = {
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32}),
    "gptq_v2": (
        lambda *given: gptq(*given, is_ordered=True, offset=0),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "compressed": (compressed, {"quant_method": "compressed-tensors", "format": "pack-quantized"}),
    "nf4": (nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "float8": (float8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
}


def write(folder, tensors, config):
    """In two shards, which part a layer's tensors."""
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{place % 2}.safetensors" for place, name in enumerate(tensors)}
    for file in set(places.values()):
        own = {name: torch.as_tensor(x).contiguous() for name, x in tensors.items() if places[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    configure(folder, config)


def configure(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def checkpoint(folder, family, method, change=lambda tensors: None):
    """Returns Transformers' own model of the dequantised weights."""
    model, (writer, config) = tiny(family, hidden_size=64), METHODS[method]
    model.save_pretrained(folder)
    rng, floats, tensors = np.random.default_rng(0), load_file(folder / "model.safetensors"), {}
    for name, weight in floats.items():
        if re.search(r"(_proj|\.w\d)\.weight", name):
            own, values = writer(rng, weight.clone())
            tensors = {name.removesuffix("weight") + key: x for key, x in own.items()} | tensors
            floats[name] = torch.as_tensor(values).float().contiguous()
        else:
            tensors[name] = weight
    change(tensors)
    write(folder, tensors, config)
    return type(model).from_pretrained(None, config=model.config, state_dict=floats)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("Llama", method) for method in METHODS),
        ("Qwen2", "gptq"),
        ("Mixtral", "awq"),
        ("Qwen3Moe", "float8"),
        ("Qwen3Moe", "compressed"),
        ("Qwen3Moe", "gptq_v2"),
    ],
)
def test_a_checkpoint_goes_from_its_folder_to_generate(family, method, tmp_path):
    plain = checkpoint(tmp_path, family, method)
    model, info = from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and type(model) is type(plain)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits, rtol=1e-4, atol=1e-4)
    assert torch.equal(*(x.generate(TOKENS[:1], max_new_tokens=2, do_sample=False) for x in (model, plain)))
    assert not any(name.endswith(("_proj", "_proj.weight")) for name, _ in model.named_parameters())
    assert type(model.lm_head) is torch.nn.Linear and report(model, TOKENS).routed > 0.8


@pytest.mark.parametrize("missing", ["transformers", "transformers.core_model_loading"])
def test_an_absent_or_old_transformers_is_met_with_the_extra_to_install(missing, monkeypatch):
    monkeypatch.delitem(sys.modules, "gemmsmith.torch.checkpoints", raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(gs.UnavailableError, match=r"pip install 'gemmsmith\[models\]'"):
        from_pretrained("any")


def test_mxfp4_experts_with_biases(tmp_path):
    plain, rng = tiny("GptOss"), np.random.default_rng(0)
    plain.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        codes = rng.integers(16, size=tensors.pop(name).mT.shape, dtype=np.uint8)
        scales = rng.integers(121, 124, size=(*codes.shape[:2], codes.shape[2] // 32), dtype=np.uint8)
        blocks = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(*scales.shape, 16)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain.get_parameter(name).data.mT[:] = torch.tensor(
            E2M1[codes] * 2.0 ** (scales.repeat(32, 2) - 127.0)
        )
        tensors[f"{name}_bias"] = plain.get_parameter(f"{name}_bias").data.normal_()
    write(tmp_path, tensors, {"quant_method": "mxfp4"})
    assert_close(from_pretrained(tmp_path)(TOKENS).logits, plain(TOKENS).logits)


def test_no_layer_is_ever_held_unquantised(tmp_path):
    shapes = set()

    class Shapes(TorchFunctionMode):
        def __torch_function__(self, function, types, operands=(), keywords=None):
            result = function(*operands, **keywords or {})
            if isinstance(result, torch.Tensor) and not result.is_meta and result.is_floating_point():
                shapes.add(tuple(result.shape))
            return result

    checkpoint(tmp_path, "Llama", "awq")
    with Shapes():
        model = from_pretrained(tmp_path, dtype=torch.bfloat16, device_map="cpu", use_cache=False, fuse=False)
    assert shapes and not shapes & {x.weight.shape for x in model.modules() if type(x) is Linear}
    assert model(TOKENS).logits.dtype == torch.bfloat16 and not model.config.use_cache


def test_a_bias_that_only_the_checkpoint_has_is_kept(tmp_path):
    checkpoint(tmp_path, "Llama", "gptq", lambda x: x["model.layers.0.mlp.up_proj.bias"].fill(2))
    mlp = from_pretrained(tmp_path).model.layers[0].mlp
    assert mlp.gate_proj.bias is None and (mlp.up_proj.bias == 2).all()


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_model_that_we_quantised_is_saved_and_loaded(family, tmp_path):
    tiny(family).save_pretrained(tmp_path / "float")
    model = from_pretrained(tmp_path / "float", quantize="nf4")
    model.save_pretrained(tmp_path / "nf4")
    expected = accelerate(tiny(family), "nf4")(TOKENS).logits
    assert torch.equal(from_pretrained(tmp_path / "nf4")(TOKENS).logits, expected)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "hqq"}, "method 'hqq' is not supported"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "gptq.*'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "awq.*'gemv'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes.*8-bit"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes.*'fp4'"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"a": 1}},
            "compressed-tensors.*transforms",
        ),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "fp8.*blocks"),
        ({"quant_method": "awq"}, "'awq', but it has no safetensors file with such layers"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_its_method(config, words, tmp_path):
    tiny("Llama").save_pretrained(tmp_path)
    configure(tmp_path, config)
    with pytest.raises(gs.ArgumentError, match=words):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("lost", "words"), [("q_proj.scales", "q_proj' has no tensor 'scales'"), ("experts.1.w2", "only some")]
)
def test_a_damaged_checkpoint_is_refused(lost, words, tmp_path):
    checkpoint(tmp_path, "Mixtral", "awq", lambda x: [x.pop(name) for name in list(x) if lost in name])
    with pytest.raises(gs.ArgumentError, match=words):
        from_pretrained(tmp_path)
