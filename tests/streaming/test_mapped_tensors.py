"""The hazards of tensors whose storage is a mapped file."""

import contextlib
import copy
import gc
import io
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import lightning as L
import psutil
import pytest
import torch
from harness import MIB, PATHS, EvaluatedTask, Task, assert_same, batches, make_trainer, on_disk, train
from torch import nn
from torch.utils.data import DataLoader
from zoo import MLP, Convolutions, Matrices, features

from lightning_wse.streaming._engine import Engine


@pytest.fixture
def disk(tmp_path):
    return PATHS["disk"] | {"memoryx_dir": tmp_path}


@pytest.fixture
def engine(tmp_path):
    engine = Engine(torch.device("cpu"), tier="disk", folder=tmp_path, budget=MIB)
    yield engine
    engine.stop()


def test_saving_or_copying_one_tensor_does_not_take_the_whole_mapping(disk):
    module = train(disk)
    bias = module.model[0].bias
    file = io.BytesIO()
    torch.save({"bias": bias, "half": module.model[0].weight[:1].half()}, file)
    assert len(file.getvalue()) < 4000
    assert len(pickle.dumps(bias)) < 2000
    for name, tensor in copy.deepcopy(module.state_dict()).items():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes, name


def test_each_tensor_counts_its_own_edits(disk):
    first, second = list(train(disk).parameters())[:2]
    before = second._version
    with torch.no_grad():
        first.add_(1)
    assert second._version == before


def test_thousands_of_tensors_take_no_descriptors(engine, tmp_path):
    before = psutil.Process().num_fds()
    with engine.building():
        weights = nn.ParameterList(torch.full((3,), float(index)) for index in range(2000))
    assert on_disk(weights, tmp_path)
    assert psutil.Process().num_fds() <= before + 4  # One for each segment.
    assert [weight[0].item() for weight in weights] == list(range(2000))


def test_a_view_outlives_its_model_and_trainer(disk):
    module = train(disk)
    view, array = module.model[0].weight.detach()[1], module.model[1].weight.detach().numpy()
    expected = view.clone(), array.copy()
    del module
    gc.collect()
    train(disk)
    assert torch.equal(view, expected[0])
    assert (array == expected[1]).all()


def test_a_numpy_view_of_a_weight_stays_valid_when_the_weight_moves_in(engine):
    layer = nn.Linear(600, 600)
    array = layer.weight.detach().numpy()
    expected = array.copy()
    engine.start(layer)
    assert (array == expected).all()


@pytest.mark.parametrize("path", PATHS)
def test_earlier_views_of_weights_in_a_mapped_checkpoint_follow_training(path, tmp_path):
    torch.save(Task().state_dict(), tmp_path / "weights.pt")
    module = Task()
    module.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    views = module.state_dict()
    make_trainer(path).fit(module, batches(2))
    torch.testing.assert_close(views, module.state_dict(), rtol=0, atol=0)
    assert not torch.equal(views["model.0.bias"], torch.load(tmp_path / "weights.pt")["model.0.bias"])


@pytest.mark.parametrize("path", PATHS)
def test_gradients_that_view_a_flat_buffer_stay_joined_to_it(path):
    class Flat(Task):
        def configure_optimizers(self):
            weights = list(self.parameters())
            flat = nn.utils.parameters_to_vector(weights).detach()
            flat.grad = torch.zeros_like(flat)
            nn.utils.vector_to_parameters(flat, weights)
            self.flat = flat
            return torch.optim.SGD([flat], lr=0.1)

        def on_train_start(self):
            for weight, gradient in zip(self.parameters(), self.flat.grad.chunk(2), strict=True):
                weight.grad = gradient.view_as(weight)

        def optimizer_zero_grad(self, epoch, index, optimizer):
            optimizer.zero_grad(set_to_none=False)

    streamed = train(path, lambda: Flat(Matrices))
    assert streamed.flat.grad.any()
    assert_same(streamed, train("plain", lambda: Flat(Matrices)))


def test_an_edit_through_numpy_reaches_the_next_use_of_a_weight():
    class Edited(Matrices):
        def forward(self, tokens):
            with torch.no_grad():
                super().forward(tokens)
            self.down.weight.detach().numpy()[:] *= 0.5
            return super().forward(tokens)

    assert_same(*(train(path, lambda: Task(Edited)) for path in ({"transfer": "copy"}, "plain")))


def test_an_edit_to_a_mapped_checkpoint_survives_adoption(engine, tmp_path):
    torch.save(torch.ones(MIB), tmp_path / "ones.pt")
    mapped = torch.load(tmp_path / "ones.pt", mmap=True).add_(1)
    with engine.building():
        weights = nn.ParameterList([mapped])
    assert torch.equal(weights[0], torch.full((MIB,), 2.0))
    assert torch.equal(mapped, torch.full((MIB,), 2.0))


def test_a_gradient_that_the_user_keeps_is_not_overwritten(disk):
    class Keeper(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.kept = [*getattr(module, "kept", []), module.model[0].weight.grad]

    streamed, plain = (train(path, callbacks=[Keeper()]) for path in (disk, "plain"))
    torch.testing.assert_close(streamed.kept, plain.kept, rtol=0, atol=0)


def _round_trip_through_double(model):
    model.double().float()


def _empty_and_reload(model):
    state = copy.deepcopy(model.state_dict())
    model.to_empty(device="cpu").load_state_dict(state)


def _replace_data(model):
    for weight in model.parameters():
        weight.data = weight.data * 0.9


def _through_a_vector(model):
    model.to(memory_format=torch.contiguous_format)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 0.9, model.parameters())


EXITS = {
    "dtype": _round_trip_through_double,
    "layout": lambda model: model.to(memory_format=torch.contiguous_format),
    "to_empty": _empty_and_reload,
    "data": _replace_data,
    "vector": _through_a_vector,
    "share_memory": nn.Module.share_memory,
    "pickler": lambda model: [pickle.loads(ForkingPickler.dumps(weight.data)) for weight in model.parameters()],
    "assign": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
}


@pytest.mark.parametrize("transfer", ["auto", "copy"])
@pytest.mark.parametrize("exit_name", EXITS)
def test_weights_that_user_code_moves_out_are_unharmed_and_taken_back(exit_name, transfer, disk, tmp_path):
    class Mover(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 2:
                EXITS[exit_name](module.model)

    def run(path):
        return train(path, lambda: Task(Convolutions), data=batches(4), callbacks=[Mover()])

    streamed = run(disk | {"transfer": transfer})
    assert_same(streamed, run("plain"))
    assert on_disk(streamed.parameters(), tmp_path)


def test_a_weight_moved_out_between_backward_and_the_update_is_unharmed(disk):
    class Mover(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            _replace_data(module)
            for weight in module.parameters():
                weight.grad = weight.grad * 2

    assert_same(*(train(path, callbacks=[Mover()]) for path in (disk, "plain")))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_are_in_memoryx_when_hooks_read_them(set_to_none, disk, tmp_path):
    seen = []

    class Watched(Task):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            optimizer.zero_grad(set_to_none=set_to_none)

        def on_after_backward(self):
            seen.append(on_disk([weight.grad for weight in self.parameters()], tmp_path))

    streamed = train(disk, Watched, gradient_clip_val=0.01)
    assert seen == [True] * 6
    assert_same(streamed, train("plain", Watched, gradient_clip_val=0.01))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("path", PATHS)
def test_gradients_with_a_graph_can_be_differentiated_again(path):
    class SecondOrder(Task):
        def backward(self, loss):
            loss.backward(create_graph=True)
            sum(weight.grad.square().sum() for weight in self.parameters()).backward()

    assert_same(*(train(each, lambda: SecondOrder(Matrices)) for each in (path, "plain")))


class EditsASavedWeight(Matrices):
    def forward(self, tokens):
        loss = super().forward(tokens)
        with torch.no_grad():
            self.down.weight.mul_(2)
        return loss


class EditsASavedActivation(MLP):
    def forward(self, tokens):
        hidden = self[0](features(tokens)).sigmoid()
        loss = super().forward(tokens)
        # Long after it was saved, and with enough saved since to push it out of the budget.
        return loss + hidden.mul_(2).sum() + super().forward(tokens)


@pytest.mark.parametrize("path", ["plain", *PATHS])
@pytest.mark.parametrize("model", [EditsASavedWeight, EditsASavedActivation])
def test_autograd_still_refuses_an_in_place_edit(model, path):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train(path, lambda: Task(model))


@pytest.mark.parametrize("path", ["disk", "copy"])
def test_backward_sees_an_edit_that_autograd_does_not_count(path):
    class Sly(MLP):
        def forward(self, tokens):
            hidden = self[0](features(tokens)).sigmoid()
            loss = hidden.mean() + super().forward(tokens)
            hidden.data.mul_(0.5)
            self[1].weight.data.mul_(0.99)
            return loss

    assert_same(*(train(each, lambda: Task(Sly)) for each in (path, "plain")))


@pytest.mark.parametrize("path", PATHS)
def test_a_model_first_seen_in_inference_mode_can_train(path):
    def run(each):
        trainer = make_trainer(each, limit_val_batches=1)
        torch.manual_seed(0)
        module = EvaluatedTask()
        with torch.inference_mode():
            trainer.validate(module, batches(), verbose=False)
        trainer.fit(module, batches(), batches())
        return module

    assert_same(run(path), run("plain"))


@pytest.mark.parametrize("path", PATHS)
def test_a_compiled_model_gives_the_same_weights(path):
    def build():
        task = Task(Matrices)
        task.model.compile(backend="aot_eager", fullgraph=True)
        return task

    with pytest.warns(UserWarning, match="compile has no effect") if "copy" in path else contextlib.nullcontext():
        streamed = train(path, build)
    assert_same(streamed, train("plain", build))


class ReadsWeights(torch.utils.data.Dataset):
    def __init__(self, layer):
        self.layers = [layer]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        total = self.layers[0].weight.detach().sum()
        self.layers[0].bias.data = torch.zeros(1)  # Frees a tensor of the store, in this process only.
        gc.collect()
        return total, os.getpid()


def test_a_forked_worker_reads_live_weights_and_frees_nothing(engine):
    with engine.building():
        layer = nn.Linear(300, 300)
    engine.start(layer)
    bias = layer.bias.detach().clone()
    for value in (1.0, 2.0):
        nn.init.constant_(layer.weight, value)
        total, pid = next(iter(DataLoader(ReadsWeights(layer), num_workers=1, multiprocessing_context="fork")))
        assert pid != os.getpid()
        assert total == 90_000 * value
    assert torch.equal(layer.bias, bias)


@pytest.mark.parametrize("path", ["disk", "copy-from-disk"])
def test_loader_workers_change_nothing(path):
    assert_same(*(train(each, data=batches(num_workers=2, shuffle=True), max_epochs=2) for each in (path, "plain")))


def test_a_result_that_the_user_keeps_is_not_reused(engine):
    engine.start(nn.Identity())
    ones = torch.ones(MIB)
    tensors = [ones * factor for factor in range(4)]
    views = [(ones * factor)[:1] for factor in range(4)]
    storages = [(ones * factor).untyped_storage() for factor in range(4)]
    arrays = [(ones * factor).numpy() for factor in range(4)]
    rebuilt = [torch.empty(0).set_(storage) for storage in storages]
    for kept in (tensors, views, arrays, rebuilt):
        assert [float(each[0]) for each in kept] == [0, 1, 2, 3]
    assert tensors[3].resize_(2 * MIB)[0] == 3


def test_a_dropped_result_is_reused(engine):
    engine.start(nn.Identity())
    ones = torch.ones(MIB)
    seen = []
    for factor in range(6):
        storage = (ones * float(factor)).untyped_storage()
        seen.append(hasattr(storage, "mark"))
        storage.mark = True
        del storage
    assert seen[2:] == [True] * 4
