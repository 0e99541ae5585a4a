import json
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def run(monkeypatch, capsys):
    def lines(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return lines


def percentages(lines):
    return [float(line.split()[-1].rstrip("%")) for line in lines[1:]]


@pytest.mark.parametrize("device", DEVICES)
def test_the_gated_layer_is_within_two_roundings(run, device):
    (line,) = run("gated_mlp.py", "--device", device, "--tokens", 16)
    assert 0 < float(line.split()[-1]) < 2**-8


def write_checkpoint(path):
    shapes = {
        "wte.weight": (32, 128),
        "wpe.weight": (32, 128),
        "h.0.ln_2.weight": (128,),
        "h.0.ln_2.bias": (128,),
    }
    for layer, shape in (("c_fc", (128, 256)), ("c_proj", (256, 128))):
        shapes |= {f"h.0.mlp.{layer}.weight": shape, f"h.0.mlp.{layer}.bias": shape[1:]}
    rng, contents, data = np.random.default_rng(0), {}, b""
    for name, shape in shapes.items():
        tensor = rng.standard_normal(shape, np.float32).tobytes()
        contents[name] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(tensor)],
        }
        data += tensor
    table = json.dumps(contents).encode()
    path.write_bytes(len(table).to_bytes(8, "little") + table + data)
    return path


@pytest.mark.parametrize("device", DEVICES)
def test_quantising_normal_weights_loses_what_their_bits_say(run, device, tmp_path):
    errors = percentages(
        run("quantized_gpt2.py", "--device", device, "--weights", write_checkpoint(tmp_path / "w"))
    )
    assert all(0.5 < error < 4 for error in errors[:3])
    assert all(4 < error < 7 for error in errors[3:])


@pytest.mark.parametrize("device", DEVICES)
def test_a_language_model_strays_further_with_fewer_bits(run, device, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, initializer_range=0.2, pad_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    options = "--device", device, "--model", tmp_path, "--tokens", 64, "--formats", "int8", "nf4"
    rows = [line.split() for line in run("quantized_smollm.py", *options)[1:]]
    assert [row[0] for row in rows] == ["bfloat16", "int8", "nf4"]
    exact, eight, four = (float(row[3]) for row in rows)
    assert exact == 0 < eight < four / 10 < 0.1


@pytest.mark.skipif(not os.environ.get("GEMMSMITH_TEST_DOWNLOADS"), reason="set GEMMSMITH_TEST_DOWNLOADS=1")
def test_the_errors_on_gpt2_are_those_in_the_docs(run):
    rows = re.findall(r"([\d.]+)% \| ([\d.]+)%", (EXAMPLES.parent / "docs" / "quantized.md").read_text())
    documented = [float(figure) for column in zip(*rows, strict=True) for figure in column]
    assert percentages(run("quantized_gpt2.py")) == pytest.approx(documented, abs=0.02)
