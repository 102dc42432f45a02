"""A model that does not fit can be built, with the values of a plain run."""

import os
from pathlib import Path

import pytest
import torch
import transformers
from harness import MIB, Task, assert_same, batches, make_trainer, on_disk, peak_growth, scratch_mappings, train
from torch import nn
from zoo import MLP, MODELS

from lightning_wse.streaming import _placement

LLAMA = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 14, "num_attention_heads": 12}
LLAMA |= {"vocab_size": 8192, "tie_word_embeddings": True}  # 402 MiB in all.


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(768, 12, batch_first=True), 20)


def one_table():
    return nn.ParameterList([torch.randn(100_000, 1024) * 0.02])


def truncated():
    layer = nn.Linear(1024, 100_000, bias=False)
    nn.init.trunc_normal_(layer.weight, std=0.02, a=-0.09, b=0.09)
    return layer


@pytest.fixture
def trainer(tmp_path):
    trainer = make_trainer({"memoryx": "disk", "memoryx_dir": tmp_path / "scratch", "device_budget": "64MiB"})
    with trainer.init_module():  # Loads whatever is imported on first use.
        MODELS["llama"]()
        torch.zeros(20 * MIB) * 2
    return trainer


@pytest.mark.parametrize("build", [llama, encoder, one_table, truncated])
@pytest.mark.slow_after_first
def test_weights_are_born_on_disk_with_the_values_of_a_plain_run(build, trainer, tmp_path):
    torch.manual_seed(3)
    with peak_growth() as growth, trainer.init_module():
        born = build()
    after = torch.rand(1)
    assert sum(weight.nbytes for weight in born.parameters()) > 390 * MIB
    assert growth[0] < 300 * MIB
    assert on_disk([weight for weight in born.parameters() if weight.nbytes > MIB], tmp_path / "scratch")
    torch.manual_seed(3)
    torch.testing.assert_close(born.state_dict(), build().state_dict(), rtol=0, atol=0)
    assert torch.equal(after, torch.rand(1))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    model = llama()
    model.save_pretrained(folder / "float32")
    model.bfloat16().save_pretrained(folder / "bfloat16")
    return folder


@pytest.mark.parametrize("saved_as", ["float32", "bfloat16"])
def test_from_pretrained_loads_into_memoryx(saved_as, pretrained, trainer, tmp_path):
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(pretrained / saved_as, dtype=torch.float32)

    environment = dict(os.environ)
    with peak_growth() as growth, trainer.init_module():
        born = load()
    assert growth[0] < 260 * MIB
    assert dict(os.environ) == environment
    assert on_disk(born.parameters(), tmp_path / "scratch")
    assert born.lm_head.weight is born.model.embed_tokens.weight
    torch.testing.assert_close(born.state_dict(), load().state_dict(), rtol=0, atol=0)


class Deferred(Task):
    def __init__(self, folder):
        super().__init__(lambda: None)
        self.folder = folder

    def configure_model(self):
        if self.model is None:
            self.model = MLP()
            self.born_on_disk = on_disk(self.parameters(), self.folder)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_configure_model_builds_in_memoryx(precision, tmp_path):
    paths = {"memoryx": "disk", "memoryx_dir": tmp_path}, "plain"
    streamed, plain = (train(path, lambda: Deferred(tmp_path), born=False, precision=precision) for path in paths)
    assert streamed.born_on_disk
    assert_same(streamed, plain)


def test_auto_moves_to_disk_while_a_model_grows_and_views_follow(tmp_path):
    with make_trainer({"memoryx_dir": tmp_path, "device_budget": "16MiB"}).init_module():
        first = nn.Linear(1000, 1000)
        row = first.weight.detach()[5]
        expected = first.weight.detach().numpy().copy()
        assert not scratch_mappings(tmp_path)
        rest = [nn.Linear(1000, 1000) for _ in range(8)]
    assert on_disk([first.weight, rest[-1].weight], tmp_path)
    assert (first.weight.detach().numpy() == expected).all()
    row.zero_()
    assert not first.weight[5].any()


def test_auto_builds_a_large_model_on_disk_and_brings_it_back_if_the_run_fits(monkeypatch, tmp_path):
    monkeypatch.setattr(_placement, "_SMALL_MODEL", 2**20)
    monkeypatch.setattr(_placement, "_SMALL_SHARE", 0)

    def build():
        module = Task(lambda: MLP(1024, 3))
        module.was_on_disk = on_disk(module.parameters(), tmp_path)
        return module

    streamed = train({"memoryx_dir": tmp_path}, build)
    assert streamed.was_on_disk
    assert not scratch_mappings(tmp_path)
    assert not [file for file in Path("/proc/self/fd").iterdir() if file.resolve().is_relative_to(tmp_path)]
    assert_same(streamed, train("plain", build))


def test_empty_init_skips_initialisation(trainer):
    state = torch.get_rng_state()
    with trainer.init_module(empty_init=True):
        nn.Linear(10, 10)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_meta_model_is_refused_with_the_way_out():
    with torch.device("meta"):
        module = Task()
    with pytest.raises(ValueError, match=r"'model\.0\.weight', are on the meta device.*init_module"):
        make_trainer("disk").fit(module, batches())


def test_nothing_is_born_in_memoryx_after_the_context(trainer, tmp_path):
    with pytest.raises(KeyError), trainer.init_module():
        raise KeyError
    assert not on_disk(nn.Linear(500, 500).parameters(), tmp_path / "scratch")
