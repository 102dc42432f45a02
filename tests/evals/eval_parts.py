"""Small models, local tasks, and a Lightning module around a language model."""

import json
import random
from pathlib import Path

import lightning as L
import lm_eval
import tokenizers
import torch
import transformers
import yaml
from harness import make_trainer
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from lightning_wse.callbacks import EleutherEvalHarness

WORDS = "the a keeper lamp sea boat turns home green book wind salt glass".split()  # noqa: SIM905
SIZES = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": 256}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 256, "pad_token_id": 256}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 128}
FAMILIES = {
    "gpt2": {"n_positions": 128},
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 8},
    "gemma2": LLAMA
    | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None},
    "bloom": {},
    "granite": LLAMA | {"logits_scaling": 4.0},
}


def save_model(folder, family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' * add_generation_prompt }}"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<e>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)


def write_tasks(folder):
    """`choice`, `rolling` and `writing`. Some of their texts are longer than the model's window."""
    rng, folder = random.Random(0), Path(folder)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    documents = [
        {"q": text(30 if at % 4 == 0 else 6), "a": [text(3) for _ in range(3)], "gold": at % 3} for at in range(9)
    ]
    folder.mkdir(exist_ok=True)
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, documents)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}}}
    common |= {"test_split": "test", "fewshot_split": "test", "doc_to_text": "q"}
    tasks = {
        "choice": {"output_type": "multiple_choice", "doc_to_choice": "a", "doc_to_target": "gold"},
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q", "num_fewshot": 0},
        "writing": {
            "output_type": "generate_until",
            "doc_to_target": "{{a[0]}}",
            "generation_kwargs": {"until": ["x", "Q"], "max_gen_toks": 12},
        },
    }
    for name, own in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | own | {"task": name}))
    return str(folder)


def local_copy(folder, task, source, **files):
    """A built-in task's prompts, on a slice of its data."""
    splits = {"validation" if "validation" in str(each) else name: str(each) for name, each in files.items()}
    config = {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / source),
        "task": task,
        "tag": [],
        "dataset_path": "json",
    }
    config |= {"dataset_name": None, "dataset_kwargs": {"data_files": splits}}
    (Path(folder) / f"{task}.yaml").write_text(
        yaml.safe_dump(config | ({} if "train" in files else {"training_split": None}))
    )


def slices(folder, corpus):
    local_copy(folder, "lambada", "lambada/lambada_openai.yaml", test=corpus / "lambada_openai_test.jsonl")
    local_copy(folder, "piqa", "piqa/piqa.yaml", test=corpus / "piqa_validation.jsonl")
    local_copy(folder, "hellaswag", "hellaswag/hellaswag.yaml", test=corpus / "hellaswag_validation.jsonl")
    local_copy(
        folder, "gsm8k", "gsm8k/gsm8k.yaml", test=corpus / "gsm8k_test.jsonl", train=corpus / "gsm8k_train.jsonl"
    )
    return str(folder)


def reference(model, folder, tasks, batch_size=1, max_length=None, **options):
    return lm_eval.simple_evaluate(
        HFLM(model, device="cpu", batch_size=batch_size, dtype="float32", max_length=max_length),
        tasks=tasks,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        bootstrap_iters=0,
        **{"fewshot_as_multiturn": False} | options,
    )


class Module(L.LightningModule):
    def __init__(self, source, implementation="plain"):
        super().__init__()
        if implementation == "plain":
            self.inner = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
        else:
            from lightning_wse.models import PretrainedModel

            self.inner = PretrainedModel(pretrained=source, implementation=implementation)

    def training_step(self, batch):
        return self.inner(input_ids=batch, labels=batch).loss * (1 + random.random())

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def tokens():
    data = torch.randint(256, (24, 8), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)


def validate(module, callback, root, path="disk", make=make_trainer):
    trainer = make(path, callbacks=[callback], default_root_dir=root, limit_val_batches=1)
    trainer.validate(module, tokens(), verbose=False)
    return {key: float(value) for key, value in trainer.callback_metrics.items()}


def evaluate(source, implementation, root, path="disk", make=make_trainer, options=None, **args):
    """The scores, and each task's answers."""
    callback = EleutherEvalHarness(args | {"log_samples": True}, **options or {})
    scores = validate(Module(source, implementation), callback, root, path, make)
    files = Path(root).rglob("samples_*_0.json")
    return scores, {path.stem.split("_")[1]: answers(json.loads(path.read_text())) for path in files}


def answers(samples):
    return [[resp[0] for resp in each["resps"]] for each in sorted(samples, key=lambda each: each["doc_id"])]
