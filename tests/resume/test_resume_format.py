"""The checkpoint's `wse_resume` entry, and checkpoints that lack it. The fixture is never regenerated."""

from pathlib import Path

import pytest
import torch
from resumable import Busy, Job, Saver, resume_quietly, run, shuffled

# Saved by `run(job, accumulate_grad_batches=2)` in `on_train_batch_end` of the third batch.
FIXTURE = Path(__file__).parents[1] / "formats" / "v1" / "resume.ckpt"


def job():
    return Busy(lambda: shuffled(augment=True, num_workers=1))


def rows(module):
    return [row for event in module.events if isinstance(event[0], int) for row in event[2]]


def test_a_version_1_entry_continues_its_run():
    unbroken = run(job, "plain", accumulate_grad_batches=2)
    resumed = resume_quietly(job, FIXTURE, accumulate_grad_batches=2)
    assert rows(resumed) == rows(unbroken)[6:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=1e-4, atol=2e-5)


def test_an_entry_from_a_later_release_is_refused(tmp_path):
    checkpoint = torch.load(FIXTURE, weights_only=True)
    checkpoint["wse_resume"]["version"] = 2
    torch.save(checkpoint, tmp_path / "later.ckpt")
    with pytest.raises(ValueError, match=r"later\.ckpt has format version 2, and this release reads version 1"):
        run(job, resume=tmp_path / "later.ckpt")


def test_plain_lightning_reads_ours_as_its_own_and_we_read_its(tmp_path):
    saved = {}
    for path in ("plain", "host"):
        saver = Saver(tmp_path / path, "on_train_batch_end")
        run(Job, path, callbacks=[saver], max_epochs=1)
        saved[path] = saver.saved[2][0]
    ours, theirs = (torch.load(saved[path], weights_only=True) for path in ("host", "plain"))
    assert ours.keys() - theirs.keys() == {"wse_resume"}
    assert ours["loops"] == theirs["loops"]
    expected = run(Job, "plain", resume=saved["plain"]).events
    assert run(Job, "plain", resume=saved["host"]).events == expected
    with pytest.warns(UserWarning, match="not exact: it holds no random state.*from the start of the loader") as caught:
        assert run(Job, resume=saved["plain"]).events == expected
    assert not any("not resumable" in str(each.message) for each in caught)


def test_a_checkpoint_of_only_the_weights_has_no_entry(tmp_path):
    run(Job, max_steps=1).trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    assert "wse_resume" not in torch.load(tmp_path / "weights.ckpt", weights_only=True)
