import itertools
import json
from functools import partial

import lightning as L
import pytest
import torch
from trainer_parts import Net, Trace, adamw, assert_equal, loader, logged, make, weights

import lightning_wse
from lightning_wse import optim
from lightning_wse.callbacks import (
    Callback,
    Checkpoint,
    Logging,
    MixedPrecision,
    TrainingLoop,
    ValidationCallback,
    ValidationLoop,
    register_global_callback,
)

BACKENDS = {
    "CPU": ("CPU", {}),
    "host": ("CSX", {}),
    "disk": ("CSX", {"memoryx": "disk", "device_budget": "512KiB"}),
    "GPU": ("GPU", {}),
}


@pytest.mark.parametrize("name", ["CPU", "host", "disk", pytest.param("GPU", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_it_trains_as_a_hand_written_loop(tmp_path, name, accumulation):
    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8)
    torch.manual_seed(1)
    model, losses, batches = Net(), [], itertools.cycle(loader())
    optimizer = adamw(model)
    scheduler = schedule(optimizer)
    for _ in range(7):
        parts = [model(next(batches)) / accumulation for _ in range(accumulation)]
        for part in parts:
            part.backward()
        losses.append(sum(parts).item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.5)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    trainer = make(
        tmp_path,
        lightning_wse.backend(BACKENDS[name][0], **BACKENDS[name][1]),
        schedulers=schedule,
        precision=MixedPrecision(enabled=False, max_gradient_norm=2.5),
        loop=TrainingLoop(max_steps=7, grad_accum_steps=accumulation, eval_frequency=2),
    )
    trainer.fit(loader(), loader(2, seed=1))

    assert trainer.global_step == 7
    assert list(logged(trainer).values()) == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(weights(trainer.model), weights(model))
    whole = sum(model(batch).item() for batch in loader(2, seed=1)) / 2
    assert logged(trainer, "validate_0/loss")[7] == pytest.approx(whole, rel=1e-5)


def test_hooks_run_in_the_documented_order(tmp_path):
    trace = Trace()
    constant = partial(optim.ConstantLR, learning_rate=0.1)
    trainer = make(tmp_path, steps=1, callbacks=[trace], schedulers=[constant], checkpoint=Checkpoint(steps=1))
    trainer.fit(loader(), loader(1))
    trainer.load_checkpoint()
    del trainer
    lightning_wse.backend("CSX")  # This collects the trainer.

    expected = """
        pre_setup setup on_enter_fit on_before_load_checkpoint on_fit_start on_enter_train on_train_start
        on_train_batch_start on_before_forward on_after_forward on_before_backward on_after_backward
        on_before_optimizer_step on_after_optimizer_step on_before_optimizer_zero_grad on_after_optimizer_zero_grad
        on_before_scheduler_step on_after_scheduler_step on_train_batch_end
        on_save_checkpoint postprocess_checkpoint on_after_save_checkpoint on_train_end
        on_enter_validate_all on_before_load_checkpoint on_enter_validate on_before_load_checkpoint on_validate_start
        on_validate_batch_start on_before_forward on_after_forward on_validate_batch_end on_validate_end
        run_validation on_fit_end
        on_before_load_checkpoint preprocess_checkpoint on_load_checkpoint finalize
    """
    assert trace.names == expected.split()


@pytest.mark.parametrize(
    ("frequency", "steps"),
    [(3, [3, 6, 7]), (1, [1, 2, 3, 4, 5, 6, 7]), (1.0, [7]), (0.5, [4, 7]), (50, [7]), (None, [])],
)
def test_validation_follows_each_segment(tmp_path, frequency, steps):
    trace = Trace()
    trainer = make(tmp_path, loop=TrainingLoop(num_steps=7, eval_frequency=frequency, eval_steps=3), callbacks=[trace])
    trainer.fit(loader(), [loader(2), loader(5)])

    assert list(logged(trainer, "validate_0/loss")) == list(logged(trainer, "validate_1/loss")) == steps
    assert trace.names.count("on_validate_batch_end") == 6 * len(steps)
    validations = [arguments for name, arguments in trace.calls if name == "run_validation"]
    assert validations == [{"loop_idx": index, "is_last": step == 7} for index, step in enumerate(steps)]
    indices = [arguments["batch_idx"] for name, arguments in trace.calls if name == "on_train_batch_start"]
    assert indices == [index for a, b in itertools.pairwise([0, *(steps or [7])]) for index in range(b - a)]


@pytest.mark.parametrize(
    ("loop", "steps"),
    [
        (None, 5),
        (TrainingLoop(num_epochs=2, steps_per_epoch=4), 8),
        (TrainingLoop(num_epochs=3, grad_accum_steps=2), 6),
        (TrainingLoop(num_steps=9, max_steps=3), 3),
    ],
)
def test_the_smallest_limit_decides(tmp_path, loop, steps):
    trainer = make(tmp_path, loop=loop)
    trainer.fit(loader())
    assert trainer.global_step == steps


def test_the_flags_of_each_batch(tmp_path):
    seen = []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            flags = ("is_first_iteration", "is_final_iteration", "should_run_optimizer_step", "is_log_step")
            seen.append((trainer.global_step, "".join(str(int(getattr(trainer, flag))) for flag in flags)))
            with trainer.name_scope("a"), trainer.name_scope("b"):
                trainer.log_metrics_in_step_closure(index=batch_idx)

    loop = TrainingLoop(num_steps=3, eval_frequency=2, grad_accum_steps=2)
    trainer = make(tmp_path, loop=loop, logging=Logging(log_steps=2), callbacks=[Watch()])
    trainer.fit(loader(), loader(1))

    assert seen == [(0, "1000"), (1, "0010"), (1, "0000"), (2, "0111"), (2, "1000"), (3, "0111")]
    assert logged(trainer, "a/b/index") == {2: 3, 3: 1}
    assert not trainer.is_tracing


def test_a_later_fit_goes_on_with_new_loaders(tmp_path):
    trainer = make(tmp_path, "CSX", steps=3, checkpoint=Checkpoint(steps=2))
    trainer.fit(loader(), loader(1))
    trainer.fit(loader(7, seed=2), loader(1, seed=3))

    torch.manual_seed(1)
    by_hand = make(tmp_path / "by-hand", "CSX")
    for batch in [*loader()][:3] + [*loader(7, seed=2)][:3]:
        by_hand.training_step(batch)
    assert by_hand.global_step == trainer.global_step == 6
    assert_equal(weights(trainer.model), weights(by_hand.model))
    assert list(logged(trainer, "validate_1/loss")) == [6]
    assert [path.stem for path in sorted(tmp_path.glob("*.mdl"))] == [f"checkpoint_{step}" for step in (2, 3, 5, 6)]


def test_hooks_and_subclasses_can_change_the_step(tmp_path):
    class Doubling(Callback):
        def on_before_forward(self, trainer, model, batch, args, kwargs):
            args[0] = (batch[0], 0 * batch[1])

        def on_after_forward(self, trainer, model, outputs, batch):
            outputs["loss"] = 2 * outputs["loss"]

    class Standing(lightning_wse.Trainer):
        def schedulers_step(self):
            pass

    decay = partial(optim.LinearLR, initial_learning_rate=0.0, end_learning_rate=1.0, total_iters=2)
    trainer = Standing("CPU", None, tmp_path, Net(), adamw, decay, callbacks=[Doubling()])
    before = weights(trainer.model)
    trainer.fit(loader())
    batch = next(iter(loader()))

    assert_equal(weights(trainer.model), before)
    assert trainer.validation_step(batch)["loss"] == 2 * trainer.model((batch[0], 0 * batch[1]))


def test_summaries_reach_the_loggers_on_log_steps(tmp_path):
    class Telling(Net):
        def forward(self, batch):
            lightning_wse.summarize_scalar("mean", batch[0].mean())
            lightning_wse.summarize_tensor("targets", batch[1])
            return super().forward(batch)

    trainer = make(tmp_path, model=Telling, steps=3, logging=Logging(log_steps=2))
    trainer.fit(loader())
    batches = list(loader())
    assert logged(trainer, "mean") == {2: batches[1][0].mean().item(), 3: batches[2][0].mean().item()}
    assert_equal(logged(trainer, "targets")[3], batches[2][1])


def test_a_validation_callback_can_validate_with_hooks_of_its_own(tmp_path):
    class Extra(ValidationCallback):
        batches = 0
        data = loader(3)

        def run_validation(self, trainer, loop_idx, is_last):
            trainer.validate(self.data, ckpt_path=None, loop=ValidationLoop(hook="extra"))

        def on_extra_batch_end(self, trainer, model, outputs, batch, batch_idx):
            assert not model.training
            assert not outputs["loss"].requires_grad
            self.batches += 1

    dropping = partial(Net, dropout=0.3)
    trainer = make(tmp_path, "CSX", model=dropping, callbacks=[Extra()], loop=TrainingLoop(4, eval_frequency=2))
    trainer.fit(loader())
    plain = make(tmp_path / "plain", "CSX", model=dropping)
    plain.fit(loader())

    assert trainer.get_callback(Extra).batches == 6
    assert trainer.validation_callbacks == trainer.get_callbacks(Extra)
    assert_equal(weights(trainer.model), weights(plain.model))


@pytest.mark.parametrize(("hook", "scope"), [("on_after_backward", "train"), ("on_validate_batch_end", "validate")])
def test_an_error_closes_each_scope(tmp_path, hook, scope):
    trace, closed = Trace(), []

    class Failing(Callback):
        def on_enter_fit(self, trainer, stack, *_):
            stack.callback(closed.append, "fit")

    setattr(Failing, f"on_enter_{scope}", lambda self, trainer, stack, *_: stack.callback(closed.append, scope))
    setattr(Failing, hook, lambda *_: 1 / 0)
    trainer = make(tmp_path, callbacks=[trace, Failing()])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(loader(), loader())

    assert trace.names[-2:] == [f"on_{scope}_exception", "on_fit_exception"]
    assert closed == [scope, "fit"]
    assert trainer.name_scope_path == ""
    delattr(Failing, hook)
    trainer.fit(loader(), loader())
    assert trace.names[-1] == "on_fit_end"


def test_a_global_callback_comes_last_until_it_is_removed(tmp_path):
    trace, trainer = Trace(), make(tmp_path, steps=1)
    with register_global_callback(trace):
        assert trainer.all_callbacks[-2:] == [trainer.checkpoint, trace]
        trainer.fit(loader())
    trainer.fit(loader())
    assert trace.names.count("on_fit_start") == 1


def test_lightning_callbacks_see_the_metrics_and_can_stop_the_fit(tmp_path):
    stopping = L.pytorch.callbacks.EarlyStopping("validate_0/loss", patience=1, min_delta=1e9)
    loop = TrainingLoop(num_steps=20, eval_frequency=3)
    trainer = make(tmp_path, loop=loop, callbacks=[stopping], checkpoint=Checkpoint(steps=100))
    trainer.fit(loader(), loader(1))
    assert trainer.global_step == 6
    assert [path.name for path in tmp_path.glob("*.mdl")] == ["checkpoint_6.mdl"]


def test_float16_scales_the_loss_and_skips_an_overflow(tmp_path):
    precision = MixedPrecision(
        fp16_type="float16",
        loss_scaling_factor="dynamic",
        initial_loss_scale=2.0**17,
        max_loss_scale=2.0**17,
        steps_per_increase=2,
        log_loss_scale=True,
    )
    schedule = partial(optim.StepLR, initial_learning_rate=0.01, step_size=1, gamma=0.5)
    trainer = make(tmp_path, "CSX", steps=12, precision=precision, schedulers=schedule)
    trainer.fit(loader())

    scales, rates = (list(logged(trainer, tag).values()) for tag in ("loss_scale", "lr/0"))
    assert scales[:2] == [2**17, 2**16]
    assert [b < a for a, b in itertools.pairwise(scales)] == [a == b for a, b in itertools.pairwise(rates)]
    assert rates[-1] < rates[0]
    assert all(each.isfinite().all() for each in trainer.model.parameters())


def test_bfloat16_is_autocast_and_unused_settings_get_one_notice(tmp_path):
    shared = lightning_wse.backend("CSX", lightning_wse.ClusterConfig(num_csx=4, job_priority="p1"))
    trainer = make(tmp_path, shared, precision=MixedPrecision(loss_scaling_factor="dynamic"))
    with torch.autocast("cpu", torch.bfloat16):
        expected = trainer.model(next(iter(loader()))).item()
    trainer.fit(loader())
    trainer.fit(loader())

    assert logged(trainer)[1] == pytest.approx(expected, rel=1e-6)
    (notice,) = [line for line in (tmp_path / "latest_run.log").read_text().splitlines() if "no effect" in line]
    assert all(word in notice for word in ("job_priority", "loss_scaling_factor"))


def test_the_layout_of_model_dir(tmp_path):
    trainer = make(tmp_path, loggers=None)
    trainer.fit(loader(), loader(1))
    logs = tmp_path / "cerebras_logs" / "latest"

    assert "Step=4, Loss=" in (tmp_path / "latest_run.log").read_text()
    assert (trainer.summary_dir / "run.log").samefile(logs / "run.log")
    assert json.loads((logs / "executors/000001/performance.json").read_text())["total_samples"] == 16
    assert json.loads((logs / "executors/latest/metadata.json").read_text())["mode"] == "validate"
    assert list((tmp_path / "events").glob("events.out.tfevents.*"))
    assert not list(tmp_path.rglob("env_vars.txt"))


def test_trainers_share_one_backend(tmp_path):
    shared = lightning_wse.backend("CSX", memoryx="disk")
    first = make(tmp_path, shared)
    first.fit(loader())
    address = first.model.layers[0].weight.data_ptr()
    second = make(tmp_path, lightning_wse.backend("csx", memoryx="disk"), model=first.model, optimizer=first.optimizer)
    second.fit(loader())

    assert second.backend is shared
    assert second.model.layers[0].weight.data_ptr() == address
    with pytest.raises(RuntimeError, match=r"CSX backend is already in use.*Trainer\(backend=shared"):
        make(tmp_path, "CPU")
    del first, second, shared
    assert make(tmp_path, "CPU").backend.backend_type == "CPU"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "TPU"}, "backend_type is 'TPU'"),
        ({"optimizer": None}, "training needs one"),
        ({"loop": TrainingLoop()}, "how long to train"),
        ({"loop": TrainingLoop(num_epochs=1, steps_per_epoch=9)}, "the loader has 5 batches"),
        ({"loop": ValidationLoop()}, "needs a TrainingLoop"),
        ({"sparsity": 1.5}, "sparsity must be a share"),
        ({"callbacks": [Checkpoint(steps=1)]}, "does nothing among `callbacks`"),
        ({"callbacks": [{"CheckLos": None}]}, "does not remove a default"),
        ({"callbacks": [Trace]}, "expected a Callback"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(tmp_path, **options).fit(loader())


def test_a_loader_that_cannot_start_again_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="cannot be read more than once"):
        make(tmp_path, steps=9).fit(iter(list(loader())))
