"""What only a GPU can show: streams, events, pinned buffers, and real device memory."""

import pytest
import torch
from harness import MIB, EvaluatedTask, Task, batches, make_trainer, stats, train
from zoo import MLP, MODELS

pytestmark = pytest.mark.cuda

# torch cannot clip sparse gradients, and a lazy layer draws its first values from another generator on a GPU.
ON_A_GPU = sorted(MODELS.keys() - {"sparse-gradients", "lazy"})


def sgd(module):
    # Adam would magnify the rounding differences between its CPU and CUDA kernels wherever a gradient is near zero.
    return torch.optim.SGD(module.parameters(), lr=0.02, momentum=0.9)


def run(path, model, **options):
    options = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, **options}
    return train(path, lambda: Task(model, sgd), born=path != "plain", accelerator="cuda", **options)


def assert_close(streamed, plain, rtol=1e-4, atol=2e-5):
    torch.testing.assert_close(streamed.state_dict(), plain.state_dict(), rtol=rtol, atol=atol)


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("model", ON_A_GPU)
def test_weights_match_resident_training(model, tier):
    assert_close(run({"memoryx": tier, "device_budget": "256KiB"}, MODELS[model]), run("plain", MODELS[model]))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_matches_resident_training(precision):
    streamed, plain = (run(path, MODELS["llama"], precision=precision) for path in ("copy", "plain"))
    assert_close(streamed, plain, rtol=1e-2, atol=1e-3)


def test_device_memory_stays_near_the_budget():
    run("copy", MLP)  # Lets cuBLAS take its workspaces.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    streamed = run({"device_budget": "64MiB"}, lambda: MLP(1024, 100))
    assert torch.cuda.max_memory_allocated() - before < 96 * MIB
    assert stats(streamed)["peak_resident_bytes"] <= 64 * MIB
    assert_close(streamed, run("plain", lambda: MLP(1024, 100)))


def test_evaluation_matches_resident_evaluation():
    module = EvaluatedTask(MODELS["llama"])
    streamed, plain = (make_trainer(path, accelerator="cuda").predict(module, batches()) for path in ("copy", "plain"))
    torch.testing.assert_close(streamed, plain)
