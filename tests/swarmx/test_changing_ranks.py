"""A checkpoint does not depend on the number of ranks that saved it."""

import pytest
import torch
from harness import Task, batches, stats
from ranks import copy_of, on_ranks, rank_trainer
from zoo import MLP


def scheduled(module):
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Observed(Task):
    def __init__(self):
        super().__init__(lambda: MLP(64, 8), scheduled)

    def state(self):
        optimizer = self.trainer.optimizers[0]
        moments = [copy_of(optimizer.state[parameter]) for parameter in self.parameters()]
        schedule = self.lr_schedulers().last_epoch, optimizer.param_groups[0]["lr"]
        return copy_of(self.state_dict()), moments, schedule, self.global_step

    def on_train_start(self):
        if self.trainer.ckpt_path:
            self.first, self.held = self.state(), stats(self)["memoryx_bytes"]


def save(path, file):
    torch.manual_seed(0)
    rank_trainer(path).fit(module := Observed(), batches(12))
    module.trainer.save_checkpoint(file)
    return module.state()


def resume(path, file):
    rank_trainer(path, max_epochs=2).fit(module := Observed(), batches(12), ckpt_path=file)
    return module.first, module.held, module.state()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("ranks", "path"), [(1, "host"), (3, "disk")])
def test_scenario_14_saved_on_two_ranks_and_resumed_on_one_and_on_three(ranks, path, tmp_path):
    saved = on_ranks(save, "disk", tmp_path / "a.ckpt")[0]
    torch.testing.assert_close(saved, on_ranks(save, "plain", tmp_path / "ddp.ckpt")[0], rtol=0, atol=0)
    firsts, held, lasts = zip(*on_ranks(resume, path, tmp_path / "a.ckpt", ranks=ranks), strict=True)
    torch.testing.assert_close(firsts, (saved,) * ranks, rtol=0, atol=0)
    torch.testing.assert_close(lasts, (lasts[0],) * ranks, rtol=0, atol=0)
    assert lasts[0][-1] == 6 + 12 // ranks
    assert sum(held) < 3.1 * sum(weight.nbytes for weight in saved[0].values())
