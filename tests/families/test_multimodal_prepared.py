"""From raw records, through `preprocess` and the loaders, into the models."""

import json
import math
from pathlib import Path

import pytest
import tokenizers
import torch
import yaml
from PIL import Image
from transformers import PreTrainedTokenizerFast

from lightning_wse import data, models
from lightning_wse.cli import main

pytestmark = pytest.mark.slow
WORDS = ["<eos>", "<unk>", "sky", "is", "blue", "red", "green"]
BLOCKS = {"hidden_size": 8, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 8}
TEXT, VIT = BLOCKS | {"vocab_size": 16}, BLOCKS | {"image_size": 8, "patch_size": 4}


@pytest.fixture(autouse=True)
def _with_a_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained("tok")


def prepare(records, setup, hook, dataset):
    Path("raw.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    setup = {"data": {"type": "local", "source": "raw.jsonl"}, "output_dir": "out", "processes": 1, **setup}
    processing = {"huggingface_tokenizer": "tok", "max_seq_length": 16, "min_sequence_len": 2, **hook}
    Path("prepare.yaml").write_text(yaml.safe_dump({"setup": setup, "processing": processing, "dataset": dataset}))
    assert main(["preprocess", "--config", "prepare.yaml"]) == 0


def scored(labels, mask):
    return [WORDS[each] for each in labels[mask > 0]]


def test_preferences():
    record = {"prompt": "sky is ", "chosen": "blue", "rejected": "red green"}
    prepare([record], {"mode": "dpo"}, {}, {"response_delimiter": ""})
    [batch] = data.DpoHDF5DataProcessor(data_dir="out", batch_size=1).create_dataloader()
    assert scored(batch["chosen_labels"], batch["chosen_attention_mask"]) == ["blue", "<eos>"]
    assert scored(batch["rejected_labels"], batch["rejected_attention_mask"]) == ["red", "green", "<eos>"]
    assert models.DPOModel(policy_model=TEXT)(batch).item() == pytest.approx(math.log(2))


def test_both_multimodal_models_see_the_same_in_captions():
    Path("images").mkdir()
    for color in ("blue", "red"):
        Image.new("RGB", (8, 8), color).save(f"images/{color}.png")
    records = [{"image": f"{color}.png", "caption": f"sky is {color}"} for color in ("blue", "red")]
    keys = {"image_key": "image", "caption_key": "caption"}
    hook = {"read_hook": "lightning_wse.data.hooks:pretraining_image_captions_hook", "read_hook_kwargs": keys}
    dataset = {"is_multimodal": True, "num_patches": 4, "image_start_idx": 0}
    prepare(records, {"mode": "pretraining", "image_dir": "images"}, hook, dataset)
    options = {"data_dir": "out", "img_data_dir": "images", "image_data_size": [3, 8, 8], "batch_size": 2}
    [one] = data.LlavaHDF5MapDataProcessor(**options).create_dataloader()
    [several] = data.MultimodalSimpleHDF5MapDataProcessor(**options, num_workers=1).create_dataloader()
    assert one["image_data"][:, :, 0, 0].tolist() == [[0, 0, 1], [1, 0, 0]]
    assert scored(one["labels"][1], one["loss_mask"][1]) == ["sky", "is", "red", "<eos>"]

    torch.manual_seed(0)
    llava = models.LlavaModel(image_model=VIT, text_model=TEXT, image_start_idx=0)
    torch.manual_seed(0)
    simple = models.MultimodalSimpleModel(image_model_list={"image_models": [{"image_encoder": VIT}]}, text_model=TEXT)
    torch.testing.assert_close(llava.eval()(one), simple.eval()(several))
