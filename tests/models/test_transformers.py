"""`accelerate` on Transformers' models, and beside peft, Accelerate, the Trainer and FSDP2."""

import copy
import inspect
import os
import pickle
import random
import subprocess
import sys

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import gemmsmith as gs  # noqa: E402
from gemmsmith.torch import Linear, accelerate, report, restore  # noqa: E402
from support.language_models import TOKENS, assert_close, gradients, tiny  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("routes_everything"),
    # The compiler looks at every input's.
    pytest.mark.filterwarnings("ignore:The .grad attribute"),
]


def pair(family="Llama", options=None, **changes):
    plain = tiny(family, **changes)
    return plain, accelerate(
        copy.deepcopy(plain), **{"batch_invariant": "Mo" in family or "Mix" in family} | (options or {})
    )


def fusions(model, **keywords):
    text = str(report(model, **{"input_ids": TOKENS, "labels": TOKENS} | keywords))
    return {name for name in ("MLP", "experts", "loss") if f"fused {name}" in text}


def left_to_pytorch(model):
    """But for attention, which some versions make of plain products, and rotary angles."""
    rows = report(model, TOKENS).rows
    return [x for x in rows if not (x.is_routed or x.layer.endswith(("self_attn", "rotary_emb")))]


def assert_same_step(plain, fast, loss=lambda output: output.loss, **keywords):
    outputs = [model(**{"input_ids": TOKENS, "labels": TOKENS} | keywords) for model in (plain, fast)]
    for output in outputs:
        loss(output).backward()
    assert_close(*({"loss": x.loss, "logits": x.logits.clone()} for x in outputs[::-1]))
    assert_close(gradients(fast), gradients(plain))


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        *(
            (name, {"MLP", "loss"})
            for name in ("Llama", "Qwen2", "Qwen3", "Mistral", "Gemma", "Gemma2", "Gemma3")
        ),
        ("Mixtral", {"experts", "loss"}),
        ("Qwen3Moe", {"experts", "loss"}),
        ("Qwen2Moe", {"MLP", "experts", "loss"}),
        ("GPT2LMHeadModel", {"loss"}),
        ("BertForMaskedLM", set()),
    ],
)
def test_each_family_trains_alike(family, fused):
    plain, fast = pair(family)
    assert fusions(pickle.loads(pickle.dumps(fast))) == fused
    assert_same_step(plain, fast)
    assert fusions(fast) == fused and not left_to_pytorch(fast)
    assert [type(x) for x in fast.modules()] == [type(x) for x in plain.modules()]
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert not fusions(accelerate(fast, fuse=False))
    assert report(restore(fast), TOKENS).routed == 0
    assert all(x.config is fast.config for x in fast.modules() if "config" in vars(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_where_nothing_is_routed_the_bits_stay(dtype, monkeypatch):
    monkeypatch.undo()
    plain = tiny("Qwen3").to(dtype)
    plain.model.norm.weight.data.normal_()
    fast = accelerate(copy.deepcopy(plain))
    assert report(fast, TOKENS).routed == 0 and torch.equal(fast(TOKENS).logits, plain(TOKENS).logits)


def test_a_model_that_shares_the_config_is_not_accelerated():
    fast = pair("Qwen3Moe")[1]
    with gs.batch_invariant():
        assert report(type(fast)(fast.config), TOKENS).routed == 0


def test_modules_that_make_no_product_are_not_touched():
    layer = pair()[1].model.layers[0]
    assert not any("forward" in vars(x) for x in (layer, layer.self_attn, layer.mlp.act_fn))


def test_eager_attention_is_routed_but_for_single_tokens():
    def is_routed(tokens):
        return {x.is_routed for x in report(fast, tokens).rows if x.layer.endswith("self_attn")}

    fast = pair(attn_implementation="eager")[1]
    assert (is_routed(TOKENS[:, :1]), is_routed(TOKENS)) == ({False}, {True})
    with gs.batch_invariant():
        assert True in is_routed(TOKENS[:, :1])


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
def test_generation_gives_the_same_tokens(family):
    assert torch.equal(*(x.generate(TOKENS, max_new_tokens=3, do_sample=False) for x in pair(family)))


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": torch.tensor(5)},
        {"labels": TOKENS.where(TOKENS > 9, -100), "num_items_in_batch": 3},
        {"shift_labels": TOKENS.flip(1).contiguous(), "ignore_index": 5},
        {"labels": TOKENS[:, -3:], "logits_to_keep": 3},
    ],
)
def test_the_loss_takes_transformers_keywords(keywords):
    plain, fast = pair()
    assert_same_step(plain, fast, **keywords)
    assert "loss" in fusions(fast, **keywords)


def test_logits_cost_nothing_until_they_are_read():
    plain, fast = pair("Gemma2")
    expected = plain(TOKENS, labels=TOKENS).logits
    loss, logits = fast(TOKENS, labels=TOKENS, return_dict=False)[:2]
    assert (logits.shape, logits.dtype, logits.requires_grad) == (expected.shape, expected.dtype, True)
    wide = logits.float().clone().to(logits.device)
    assert not (logits.is_read or wide.is_read)
    loss.backward()
    torch.optim.SGD(fast.parameters(), lr=1).step()
    with torch.inference_mode():
        assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    logits[..., 0] = 0
    logits *= 2
    assert_close(logits[..., 1:], 2 * expected[..., 1:])
    assert_close(pickle.loads(pickle.dumps(wide.detach())), expected)
    assert wide.detach().numpy().shape == expected.shape and logits.requires_grad and not logits[..., 0].any()


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("how", ["hook", "retain_grad", "grad", "inputs"])
def test_the_logits_have_the_gradient_of_the_loss(how, is_read):
    def step(model):
        output, seen = model(TOKENS, labels=(labels := TOKENS.clone()), num_items_in_batch=5), []
        # A loader may reuse its buffer.
        labels.zero_()
        loss, logits = output.loss + (output.logits.square().mean() if is_read else 0), output.logits.float()
        if how == "grad":
            return torch.autograd.grad(loss, logits)
        if how == "inputs":
            loss.backward(inputs=[logits])
            return logits.grad
        if how == "hook":
            logits.register_hook(lambda x: seen.append(x) or 2 * x)
        else:
            logits.retain_grad()
        loss.backward()
        return seen or logits.grad, gradients(model)

    plain, fast = pair("Gemma2")
    assert_close(step(fast), step(plain))


def test_a_loss_does_not_keep_unread_logits_or_their_copy_of_the_head():
    fast = pair()[1]
    output = fast(TOKENS, labels=TOKENS)
    loss, recipe = output.loss, output.logits._needs.compute
    del output
    assert recipe() is None
    loss.backward()


def test_an_autograd_function_sees_logits_that_were_changed_in_place():
    def step(model):
        logits = model(TOKENS, labels=TOKENS).logits
        logits.div_(2)
        logits[..., 0] = 0
        logits[0].div_(2)
        torch.utils.checkpoint.checkpoint(torch.square, logits, use_reentrant=True).mean().backward()
        return gradients(model)

    assert_close(*map(step, pair()))


def test_compiled_code_takes_the_logits():
    torch.compiler.reset()
    penalty = torch.compile(lambda x: x.square().mean(), backend="eager")
    assert_same_step(*pair(), loss=lambda x: x.loss + penalty(x.logits))


def test_a_gradient_flows_through_the_logits():
    assert_same_step(*pair("Gemma2"), loss=lambda x: x.loss + x.logits.float().square().mean())


def test_another_loss_function_is_respected():
    plain, fast = pair()
    fast.loss_function = torch.compile(fast.loss_function, backend="eager")
    assert "loss" in fusions(fast)
    plain.loss_function = fast.loss_function = lambda logits, **_: logits.square().mean()
    assert_same_step(plain, fast)
    assert fusions(fast) == {"MLP"}


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj", "model.layers.0.mlp.act_fn", "lm_head"])
def test_a_hook_stops_fusion_while_it_is_there(name):
    models = pair("Gemma2")
    hooks = [x.get_submodule(name).register_forward_hook(lambda _, __, output: 2 * output) for x in models]
    assert_same_step(*models)
    assert fusions(models[1]) == {"MLP" if name == "lm_head" else "loss"}
    hooks[1].remove()
    assert fusions(models[1]) == {"MLP", "loss"}


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_gradient_checkpointing(family, is_reentrant):
    plain, fast = pair(family, output_router_logits=False)
    fast.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same_step(plain, fast, use_cache=False)


def test_compiled_layers_share_a_graph_with_a_fused_mlp():
    (plain, fast), graphs = pair(num_hidden_layers=3), []
    torch.compiler.reset()
    how = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    for layer in fast.model.layers:
        layer.compile(**how)
    assert_same_step(plain, fast, use_cache=False)
    assert len(graphs) == 1 and "gated_mlp" in graphs[0].code and fusions(fast) == {"MLP", "loss"}


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
def test_a_whole_model_compiles(family):
    plain, fast = pair(family)
    torch.compiler.reset()
    fast.compile(backend="eager", fullgraph=True)
    assert_same_step(plain, fast, use_cache=False)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_random_models_options_and_hooks_train_alike(seed):
    draw = random.Random(seed)
    family = draw.choice(["Llama", "Qwen3", "Gemma2", "Qwen2Moe", "GPT2LMHeadModel"])
    options = {name: draw.random() < 0.7 for name in ("fuse", "batch_invariant")}
    changes = {
        "tie_word_embeddings": draw.random() < 0.5,
        "attn_implementation": draw.choice(["eager", None]),
    }
    if family == "Llama":
        changes |= {"mlp_bias": draw.random() < 0.3, "hidden_act": draw.choice(["gelu", "relu", "mish"])}
    plain, fast = pair(family, options | {"precision": draw.choice([None, "native"])}, **changes)
    fast = draw.choice([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(fast)
    hooked = draw.choice([name for name, x in plain.named_modules() if isinstance(x, torch.nn.Linear)])
    frozen = [name for name, _ in plain.named_parameters() if draw.random() < 0.3]
    for model in (plain, fast):
        model.get_submodule(hooked).register_forward_pre_hook(lambda _, inputs: inputs[0] / 2)
        for name in frozen[1:]:
            model.get_parameter(name).requires_grad_(False)
    tokens = TOKENS[: draw.randint(1, 2), : draw.randint(2, 7)].contiguous()
    assert_same_step(plain, fast, input_ids=tokens, labels=tokens)


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_adapters_train_and_merge(order):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
        )

    plain = adapted(tiny("Llama"))
    fast = adapted(accelerate(tiny("Llama"))) if order == "before" else accelerate(adapted(tiny("Llama")))
    assert_same_step(plain, fast)
    assert fusions(fast) == {"loss"}
    merged = fast.merge_and_unload()
    assert_close(merged(TOKENS).logits, plain(TOKENS).logits)
    assert fusions(merged) == {"MLP", "loss"}


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_trains_on_quantised_weights(order):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(accelerate(tiny("Llama"), "nf4" if order == "before" else None), config)
    accelerate(model, "nf4")(TOKENS, labels=TOKENS).loss.backward()
    trained = [x for x in model.parameters() if x.requires_grad]
    assert len(trained) == 2 and all(x.grad.any() for x in trained)
    assert sum(type(x) is Linear for x in model.modules()) == 7
    with pytest.raises(gs.ArgumentError, match="cannot be changed"):
        model.merge_and_unload()


@pytest.mark.parametrize("order", ["before", "after"])
def test_offloaded_weights_are_loaded_for_each_layer(order):
    offload = pytest.importorskip("accelerate").cpu_offload
    plain, fast = pair()
    fast = offload(fast, "cpu") if order == "before" else accelerate(offload(restore(fast), "cpu"))
    assert_close(fast(TOKENS, labels=TOKENS).loss, plain(TOKENS, labels=TOKENS).loss)
    assert fast.lm_head.weight.is_meta and not left_to_pytorch(fast)
    assert_close(restore(fast)(TOKENS).logits, plain(TOKENS).logits)
    assert report(fast, TOKENS).routed == 0


@pytest.mark.parametrize("is_mixed", [False, True])
def test_the_trainer_trains_evaluates_and_saves(is_mixed, tmp_path):
    pytest.importorskip("accelerate")
    data, found = [{"input_ids": row, "labels": row} for row in TOKENS], []
    how = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "optim": "sgd"}
    how |= {"learning_rate": 0.05, "use_cpu": True, "bf16": is_mixed, "report_to": [], "disable_tqdm": True}
    for model in pair():
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **how), train_dataset=data
        )
        found.append([trainer.train().training_loss, torch.tensor(trainer.predict(data).predictions)])
    tolerance = 0.1 if is_mixed else 1e-4
    torch.testing.assert_close(*found, rtol=0, atol=tolerance)
    assert fusions(model) == {"MLP", "loss"} and not model(TOKENS, labels=TOKENS).logits.is_read
    saved = type(model).from_pretrained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_fsdp2_on_two_processes(tmp_path):
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "support.sharded_training", str(tmp_path / "meeting")]
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=280
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("Qwen3Moe") == 2


@pytest.mark.parametrize("family", ["Llama", "Qwen2Moe", "GptOss", "GPT2LMHeadModel"])
def test_a_quantised_model_equals_one_with_the_rounded_weights(family):
    plain = tiny(family)
    fast = accelerate(copy.deepcopy(plain), quantize="int4")
    lost = dict(plain.named_parameters()).keys() - dict(fast.named_parameters()).keys()
    assert lost and all(
        name.endswith(("_proj", "proj.weight", "c_fc.weight", "c_attn.weight")) for name in lost
    )
    for name in lost:
        weight = plain.get_parameter(name).data
        weight = (
            weight.mT if family == "GPT2LMHeadModel" or (family, weight.ndim) == ("GptOss", 3) else weight
        )
        weight.copy_(gs.quantize(weight.contiguous(), "int4").dequantize())
    for model in (fast, restore(copy.deepcopy(fast))):
        assert_close(model(TOKENS).logits, plain(TOKENS).logits)


def test_float8_spares_the_head_and_the_routers():
    plain, fast = pair("Qwen2Moe", {"precision": "float8", "batch_invariant": False})
    rows = report(fast, TOKENS, labels=TOKENS).rows
    spared = {row.layer.rpartition(".")[2] for row in rows if "float8" not in row.reason}
    assert {"lm_head", "gate", "shared_expert_gate"} <= spared and not {
        "q_proj",
        "up_proj",
        "experts",
    } & spared
    assert 1e-4 < abs(fast(TOKENS, labels=TOKENS).loss - plain(TOKENS, labels=TOKENS).loss) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "is_mixed"), [("Llama", False), ("Llama", True), ("Qwen3Moe", False)])
def test_on_a_card_bfloat16_training_is_as_accurate_as_pytorchs(family, is_mixed):
    # With every expert chosen, rounding cannot change the choice.
    exact = (
        tiny(family, hidden_size=256, initializer_range=0.05, num_experts_per_tok=3).bfloat16().float().cuda()
    )
    plain = copy.deepcopy(exact).to(torch.float32 if is_mixed else torch.bfloat16)
    models, tokens = (exact, plain, accelerate(copy.deepcopy(plain))), TOKENS.repeat(2, 8).cuda()
    for model in models:
        with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed and model is not exact):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
    truth, theirs, ours = (torch.cat([x.grad.flatten() for x in model.parameters()]) for model in models)
    assert (ours - truth).norm() < 1.25 * (theirs - truth).norm()
    assert len(fusions(models[2], input_ids=tokens, labels=tokens)) == 2


@pytest.mark.skipif(not os.environ.get("GEMMSMITH_TEST_DOWNLOADS"), reason="set GEMMSMITH_TEST_DOWNLOADS=1")
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_give_the_same_loss_and_logits(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    expected = model(**tokens, labels=tokens.input_ids)
    found = accelerate(model)(**tokens, labels=tokens.input_ids)
    torch.testing.assert_close(found[:2], expected[:2], rtol=1e-5, atol=2e-4)
    assert "loss" in fusions(model)
