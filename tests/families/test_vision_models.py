import json
import math

import numpy as np
import pytest
import torch
import transformers
from family_checks import assert_overfits, assert_streams_exactly, check_shipped, imported, shipped
from PIL import Image
from safetensors.torch import load_file, save_file

from lightning_wse.models._deferred import held_weights
from lightning_wse.models._vision import _hf_vit
from lightning_wse.models._vision._patches import PatchEmbedding
from lightning_wse.models._vision._vit import ViTForClassification, ViTModel

NAME = "vision_transformer"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "image_size": [8, 12], "patch_size": [4, 2]}
TINY = SIZES | {"num_heads": 2, "filter_size": 24}
THEIRS = SIZES | {"num_attention_heads": 2, "intermediate_size": 24, "num_labels": 5}
IMAGES = torch.randn(4, 3, 8, 12, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 4, 2, 1])
OTHER_WAY = {
    "use_conv_patchified_embedding": True,
    "position_embedding_type": "fixed",
    "use_post_embed_layer_norm": True,
    "use_encoder_pooler_layer": True,
    "norm_first": False,
}


def tiny(**keys):
    return ViTForClassification(**TINY | {"num_classes": 5} | keys)


def scrambled(model):
    """So that no bias is zero, and no two norms are alike."""
    torch.manual_seed(1)
    for each in model.parameters():
        each.data.add_(torch.randn_like(each) * 0.2)
    return model.eval()


@pytest.mark.parametrize(
    ("keys", "saving"),
    [
        ({}, {}),
        ({"qkv_bias": False, "hidden_act": "gelu_pytorch_tanh", "head_dim": 4}, {"save_original_format": False}),
    ],
)
def test_an_import_has_transformers_loss_and_gradients(tmp_path, keys, saving):
    theirs = scrambled(transformers.ViTForImageClassification(transformers.ViTConfig(**THEIRS, **keys)))
    theirs.save_pretrained(tmp_path, **saving)
    ours, expected = imported(tmp_path).eval(), theirs(IMAGES, labels=LABELS)
    torch.testing.assert_close(ours.logits(IMAGES), expected.logits)
    torch.testing.assert_close(loss := ours((IMAGES, LABELS)), expected.loss)
    (loss + expected.loss).backward()
    torch.testing.assert_close(
        ours.model.vit_model.embedding_layer.cls_embedding.grad, theirs.vit.embeddings.cls_token.grad[0, 0]
    )
    states = theirs.vit(IMAGES, output_hidden_states=True).hidden_states
    torch.testing.assert_close(ours.model.vit_model(IMAGES, -2), states[-2])
    if not saving:
        back = _hf_vit.to_theirs(held_weights(ours.state_dict()), NAME, ours._keys())
        found = {name: each.load() for name, each in back.items()}
        torch.testing.assert_close(found, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_a_body_without_a_classifier_is_imported(tmp_path):
    theirs = scrambled(transformers.ViTModel(transformers.ViTConfig(**THEIRS)))
    theirs.save_pretrained(tmp_path)
    ours = imported(tmp_path, num_classes=7).eval()
    torch.testing.assert_close(ours.model.vit_model(IMAGES), theirs(IMAGES).last_hidden_state)
    assert ours.logits(IMAGES).shape == (4, 7)

    weights, config = held_weights(load_file(tmp_path / "model.safetensors")), theirs.config.to_dict()
    with pytest.raises(ValueError, match=r"encoder\.layer\.2\..* is missing"):
        _hf_vit.to_ours(weights, config | {"num_hidden_layers": 3}, NAME)
    with pytest.raises(ValueError, match=r"encoder\.layer\.1\..* has no place"):
        _hf_vit.to_ours(weights, config | {"num_hidden_layers": 1}, NAME)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"use_conv_patchified_embedding": True, "position_embedding_type": "fixed", "nonlinearity": "swish"},
        {"position_embedding_type": None, "attention_inner_dim": 8, "attention_dropout_rate": None},
        dict.fromkeys(
            ("use_ffn_bias", "use_ffn_bias_in_attention", "use_embed_proj_bias", "use_bias_in_output"), False
        ),
    ],
)
def test_an_export_has_our_logits(tmp_path, keys):
    ours = scrambled(tiny(**keys))
    (tmp_path / "config.json").write_text(json.dumps(_hf_vit.write(NAME, ours._keys())))
    weights = _hf_vit.to_theirs(held_weights(ours.state_dict()), NAME, ours._keys())
    save_file({name: each.load() for name, each in weights.items()}, tmp_path / "model.safetensors")
    theirs, report = transformers.ViTForImageClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(theirs(IMAGES).logits, ours.logits(IMAGES))


def test_what_the_other_side_cannot_express_is_refused():
    for key, value in {"norm_first": False, "use_encoder_pooler_layer": True, "nonlinearity": "swiglu"}.items():
        with pytest.raises(ValueError, match=f"cannot express {key}="):
            _hf_vit.write(NAME, {key: value})
    for key, value in {"hidden_act": "laplace", "problem_type": "multi_label_classification"}.items():
        with pytest.raises(ValueError, match=f"cannot express {key}="):
            _hf_vit.read({"model_type": "vit", key: value}, None)


@pytest.mark.slow
def test_the_published_model_has_transformers_logits(hub):
    name = hub("google/vit-base-patch16-224")
    images = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with torch.no_grad():
        expected = transformers.ViTForImageClassification.from_pretrained(name)(images).logits
        difference = (imported(name).eval().logits(images) - expected).abs().max()
    print(f"largest difference {difference:.2e}")
    assert difference < 1e-4


def test_fixed_positions_are_waves_of_the_column_and_then_the_row():
    layer = PatchEmbedding([4, 6], 2, 1, 8, position_embedding_type="fixed", prepend_cls_token=True)
    expected = [[0.0] * 8] + [
        [wave(place * rate) for place in (column, row) for wave in (math.sin, math.cos) for rate in (1, 0.01)]
        for row in range(2)
        for column in range(3)
    ]
    torch.testing.assert_close(layer(torch.zeros(1, 1, 4, 6))[0], torch.tensor(expected))
    assert not layer.position_embeddings.weight.requires_grad


def test_the_names_are_model_zoos():
    state = tiny(**OTHER_WAY).state_dict()
    assert all(name.startswith("model.") for name in state)
    names = {name.removeprefix("model.").removesuffix(".weight") for name in state}
    embedding = ("linear_proj", "position_embeddings", "cls_embedding", "post_embed_ln")
    assert {f"vit_model.embedding_layer.{each}" for each in embedding} < names
    assert {"vit_model.encoder.transformer_encoder.layers.1.norm2", "classifier.classifier.ffn.0.linear_layer"} < names


def test_an_encoder_stops_at_its_layer():
    model = ViTModel(**TINY, image_layer_idx=-2, prepend_cls_token=False).eval()
    features = model(IMAGES)
    assert features.shape == (4, 12, 16)
    assert torch.equal(features, model.encoder.transformer_encoder.layers[0](model.embedding_layer(IMAGES)))


@pytest.mark.parametrize("keys", [{}, OTHER_WAY])
def test_streamed_equals_plain(keys):
    assert_streams_exactly(lambda: tiny(**keys), (IMAGES, LABELS))


def test_it_overfits_and_measures_its_accuracy():
    model = assert_overfits(tiny, (IMAGES, LABELS)).eval()
    model((IMAGES, LABELS.int()))
    model((IMAGES[:2], torch.tensor([0, 3])))
    assert model.eval_metrics()["eval/accuracy_cls"].compute() == pytest.approx(5 / 6)
    assert tiny(compute_eval_metrics=False).eval_metrics() == {}


def test_mixed_labels_mix_the_losses():
    model, both = scrambled(tiny()), (LABELS, LABELS.roll(1))
    mixed = 0.75 * torch.eye(5)[both[0]] + 0.25 * torch.eye(5)[both[1]]
    torch.testing.assert_close(
        model((IMAGES, mixed)), 0.75 * model((IMAGES, both[0])) + 0.25 * model((IMAGES, both[1]))
    )


@pytest.mark.parametrize(
    ("keys", "batch", "message"),
    [
        ({"patch_size": 5}, None, "image_size=8 must be a multiple of patch_size=5"),
        ({"image_size": [3, 8, 12]}, None, "image_size must be a height and a width"),
        ({"nonlinearity": "gleu"}, None, "nonlinearity is 'gleu'"),
        ({"hidden_size": 6, "position_embedding_type": "fixed"}, None, "multiple of 4"),
        ({}, {"input_ids": LABELS}, "must be a pair"),
        ({}, (IMAGES.mT, LABELS), r"takes floating-point images of \[3, 8, 12\]"),
        ({}, (IMAGES.byte(), LABELS), "torch.uint8"),
        ({}, (IMAGES, LABELS + 1), "id 5 in labels, but num_classes is 5"),
        ({}, (IMAGES, LABELS.float()), r"must have the shape \[4, 5\]"),
    ],
)
def test_bad_input_is_named(keys, batch, message):
    with pytest.raises(ValueError, match=message):
        tiny(**keys)(batch)


@pytest.mark.parametrize("mixing", [0.0, pytest.param(0.8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", shipped("vision_transformer/params_vit_base_patch_16_imagenet_1k.yaml"))
def test_the_shipped_file_plans_and_trains(shared, capsys, tmp_path, monkeypatch, name, mixing):
    def shrink(model, loaders):
        model |= {"hidden_size": 16, "num_heads": 2, "filter_size": 24, "num_hidden_layers": 1, "patch_size": [56, 56]}
        loaders[0] |= {"mixup_alpha": mixing, "cutmix_alpha": mixing}
        rng = np.random.default_rng(0)
        for loader in loaders:
            for label in ("n01", "n02"):
                (folder := tmp_path / loader["data_dir"] / loader["split"] / label).mkdir(parents=True)
                for index in range(2):
                    Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)).save(folder / f"{index}.JPEG")

    monkeypatch.chdir(tmp_path)
    found = check_shipped(shared, capsys, name, shrink)
    assert found["loss"][0] == pytest.approx(math.log(1000), rel=0.05)
    assert [tag for tag in found if tag.endswith("eval/accuracy_cls")]
