import shutil
import sys
from pathlib import Path

import pytest
import tokenizers
from raw_files import BOS, texts
from transformers import AutoTokenizer, PreTrainedTokenizerFast

TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<start>system\nBe the keeper<end>\n{% endif %}"
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
)
SPECIAL = ["<eos>", "<bos>", "<start>", "<end>", "<mask>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"]


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """Byte-level BPE that puts BOS first, as Llama 3's does."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=384, special_tokens=SPECIAL, initial_alphabet=alphabet)
    backend.train_from_iterator(texts(50), trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    names = {"eos_token": "<eos>", "bos_token": "<bos>", "mask_token": "<mask>"}
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names).save_pretrained(folder)
    return folder


@pytest.fixture
def tokenizer(tmp_path, monkeypatch, tokenizer_folder):
    """It is in the folder `tok`, and the user's own code in `own.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(tokenizer_folder, "tok")
    shutil.copy(Path(__file__).with_name("raw_classes.py"), "own.py")
    yield AutoTokenizer.from_pretrained("tok")
    sys.modules.pop("own", None)
