"""Small runs of a SimpleTrainConfig, and what they leave."""

import copy
import functools
import tempfile
from pathlib import Path

import lightning as L
import torch
from harness import PATHS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_wse import SimpleTrainConfig, WSEStrategy
from lightning_wse.models import LanguageModel

VOCABULARY, LENGTH = 32, 8
LLAMA = {
    **{"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 4, "filter_size": 24},
    **{"max_position_embeddings": 16, "position_embedding_type": "rotary", "rotary_dim": 4, "norm_type": "rmsnorm"},
    **{"nonlinearity": "swiglu", "share_embedding_weights": False, "dropout_rate": 0.0, "attention_dropout_rate": 0.0},
    **dict.fromkeys(("use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias"), False),
}
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


def llama(**keys):
    return functools.partial(LanguageModel, **LLAMA | keys)


def samples(count=22, seed=1):
    """Each has its number as its first token, and a mask of its own."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    tokens[:, 0] = torch.arange(count) % VOCABULARY
    masks = (torch.arange(LENGTH) <= 1 + torch.arange(count)[:, None] % LENGTH).int()
    return [
        {"input_ids": row[:-1], "labels": row[1:], "attention_mask": mask}
        for row, mask in zip(tokens, masks, strict=True)
    ]


def batch_of(rows):
    return torch.utils.data.default_collate(rows)


def weights_of(module):
    return {name: each.detach().clone() for name, each in module.state_dict().items()}


class Seen(L.Callback):
    def __init__(self):
        self.batches, self.losses, self.rates, self.weights, self.validations = [], [], [], [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.first = self.first if self.batches else weights_of(module)
        self.batches.append(batch["input_ids"][:, 0].tolist())
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.length = batch["input_ids"].shape[1]

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item())
        self.weights.append(weights_of(module))

    def on_validation_start(self, trainer, module):
        self.validations.append((trainer.global_step, []))

    def on_validation_batch_start(self, trainer, module, batch, *_, **__):
        self.validations[-1][1].append(len(batch["input_ids"]))


class Stop(L.Callback):
    """Fails once so many steps have been made and saved."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.steps:
            raise InterruptedError


def config(**fields):
    rate = {} if "optimizer_config" in fields else {"learning_rate": 0.01}
    return SimpleTrainConfig(**{"train_batch_size": 4, "num_train_steps": 4, **rate, **fields})


def run(folder=None, model=None, data=None, val=None, path="plain", trainer=None, callbacks=(), **fields):
    """What a callback saw. It also has the `trainer`, the `module` and the `folder`."""
    seen = Seen()
    strategy = {"strategy": "auto" if path == "plain" else WSEStrategy(**PATHS[path])} if path else {}
    hardware = {} if "resources" in fields or not path else {"accelerator": "cpu", "devices": 1}
    options = QUIET | {"logger": False} | strategy | hardware | (trainer or {})
    with tempfile.TemporaryDirectory() as scratch:
        seen.folder = Path(folder or scratch)
        seen.trainer = config(**fields).fit(
            model or llama(),
            DataLoader(samples()) if data is None else data,
            val,
            output_dir=seen.folder,
            callbacks=[seen, *callbacks],
            **options,
        )
    seen.module = seen.trainer.lightning_module
    return seen


def holding(weights, model=None):
    module = (model or llama())()
    module.load_state_dict(copy.deepcopy(weights))
    return module


def average_of(seen, beta):
    average = seen.first
    for weights in seen.weights:
        average = {name: beta * average[name] + (1 - beta) * each for name, each in weights.items()}
    return average


def events(folder):
    return EventAccumulator(str(Path(folder, "events")), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def scalars(folder, tag):
    return {each.step: each.value for each in events(folder).Scalars(tag)}


def names(folder):
    return sorted(each.name for each in Path(folder).iterdir() if not each.name.startswith("."))


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def save_tokenizer(folder, size=VOCABULARY):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = {f"w{number}": number for number in range(size)}
    inner = Tokenizer(models.WordLevel(words, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="w1", eos_token="w2").save_pretrained(folder)
    return str(folder)
