"""The encoders against transformers' classes, with weights that pass in both directions."""

import json

import pytest
import torch
import transformers
from family_checks import imported
from safetensors.torch import save_file

from lightning_wse import registry
from lightning_wse.models import _exchange
from lightning_wse.models._deferred import held_weights

SIZES = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 12}
THEIRS = SIZES | {"num_attention_heads": 2, "intermediate_size": 24, "pad_token_id": 1}
OURS = SIZES | {"num_heads": 2, "filter_size": 24, "pad_token_id": 1}
ESM2 = {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4, "rope_theta": 100.0}
IDS = torch.tensor([[2, 4, 7, 9, 4, 11, 3], [2, 8, 4, 5, 3, 1, 1], [2, 6, 3, 1, 1, 1, 1]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS != 1).long()}
PAIRS = TEXT | {"token_type_ids": (IDS > 6).long()}


def randomised(model):
    """Norms and biases too, which would otherwise all be alike."""
    torch.manual_seed(0)
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.4)
    return model.eval()


def saved(folder, architecture, **keys):
    kind = getattr(transformers, architecture)
    model = randomised(kind(kind.config_class(**THEIRS | keys)))
    model.save_pretrained(folder)
    return model


def exported(folder, model, name):
    exchange = _exchange.exchange_for(name=name)
    config = exchange.write(name, model._keys())
    weights = exchange.to_theirs(held_weights(model.state_dict()), name, model._keys())
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: each.load().clone() for key, each in weights.items()}, folder / "model.safetensors")
    return config["architectures"]


def their_logits(model, batch):
    outputs = model(**batch)
    if "start_logits" in outputs:
        return torch.stack((outputs.start_logits, outputs.end_logits), -1)
    return outputs.logits if "logits" in outputs else outputs.prediction_logits


def assert_alike(ours, theirs, batch, tolerance=1e-5):
    found, expected = ours.eval().logits(batch), their_logits(theirs, batch)
    rows = batch["attention_mask"].bool() if found.ndim == 3 else slice(None)
    torch.testing.assert_close(found[rows], expected[rows], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("architecture", "name", "keys"),
    [
        ("BertForPreTraining", "bert", {"hidden_act": "relu"}),
        ("BertForPreTraining", "bert", {"tie_word_embeddings": False}),
        ("BertForSequenceClassification", "bert/classifier", {"num_labels": 3}),
        ("BertForTokenClassification", "bert/token_classifier", {"num_labels": 5}),
        ("BertForQuestionAnswering", "bert/question_answering", {}),
        ("RobertaForMaskedLM", "bert", {"hidden_act": "silu"}),
        ("RobertaForSequenceClassification", "bert/classifier", {"num_labels": 1}),
        ("RobertaForTokenClassification", "bert/token_classifier", {}),
        ("RobertaForQuestionAnswering", "bert/question_answering", {}),
        ("EsmForMaskedLM", "esm2", ESM2),
        ("EsmForMaskedLM", "esm2", {"emb_layer_norm_before": True, "tie_word_embeddings": False}),
        ("EsmForSequenceClassification", "esm2/classification", ESM2 | {"num_labels": 3}),
    ],
)
def test_there_and_back(tmp_path, architecture, name, keys):
    theirs, batch = saved(tmp_path / "in", architecture, **keys), TEXT if "esm" in name else PAIRS
    ours = imported(tmp_path / "in")
    assert type(ours) is registry.get_model(name)
    assert_alike(ours, theirs, batch)
    assert exported(tmp_path / "out", ours, name) == [architecture]
    again, report = type(theirs).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["unexpected_keys"]
    assert all("contact_head" in each for each in report["missing_keys"])
    torch.testing.assert_close(their_logits(again, batch), their_logits(theirs, batch))


def test_rounded_rotary_frequencies_are_kept(tmp_path):
    theirs = saved(tmp_path / "in", "EsmForMaskedLM", **ESM2)
    theirs.esm.rotary_emb.inv_freq.copy_(theirs.esm.rotary_emb.inv_freq.bfloat16())
    theirs.save_pretrained(tmp_path / "in")
    assert_alike(ours := imported(tmp_path / "in"), theirs, TEXT)
    exported(tmp_path / "out", ours, "esm2")
    assert torch.equal(their_logits(type(theirs).from_pretrained(tmp_path / "out"), TEXT), their_logits(theirs, TEXT))


def test_pretraining_loss(tmp_path):
    theirs, labels = saved(tmp_path, "BertForPreTraining"), IDS.masked_fill(IDS < 7, -100)
    batch = PAIRS | {"labels": labels, "next_sentence_label": torch.tensor([0, 1, 1])}
    ours = imported(tmp_path, mlm_loss_weight=3 / 4).eval()
    torch.testing.assert_close(ours(batch), theirs(**batch).loss)


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "EsmForSequenceClassification"])
@pytest.mark.parametrize(
    ("problem", "count", "labels"),
    [
        ("single_label_classification", 3, [2, 0, 1]),
        ("multi_label_classification", 2, [[1.0, 0], [1, 1], [0, 0]]),
        ("regression", 1, [0.5, 2, -1]),
    ],
)
def test_classifier_losses(tmp_path, architecture, problem, count, labels):
    theirs = saved(tmp_path, architecture, num_labels=count, problem_type=problem)
    batch = TEXT | {"labels": torch.tensor(labels)}
    torch.testing.assert_close(imported(tmp_path).eval()(batch), theirs(**batch).loss)


def test_question_answering_loss(tmp_path):
    theirs, labels = saved(tmp_path, "BertForQuestionAnswering"), torch.tensor([[1, 6], [2, 50], [-1, 2]])
    expected = theirs(**PAIRS, start_positions=labels[:, 0], end_positions=labels[:, 1]).loss
    torch.testing.assert_close(imported(tmp_path).eval()(PAIRS | {"labels": labels}), expected)


@pytest.mark.parametrize("like_roberta", [False, True])
def test_a_model_without_segments_is_exported(tmp_path, like_roberta):
    ours = randomised(
        registry.get_model("bert")(**OURS, disable_nsp=True, mask_padding_in_positional_embed=like_roberta)
    )
    [architecture] = exported(tmp_path / "out", ours, "bert")
    assert architecture == ("RobertaForMaskedLM" if like_roberta else "BertForMaskedLM")
    assert_alike(ours, getattr(transformers, architecture).from_pretrained(tmp_path / "out"), PAIRS)
    assert imported(tmp_path / "out").config.disable_nsp


@pytest.mark.filterwarnings("ignore:.*start fresh")
def test_another_head_takes_only_the_body(tmp_path):
    theirs = saved(tmp_path, "BertForTokenClassification")
    expected = theirs.bert(**PAIRS).last_hidden_state
    for name in ("bert/classifier", "bert/question_answering", "bert/extractive_summarization"):
        ours = imported(tmp_path, name).eval().model
        torch.testing.assert_close(ours.bert(PAIRS), expected)
        assert not torch.equal(ours.classifier.weight, theirs.classifier.weight)
    retriever = imported(tmp_path, "dpr").eval()
    torch.testing.assert_close(
        [retriever.embed_questions(PAIRS), retriever.embed_contexts(PAIRS)], [expected[:, 0]] * 2
    )


@pytest.mark.filterwarnings("ignore:.*start fresh")
def test_a_bare_body_with_old_names(tmp_path):
    theirs = saved(tmp_path, "BertModel")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in theirs.state_dict().items()
    }
    save_file(old | {"embeddings.position_ids": torch.arange(12)}, tmp_path / "model.safetensors")
    body = imported(tmp_path, "bert/classifier").eval().model.bert
    torch.testing.assert_close(body.pooler(body(PAIRS)[:, 0]), theirs(**PAIRS).pooler_output)


def test_retriever_there_and_back(tmp_path):
    ours = randomised(registry.get_model("dpr")(q_encoder=OURS, ctx_encoder=OURS))
    expected = [ours.embed_questions(PAIRS), ours.embed_contexts(PAIRS)]
    for architecture, embeddings in zip(exported(tmp_path / "both", ours, "dpr"), expected, strict=True):
        theirs = getattr(transformers, architecture).from_pretrained(tmp_path / "both")
        torch.testing.assert_close(theirs(**PAIRS).pooler_output, embeddings)
        theirs.save_pretrained(tmp_path / architecture)
        one = imported(tmp_path / architecture).eval()
        torch.testing.assert_close([one.embed_questions(PAIRS), one.embed_contexts(PAIRS)], [embeddings] * 2)
    torch.testing.assert_close(imported(tmp_path / "both").state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("bert", {}, "pooler_nonlinearity='gelu'"),
        ("bert", {"norm_first": True}, "norm_first=True"),
        ("bert", {"mup_base_hidden_size": 8, "mup_base_filter_size": 8}, "mup_base_hidden_size=8"),
        ("bert", {"encoder_nonlinearity": "swiglu"}, "encoder_nonlinearity='swiglu'"),
        ("bert", {"mlm_nonlinearity": "relu"}, "mlm_nonlinearity='relu'"),
        ("bert", {"attention_module": "multiquery_attention"}, "num_kv_groups=1"),
        ("bert", {"mask_padding_in_positional_embed": True}, "disable_nsp=False"),
        ("bert/extractive_summarization", {}, "no class"),
        (
            "esm2",
            {"disable_nsp": True, "use_final_layer_norm": True, "position_embedding_type": "rotary"},
            "rotary_dim",
        ),
        ("dpr", {"encoder": OURS, "pooler_type": "mean"}, "pooler_type='mean'"),
        ("dpr", {"q_encoder": OURS, "ctx_encoder": OURS | {"num_heads": 4}}, "num_attention_heads differs"),
    ],
)
def test_an_inexact_export_is_refused(name, keys, message):
    with pytest.raises(ValueError, match=message):
        _exchange.exchange_for(name=name).write(name, keys if name == "dpr" else OURS | keys)


@pytest.mark.parametrize(
    ("architecture", "edits", "message"),
    [
        ("BertModel", {"is_decoder": True}, "is_decoder=True"),
        ("BertModel", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("BertModel", {"num_hidden_layers": 1}, "16 have no place in the model"),
        ("BertModel", {"num_hidden_layers": 3}, "16 are missing"),
        ("BertModel", {"vocab_size": 31}, "another shape"),
        ("BertForMaskedLM", {"tie_word_embeddings": True}, "differs from"),
        ("DPRContextEncoder", {"projection_dim": 8}, "projection_dim=8"),
        ("DPRReader", {}, "only DPRQuestionEncoder and DPRContextEncoder"),
    ],
)
def test_an_inexact_import_is_refused(tmp_path, architecture, edits, message):
    saved(tmp_path, architecture, tie_word_embeddings=False)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edits))
    with pytest.raises(ValueError, match=message):
        imported(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture"),
    [("google-bert/bert-base-uncased", "BertForPreTraining"), ("FacebookAI/roberta-base", "RobertaForMaskedLM")],
)
@torch.no_grad()
def test_published_models(hub, name, architecture):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub(name))
    first = [f"The capital of France is {tokenizer.mask_token}.", "Weights stream from memory, one layer at a time."]
    batch = tokenizer(first, ["It lies on the Seine.", "Penguins cannot fly."], padding=True, return_tensors="pt")
    assert_alike(imported(name), getattr(transformers, architecture).from_pretrained(name), batch, 1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_published_esm2(hub):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := hub("facebook/esm2_t6_8M_UR50D"))
    batch = tokenizer(["MKTAYIAKQR<mask>ISFVKSHFSRQ" * 20, "MKV"], padding=True, return_tensors="pt")
    assert_alike(imported(name), transformers.EsmForMaskedLM.from_pretrained(name), batch, 1e-4)
