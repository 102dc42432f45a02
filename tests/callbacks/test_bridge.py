import contextlib
import csv
import pickle

import lightning as L
import pytest
import torch
from harness import assert_same, make_trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from zoo_hooks import Memory, Regression, Trace, fit, rows

from lightning_wse.callbacks import Callback, register_global_callback

FORWARD = ["on_before_forward", "on_after_forward"]
STEP = [
    *["on_train_batch_start", *FORWARD, "on_before_optimizer_zero_grad", "on_after_optimizer_zero_grad"],
    *["on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_after_optimizer_step"],
    *["on_before_scheduler_step", "on_after_scheduler_step", "on_train_batch_end"],
]
VALIDATE = [
    *["on_enter_validate", "on_validate_start", "on_validate_batch_start", *FORWARD],
    *["on_validate_batch_end", "on_validate_end"],
]
SAVE = ["on_save_checkpoint", "postprocess_checkpoint", "on_after_save_checkpoint"]
LOAD = ["on_before_load_checkpoint", "preprocess_checkpoint", "on_load_checkpoint"]


@pytest.mark.parametrize("path", ["plain", "copy"])
def test_every_hook_comes_in_lightnings_order_and_training_is_unchanged(tmp_path, path):
    trace, options = Trace(), {"train": rows(2), "val": [rows(1), rows(1)], "num_sanity_val_steps": 1}
    module = fit(tmp_path, trace, ModelCheckpoint(tmp_path), path=path, enable_checkpointing=True, **options)
    assert trace.calls == [
        *["pre_setup", "setup", "on_enter_fit", LOAD[0], "on_fit_start", "on_enter_train", "on_train_start"],
        *[*STEP, *STEP, "on_enter_validate_all", *VALIDATE, *VALIDATE, "run_validation(0, True)", *SAVE],
        *["on_train_end", "on_fit_end", "finalize"],
    ]
    assert trace.steps["on_train_batch_start"] == [0, 1]
    assert trace.steps["on_train_batch_end"] == [1, 2]
    assert trace.steps["on_validate_end"] == [2, 2]
    assert_same(module, fit(tmp_path, **options))


def test_checkpoint_hooks_work_outside_a_run_and_under_model_zoos_names(tmp_path):
    class Edit(Callback):
        def on_save_checkpoint(self, trainer, state_dict):
            state_dict["mine"] = len(state_dict["optimizer"]["param_groups"])

        def preprocess_checkpoint(self, trainer, state_dict):
            state_dict["model"] = {key: value * 0 for key, value in state_dict["model"].items()}

        def on_load_checkpoint(self, trainer, state_dict):
            self.found = state_dict["mine"]

    trace, edit, file = Trace(), Edit(), tmp_path / "a.ckpt"
    module = fit(tmp_path, trace, edit)
    trace.calls.clear()
    module.trainer.save_checkpoint(file)
    assert not {"model", "optimizer"} & torch.load(file).keys()
    module.trainer.validate(module, rows(1), ckpt_path=file)
    assert trace.calls == [*SAVE, "pre_setup", "setup", *LOAD, "finalize"]
    assert edit.found == 1
    assert not any(weight.any() for weight in module.parameters())


def test_hooks_can_change_the_batch_and_the_loss(tmp_path):
    class Edit(Callback):
        def on_before_forward(self, trainer, model, batch, args, kwargs):
            args[0] = batch + 1

        def on_after_forward(self, trainer, model, outputs, batch):
            outputs["loss"] = outputs["loss"] / 2

        def on_before_backward(self, trainer, model, outputs):
            outputs["loss"] = outputs["loss"] / 4

    class ByHand(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch + 1, batch_idx) / 8

    options = {"accumulate_grad_batches": 2}
    assert_same(fit(tmp_path, Edit(), **options), fit(tmp_path, module=ByHand(), **options))


def test_super_mixins_duplicates_and_globals_keep_their_places(tmp_path):
    seen = []

    class Mixin:
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            super().on_train_batch_end(trainer, model, outputs, batch, batch_idx)
            seen.append(self.label)

    class Named(Mixin, Callback):
        def __init__(self, label):
            self.label = label

        def on_validation_end(self, trainer, pl_module):
            seen.append(isinstance(trainer, L.Trainer))

    class Theirs(L.Callback):
        def on_train_batch_end(self, *args):
            seen.append("theirs")

    with register_global_callback(Named("global")):
        fit(tmp_path, Named("a"), Theirs(), Named("b"), train=rows(1), val=rows(1))
    assert seen == ["a", "theirs", "b", "global", True, True]


class Reports(Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        trainer.log_metrics(whole=trainer._step_loss, text="words", matrix=torch.eye(2))

    def on_validate_end(self, trainer, model, loop):
        trainer.log_metrics(score=abs(trainer.global_step - 2))


def test_values_reach_loggers_on_log_steps_and_monitors(tmp_path):
    memory, best, stop = Memory(), ModelCheckpoint(monitor="validate_1/score"), EarlyStopping("validate_0/score", 0, 9)
    options = {"accumulate_grad_batches": 2, "log_every_n_steps": 2, "val_check_interval": 2}
    options |= {"logger": [memory, CSVLogger(tmp_path, "", "")], "enable_checkpointing": True}
    module = fit(tmp_path, stop, Reports(), best, train=rows(6), val=[rows(1), rows(1)], **options)
    expected = {step: sum(module.losses[2 * step - 2 : 2 * step]) / 2 for step in (2, 3)}
    assert memory.values["whole"] == pytest.approx(expected)
    assert memory.values["validate_1/score"] == {1: 1, 2: 0, 3: 1}
    assert list(memory.values["mean"]) == list(memory.values["matrix"]) == [2, 3]
    assert torch.equal(memory.values["row"][3], rows(6).dataset[10])
    assert best.best_model_path.endswith("step=2.ckpt")
    with open(tmp_path / "metrics.csv") as file:
        table = list(csv.DictReader(file))
    assert {int(row["step"]): float(row["whole"]) for row in table if row["whole"]} == pytest.approx(expected)
    assert not {"text", "matrix", "row"} & table[0].keys()


@pytest.mark.parametrize(("step", "scope"), [("training_step", "train"), ("validation_step", "validate")])
def test_an_error_reaches_its_hooks_and_unwinds_the_stacks(tmp_path, step, scope):
    class Scoped(Trace):
        @contextlib.contextmanager
        def watching(self):
            try:
                yield
            except ZeroDivisionError:
                self.calls.append("unwound")
                raise

        def on_enter_fit(self, trainer, stack, train_dataloader, val_dataloader, loop):
            stack.enter_context(self.watching())

        def on_fit_exception(self, trainer, exception):
            super().on_fit_exception(trainer, exception)
            raise KeyError("second")

    trace, module = Scoped(), type("Failing", (Regression,), {step: lambda self, batch: 1 / 0})()
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="second"):
        fit(tmp_path, trace, module=module, val=rows(1))
    assert trace.calls[-5:] == ["on_before_forward", f"on_{scope}_exception", "on_fit_exception", "unwound", "finalize"]
    assert "training_step" not in vars(module.trainer.strategy)


def test_a_validation_callback_sees_the_final_weights_without_a_loader(tmp_path):
    trace = Trace()
    assert fit(tmp_path, trace).training
    assert trace.calls[-5:-2] == ["on_train_end", "on_enter_validate_all", "run_validation(0, True)"]
    assert pickle.loads(pickle.dumps(trace)).calls == trace.calls


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def test_manual_optimization_runs_the_hooks_that_it_can_and_refuses_the_rest(tmp_path):
    memory = Memory()
    module = fit(tmp_path, Reports(), module=Manual(), logger=memory)
    assert list(memory.values["whole"].values()) == module.losses
    module = Manual()
    with pytest.raises(MisconfigurationException, match=r"Trace defines .*on_before_scheduler_step"):
        fit(tmp_path, Trace(), module=module)
    assert not module.losses


def test_lightnings_arguments_in_a_model_zoo_hook_are_refused(tmp_path):
    class Mixed(Callback):
        def on_train_end(self, trainer, pl_module): ...

    with pytest.raises(MisconfigurationException, match=r"Mixed.on_train_end takes \(trainer, pl_module\)"):
        fit(tmp_path, Mixed())


def test_a_tuners_trials_are_not_training(tmp_path):
    trace, module = Trace(), Regression()
    module.lr = 0.1
    trainer = make_trainer("plain", callbacks=[trace], default_root_dir=tmp_path, limit_val_batches=0)
    Tuner(trainer).lr_find(module, rows(), num_training=3)
    assert not set(STEP) & set(trace.calls)
    trainer.fit(module, rows())
    assert trace.steps["on_train_batch_end"] == [1, 2, 3, 4]


class Noise(Callback):
    """Draws random numbers and keeps state, so a hook that is skipped or repeated changes the weights."""

    count = 0

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.count += 1
        model.net[0].bias.data += torch.rand(()) * batch.mean() * outputs["loss"].detach() / (50 * self.count)
        trainer.log_metrics(count=self.count)

    def on_validate_end(self, trainer, model, loop):
        trainer.log_metrics(draw=torch.rand(()).item())

    def on_save_checkpoint(self, trainer, state_dict):
        state_dict["count"] = self.count

    def on_load_checkpoint(self, trainer, state_dict):
        self.count = state_dict["count"]


@pytest.mark.filterwarnings("error:.*(not exact|was still due)")
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end"])
@pytest.mark.parametrize("saver_first", [False, True])
def test_resume_stays_exact(tmp_path, hook, saver_first):
    def save(self, trainer, *args):
        if trainer.global_step == 2:
            trainer.save_checkpoint(tmp_path / "two.ckpt")

    def run(**options):
        memory, callbacks = Memory(), [Noise(), type("Saver", (L.Callback,), {hook: save})()]
        options |= {"train": rows(shuffle=True), "val": rows(1), "val_check_interval": 2, "max_epochs": 2}
        ordered = callbacks[::-1] if saver_first else callbacks
        return fit(tmp_path, Callback(), *ordered, path="host", logger=memory, **options), memory.values

    (whole, logged), (resumed, logged_again) = run(), run(ckpt_path=tmp_path / "two.ckpt")
    whole.losses = whole.losses[2:]
    assert_same(resumed, whole)
    for tag in ("count", "validate_0/draw"):
        assert logged_again[tag].items() <= logged[tag].items()
        assert 8 in logged_again[tag]
