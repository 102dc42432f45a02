"""The encoders' losses and metrics against formulas written out, and their training."""

import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import yaml
from family_checks import assert_overfits, assert_streams_exactly, shipped
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_wse import registry
from lightning_wse.callbacks._parts import split
from lightning_wse.models import make_model_lora
from lightning_wse.models._encoders._labels import entity_labels
from lightning_wse.models._registry import IGNORED
from lightning_wse.optim._groups import rate_factors
from lightning_wse.trainer._entries import load_weights

B, S, V = 4, 8, 40
BODY = {"vocab_size": V, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 2, "filter_size": 24}
BODY |= {"max_position_embeddings": S, "initializer_range": 0.3}
STILL = {"dropout_rate": 0.0, "attention_dropout_rate": 0.0}
ESM = {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 3, "use_final_layer_norm": True}
KEYS = {
    "bert": {},
    "bert/classifier": {"num_labels": 2, "problem_type": "single_label_classification", "task_dropout": 0.0},
    "bert/token_classifier": {"num_classes": 4, "encoder_output_dropout_rate": 0.0},
    "bert/question_answering": {},
    "bert/extractive_summarization": {},
    "esm2": ESM | {"disable_nsp": True},
    "esm2/classification": ESM,
    "dpr": {},
}


def build(name, body=STILL, **keys):
    torch.manual_seed(0)
    return registry.get_model(name)(**({"encoder": BODY | body} if name == "dpr" else BODY | body) | KEYS[name] | keys)


def batch_for(name):
    generator = torch.Generator().manual_seed(1)

    def draw(high, *shape):
        return torch.randint(high, shape, generator=generator, dtype=torch.int32)

    def text(*shape):
        mask = (torch.arange(S) < 5 + draw(4, *shape, 1)).int()
        ids = (1 + draw(V - 1, *shape, S)) * mask
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": draw(2, *shape, S)}

    if name == "dpr":
        batch = {f"questions_{k}": each for k, each in text(B).items()} | {"labels": torch.arange(B) * 2}
        return batch | {f"ctx_{k}": each for k, each in text(B, 2).items()}
    batch, places = text(B), torch.tensor([[0, 2, 4]] * B)
    weights, classes = torch.tensor([[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1, 0]]), torch.tensor([0, 1, 1, 0])
    if name in ("bert", "esm2"):
        batch |= {"masked_lm_positions": places, "masked_lm_mask": weights, "next_sentence_label": classes[:, None]}
        return batch | {"labels": draw(V, B, 3)}
    if name == "bert/extractive_summarization":
        return batch | {"labels": draw(2, B, 3), "cls_indices": places, "cls_weights": weights}
    if name == "bert/token_classifier":
        return batch | {"labels": draw(4, B, S), "loss_mask": batch["attention_mask"] * (draw(4, B, S) > 0)}
    return batch | {"labels": draw(5, B, 2) if name == "bert/question_answering" else classes}


def entropies(logits, labels, **options):
    return F.cross_entropy(logits.mT, labels.long(), reduction="none", **options)


def scores(model, batch):
    model.eval()(batch)
    return {tag: each.compute().item() for tag, each in model.eval_metrics().items() if each.update_count}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", KEYS)
def test_overfits(name):
    assert_overfits(lambda: build(name), batch_for(name))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", KEYS)
def test_streams_exactly(name):
    assert_streams_exactly(lambda: build(name, {"dropout_rate": 0.1}), batch_for(name))


@pytest.mark.parametrize("name", KEYS)
def test_keys_build_the_model_again(name):
    model, batch = build(name), batch_for(name)
    torch.manual_seed(0)
    assert type(model)(**json.loads(json.dumps(model._keys())))(batch) == model(batch)


@pytest.mark.parametrize("name", [each for each in KEYS if each != "dpr"])
def test_micro_batches_add_up_to_the_batch(name):
    model, batch = build(name), batch_for(name)
    if name == "bert/question_answering":
        batch["labels"][0, 1] = batch["labels"][3] = 99
    torch.testing.assert_close(sum(model(part.batch) * part.share for part in split(model, batch, 3)), model(batch))


@pytest.mark.parametrize(
    "name",
    shipped(
        "esm2/params_esm2_t12_35M_UR50D.yaml",
        "esm2/params_esm2_t33_650M_UR50D_vsl.yaml",
        "esm2/params_esm2_t36_3B_UR50D.yaml",
        *(f"bert/bert_{each}.yaml" for each in ("base_MSL128", "large_MSL128", "large_MSL512", "large_MSL10k_preview")),
        "bert/roberta_large.yaml",
        "bert_classifier/bert_base_classifier_mnli.yaml",
        "bert_classifier/bert_base_classifier_sst2.yaml",
        "bert_classifier/bert_large_classifier_sst2.yaml",
        "bert_extractive_summarization/bert_base_summarization.yaml",
        "dpr/params_dpr_base_nq.yaml",
    ),
)
def test_parameter_counts(shared, name):
    keys = yaml.safe_load((shared / "corpus/modelzoo-2.4" / name).read_text())["trainer"]["init"]["model"]
    kind = registry.get_model(keys.pop("name"))
    with torch.device("meta"):
        model = kind(**{key: value for key, value in keys.items() if key not in IGNORED})
    counts = json.loads((shared / "golden/parameter-counts.json").read_text())["parameters"]
    assert sum(each.numel() for each in model.parameters()) == counts[name]


def test_pretraining_loss_and_metrics():
    model, batch = build("bert", mlm_loss_weight=0.3, label_smoothing=0.2), batch_for("bert")
    logits, mask = model.logits(batch)[:, [0, 2, 4]], batch["masked_lm_mask"]
    batch["labels"][0] = logits[0].argmax(-1)
    pairs = model.model.bert_cls_head(model.model.bert_encoder.pooler(model.model.bert_encoder(batch)[:, 0]))
    follows = batch["next_sentence_label"][:, 0]
    total, sentence = (entropies(logits, batch["labels"]) * mask).sum(), F.cross_entropy(pairs, follows)
    smoothed = (entropies(logits, batch["labels"], label_smoothing=0.2) * mask).sum()
    torch.testing.assert_close(model(batch), 0.3 * smoothed / B + sentence)
    assert scores(model, batch) == pytest.approx(
        {
            "eval/mlm_perplexity": (total / 8).exp().item(),
            "eval/accuracy_masked_lm": ((logits.argmax(-1) == batch["labels"]) * mask).sum().item() / 8,
            "eval/accuracy_cls": (pairs.argmax(-1) == follows).float().mean().item(),
        },
        rel=1e-5,
    )
    torch.testing.assert_close(model(batch), 0.3 * total / B + sentence)
    torch.testing.assert_close(model(batch | {"mlm_loss_scale": torch.full((B, 1), B / 8)}), total / 8 + sentence)


def test_labels_of_full_length_give_the_gathered_loss():
    model, batch = build("esm2"), batch_for("esm2")
    whole = {key: batch[key] for key in ("input_ids", "attention_mask")}
    labels = torch.full((B, S), -100)
    labels[:, [0, 2, 4]] = batch["labels"].long().masked_fill(batch["masked_lm_mask"] == 0, -100)
    torch.testing.assert_close(model(whole | {"labels": labels}), model(batch))
    masked = {"labels": labels.clamp(min=0), "masked_lm_mask": labels >= 0}
    torch.testing.assert_close(model(whole | masked), model(batch))


@pytest.mark.parametrize("positions", ["learned", "fixed", "rotary", "alibi", "relative", None])
def test_packed_documents_see_all_of_themselves_and_nothing_else(positions):
    model, ids = build("bert", position_embedding_type=positions), torch.tensor([[5, 6, 7, 8, 9, 10, 11, 0]])
    span, places = torch.tensor([[2, 1, 0, 3, 2, 1, 0, 0]]), torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0]])
    packed = model.logits({"input_ids": ids, "attention_mask": ids, "attention_span": span, "position_ids": places})
    alone = torch.cat([model.logits({"input_ids": each}) for each in (ids[:, :3], ids[:, 3:7])], 1)
    torch.testing.assert_close(packed[:, :7], alone)
    assert packed.isfinite().all()
    assert not torch.allclose(model.logits({"input_ids": ids[:, :2]})[:, 0], alone[:, 0])


def test_mup_scales_attention_logits_and_rates():
    mup = {"mup_base_hidden_size": 4, "mup_base_filter_size": 12, "output_logits_alpha": 3.0}
    model, batch = build("bert", **mup), batch_for("bert")
    plain = build("bert", attention_logits_alpha=8**-0.5)
    torch.testing.assert_close(model.logits(batch), plain.logits(batch) * 3 / 4)
    with torch.no_grad():
        plain.model.bert_cls_head.classifier.ffn[0].linear_layer.weight *= 3 / 4
    batch["masked_lm_mask"] *= 0
    torch.testing.assert_close(model(batch), plain(batch))
    factors = rate_factors(model)
    for name, weight in model.named_parameters():
        is_hidden = weight.ndim == 2 and (".layers." in name or "pooler" in name)
        assert factors[weight] == ((1 / 2 if ".ffn.ffn.1." in name else 1 / 4) if is_hidden else 1), name
    assert not rate_factors(plain)


def test_a_task_starts_from_a_pretraining_checkpoint():
    pretrained, model, batch = build("bert").model, build("bert/classifier", initializer_range=0.1), batch_for("bert")
    with pytest.warns(UserWarning, match=r"model.classifier.weight|bert_cls_head"):
        load_weights(model, pretrained.state_dict(prefix="model."), "pretrained.ckpt", strict=False)
    assert torch.equal(model.model.bert(batch), pretrained.bert_encoder(batch))


def test_classifier_metrics():
    model, batch = build("bert/classifier", compute_eval_metrics=True), batch_for("bert/classifier")
    batch["labels"] = model.logits(batch).argmax(-1) ^ torch.tensor([1, 0, 0, 0])
    matched = torch.tensor([1, 1, 0, 0])
    assert scores(model, batch | {"is_matched": matched, "is_mismatched": 1 - matched}) == {
        "eval/accuracy": 0.75,
        "eval/f1_score": 0.75,
        "eval/accuracy_matched": 0.5,
        "eval/accuracy_mismatched": 1,
    }
    assert scores(build("bert/classifier"), batch) == {}
    model = build("bert/classifier", compute_eval_metrics=True, problem_type="regression", num_labels=1)
    assert scores(model, batch) == {"eval/mean_squared_error": pytest.approx(model(batch).item())}
    model = build("bert/classifier", compute_eval_metrics=True, problem_type="multi_label_classification")
    batch["labels"] = (model.logits(batch) > 0) ^ torch.eye(B, 2, dtype=torch.bool)
    assert scores(model, batch) == {"eval/accuracy": 0.75}


def test_token_classifier_loss_and_f1(tmp_path):
    name, file = "bert/token_classifier", tmp_path / "labels.json"
    file.write_text(json.dumps({"[PAD]": 0, "B-X": 1, "O": 2, "I-X": 3}), encoding="utf-8-sig")
    model, batch = build(name, loss_weight=0.5, label_vocab_file=str(file), compute_eval_metrics=True), batch_for(name)
    logits, scored = model.logits(batch), batch["loss_mask"].bool()
    total = entropies(logits, batch["labels"])[scored].sum()
    torch.testing.assert_close(model(batch), 0.5 * total / B)
    torch.testing.assert_close(build(name, include_padding_in_loss=True)(batch), total / B / S)
    batch["labels"][:2] = logits[:2].argmax(-1)
    guesses, labels = logits.argmax(-1)[scored], batch["labels"][scored]
    f1 = [2 * ((guesses == k) & (labels == k)).sum() / ((guesses == k).sum() + (labels == k).sum()) for k in (1, 3)]
    assert scores(model, batch) == {"eval/f1_score": pytest.approx(sum(f1).item() / 2)}


@settings(max_examples=40)
@given(st.binary(max_size=8) | st.dictionaries(st.text("BIO", max_size=2), st.integers(-1, 4) | st.none()))
def test_a_label_file_gives_ids_or_a_message(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "any_labels.json"
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    fits = isinstance(content, dict) and all(each in range(4) for each in content.values())
    if fits and (entities := {each for label, each in content.items() if label[:1] in ("B", "I")}):
        assert entity_labels(str(file), 4) == sorted(entities)
    else:
        with pytest.raises(ValueError, match=r"label_vocab_file: .*any_labels"):
            entity_labels(str(file), 4)


def test_the_model_finds_a_label_file_as_its_processor_does(tmp_path, monkeypatch):
    (tmp_path / "labels.json").write_text('{"O": 0, "B": 1}')
    monkeypatch.delenv("MODELZOO_ROOT", raising=False)
    with pytest.raises(FileNotFoundError, match="MODELZOO_ROOT is not set"):
        entity_labels("$MODELZOO_ROOT/labels.json", 2)
    monkeypatch.setenv("MODELZOO_ROOT", str(tmp_path))
    assert entity_labels("$MODELZOO_ROOT/labels.json", 2) == [1]


@pytest.mark.parametrize(("name", "layers"), [("bert/classifier", 2), ("bert/token_classifier", 1), ("bert", 0)])
def test_a_tasks_head_trains_beside_adapters(name, layers):
    model = make_model_lora(build(name), {"r": 2, "target_modules": ["TransformerEncoderLayer"]})
    model(batch_for(name)).backward()
    trained = {key for key, each in model.named_parameters() if each.grad is not None and ".lora_" not in key}
    heads = ["model.classifier", "model.bert.pooler.pooler.ffn.0.linear_layer"][:layers]
    assert trained == {f"{layer}.{kind}" for layer in heads for kind in ("weight", "bias")}


def test_so_does_the_head_of_an_image_classifier():
    sizes = {key: BODY[key] for key in ("hidden_size", "num_hidden_layers", "num_heads", "filter_size")}
    model = registry.get_model("vision_transformer")(**sizes)
    make_model_lora(model, {"r": 2, "target_modules": ["TransformerEncoderLayer"]})
    trained = {key for key, each in model.named_parameters() if each.requires_grad and ".lora_" not in key}
    assert trained == {key for key, _ in model.named_parameters() if ".classifier." in key} != set()


def test_summarization_loss():
    name = "bert/extractive_summarization"
    model, batch = build(name, loss_weight=0.5, use_cls_bias=False), batch_for(name)
    logits = model.model.bert(batch)[:, [0, 2, 4]] @ model.model.classifier.weight.T
    torch.testing.assert_close(model(batch), (entropies(logits, batch["labels"]) * batch["cls_weights"]).sum() / 2 / B)


def test_exact_match_leaves_out_answers_past_the_row():
    model, batch = build("bert/question_answering", compute_eval_metrics=True), batch_for("bert/question_answering")
    batch["labels"] = model.logits(batch).argmax(1)
    batch["labels"][0, 0] ^= 1
    batch["labels"][1, 1] = S
    assert scores(model, batch) == {"eval/exact_match": pytest.approx(2 / 3)}


@pytest.mark.parametrize("pooler", ["cls", "mean", "ffn_pooler"])
def test_retrieval_loss(pooler):
    options = {"softmax_temperature": 2.0, "mutual_information": True, "compute_eval_metrics": True}
    model, batch = build("dpr", pooler_type=pooler, **options), batch_for("dpr")

    def embedded(encoder, prefix):
        rows = []
        parts = (batch[f"{prefix}_{k}"].reshape(-1, S) for k in ("input_ids", "token_type_ids"))
        for ids, types in zip(*parts, strict=True):
            states = encoder({"input_ids": ids[None, ids > 0], "token_type_ids": types[None, ids > 0]})[0]
            rows.append(states.mean(0) if pooler == "mean" else states[0])
        return encoder.pooler(torch.stack(rows)) if pooler == "ffn_pooler" else torch.stack(rows)

    dots = embedded(model.model.question_encoder, "questions") @ embedded(model.model.ctx_encoder, "ctx").T / 2
    forth, back = -dots.log_softmax(1)[:, ::2].diag().mean(), -dots.log_softmax(0)[:, ::2].diag().mean()
    torch.testing.assert_close(model(batch), (2 * forth + back) / 3)
    torch.testing.assert_close(build("dpr", pooler_type=pooler, softmax_temperature=2.0)(batch), forth)
    batch["labels"] = dots.argmax(1) ^ torch.tensor([1, 0, 0, 0])
    assert scores(model, batch) == {"eval/accuracy": 0.75}


def test_one_encoder_can_serve_questions_and_contexts():
    assert 2 * len([*build("dpr", use_biencoder=False).parameters()]) == len([*build("dpr").parameters()])


def _retrieve_on_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    rows = slice(3) if rank == 0 else slice(3, None)
    batch = {key: each[rows] for key, each in batch_for("dpr").items()}
    model = nn.parallel.DistributedDataParallel(build("dpr", mutual_information=True))
    loss = model(batch | {"labels": torch.arange(len(batch["labels"])) * 2})
    loss.backward()
    torch.save([loss.detach(), *(each.grad for each in model.parameters())], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_ranks_retrieve_among_all_contexts(tmp_path):
    torch.multiprocessing.spawn(_retrieve_on_rank, (tmp_path,), 2)
    model = build("dpr", mutual_information=True)
    (loss := model(batch_for("dpr"))).backward()
    for rank in range(2):
        expected = [loss, *(each.grad for each in model.parameters())]
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt", weights_only=True), expected)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("bert", {"num_heads": 3}, "multiple of num_heads"),
        ("bert", {"encoder_nonlinearity": "gelo"}, "encoder_nonlinearity.*Did you mean 'gelu'"),
        ("bert", {"mup_base_hidden_size": 8}, "mup_base_filter_size"),
        ("bert", {"pad_token_id": V}, "pad_token_id is 40"),
        ("esm2", {"mask_token_id": None}, "token_dropout needs mask_token_id"),
        ("esm2", {"mask_padding_in_positional_embed": True}, "needs position_embedding_type='learned'"),
        ("esm2", {"rope_frequency_factors": [1.0, 1.0]}, "each two of 2 channels"),
        ("bert/classifier", {"num_labels": 1}, "always 0"),
        ("bert/extractive_summarization", {"compute_eval_metrics": True}, "no metric"),
        ("dpr", {"q_encoder": BODY}, "or else encoder alone"),
        ("dpr", {"encoder": BODY | {"num_head": 2}}, "Did you mean 'num_heads'"),
        ("dpr", {"encoder": None, "q_encoder": BODY, "ctx_encoder": BODY | {"hidden_size": 8}}, "one hidden_size"),
    ],
)
def test_bad_keys(name, keys, message):
    with pytest.raises(ValueError, match=message):
        build(name, **keys)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("bert", "next_sentence_label", None, "set disable_nsp"),
        ("bert", "input_ids", torch.full((B, S), V), "id 40 in input_ids"),
        ("bert", "token_type_ids", torch.full((B, S), 2), "num_segments is 2"),
        ("bert", "masked_lm_positions", torch.full((B, 3), S), "id 8 in masked_lm_positions"),
        ("bert", "labels", torch.zeros(B, S).long(), r"labels must have the shape \[4, 3\]"),
        ("bert/classifier", "labels", torch.full((B,), 2), "num_labels is 2"),
        ("bert/classifier", "attention_mask", torch.ones(B, 1), "attention_mask must have the shape"),
        ("bert/token_classifier", "labels", torch.full((B, S), 4), "num_classes is 4"),
        ("dpr", "ctx_input_ids", torch.ones(B, S).long(), r"\[4, contexts, sequence\]"),
        ("dpr", "labels", None, "this model's data processor"),
    ],
)
def test_bad_batches(name, key, value, message):
    batch = {k: each for k, each in (batch_for(name) | {key: value}).items() if each is not None}
    with pytest.raises(ValueError, match=message):
        build(name)(batch)
