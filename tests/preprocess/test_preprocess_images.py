"""Text with images, from raw files to a model's loss."""

import io
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import yaml
from family_files import BLOCKS, DECODER, all_of, assert_trains
from PIL import Image
from raw_files import counts, preprocess, refusal, stored, write

from lightning_wse.cli import main
from lightning_wse.data import LlavaHDF5MapDataProcessor, MultimodalSimpleHDF5MapDataProcessor, RawDatasetProcessor
from lightning_wse.models import LlavaModel, MultimodalSimpleModel

COLORS = {"red.png": (255, 0, 0), "sub/grün.png": (0, 255, 0), "blue.png": (0, 0, 255)}
RED, GREEN, BLUE = COLORS
IMAGES = ("--image_dir=images", "--num_patches=4", "--min_sequence_len=0", "--sep_token=null")
LLAVA = (*IMAGES, "--read_hook", "finetuning_llava")
CAPTIONS = (*IMAGES, "--read_hook", "pretraining_image_captions")
READING = {"data_dir": "out", "img_data_dir": "images", "image_data_size": [3, 8, 8]}
READING |= {"transforms": [{"name": "to_tensor"}]}
VIT = BLOCKS | {"image_size": [8, 8], "patch_size": [4, 4]}
PROJECTOR = {"input_unit": 8, "layers_units": [8]}


@pytest.fixture(autouse=True)
def _images(tokenizer):
    Path("images/sub").mkdir(parents=True)
    for name, color in COLORS.items():
        Image.new("RGB", (8, 8), color).save(Path("images", name))


def talk(image, *said):
    messages = [{"from": ("human", "gpt")[at % 2], "value": each} for at, each in enumerate(said)]
    return {"conversations": messages} | ({"image": image} if image else {})


def shown(tokenizer):
    """Each row's inputs with its images' names, and what it learns."""
    found = []
    for data, names, places in zip(stored(), stored(name="img_path"), stored(name="img_data_loc"), strict=True):
        ids, loss, labels, hidden, is_image = data
        assert np.flatnonzero(is_image).tolist() == places[places < len(ids)].tolist()
        assert not (loss[:-1] * is_image[1:]).any()
        starts = {int(place[0]): f"[{name.decode()}]" for name, place in zip(names, places, strict=True)}
        parts = [starts.get(at, "") if is_image[at] else tokenizer.decode(ids[at]) for at in np.flatnonzero(1 - hidden)]
        found.append(("".join(parts), tokenizer.decode(labels[loss > 0])))
    return found


def colors(batch):
    return (batch["image_data"][..., 0, 0] * 255).int().tolist()


def test_a_model_zoo_file_for_llavas_first_phase(tokenizer, capsys):
    records = [talk(RED, "Describe.\n<image>", "a lamp"), talk(GREEN, "<image>\nWhat?", "the sea")]
    Path("raw.json").write_text(json.dumps(records, indent=2))
    hook = "cerebras.modelzoo.data_preparation.data_preprocessing.hooks:finetuning_llava_hook_prompt_completion"
    keys = {"multi_turn_key": "conversations", "image_key": "image", "image_token": "<image>", "phase": 1}
    setup = {"data": {"source": "raw.json", "type": "local"}, "mode": "finetuning", "output_dir": "out"}
    processing = {"huggingface_tokenizer": "tok", "max_seq_length": 16, "min_sequence_len": 2, "write_in_batch": True}
    document = {
        "setup": setup | {"image_dir": "images", "processes": 1},
        "processing": processing | {"read_hook": hook, "read_hook_kwargs": keys},
        "dataset": {"is_multimodal": True, "max_num_img": 1, "num_patches": 4, "sep_token": None},
    }
    Path("file.yaml").write_text(yaml.safe_dump(document))
    assert main(["preprocess", "file.yaml"]) == 0
    assert "needs `image_start_idx: 1`" in capsys.readouterr().err
    assert shown(tokenizer) == [(f"<bos>[{RED}]a lamp", "a lamp<eos>"), (f"<bos>[{GREEN}]the sea", "the sea<eos>")]
    batch = all_of(LlavaHDF5MapDataProcessor, **READING)
    assert colors(batch) == [[255, 0, 0], [0, 255, 0]]
    text = DECODER | {"name": "llama"}
    assert_trains(LlavaModel(image_model=VIT, text_model=text, projector={"image_model": PROJECTOR}), batch)
    assert main(["preprocess", "inspect", "out"]) == 0
    assert f"Sample 1, with {GREEN}" in capsys.readouterr().out


def test_a_conversation_with_several_images(tokenizer, capsys):
    records = [
        talk([RED, BLUE], "is <image> or <image> a boat", "salt"),
        talk([BLUE, GREEN], "a <image>", "sea", "<image>", "wind"),
        talk(RED, "why", "glass"),
        talk(None, "why", "bread"),
        talk([RED] * 3, "why", "reef"),
    ]
    preprocess(write(records), *LLAVA, "--max_num_img=2", "--read_hook_kwargs={system_prompt: home}", length=64)
    start, answer = "<bos><start>system\nhome<end>\n<start>user\n", "<end>\n<start>assistant\n"
    assert shown(tokenizer) == [
        (f"{start}is [{RED}] or [{BLUE}] a boat{answer}salt<end>", "salt<end>"),
        (f"{start}[{BLUE}]a{answer}sea<end>\n<start>user\n[{GREEN}]{answer}wind<end>", "sea<end>wind<end>"),
        (f"{start}[{RED}]why{answer}glass<end>", "glass<end>"),
        (f"{start}why{answer}bread<end>", "bread<end>"),
    ]
    assert counts()["skipped"] == {"more images than max_num_img": 1}
    assert "Only `multimodal_simple`" in capsys.readouterr().err
    batch = all_of(MultimodalSimpleHDF5MapDataProcessor, **READING, max_num_img=2)
    assert colors(batch)[::2] == [[[255, 0, 0], [0, 0, 255]], [[255, 0, 0], [0, 0, 0]]]
    towers = {"image_models": [{"image_encoder": VIT}], "global_image_projection": PROJECTOR}
    model = MultimodalSimpleModel(image_model_list=towers, text_model=DECODER | {"name": "llama"}, loss_weight=1.0)
    assert_trains(model, batch)


def test_with_a_fixed_place_llava_overwrites_no_text(tokenizer):
    records = [talk(RED, "<image>" + "salt " * 40, "sea"), talk(None, "why", "bread")]
    data = preprocess(
        write(records), *LLAVA, "--image_start_idx=1", "--truncate_to_msl={max_turn_length: 2}", length=48
    )
    (first, learned), (second, _) = shown(tokenizer)
    assert (first[:28], learned) == (f"<bos>[{RED}]<start>system\n", "sea<end>")
    assert second.startswith("<bos><start>system")
    assert data[:, 3, :6].tolist() == [[0] * 6, [0, 1, 1, 1, 1, 0]]
    model = LlavaModel(image_model=VIT, text_model=DECODER | {"name": "llama"}, projector={"image_model": PROJECTOR})
    assert torch.isfinite(model(all_of(LlavaHDF5MapDataProcessor, **READING)))


def test_a_region_can_be_hidden_from_attention(tokenizer):
    options = ("--read_hook", "finetuning_llava_hook_prompt_completion", "--semantic_attention_mask={image: false}")
    [row] = preprocess(write([talk(RED, "<image>why", "sea")]), *IMAGES, *options)
    assert row[3:, :6].tolist() == [[0, 1, 1, 1, 1, 0]] * 2


def test_documents_share_rows_up_to_the_number_of_images(tokenizer):
    records = [{"image": name, "caption": "the sea"} for name in COLORS]
    preprocess(write(records), *CAPTIONS, "--max_num_img=2")
    assert [text for text, _ in shown(tokenizer)] == [
        f"<bos>[{RED}]the sea<eos><bos>[{GREEN}]the sea",
        f"<bos>[{BLUE}]the sea",
    ]
    assert colors(all_of(MultimodalSimpleHDF5MapDataProcessor, **READING, max_num_img=2))[1] == [[0, 0, 255], [0] * 3]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("length", "most"), [(9, 1), (7, 3), (11, 2), (13, 2), (32, 1)])
def test_a_long_document_is_cut_between_images_and_loses_nothing(tokenizer, length, most):
    Path("mixed.py").write_text("def hook(record):\n    return [{'content': record['parts']}]\n")
    texts = ["the sea boat turns", " a lamp", " salt" * 12]
    parts = [each for name, text in zip(COLORS, texts, strict=True) for each in ({"text": text}, {"image": name})]
    options = ("--read_hook", "mixed:hook", "--mode", "pretraining", "--is_multimodal=true", f"--max_num_img={most}")
    preprocess(write([{"parts": parts}]), *IMAGES, *options, length=length)
    inputs, learned = map("".join, zip(*shown(tokenizer), strict=True))
    assert inputs == "<bos>" + "".join(f"{text}[{name}]" for name, text in zip(COLORS, texts, strict=True))
    assert learned == "".join(texts) + "<eos>"


@pytest.mark.parametrize("form", ["parquet", "dataset", "list"])
def test_images_inside_the_data_are_stored_in_the_folder(form):
    images = [{"bytes": Path("images", name).read_bytes(), "path": None} for name in (RED, BLUE, RED)]
    table = datasets.Dataset.from_dict({"image": [[each] if form == "list" else each for each in images]})
    table = table.add_column("caption", ["the sea"] * 3)
    table = table.cast_column("image", datasets.Sequence(datasets.Image()) if form == "list" else datasets.Image())
    table.to_parquet("raw.parquet") if form == "parquet" else table.save_to_disk("raw")
    source = ("raw.parquet",) if form == "parquet" else ("raw", "--type=huggingface")
    preprocess(*source, *IMAGES, "--image_dir=new", "--read_hook", "finetuning_image_captions")
    assert len([*Path("new").iterdir()]) == 2
    batch = all_of(LlavaHDF5MapDataProcessor, **READING | {"img_data_dir": "new"})
    assert colors(batch) == [[255, 0, 0], [0, 0, 255], [255, 0, 0]]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (talk("gone.png", "<image>", "sea"), "there is no image images/gone.png"),
        (talk("short.png", "<image>", "sea"), "the image images/short.png cannot be read"),
        (talk("sub", "<image>", "sea"), "the image images/sub cannot be read"),
        (talk(7, "<image>", "sea"), "an image must be a file's name or its bytes, and is 7"),
        (talk(None, "<image>", "sea"), "the user's messages have '<image>' 1 times, and the field 'image' has 0"),
        (talk(RED, "\ue0020\ue003", "sea"), "its text has"),
    ],
)
def test_a_bad_image_is_reported_with_its_file_and_row(capsys, record, expected):
    Image.effect_noise((32, 32), 50).save(whole := io.BytesIO(), "PNG")
    Path("images/short.png").write_bytes(whole.getvalue()[:200])
    source = write([talk(RED, "<image>", "sea"), record])
    assert f"raw.jsonl, line 2: {expected}" in refusal(capsys, source, *LLAVA, length=48)
    assert len(preprocess(source, *LLAVA, "--skip_bad_records", length=48)) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--num_patches=31"], "leaves no room for text"),
        (["--num_patches=0"], "dataset.num_patches"),
        (["--max_num_img=2", "--image_start_idx=1"], "max_num_img must be 1"),
        (["--semantic_loss_weight={image: 1}"], "patches are not predicted"),
        (["--inverted_mask=true"], "no inverted mask"),
        (["--training_objective=mlm"], "only with plain pretraining"),
    ],
)
def test_a_bad_setting_for_images(capsys, options, expected):
    assert expected in refusal(capsys, write([{"image": RED, "caption": "sea"}]), *CAPTIONS, *options)


def test_a_recipe_cannot_take_raw_images():
    with pytest.raises(ValueError, match="the family's own processor"):
        RawDatasetProcessor(
            source="raw", read_hook="finetuning_llava", preprocessing={"setup": {"image_dir": "images"}}, batch_size=1
        )


def test_workers_and_shuffling_keep_each_image_with_its_text(tokenizer):
    records = [{"image": [*COLORS][at % 3], "caption": f"the sea {at}"} for at in range(60)]
    options = ("--processes", 2, "--read_chunk_size=1", "--write_chunk_size=8", "--shuffle")
    preprocess(write(records), *CAPTIONS, *options)
    found, expected = [text for text, _ in shown(tokenizer)], ["<bos>[{image}]{caption}".format(**e) for e in records]
    assert found != expected
    assert sorted(found) == sorted(expected)
    assert len([*Path("out").glob("*.h5")]) > 1
