"""Where a run starts from."""

import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from simple_runs import (
    QUIET,
    VOCABULARY,
    Stop,
    assert_equal,
    average_of,
    batch_of,
    holding,
    llama,
    run,
    samples,
    save_tokenizer,
)
from torch.utils.data import DataLoader

from lightning_wse.callbacks import SparsityCallback
from lightning_wse.models import PretrainedLanguageModel

V1 = Path(__file__).parents[1] / "formats" / "v1"
VALIDATED = {"val": DataLoader(samples(4))}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=16, rms_norm_eps=1e-5, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """Six steps, with a checkpoint after the third."""
    fields = {"num_train_steps": 6, "warmup": 2, "steps_per_export": 2, "steps_per_hf_export": -1}
    return run(tmp_path_factory.mktemp("earlier"), path="host", **fields)


@pytest.mark.parametrize("path", ["plain", "disk"])
def test_hugging_face_weights_start_the_model_and_its_average(pretrained, path):
    seen = run(path=path, initialize_from_hf=pretrained, ema_beta=0.9, **VALIDATED)
    batch, theirs = batch_of(samples(4)), transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    torch.testing.assert_close(holding(seen.first).model.logits(batch["input_ids"]), theirs(batch["input_ids"]).logits)
    assert seen.trainer.callback_metrics["ema/val_loss"] == pytest.approx(holding(average_of(seen, 0.9))(batch).item())


def test_hugging_face_weights_go_into_a_transformers_model_of_the_users(pretrained):
    class Own(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.lm = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(pretrained))

        def training_step(self, batch):
            return self.lm(batch["input_ids"], labels=batch["input_ids"]).loss

    theirs = transformers.AutoModelForCausalLM.from_pretrained(pretrained).state_dict()
    first = run(model=Own, path="disk", initialize_from_hf=pretrained, num_train_steps=1).first
    assert_equal(first, {f"lm.{name}": each for name, each in theirs.items()})


def test_hugging_face_weights_that_do_not_suit_the_model(pretrained):
    with pytest.raises(ValueError, match=r"another shape.*PretrainedLanguageModel"):
        run(model=llama(filter_size=32), initialize_from_hf=pretrained)
    with pytest.warns(UserWarning, match="rope_theta was 10000.0 and is now 5"):
        run(model=llama(rope_theta=5), initialize_from_hf=pretrained, num_train_steps=1)
    with pytest.raises(ValueError, match="a second source"):
        run(model=PretrainedLanguageModel(pretrained=pretrained), initialize_from_hf=pretrained)


def test_a_restart_still_knows_the_pretrained_tokenizer(pretrained, tmp_path):
    save_tokenizer(source := shutil.copytree(pretrained, tmp_path / "source"), VOCABULARY - 1)
    fields = {"initialize_from_hf": source, "pad_tokenizer_to_match_model": True, "steps_per_export": 2}
    with pytest.raises(InterruptedError):
        run(tmp_path, callbacks=[Stop(3)], **fields)
    assert len(run(tmp_path, **fields).batches) == 1
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "hf/step-3")) == VOCABULARY


def test_a_sparse_run_hands_its_masks_on(tmp_path):
    sparse = run(tmp_path, callbacks=[SparsityCallback(0.8)], num_train_steps=1)
    options = {"trainer": {"seed": 5}, "callbacks": [SparsityCallback(0.8)], "num_train_steps": 1, "learning_rate": 0}
    assert_equal(run(initialize_from_checkpoint_path=tmp_path, **options).weights, sparse.weights)


def test_a_reset_run_is_a_fresh_one_from_those_weights(earlier):
    fields = {"warmup": 2, "ema_beta": 0.5, **VALIDATED}
    seen, fresh = (
        run(path="disk", initialize_from_checkpoint_path=earlier.folder, **fields),
        run(model=holding(earlier.weights[-1]), **fields),
    )
    assert (seen.rates[:3], seen.batches) == ([0, 0.005, 0.01], earlier.batches[:4])
    assert_equal(seen.weights, fresh.weights)
    assert seen.trainer.callback_metrics["ema/val_loss"] == fresh.trainer.callback_metrics["ema/val_loss"]


def resuming(earlier, path="checkpoints/step-2.ckpt", **options):
    fields = {"initialize_from_checkpoint_path": earlier.folder / path, "reset_data_loader_on_init": False}
    return run(path="host", num_train_steps=6, warmup=2, **fields, **options)


def test_without_a_reset_everything_carries_on(earlier):
    seen = resuming(earlier)
    assert (seen.batches, seen.rates) == (earlier.batches[3:], earlier.rates[3:])
    assert_equal(seen.weights, earlier.weights[3:])


def test_a_resumed_run_takes_the_fields_as_they_are_now(earlier):
    groups = resuming(earlier, weight_decay=0.5, beta2=0.8).trainer.optimizers[0].param_groups
    assert [(each["weight_decay"], each["betas"]) for each in groups] == [(0.5, (0.9, 0.8)), (0, (0.9, 0.8))]


@pytest.mark.parametrize("reset", [True, False])
def test_the_runs_own_checkpoint_wins(earlier, tmp_path, reset):
    source = shutil.copy(earlier.folder / "checkpoints/step-2.ckpt", tmp_path)
    fields = {"initialize_from_checkpoint_path": source, "reset_data_loader_on_init": reset, "num_train_steps": 6}
    options = {"path": "host", "trainer": {"save_interval": 1e-9}, **fields}
    unbroken = run(**options)
    with pytest.raises(InterruptedError):
        run(tmp_path / "run", callbacks=[Stop(4)], **options)
    Path(source).unlink()
    assert_equal(run(tmp_path / "run", **options).weights, unbroken.weights[-2:])
    with pytest.raises(ValueError, match="no checkpoint to start from"):
        run(**options)


def test_a_partial_checkpoint(earlier):
    with pytest.raises(ValueError, match=r"lacks the state of WeightEMA. To start that afresh"):
        resuming(earlier, ema_beta=0.5)
    with pytest.raises(ValueError, match=r"lm_head.bias"):
        resuming(earlier, model=llama(use_bias_in_output=True))
    with pytest.warns(UserWarning, match="afresh: 1 weights, such as model.lm_head.bias; the state of WeightEMA"):
        seen = resuming(earlier, model=llama(use_bias_in_output=True), ema_beta=0.5, allow_partial_checkpoint=True)
    assert_equal(seen.first, earlier.weights[2] | {"model.lm_head.bias": torch.zeros(VOCABULARY)})
    steps = {name: int(seen.trainer.optimizers[0].state[each]["step"]) for name, each in seen.module.named_parameters()}
    assert (steps.pop("model.lm_head.bias"), set(steps.values())) == (3, {6})


def test_an_ordinary_lightning_checkpoint_can_be_continued(tmp_path):
    trainer, module = L.Trainer(max_steps=2, logger=False, enable_checkpointing=False, **QUIET), llama()()
    trainer.fit(module, DataLoader(samples(), batch_size=4))
    for name in ("whole", "weights"):
        trainer.save_checkpoint(tmp_path / f"{name}.ckpt", weights_only=name == "weights")

    def going_on(name, **fields):
        return run(
            initialize_from_checkpoint_path=tmp_path / f"{name}.ckpt",
            reset_data_loader_on_init=False,
            warmup=1,
            **fields,
        )

    with pytest.raises(ValueError, match="lacks the optimizer's state"):
        going_on("weights")
    for seen, steps in [(going_on("whole"), 4), (going_on("weights", allow_partial_checkpoint=True), 2)]:
        assert (seen.batches, seen.rates) == ([[8, 9, 10, 11], [12, 13, 14, 15]], [0.005, 0.0075])
        assert {int(state["step"]) for state in seen.trainer.optimizers[0].state.values()} == {steps}


STORED = {
    "train_batch_size": [{"start": 0, "value": 2}, {"start": 3, "value": 4}],
    "num_train_steps": 6,
    "data_seed": 1,
}
STORED |= {"ema_beta": 0.5, "skip_bad_steps": 4, "model": llama(num_hidden_layers=1), **VALIDATED}


@pytest.mark.parametrize("name", ["simple-train", "tensor-parallel"])
def test_a_version_1_checkpoint_goes_on_as_an_unbroken_run(name):
    fields = {"initialize_from_checkpoint_path": V1 / f"{name}.ckpt", "reset_data_loader_on_init": False}
    resumed, unbroken = run(path="host", **STORED, **fields), run(**STORED)
    assert resumed.batches == unbroken.batches[3:]
    for tag in ("val_loss", "ema/val_loss", "skipped_steps"):
        assert resumed.trainer.callback_metrics[tag] == pytest.approx(
            unbroken.trainer.callback_metrics[tag].item(), rel=1e-4
        )
