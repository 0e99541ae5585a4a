"""Trains a small language model twice from the same start, in bfloat16 and in float8.

    python examples/float8_training.py [--device cuda] [--steps 200] [--width 2048] [--batch 8192]

The model predicts each byte of Python's language reference from the 16 before it. Its weights and its
optimiser are float32. The only difference is one `gs.precision` block: there is no loss scale to tune.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import gemmsmith as gs

CONTEXT, BYTES, WINDOW = 16, 256, 20


def weights(outputs, inputs):
    return nn.Parameter(torch.randn(outputs, inputs) * inputs**-0.5)


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width // CONTEXT)
        self.mix, self.head = weights(width, width), weights(BYTES, width)
        self.gate, self.up = weights(3 * width, width), weights(3 * width, width)
        self.down = weights(width, 3 * width)

    def forward(self, contexts, labels):
        x = gs.matmul(self.embedding(contexts).flatten(1), self.mix.T)
        x = x + gs.gated_mlp(functional.rms_norm(x, x.shape[1:]), self.gate, self.up, self.down)
        return gs.linear_cross_entropy(functional.rms_norm(x, x.shape[1:]), self.head, labels)


def train(precision, options):
    """The loss at each step, and the median of the steps' seconds, which leaves out compiling."""
    torch.manual_seed(0)
    device, text = options.device, "".join(topics.values()).encode()
    samples = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device).unfold(0, CONTEXT + 1, 1)
    with torch.device(device):
        model, batches = Model(options.width), torch.randint(len(samples), (options.steps, options.batch))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.5 / options.width, fused=True)
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        chosen = samples[batch].long()
        with gs.precision(precision), torch.autocast(device, torch.bfloat16):
            loss = model(chosen[:, :-1], chosen[:, -1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return torch.tensor(losses), statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares training in float8 with bfloat16.")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument(
        "--steps", type=int, default=200, choices=range(WINDOW, 10**6, WINDOW), metavar="STEPS"
    )
    parser.add_argument("--width", type=int, help="a multiple of 16; 32 on the CPU and 2048 on a GPU")
    parser.add_argument("--batch", type=int, help="64 on the CPU and 8192 on a GPU")
    options = parser.parse_args()
    options.width = options.width or (32 if options.device == "cpu" else 2048)
    options.batch = options.batch or (64 if options.device == "cpu" else 8192)

    (wide, wide_seconds), (narrow, narrow_seconds) = (train(mode, options) for mode in ("full", "float8"))
    print("    steps  bfloat16  float8")
    for start in range(0, options.steps, WINDOW):
        means = (losses[start : start + WINDOW].mean() for losses in (wide, narrow))
        print("{:4}-{:<4} {:9.4f} {:7.4f}".format(start + 1, start + WINDOW, *means))
    print(f"ms a step {1000 * wide_seconds:9.2f} {1000 * narrow_seconds:7.2f}")


if __name__ == "__main__":
    main()
