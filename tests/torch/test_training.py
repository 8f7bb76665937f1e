"""A patched model among the things that people train it with."""

import copy
import inspect
import io

import pytest

import nkern as nk
from tests.support.language_models import assert_learns_the_same, batch, learned, seeded, transformers
from tests.support.torch_twins import torch

pytest.importorskip("nkern.torch")

from nkern.torch import families, patch, products

pytestmark = pytest.mark.on("cpu", "cuda")

either_loss = pytest.mark.parametrize("fused_loss", [False, True])


def both(theirs, fused_loss=True):
    ours = copy.deepcopy(theirs)
    patch(ours, fused_loss=fused_loss)
    return ours, theirs


def ops_run(function):
    with nk.profile() as profile:
        function()
    return {event.name for event in profile.events}


def test_what_is_replaced_and_that_other_models_stay_as_they_were(device):
    ours, other = seeded(), seeded().to(device)
    names = dict(vars(inspect.getmodule(type(other))))
    assert patch(ours) == {"loss": 1, "residual": 2, "rope": 2, "gated_mlp": 2, "rms_norm": 5}
    assert patch(ours, fused_loss=True) == {"fused_loss": 1}
    with pytest.warns(UserWarning, match="patch replaced nothing: LlamaForCausalLM is patched already"):
        assert patch(ours, fused_loss=True) == {}
    assert not ops_run(lambda: learned(other, device))
    assert vars(inspect.getmodule(type(other))) == names


@either_loss
def test_batches_are_weighed_by_their_counted_tokens(device, fused_loss):
    model, _ = both(seeded(vocab_size=2, pad_token_id=0).to(device).train(), fused_loss)
    torch.nn.init.zeros_(model.lm_head.weight)
    for length, want in [(2, 0.173287), (4, 0.519860)]:
        tokens = torch.ones((1, length), dtype=torch.long, device=device)
        assert model(tokens, labels=tokens, num_items_in_batch=4).loss.item() == pytest.approx(want, abs=1e-6)


@either_loss
def test_labels_that_are_shifted_already(device, fused_loss):
    shifted = batch(seed=1)["labels"].clamp(min=7).flatten()
    assert_learns_the_same(*both(seeded(), fused_loss), device, shift_labels=shifted, ignore_index=7)


def test_tied_embeddings_and_biases(device):
    theirs = seeded("granite", tie_word_embeddings=True, mlp_bias=True)
    theirs.lm_head.bias = torch.nn.Parameter(torch.randn(50))
    assert_learns_the_same(*both(theirs), device)


def test_only_a_training_call_with_labels_goes_without_logits(device):
    (ours, theirs), given = both(seeded().to(device)), batch(device)
    want = theirs(**given)
    torch.testing.assert_close(ours(**given).logits, want.logits)
    torch.testing.assert_close(ours.train()(given["input_ids"], given["attention_mask"]).logits, want.logits)
    (loss,) = ours(**given, use_cache=False, return_dict=False)
    torch.testing.assert_close(loss, want.loss)


def test_a_head_with_a_hook_is_still_called(device):
    ours, theirs = both(seeded())
    for model in (ours, theirs):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: 3 * logits)
    assert_learns_the_same(ours, theirs, device)


def test_a_users_own_loss_or_rotary_embedding_is_kept(device, monkeypatch):
    theirs = seeded()
    theirs.loss_function = lambda logits, **_: logits.square().mean()
    monkeypatch.setattr(inspect.getmodule(type(theirs)), "apply_rotary_pos_emb", lambda q, k, cos, sin: (2 * q, k))
    with pytest.warns(UserWarning, match="fused no loss: .*loss_function of its own.*apply_rotary_pos_emb replaced"):
        assert_learns_the_same(*both(theirs), device)
    ours, theirs = both(seeded())
    ours.loss_function = theirs.loss_function = lambda logits, **_: logits.square().mean()
    assert_learns_the_same(ours, theirs, device)


def test_less_is_kept_for_the_backward_pass(device):
    def kept(model):
        loss = model.train()(**batch(device)).loss
        found, nodes = {}, [loss.grad_fn]
        for node in nodes:
            nodes += [each for each, _ in node.next_functions if each and each not in nodes]
            saved = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
            tensors = filter(torch.is_tensor, [*saved, *getattr(node, "saved_tensors", ())])
            found |= {x.untyped_storage().data_ptr(): x for x in tensors if x.shape[-1:] == (24,) and x.numel() == 240}
        return len(found)

    assert list(map(kept, both(seeded(intermediate_size=24).to(device)))) == [2 * 2, 2 * 4]


@pytest.mark.on("cpu")
@pytest.mark.parametrize("are_faster", [False, True])
def test_an_mlp_takes_our_products_where_they_are_faster(device, monkeypatch, are_faster):
    monkeypatch.setattr(products, "_are_faster", lambda: are_faster)
    (ours, theirs), tokens = both(seeded(), fused_loss=False), torch.arange(3, 67).reshape(1, 64) % 50
    given = {"input_ids": tokens, "labels": tokens, "attention_mask": None}
    ran = ops_run(lambda: assert_learns_the_same(ours, theirs, device, **given))
    assert ("linear" in ran, "matmul" in ran) == (are_faster, are_faster)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    ours, theirs = both(seeded())
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with nk.profile() as profile, torch.autograd.set_multithreading_enabled(False):
        assert_learns_the_same(ours, theirs, device, use_cache=False)
    assert sum(event.name == "fused_add_rms_norm" for event in profile.events) == 2 * 2


@either_loss
def test_autocast(device, fused_loss):
    ours, theirs = both(seeded().to(device), fused_loss)
    want, narrow = learned(theirs, device), torch.autocast(torch.device(device).type, torch.bfloat16)
    got, plain = (learned(model, device, narrow(model.__call__)) for model in (ours, theirs))
    for name in want.keys() - {"loss"}:
        assert got[name].dtype == torch.float32
        assert (got[name] - want[name]).norm() < 1.5 * (plain[name] - want[name]).norm() < 0.1 * want[name].norm()
    assert abs(got["loss"] - want["loss"]) < 2**-8 * want["loss"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"target_modules": "all-linear"}, "linear_cross_entropy"),
        ({"target_modules": ["q_proj", "lm_head"], "lora_alpha": 3}, "linear_cross_entropy"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}, "linear_cross_entropy"),
        ({"target_modules": ["lm_head"], "use_dora": True}, "cross_entropy"),
    ],
    ids=str,
)
@pytest.mark.parametrize("first", ["patch", "peft"])
def test_lora(device, options, loss, first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))

    ours, theirs = map(adapted, both(seeded())) if first == "patch" else both(adapted(seeded()))
    assert loss in ops_run(lambda: assert_learns_the_same(ours, theirs, device))
    with ours.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(ours(**batch(device)).loss.cpu(), seeded()(**batch()).loss)


@pytest.mark.filterwarnings("ignore")
@either_loss
def test_trainer_with_gradient_accumulation(device, fused_loss, tmp_path):
    pytest.importorskip("accelerate")
    examples = [{name: x[0] for name, x in batch(seed=seed).items()} | {"unused": 0} for seed in range(8)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "logging_steps": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}

    def history(model):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        assert trainer.model_accepts_loss_kwargs
        trainer.train()
        steps = [each[name] for each in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]
        return [*steps, trainer.evaluate(examples)["eval_loss"]]

    ours, theirs = both(seeded(), fused_loss)
    assert history(ours) == pytest.approx(history(theirs), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "fused_loss", "backend"),
    [
        ("llama", True, "aot_eager"),
        pytest.param("glm4", False, "aot_eager", marks=pytest.mark.thorough),
        pytest.param("gemma2", True, "inductor", marks=pytest.mark.thorough),
    ],
)
def test_torch_compile(device, kind, fused_loss, backend):
    ours, theirs = both(seeded(kind), fused_loss)
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    ran = ops_run(lambda: assert_learns_the_same(ours, theirs, device, compiled, use_cache=False))
    assert {"rope", "fused_add_rms_norm", "linear_cross_entropy" if fused_loss else "cross_entropy"} <= ran


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, cache):
    prompt = {name: x.flip(1) for name, x in batch(device).items() if name != "labels"}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got, want = (each.generate(**prompt, **options, cache_implementation=cache) for each in both(seeded().to(device)))
    torch.testing.assert_close(got.logits, want.logits)


def test_a_copy_and_a_pickle_are_patched_and_a_saved_folder_is_not(device, tmp_path):
    (model, theirs), file = both(seeded()), io.BytesIO()
    torch.save(copy.deepcopy(model), file)
    assert (
        b"nkern.torch.families\nblank" in file.getvalue() and b"nkern.torch.losses\ncausal_lm_loss" in file.getvalue()
    )
    families.fused.cache_clear()  # As in a new process.
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert {"rope", "linear_cross_entropy"} <= ops_run(lambda: assert_learns_the_same(loaded, theirs, device))
    loaded.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]
    assert type(loaded.model.layers[0]).__name__ in loaded._no_split_modules


def test_hidden_states_and_attentions_are_still_recorded(device):
    ours, theirs = both(seeded(attn_implementation="eager").to(device).train())
    got, want = (model(**batch(device), output_hidden_states=True, output_attentions=True) for model in (ours, theirs))
    assert len(want.hidden_states) == 3 and len(want.attentions) == 2
    torch.testing.assert_close((got.hidden_states, got.attentions), (want.hidden_states, want.attentions))


def test_a_batch_of_gradients_and_a_second_derivative(device):
    def states(model):
        x = torch.randn(2, 5, 200, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        return model.model(inputs_embeds=x).last_hidden_state, x

    ours, theirs = both(seeded(attn_implementation="eager").to(device))
    grads = torch.randn(2, 2, 5, 200, device=device)
    got, want = (torch.autograd.grad(*states(model), grads, is_grads_batched=True) for model in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    y = ours.model.layers[0].mlp(grads.requires_grad_())
    with pytest.raises(RuntimeError, match="gated_mlp: nkern has no double backward"):
        torch.autograd.grad(y.sum(), grads, create_graph=True)
