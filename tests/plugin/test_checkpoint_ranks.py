"""Several ranks share one download and one verification, and fail together."""

import fsspec
import torch
from harness import Task, batches
from ranks import copy_of, on_ranks, rank, rank_trainer
from zoo import MLP


def error_of(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except (OSError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def save_and_load(folder):
    trainer = rank_trainer({"memoryx": "disk", "exclude_frozen_parameters": True})
    torch.manual_seed(0)
    module = Task()
    module.model[0].requires_grad_(False)
    trainer.fit(module, batches(2))
    # This file system exists only inside the process that wrote to it, so rank 1 cannot download for itself.
    trainer.save_checkpoint("memory://a.ckpt")
    assert fsspec.filesystem("memory").exists("a.ckpt") == (rank() == 0)
    torch.manual_seed(rank())
    resumed = Task()
    resumed.model[0].requires_grad_(False)
    rank_trainer("host").fit(resumed, batches(2), ckpt_path="memory://a.ckpt")

    trainer.save_checkpoint(folder / "good.ckpt")
    if rank() == 0:
        (folder / "bad.ckpt").write_bytes((folder / "good.ckpt").read_bytes()[:-1])
    torch.manual_seed(0)
    uneven = Task(lambda: MLP(depth=3 + rank()))
    errors = [
        error_of(trainer.save_checkpoint, folder),
        error_of(trainer.strategy.load_checkpoint, folder / "absent.ckpt"),
        error_of(trainer.strategy.load_checkpoint, folder / "bad.ckpt"),
        error_of(rank_trainer("host").fit, uneven, batches(2), ckpt_path=folder / "good.ckpt"),
    ]
    return copy_of(module.state_dict()), copy_of(resumed.state_dict()), errors


def test_ranks_share_one_download_and_every_error(tmp_path):
    for trained, resumed, errors in on_ranks(save_and_load, tmp_path):
        torch.testing.assert_close(resumed, trained, rtol=0, atol=0)
        expected = ["Cannot save the checkpoint", "FileNotFoundError", "cut short", "does not fit the model"]
        assert [part in error for part, error in zip(expected, errors, strict=True)] == [True] * 4, errors
