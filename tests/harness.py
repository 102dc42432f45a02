"""Runs the same training under plain Lightning and under each way of streaming."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from zoo import LENGTH, MLP, VOCABULARY

from lightning_wse import WSEStrategy

MIB = 2**20
# The budgets are far below what the models need, so that everything really moves.
PATHS = {
    "host": {"memoryx": "host"},
    "disk": {"memoryx": "disk", "device_budget": "512KiB"},
    "copy": {"memoryx": "host", "device_budget": "256KiB", "transfer": "copy"},
    "copy-from-disk": {"memoryx": "disk", "device_budget": "256KiB", "transfer": "copy"},
}


class UnsentGuard(TorchDispatchMode):
    """Fails any operation that reads the values of a weight itself, as a GPU would."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if not func.is_view and func is not torch.ops.aten._has_compatible_shallow_copy_type.default:
                weights = {_address(weight) for weight in self.module.parameters()} - {0}
                if any(_address(value) in weights for value in tree_leaves((args, kwargs))):
                    raise AssertionError(f"{func} touched a weight that was not sent")
            return func(*args, **(kwargs or {}))


def _address(value):
    plain = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value) and not value.is_sparse
    return value.untyped_storage().data_ptr() if plain else 0


def adamw(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-3)


class Task(L.LightningModule):
    def __init__(self, model=MLP, optimizer=adamw):
        super().__init__()
        self.model = model()
        self.make_optimizer = optimizer
        self.guarded = False
        self.losses = []

    def guard(self):
        return UnsentGuard(self) if self.guarded else contextlib.nullcontext()

    def forward(self, tokens):
        with self.guard():
            return self.model(tokens)

    def training_step(self, tokens):
        loss = self(tokens)
        self.losses.append(loss.item())
        return loss

    def backward(self, loss, *args, **kwargs):
        with self.guard():
            loss.backward(*args, **kwargs)

    def configure_optimizers(self):
        return self.make_optimizer(self)


class EvaluatedTask(Task):
    def validation_step(self, tokens):
        self.log("loss", self(tokens))

    def test_step(self, tokens):
        self.log("loss", self(tokens))

    def predict_step(self, tokens):
        return self(tokens)


def batches(count=6, **options):
    tokens = torch.randint(VOCABULARY, (4 * count, LENGTH), generator=torch.Generator().manual_seed(1))
    return DataLoader(tokens, batch_size=4, **options)


def make_trainer(path, **options):
    """``path`` is "plain", a name in ``PATHS``, or the strategy's arguments."""
    strategy = "auto" if path == "plain" else WSEStrategy(**(PATHS[path] if isinstance(path, str) else path))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "enable_model_summary": False}
    return L.Trainer(**{"strategy": strategy, **quiet, **defaults, **options})


def train(path, build=Task, *, born=True, guarded=False, data=None, **options):
    """The module after a seeded fit. Its trainer is ``module.trainer``."""
    trainer = make_trainer(path, **options)
    torch.manual_seed(0)
    with trainer.init_module() if born else contextlib.nullcontext():
        module = build()
    module.guarded = guarded
    trainer.fit(module, data or batches())
    return module


def assert_same(streamed, plain, exact=True):
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 2e-5}
    torch.testing.assert_close(streamed.state_dict(), plain.state_dict(), check_stride=exact, **tolerance)
    torch.testing.assert_close(streamed.losses, plain.losses, **tolerance)


def stats(module):
    return module.trainer.accelerator.get_device_stats(module.trainer.strategy.root_device)


def scratch_mappings(folder, pid="self"):
    """The kernel's own account of the mapped files in ``folder``: (start, end, resident bytes) for each."""
    pattern = rf"^([0-9a-f]+)-([0-9a-f]+) .* {re.escape(str(folder))}/.*\n(?:.*\n)*?Rss: +(\d+) kB"
    found = re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text(), re.MULTILINE)
    return [(int(start, 16), int(end, 16), int(resident) * 1024) for start, end, resident in found]


def reopen_scratch(folder):
    """A descriptor for each scratch file in turn. They have no names."""
    for start, end, _ in scratch_mappings(folder):
        try:
            descriptor = os.open(f"/proc/self/map_files/{start:x}-{end:x}", os.O_RDWR)
        except PermissionError:
            pytest.skip("reopening a scratch file needs root")
        yield descriptor
        os.close(descriptor)


def resident_bytes(folder):
    return sum(resident for _, _, resident in scratch_mappings(folder))


def on_disk(tensors, folder):
    mappings = scratch_mappings(folder)
    return all(any(start <= tensor.data_ptr() < end for start, end, _ in mappings) for tensor in tensors)


@contextlib.contextmanager
def peak_growth():
    """Yields a list that afterwards holds how far this process's resident memory rose, by the kernel's count."""

    def read(name):
        return int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before, growth = read("VmRSS"), []
    yield growth
    growth.append(read("VmHWM") - before)


def python_command(source):
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(source)]


def run_python(source):
    """Run ``source`` in a fresh process, and return the JSON on its last line of output."""
    result = subprocess.run(python_command(source), capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])
