"""Quantises a language model's weights to each format, and measures its size, its loss and its speed.

    pip install torch transformers
    python examples/quantized_smollm.py [--device cuda] [--model FOLDER] [--text FILE] [--formats int4 nf4]

It downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB) from the Hugging Face hub. The embeddings, which
are also the head, stay in bfloat16. The default text is from the language reference that comes with Python.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemmsmith as gs

# By name, the arguments of `gs.quantize`.
FORMATS = {
    **{name: {"format": name} for name in ("int8", "float8_e4m3fn", "float8_e5m2", "mxfp8", "int4")},
    "int4-32-zeros": {"format": "int4", "group": 32, "zero_point": True},
    **{name: {"format": name} for name in ("nf4", "nvfp4", "mxfp4")},
}


class QuantizedLinear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear, **how) -> None:
        super().__init__()
        self.transposed, self.bias = gs.quantize(layer.weight, **how).T, layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return gs.matmul(x, self.transposed, bias=self.bias)


@torch.no_grad()
def log_probabilities(model, tokens: torch.Tensor) -> torch.Tensor:
    """Of each next token."""
    return model(tokens[None, :-1]).logits[0].float().log_softmax(-1)


def milliseconds_per_token(model, tokens: torch.Tensor) -> float:
    """Of greedy generation from one token, after a first run that compiles."""
    for count in (2, 8):
        start = time.perf_counter()
        model.generate(tokens[None, :1], min_new_tokens=count, max_new_tokens=count, do_sample=False).tolist()
    return 1000 * (time.perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(description="Quantises a language model's weights to each format.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a file to measure the loss on")
    parser.add_argument("--tokens", type=int, default=512, help="how much of the text is read")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()

    text = options.text.read_text() if options.text else " ".join(topics["objects"].split())
    tokens = AutoTokenizer.from_pretrained(options.model)(text).input_ids[: options.tokens]
    if len(tokens) < 2:
        parser.error("the text needs at least two tokens")
    tokens = torch.tensor(tokens, device=options.device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(options.device)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings()
    }
    exact = log_probabilities(model, tokens)

    def report(name: str, size: int, found: torch.Tensor) -> None:
        loss = torch.nn.functional.nll_loss(found, tokens[1:])
        divergence = torch.nn.functional.kl_div(found, exact, log_target=True, reduction="batchmean")
        speed = milliseconds_per_token(model, tokens)
        print(f"{name:15}{size / 1e6:10.1f}{loss:8.3f}{divergence:12.4f}{speed:10.1f}", flush=True)

    print(f"{'format':15}{'layers, MB':>10}{'loss':>8}{'divergence':>12}{'ms/token':>10}")
    report("bfloat16", sum(layer.weight.nbytes for layer in layers.values()), exact)
    for name in options.formats:
        quantized = {place: QuantizedLinear(layer, **FORMATS[name]) for place, layer in layers.items()}
        for place, layer in quantized.items():
            model.set_submodule(place, layer)
        report(name, sum(x.transposed.nbytes for x in quantized.values()), log_probabilities(model, tokens))


if __name__ == "__main__":
    main()
