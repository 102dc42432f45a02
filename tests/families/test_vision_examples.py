import gzip
import importlib
import struct
from pathlib import Path

import pytest
import torch
from harness import make_trainer, train
from torch.utils.data import DataLoader

SMALL = {
    "resnet": lambda script: script.ResNet(width=8, stages=(1, 1)),
    "mnist": lambda script: script.FullyConnected(width=32, depth=2),
}


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


def idx(values):
    return bytes([0, 0, 8, values.dim()]) + struct.pack(f">{values.dim()}I", *values.shape) + values.numpy().tobytes()


@pytest.fixture
def mnist(example, tmp_path):
    """Four files in the working folder, of which the training ones are gzipped."""
    images, labels = example("digits").generate(6, seed=0).tensors
    images, labels = (images[:, 0] * 255).byte(), labels.byte()
    for name, values in (("images-idx3-ubyte", images), ("labels-idx1-ubyte", labels)):
        (tmp_path / f"train-{name}.gz").write_bytes(gzip.compress(idx(values)))
        (tmp_path / f"t10k-{name}").write_bytes(idx(values[:4]))
    return images, labels


@pytest.mark.parametrize("name", SMALL)
def test_streamed_equals_plain_with_batch_statistics(example, name):
    data = DataLoader(example("digits").generate(24, seed=0), 8)
    plain, disk, copied = (
        train(path, lambda: SMALL[name](example(name)), data=data) for path in ("plain", "disk", "copy")
    )
    torch.testing.assert_close(disk.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(copied.state_dict(), plain.state_dict(), rtol=1e-4, atol=2e-5)
    if name == "resnet":
        assert disk.layers[0][1].num_batches_tracked == 3
        assert disk.layers[0][1].running_mean.any()


@pytest.mark.parametrize("name", SMALL)
def test_it_overfits(example, name):
    data = example("digits").generate(8, seed=0)
    batches = DataLoader([data.tensors] * 80, batch_size=None)
    model = train("plain", lambda: SMALL[name](example(name)), data=batches)
    assert make_trainer("plain").validate(model, DataLoader(data, 8), verbose=False) == [{"accuracy": 1.0}]


@pytest.mark.parametrize("name", ["mnist", pytest.param("resnet", marks=pytest.mark.slow)])
def test_the_script_streams_unless_told_not_to(example, mnist, name):
    streamed, plain = (example(name).main(["--data", ".", "--epochs", "2", *more]) for more in ([], ["--plain"]))
    assert [type(each.trainer.strategy).__name__ for each in (streamed, plain)] == [
        "WSEStrategy",
        "SingleDeviceStrategy",
    ]
    if not torch.cuda.is_available():
        torch.testing.assert_close(streamed.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_the_script_learns_generated_digits(example, name):
    accuracy = example(name).main([]).trainer.callback_metrics["accuracy"]
    print(f"accuracy {accuracy:.3f}")
    assert accuracy > 0.6


def test_idx_files_are_read_gzipped_or_not(example, mnist):
    for loader, count in zip(example("digits").loaders(".", 2), (6, 4), strict=True):
        torch.testing.assert_close(loader.dataset.tensors, (mnist[0][:count, None] / 255, mnist[1][:count].long()))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("t10k-images-idx3-ubyte", None, "has no t10k-images-idx3-ubyte"),
        ("t10k-images-idx3-ubyte", lambda data: data[:-1], "has 3135 values, and its header says (4, 28, 28)"),
        ("t10k-images-idx3-ubyte", lambda data: b"<html>Forbidden</html>", "is not an IDX file"),
        ("train-images-idx3-ubyte.gz", lambda data: data[:100], "ubyte.gz cannot be unpacked"),
        ("t10k-labels-idx1-ubyte", lambda data: data[:-1] + b"\x0c", "row 3 of t10k-labels is 12"),
        ("t10k-labels-idx1-ubyte", lambda data: idx(torch.zeros(3).byte()), "t10k has 3 labels"),
    ],
)
def test_a_bad_idx_file_is_named(example, mnist, capsys, file, change, message):
    Path(file).write_bytes(change(Path(file).read_bytes())) if change else Path(file).unlink()
    with pytest.raises(SystemExit):
        example("mnist").main(["--data", "."])
    assert message in capsys.readouterr().err
