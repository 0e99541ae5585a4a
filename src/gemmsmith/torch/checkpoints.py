"""Loads quantised checkpoints, as a quantiser that is registered with Transformers.

Transformers builds the model without memory, and we put empty quantised layers into it. It then loads and
places all else as usual, and we fill our layers, one at a time.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmsmith.api.quantized import Quantized
from gemmsmith.core.errors import ArgumentError, Error
from gemmsmith.torch import experts
from gemmsmith.torch.inspection import has_experts_interface, is_conv1d
from gemmsmith.torch.quantized import Linear, Weights

_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OF_AN_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_OF_A_STACK = re.compile(r"(.*?)(?:\.quantized)?\.(gate_up|gate|up|down)(?:_proj)?")
_OURS = r"\.version"
_MIXTRAL = {"w1": "gate", "w3": "up", "w2": "down"}

Tensors = Mapping[str, Any]


class _Method(NamedTuple):
    # The end of a name that only a quantised layer has.
    marker: str
    # From a layer's tensors, by their names within it.
    read: Callable[[Tensors], Quantized]


def _method(config: Mapping[str, Any] | None) -> _Method:
    """Refuses what we cannot read."""
    if config is None:
        # What `save_pretrained` writes of our own layers.
        return _Method(_OURS, Quantized.from_state_dict)
    implied = "bitsandbytes" if config.keys() & {"load_in_4bit", "load_in_8bit"} else None
    name, get = config.get("quant_method", implied), config.get

    def require(is_met: Any, variant: str) -> None:
        if not is_met:
            raise ArgumentError(f"this {name} checkpoint is not supported: it has {variant}")

    group = size if isinstance(size := get("group_size"), int) and size > 0 else None
    if name == "gptq":
        layout = get("checkpoint_format") or get("format") or "gptq"
        require(layout in ("gptq", "gptq_v2") and not get("is_marlin_format"), f"the layout {layout!r}")
        require(get("bits") in (2, 3, 4, 8), f"{get('bits')!r} bits")
        for key in ("dynamic", "adapter", "rotation"):
            require(not get(key), f"the setting {key!r}")
        how = {"bits": config["bits"], "version": 1 if layout == "gptq" else 2, "group": group}
        return _Method(
            r"\.qweight",
            lambda x: Quantized.from_gptq(x["qweight"], x["qzeros"], x["scales"], x.get("g_idx"), **how),
        )
    if name == "awq":
        layout = str(get("version") or get("format") or "gemm").lower()
        require(layout == "gemm", f"the layout {layout!r}")
        require(get("bits", 4) == 4, f"{get('bits')!r} bits")
        return _Method(
            r"\.qweight", lambda x: Quantized.from_awq(x["qweight"], x["qzeros"], x["scales"], group=group)
        )
    if name == "compressed-tensors":
        require(not get("transform_config"), "transforms")
        require((get("sparsity_config") or {}).get("format", "dense") == "dense", "compressed sparsity")
        require(not re.search("marlin|dense", str(get("format"))), f"the format {get('format')!r}")
        for scheme in (get("config_groups") or {}).values():
            bits = (scheme.get("weights") or {}).get("num_bits", 8) if isinstance(scheme, Mapping) else 8
            require(bits in (4, 8), f"{bits!r} bits")
        return _Method(r"\.weight_scale", Quantized.from_compressed_tensors)
    if name == "bitsandbytes":
        require(get("load_in_4bit"), "8-bit weights (LLM.int8)")
        require((kind := get("bnb_4bit_quant_type", "fp4")) == "nf4", f"the type {kind!r}")
        return _Method(r"\.weight\.absmax", Quantized.from_bitsandbytes)
    if name == "mxfp4":
        return _Method("_blocks", lambda x: Quantized.from_mxfp4(x["blocks"], x["scales"]))
    if name == "fp8":
        require(list(block := get("weight_block_size") or (128, 128)) == [128, 128], f"blocks of {block!r}")
        return _Method(r"\.weight_scale(_inv)?", _block_float8)
    raise ArgumentError(
        f"the checkpoint's quantisation method {name!r} is not supported: it must be gptq, awq, "
        "compressed-tensors, bitsandbytes, mxfp4 or fp8"
    )


def _block_float8(tensors: Tensors) -> Quantized:
    weight, scales = tensors["weight"], tensors.get("weight_scale_inv", tensors.get("weight_scale"))
    return Quantized.from_codes(weight, scales, str(weight.dtype).removeprefix("torch."))


class _Layer(NamedTuple):
    """A quantised matrix, or a stack of them, in the files."""

    name: str
    # For each of its tensors, by its name within the layer: the open file and the whole name.
    places: dict[str, tuple[Any, str]]

    @property
    def nbytes(self) -> int:
        slices = [file.get_slice(key) for file, key in self.places.values()]
        bits = (math.prod(x.get_shape()) * int([*re.findall(r"\d+", x.get_dtype()), 8][0]) for x in slices)
        return sum(bits) // 8

    def tensor(self, name: str) -> Any:
        file, key = self.places[name]
        return file.get_tensor(key)

    def read(self, method: _Method) -> Quantized:
        try:
            return method.read({name: self.tensor(name) for name in self.places})
        except KeyError as error:
            raise ArgumentError(f"the checkpoint's {self.name!r} has no tensor {error}") from None
        except Error as error:
            raise ArgumentError(f"the checkpoint's {self.name!r} cannot be read: {error}") from error


def _layers(files: Sequence[Any], marker: str) -> list[_Layer]:
    keys = {key: file for file in files for key in file.keys()}  # noqa: SIM118  A file is no dictionary.
    layers = {
        found[1]: _Layer(found[1], {}) for key in keys if (found := re.fullmatch(f"(.*)(?:{marker})", key))
    }
    if marker == _OURS:
        layers = {name: layer for name, layer in layers.items() if "quantized" in name.split(".")[-2:]}
    for key, file in keys.items():
        for cut in re.finditer("[._]", key):
            if key[: cut.start()] in layers:
                layers[key[: cut.start()]].places[key[cut.end() :]] = file, key
    return list(layers.values())


def _located(model: Any, layers: Sequence[_Layer]) -> Iterator[tuple[str, tuple[str, int | None], _Layer]]:
    """Each layer after the name of its module and, in an expert layer, its projection and its expert."""
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    renamings = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    for layer in layers:
        key = f"{layer.name}.weight"
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        name, part = key.removesuffix(".weight").removesuffix(".quantized"), ("", None)
        known = next((x for x in (name, prefix + name, name.removeprefix(prefix)) if x in modules), None)
        if known is None and (found := _OF_AN_EXPERT.fullmatch(name)):
            name, part = found[1], (_MIXTRAL.get(found[3], found[3].removesuffix("_proj")), int(found[2]))  # type: ignore[assignment]
        elif known is None and (found := _OF_A_STACK.fullmatch(name)):
            name, part = found[1], (found[2], None)
        module = modules.get(name := known or name)
        if part[0]:
            fits = module is not None and has_experts_interface(module) and experts.is_supported(module)
        else:
            fits = type(module) is torch.nn.Linear or is_conv1d(module)
        if not fits:
            raise ArgumentError(
                f"the checkpoint quantises {layer.name!r}, which is no linear or expert layer here"
            )
        yield name, part, layer


def _stacked(name: str, matrices: Sequence[Quantized]) -> Quantized:
    if len({each.marks for each in matrices}) != 1:
        raise ArgumentError(f"the experts of {name!r} are not all quantised alike")
    return Quantized(torch.stack([torch.as_tensor(each.array) for each in matrices]), matrices[0].marks)


def _joined(gate: Quantized, up: Quantized) -> Quantized | None:
    """The rows of both, unless each has something of its own: an order of columns, or a global scale."""
    matrix = gate.marks.quantization
    assert matrix is not None
    if (
        gate.marks != up.marks
        or matrix.has_order
        or matrix.format == "nvfp4"
        or matrix.rows % matrix.group_rows
    ):
        return None
    first, second = gate.state_dict(), up.state_dict()
    first |= {x: np.concatenate([first[x], second[x]], 1) for x in ("codes", "scales", "zeros") if x in first}
    first["shape"][1] *= 2
    return Quantized.from_state_dict(first)


def _fill_experts(name: str, module: Any, parts: Mapping[tuple[str, Any], _Layer], method: _Method) -> None:
    holders, matrices = module._modules[experts.QUANTIZED], {}
    (count, inner, width), whole = holders["gate_up"].shape, holders["gate_up"]
    for role in dict.fromkeys(role for role, _ in parts):
        if (role, None) in parts:
            matrices[role] = parts[role, None].read(method)
        elif all((role, index) in parts for index in range(count)) and not module.has_bias:
            matrices[role] = _stacked(name, [parts[role, index].read(method) for index in range(count)])
    if matrices.keys() == {"gate", "up", "down"} and (both := _joined(matrices["gate"], matrices["up"])):
        matrices = {"gate_up": both, "down": matrices["down"]}
    elif matrices.keys() == {"gate", "up", "down"}:
        del holders["gate_up"]
        for role in ("gate", "up"):
            holders[role] = Weights((count, inner // 2, width), whole.dtype, whole.buffer.new_empty(0))
    if matrices.keys() != set(holders):
        raise ArgumentError(f"the checkpoint quantises only some of the experts' weights in {name!r}")
    for role, matrix in matrices.items():
        holders[role].fill(matrix)


@register_quantization_config(experts.NAME)
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, original: Mapping[str, Any] | None = None, **_: Any) -> None:
        self.quant_method, self.original = experts.NAME, original


@register_quantizer(experts.NAME)
class _Loader(HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def __init__(self, config: _Config, **keywords: Any) -> None:
        super().__init__(config, **keywords)
        # Transformers then gives the tensors that it loads the model's type.
        self.pre_quantized = False
        self._method, self._files = _method(config.original), contextlib.ExitStack()
        self._parts: dict[str, dict[tuple[str, Any], _Layer]] = {}

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        paths = [path for path in checkpoint_files or () if str(path).endswith(".safetensors")]
        files = [self._files.enter_context(safe_open(path, "pt")) for path in paths]
        for name, part, layer in list(_located(model, _layers(files, self._method.marker))):
            self._parts.setdefault(name, {})[part] = layer
        if (original := self.quantization_config.original) is not None and not self._parts:
            raise ArgumentError(
                f"the checkpoint's method is {original.get('quant_method')!r}, "
                "but it has no safetensors file with such layers"
            )
        for name, parts in self._parts.items():
            _hollow_out(model.get_submodule(name), list(parts.values()))
        ours = {f"{re.escape(name)}\\." for name in self._parts}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        with self._files:
            for name, parts in self._parts.items():
                module = model.get_submodule(name)
                if isinstance(module, Linear):
                    module.quantized.fill(parts["", None].read(self._method))
                else:
                    _fill_experts(name, module, parts, self._method)
        # Its layers are now ordinary modules, which other libraries must not take for the method's own.
        self.remove_quantization_config(model)
        return model


def _hollow_out(module: Any, layers: Sequence[_Layer]) -> None:
    """Its buffers have about their final size, so that a `device_map` can count them."""

    def holder(matrix: Any, nbytes: int) -> Weights:
        return Weights(matrix.shape, matrix.dtype, torch.empty(nbytes, dtype=torch.uint8, device="meta"))

    nbytes = sum(layer.nbytes for layer in layers)
    module._is_hf_initialized = True
    if has_experts_interface(module):
        experts.convert(module, {x: holder(experts.stack_of(module, x), nbytes // 2) for x in experts.STACKS})
        return
    Linear.convert(module, holder(module.weight.T if is_conv1d(module) else module.weight, nbytes))
    # GPTQ gives every layer a bias, which is usually zero.
    if module.bias is None and "bias" in layers[0].places and layers[0].tensor("bias").any():
        module.bias = torch.nn.Parameter(torch.empty(module.out_features, device="meta"))


def load(source: Any, keywords: dict[str, Any]) -> Any:
    hub = {name: keywords[name] for name in (*_HUB, "trust_remote_code") if name in keywords}
    given = keywords.pop("config", None)
    if "quantization_config" in keywords:
        raise ArgumentError("from_pretrained takes no quantization_config: the checkpoint has its own")
    if isinstance(given, transformers.PreTrainedConfig):
        config = given.from_dict(given.to_dict())
    else:
        config = transformers.AutoConfig.from_pretrained(given or source, **hub)
    config.update(
        {name: keywords.pop(name) for name in keywords.keys() & config.to_dict().keys() - {"dtype"}}
    )
    owners = (config, config.get_text_config(decoder=True))
    found = [x for owner in owners if (x := vars(owner).pop("quantization_config", None)) is not None]
    original = None if not found else found[0] if isinstance(found[0], Mapping) else found[0].to_dict()
    _method(original)
    config.quantization_config = {"quant_method": experts.NAME, "original": original}
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    return kind.from_pretrained(source, config=config, **keywords)
