"""One Trainer used several times, and loaders and settings in the forms that scripts give them."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from trainer_parts import Trace, assert_equal, loader, logged, make, weights

import lightning_wse
from lightning_wse.callbacks import Callback, Checkpoint


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.seen.append(batch)


def test_another_loader_of_the_same_length_starts_at_its_beginning(tmp_path):
    batches, first, second = Batches(), loader(), loader(seed=1)
    trainer = make(tmp_path, steps=2, callbacks=[batches])
    for each in (first, first, second):
        trainer.fit(each)
    assert_equal(batches.seen, list(first)[:4] + list(second)[:2])


def test_training_goes_on_from_an_older_checkpoint_that_was_loaded(tmp_path):
    trainer = make(tmp_path, checkpoint=Checkpoint(steps=1))
    trainer.fit(loader())
    trainer.load_checkpoint(tmp_path / "checkpoint_1.mdl")
    trainer.loop.num_steps = 1
    trainer.fit(loader())
    assert trainer.global_step == 2
    trained = weights(trainer.model)
    trainer.validate(loader())
    assert_equal(weights(trainer.model), trained)


def test_training_goes_on_from_the_newest_checkpoint_after_an_older_one_was_validated(tmp_path):
    trainer = make(tmp_path, checkpoint=Checkpoint(steps=2))
    trainer.fit(loader())
    trainer.validate(loader(), tmp_path / "checkpoint_2.mdl")
    trainer.fit(loader())
    assert trainer.global_step == 8


def test_a_list_of_collated_batches_is_one_loader(tmp_path):
    trainer = make(tmp_path, callbacks=[trace := Trace()])
    trainer.validate(list(loader(3)))
    assert trace.names.count("on_validate_batch_end") == 3


def test_a_generator_function_is_called_for_each_pass(tmp_path):
    def generate():
        yield from list(loader(3))

    ours, theirs = make(tmp_path / "a", steps=7), make(tmp_path / "b", steps=7)
    ours.fit(lightning_wse.DataLoader(generate))
    theirs.fit(loader(3))
    assert logged(ours) == logged(theirs)


def test_accumulation_can_change_between_fits(tmp_path):
    trainer = make(tmp_path, steps=2, callbacks=[batches := Batches()])
    trainer.loop.grad_accum_steps = 2
    trainer.fit(loader())
    assert (trainer.global_step, len(batches.seen)) == (2, 4)


def test_what_cannot_work_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="Checkpoint\\(steps"):
        make(tmp_path, callbacks=[ModelCheckpoint()])
    with pytest.raises(ValueError, match="needs a metric"):
        make(tmp_path, schedulers=torch.optim.lr_scheduler.ReduceLROnPlateau)
    with pytest.raises(TypeError, match="no setting 'memory'"):
        lightning_wse.backend("CSX", memory="disk")
