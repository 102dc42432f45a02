"""Any model trains to the weights of the plain run."""

import functools

import pytest
import torch
from harness import PATHS, Task, assert_same, stats, train
from zoo import MODELS


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)


def run(path, model, **options):
    if model == "sparse-gradients":  # torch can neither clip these nor give them to AdamW.
        return train(path, lambda: Task(MODELS[model], sgd), accumulate_grad_batches=2, **options)
    return train(path, lambda: Task(MODELS[model]), accumulate_grad_batches=2, gradient_clip_val=0.1, **options)


@functools.cache
def plain(model):
    return run("plain", model)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model", MODELS)
def test_weights_are_identical_to_the_plain_run(model, path):
    streamed = run(path, model, guarded=path.startswith("copy"))
    assert_same(streamed, plain(model))
    assert (stats(streamed)["streamed_in_bytes"] > 0) == (path != "host")


@pytest.mark.parametrize("path", ["disk", "copy"])
@pytest.mark.parametrize("model", ["llama", "recurrent", "entangled", "odd-layouts"])
def test_a_model_built_beforehand_is_moved_in(model, path):
    assert_same(run(path, model, born=False, guarded=path == "copy"), plain(model))


@pytest.mark.filterwarnings("ignore:A tensor of shape")
@pytest.mark.parametrize("transfer", ["auto", "copy"])
@pytest.mark.parametrize(
    "model", ["llama", "entangled", "experts", "inner-step", "jacobian", "self-editing", "odd-layouts"]
)
@pytest.mark.slow_after_first
def test_a_budget_smaller_than_every_weight_needs_no_tuning(model, transfer):
    streamed = run({"memoryx": "disk", "device_budget": "16KiB", "transfer": transfer}, model)
    assert_same(streamed, plain(model), exact=transfer == "auto")


def test_the_guard_catches_compute_on_a_weight_that_was_not_sent():
    with pytest.raises(AssertionError, match="was not sent"):
        run("host", "mlp", guarded=True)
