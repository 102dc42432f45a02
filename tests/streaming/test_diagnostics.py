"""What a run tells about where its time goes."""

import json
import time
import warnings

import lightning as L
import pytest
import torch
from harness import Task, assert_same, stats, train
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn
from zoo import VOCABULARY

from lightning_wse.streaming import _bottleneck, _libc

LAYERS = ["model.embedding", "model.blocks.0", "model.blocks.1", "model.head"]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 256)
        self.blocks = nn.ModuleList(nn.Linear(256, 256) for _ in range(2))
        self.head = nn.Linear(256, 256)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.head(x).square().mean()


def build():
    return Task(Stack)


@pytest.mark.parametrize("path", ["disk", "host", "copy", {}], ids=str)
def test_a_trace_shows_each_layers_work(path, tmp_path):
    with torch.profiler.profile() as profile:
        traced = train(path, build, max_steps=2)
    assert_same(traced, train("plain", build, max_steps=2), exact=path != "copy")
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    names = {each["name"] for each in events}
    for work in ("forward", "backward", "write-back", "update"):
        assert {f"[wse] {work}: {layer}" for layer in LAYERS} <= names
    reads = {name.removeprefix("[wse] read: ") for name in names if name.startswith("[wse] read: ")}
    assert reads >= set(LAYERS[1:]) if path in ("disk", "copy") else not reads

    def products_in(name):
        spans = [(each["ts"], each["ts"] + each["dur"]) for each in events if each["name"] == name]
        starts = [each["ts"] for each in events if each["name"] == "aten::mm"]
        return sum(start <= at <= end for start, end in spans for at in starts)

    if path == "host":
        assert [products_in(f"[wse] backward: {layer}") for layer in LAYERS] == [0, 4, 4, 4]


def test_lightnings_profiler_gets_the_spans(tmp_path):
    train("disk", build, profiler=PyTorchProfiler(tmp_path, "run"))
    [trace] = tmp_path.glob("*.json")
    assert "[wse] update: model.blocks.1" in trace.read_text()
    assert not nn.modules.module._global_forward_hooks


def test_a_model_that_is_left_to_torch_is_still_counted():
    class Size(L.Callback):
        def on_train_batch_end(self, _, module, *__):
            module.size = stats(module)["memoryx_bytes"]

    assert train({}, build, callbacks=Size()).size == train("host", build, callbacks=Size()).size


def test_clipping_that_changes_nothing_writes_nothing():
    loose, tight, none = (train("disk", build, gradient_clip_val=bound) for bound in (1e6, 1e-3, None))
    assert_same(loose, train("plain", build, gradient_clip_val=1e6))
    written = [stats(each)["streamed_out_bytes"] for each in (none, loose, tight)]
    assert written[1] - written[0] < (written[2] - written[0]) / 4


class Pause(L.Callback):
    def on_train_batch_start(self, *_):
        time.sleep(0.05)


def test_a_run_that_waits_for_its_disk_says_so_once(monkeypatch, tmp_path):
    options = {"memoryx": "disk", "device_budget": "512KiB", "memoryx_dir": tmp_path}
    monkeypatch.setattr(_bottleneck, "_WINDOW_SECONDS", 0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This run is limited")
        train(options | {"device_budget": "256MiB"}, build, callbacks=Pause())

    def slowly(address, size, advice, advise=_libc.advise):
        time.sleep(0.002 * (advice == _libc.Advice.POPULATE_READ))
        advise(address, size, advice)

    monkeypatch.setattr(_libc, "advise", slowly)  # No real disk is slow on demand.
    monkeypatch.setattr(_bottleneck, "_SHARE", 0.05)
    with pytest.warns(UserWarning, match=f"limited by I/O.*larger batch.*faster disk.*{tmp_path}.*RAM") as caught:
        train(options, build)
    assert sum("limited by I/O" in str(each.message) for each in caught) == 1
