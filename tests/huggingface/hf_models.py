"""Tiny transformers models of every family, and the command that converts them."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from lightning_wse.cli import main

VOCABULARY = 61
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 32}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
# Only the sizes, so that all else is the family's default.
SHRUNK = {
    "gpt2": _GPT,
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 5},
    "mixtral": _LLAMA | {"num_local_experts": 3},
    "gemma2": _LLAMA | {"num_hidden_layers": 3, "sliding_window": 4, "query_pre_attn_scalar": 6},
    "bloom": {"hidden_size": 24, "n_head": 6},
    "mpt": {"d_model": 24, "n_heads": 6, "n_layers": 2},
    "gpt_bigcode": _GPT,
    "gptj": _GPT | {"rotary_dim": 4},
    "gpt_neox": _SIZES | {"intermediate_size": 48},
    "falcon": _SIZES,
    "qwen2": _LLAMA,
    "bert": _SIZES | {"intermediate_size": 48},
    "gemma3_text": _LLAMA | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4},
    "mamba2": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_heads": 4,
        "head_dim": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
}
IDS = torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))
TEMPLATE = "{% for message in messages %}w3 {{ message.content }} {% endfor %}"


def tiny(kind, folder, *, dtype=torch.float32, saving=None, **changes):
    keys = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, **SHRUNK[kind], **changes}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **keys)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    scramble(model).to(dtype).save_pretrained(folder, **saving or {})
    return model.eval()


def scramble(model):
    """Biases of 0 and norm weights of 1 would hide a mix-up."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def add_tokenizer(folder, size=VOCABULARY):
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w2", model_max_length=32)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=2, repetition_penalty=1.5).save_pretrained(folder)


def reloaded(folder):
    """With every weight in its place. Only the eager attention caps Gemma's scores."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    model.eval()
    return model(ids).logits if isinstance(model, transformers.PreTrainedModel) else model.model.logits(ids)


def assert_same_logits(first, second, ids=IDS):
    torch.testing.assert_close(logits(first, ids), logits(second, ids), rtol=0, atol=1e-4)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def checkpoint(*args):
    return main(["checkpoint", *map(str, args)])


def convert(*args):
    assert checkpoint("convert", *args) == 0


def error_of(capsys, *args):
    capsys.readouterr()
    assert main(list(map(str, args))) == 2
    return capsys.readouterr().err.partition("lightning-wse: error: ")[2]
