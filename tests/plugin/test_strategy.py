"""WSEStrategy as a Lightning user meets it."""

import copy
import logging
import pickle

import lightning as L
import pytest
import torch
from harness import PATHS, EvaluatedTask, Task, assert_same, batches, make_trainer, on_disk, scratch_mappings, train
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from zoo import MLP, MODELS

from lightning_wse import WSEAccelerator, WSEStrategy


def every_stage(path, **options):
    trainer = make_trainer(path, max_epochs=2, **options)
    torch.manual_seed(0)
    with trainer.init_module():
        module = EvaluatedTask(MODELS["llama"])
    results = [trainer.test(module, batches(2), verbose=False)]
    trainer.fit(module, batches(2), batches(2))
    results += [trainer.validate(module, batches(2), verbose=False), trainer.predict(module, batches(2))]
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, batches(2), batches(2))
    return module, results


@pytest.mark.parametrize("path", PATHS)
def test_fit_validate_test_and_predict_match_the_plain_run(path):
    (streamed, results), (plain, expected) = every_stage(path), every_stage("plain")
    assert len(streamed.losses) == 6
    assert_same(streamed, plain)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "wse"},
        {"strategy": "wse", "accelerator": "auto", "devices": "auto"},
        {"strategy": "wse", "accelerator": "wse"},
        {"accelerator": WSEAccelerator(system="CS-2")},
    ],
)
def test_by_name_and_by_instance(options):
    if torch.cuda.is_available():
        pytest.skip("these would choose the GPU")
    streamed = train({}, **options)
    assert isinstance(streamed.trainer.strategy, WSEStrategy)
    assert_same(streamed, train("plain"))


@pytest.mark.filterwarnings("ignore:.*16-mixed", "ignore:.*GradScaler is enabled")
@pytest.mark.parametrize("path", ["host", "disk", "copy"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("born", [True, False], ids=["born", "converted"])
@pytest.mark.slow_after_first
def test_each_precision_matches_the_plain_run(born, precision, path):
    def run(each, **options):
        model = MODELS["llama"]
        return train(each, lambda: Task(model), born=born, precision=precision, gradient_clip_val=0.1, **options)

    assert_same(run(path, accelerator=WSEAccelerator(device="cpu"), guarded=path == "copy"), run("plain"))


@pytest.mark.parametrize("path", ["host", "disk", "copy"])
@pytest.mark.parametrize("fused", [False, True])
def test_float16_with_loss_scaling_skips_the_same_steps(fused, path):
    def run(each):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
        torch.manual_seed(0)
        task = Task(MLP, lambda task: torch.optim.AdamW(task.parameters(), fused=fused))
        options = {} if fused else {"gradient_clip_val": 0.1}
        return train(each, lambda: task, plugins=MixedPrecision("16-mixed", "cpu", scaler), max_epochs=2, **options)

    streamed, plain = run(path), run("plain")
    steps = int(next(iter(streamed.trainer.optimizers[0].state.values()))["step"])
    assert 0 < steps < 12
    assert streamed.trainer.scaler.get_scale() == plain.trainer.scaler.get_scale()
    assert_same(streamed, plain)


@pytest.mark.parametrize(
    ("path", "lines"),
    [("host", ["MemoryX    host memory"]), ("disk", ["MemoryX    disk, in /", "budget 512.0 KiB"])],
)
def test_a_run_starts_with_a_summary(path, lines, caplog):
    with caplog.at_level(logging.INFO, logger="lightning"):
        train(path, accelerator=WSEAccelerator("CS-2", "cpu"))
    needed = "1014.0 KiB (weights 253.5 KiB, gradients 253.5 KiB, optimizer state 507.0 KiB)"
    for text in [*lines, "64,893 parameters", needed, "available  ", "CS-2", "no Cerebras hardware"]:
        assert text in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memoryx": "nvme"}, ValueError, "memoryx is 'nvme'.*'auto', 'host', 'disk'"),
        ({"transfer": True}, ValueError, "transfer is True.*'auto', 'copy'"),
        ({"device_budget": "2 gigs"}, ValueError, "device_budget='2 gigs'.*'2GiB'"),
        ({"memory_x": "disk"}, TypeError, "memory_x"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        WSEStrategy(**options)


def test_nccl_is_refused_on_a_cpu():
    with pytest.raises(MisconfigurationException, match="needs GPUs"):
        make_trainer({"process_group_backend": "nccl"}, devices=2)


def test_a_budget_that_cannot_apply_is_pointed_out():
    with pytest.warns(UserWarning, match="device_budget has no effect"):
        train({"memoryx": "host", "device_budget": "1MiB"})


def test_auto_keeps_to_a_budget_by_using_the_disk(tmp_path):
    assert on_disk(train({"memoryx_dir": tmp_path, "device_budget": "512KiB"}).parameters(), tmp_path)


@pytest.mark.parametrize("path", PATHS)
def test_the_model_stays_usable_after_fit(path):
    def carry_on(module):
        tokens = next(iter(batches()))
        twins = copy.deepcopy(module.model), pickle.loads(pickle.dumps(module.model))
        outputs = [model.eval()(tokens) for model in (module.model, *twins)]
        outputs[0].backward()
        module.trainer.optimizers[0].step()
        make_trainer("plain").fit(module, batches())
        return outputs

    streamed = train(path)
    outputs = carry_on(streamed)
    plain = train("plain")
    assert outputs == carry_on(plain)
    assert_same(streamed, plain)


@pytest.mark.parametrize("second", PATHS)
def test_a_second_trainer_carries_on(second):
    def run(first, then):
        module = train(first, lambda: Task(MODELS["odd-layouts"]))
        make_trainer(then).fit(module, batches())
        return module

    assert_same(run("disk", second), run("plain", "plain"))


def test_a_second_trainer_on_the_same_disk_copies_nothing(tmp_path):
    path = {"memoryx": "disk", "memoryx_dir": tmp_path}
    module = train(path, EvaluatedTask, limit_val_batches=0)
    before = [weight.data_ptr() for weight in module.parameters()], len(scratch_mappings(tmp_path))
    make_trainer(path).test(module, batches(), verbose=False)
    assert ([weight.data_ptr() for weight in module.parameters()], len(scratch_mappings(tmp_path))) == before


@pytest.mark.parametrize("path", ["disk", "copy"])
def test_a_trainer_can_be_pickled_before_and_after_fit(path):
    trainer = pickle.loads(pickle.dumps(make_trainer(path)))
    torch.manual_seed(0)
    module = Task()
    trainer.fit(module, batches())
    assert_same(pickle.loads(pickle.dumps(trainer)).lightning_module, train("plain"))


def test_a_forward_pass_from_a_callback_gets_its_weights_sent():
    class Sample(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            with torch.no_grad():
                module.losses.append(module(batch).item())

    assert_same(train("copy", guarded=True, callbacks=Sample()), train("plain", callbacks=Sample()))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model", ["self-editing", "encoder", "recurrent"])
def test_prediction_in_inference_mode_matches(model, path):
    def run(each):
        torch.manual_seed(0)
        module = EvaluatedTask(MODELS[model])
        return make_trainer(each).predict(module, batches(2)), module.state_dict()

    # torch's fused encoder kernel steps aside for the copying path.
    tolerance = {} if model == "encoder" and "copy" in path else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(run(path), run("plain"), **tolerance)


@pytest.mark.parametrize("path", PATHS)
def test_weights_can_be_unfrozen_and_edited_between_steps(path):
    class Thaw(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            module.model[0].requires_grad_(index >= 3)
            module.model[1].weight.data.mul_(0.9)

    assert_same(train(path, callbacks=Thaw()), train("plain", callbacks=Thaw()))
