import json

import pytest
import torch
import transformers
from family_checks import imported
from safetensors.torch import load_file, save_file
from test_seq2seq_model import MUP, ORIGINAL, batch_of, logits_of, tiny

from lightning_wse.models._deferred import held_weights
from lightning_wse.models._seq2seq import _hf_t5

SIZES = {"vocab_size": 24, "d_model": 16, "d_kv": 6, "d_ff": 24, "num_heads": 2, "num_layers": 1}
SIZES |= {"num_decoder_layers": 2, "relative_attention_num_buckets": 4, "relative_attention_max_distance": 5}


def perturbed(model):
    for each in model.parameters():
        each.detach().add_(0.1 * torch.randn_like(each))
    return model.eval()


def their_output(model, batch):
    labels = batch["labels"].long().masked_fill(batch["decoder_attention_mask"] == 0, -100)
    return model(batch["input_ids"], batch["attention_mask"], batch["decoder_input_ids"], labels=labels)


def saved(folder, own_head=False, **keys):
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**SIZES | keys))
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(24, 16))
    perturbed(model).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "own_head": True},
        {"feed_forward_proj": "gated-silu", "tie_word_embeddings": False},
    ],
)
def test_an_import_gives_transformers_logits_and_loss(tmp_path, keys):
    expected = their_output(saved(tmp_path, **keys), batch := batch_of())
    ours = imported(tmp_path).eval()
    torch.testing.assert_close(logits_of(ours, batch), expected.logits, atol=2e-5, rtol=0)
    torch.testing.assert_close(ours(batch), expected.loss)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"encoder_nonlinearity": "geglu", "share_embedding_weights": False},
        {"encoder_nonlinearity": "geglu_tanh", "use_transformer_initialization": True},
        MUP | {"encoder_nonlinearity": "gelu"},
        MUP | {"share_embedding_weights": False},
    ],
)
def test_an_export_gives_our_logits_and_comes_back(tmp_path, keys):
    ours, batch = perturbed(tiny(**keys)), batch_of()
    weights = _hf_t5.to_theirs(held_weights(ours.state_dict()), "t5", ours._keys())
    save_file({name: each.load() for name, each in weights.items()}, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(_hf_t5.write("t5", ours._keys())))
    theirs, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for found in (their_output(theirs, batch).logits, logits_of(imported(tmp_path).eval(), batch)):
        torch.testing.assert_close(found, logits_of(ours, batch), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (ORIGINAL, "norm_type='layernorm'.*position_embedding_type='fixed'.*layer_norm=False.*use_ffn_bias=True"),
        ({"decoder_nonlinearity": "gelu"}, "decoder_nonlinearity='gelu'"),
        ({"share_encoder_decoder_embedding": False}, "share_encoder_decoder_embedding=False"),
        ({"encoder_nonlinearity": "elu"}, "encoder_nonlinearity='elu'"),
    ],
)
def test_what_transformers_cannot_express_is_not_exported(keys, message):
    with pytest.raises(ValueError, match=message):
        _hf_t5.write("t5", keys)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": torch.zeros(24, 16)}, r"ties lm_head\.weight to shared\.weight, but their values differ"),
        ({"decoder.final_layer_norm.weight": None}, r"1 are missing, such as decoder\.final_layer_norm"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_not_imported(tmp_path, changes, message):
    saved(tmp_path)
    weights = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()} | changes
    save_file({name: each for name, each in weights.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        imported(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@torch.no_grad()
def test_published_models_give_transformers_logits(hub, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub(name))
    texts = ["translate English to German: The house is small.", "summarize: " + "The weights stay on the disk. " * 25]
    source = tokenizer(texts, padding=True, return_tensors="pt")
    target = tokenizer(["<pad> Das Haus ist klein.", "<pad> The weights stay."], padding=True, return_tensors="pt")
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(name)
    expected = theirs(**source, decoder_input_ids=target.input_ids).logits
    found = imported(name).eval().logits(source.input_ids, target.input_ids, source.attention_mask)
    print(name, "differs by", (found - expected).abs().max().item())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
