import copy
import pickle

import pytest
import torch
from harness import PATHS, EvaluatedTask, Task, assert_same, batches, make_trainer, train
from probing import Stack, stack_task
from torch import nn
from zoo import LLAMA, Transformers

from lightning_wse.callbacks import Lora
from lightning_wse.models import make_model_lora

TOKENS = next(iter(batches()))


def adapters(model):
    return {name: each for name, each in model.named_parameters() if "lora_" in name}


def randomized(model):
    for each in adapters(model).values():
        nn.init.normal_(each, std=0.1)
    return model


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings", "classes", "names"),
    [
        ("llama", LLAMA, [["LlamaMLP"], ["Embedding"]], ["gate_proj", "up_proj", "down_proj", "embed_tokens"]),
        ("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2}, [["GPT2Block", "Conv1D"]], ["c_attn", "c_proj", "c_fc"]),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_loss_and_gradients_are_those_of_peft(kind, settings, classes, names, merge):
    import peft

    torch.manual_seed(0)
    ours = Transformers(kind, **settings)
    theirs = copy.deepcopy(ours)
    make_model_lora(ours, [{"r": 3, "alpha": 5, "merge_weights": merge, "target_modules": each} for each in classes])
    peft.inject_adapter_in_model(peft.LoraConfig(r=3, lora_alpha=5, target_modules=names), theirs.model)
    pairs = {name.replace("_embedding", "").split(".default")[0]: each for name, each in adapters(theirs).items()}
    assert {name for name, each in ours.named_parameters() if each.requires_grad} == pairs.keys()
    for name, each in adapters(ours).items():
        assert each.any() == pairs[name].any()
    for name, each in adapters(randomized(ours)).items():
        pairs[name].data.copy_(each)
    losses = [model.eval()(TOKENS) for model in (ours, theirs)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*({name: each.grad for name, each in side.items()} for side in (adapters(ours), pairs)))


@pytest.mark.parametrize("path", PATHS)
def test_only_the_adapters_train_and_validation_leaves_the_base_alone(path):
    def fit(path):
        torch.manual_seed(0)
        module = EvaluatedTask(Stack)
        base = copy.deepcopy(module.state_dict())
        lora = Lora({"r": 2, "alpha": 8, "dropout": 0.1, "merge_weights": True})
        make_trainer(path, callbacks=[lora], val_check_interval=1).fit(module, batches(3), batches(1))
        return module, base

    (module, base), (plain, _) = fit(path), fit("plain")
    assert_same(module, plain)
    torch.testing.assert_close({name: module.state_dict()[name] for name in base}, base, rtol=0, atol=0)
    assert module.model.lm_head.weight is module.model.embedding.weight
    assert all(each.any() for name, each in adapters(module).items() if "spare" not in name)


class Late(Task):
    def __init__(self):
        super().__init__(lambda: None)

    def configure_model(self):
        self.model = self.model or Stack()


def test_layers_of_configure_model_are_adapted_once_and_resume(tmp_path):
    def lora():
        return [Lora({"r": 2, "target_modules": ["Sequential"]})]

    whole = train("disk", Late, callbacks=lora(), max_epochs=2)
    half = train("disk", Late, callbacks=lora())
    assert list(adapters(half)) == [f"model.layers.{index}.0.lora_{side}" for index in (0, 1) for side in "AB"]
    half.trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = Late()
    make_trainer("disk", callbacks=lora(), max_epochs=2).fit(resumed, batches(), ckpt_path=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    before = whole.model(TOKENS)
    assert make_model_lora(whole, lora()[0].lora_params).model(TOKENS) == before


def test_a_base_checkpoint_loads_strictly_and_gives_the_base_model(tmp_path):
    base = train("plain", lambda: EvaluatedTask(Stack))
    base.trainer.save_checkpoint(tmp_path / "base.ckpt")
    module = randomized(make_model_lora(EvaluatedTask(Stack), {"r": 2}))
    make_trainer("disk", callbacks=[Lora({"r": 2})]).validate(module, batches(1), tmp_path / "base.ckpt", verbose=False)
    assert module.model(TOKENS) == base.model(TOKENS)
    assert all(module.model.get_parameter(name).any() for name in ("embedding.lora_B", "lm_head.lora_A"))
    with pytest.raises(RuntimeError, match=r"Missing.*lm_head\.lora_B"):
        module.load_state_dict({name: each for name, each in module.state_dict().items() if "head.lora_B" not in name})


class Doubled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 2


def test_layers_that_are_not_run_by_their_stock_forward():
    torch.manual_seed(0)
    merged = nn.Sequential(Doubled(100, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)).eval()
    model = randomized(make_model_lora(copy.deepcopy(merged), {"r": 2, "alpha": 4}))
    for name in ("0", "1.self_attn.out_proj", "1.linear1", "1.linear2"):
        change = 2 * model.get_submodule(name).lora_B @ model.get_submodule(name).lora_A
        merged.get_submodule(name).weight.data += change.T if name == "0" else change
    with torch.no_grad():
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(each(TOKENS), merged(TOKENS))
    with pytest.raises(ValueError, match="dropout=0"):
        make_model_lora(merged, {"r": 2, "dropout": 0.1})


def test_the_first_entry_that_matches_counts_on_the_meta_device_too():
    with torch.device("meta"):
        model = Stack()
    make_model_lora(
        model, [{"r": 0, "target_modules": "Embedding"}, {"r": 4, "target_modules": "ModuleList"}, {"r": 1}]
    )
    ranks = {name: len(each) for name, each in adapters(model).items() if name.endswith("A") and each.is_meta}
    assert ranks == {"layers.0.0.lora_A": 4, "layers.1.0.lora_A": 4, "spare.lora_A": 1, "lm_head.lora_A": 1}


def test_a_target_that_matches_nothing_changes_nothing():
    model = Stack()
    with pytest.raises(ValueError, match=r"\['layers'\] matches no.*ModuleList, Sequential"):
        make_model_lora(model, [{"r": 1, "target_modules": ["Embedding"]}, {"r": 1, "target_modules": ["layers"]}])
    assert not adapters(model)
    assert model.embedding.weight.requires_grad


def test_an_optimizer_without_the_adapters_is_refused():
    module = stack_task()
    optimizer = torch.optim.SGD(module.parameters())
    module.make_optimizer = lambda _: optimizer
    with pytest.raises(ValueError, match="made before the adapters"):
        make_trainer("plain", callbacks=[Lora({"r": 1})]).fit(module, batches())


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "r=0"),
        ({"r": 1.5}, "r=1.5"),
        ({"rank": 1}, "'rank'"),
        ([{"r": 1, "dropout": 1}], "dropout=1"),
        (8, "mapping"),
    ],
)
def test_bad_arguments(params, message):
    with pytest.raises(ValueError, match=message):
        Lora(params)
