"""Micro-batches give the loss, the gradients and the logs of the whole batch."""

import logging
import re
import time

import lightning as L
import pytest
import torch
import transformers
from harness import PATHS, Task, assert_same, make_trainer, train
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from ranks import copy_of, on_ranks, rank, rank_trainer
from torch.utils.data import DataLoader

import lightning_wse
from lightning_wse import WSEPrecision, callbacks
from lightning_wse.models import Gpt2Model, LanguageModel

SIZE = "csx.performance.micro_batch_size"
DECODER = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 2, "filter_size": 32}
DECODER |= {"max_position_embeddings": 32, "dropout_rate": 0.0, "attention_dropout_rate": 0.0}
EXPERTS = {"moe": {"num_experts": 4, "top_k": 2, "load_balancing_loss_coef": 0.5}}


def sized(size, kind=callbacks.GlobalFlags):
    return kind({SIZE: size})


def rows(count=28, seed=0, size=7):
    """Each with another number of scored tokens, and the first three with none."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(64, (count, 32), generator=generator)
    lengths = torch.randint(33, (count, 1), generator=generator) * (torch.arange(count)[:, None] > 2)
    masks = (torch.arange(32) < lengths).long()
    samples = [{"input_ids": a, "labels": a.roll(-1), "attention_mask": b} for a, b in zip(ids, masks, strict=True)]
    return DataLoader(samples, batch_size=size)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5)


class Seen(callbacks.Callback):
    def __init__(self):
        self.sizes, self.losses, self.updates = {True: [], False: []}, [], []

    def on_before_forward(self, trainer, model, batch, args, kwargs):
        self.sizes[model.training].append(len(batch["labels"]))

    def on_after_backward(self, trainer, model, outputs):
        self.updates.append(trainer.should_run_optimizer_step)

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.losses.append(float(outputs.get("loss", 0)))

    on_validate_batch_end = on_train_batch_end


def in_zoo(folder, *flags, device="CSX", accumulate=1, **decoder):
    trainer = lightning_wse.Trainer(
        **{"device" if isinstance(device, str) else "backend": device},
        model_dir=folder,
        model=lambda: Gpt2Model(**DECODER | decoder),
        optimizer=lambda model: sgd(model.parameters()),
        loop=callbacks.TrainingLoop(num_steps=2, grad_accum_steps=accumulate),
        callbacks=[*flags, seen := Seen()],
        seed=0,
    )
    trainer.fit(rows(), rows(7, seed=1))
    return copy_of(trainer.model.state_dict()), seen


@pytest.mark.parametrize(
    "options", [{}, EXPERTS, {"loss_scaling": "batch_size", "loss_weight": 0.1}, {"accumulate": 2}]
)
def test_model_zoos_trainer_splits_unevenly(tmp_path, options):
    flags = sized(3, callbacks.ScopedTrainFlags), sized(5)
    (ours, seen), (whole, plain) = in_zoo(tmp_path, *flags, **options), in_zoo(tmp_path, sized(None), **options)
    torch.testing.assert_close(ours, whole)
    assert seen.losses == pytest.approx(plain.losses, rel=1e-5)
    assert (seen.sizes[True][:3], seen.sizes[False], plain.sizes[False]) == ([3, 3, 1], [5, 2], [7])
    assert sum(seen.updates) == 2


def test_auto_is_the_largest_size_that_fits_the_budget(tmp_path):
    def first(budget, *flags):
        backend = lightning_wse.backend("CSX", memoryx="disk", device_budget=budget)
        return in_zoo(tmp_path, *flags, device=backend, vocab_size=4096)[1].sizes[True][0]

    # A sample's logits take 512 KiB, and the loss's backward has three such tensors.
    assert [first(budget, sized("auto")) for budget in ("1MiB", "5MiB", "12MiB")] == [1, 3, 7]
    assert first("1MiB") == 7


class Causal(L.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))

    def on_before_batch_transfer(self, batch, _):
        return {"input_ids": batch["input_ids"], "labels": batch["input_ids"].where(batch["attention_mask"] > 0, -100)}

    def training_step(self, batch):
        self.log("train_loss", loss := self.model(**batch).loss)
        self.log("rows", len(batch["labels"]), reduce_fx="sum")
        return {"loss": loss, "first": batch["input_ids"][:, 0]}

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return sgd(self.parameters())


class Masked(LanguageModel):
    """A loss of the user's own."""

    def __init__(self):
        super().__init__(optimizer=sgd, **DECODER)

    def micro_batch_weight(self, batch):
        return batch["attention_mask"].sum()

    def training_step(self, batch):
        return self.model.logits(batch["input_ids"]).square().mean(-1)[batch["attention_mask"] > 0].mean()


def fitted(build, *flags, path="plain", make=make_trainer, seed=0, **options):
    torch.manual_seed(0)
    module, seen = build(), Seen()
    trainer = make(path, callbacks=[*flags, seen], use_distributed_sampler=False, **options)
    trainer.fit(module, rows(seed=seed), rows(7, seed=1))
    logged = {key: value for key, value in trainer.callback_metrics.items() if not re.search("train_perp|expert", key)}
    return copy_of(module.state_dict()), logged, seen.losses


def language_model():
    return LanguageModel(optimizer=sgd, **DECODER, **EXPERTS)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (language_model, {"path": "disk", "gradient_clip_val": 0.1}),
        (language_model, {"path": "copy", "accumulate_grad_batches": 3}),
        (Causal, {}),
        (Masked, {"path": "host"}),
    ],
)
def test_a_lightning_module_is_split_too(build, options):
    torch.testing.assert_close(fitted(build, sized(3), **options), fitted(build, **options), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("path", ["disk", "copy"])
def test_auto_leaves_no_trace_of_its_counting(path):
    roomy = PATHS[path] | {"device_budget": "64MiB"}
    assert_same(*(train(roomy, callbacks=each, plugins=WSEPrecision()) for each in ([sized("auto")], [])))


def on_two(path):
    runs = [fitted(language_model, *each, path=path, make=rank_trainer, seed=rank()) for each in ([sized(3)], [])]
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)
    return runs[0][0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("path", ["plain", "disk"])
def test_ranks_average_once_for_each_batch(path):
    torch.testing.assert_close(*on_ranks(on_two, path), rtol=0, atol=0)


def test_explore_reports_the_fastest_size_and_goes_on_with_it(caplog, monkeypatch):
    class Paced(Task):
        def training_step(self, tokens):
            if not tokens.is_meta:
                sizes.append(len(tokens))
                time.sleep(0 if len(tokens) == 2 else 0.2)
            return super().training_step(tokens)

    sizes = []
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.wse"), "handlers", [caplog.handler])
    train("disk", Paced, callbacks=[sized({"explore": {"min": 1, "max": 4}})])
    assert re.search(r"best micro_batch_size is 2\. Samples a second by size: 4: .*, 2: .*, 1: ", caplog.text)
    assert sizes == [4, 4, 2, 2, 1, 1, 1, 1, 2, 2, 2, 2]


def test_what_cannot_be_split_is_named():
    manual = Task()
    manual.automatic_optimization = False
    with pytest.raises(MisconfigurationException, match="steps its own optimizers"):
        train("plain", lambda: manual, callbacks=[sized(2)])
    data = DataLoader([{"x": torch.zeros(4, 3), "edges": torch.zeros(2, 9)}], batch_size=None)
    with pytest.raises(ValueError, match=r"a batch of 4 samples holds an array of shape \[2, 9\]"):
        train("plain", data=data, callbacks=[sized(2)])


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.noise, self.seen = torch.nn.Linear(4, 3), torch.Generator().manual_seed(0), []

    def training_step(self, batch):
        inputs, labels, notes = batch
        scales = torch.tensor([each["scale"] for each in notes])[:, None].to(inputs)
        self.log("rows", len(notes), reduce_fx="sum")
        return torch.nn.functional.cross_entropy(self.layer(inputs * scales), labels)

    def validation_step(self, batch):
        rows = torch.tensor([each["scale"] for each in batch[2]]) + 0 * torch.rand(1, generator=self.noise)
        return {"rows": (rows.tolist(), rows.numpy()), "count": len(rows), "inner": {"mean": rows.mean()}}

    def on_validation_batch_end(self, outputs, *_):
        self.seen.append(outputs)

    def configure_optimizers(self):
        return sgd(self.parameters())


def tagged(*flags):
    torch.manual_seed(0)
    batch = (
        torch.randn(8, 4),
        torch.tensor([0, -100, 2, -100, -100, -100, 1, 1]),
        [{"scale": 1.0 + at} for at in range(8)],
    )
    loader = DataLoader([batch], batch_size=None)
    trainer = make_trainer("plain", callbacks=[*flags], num_sanity_val_steps=0)
    trainer.fit(module := Tagger(), loader, loader)
    assert trainer.callback_metrics["rows"] == 8
    return module


def test_lists_are_cut_and_outputs_joined():
    ours, whole = tagged(sized(3)), tagged()
    torch.testing.assert_close(ours.state_dict(), whole.state_dict())
    torch.testing.assert_close(*([each.seen[0][key] for key in ("rows", "count")] for each in (ours, whole)))


def test_counting_does_not_advance_a_modules_own_generator():
    assert torch.equal(tagged(sized("auto")).noise.get_state(), tagged().noise.get_state())
