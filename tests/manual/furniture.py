"""Files that the pages take for granted. A tiny model in a folder of the same name stands in for one on the hub."""

import json
import shutil
import string
from pathlib import Path

import h5py
import numpy as np
import tokenizers
import transformers
from PIL import Image

WORDS = ["the", "weights", "stream", "through", "one", "layer", "at", "a", "time", "and", "come", "back", "."]
SENTENCE = " ".join(WORDS)
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CHAT = "{% for each in messages %}<s>{{ each.role }}\n{{ each.content }}</s>{% endfor %}"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def records(path, record, count=4):
    write(path, json.dumps([record] * count) if path.endswith(".json") else f"{json.dumps(record)}\n" * count)


def project():
    shutil.copy(Path(__file__).with_name("users_project.py"), "my_project.py")


def tokens(*folders, length=16, rows=3):
    """In the sample layout, whose rows come in threes: ids, mask and labels."""
    data = np.random.default_rng(0).integers(1, 256, (64, rows, length), dtype="int32")
    data[:, 1::3] = 1
    for folder in folders:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with h5py.File(f"{folder}/tokens.h5", "w") as file:
            file["data"] = data


def tokenizer(folder):
    """One token for each byte."""
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
    names = [*special.values(), "<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: at for at, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT, **special)
    made.save_pretrained(folder)
    return len(made)


def _decoder(folder, kind, **keys):
    keys |= {"vocab_size": tokenizer(folder), "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **keys)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def gpt2():
    _decoder("openai-community/gpt2", "gpt2")


def smollm():
    _decoder("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", intermediate_size=32, max_position_embeddings=8192)


def bert():
    """Also its `vocab.txt`, and labelled texts in `a.csv`."""
    folder, pieces = "google-bert/bert-base-uncased", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.BertConfig(vocab_size=len(pieces), intermediate_size=32, **SIZES)
    transformers.BertForPreTraining(config).save_pretrained(folder)
    transformers.BertTokenizer({piece: at for at, piece in enumerate(pieces)}).save_pretrained(folder)
    write("vocab.txt", "\n".join(pieces))
    write("a.csv", "text,label\nthe weights,0\none layer,1\n")


def raw_text():
    gpt2()
    tokenizer("my/model")
    records("corpus/a.jsonl", {"text": SENTENCE, "body": SENTENCE}, 40)
    turns = [{"role": "user", "content": "What streams?"}, {"role": "assistant", "content": SENTENCE}]
    records("chat.jsonl", {"messages": turns}, 16)


def raw_inputs_of_the_families():
    bert()
    for folder in ("my/model", "my/esm2", "my/tokenizer", "google-t5/t5-small"):
        tokenizer(folder)
    for name in ("books/a.txt", "books/b.txt", "c4/a.txt", "train.en", "train.de"):
        write(name, f"{SENTENCE}\n" * 8)
    write("proteins.fasta", f">first\n{string.ascii_uppercase}\n")
    passages = [{"title": "layer", "text": SENTENCE}], [{"title": "time", "text": "come back"}]
    records(
        "nq-train.json", {"question": "the weights", "positive_ctxs": passages[0], "hard_negative_ctxs": passages[1]}
    )
    turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "A red square."}]
    records("llava.json", {"image": "red.png", "conversations": turns})
    Path("images").mkdir()
    Image.new("RGB", (8, 8), "red").save("images/red.png")


def hellaswag():
    question = {"activity_label": "Streaming", "ctx_a": "The weights", "ctx_b": "stream", "label": "0"}
    records("hellaswag.jsonl", question | {"endings": ["through.", "back.", "on.", "off."]}, 2)
