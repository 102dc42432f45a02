import json
import os
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from trainer_parts import Net, assert_equal, loader, logged, make, weights

import lightning_wse
from lightning_wse import optim
from lightning_wse.callbacks import Callback, Checkpoint, LoadCheckpointStates, TrainingLoop
from lightning_wse.formats import load_mdl, save_mdl

FIXTURE = Path(__file__).parents[1] / "formats" / "v1" / "trainer.mdl"
DECAY = partial(optim.CosineDecayLR, initial_learning_rate=0.05, end_learning_rate=0.001, total_iters=9)


def noisy(folder, device="CPU", **options):
    defaults = {
        "model": partial(Net, dropout=0.3),
        "optimizer": optim.OptimizerFactory(partial(optim.AdamW, weight_decay=0.1)),
        "schedulers": DECAY,
        "loop": TrainingLoop(max_steps=9, eval_frequency=3, grad_accum_steps=2),
        "checkpoint": Checkpoint(steps=1),
    }
    return make(folder, device, **defaults | options)


def fit(trainer, **options):
    trainer.fit(loader(shuffle=True), loader(2, shuffle=True), **options)
    return trainer


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_every_checkpoint_resumes_exactly(tmp_path, device):
    whole = fit(noisy(tmp_path, device, checkpoint=Checkpoint(steps=1, save_initial_checkpoint=True)))
    for step in (0, 2, 3, 5):
        trainer = noisy(tmp_path / str(step), device, seed=7, checkpoint=None)
        fit(trainer, ckpt_path=tmp_path / f"checkpoint_{step}.mdl")
        assert logged(trainer) == {key: loss for key, loss in logged(whole).items() if key > step}
        assert_equal(weights(trainer.model), weights(whole.model))


def test_the_stored_format_still_resumes(tmp_path):
    """The fixture is `checkpoint_4.mdl` of `fit(noisy(folder))`."""
    resumed = fit(noisy(tmp_path / "resumed", seed=7), ckpt_path=FIXTURE)
    torch.testing.assert_close(weights(resumed.model), weights(fit(noisy(tmp_path)).model))
    assert min(logged(resumed)) == 5

    state = load_mdl(FIXTURE)
    state["wse_trainer"]["version"] = 2
    save_mdl(state, tmp_path / "later.mdl")
    with pytest.raises(ValueError, match="version 2, and this release reads version 1"):
        resumed.load_checkpoint(tmp_path / "later.mdl")


@pytest.mark.parametrize("device", ["CPU", "CSX"])
def test_sigterm_inside_an_accumulation_loses_nothing(tmp_path, device):
    class Terminate(Callback):
        def on_after_backward(self, trainer, model, outputs):
            if trainer.global_step == 4 and not trainer.should_run_optimizer_step:
                os.kill(os.getpid(), signal.SIGTERM)

    whole = fit(noisy(tmp_path / "whole", device))
    with pytest.raises(SystemExit):
        fit(noisy(tmp_path, device, checkpoint=None, callbacks=[Terminate()]))
    assert [path.name for path in tmp_path.glob("*.*l*") if "checkpoint" in path.name] == ["checkpoint_4.mdl"]
    assert_equal(weights(fit(noisy(tmp_path, device, seed=7)).model), weights(whole.model))


def test_the_three_states_of_ckpt_path(tmp_path):
    make(tmp_path, checkpoint=Checkpoint(steps=2, checkpoint_name="run[{step}].mdl")).fit(loader())
    found = {}
    for name, options in {
        "auto": {},
        "none": {"ckpt_path": None},
        "path": {"ckpt_path": tmp_path / "run[2].mdl"},
    }.items():
        trainer = make(tmp_path, steps=1, checkpoint=Checkpoint(checkpoint_name="run[{step}].mdl"))
        trainer.fit(loader(), **options)
        found[name] = trainer.global_step
    assert found == {"auto": 5, "none": 1, "path": 3}
    with pytest.raises(FileNotFoundError, match="ckpt_path: there is no checkpoint"):
        trainer.fit(loader(), ckpt_path=tmp_path / "absent.mdl")


def test_a_name_that_is_taken_gets_the_time(tmp_path):
    trainer = make(tmp_path)
    for _ in range(3):
        trainer.save_checkpoint()
    names = [path.name for path in trainer.checkpoint.get_all_checkpoints(tmp_path)]
    assert names[0] == "checkpoint_0.mdl"
    assert [bool(re.fullmatch(r"checkpoint_0_\d{8}_\d{6}\.mdl", name)) for name in names] == [False, True, True]


def test_max_steps_must_be_ahead(tmp_path):
    trainer = make(tmp_path, loop=TrainingLoop(max_steps=2))
    trainer.fit(loader())
    with pytest.raises(ValueError, match="max_steps is 2, and training is already at step 2"):
        trainer.fit(loader())


def test_validate_all_takes_each_checkpoint_with_each_loader(tmp_path):
    trained = make(tmp_path, loop=TrainingLoop(num_steps=12, eval_frequency=4), checkpoint=Checkpoint(steps=4))
    trained.fit(loader(), [loader(2, seed=1), loader(1, seed=2)])

    for ckpt_paths, steps in [(..., [4, 8, 12]), (str(tmp_path / "checkpoint_*.mdl"), [4, 8, 12])]:
        trainer = make(tmp_path, optimizer=None)
        trainer.validate_all([loader(2, seed=1), loader(1, seed=2)], ckpt_paths)
        for tag in ("validate_0/loss", "validate_1/loss"):
            assert list(logged(trainer, tag).items()) == [(step, logged(trained, tag)[step]) for step in steps]
    trainer.validate(loader(2, seed=1), tmp_path / "checkpoint_8.mdl")
    assert logged(trainer, "validate_2/loss") == {8: logged(trained, "validate_0/loss")[8]}
    with pytest.raises(FileNotFoundError, match="no checkpoint matches"):
        trainer.validate_all(loader(), str(tmp_path / "other_*.mdl"))
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        make(tmp_path / "empty").validate_all(loader())


def test_a_new_schedule_starts_at_once_with_the_old_moments(tmp_path):
    first = noisy(tmp_path, loop=TrainingLoop(num_steps=3))
    first.fit(loader())
    second = noisy(
        tmp_path,
        schedulers=partial(optim.ConstantLR, learning_rate=0.007),
        callbacks=[LoadCheckpointStates("model,grad_scaler,optimizer,global_step")],
        optimizer=optim.OptimizerFactory(partial(optim.AdamW, weight_decay=0.3)),
        loop=TrainingLoop(num_steps=2),
    )
    second.load_checkpoint()
    assert_equal(second.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
    second.fit(loader())
    assert logged(second, "lr/0") == {4: 0.007, 5: 0.007}
    assert second.optimizer.param_groups[0]["weight_decay"] == 0.3


def test_optimizer_state_follows_parameter_names(tmp_path):
    first = make(tmp_path, checkpoint=Checkpoint(steps=4))
    first.fit(loader())
    second = make(tmp_path, optimizer=lambda model: torch.optim.AdamW(model.layers[3].parameters()))
    second.load_checkpoint()
    assert_equal(*(each.optimizer.state[each.model.layers[3].weight] for each in (first, second)))
    with pytest.warns(UserWarning, match="has the state of AdamW, so SGD starts afresh"):
        make(tmp_path, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1)).load_checkpoint()


def test_weights_load_with_either_prefix_and_strictly(tmp_path):
    saved = weights(Net())
    save_mdl({"model": {f"model.{name}": value for name, value in saved.items()}}, tmp_path / "prefixed.mdl")
    save_mdl({"model": {"layers.0.bias": torch.ones(16), "other": torch.ones(1)}}, tmp_path / "partial.mdl")
    trainer = make(tmp_path)
    trainer.load_checkpoint(tmp_path / "prefixed.mdl")
    with pytest.raises(ValueError, match="does not fit the model, and no weight was changed"):
        trainer.load_checkpoint(tmp_path / "partial.mdl")
    assert_equal(weights(trainer.model), saved)

    tolerant = make(tmp_path, checkpoint=Checkpoint(disable_strict_checkpoint_loading=True))
    with pytest.warns(UserWarning, match="keep their initial values|are not in the model"):
        tolerant.load_checkpoint(tmp_path / "partial.mdl")
    assert tolerant.model.layers[0].bias.eq(1).all()


def test_callbacks_keep_entries_of_their_own(tmp_path):
    class Counting(Callback):
        count = 0

        def on_train_batch_end(self, trainer, *_):
            self.count += 1

        def on_save_checkpoint(self, trainer, state_dict):
            state_dict["count"] = self.count

        def on_load_checkpoint(self, trainer, state_dict):
            self.count = state_dict["count"]

    for _ in range(2):
        trainer = make(tmp_path, callbacks=[Counting()], checkpoint=Checkpoint(steps=100))
        trainer.fit(loader())
    assert trainer.get_callback(Counting).count == 8


def test_a_script_in_model_zoos_style_gives_the_real_losses(tmp_path, shared):
    run = shared / "golden/runs/llama"
    file = yaml.safe_load((run / "params.yaml").read_text())["trainer"]
    init, data = file["init"], file["fit"]["train_dataloader"] | {"data_dir": run / "data/train"}
    shutil.copy(run / "checkpoint_0.mdl", tmp_path)
    (schedule,) = init["schedulers"]
    children = [next(iter(each.items())) for each in schedule["SequentialLR"]["schedulers"]]
    trainer = make(
        tmp_path,
        "CSX",
        model=lambda: lightning_wse.registry.get_model(init["model"].pop("name"))(**init["model"]),
        optimizer=optim.OptimizerFactory(partial(optim.AdamW, **init["optimizer"]["AdamW"])),
        schedulers=[lambda it: optim.SequentialLR(it, [getattr(optim, name)(it, **keys) for name, keys in children])],
        precision=lightning_wse.callbacks.MixedPrecision(**init["precision"]),
        loop=TrainingLoop(**init["loop"]),
    )
    trainer.fit(lightning_wse.DataLoader(lightning_wse.registry.get_data_processor(data["data_processor"]), **data))

    expected = [step["loss"] for step in json.loads((run / "expected.json").read_text())["steps"]]
    assert list(logged(trainer).values()) == pytest.approx(expected, abs=2e-5)
    real = load_mdl(run / "checkpoint_20.mdl")
    torch.testing.assert_close(weights(trainer.model), dict(real["model"]), rtol=0, atol=2e-5)
    trainer.load_checkpoint(run / "checkpoint_20.mdl")
    assert trainer.schedulers[0].last_epoch == 20
    moments = [state["exp_avg"] for state in trainer.optimizer.state_dict()["state"].values()]
    assert_equal(moments, [state["exp_avg"] for state in real["optimizer"]["state"].values()])
