"""Every family that transformers has: converted, started from, trained, resumed and exported."""

import json
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import transformers
import yaml
from family_checks import Fitting
from tokenizers import Tokenizer, models

import lightning_wse
from lightning_wse import registry
from lightning_wse.callbacks import ExportToHuggingFace, StartingPoint
from lightning_wse.cli import main
from lightning_wse.formats import load_mdl, save_mdl
from lightning_wse.models import PretrainedLanguageModel, PretrainedModel

BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = BLOCKS | {"vocab_size": 30, "max_position_embeddings": 16, "pad_token_id": 1}
IMAGE = BLOCKS | {"image_size": 8, "patch_size": 4}
IDS = torch.tensor([[2, 29, 29, 29, 29, 11, 3], [2, 29, 29, 29, 29, 7, 3]])
PIXELS = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
NAMED = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
# For each class of transformers, our name and its config.
CLASSES = {
    "BertForSequenceClassification": ("bert/classifier", TEXT | NAMED),
    "BertForPreTraining": ("bert", TEXT),
    "BertForMaskedLM": ("bert", TEXT),
    "BertModel": ("bert", TEXT),
    "BertForTokenClassification": ("bert/token_classifier", TEXT | NAMED),
    "BertForQuestionAnswering": ("bert/question_answering", TEXT),
    "RobertaForMaskedLM": ("bert", TEXT),
    "EsmForMaskedLM": ("esm2", TEXT | {"position_embedding_type": "rotary", "mask_token_id": 4}),
    "DPRQuestionEncoder": ("dpr", TEXT),
    "T5ForConditionalGeneration": ("t5", {"vocab_size": 30, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1}),
    "ViTForImageClassification": ("vision_transformer", IMAGE | NAMED),
    "LlavaForConditionalGeneration": (
        "llava",
        {
            "vision_config": IMAGE | {"model_type": "clip_vision_model"},
            "text_config": TEXT | {"model_type": "llama"},
            "image_token_index": 29,
            "image_seq_length": 4,
        },
    ),
}
CLASSIFIER = {"pretrained": "hf", "architecture": "bert/classifier", "overrides": {"num_labels": 3}}
LOADER = {"data_dir": "a.csv", "vocab_file": "vocab.txt", "max_sequence_length": 8, "batch_size": 2, "shuffle": True}
PROCESSOR = "SequenceClassificationDataProcessor"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def saved(architecture, folder="hf"):
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind(kind.config_class(**json.loads(json.dumps(CLASSES[architecture][1]))))
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.3)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def outputs(model):
    inputs = {
        "t5": {"input_ids": IDS, "decoder_input_ids": IDS},
        "vit": {"pixel_values": PIXELS},
        "llava": {"input_ids": IDS, "pixel_values": PIXELS},
    }
    return model(**inputs.get(model.config.model_type, {"input_ids": IDS}))[0]


def run(*args):
    assert main(args) == 0


def printed(capsys, *args):
    capsys.readouterr()
    run(*args)
    return yaml.safe_load(capsys.readouterr().out)


def refusal(capsys, *args):
    capsys.readouterr()
    assert main(args) == 2
    return capsys.readouterr().err


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("architecture", CLASSES)
def test_there_and_back_through_both_formats(architecture, capsys):
    original = saved(architecture)
    for source, target in (("hf", "a.mdl"), ("a.mdl", "b.ckpt"), ("b.ckpt", "out"), ("hf", "c.ckpt"), ("hf", "copy")):
        run("checkpoint", "convert", source, target)
    again = type(original).from_pretrained("out")
    assert torch.equal(outputs(again), outputs(original))
    assert again.config.id2label == original.config.id2label
    run("checkpoint", "diff", "hf", "a.mdl")
    run("checkpoint", "diff", "a.mdl", "c.ckpt")

    # What `info` shows builds the model that the weights fit.
    report = printed(capsys, "checkpoint", "info", "a.mdl")
    assert report["config"].pop("name") == CLASSES[architecture][0]
    model, weights = registry.get_model(CLASSES[architecture][0])(**report["config"]), load_mdl("a.mdl")["model"]
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    assert report["parameters"] == sum(each.numel() for name, each in model.named_parameters() if name in weights)
    started = PretrainedModel(pretrained="hf")
    assert type(started) is type(model)
    assert_same_weights({name: started.state_dict()[name] for name in weights}, weights)


def test_a_fresh_head_is_named_and_the_body_is_kept():
    original = saved("BertForPreTraining")
    with pytest.warns(UserWarning, match=r"start fresh: model.classifier.weight, model.classifier.bias\.$"):
        model = PretrainedModel(**CLASSIFIER).eval()
    features = original.bert(IDS).pooler_output
    torch.testing.assert_close(model.logits({"input_ids": IDS}), model.model.classifier(features))


def test_a_head_of_another_size_starts_fresh_and_loses_its_labels():
    saved("ViTForImageClassification")
    Path("hf/preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5]}')
    with pytest.warns(UserWarning, match="start fresh: model.classifier"):
        module = Fitting(lambda: PretrainedModel(pretrained="hf", overrides={"num_classes": 5}))
    batches = torch.utils.data.DataLoader([(PIXELS, torch.tensor([4, 0]))], batch_size=None)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    L.Trainer(strategy="wse", callbacks=[ExportToHuggingFace("out")], **options).fit(module, batches)
    again = transformers.ViTForImageClassification.from_pretrained("out")
    torch.testing.assert_close(outputs(again), module.model.eval().logits(PIXELS))
    assert again.config.id2label[4] == "LABEL_4"
    assert json.loads(Path("out/preprocessor_config.json").read_text()) == {"image_mean": [0.5, 0.5, 0.5]}


def test_bert_starts_both_encoders_of_a_retriever():
    states = saved("BertModel")(IDS)[0][:, 0]
    model = PretrainedModel(pretrained="hf", architecture="dpr").eval()
    for embed in (model.embed_questions, model.embed_contexts):
        torch.testing.assert_close(embed({"input_ids": IDS}), states)


def test_nothing_is_read_on_the_meta_device():
    saved("BertForPreTraining")
    Path("hf/model.safetensors").unlink()
    with torch.device("meta"):
        assert PretrainedModel(**CLASSIFIER).model.classifier.weight.shape == (3, 16)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"overrides": {"num_hidden_layers": 1}}, "overrides: .* have no place in the model"),
        ({"overrides": {"num_hidden_layers": 3}}, "overrides: .* are missing"),
        ({"overrides": {"vocab_size": 31}}, "overrides: .* have another shape"),
        ({"overrides": {"dropout": 0.0}}, "overrides: bert cannot take these keys: .*'dropout'"),
        ({"architecture": "t5"}, "a bert model cannot become 't5'. Choose from bert, bert/classifier"),
        ({"architecture": "bert", "implementation": "transformers"}, "only the native encoders"),
    ],
)
def test_wrong_arguments(keys, message):
    saved("BertForPreTraining")
    with pytest.raises(ValueError, match=message):
        PretrainedModel(pretrained="hf", **keys)


def test_what_has_no_counterpart_is_refused(capsys):
    saved("BertForPreTraining")
    with pytest.raises(ValueError, match=r"no decoder\. Start from it with lightning_wse\.models\.PretrainedModel"):
        PretrainedLanguageModel(pretrained="hf")
    assert "--architecture is for" in refusal(capsys, "checkpoint", "convert", "hf", "out", "--architecture=dpr")
    keys = {"encoder_filters": [2, 4]}
    save_mdl({"model": registry.get_model("unet")(**keys).state_dict()}, "a.mdl")
    Path("params.yaml").write_text(yaml.safe_dump({"model": {"name": "unet", **keys}}))
    message = refusal(capsys, "checkpoint", "convert", "a.mdl", "out", "--config", "params.yaml")
    assert "transformers has no model like unet" in message
    assert not Path("out").exists()


def test_a_checkpoint_of_model_zoo_is_read_by_its_params():
    original = saved("BertForPreTraining")
    run("checkpoint", "convert", "hf", "a.mdl")
    stored = load_mdl("a.mdl")
    stored["__metadata__"][0]["params"]["trainer"]["init"]["model"]["mixed_precision"] = True
    save_mdl({key: stored[key] for key in ("model", "__metadata__")}, "theirs.mdl")
    run("checkpoint", "convert", "theirs.mdl", "out")
    assert torch.equal(outputs(type(original).from_pretrained("out")), outputs(original))


def test_the_first_version_of_a_familys_description_still_exports():
    run("checkpoint", "convert", str(Path(__file__).parents[1] / "formats/v1/described-family.mdl"), "out")
    assert transformers.ViTForImageClassification.from_pretrained("out").config.id2label == {0: "cat", 1: "dog"}


@pytest.mark.slow
def test_a_starting_point_fills_a_model_and_tells_of_other_settings():
    saved("BertForSequenceClassification")
    pretrained = PretrainedModel(pretrained="hf")
    module = Fitting(lambda: type(pretrained)(**pretrained._keys() | {"layer_norm_epsilon": 1e-3}), rate=0)
    batch = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "labels": torch.tensor([0, 2])}
    trainer = L.Trainer(strategy="wse", max_epochs=1, logger=False, callbacks=[StartingPoint(pretrained="hf")])
    with pytest.warns(UserWarning, match="layer_norm_epsilon was 1e-12 and is now 0.001"):
        trainer.fit(module, torch.utils.data.DataLoader([batch], batch_size=None))
    assert_same_weights(module.model.state_dict(), pretrained.state_dict())


@pytest.fixture
def task():
    """A pretrained BERT with its tokenizer, and texts to classify. The result writes a Model Zoo file."""
    saved("BertForPreTraining")
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxy"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("hf")
    Path("vocab.txt").write_text("\n".join(words))
    Path("a.csv").write_text("text,label\n" + "".join(f"{words[5 + n]} b c,{n % 3}\n" for n in range(6)))

    def write(model=None, **changes):
        init = {
            "seed": 1,
            "model": model or {"name": "lightning_wse.models.PretrainedModel", **CLASSIFIER},
            "optimizer": {"AdamW": {"lr": 0.01}},
            "loop": {"max_steps": 4},
            "checkpoint": {"steps": 2},
        }
        loader = LOADER | {"data_processor": PROCESSOR}
        sections = {"fit": {"train_dataloader": loader}, "validate": {"val_dataloader": loader}}
        Path("params.yaml").write_text(yaml.safe_dump({"trainer": {"init": init | changes, **sections}}))
        return "params.yaml"

    return write


@pytest.mark.slow
def test_a_file_a_recipe_and_a_program_train_alike_and_export(task, capsys):
    run("config", "validate", task(callbacks=[{"ExportToHuggingFace": {"path": "out"}}]))
    run("fit", "params.yaml")
    trained = load_mdl("model_dir/checkpoint_4.mdl")["model"]
    assert trained["model.classifier.bias"].any()
    run("validate", "params.yaml")
    run("checkpoint", "diff", "model_dir/checkpoint_4.mdl", "out")
    model = PretrainedModel(pretrained="out").eval()
    assert_same_weights(model.state_dict(), trained)
    again = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    torch.testing.assert_close(outputs(again), model.logits({"input_ids": IDS}))
    assert transformers.AutoTokenizer.from_pretrained("out").convert_tokens_to_ids("b") == 6

    run("config", "convert", task(model_dir="native", loop={"max_steps": 2}), "-o", "native.yaml")
    recipe = yaml.safe_load(Path("native.yaml").read_text())
    assert recipe["data"]["init_args"]["train"]["init_args"]["num_labels"] == 3
    run("fit", "native.yaml")
    run("fit", "native.yaml", "--model.loop.max_steps=4")
    assert_same_weights(load_mdl("native/checkpoint_4.mdl")["model"], trained)

    trainer = lightning_wse.Trainer(
        device="CSX",
        model_dir="program",
        model=lambda: PretrainedModel(**CLASSIFIER),
        optimizer=lambda model: lightning_wse.optim.AdamW(model.parameters(), lr=0.01),
        loop=lightning_wse.callbacks.TrainingLoop(max_steps=4),
        seed=1,
    )
    trainer.fit(lightning_wse.DataLoader(registry.get_data_processor(PROCESSOR), **LOADER))
    assert_same_weights(trainer.model.state_dict(), trained)


@pytest.mark.slow
def test_a_second_phase_keeps_the_trained_weights_and_plans(task, capsys):
    whole = yaml.safe_load(Path(task()).read_text())
    run("fit", "params.yaml", "-o", "whole")
    first = yaml.safe_load(Path(task(loop={"max_steps": 2})).read_text())
    Path("phases.yaml").write_text(yaml.safe_dump({"trainer": [first, whole]}))
    assert len(printed(capsys, "plan", "phases.yaml", "--json")["phases"]) == 2
    run("fit", "phases.yaml")
    run("checkpoint", "diff", "whole/checkpoint_4.mdl", "model_dir/checkpoint_4.mdl")


@pytest.mark.slow
def test_a_model_with_running_statistics_is_described_and_resumes(capsys):
    for number, image in enumerate(PIXELS[0].numpy()):
        for folder, array in (("images", image), ("masks", image > 0)):
            Path("cells", folder).mkdir(parents=True, exist_ok=True)
            np.save(f"cells/{folder}/{number}.npy", array)
    keys = {"encoder_filters": [2, 4], "norm_layer": "batch"}
    init = {"model": {"name": "unet", **keys}, "optimizer": {"Adam": {}}, "seed": 1, "checkpoint": {"steps": 1}}
    loader = {"data_processor": "SegmentationDataProcessor", "data_dir": "cells", "batch_size": 2}
    Path("params.yaml").write_text(yaml.safe_dump({"trainer": {"init": init, "fit": {"train_dataloader": loader}}}))
    for folder, steps in (("whole", "2"), ("parts", "1"), ("parts", "2")):
        run("fit", "params.yaml", "-o", folder, "--max_steps", steps)
    run("checkpoint", "diff", "whole/checkpoint_2.mdl", "parts/checkpoint_2.mdl")
    count = sum(each.numel() for each in registry.get_model("unet")(**keys).parameters())
    assert printed(capsys, "checkpoint", "info", "parts/checkpoint_2.mdl")["parameters"] == count


@pytest.mark.slow
def test_a_converted_body_starts_a_file_with_lora(task, capsys):
    run("checkpoint", "convert", "hf", "body.mdl", "--architecture", "bert/classifier")
    assert "lacks model.classifier.weight, model.classifier.bias" in capsys.readouterr().err
    keys = printed(capsys, "checkpoint", "info", "body.mdl")["config"] | {"num_labels": 3}
    lora = {"Lora": {"lora_params": {"r": 2, "target_modules": ["TransformerEncoderLayer"]}}}
    start = ["--checkpoint_path", "body.mdl", "--disable_strict_checkpoint_loading"]
    run("fit", task(keys, callbacks=[lora]), *start)
    run("checkpoint", "convert", "model_dir/checkpoint_4.mdl", "out")
    model = registry.get_model(keys.pop("name"))(**keys)
    lightning_wse.models.make_model_lora(model, lora["Lora"]["lora_params"])
    model.load_state_dict(weights := load_mdl("model_dir/checkpoint_4.mdl")["model"])
    assert all(each.any() for name, each in weights.items() if name.endswith("lora_B"))
    again = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    torch.testing.assert_close(outputs(again), model.eval().logits({"input_ids": IDS}))
    assert Path("out/tokenizer.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("google-bert/bert-base-uncased", "BertForMaskedLM"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("google/vit-base-patch16-224", "ViTForImageClassification"),
    ],
)
def test_a_published_model_comes_back_as_it_was(name, architecture, hub):
    run("checkpoint", "convert", hub(name), "a.mdl")
    run("checkpoint", "convert", "a.mdl", "out")
    original, again = (getattr(transformers, architecture).from_pretrained(each) for each in (name, "out"))
    assert_same_weights(again.state_dict(), original.state_dict())
    assert again.config.id2label == original.config.id2label
    assert Path("out/preprocessor_config.json" if "vit" in name else "out/tokenizer.json").exists()
