"""The fields that decide what a run evaluates, saves and logs."""

import dataclasses
import json
import os
import signal

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from simple_runs import (
    VOCABULARY,
    Stop,
    assert_equal,
    average_of,
    batch_of,
    config,
    events,
    holding,
    llama,
    names,
    run,
    samples,
    save_tokenizer,
    scalars,
)
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_wse import SimpleTrainConfig
from lightning_wse.callbacks import EleutherEvalHarness, RollingCheckpoints
from lightning_wse.data import HDF5DataModule, RawDatasetProcessor
from lightning_wse.simple_train import ResourceConfig

LOGGED = {"logger": None}


def test_validations_checkpoints_and_exports_fall_on_levanters_steps(tmp_path):
    seen = run(tmp_path, val=DataLoader(samples(4)), num_train_steps=9, steps_per_eval=3, steps_per_export=4)
    assert [step - 1 for step, _ in seen.validations] == [3, 6, 8]
    assert names(tmp_path / "checkpoints") == ["step-4.ckpt", "step-8.ckpt"]
    assert names(tmp_path / "hf") == ["step-4", "step-8"]
    assert_equal(torch.load(tmp_path / "checkpoints/step-4.ckpt")["state_dict"], seen.weights[4])
    assert not (tmp_path / "hf/step-8/generation_config.json").exists()


@pytest.mark.parametrize(
    ("fields", "saved", "exported"),
    [
        ({}, [3], []),
        ({"steps_per_export": 1, "steps_per_hf_export": -1}, [1, 2, 3], []),
        ({"steps_per_hf_export": 1}, [3], [2, 3]),
    ],
)
def test_export_intervals(tmp_path, fields, saved, exported):
    run(tmp_path, **fields)
    assert names(tmp_path / "checkpoints") == [f"step-{step}.ckpt" for step in saved]
    assert sorted(each.name for each in tmp_path.glob("hf/*")) == [f"step-{step}" for step in exported]


def test_only_the_newest_temporary_checkpoint_is_kept(tmp_path):
    options = {
        "trainer": {"save_interval": 1e-9},
        "num_train_steps": 7,
        "steps_per_export": 2,
        "steps_per_hf_export": -1,
    }
    with pytest.raises(InterruptedError):
        run(tmp_path, callbacks=[Stop(4)], **options)
    assert names(tmp_path / "checkpoints") == ["step-2.ckpt", "step-3.temporary.ckpt"]
    os.utime(tmp_path / "checkpoints/step-3.temporary.ckpt", (0, 0))
    assert len(run(tmp_path, **options).batches) == 3
    assert names(tmp_path / "checkpoints") == ["step-2.ckpt", "step-4.ckpt", "step-6.ckpt"]


def test_sigterm_inside_the_averages_validation_saves_the_trained_weights(tmp_path):
    class Signalled(llama().func):
        def validation_step(self, *args):
            if self.global_step == 3 and not self.trainer.ckpt_path:
                signal.raise_signal(signal.SIGTERM)
            return super().validation_step(*args)

    options = {"path": "disk", "val": DataLoader(samples(8)), "ema_beta": 0.5, "steps_per_eval": 2}
    with pytest.raises(SystemExit):
        run(tmp_path, lambda: Signalled(**llama().keywords), **options)
    assert names(tmp_path / "checkpoints") == ["last-sigterm.ckpt"]
    resumed, unbroken = run(tmp_path, **options), run(**options)
    assert_equal(resumed.weights, unbroken.weights[3:])
    assert resumed.trainer.callback_metrics["ema/val_loss"] == unbroken.trainer.callback_metrics["ema/val_loss"]
    assert names(tmp_path / "checkpoints") == ["step-3.ckpt"]


def test_the_export_is_the_average_with_its_stops_and_a_padded_tokenizer(tmp_path):
    tokenizer = {"tokenizer": save_tokenizer(tmp_path / "tokenizer", VOCABULARY - 2)}
    fields = {"hf_generation_eos_token_ids": [31, 5, 5], "pad_tokenizer_to_match_model": True}
    seen = run(tmp_path, path="disk", trainer=tokenizer, ema_beta=0.7, steps_per_hf_export=100, **fields)
    folder, tokens = tmp_path / "hf/step-3", batch_of(samples(2))["input_ids"]
    expected = holding(average_of(seen, 0.7)).model.logits(tokens)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(tokens).logits, expected)
    assert json.loads((folder / "generation_config.json").read_text()) == {
        "eos_token_id": [2, 5, 31],
        "bos_token_id": 1,
    }
    assert AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens([29, 30, 31]) == [
        "w29",
        "<|padding_0|>",
        "<|padding_1|>",
    ]
    with pytest.raises(ValueError, match="id 31 is outside the vocabulary of 30"):
        run(trainer=tokenizer, steps_per_hf_export=100, hf_generation_eos_token_ids=[31])


@pytest.mark.parametrize("path", ["plain", "host"])
def test_a_rerun_makes_up_for_a_missing_export(tmp_path, path):
    run(tmp_path, path=path)
    with pytest.warns(UserWarning, match="has made all 4 steps"):
        assert run(tmp_path, path=path, steps_per_hf_export=100).batches == []
    assert names(tmp_path / "hf") == ["step-3"]


def test_lightnings_monitors_act_after_each_validation(tmp_path):
    stopping = EarlyStopping("ema/val_loss", patience=1, min_delta=100)
    seen = run(
        tmp_path, val=DataLoader(samples(4)), callbacks=[stopping], ema_beta=0.5, num_train_steps=20, steps_per_eval=2
    )
    assert (len(seen.batches), names(tmp_path / "checkpoints")) == (5, ["step-4.ckpt"])


def test_a_fit_that_would_mix_with_later_checkpoints_is_refused(tmp_path):
    run(tmp_path)
    trainer = L.Trainer(max_steps=2, callbacks=[RollingCheckpoints(tmp_path / "checkpoints")], logger=False)
    with pytest.raises(ValueError, match=r"starts at step 0.*step-3\.ckpt"):
        trainer.fit(llama()(), DataLoader(samples()))


def test_an_export_gets_the_tokenizer_of_raw_data(tmp_path):
    (tmp_path / "text.jsonl").write_text('{"text": "w5"}\n' * 99)
    raw = {
        "source": tmp_path / "text.jsonl",
        "tokenizer": save_tokenizer(tmp_path / "tokenizer"),
        "cache_dir": tmp_path,
    }
    data = HDF5DataModule(train=RawDatasetProcessor(**raw, batch_size=1, preprocessing={"setup": {"processes": 1}}))
    assert run(tmp_path, data=data, train_seq_len=6, steps_per_hf_export=9, num_train_steps=1).length == 6
    assert AutoTokenizer.from_pretrained(tmp_path / "hf/step-0").eos_token == "w2"


def test_a_model_that_transformers_cannot_express_is_refused_only_if_exports_are_asked_for(tmp_path):
    model = llama(position_embedding_type="relative", rotary_dim=None)
    with pytest.raises(ValueError, match="no model of transformers can express"):
        run(model=model, steps_per_hf_export=2)
    with pytest.warns(UserWarning, match="Nothing will be exported"):
        run(tmp_path, model, steps_per_export=2)
    assert names(tmp_path) == ["checkpoints"]


def test_tasks_score_the_average_at_their_steps(tmp_path):
    model = llama(vocab_size=256, max_position_embeddings=128, initializer_range=0.5)

    def scores(folder, model, **fields):
        arguments = {"tasks": "python_spelling", "limit": 2, "log_samples": True}
        seen = run(folder, model, callbacks=[EleutherEvalHarness(arguments, tokenizer="bytes")], **fields)
        found = {
            int(each.stem.rpartition("_")[2]): json.loads(each.read_text()) for each in folder.rglob("samples_*.json")
        }
        return seen, {
            step: [answer[0] for each in rows for answer in each["filtered_resps"]] for step, rows in found.items()
        }

    seen, found = scores(tmp_path / "a", model, num_train_steps=6, steps_per_task_eval=2, ema_beta=0.7)
    assert sorted(found) == [3, 5, 6]
    _, expected = scores(tmp_path / "b", holding(average_of(seen, 0.7), model), num_train_steps=1, learning_rate=0)
    assert found[6] == pytest.approx(expected[1], rel=1e-5)
    with pytest.raises(ValueError, match="steps_per_task_eval: no tasks would follow it"):
        run(steps_per_task_eval=2)


class Gradients(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.last = {name: each.grad.clone() for name, each in module.named_parameters()}


def norm(tensors):
    return torch.cat([each.flatten() for each in tensors]).norm().item()


def test_watch_logs_norms_and_histograms(tmp_path):
    watch = {"watch_targets": ["grads", "params", "updates", "opt_state"], "interval": 3, "include_histograms": True}
    gradients, head = Gradients(), "model.lm_head.weight"
    seen = run(tmp_path, path="disk", trainer=LOGGED, callbacks=[gradients], watch=watch, max_grad_norm=0.01)
    before, after = ({name: weights[name] for name in gradients.last} for weights in seen.weights[2:])
    state = seen.trainer.optimizers[0].state
    expected = {
        "grad/norm/total": gradients.last.values(),
        f"grad/norm/{head}": [gradients.last[head]],
        "params/norm/total": before.values(),
        "updates/norm/total": [after[name] - before[name] for name in before],
        f"opt_state/norm/exp_avg/{head}": [state[seen.module.get_parameter(head)]["exp_avg"]],
    }
    for tag, tensors in expected.items():
        found = scalars(tmp_path, tag)
        assert (list(found), found[3]) == ([0, 3], pytest.approx(norm(tensors), rel=1e-5)), tag
    histogram = events(tmp_path).Histograms(f"params/hist/{head}")[-1].histogram_value
    assert (histogram.min, histogram.max) == (before[head].min(), before[head].max())
    assert histogram.bucket == torch.histc(before[head].double(), 64).tolist()
    assert [*scalars(tmp_path, "train_loss").values()] == pytest.approx(seen.losses)


@pytest.mark.parametrize(
    ("watch", "tags"),
    [
        ({"interval": 0}, 0),
        ({"include_norms": False}, 0),
        ({"include_per_parameter_norms": False}, 2),
        ({"watch_targets": "grads"}, 1 + 3 + 2 * 9),
        ({"watch_targets": ["grads"], "split_scan_layers": False}, 1 + 3 + 9),
    ],
)
def test_what_watch_leaves_out(tmp_path, watch, tags):
    run(tmp_path, trainer=LOGGED, watch=watch, num_train_steps=1)
    assert sum("/norm/" in tag for tag in events(tmp_path).Tags()["scalars"]) == tags


def test_the_profiler_traces_its_steps_until_training_ends(tmp_path):
    run(tmp_path, profiler={"enabled": True, "start_step": 1, "num_steps": 25})
    trace = json.loads((tmp_path / "profiler/chrome_trace.json").read_text())["traceEvents"]
    assert sum(each.get("name") == "Optimizer.step#AdamW.step" for each in trace) == 3


def test_env_vars_are_set_while_the_model_is_built_and_trained():
    found = []

    def build():
        found.append(os.environ.get("WSE_TEST_VARIABLE"))
        return llama()()

    run(model=build, env_vars={"WSE_TEST_VARIABLE": 7}, num_train_steps=1)
    assert (found, os.environ.get("WSE_TEST_VARIABLE")) == (["7"], None)


def test_a_config_is_frozen_and_survives_asdict():
    given = config(optimizer_config={"type": "muon"}, resources=ResourceConfig.with_gpu(count=2))
    assert SimpleTrainConfig(**dataclasses.asdict(given)) == given
    with pytest.raises(dataclasses.FrozenInstanceError):
        given.int8 = True


def test_what_has_no_effect_is_named():
    fields = {"explicit_mesh_axes": True, "rewarmup": 2, "pad_tokenizer_to_match_model": True, "steps_per_eval": 5}
    with pytest.warns(UserWarning, match="no effect") as caught:
        run(resources=ResourceConfig.with_cpu(ram="64g"), profiler={"perfetto_link": True}, num_train_steps=1, **fields)
    text = " ".join(str(each.message) for each in caught)
    assert [name for name in (*fields, "resources.ram", "profiler.perfetto_link") if name not in text] == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"learning_rate": None}, "learning_rate: it is required"),
        ({"optimizer_config": {}, "learning_rate": 1, "warmup": 5}, "learning_rate, warmup would be ignored"),
        ({"optimizer_config": {"type": "soap"}}, "optimizer_config.type: unknown optimizer 'soap'"),
        ({"optimizer_config": {"type": "lion", "epsilon": 1}}, "optimizer_config.epsilon: unknown key"),
        ({"optimizer_config": {"cycle_length": [3, 3]}}, "optimizer_config.cycle_length sums to 6"),
        ({"optimizer_config": {"class_path": "SGD", "learning_rate": 1, "init_args": {"lr": 1}}}, "given again"),
        ({"optimizer_config": {"class_path": "SGD", "init_args": {"betas": 1}}}, "cannot be called with them"),
        ({"optimizer_config": {"class_path": "os.getcwd"}}, "not a subclass of torch.optim.Optimizer"),
        ({"initialize_from_hf": "a", "initialize_from_checkpoint_path": "b"}, "two sources of weights"),
        ({"reset_data_loader_on_init": False}, "initialize_from_checkpoint_path, which is not given"),
        ({"train_batch_size": [{"start": 5, "value": 2}, {"start": 0, "value": 4}]}, r"steps \[5, 0\]"),
        ({"train_batch_size": []}, "in rising order, from step 0"),
        ({"train_batch_size": [{"start": 0}]}, "train_batch_size.value: this key is required"),
        ({"per_device_parallelism": 3}, "a multiple of 3"),
        ({"per_device_parallelism": 2, "resources": ResourceConfig.with_gpu("H100", 4)}, "a multiple of 8"),
        ({"resources": ResourceConfig.with_tpu("v4-8")}, "a TPU is asked for"),
        ({"resources": {"device": "cpu"}, "tensor_parallel_size": 2}, "has 1 devices in all"),
        ({"int8": True, "tensor_parallel_size": 2}, "int8 cannot be combined"),
        ({"hf_generation_eos_token_ids": []}, "one or more token ids"),
        ({"hf_generation_eos_token_ids": ["</s>"]}, "expected an integer"),
        ({"ema_beta": 1}, "ema_beta must be at least 0 and below 1"),
        ({"beta2": 1.5}, "beta2 must be"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"int8": "false"}, "int8: expected true or false"),
        ({"env_vars": {"A": True}}, "env_vars.A: expected text"),
        ({"watch": {"watch_targets": ["gradients"]}}, "watch.watch_targets: expected 'grads'"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        config(**fields)
