"""Attention under autograd and torch.compile, and as transformers' "nkern"."""

import copy

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support import children
from tests.support.autograd import compiled, tensor
from tests.support.checking import assert_close, noise
from tests.support.language_models import seeded
from tests.support.torch_twins import torch

pytest.importorskip("nkern.torch")

pytestmark = pytest.mark.on("cpu", "cuda")


def heads(*rows):
    return [noise((*rows, count, 64), seed=seed) / 2 for seed, count in enumerate((4, 2, 2, 4))]


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_packed_gradients_follow_new_sequences(device, wrap):
    *arrays, grad = heads(30)
    seqs = nk.Sequences([10, 20])
    attend = wrap(lambda *leaves: nk.attention(*leaves, causal=True, seqs=seqs))
    for lengths in [10, 20], [29, 1]:
        seqs.update(lengths)
        q, k, v = (tensor(x, device) for x in arrays)
        found = torch.autograd.grad(attend(q.detach(), k, v), (k, v), tensor(grad, device).detach())
        results = reference.attention(*arrays, causal=True, seqs=seqs, return_lse=True)
        for got, want in zip(found, reference.attention_bwd(grad, *arrays, *results, causal=True, seqs=seqs)[1:]):
            assert_close(got, want)


def test_sequences_that_change_before_the_backward_pass_are_an_error(device):
    seqs = nk.Sequences([10, 20])
    y = nk.attention(*(tensor(x, device) for x in heads(30)[:3]), seqs=seqs)
    seqs.update([20, 10])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_lse_alone_has_gradients(device):
    q, k, v, _ = heads(1, 20)
    leaves = [tensor(x, device) for x in (q, k, v)]
    nk.attention(*leaves, return_lse=True)[1].sum().backward()
    y, lse = reference.attention(q, k, v, return_lse=True)
    for leaf, want in zip(leaves, reference.attention_bwd(0 * y, q, k, v, y, lse, grad_lse=np.ones_like(lse))):
        assert_close(leaf.grad, want)


def test_a_mask_that_wants_a_gradient_is_refused(device):
    with pytest.raises(RuntimeError, match="attention: mask requires grad"):
        nk.attention(*(tensor(x, device) for x in heads(1, 3)[:3]), mask=tensor(noise(3), device))


@pytest.mark.parametrize("seqs", [None, nk.Sequences([1, 3], [1, 0])], ids=["dense", "packed"])
def test_decoding_compiles_whole(device, seqs):
    q, k, v, _ = heads(4) if seqs else heads(2, 2)
    host = [*np.zeros((2, 4, 4, 2, 64), np.float32), np.arange(4).reshape(2, 2), np.zeros(2, int)]
    given = [torch.tensor(x, device=device) for x in (q, k, v, *host)]

    @compiled
    def step(q, k, v, *cache):
        nk.append_kv(k, v, *cache, seqs=seqs)
        return nk.paged_attention(q, *cache, seqs=seqs)

    for _ in range(2):
        host[0], host[1], host[3] = reference.append_kv(k, v, *host, seqs=seqs)
        assert_close(step(*given), reference.paged_attention(q, *host, seqs=seqs))
    assert given[-1].tolist() == host[3].tolist()


MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3},
    "gpt_oss": {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {"attention_chunk_size": 7, "intermediate_size_mlp": 64, "num_local_experts": 2},
}


def pair(kind, device, **changes):
    """On nkern, and on transformers' own eager attention. Larger weights make the attention uneven."""
    theirs = seeded(kind, head_dim=64, initializer_range=0.1, **MODELS.get(kind, {}), **changes).to(device)
    theirs.set_attn_implementation("eager")
    (ours := copy.deepcopy(theirs)).set_attn_implementation("nkern")
    return ours, theirs


def batch(device, padded):
    tokens = torch.randint(3, 50, (3, 19), generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones_like(tokens)
    mask[1, :5] = mask[2, :16] = not padded
    return {"input_ids": tokens, "attention_mask": mask}


@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_trains_as_it_does_eagerly(device, kind, padded):
    models, inputs = pair(kind, device), batch(device, padded)
    with nk.profile() as profile:
        logits = [model(**inputs).logits[inputs["attention_mask"] > 0] for model in models]
    assert [event.name for event in profile.events] == ["attention"] * 2
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    for each in logits:
        each.square().mean().backward()
    for ours, theirs in zip(*(model.parameters() for model in models)):
        assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generate_gives_the_same_logits(device, kind, padded, cache):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, theirs = (model.generate(**batch(device, padded), **options) for model in pair(kind, device))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "window"), [("llama", None), ("mistral", 7)])
def test_a_padded_causal_mask_is_told_and_not_read(device, kind, window, monkeypatch):
    calls, attend = [], nk.attention
    monkeypatch.setattr(nk, "attention", lambda *arrays, **given: calls.append(given) or attend(*arrays, **given))
    pair(kind, device)[0](**batch(device, padded=True))
    assert {(call["causal"], call["window"], call["mask"].shape) for call in calls} == {(True, window, (3, 1, 1, 19))}


def test_packed_documents_and_later_chunks_stay_apart(device):
    tokens, positions = batch(device, False)["input_ids"], torch.arange(19, device=device)[None] % 12

    def logits(model):
        past = model(tokens[:, :9]).past_key_values
        return model(tokens, position_ids=positions, use_cache=False).logits, model(tokens, past_key_values=past).logits

    torch.testing.assert_close(*map(logits, pair("llama", device)), rtol=1e-4, atol=1e-4)


def test_dropout_falls_back_with_a_warning(device):
    ours, _ = pair("llama", device, attention_dropout=0.5)
    inputs = batch(device, padded=True)
    with pytest.warns(UserWarning, match="no dropout"):
        assert not torch.equal(ours.train()(**inputs).logits, ours(**inputs).logits)
    with pytest.raises(ValueError, match="no dropout, and sdpa no softcap"):
        pair("gemma2", device, attention_dropout=0.5)[0].train()(**inputs)


@pytest.mark.thorough
def test_a_model_compiles_whole_under_autocast(device):
    (ours, theirs), inputs = pair("llama", device), batch(device, padded=True)
    with torch.autocast(device.partition(":")[0], torch.bfloat16):
        found = [
            model(**inputs, use_cache=False).logits[inputs["attention_mask"] > 0] for model in (compiled(ours), theirs)
        ]
    assert (found[0] - found[1]).float().norm() < 0.03 * found[1].float().norm()


@pytest.mark.on("cpu")
@pytest.mark.thorough
def test_transformers_may_be_imported_later(device):
    def known():
        import sys

        import nkern.torch  # noqa: F401

        was_imported = "transformers" in sys.modules
        from transformers import AttentionInterface, AttentionMaskInterface

        return was_imported, "nkern" in AttentionInterface(), "nkern" in AttentionMaskInterface()

    assert list(children.run(known)) == [False, True, True]
