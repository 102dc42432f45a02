"""A checkpoint that cannot be used is named, and the model is left as it was."""

import copy
import io
import os
import re
import zipfile

import lightning as L
import pytest
import torch
from harness import Task, batches, make_trainer, train
from zoo import MLP, Lazy


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "good.ckpt"
    train("plain").trainer.save_checkpoint(path)
    return path


def assert_refused(path, problem, module=None):
    module = module or Task()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=f"(?s){re.escape(str(path))}.*{problem}"):
        make_trainer("host", max_epochs=2).fit(module, batches(), ckpt_path=path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def edited(good, path, **changes):
    torch.save(torch.load(good) | changes, path)
    return path


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.ckpt", data)
    return buffer.getvalue()


def flipped(data, position, bits=1):
    return data[:position] + bytes([data[position] ^ bits]) + data[position + 1 :]


DAMAGE = {
    "empty": (lambda data: b"", "is empty"),
    "half": (lambda data: data[: len(data) // 2], "cut short"),
    "all but a byte": (lambda data: data[:-1], "cut short"),
    "a bit of the settings": (lambda data: flipped(data, 200), "damaged"),
    "a bit of a weight": (lambda data: flipped(data, len(data) // 6), "damaged"),
    "a bit of the optimizer's state": (lambda data: flipped(data, len(data) * 2 // 3), "damaged"),
    "copied as text": (lambda data: data.replace(b"\n", b"\r\n"), "damaged"),
    "a block of zeros": (lambda data: data[:8192] + bytes(4096) + data[12288:], "damaged"),
    "text": (lambda data: b"<html>Not found</html>", "<html>.*not a checkpoint"),
    "packed": (zipped, "unpack it"),
    "bare weights": (lambda data: saved(Task().state_dict()), "not a Lightning checkpoint"),
    "another trainer's": (lambda data: saved({"state_dict": Task().state_dict()}), "not a Lightning checkpoint"),
    "a tensor": (lambda data: saved(torch.ones(3)), "not a Lightning checkpoint"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_named_and_nothing_is_loaded(kind, good, tmp_path):
    damage, problem = DAMAGE[kind]
    (tmp_path / "bad.ckpt").write_bytes(damage(good.read_bytes()))
    assert_refused(tmp_path / "bad.ckpt", problem)


def test_a_folder_is_refused(tmp_path):
    assert_refused(tmp_path, "is a folder")


def test_no_flipped_byte_changes_what_is_loaded(tmp_path):
    """Some bytes of an archive, such as padding and dates, are never read."""
    content = {"pytorch-lightning_version": L.__version__, "state_dict": {"a": torch.rand(5), "b": torch.rand(5)}}
    data, strategy, path = saved(content), make_trainer("host").strategy, tmp_path / "a.ckpt"
    refusals = []
    # Of the padding, which is made of this letter, a few bytes stand for all.
    positions = [position for position, byte in enumerate(data) if byte != ord("Z") or position % 16 == 0]
    for position in positions:
        path.unlink(missing_ok=True)  # Truncating it instead would wait for the disk.
        path.write_bytes(flipped(data, position, 0xFF))
        try:
            loaded = strategy.checkpoint_io.load_checkpoint(path)
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert saved(loaded) == data, position
    assert len(refusals) > len(positions) // 3
    assert all(str(path) in message for message in refusals)


def test_scenario_03_an_incompatible_version_is_refused_with_both_versions(good, tmp_path):
    later = edited(good, tmp_path / "a.ckpt", **{"pytorch-lightning_version": "3.1.0"})
    assert_refused(later, rf"Lightning 3\.1\.0, and this is Lightning {L.__version__}")
    later = edited(good, tmp_path / "b.ckpt", wse_frozen={"version": 2})
    assert_refused(later, "format version 2, and this release reads version 1")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_objects_are_unpickled_only_on_request(good, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path = edited(good, tmp_path / "a.ckpt", extra=Trap(tmp_path / "ran"))
    assert_refused(path, "mkdir.*weights_only=False")
    assert not (tmp_path / "ran").exists()
    make_trainer("host").fit(Task(), batches(), ckpt_path=path, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (lambda: MLP(hidden=7), "size mismatch for model.0.weight"),
        (lambda: MLP().append(torch.nn.Linear(2, 2)), "Missing key.*model.12.weight"),
        (lambda: MLP(depth=2), "Unexpected key.*model.10.weight"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(model, problem, good):
    assert_refused(good, problem, Task(model))


def test_a_wrong_shape_changes_nothing_under_loose_loading_either(good):
    module = Task(lambda: MLP(hidden=7))
    module.strict_loading = False
    assert_refused(good, "size mismatch", module)


def test_a_models_own_hooks_may_still_make_the_weights_fit(good, tmp_path):
    def rename(module, weights, *_):
        for key in list(weights):
            weights[key.removeprefix("old.")] = weights.pop(key)

    weights = torch.load(good)["state_dict"]
    path = edited(good, tmp_path / "a.ckpt", state_dict={f"old.{key}": value for key, value in weights.items()})
    module = Task()
    module.register_load_state_dict_pre_hook(rename)
    make_trainer("disk").fit(module, batches(), ckpt_path=path)
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)


def test_lazy_weights_take_their_shapes_from_the_checkpoint(tmp_path):
    first = train("plain", lambda: Task(Lazy))
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    make_trainer("disk").fit(module := Task(Lazy), batches(), ckpt_path=tmp_path / "a.ckpt")
    torch.testing.assert_close(module.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_another_optimizers_state_is_named(good):
    module = Task(optimizer=lambda module: torch.optim.AdamW(module.model[0].parameters()))
    with pytest.raises(ValueError, match=r"good\.ckpt.*optimizer state does not fit this AdamW"):
        make_trainer("host", max_epochs=2).fit(module, batches(), ckpt_path=good)
