"""What each page takes for granted, and its examples that do not run in the usual way.

Usually a `python` block runs, a `lightning-wse` command runs, and a `yaml` block passes `config validate`.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import furniture
import pytest
import torch
from example_runs import NotRun, adding, command, inside, saved_as
from furniture import bert, gpt2, project, smollm, tokens, write


@dataclasses.dataclass
class Setting:
    # Calls that furnish the folder, and Python that runs before and after the page's own.
    files: tuple[Callable, ...] = ()
    before: str = ""
    after: str = ""
    # An example takes the way of the first key that occurs in its text.
    ways: dict[str, Callable] = dataclasses.field(default_factory=dict)
    # A regular expression that the page's output must match.
    prints: str = ""
    marks: tuple = ()


SLOW = (pytest.mark.slow,)
FOUR_DEVICES = (pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="asks for four devices"),)
LIGHTNING = "import lightning as L\n"
OWN = LIGHTNING + "from users_project import Model, points\n"

DECODER = "vocab_size: 320, hidden_size: 16, num_hidden_layers: 1, num_heads: 2, filter_size: 32"
NATIVE = f"""
model: {{class_path: lightning_wse.models.LanguageModel, init_args: {{{DECODER}}}}}
data:
  class_path: lightning_wse.data.HDF5DataModule
  init_args: {{train: {{data_dir: data/train, batch_size: 2}}, val: {{data_dir: data/val, batch_size: 2}}}}
trainer: {{max_steps: 2, limit_val_batches: 1, logger: false, enable_progress_bar: false}}
"""
ZOO = f"""
trainer:
  init:
    model: {{name: gpt2, {DECODER}}}
    optimizer: {{AdamW: {{lr: 0.01}}}}
    loop: {{max_steps: 2, eval_steps: 1}}
    checkpoint: {{steps: 1}}
  fit:
    train_dataloader: {{data_processor: GptHDF5MapDataProcessor, data_dir: data/train, batch_size: 2}}
    val_dataloader: &val {{data_processor: GptHDF5MapDataProcessor, data_dir: data/val, batch_size: 2}}
  validate_all:
    val_dataloaders: [*val]
"""
ZOO_ON_A_TABLE = """
trainer:
  init: {optimizer: {AdamW: {lr: 0.01}}, loop: {max_steps: 1}}
  fit:
    train_dataloader:
      data_processor: SequenceClassificationDataProcessor
      data_dir: a.csv
      vocab_file: vocab.txt
      do_lower: true
      max_sequence_length: 8
      batch_size: 2
"""
CONVERTED = f"""
model:
  class_path: lightning_wse.trainer.ModelZooModule
  init_args:
    model: {{class_path: lightning_wse.models.Gpt2Model, init_args: {{{DECODER}}}}}
    loop: {{max_steps: 1}}
data: {{class_path: lightning_wse.data.HDF5DataModule, init_args: {{train: {{data_dir: data/train, batch_size: 2}}}}}}
trainer: {{}}
"""

SHORT_QUICKSTART = adding("--trainer.max_epochs=1 --trainer.limit_train_batches=1 --trainer.callbacks=[]")
ONE_PROCESS = adding("--processes 1")
TUTORIAL = NotRun("tests/recipe/test_finetuning_tutorial.py runs this page with the real model")


def token_files():
    tokens("data/train", "data/val", "data/web", "data/code")


def zoo_file():
    token_files()
    write("params.yaml", ZOO)


def stopped_run():
    project()
    write("recipe.yaml", "{model: my_project.Model, data: my_project.Data, trainer: {max_epochs: 2, logger: false}}")
    command("lightning-wse fit recipe.yaml --trainer.max_epochs=1")
    next(Path("checkpoints").iterdir()).rename("saved.ckpt")


def dense_checkpoint():
    gpt2()
    command("lightning-wse checkpoint convert openai-community/gpt2 dense.mdl")


def local_task(example, names):
    import lm_eval

    write("task.yaml", example.text.replace("/path/to/lm_eval", str(Path(lm_eval.__file__).parent)))
    arguments = "{eeh_args: {tasks: task.yaml}, tokenizer: bytes}"
    harness = f"{{class_path: lightning_wse.callbacks.EleutherEvalHarness, init_args: {arguments}}}"
    write("scored.yaml", NATIVE)
    command(f"lightning-wse validate scored.yaml '--trainer.callbacks=[{harness}]'")
    [results] = Path().rglob("results_*.json")
    assert "hellaswag_local" in results.read_text()


SETTINGS = {
    "README.md": Setting(
        before=OWN + "MyLightningModule, train_loader = Model, points()",
        after="assert trainer.global_step",
        ways={
            "make ": NotRun("it installs packages; test_recipes.py runs the quickstart"),
            "pip install": NotRun("it installs packages"),
            "fit --config quickstart": SHORT_QUICKSTART,
        },
    ),
    "docs/benchmarks.md": Setting(ways={"python ": NotRun("a benchmark takes minutes, and one needs DeepSpeed")}),
    "docs/callbacks.md": Setting(prints=r"^tensor\(\S+\) tensor\(\S+\)$"),
    "docs/checkpoints.md": Setting(before=OWN + "module = Model()", after="assert state['global_step'] == 4"),
    "docs/cli.md": Setting(files=(stopped_run, zoo_file), ways={"quickstart.yaml": SHORT_QUICKSTART}, marks=SLOW),
    "docs/data.md": Setting(
        files=(token_files,),
        ways={"HDF5DataModule": inside(NATIVE, ""), "train:": inside(NATIVE, "data.init_args")},
    ),
    "docs/evaluation.md": Setting(
        files=(token_files, furniture.hellaswag), before=LIGHTNING, ways={"include:": local_task}
    ),
    "docs/extending.md": Setting(
        after="""
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
errors = [each.value for each in EventAccumulator("model_dir/events").Reload().Scalars("root_error")]
assert errors[-1] < errors[0] / 2
""",
        ways={
            "class Regressor": saved_as("my_project.py", "model info my_project.Regressor"),
            "trainer:": saved_as("params.yaml", "fit params.yaml"),
            "entry-points": NotRun("tests/families/test_registration.py installs these entry points"),
        },
    ),
    "docs/families/dpo.md": Setting(
        files=(smollm, lambda: tokens("pairs", rows=6)), ways={"trainer:": saved_as("dpo.yaml", "fit dpo.yaml")}
    ),
    "docs/families/preprocessing.md": Setting(
        files=(furniture.raw_inputs_of_the_families,), ways={"preprocess --": ONE_PROCESS}
    ),
    "docs/families/unet.md": Setting(ways={"trainer:": saved_as("unet.yaml", "fit unet.yaml")}),
    "docs/finetuning.md": Setting(ways={"": TUTORIAL}),
    "docs/huggingface.md": Setting(
        files=(smollm, gpt2, bert, token_files, lambda: tokens("data")),
        ways={
            "phases:": saved_as("tuned.yaml", "fit tuned.yaml --trainer.max_steps=1"),
            "Lora:": inside(ZOO, "trainer.init"),
            "architecture:": inside(ZOO_ON_A_TABLE, "trainer.init", "config validate"),
        },
        marks=SLOW,
    ),
    "docs/inspecting.md": Setting(prints=r"^\(4, 32\)$"),
    "docs/lora.md": Setting(prints=r"proj_q_dense_layer\.lora_A'"),
    "docs/micro-batches.md": Setting(before=OWN, after="trainer.fit(Model(), points(8), points(8))"),
    "docs/migrating.md": Setting(
        before=OWN + "import torch\nMyModule = Model\ntorch.save(Model().state_dict(), 'weights.pt')",
        ways={
            "consolidate_checkpoint": NotRun("tests/scenarios/test_migrating.py runs it on a checkpoint of FSDP"),
            "convert_zero_checkpoint": NotRun("it needs DeepSpeed"),
        },
        marks=FOUR_DEVICES,
    ),
    "docs/models.md": Setting(marks=SLOW),
    "docs/modelzoo.md": Setting(files=(zoo_file,), marks=SLOW),
    "docs/optimizers.md": Setting(
        files=(token_files,),
        before=OWN,
        after="""
[optimizer], _ = configure_optimizers(Model())
assert Halving(optimizer, 0.5).value_at(1000) == 0.25
""",
        ways={"OptimizerFactory\n": inside(CONVERTED, "model.init_args.optimizer")},
    ),
    "docs/phases.md": Setting(
        files=(project,),
        ways={"phases:": saved_as("recipe.yaml"), "recipe.yaml": adding("--trainer.max_steps=2")},
        marks=SLOW,
    ),
    "docs/planning.md": Setting(prints="CS-2", marks=SLOW),
    "docs/precision.md": Setting(
        files=(token_files,),
        before=OWN,
        after="trainer.fit(Model())",
        ways={"WeightCompression": inside(ZOO, "trainer.init")},
    ),
    "docs/preprocessing.md": Setting(
        files=(furniture.raw_text, lambda: tokens("data/val")),
        ways={
            "preprocess --": ONE_PROCESS,
            "setup:": saved_as("preprocess.yaml"),
            "RawDatasetProcessor": inside(NATIVE, "data.init_args"),
        },
    ),
    "docs/recipes.md": Setting(
        files=(project, bert),
        after="""
from lightning_wse.formats import load_mdl
assert load_mdl("model_dir/checkpoint_4.mdl")["model"]["model.classifier.bias"].any()
""",
        ways={
            "ModelZooModule": saved_as("bert.yaml", "fit bert.yaml --model.checkpoint.steps=4"),
            "my_project": saved_as("recipe.yaml", "fit recipe.yaml"),
        },
    ),
    "docs/replicas.md": Setting(before=LIGHTNING, marks=FOUR_DEVICES),
    "docs/resume.md": Setting(before=OWN + "model, loader = Model(), points()", after="assert trainer.global_step"),
    "docs/simple-train.md": Setting(
        ways={
            "num_train_steps=300": adding("--train.num_train_steps=3 --train.max_eval_batches=1"),
            "simple_train.yaml": adding("--train.num_train_steps=2 --train.max_eval_batches=1"),
        },
        prints=r"^tensor\(\S+\) tensor\(\S+\)$",
        marks=SLOW,
    ),
    "docs/sparsity.md": Setting(
        files=(dense_checkpoint,),
        before=OWN,
        after="""
L.Trainer(strategy="wse", callbacks=[SparsityCallback(Shifting(0.5))]).fit(model := Model())
assert (model.head.weight == 0).float().mean() >= 0.5
""",
    ),
    "docs/streaming.md": Setting(
        files=(gpt2,),
        before="import torch\nMyModule = torch.nn.Sequential",
        ways={"python examples/": NotRun("tests/families/test_vision_examples.py runs both scripts")},
    ),
    "docs/trainer.md": Setting(prints="^40$"),
}
