"""Long sequences and large vocabularies, computed in parts."""

import re
from functools import partial

import pytest
import torch
import transformers
from harness import Task, assert_same, peak_growth, train
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.profilers import PyTorchProfiler
from test_decoder_streaming import BALANCED, OnTokens, mixture
from test_decoder_transformers import as_llama, randomized
from torch.utils.data import DataLoader
from zoo import VOCABULARY

from lightning_wse.models import (
    MultiheadAttention,
    ParallelDecoder,
    SequentialDecoder,
    create_attention_mask,
    make_model_lora,
)
from lightning_wse.models import _blockwise as blockwise
from lightning_wse.models import _decoder as decoder
from lightning_wse.models import _head_loss as head_loss
from lightning_wse.models import _transformer as transformer

WINDOW = {"attention_sliding_window_length": 5}
LLAMA = {
    "position_embedding_type": "rotary",
    "rotary_dim": 8,
    "norm_type": "rmsnorm",
    "nonlinearity": "swiglu",
    "attention_module": "multiquery_attention",
    "extra_attention_params": {"num_kv_groups": 2},
    **dict.fromkeys(["share_embedding_weights", "use_ffn_bias", "use_ffn_bias_in_attention"], False),
    "use_projection_bias_in_attention": False,
}
MODELS = {
    "gpt2": {"use_bias_in_output": True},
    "window": LLAMA | WINDOW,
    "sinks": WINDOW | {"attention_sink_tokens": 5, "sliding_window_layers": [1]},
    "softcaps": {"attention_logit_softcapping": 2.0, "final_logit_softcapping": 1.5, "output_logits_scale": 0.7},
    "alibi": {"position_embedding_type": "alibi", "alibi_trainable_slopes": True},
    "relative": WINDOW | {"position_embedding_type": "relative"},
    "parallel": WINDOW | {"make": ParallelDecoder},
    "experts": mixture(**BALANCED),
}


def shrink(patch):
    """Parts of a few elements, none of which divides the sizes."""
    patch.setattr(decoder, "LONGEST_WHOLE", 4)
    patch.setattr(blockwise, "_BLOCK", 4)
    for module in (decoder, transformer):
        patch.setattr(module, "LONG", 6)
    patch.setitem(head_loss._MOST, "cpu", 500)
    patch.setitem(head_loss._TILE, "cpu", (13, 17))


def batch_of(rows=2, length=15, vocab_size=61, packed=False):
    tokens = torch.randint(vocab_size, (rows, length + 1), generator=torch.Generator().manual_seed(0))
    mask = (tokens[:, 1:] % 5 > 0).int()
    batch = {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:].masked_fill(mask == 0, -100), "attention_mask": mask}
    spans = [[*range(8, -1, -1), *range(5, -1, -1)], [1, 0, *range(12, -1, -1)]]
    return batch | {"attention_span": torch.tensor(spans)} if packed else batch


def outcome(model, batch):
    model.zero_grad()
    metrics = model.new_metrics()
    loss, losses = model(batch, output_token_losses=True, metrics=metrics)
    (loss + losses.square().mean()).backward()
    return losses, metrics.accuracy.compute(), {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize(("name", "packed"), [(name, False) for name in MODELS] + [("window", True), ("alibi", True)])
def test_parts_give_the_results_of_the_whole(monkeypatch, name, packed):
    model, batch = randomized(**MODELS[name]).double(), batch_of(packed=packed)
    batch["labels"][0] = model.logits(batch["input_ids"])[0].argmax(-1)  # So that accuracy is far from 0.
    whole = outcome(model, batch)
    shrink(monkeypatch)
    # Experts are routed in fp32.
    torch.testing.assert_close(outcome(model, batch), whole, rtol=1e-6, atol=1e-9)


def test_an_adapted_head_is_called_in_parts_and_an_observed_one_whole(monkeypatch):
    model, batch = make_model_lora(randomized(**LLAMA), {"r": 2, "target_modules": ["Linear"]}), batch_of()
    torch.nn.init.normal_(model.lm_head.lora_B)
    whole, shapes = outcome(model, batch), []
    shrink(monkeypatch)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape) or each, lambda each: each):
        torch.testing.assert_close(outcome(model, batch), whole)
    assert all(shape[-1:] != (61,) for shape in shapes)

    seen = []
    for module in (model.lm_head, model.transformer_decoder.layers[0].ffn):
        module.register_forward_hook(lambda _, __, output: seen.append(output.shape))
    outcome(model, batch)
    assert seen == [(2, 15, 32), (2, 15, 61)]


def test_parts_follow_autocast(monkeypatch):
    model, batch = randomized(**MODELS["window"]), batch_of()
    with torch.autocast("cpu"):
        whole = outcome(model, batch)
        shrink(monkeypatch)
        parts = outcome(model, batch)
    torch.testing.assert_close(parts[0], whole[0], rtol=0, atol=0.05)
    for name, gradient in whole[2].items():
        assert (parts[2][name] - gradient).norm() < 0.05 * gradient.norm(), name


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    documents=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    window=st.none() | st.integers(1, 12),
    sinks=st.integers(0, 6),
    packed=st.booleans(),
)
def test_no_visible_key_is_left_out(documents, window, sinks, packed):
    span = torch.tensor([[left for size in documents for left in reversed(range(size))]])
    positions, span = torch.arange(span.shape[1]), span if packed else None
    q, k, v = torch.randn(3, 1, 2, len(positions), 4, generator=torch.Generator().manual_seed(0))
    mask = create_attention_mask(positions, sliding_window_length=window, sink_tokens=sinks, attention_span=span)
    attend = torch.nn.functional.scaled_dot_product_attention
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        result = blockwise.BlockMask(positions, window, sinks, span).apply(attend, q, k, v)
    torch.testing.assert_close(result, attend(q, k, v, mask))


@pytest.mark.parametrize("softcapping", [None, 5.0])
def test_padding_hides_keys_from_attention_in_blocks(monkeypatch, softcapping):
    shrink(monkeypatch)
    torch.manual_seed(0)
    attention = MultiheadAttention(8, 4, num_kv_groups=2, logit_softcapping=softcapping)
    x, positions = torch.randn(2, 14, 8, requires_grad=True), torch.arange(14)
    padding = torch.stack([positions < 5, positions % 3 == 1])
    masks = blockwise.BlockMask(positions, 6), create_attention_mask(positions, sliding_window_length=6)
    results = [attention(x, attn_mask=mask, key_padding_mask=padding) for mask in masks]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in results))


def test_a_long_window_matches_transformers():
    keys = {"max_position_embeddings": 2200, "num_hidden_layers": 1}
    model = randomized(**LLAMA, **keys, attention_sliding_window_length=600)
    sizes = {"vocab_size": 61, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.MistralConfig(**keys, **sizes, num_key_value_heads=2, sliding_window=600, rms_norm_eps=1e-5)
    reference = transformers.MistralForCausalLM(config)
    reference.load_state_dict(as_llama(model.state_dict(), 8, 8))
    ids = batch_of(1, 2200)["input_ids"]
    with torch.no_grad():
        torch.testing.assert_close(model.logits(ids), reference(ids).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("keys", [WINDOW, pytest.param({}, marks=pytest.mark.slow, id="dropout")])
def test_neither_all_logits_nor_a_whole_mask_are_held(keys):
    sizes = {"hidden_size": 8, "num_heads": 1, "filter_size": 8, "num_hidden_layers": 1, "vocab_size": 2**14}
    model = SequentialDecoder(**sizes, **keys, max_position_embeddings=2**14)
    with peak_growth() as growth:
        model(batch_of(1, 2**14)).backward()
    assert growth[0] < 0.8 * 2**30  # Either would take 2**30 bytes.


def fit(path, keys, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "filter_size": 64}
    build = partial(Task, partial(OnTokens, vocab_size=VOCABULARY, **sizes | keys))
    tokens = torch.randint(VOCABULARY, (16, 15), generator=torch.Generator().manual_seed(0))
    return train(path, build, data=DataLoader(tokens, batch_size=8), **options)


@pytest.mark.parametrize("name", ["window", "experts"])
def test_recomputation_and_streaming_change_nothing_with_dropout_on(monkeypatch, name):
    shrink(monkeypatch)
    plain = fit("plain", MODELS[name])
    assert_same(fit("plain", MODELS[name] | {"recompute_activations": True}), plain)
    assert_same(fit("disk", MODELS[name]), plain)
    assert_same(fit("copy", MODELS[name], guarded=True), plain, exact=False)


@pytest.mark.parametrize(
    ("path", "asked", "expected"),
    [("disk", None, True), ("disk", False, False), ("host", None, False), ("plain", None, False)],
)
def test_long_sequences_are_recomputed_when_they_exceed_the_budget(monkeypatch, path, asked, expected):
    shrink(monkeypatch)
    calls, recomputed = [], transformer.recomputed
    monkeypatch.setattr(transformer, "recomputed", lambda *args: calls.append(args) or recomputed(*args))
    fit(path, {"recompute_activations": asked}, max_steps=1)
    assert bool(calls) == expected


@pytest.mark.slow
def test_a_profiler_sees_the_run_as_it_is(monkeypatch, tmp_path):
    shrink(monkeypatch)
    keys, profiler = MODELS["window"], PyTorchProfiler(tmp_path, "run", schedule=None)
    assert_same(fit("disk", keys, profiler=profiler), fit("disk", keys))
    [trace] = (path.read_text() for path in tmp_path.glob("*.json"))
    assert "_TiledLoss" in trace
    assert all(re.search(rf"\[wse\] {work}: \S*lm_head", trace) for work in ("forward", "backward"))


@pytest.mark.filterwarnings("error:A tensor of shape")
def test_a_head_that_does_not_fit_the_device_is_not_sent_whole(monkeypatch):
    shrink(monkeypatch)
    keys = MODELS["window"] | {"hidden_size": 256, "num_hidden_layers": 1}
    streamed = fit({"transfer": "copy", "device_budget": VOCABULARY * 256 * 8}, keys, max_steps=1)
    torch.testing.assert_close(streamed.losses, fit("plain", keys, max_steps=1).losses)


@pytest.mark.slow
def test_blocks_built_without_weights_are_compiled_and_keep_their_hooks():
    reference, ids = randomized(**LLAMA).eval(), batch_of()["input_ids"]
    with torch.device("meta"):
        model = SequentialDecoder(**vars(reference.config) | {"compile_blocks": True}).eval()
        model.logits(ids.to("meta"))
    model.load_state_dict(reference.state_dict(), assign=True)
    torch._dynamo.utils.counters.clear()
    with torch.no_grad():
        torch.testing.assert_close(model.logits(ids), reference.logits(ids), rtol=1e-4, atol=1e-4)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
        for each in (model, reference):
            each.transformer_decoder.layers[1].ffn.register_forward_hook(lambda _, __, output: output * 0)
        torch.testing.assert_close(model.logits(ids), reference.logits(ids), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_compiled_blocks_train_alike():
    keys = LLAMA | {"dropout_rate": 0.0, "attention_dropout_rate": 0.0}
    compiled = fit({"memoryx": "disk"}, keys | {"compile_blocks": True})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.testing.assert_close(compiled.losses, fit("plain", keys).losses, rtol=1e-5, atol=1e-5)


@pytest.mark.cuda
def test_parts_on_a_gpu(monkeypatch):
    plain = fit("plain", MODELS["window"] | {"dropout_rate": 0.0, "attention_dropout_rate": 0.0})
    shrink(monkeypatch)
    monkeypatch.setitem(head_loss._MOST, "cuda", 500)
    monkeypatch.setitem(head_loss._TILE, "cuda", (13, 17))
    keys = MODELS["window"] | {"dropout_rate": 0.0, "attention_dropout_rate": 0.0, "recompute_activations": True}
    torch.testing.assert_close(fit("host", keys, accelerator="cuda").losses, plain.losses, rtol=1e-4, atol=1e-4)
