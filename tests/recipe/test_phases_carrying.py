"""What passes from one phase to the next, and that it passes in place."""

from pathlib import Path

import lightning as L
import phase_models
import pytest
import torch
from phase_workspace import assert_identical, fit, workspace, write  # noqa: F401

from lightning_wse.data._files import write_samples


def test_scenario_20_pretraining_fine_tuning_and_a_final_test():
    tuning = {"data": {"init_args": {"shift": 5.0, "batch_size": 5}}, "optimizer": {"init_args": {"lr": 0.002}}}
    write({"name": "pretrain"}, tuning | {"trainer": {"max_steps": 2}}, {"command": "test"})
    pretrain, tune, test = fit()
    assert (pretrain["rates"], tune["rates"], tune["steps"]) == ([0.01] * 3, [0.002] * 2, [0, 1])
    assert all(len(targets) == 5 and targets.mean() > 3 for _, targets in tune["batches"])
    assert_identical(tune["start"], pretrain["end"])
    assert_identical(test["end"], tune["end"])

    L.seed_everything(3)
    plain, data = phase_models.Net().eval(), phase_models.Points()
    plain.load_state_dict(torch.load("out/checkpoints/phase-2.ckpt", weights_only=True)["state_dict"])
    torch.testing.assert_close(test["metrics"]["held_out"], plain.loss(data.points.tensors).detach())


def test_scenario_21_the_head_first_and_then_everything():
    write({"freeze": ["stem.*", "body.*", "norm.*"]}, {})
    head, everything = fit()
    names = [name for name, _ in phase_models.Net().named_parameters()]
    assert [name for name in names if not head["end"][name].equal(head["start"][name])] == ["head.weight", "head.bias"]
    assert not any(everything["end"][name].equal(head["end"][name]) for name in names)


@pytest.mark.parametrize(("first_steps", "strategy"), [(3, "wse"), (5, "auto")])
def test_a_change_of_phase_alone_changes_nothing(first_steps, strategy):
    """Inside an epoch of five batches and at its end, with dropout and shuffling, against a plain Trainer."""
    write({"trainer": {"max_steps": first_steps}}, {"trainer": {"max_steps": 12 - first_steps}})
    ours = fit(f"--trainer.strategy={strategy}")[-1]["end"]

    L.seed_everything(3)
    plain, data = phase_models.Net(), phase_models.Points()
    plain.configure_optimizers = lambda: torch.optim.AdamW(plain.parameters(), lr=0.01)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    L.Trainer(accelerator="cpu", max_steps=12, **options).fit(plain, data)
    assert_identical(ours, dict(plain.state_dict()))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("model", "tier"), [("Net", "disk"), ("LateNet", "host"), ("NosyNet", "host")])
def test_weights_and_state_stay_where_they_are(model, tier, monkeypatch, capsys):
    filled, initialise = [], torch.nn.Linear.reset_parameters

    def watched(layer):
        initialise(layer)
        if phase_models.SEEN and "end" in phase_models.SEEN[0] and not layer.weight.is_meta:
            filled.append(layer.weight.shape)

    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", watched)
    write({}, {"model": {"init_args": {"depth": 2, "outputs": 3}}}, model={"class_path": f"phase_models.{model}"})
    first, second = fit(f"--trainer.strategy.memoryx={tier}")
    kept = {name: address for name, address in first["addresses_at_end"].items() if not name.startswith("head")}
    assert {name: second["addresses_at_start"][name] for name in kept} == kept
    assert "stem.weight/exp_avg" in kept
    assert not any(name.startswith(("head.weight/", "body.1.weight/")) for name in second["addresses_at_start"])
    assert second["start"]["head.weight"].shape == (3, 8)
    assert_identical(second["start"]["norm.running_mean"], first["end"]["norm.running_mean"])
    assert ((8, 4) in filled) == (model == "NosyNet")
    notice = capsys.readouterr().err
    assert "2 new, and start afresh (body.1.weight, body.1.bias)" in notice
    assert "2 of another shape, and start afresh (head.weight, head.bias)" in notice


def test_untied_weights_part_and_a_random_buffer_stays():
    model = {"class_path": "phase_models.ProjectingNet", "init_args": {"depth": 2, "tied": True}}
    write(
        {}, {"command": "test"}, {"command": "test", "model": {"tied": False}}, {"model": {"tied": False}}, model=model
    )
    tied, test, same_test, untied = fit()
    assert_identical(untied["start"], tied["end"])
    assert not untied["end"]["body.0.weight"].equal(untied["end"]["body.1.weight"])

    L.seed_everything(3)
    plain, data = phase_models.ProjectingNet(depth=2, tied=True).eval(), phase_models.Points()
    plain.load_state_dict(tied["end"])
    for each in (test, same_test):
        torch.testing.assert_close(each["metrics"]["held_out"], plain.loss(data.points.tensors).detach())


def test_what_is_not_carried_is_freed_and_starts_afresh():
    sgd = {"optimizer": {"class_path": "torch.optim.SGD"}}
    write({}, sgd, {"carry": []}, model={"class_path": "phase_models.Net", "init_args": {"width": 512}})
    first, second, third = fit()
    assert second["rates"][0] == 0.001  # SGD's default, since another class drops the base's arguments.
    assert second["bytes"] == third["bytes"] == first["bytes"]
    assert_identical(third["end"], first["end"])


def test_an_option_that_needs_other_state_starts_it_afresh():
    write({}, {"optimizer": {"init_args": {"amsgrad": True}}})
    assert not any("/" in name for name in fit()[1]["addresses_at_start"])


def test_schedule_step_and_loss_scale_when_asked():
    scaler = {
        "class_path": "torch.amp.GradScaler",
        "init_args": {"device": "cpu", "init_scale": 4, "growth_interval": 5},
    }
    scaled = {"class_path": "lightning.pytorch.plugins.MixedPrecision"}
    scaled["init_args"] = {"precision": "16-mixed", "device": "cpu", "scaler": scaler}
    halving = {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}}
    carrying = {"carry": ["model", "schedulers", "global_step"], "trainer": {"max_steps": 7}}
    write({}, {}, carrying, lr_scheduler=halving, trainer={"max_steps": 5, "plugins": [scaled]})
    _, default, chosen = fit()
    assert (default["steps"][0], default["rates"][0], default["scale"]) == (0, 0.01, 8.0)
    assert (chosen["steps"], chosen["rates"][0], chosen["scale"]) == ([5, 6], 0.005, 4.0)


def test_token_files_are_read_on_at_another_batch_size_and_other_files_from_their_start():
    for folder in ("first", "other"):
        write_samples(Path(folder, "tokens.h5"), torch.arange(32).view(32, 1, 1).expand(32, 3, 4).numpy())
    shape = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 8}
    train = {"class_path": "lightning_wse.data.GptHDF5MapDataProcessor"}
    train["init_args"] = {"data_dir": "first", "batch_size": 2}
    write(
        {},
        {"data.init_args.train.init_args.batch_size": 3},
        {"data": {"init_args": {"train": {"init_args": {"data_dir": "other"}}}}},
        model={"class_path": "lightning_wse.models.LanguageModel", "init_args": shape},
        data={"class_path": "lightning_wse.data.HDF5DataModule", "init_args": {"train": train}},
        trainer={"max_steps": 2},
    )
    read = [[batch["input_ids"][:, 0].tolist() for batch in phase["batches"]] for phase in fit()]
    assert read == [[[0, 1], [2, 3]], [[4, 5, 6], [7, 8, 9]], [[0, 1], [2, 3]]]


def test_a_phase_starts_from_the_checkpoint_that_it_names():
    write(trainer={"enable_checkpointing": True, "default_root_dir": "earlier"})
    [earlier] = fit()
    write({"ckpt_path": "earlier/checkpoints/epoch=0-step=3.ckpt"}, {"trainer": {"enable_checkpointing": True}}, {})
    first, second, _ = fit("--phases.3.ckpt_path=best", "--phases.3.command=test")
    assert_identical(first["start"], earlier["end"])
    assert "stem.weight/exp_avg" in first["addresses_at_start"]
    assert_identical(phase_models.SEEN[-1]["end"], second["end"])
