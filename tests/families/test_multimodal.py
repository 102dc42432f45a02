import json

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from family_checks import (
    assert_overfits,
    assert_restarts_exactly,
    assert_streams_exactly,
    check_shipped,
    imported,
    shipped,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_wse.callbacks._parts import split
from lightning_wse.cli import main
from lightning_wse.data import LlavaHDF5MapDataProcessor, MultimodalSimpleHDF5MapDataProcessor
from lightning_wse.models import LlavaModel, MultimodalSimpleModel
from lightning_wse.models._multimodal import _hf_llava

LENGTH = 12
BLOCKS = {"num_hidden_layers": 2, "num_heads": 2, "filter_size": 16}
VIT = BLOCKS | {"hidden_size": 8, "image_size": [8, 8], "patch_size": [4, 4]}
TEXT = BLOCKS | {"hidden_size": 16, "vocab_size": 32, "max_position_embeddings": 64}
ROTARY = TEXT | {"name": "LlamaModel", "position_embedding_type": "rotary", "rotary_dim": 8, "embd_pdrop": 0.0}
PROJECTOR = {"input_unit": 8, "layers_units": [16, 16], "layers_activation": ["gelu", None], "use_bias": True}
NAMES = ("text_input_ids", "loss_mask", "labels", "key_padding_mask", "token_modality_idx")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def llava(**keys):
    return LlavaModel(**{"image_model": VIT, "text_model": ROTARY, "projector": {"image_model": PROJECTOR}} | keys)


def simple(**keys):
    """Two encoders, of four features and of one."""
    coarse = {"image_encoder": VIT | {"hidden_size": 4, "patch_size": 8, "image_layer_idx": 0}}
    towers = [{"image_encoder": VIT}, coarse | {"projection_layer": {"input_unit": 4, "layers_units": [8]}}]
    images = {"image_models": towers, "global_image_projection": PROJECTOR}
    return MultimodalSimpleModel(**{"image_model_list": images, "text_model": ROTARY} | keys)


def batch(several=False):
    generator = torch.Generator().manual_seed(1)
    ids, labels = torch.randint(31, (2, 2, LENGTH), generator=generator)
    mask = torch.tensor([[0] * 6 + [1] * 6, [0] * 7 + [1] * 3 + [0] * 2])
    padding = torch.tensor([[0] * 12, [0] * 10 + [1] * 2])
    found = dict(zip(NAMES, (ids, mask, labels, padding), strict=False))
    if not several:
        return found | {"image_data": torch.randn(2, 3, 8, 8, generator=generator)}
    places = torch.tensor([[range(5), range(6, 11)], [range(2, 7), [LENGTH] * 5]])
    return found | {"image_data": torch.randn(2, 2, 3, 8, 8, generator=generator), "image_data_loc": places}


def save_theirs(text=transformers.LlamaConfig, text_keys=(), **keys):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, hidden_size=8, image_size=8, patch_size=4),
        text_config=text(**sizes, hidden_size=16, vocab_size=32, num_key_value_heads=1, **dict(text_keys)),
        image_token_index=31,
        **keys,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    for each in model.parameters():
        each.data += 0.2 * torch.randn_like(each)
    model.save_pretrained("theirs")
    return model


def their_logits(model, given, start=1, count=4):
    ids = given["text_input_ids"].clone()
    ids[:, start : start + count] = model.config.image_token_index
    return model(ids, given["image_data"], 1 - given["key_padding_mask"]).logits


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"vision_feature_layer": 2, "vision_feature_select_strategy": "full", "multimodal_projector_bias": False},
        {"text": transformers.MistralConfig, "text_keys": {"sliding_window": 6}, "tie_word_embeddings": True},
    ],
)
def test_llava_comes_from_transformers_and_goes_back(keys):
    theirs, given = save_theirs(**keys), batch()
    given["key_padding_mask"][0, 8] = 1
    count = 4 + ("vision_feature_layer" in keys)
    ours, expected = imported("theirs", image_start_idx=2).eval(), their_logits(theirs, given, 2, count)
    torch.testing.assert_close(ours.logits(given), expected)
    for each in (given, batch()):  # With a hidden token in the text, and with padding only at the end.
        losses = F.cross_entropy(their_logits(theirs, each, 2, count).mT, each["labels"], reduction="none")
        torch.testing.assert_close(ours(each), losses[each["loss_mask"] > 0].mean())

    assert main(["checkpoint", "convert", "theirs", "ours.mdl"]) == 0
    assert main(["checkpoint", "convert", "ours.mdl", "back"]) == 0
    back, report = transformers.LlavaForConditionalGeneration.from_pretrained("back", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(their_logits(back, given, 2, count), their_logits(theirs, given, 2, count))
    written = _hf_llava.write("llava", ours._keys())
    (fresh := type(back)(transformers.LlavaConfig(**written)).eval()).load_state_dict(back.state_dict())
    torch.testing.assert_close(their_logits(fresh, given, 2, count), their_logits(theirs, given, 2, count))


def test_what_transformers_cannot_express_is_named():
    config = save_theirs().config.to_dict()
    keys = _hf_llava.read(config, None)[1]
    for change, message in (
        ({"image_model": VIT}, "image_model: CLIP's image encoder cannot express use_conv_patchified_embedding=False"),
        ({"text_model": keys["text_model"] | {"embeddings_scale": 2}}, "can express embeddings_scale=2"),
        ({"projector": {"image_model": {"input_unit": 8, "layers_units": [16]}}}, "only two layers"),
    ):
        with pytest.raises(ValueError, match=message):
            _hf_llava.write("llava", keys | change)
    with pytest.raises(ValueError, match=r"vision_feature_layer is \[1, 2\]"):
        _hf_llava.read(config | {"vision_feature_layer": [1, 2]}, None)


@pytest.mark.slow
def test_the_two_halves_can_start_from_their_own_pretrained_models():
    theirs, given = save_theirs(), batch()
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(
            vision_config=theirs.config.vision_config.to_dict(),
            text_config={"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8},
        )
    )
    clip.vision_model.load_state_dict(theirs.model.vision_tower.state_dict())
    clip.save_pretrained("clip")
    llama = transformers.LlamaForCausalLM(theirs.config.text_config)
    llama.model, llama.lm_head = theirs.model.language_model, theirs.lm_head
    llama.save_pretrained("llama")
    ours = llava(
        image_model={"pretrained": "clip"}, text_model={"pretrained": "llama"}, image_feature_select_layer_idx=-2
    )
    projectors = ours.model.projector_image_model, theirs.model.multi_modal_projector
    for own, other in zip(*(each.parameters() for each in projectors), strict=True):
        own.data.copy_(other)
    torch.testing.assert_close(ours.eval().logits(given), their_logits(theirs, given))
    assert "pretrained" not in json.dumps(ours._keys())
    towers = {"image_models": [{"image_encoder": {"pretrained": "clip"}}], "global_image_projection": PROJECTOR}
    several = simple(image_model_list=towers)
    assert "pretrained" not in json.dumps(several._keys())
    MultimodalSimpleModel(**several._keys()).load_state_dict(several.state_dict())


def test_the_features_of_each_encoder_go_to_their_places():
    model, given, seen = simple().eval(), batch(several=True), []
    model.model.text_model.transformer_decoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(given)
    expected = model.model.text_model.embedding_layer(given["text_input_ids"]).clone()
    (fine, _), (coarse, widen) = model.model.image_model.image_model_list
    for sample, slot, start in ((0, 0, 0), (0, 1, 6), (1, 0, 2)):
        image = given["image_data"][sample, slot][None]
        features = torch.cat([fine(image, 1)[0, 1:], widen(coarse(image, 0))[0, 1:]])
        expected[sample, start : start + 5] = model.model.image_model.projection(features)
    torch.testing.assert_close(seen[0], expected)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("build", [llava, simple])
def test_it_overfits(build):
    assert_overfits(build, batch(build is simple), steps=50)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("build", "freeze"), [(llava, ["^image_model", "^text_model"]), (llava, []), (simple, [])])
def test_it_streams_exactly(build, freeze):
    assert_streams_exactly(lambda: build(freeze=freeze), batch(build is simple))


@pytest.mark.parametrize("keys", [{}, {"loss_scaling": "batch_size", "loss_weight": 0.5}])
def test_micro_batches_add_up_to_the_loss(keys):
    model, given = llava(**keys).eval(), batch()
    losses = F.cross_entropy(model.logits(given).mT, given["labels"], reduction="none")[given["loss_mask"] > 0]
    expected = losses.sum() / 4 if keys else losses.mean()
    torch.testing.assert_close(sum(model(part.batch) * part.share for part in split(model, given, 1)), expected)


def trained(model, given):
    model(given).backward()
    assert all((each.grad is not None) == each.requires_grad for each in model.parameters())
    return [name for name, each in model.named_parameters() if each.requires_grad]


def test_freeze_searches_the_names_of_modules_and_parameters():
    names = trained(llava(freeze=["^image_model", "^text_model$", "bias$"]), batch())
    assert names == [f"model.projector_image_model.ffn.{index}.linear_layer.weight" for index in (0, 1)]
    names = trained(simple(freeze=["^image_model.image_model_list.0", "^text_model"]), batch(several=True))
    assert {name.split(".")[2] for name in names} == {"image_model_list", "projection"}
    assert "model.image_model.image_model_list.1.1.ffn.0.linear_layer.weight" in names
    names = trained(llava(freeze=r"^(?!text_model.*0\.norm1)"), batch())
    assert names == [f"model.text_model.transformer_decoder.layers.0.norm1.{kind}" for kind in ("weight", "bias")]


def test_an_encoders_section_may_have_the_compilers_keys():
    towers = {"image_models": [{"image_encoder": VIT | {"mixed_precision": True}}]}
    keys, idle = MultimodalSimpleModel._from_file({"image_model_list": towers})
    assert keys == {"image_model_list": {"image_models": [{"image_encoder": VIT}]}}
    assert idle == ["image_model_list.image_models[0].image_encoder.mixed_precision"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"freeze": ["^model.text"]}, "freeze: '.model.text' matches nothing"),
        ({"freeze": ["*.bias"]}, "is not a regular expression"),
        ({"projector": None}, "features have the width 8, and text_model has the hidden_size 16"),
        ({"projector": {"image_model": PROJECTOR | {"input_unit": 4}}}, "projector.image_model.input_unit is 4"),
        ({"image_model": {"patch_siz": 4}}, "image_model.patch_siz: unknown key. Did you mean 'patch_size'"),
        ({"image_start_idx": 9}, "from image_start_idx=9 on, do not fit in 12 tokens"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        llava(**keys)(batch())


def write(folder, count=5, length=LENGTH, start=1, slots=None):
    """Sample i has the token i and, unless it is sample 1, an image of the grey 10 i."""
    folder.mkdir(exist_ok=True)
    rows = np.zeros((count, 5, length), np.int32)
    rows[:, 0], rows[:, 1, -4:], rows[:, 2] = np.arange(count)[:, None], 1, 7
    names = np.full((count, slots or 1), "None", object)
    places = np.full((count, slots or 1, 4), length)
    for index in set(range(count)) - {1}:
        Image.new("L", (10, 6), 10 * index).save(folder / f"é{index}.png")
        names[index, 0], places[index, 0] = f"é{index}.png", range(start, start + 4)
    for name, part in (("a", slice(2)), ("b", slice(2, None))):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["data"], file["img_data_loc"] = rows[part, : 5 if slots else 4], places[part]
            file.create_dataset("img_path", data=names[part] if slots else names[part, 0], dtype=h5py.string_dtype())
    sizes = {"image_data_size": [3, 8, 8], "transforms": [{"name": "resize", "size": [8, 8]}]}
    return {"data_dir": str(folder), "img_data_dir": str(folder), "batch_size": 2, **sizes}


def test_a_batch_has_the_rows_and_their_images(tmp_path):
    options = write(tmp_path / "one") | {"batch_size": 6, "drop_last": False, "pad_last": True}
    [found] = LlavaHDF5MapDataProcessor(**options).create_dataloader()
    assert list(found) == [*NAMES[:4], "image_data"]
    assert found["loss_mask"].sum(1).tolist() == [4, 4, 4, 4, 4, 0]
    greys = torch.tensor([0, 0, 20, 30, 40, 0]) / 255
    torch.testing.assert_close(found["image_data"], greys.view(6, 1, 1, 1).expand(6, 3, 8, 8))

    options |= write(tmp_path / "two", slots=2) | {"batch_size": 6, "max_num_img": 2}
    [found] = MultimodalSimpleHDF5MapDataProcessor(**options).create_dataloader()
    assert list(found) == [*NAMES, "image_data", "image_data_loc"]
    torch.testing.assert_close(found["image_data"].mean((2, 3, 4)), torch.stack([greys, 0 * greys], 1))
    assert found["image_data_loc"][:, :, 0].tolist() == [[1, 12], [12, 12], [1, 12], [1, 12], [1, 12], [12, 12]]


def test_an_image_stays_with_its_text_in_any_subset_and_order(tmp_path):
    options = write(tmp_path / "d", count=8)

    @settings(max_examples=10)
    @given(st.sampled_from(["0.25-1.0", "0.0-0.125,0.5-0.875"]), st.integers(0, 99), st.none() | st.integers(2, 11))
    def check(subset, seed, count):
        keys = {"data_subset": subset, "shuffle": True, "shuffle_seed": seed, "num_samples": count}
        for found in LlavaHDF5MapDataProcessor(**options | keys).create_dataloader():
            torch.testing.assert_close(found["image_data"][:, 0, 0, 0] * 255, 10.0 * found["text_input_ids"][:, 0])

    check()


@pytest.mark.parametrize("kind", [LlavaHDF5MapDataProcessor, MultimodalSimpleHDF5MapDataProcessor])
def test_a_loader_restarts_exactly_with_random_transforms(tmp_path, kind):
    options = write(tmp_path / "d", slots=1) | {"shuffle": True, "shuffle_seed": 2}
    options["transforms"] += [{"name": "to_tensor"}, {"name": "random_erase", "p": 1.0, "value": "random"}]
    assert_restarts_exactly(lambda: kind(**options))


def test_bad_data_is_reported_with_its_file_and_row(tmp_path):
    options = write(tmp_path / "d", slots=2)

    def read(kind=LlavaHDF5MapDataProcessor, **keys):
        return kind(**options | keys).create_dataloader()

    with pytest.raises(ValueError, match=r"a\.h5, row 0: the image é0\.png is \[3, 6, 10\] after the transforms"):
        read(transforms=None)
    with pytest.raises(ValueError, match=r"max_num_img is 1, but .*a\.h5 has 2 a sample"):
        read(MultimodalSimpleHDF5MapDataProcessor)
    with pytest.warns(UserWarning, match="start at position 1, but the model puts them at image_start_idx=3"):
        read(image_start_idx=3)
    (tmp_path / "d/é3.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"b\.h5, row 1: the image .*é3\.png cannot be read"):
        read()
    (tmp_path / "d/é2.png").unlink()
    (tmp_path / "d/é4.png").unlink()
    with pytest.raises(OSError, match=r"b\.h5, row 0: there is no image .*é2\.png \(2 missing in all"):
        read()
    with pytest.raises(OSError, match=r"b\.h5, row 2: there is no image .*é4\.png \(1 missing in all"):
        read(data_subset="0.0-0.4,0.8-1.0")
    with h5py.File(tmp_path / "d/c.h5", "w") as file:
        file["data"] = np.zeros((1, 5, LENGTH), np.int32)
    with pytest.raises(ValueError, match=r"c\.h5 has no dataset 'img_path'"):
        read()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    shipped(
        "multimodal_simple/params_mm_llava_llama2_7b_phase1.yaml",
        "llava/params_llava_v1p5_pretrain_7b_phase1_MSL2K.yaml",
        "llava/params_llava_v1p5_pretrain_7b_phase2_MSL2K.yaml",
        "llava/params_llava_v1p5_pretrain_13b_phase1_MSL2K.yaml",
    ),
)
def test_a_shipped_file(shared, capsys, tmp_path, name):
    def shrink(model, loaders):
        if towers := model.get("image_model_list"):
            encoder, projector = towers["image_models"][0]["image_encoder"], towers["global_image_projection"]
        else:
            encoder, projector = model["image_model"], model["projector"]["image_model"]
        encoder |= VIT
        projector |= PROJECTOR
        model["text_model"] |= TEXT | {"rotary_dim": 8}
        data = write(tmp_path / "d", length=48, start=model.get("image_start_idx", 1), slots=towers and 1)
        for loader in loaders:
            loader |= data | {
                "transforms": [each | {"size": 8} if "size" in each else each for each in loader["transforms"]]
            }

    check_shipped(shared, capsys, name, shrink)
