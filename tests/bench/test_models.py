"""The `models` group, on tiny models on the CPU."""

import copy

import pytest

torch = pytest.importorskip("torch")

from gemmsmith.bench.rows import language_models, layers, models, networks  # noqa: E402
from gemmsmith.torch import accelerate  # noqa: E402

TINY = networks.Sizes(vocabulary=37, width=16, layers=1, heads=2, positions=8)
TOKENS = torch.arange(16).reshape(2, 8)


@pytest.mark.parametrize(
    ("is_causal", "step"), [(True, models.training_step), (False, models.inference_step)]
)
def test_a_model_is_checked_and_then_timed(is_causal, step):
    model, _ = networks.build(TINY, is_causal=is_causal)
    found = models.compare(model, TOKENS, step, 1e-4, seconds=0)
    assert found.error is None and found.seconds > 0 and found.peers.keys() == {"PyTorch"}
    assert "differs" in models.compare(model, TOKENS, step, -1, seconds=0).error


@pytest.mark.parametrize("row", ["training", "experts", "generation", "decoding"])
def test_a_language_model_is_checked_and_then_timed(row, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(language_models, "NEW_TOKENS", 2)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 37, "intermediate_size": 32, "num_experts": 8, "moe_intermediate_size": 16}
    llama, qwen = language_models.LLAMA_8B | sizes, language_models.QWEN_30B | sizes
    steps = {
        "training": lambda: language_models.training(llama, (1, 4)),
        "experts": lambda: language_models.training(qwen, (1, 4), batch_invariant=True),
        "generation": lambda: language_models.generation(llama),
        "decoding": lambda: language_models.decoding(llama, is_compiled=False),
    }[row]()
    found = models.compare_steps(steps, 2e-2, seconds=0)
    assert found.error is None and found.seconds > 0 and found.peers.keys() == {"PyTorch"}


@pytest.mark.parametrize(
    ("ours", "plain", "arguments"),
    [
        (layers.gated_mlp, layers.plain_mlp, lambda: layers.mlp_arguments(4, 8, 16)),
        (layers.linear_cross_entropy, layers.plain_loss, lambda: layers.loss_arguments(4, 8, 6)),
        (layers.moe, layers.plain_moe, lambda: layers.moe_arguments(24, 32, 16, 4, 2)),
    ],
)
def test_a_layer_is_checked_and_then_timed(ours, plain, arguments):
    torch.manual_seed(0)
    found = layers.compare_layers({"ours": ours, "PyTorch": plain}, arguments(), 2e-2, seconds=0)
    assert found.error is None and found.seconds > 0 and found.peers.keys() == {"PyTorch"}
    wrong = {"ours": lambda *arrays: ours(*arrays) * 1.05, "PyTorch": plain}
    assert "differs" in layers.compare_layers(wrong, arguments(), 2e-2, seconds=0).error


def test_fifty_steps_of_training_track_pytorch(routes_everything):
    torch.manual_seed(0)
    model = networks.Transformer(TINY, is_causal=True)
    steps = [models.training_step(each, TOKENS) for each in (accelerate(copy.deepcopy(model)), model)]
    ours, theirs = (torch.stack([step() for _ in range(50)]) for step in steps)
    assert ours[-1] < ours[0] - 0.05
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert networks.Transformer(TINY, is_causal=False)(TOKENS).shape == (2, 8, 16)
