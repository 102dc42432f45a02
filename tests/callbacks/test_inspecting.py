import json

import numpy as np
import pytest
import torch
from harness import EvaluatedTask, Task, assert_same, batches, make_trainer, train
from lightning.pytorch.plugins import MixedPrecision
from probing import Memory, Stack, logged, norm, stack_task
from ranks import on_ranks, rank, rank_trainer
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_wse import callbacks as C

MODULES = ["embedding", "layers.0.0", "layers.0.1", "layers.0", "layers.1.0", "layers.1.1", "layers.1", "lm_head"]
NAMES = [name + suffix for name in (*(f"model.{each}" for each in MODULES), "model") for suffix in ("", ".grad")]


def first_batch():
    """The first layer's output and its gradient."""
    torch.manual_seed(0)
    model, tokens = Stack(), next(iter(batches(3)))
    output = model.layers[0](model.embedding(tokens))
    loss = nn.functional.cross_entropy(
        model.lm_head(model.layers[1](output)).flatten(0, 1), tokens.roll(1, 1).flatten()
    )
    return {"model.layers.0": output.detach(), "model.layers.0.grad": torch.autograd.grad(loss, output)[0]}


class Failing(EvaluatedTask):
    def __init__(self, spoil, training=True):
        super().__init__(Stack)
        self.spoil, self.in_training = spoil, training

    def training_step(self, tokens):
        return self.spoil(self(tokens)) if self.in_training and self.global_step else self(tokens)

    def validation_step(self, tokens):
        return self.spoil(self(tokens))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss: loss * torch.nan, "NaN"),
        (lambda loss: -loss / 0, "infinite"),
        (lambda loss: loss.repeat(2), "scalar"),
    ],
)
def test_a_bad_loss_stops_the_run_before_it_reaches_the_weights(spoil, message, training):
    module = Failing(lambda loss: {"loss": spoil(loss)}, training)
    with pytest.raises(ValueError, match=f"{'step 2' if training else 'validation batch 0'} .*{message}"):
        make_trainer("host", callbacks=[C.CheckLoss()], num_sanity_val_steps=0).fit(module, batches(2), batches(1))
    assert all(each.isfinite().all() for each in module.parameters())


def everything():
    listeners = [C.SummaryTensorListener("seen", "*layers.0"), C.NormTensorListener("size", ["*layers.0", "*s.0.grad"])]
    files = [C.DumpAvailableTensorNames(), C.DumpActivations(), C.OpProfiler(2, 2)]
    return [C.CheckLoss(), C.ComputeNorm(), C.LogInputSummaries(), C.CountParams(), *listeners, *files]


def assert_everything(memory, folder, names=NAMES):
    tensors, tags = first_batch(), memory.steps[1]
    torch.testing.assert_close(tags["seen/model.layers.0"], tensors["model.layers.0"])
    for name, tensor in tensors.items():
        torch.testing.assert_close(tags[f"size/{name}"], norm([tensor]))
    torch.testing.assert_close(tags["size/__all__"], norm(tensors.values()))
    assert torch.equal(tags["input"], next(iter(batches(3))))
    assert "| Total | 29,003 | 28,903 | 100.0% |" in memory.steps[0]["parameter_counts"]
    assert next(folder.rglob("available_tensor_names.txt")).read_text().split() == names
    with np.load(folder / "act_dumps/act_dumps.npz", allow_pickle=False) as dump:
        assert set(dump) == {f"step_{step}/batch_0/{name}" for step in (1, 2, 3) for name in names}
        for name, tensor in tensors.items():
            torch.testing.assert_close(torch.from_numpy(dump[f"step_1/batch_0/{name}"]), tensor)
    events = json.loads(next(folder.rglob("chrome_trace.json")).read_text())["traceEvents"]
    assert sum(event["name"] == "NllLossBackward0" for event in events) == 1


@pytest.mark.parametrize("path", ["plain", "disk", "copy"])
def test_all_together_report_the_truth_and_change_nothing(path, tmp_path):
    module, memory = logged(path, everything(), default_root_dir=tmp_path)
    assert_everything(memory, tmp_path)
    assert_same(module, train("plain", stack_task, data=batches(3)))
    assert not any(each._forward_hooks for each in module.modules())


class Manual(Task):
    def __init__(self):
        super().__init__(Stack)
        self.automatic_optimization = False

    def training_step(self, tokens):
        self.optimizers().zero_grad()
        self.manual_backward(self(tokens))
        self.optimizers().step()


def test_manual_optimization(tmp_path):
    _, memory = logged("disk", everything(), Manual, default_root_dir=tmp_path)
    assert_everything(memory, tmp_path)
    assert len(memory.having("model_wise_grad_norm")) == 3


def _on_two_ranks(folder):
    options = {"default_root_dir": folder / str(rank()), "logger": Memory(), "log_every_n_steps": 1}
    rank_trainer("disk", callbacks=everything(), **options).fit(stack_task(), batches(4))


@pytest.mark.slow
def test_only_rank_zero_writes(tmp_path):
    on_ranks(_on_two_ranks, tmp_path)
    assert len([path for path in (tmp_path / "0").rglob("*") if path.is_file()]) == 3
    assert not (tmp_path / "1").exists()


def test_gradients_are_those_of_the_batch_whatever_scales_the_loss(tmp_path):
    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 512.0))
    logged("plain", [C.DumpActivations(tmp_path)], accumulate_grad_batches=3, plugins=[scaling])
    with np.load(tmp_path / "act_dumps.npz") as dump:
        assert {key.rpartition("/")[0] for key in dump} == {f"step_1/batch_{index}" for index in range(3)}
        found = torch.from_numpy(dump["step_1/batch_0/model.layers.0.grad"])
    torch.testing.assert_close(found, first_batch()["model.layers.0.grad"], rtol=0.05, atol=2e-3)


def test_dumps_are_split_survive_a_failure_and_overwrite_nothing(tmp_path):
    logged("plain", [C.DumpActivations(tmp_path, buffer_steps=2)], precision="bf16-true")
    with pytest.raises(ValueError, match="NaN"):
        logged("plain", [C.DumpActivations(tmp_path), C.CheckLoss()], lambda: Failing(lambda loss: loss * torch.nan))
    found = {}
    for path in tmp_path.iterdir():
        with np.load(path) as dump:
            found[path.stem] = sorted({key[5] for key in dump})
    assert found == {"act_dumps": ["1", "2"], "act_dumps_1": ["3"], "act_dumps_2": ["1", "2"]}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.twice = nn.Embedding(100, 4), nn.LSTM(4, 4), nn.Linear(4, 4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, tokens):
        hidden = checkpoint(self.twice, self.lstm(self.table(tokens))[0], use_reentrant=False)
        return self.relu(self.twice(hidden)).mean()


def test_names_of_several_outputs_and_of_repeated_calls():
    _, memory = logged("plain", [C.SummaryTensorListener("x", ["*lstm*", "*twice*"])], lambda: Task(Awkward), count=1)
    tags = {tag.removeprefix("x/model."): each for tag, each in memory.having("x/")[1].items()}
    assert [tag for tag in tags if "grad" not in tag] == ["lstm", "lstm:1.0", "lstm:1.1", "twice", "twice@2"]
    assert tags["twice@2"].min() < 0


def test_listeners_and_inputs_are_logged_on_log_steps_and_in_validation():
    memory = Memory()
    data = [{"tokens": tokens, "more": [tokens + 1, "text"]} for tokens in batches(4)]

    class Keyed(EvaluatedTask):
        def forward(self, batch):
            return super().forward(batch["tokens"])

    callbacks = [C.NormTensorListener("size", ["*head", "*head.grad"]), C.LogInputSummaries()]
    trainer = make_trainer("plain", callbacks=callbacks, logger=memory, log_every_n_steps=2, num_sanity_val_steps=0)
    trainer.fit(Keyed(Stack), iter(data), iter(data[:2]))
    assert list(memory.having("size/")) == list(memory.having("input.")) == [2, 4]
    assert list(memory.having("input.")[2]) == ["input.tokens", "input.more.0"]
    assert {"validate_0/size/model.lm_head", "validate_0/input.tokens"} <= memory.steps[4].keys()


def test_a_glob_that_matches_nothing_is_an_error_before_the_first_update():
    trainer = make_trainer("plain", callbacks=[C.NormTensorListener("size", ["*head", "model.lm_haed"])])
    with pytest.raises(ValueError, match=r"'model\.lm_haed'.*nearest names are \['model\.lm_head'"):
        trainer.fit(stack_task(), batches())
    assert trainer.global_step == 0


def test_patterns_merge_rows_of_the_parameter_table():
    _, memory = logged("plain", [C.CountParams([(r"layers\.\d+\..*", "layers.*")])], count=1)
    assert "| `model.layers.*` | 18,624 | 18,624 | 64.2% |" in memory.steps[0]["parameter_counts"].splitlines()


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (C.CountParams, [[("(", "")]], "search_and_replace"),
        (C.CountParams, [["ab"]], "search_and_replace"),
        (C.DumpActivations, [None, 0], "buffer_steps"),
        (C.OpProfiler, [5, 2], "end_step"),
        (C.OpProfiler, [-2], "start_step"),
        (C.NormTensorListener, ["", "*"], "listener_name"),
        (C.SummaryTensorListener, ["name", []], "tensor_names"),
    ],
)
def test_bad_arguments(kind, arguments, name):
    with pytest.raises(ValueError, match=name):
        kind(*arguments)
