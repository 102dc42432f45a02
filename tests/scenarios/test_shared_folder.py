"""Jobs on one machine often share a scratch folder."""

import os
import signal
import subprocess

import lightning as L
import pytest
from harness import PATHS, Task, assert_same, python_command, scratch_mappings, train
from zoo import MLP


@pytest.mark.slow
def test_two_jobs_that_share_a_folder_do_not_disturb_each_other(tmp_path):
    path = PATHS["disk"] | {"memoryx_dir": str(tmp_path)}
    # The other job takes a step for each line that it is sent, so the two interleave in a known order.
    source = f"""
        from harness import *
        class InTurn(L.Callback):
            def on_train_batch_end(self, trainer, module, *_):
                print(module.losses[-1], flush=True)
                input()
        train({path!r}, callbacks=InTurn())
    """
    theirs = []

    class InTurn(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index > 3:
                return
            theirs.append(float(other.stdout.readline()))
            assert scratch_mappings(tmp_path)
            assert scratch_mappings(tmp_path, other.pid)
            print(file=other.stdin, flush=True)
            if index == 3:
                other.kill()
                other.wait()

    with subprocess.Popen(python_command(source), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        try:
            ours = train(path, lambda: Task(lambda: MLP(depth=2)), callbacks=InTurn())
        finally:
            other.kill()
    assert other.returncode == -signal.SIGKILL
    assert_same(ours, train("plain", lambda: Task(lambda: MLP(depth=2))))
    assert theirs == pytest.approx(train("plain").losses[:4], rel=1e-5)
    assert not os.listdir(tmp_path)
