"""transformers, peft and torchmetrics, as their users write them."""

import lightning as L
import peft
import pytest
import torch
import torchmetrics
import transformers
from harness import EvaluatedTask, Task, assert_same, batches, make_trainer, train
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from parity import each_moving_path, matches_plain, sgd
from zoo import LLAMA, MODELS, VOCABULARY, Transformers


def llama():
    return Transformers("llama", **LLAMA | {"num_hidden_layers": 2})


def recompute(path, reentrant):
    def build():
        task = Task(llama)
        task.model.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return task

    return train(path, build, data=batches(2), guarded=path == "copy", gradient_clip_val=0.1)


@each_moving_path
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_of_a_transformers_model(reentrant, path):
    matches_plain(recompute, path, reentrant)


def lora(path, variant):
    def build():
        task = Task(llama, sgd)
        if variant == "recomputed":
            task.model.model.gradient_checkpointing_enable({"use_reentrant": True})
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules=["q_proj", "down_proj"],
            lora_dropout=0.1,
            use_dora=variant == "dora",
            modules_to_save=["lm_head"] if variant == "dora" else None,
        )
        task.model.model = peft.get_peft_model(task.model.model, config)
        return task

    return train(path, build, data=batches(2), gradient_clip_val=0.1)


@each_moving_path
@pytest.mark.parametrize("variant", ["plain", "recomputed", "dora"])
def test_lora(variant, path):
    matches_plain(lora, path, variant)


@each_moving_path
def test_lora_adapters_save_merge_and_export(path, tmp_path):
    def exported(each):
        adapted = lora(each, "plain").model.model
        adapted.save_pretrained(tmp_path / each / "adapter")
        adapted.merge_and_unload().save_pretrained(tmp_path / each / "merged")
        merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / each / "merged")
        return peft.load_peft_weights(str(tmp_path / each / "adapter"), device="cpu"), merged.state_dict()

    torch.testing.assert_close(exported(path), exported("plain"), rtol=0, atol=0)


def export_midway(path, folder):
    class Export(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                module.model.model.save_pretrained(folder / path)

    train(path, lambda: Task(MODELS["gpt2"]), data=batches(1), max_epochs=2, callbacks=Export())
    return transformers.AutoModelForCausalLM.from_pretrained(folder / path).state_dict()


@each_moving_path
def test_save_pretrained_in_a_callback(path, tmp_path):
    torch.testing.assert_close(export_midway(path, tmp_path), export_midway("plain", tmp_path), rtol=0, atol=0)


class Measured(EvaluatedTask):
    def __init__(self):
        super().__init__(llama)
        self.mean = torchmetrics.MeanMetric()
        self.scores = torchmetrics.MetricCollection(
            {
                "accuracy": torchmetrics.Accuracy("multiclass", num_classes=VOCABULARY, top_k=20),
                "calibration": torchmetrics.CalibrationError("multiclass", num_classes=VOCABULARY),
            }
        )

    def training_step(self, tokens):
        loss = super().training_step(tokens)
        self.mean(loss)
        self.log("mean", self.mean, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, tokens):
        self.scores.update(self.model.model(tokens).logits.flatten(0, 1), tokens.flatten())
        self.log_dict(self.scores)


def measure(path):
    trainer = make_trainer(path, max_epochs=2)
    torch.manual_seed(0)
    with trainer.init_module():
        module = Measured()
    module.losses += trainer.validate(module, batches(1), verbose=False)
    trainer.fit(module, batches(1), batches(1))
    module.losses.append(dict(trainer.callback_metrics))
    return module


@each_moving_path
def test_torchmetrics(path):
    assert {"mean_epoch", "accuracy", "calibration"} <= matches_plain(measure, path).losses[-1].keys()


class Writer(Task):
    def write(self, tokens, **options):
        text = self.model.model.generate(tokens[:2, :4], max_new_tokens=3, use_cache=True, pad_token_id=0, **options)
        self.losses += text.flatten().tolist()

    def training_step(self, tokens):
        self.write(tokens, do_sample=True)
        return super().training_step(tokens)

    def predict_step(self, tokens):
        self.write(tokens, num_beams=2)
        return 0


class Sample(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        module.write(batch)


def generate(path):
    module = train(path, lambda: Writer(llama), data=batches(2), callbacks=Sample())
    module.trainer.predict(module, batches(1))
    module.write(next(iter(batches())))
    return module


@each_moving_path
def test_generate_in_a_step_in_a_callback_and_after_fit(path):
    assert len(matches_plain(generate, path).losses) == 2 + 6 * 14


def test_a_device_map_that_spreads_the_weights_is_refused_and_one_place_is_not(tmp_path):
    llama().model.save_pretrained(tmp_path)

    def run(path, device_map):
        def build():
            model = llama()
            model.model = model.model.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "off")
            return model

        return train(path, lambda: Task(build), data=batches(2))

    with pytest.raises(MisconfigurationException, match=r"device_map of Task.model.model.*cpu, disk.*init_module"):
        run("disk", {"model": "cpu", "lm_head": "disk"})
    assert_same(run("disk", "cpu"), run("plain", "cpu"))
