import contextlib
import enum
import os
import pickle
import pickletools
import resource
import signal
from collections import OrderedDict
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_wse.formats import PickledObject, _mdl_spec, _pickled, load_mdl, save_mdl
from lightning_wse.plugin._checkpoint_mdl import reading, write
from lightning_wse.streaming._store import Store

W = torch.tensor([[1, -2.5, 0.15625], [384, 0, -0.0078125]])
VALUE_TYPES = {
    "tensors": OrderedDict(
        {
            "f32": W,
            "bf16": W.bfloat16(),
            "f16": W.half(),
            "i64": torch.arange(4),
            "mask": W > 0,
            "scalar": torch.tensor(0.5),
            "a.b/c d": torch.ones(2),
            "ramp": (torch.arange(150 * 70) % 7).reshape(150, 70).float(),
            "full": torch.full((2, 2), 3.0),
        }
    ),
    "array": np.arange(3, dtype=np.int32),
    "plain": {"i": 7, "f": 0.25, "b": True, "s": "héllo", "n": None},
    "by_int": {0: "x", 5: "y"},
    "pair": (1, 2),
    "items": [1, [2, 3]],
    "empty_list": [],
    "empty_dict": {},
    "tags": {"decay"},
}


def exact(value):
    """Equal only for values of the same types, order and bits."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
        return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, (dict, list, tuple)):
        return type(value), [exact(item) for item in (value.items() if isinstance(value, dict) else value)]
    return type(value), repr(value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.mdl"


def as_cerebras_wrote(path, state):
    """An open file without our own attributes, for a test to change."""
    save_mdl(state, path)
    file = h5py.File(path, "r+")
    del file.attrs["lightning_wse_format"], file.attrs["lightning_wse_checksums"]
    return file


def test_reads_what_the_real_saver_wrote(shared):
    assert exact(load_mdl(shared / "golden/checkpoint_format/value_types.mdl")) == exact(VALUE_TYPES)


@pytest.mark.parametrize("name", ["checkpoint_format/value_types.mdl", "runs/llama/checkpoint_20.mdl"])
def test_writes_what_the_real_saver_wrote(shared, path, name):
    def plain(value):
        if isinstance(value, _pickled.Call):
            return value.function, value.arguments, plain(value.state)
        if isinstance(value, dict):
            return [(key, plain(item)) for key, item in value.items()]
        return [plain(item) for item in value] if isinstance(value, list) else value

    save_mdl(load_mdl(shared / "golden" / name), path)
    with h5py.File(path) as ours, h5py.File(shared / "golden" / name) as real:
        specs = [plain(_pickled.parse(bytes.fromhex(file.attrs["__spec__"]))) for file in (ours, real)]
        assert specs[0] == specs[1]
        assert all(ours.attrs[key] == real.attrs[key] for key in ("__version__", "__cstorch_version__"))
        assert set(ours) == set(real)
        for key in set(real) - {"tensors.full"}:
            assert dict(ours[key].attrs) == dict(real[key].attrs)
            assert exact(ours[key][()]) == exact(real[key][()])


def test_the_spec_is_a_sound_pickle(path):
    save_mdl({**VALUE_TYPES, "many": {f"key{n}": {f"key{n}": []} for n in range(300)}}, path)
    with h5py.File(path) as file, open(os.devnull, "w") as nowhere:
        pickletools.dis(bytes.fromhex(file.attrs["__spec__"]), nowhere)  # It checks the stack and the memo.
    assert load_mdl(path)["many"]["key299"] == {"key299": []}


def test_every_dtype_and_layout_round_trips(path):
    names = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64"
    dtypes = [getattr(torch, name) for name in f"{names} complex128 float8_e4m3fn float8_e5m2".split()]
    large = torch.rand(1100, 1000)
    state = {
        "small": [(W.abs() % 7).to(dtype) for dtype in dtypes],
        "mapped": [(large[:20] * 2).to(dtype) for dtype in dtypes],
        "layouts": [large.T, large[None, None], W[:, 1], W[:0], torch.ones(1).expand(9000), torch.nn.Parameter(W)],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "arrays": [np.arange(6).reshape(2, 3).T.astype(kind) for kind in ("?", ">i4", "f2", "c8", "U3", "S2", "M8[s]")],
        "odd": [np.array(2.5), np.zeros((0, 3)), np.float32(0.1), np.bool_(True), 2**100, -(2**63), "a\0\ud800", b""],
    }
    save_mdl(state, path)
    assert exact(load_mdl(path)) == exact(state)


KEYS = st.text("ab/%é \0", min_size=1, max_size=3) | st.integers()
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
TREES = st.recursive(LEAVES, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(KEYS, x), max_leaves=8)


@settings(max_examples=25)
@given(st.dictionaries(KEYS, TREES, max_size=3))
def test_any_nesting_round_trips(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "nested.mdl"
    save_mdl(state, path)
    assert exact(load_mdl(path)) == exact(state)


def test_subclasses_are_saved_as_their_values(path):
    stage = enum.Enum("Stage", {"FIT": "fit"}, type=str)
    save_mdl({stage.FIT: stage.FIT, "size": torch.Size([2, 3])}, path)
    assert exact(load_mdl(path)) == exact({"fit": "fit", "size": (2, 3)})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": [1, {"b": object()}]}, "'a.1.b' is a Python object"),
        ({"a": np.array([None])}, "'a' is a Python array of object"),
        ({"a": {(1, 2): 3}}, "'a' has a key of type tuple"),
        ({"a": W.to_sparse()}, "'a' is sparse"),
        ({"a": W.to("meta")}, "'a' has no values"),
        ({"a.b": 1, "a": {"b": 2}}, "'a.b' is taken"),
        ([1], "must be a dictionary"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_writing(path, state, message):
    with pytest.raises(ValueError, match=message):
        save_mdl(state, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("state", [{"w": torch.ones(50_000)}, {"n": list(range(300))}])
def test_a_failed_save_leaves_the_earlier_file(path, state):
    save_mdl({"a": 1}, path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"x\.mdl.*ulimit -f"):
            write(state, path, None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert load_mdl(path) == {"a": 1}
    assert list(path.parent.iterdir()) == [path]


def test_only_the_entries_asked_for_are_read(path):
    with as_cerebras_wrote(path, {"model": {"w": W}, "global_step": 3}) as file:
        del file["model.w"]
    assert load_mdl(path, entries=["global_step", "absent"]) == {"global_step": 3}
    with pytest.raises(ValueError, match=r"'model\.w' is missing"):
        load_mdl(path)


def test_a_changed_byte_is_noticed_or_harmless(path):
    state = {"w": torch.rand(4100), "step": 7, "name": "gpt", "half": W.bfloat16(), "raw": b"abc"}
    save_mdl(state, path)
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 97):
        path.unlink()
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            assert exact(load_mdl(path)) == exact(state)
        except ValueError as error:
            refused += str(path) in str(error)
    assert refused > 4100 * 4 // 97


def test_a_broken_table_of_strings_does_not_hang(path):
    save_mdl({"name": "gpt"}, path)
    whole = bytearray(path.read_bytes())
    start = whole.index(b"GCOL") + 16
    whole[start : start + 16] = bytes(16)
    path.write_bytes(whole)
    with pytest.raises(ValueError, match="damaged"):
        load_mdl(path)


def test_foreign_short_and_newer_files_are_refused(path):
    def refused(message):
        with pytest.raises(ValueError, match=rf"x\.mdl.*{message}"):
            load_mdl(path)

    save_mdl(VALUE_TYPES, path)
    with h5py.File(path, "r+") as file:
        file.attrs["lightning_wse_format"] = 2
    refused("format 2")
    os.truncate(path, path.stat().st_size - 1)
    refused("cut short")
    os.truncate(path, 0)
    refused("empty")
    torch.save({}, path)
    refused("not a .mdl")
    h5py.File(path, "w").close()
    refused("__spec__")


@pytest.mark.parametrize("way", ["link", "storage", "virtual", "filepath"])
def test_no_other_file_is_opened(path, way):
    other = str(path.with_name("other.mdl"))
    save_mdl({"w": W}, other)
    with as_cerebras_wrote(path, {"w": W}) as file:
        del file["w"]
        if way == "link":
            file["w"] = h5py.ExternalLink(other, "w")
        elif way == "storage":
            file.create_dataset("w", (2,), "f4", external=other).attrs["__H5_TYPE__"] = "TorchTensorH5Type"
        elif way == "virtual":
            layout = h5py.VirtualLayout((2, 3), "f4")
            layout[:] = h5py.VirtualSource(other, "w", (2, 3))
            file.create_virtual_dataset("w", layout).attrs["__H5_TYPE__"] = "TorchTensorH5Type"
        else:
            file.create_dataset("w", dtype="f4").attrs.update(__H5_TYPE__="DeferredH5Tensor", key="w", filepath=other)
    with pytest.raises(ValueError, match="never followed"):
        load_mdl(path)


def test_pickled_objects_are_never_run(path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    repeated = []
    for _ in range(60):
        repeated = [repeated, repeated]
    objects = {"code": Folder(), "repeated": repeated, "data": {"tags": [frozenset({1}), b"x", (2.5, None)]}}
    with as_cerebras_wrote(path, dict.fromkeys(objects)) as file:
        for key, value in objects.items():
            file[key].attrs.update(__H5_TYPE__="ObjectH5Type", object_value=pickle.dumps(value, 4).hex())
    assert load_mdl(path) == {**objects, "code": PickledObject("code"), "repeated": PickledObject("repeated")}
    with h5py.File(path, "r+") as file:
        file.attrs["__spec__"] = pickle.dumps(Folder()).hex()
    with pytest.raises(ValueError, match="__spec__"):
        load_mdl(path)
    assert not path.with_name("ran").exists()


@settings(max_examples=150)
@given(st.data())
def test_a_changed_spec_is_a_tree_or_a_value_error(data):
    spec = bytearray(_mdl_spec.encode(_mdl_spec.flatten(VALUE_TYPES, {})))
    spec[data.draw(st.integers(0, len(spec) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ValueError):
        assert isinstance(_mdl_spec.decode(bytes(spec)), _mdl_spec.Node)


def test_compressed_constant_and_linked_tensors_can_be_edited(path):
    weight = torch.rand(1200, 1000)
    with as_cerebras_wrote(path, {"mapped": weight, "packed": None, "full": None, "link": None}) as file:
        del file["packed"]
        packed = file.create_dataset("packed", data=weight.numpy(), chunks=(70, 300), compression=32004)
        packed.attrs["__H5_TYPE__"] = "TorchTensorH5Type"
        file["full"].attrs.update(__H5_TYPE__="DeferredFullTensor", shape=[99, 101], fill_value=3.0, is_bfloat16=True)
        file["link"].attrs.update(__H5_TYPE__="DeferredH5Tensor", key="packed", link_to_self=True)
    expected = {"mapped": weight, "packed": weight, "full": torch.full((99, 101), 3.0).bfloat16(), "link": weight}
    state = load_mdl(path)
    assert exact(state) == exact(expected)
    assert all(torch.equal(tensor.add_(1), expected[key] + 1) for key, tensor in state.items())
    assert exact(load_mdl(path)) == exact(expected)


@pytest.mark.parametrize("on_disk", [False, True])
def test_tensors_kept_from_reading_outlive_the_file(path, on_disk):
    store = Store(path.parent) if on_disk else None
    if on_disk:
        store.move_to_disk()
    weight = torch.rand(100, 100)
    write({"kept": weight, "dropped": weight}, path, store)
    with reading(path, store) as state:
        kept = state["kept"]
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(b"")
    assert torch.equal(kept, weight)
    assert not on_disk or store.holds(kept)


def test_remote_files(tmp_path):
    write(VALUE_TYPES, f"memory://{tmp_path}/x.mdl", None)
    with reading(f"memory://{tmp_path}/x.mdl", None) as state:
        assert exact(state) == exact(VALUE_TYPES)
