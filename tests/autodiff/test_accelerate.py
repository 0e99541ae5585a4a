"""`gemmsmith.torch.accelerate`, on plain modules and on Hugging Face's."""

import copy
import inspect
import io
import os
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import gemmsmith as gs  # noqa: E402
from gemmsmith.api import accelerate as routing  # noqa: E402
from gemmsmith.torch import accelerate  # noqa: E402
from support.processors import emulating  # noqa: E402


@pytest.fixture
def routed(routes_everything):
    """Counts the products that reach gemmsmith."""
    with mock.patch.object(routing, "matmul", wraps=routing.matmul) as spy:
        yield spy


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        w, y = self.layer.weight, self.layer(x)
        y = torch.baddbmm(y, y @ y.mT, torch.matmul(x, w), beta=2, alpha=0.5).bmm(w.expand(2, 4, 4))
        return torch.addmm(self.layer.bias, y[0].mm(w), w)


def assert_same_training_step(plain, fast, loss):
    losses = [loss(model) for model in (plain, fast)]
    for value in losses:
        value.backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*({n: p.grad for n, p in m.named_parameters()} for m in (plain, fast)))
    torch.testing.assert_close(plain.state_dict(), fast.state_dict(), rtol=0, atol=0)


def test_every_kind_of_product_is_routed_and_only_inside_the_model(routed):
    plain, x = Mixer().double(), torch.randn(2, 3, 4, dtype=torch.float64)
    fast = copy.deepcopy(plain)
    assert accelerate(accelerate(fast)) is fast and type(fast) is Mixer
    assert_same_training_step(plain, fast, lambda model: model(x).sum())
    assert routed.call_count == 7
    assert list(inspect.signature(fast.forward).parameters) == ["x"]


def test_after_one_call_only_modules_that_multiply_are_watched(routed):
    watched = []

    class Lookout(torch.nn.Module):
        def forward(self, x):
            watched.append(torch.overrides.has_torch_function((x,)))
            return x

    fast = accelerate(torch.nn.Sequential(Mixer(), Lookout(), torch.nn.Linear(4, 4)))
    for _ in range(3):
        fast(torch.ones(2, 3, 4))
    assert watched == [True, False, False] and routed.call_count == 3 * 8


@pytest.mark.gpu
def test_on_a_card_aligned_16_bit_products_stay_with_pytorch(routed):
    plain = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 37)).to("cuda", torch.bfloat16)
    x = torch.ones(8, 64, dtype=torch.bfloat16, device="cuda")
    torch.testing.assert_close(accelerate(copy.deepcopy(plain))(x), plain(x), rtol=2e-2, atol=2e-2)
    assert routed.call_count == 1


@pytest.mark.parametrize(
    ("processor", "dtype", "rows", "side", "is_routed"),
    [
        ("haswell", "bfloat16", 64, 256, True),
        ("haswell", "bfloat16", 4, 64, False),
        ("haswell", "bfloat16", 1, 1024, False),
        ("znver4", "bfloat16", 64, 256, False),
        ("znver4", "float16", 64, 256, True),
        ("znver4", "float32", 8, 2048, True),
        ("znver4", "float32", 1, 2048, False),
        ("neoverse-n1", "float16", 64, 256, False),
    ],
)
def test_on_the_cpu_pytorch_keeps_what_we_would_make_slower(processor, dtype, rows, side, is_routed):
    pytest.importorskip("llvmlite")
    layer = accelerate(torch.nn.utils.skip_init(torch.nn.Linear, side, side, dtype=getattr(torch, dtype)))
    x = torch.zeros(rows, side, dtype=layer.weight.dtype)
    with emulating(processor), torch.no_grad(), mock.patch.object(routing, "matmul") as ours:
        layer(x)
        assert ours.call_count == is_routed
        with gs.batch_invariant():
            layer(x)
        assert ours.call_count == is_routed + 1


@pytest.mark.parametrize("side", [8, 256])
def test_a_compiled_model_makes_the_same_choice(side):
    pytest.importorskip("llvmlite")
    graphs, layer = [], accelerate(torch.nn.Linear(side, side, dtype=torch.bfloat16))
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.compiler.reset()
    with emulating("haswell"), torch.no_grad():
        compiled(torch.ones(64, side, dtype=torch.bfloat16))
    assert ("gemmsmith" in graphs[0].code) == (side == 256)


def test_copies_use_their_own_weights(routed):
    fast, file, x = accelerate(torch.nn.Linear(2, 2, bias=False)), io.BytesIO(), torch.ones(2)
    torch.save(fast, file)
    file.seek(0)
    for other in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
        other.weight.data.fill_(3)
        assert other(x).tolist() == [6, 6] != fast(x).tolist()
    assert routed.call_count == 4


def test_weights_that_start_at_an_odd_byte_are_moved(routed):
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(2, 2).fill_(3)
    assert accelerate(layer)(torch.ones(2)).tolist() == [6, 6] and routed.call_count == 1


def test_bad_calls_keep_pytorchs_errors_and_end_the_routing(routed):
    fast = accelerate(torch.nn.Linear(2, 2))
    for x in (torch.ones(3), torch.ones(2, dtype=torch.float64)):
        with pytest.raises(RuntimeError):
            fast(x)
    torch.eye(2) @ torch.eye(2)
    assert routed.call_count == 0
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        accelerate(print)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_trace_gets_the_plain_model_and_leaves_ours_routed(routed):
    fast, x = accelerate(torch.nn.Linear(2, 2)), torch.ones(2)
    torch.testing.assert_close(torch.jit.trace(fast, x, check_trace=False)(2 * x), fast(2 * x))
    assert routed.call_count == 1


def test_autocast_checkpointing_and_compiling(routes_everything):
    fast, x = accelerate(Mixer()), torch.randn(2, 3, 4, requires_grad=True)
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16
    expected = torch.autograd.grad(fast(x).sum(), x)
    again = torch.utils.checkpoint.checkpoint(fast, x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(again.sum(), x), expected)
    graphs = []
    compiled = torch.compile(
        fast, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x), expected)
    assert graphs[0].count("torch.ops.gemmsmith.product") == 7


@pytest.mark.parametrize(("name", "products"), [("GPT2LMHeadModel", 5), ("BertForMaskedLM", 8)])
def test_hugging_face_models_train_alike(name, products, routed):
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 37}
    plain = kind(kind.config_class(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    fast, tokens = accelerate(copy.deepcopy(plain)), torch.arange(14).reshape(2, 7)
    assert_same_training_step(plain, fast, lambda model: model(tokens, labels=tokens).loss)
    assert routed.call_count == products
    assert fast.get_output_embeddings().weight is fast.get_input_embeddings().weight


@pytest.mark.skipif(not os.environ.get("GEMMSMITH_TEST_DOWNLOADS"), reason="set GEMMSMITH_TEST_DOWNLOADS=1")
def test_gpt2_gives_the_same_logits_with_its_real_weights(routed):
    transformers, name = pytest.importorskip("transformers"), "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    with torch.no_grad():
        expected = model(**prompt).logits
        torch.testing.assert_close(accelerate(model)(**prompt).logits, expected, rtol=1e-5, atol=1e-4)
    assert routed.call_count == 49
