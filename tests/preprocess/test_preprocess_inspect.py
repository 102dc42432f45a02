"""`preprocess inspect`."""

import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from raw_files import preprocess, texts, write

from lightning_wse.cli import main
from lightning_wse.data import GptHDF5DataProcessor

pytestmark = pytest.mark.usefixtures("tokenizer")
MARKUP = '</pre><script>alert(1)</script><img src=x onerror="y"> &lt; {{ 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else None, data))


def shown(capsys, *options, status=0):
    capsys.readouterr()
    assert main(["preprocess", "inspect", "out", *options]) == status
    return capsys.readouterr()[bool(status)]


def test_the_terminal_shows_documents_tokens_labels_and_loss(capsys):
    pairs = [{"prompt": "the keeper", "completion": " turns home"}, {"prompt": "a boat", "completion": " \x1b[2J sea"}]
    preprocess(
        write(pairs),
        "--mode",
        "finetuning",
        "--use_vsl",
        "--min_sequence_len=0",
        "--sep_token=null",
        "--use_ftfy=false",
    )
    text = shown(capsys)
    lines = [line.split() for line in text.splitlines()]
    assert ["token", "<bos>", "the", "·keeper", "·turns", "·home", "<eos>"] in lines
    assert ["label", "the", "·keeper", "·turns", "·home", "<eos>", "<bos>"] in lines
    assert ["loss", "0", "0", "1", "1", "1", "0"] in lines
    assert "no loss   <bos>a boat\n  loss       \\x1b[2J sea<eos>" in text.partition("document 2")[2]
    assert "\x1b" not in text


def test_data_stays_text_in_the_page(capsys):
    preprocess(
        write([{"prompt": "the keeper", "completion": MARKUP}]), "--mode", "finetuning", "--use_ftfy=false", length=128
    )
    for _ in range(2):
        shown(capsys, "--html", "page.html")
    page = Page("page.html")
    assert ("mark", f"{MARKUP}<eos>") in page.texts
    assert not {"script", "img", "link", "a"} & {*page.tags}
    assert "is not a page of samples" in shown(capsys, "--html", "raw.jsonl", status=2)


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"prompt": "a", "chosen": "sea", "rejected": "salt"}, ["--mode", "dpo"], "Sample 0, rejected"),
        (texts(1)[0], ["--training_objective=mlm", "--mlm_with_gather=true"], "<mask>"),
        (texts(1)[0], ["--training_objective=mlm"], "<mask>"),
    ],
)
def test_other_layouts(capsys, record, options, expected):
    preprocess(write([record]), *options, length=128)
    assert expected in shown(capsys)


def test_samples_are_chosen_across_files(capsys):
    rows = preprocess(write(texts(20)), "--write_chunk_size=1")
    text = shown(capsys, "--samples", "3-4, 9")
    assert [line.split()[1] for line in text.splitlines() if line.startswith("Sample")] == ["3", "4", "9"]
    assert "Sample 9 (output_chunk_00004.h5, row 1)" in text
    assert f"The {len(rows)} samples count from 0" in shown(capsys, "--samples", "0-999999", status=2)


def test_code_that_the_data_names_is_not_imported(capsys):
    options = ["--source", write(["sea"]), "--custom_tokenizer=own:Bytes", "-o", "out"]
    assert main(["preprocess", *options]) == 0
    assert "[115]" in shown(capsys)


def test_a_dataset_of_format_version_1_opens(capsys):
    shutil.copytree(Path(__file__).parents[1] / "formats/v1/preprocessed", "out")
    [batch] = GptHDF5DataProcessor(data_dir="out", batch_size=3, shuffle=False).create_dataloader()
    assert bytes(batch["input_ids"].flatten().tolist()) == b"A keeper tends her lamp."
    assert "[65][32][107]" in shown(capsys).replace("\n  loss      ", "")
