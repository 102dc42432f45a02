"""Rewrites a legacy file, but for its `runconfig`, as a trainer."""

import copy
from typing import Any

import torch

from lightning_wse.callbacks._flags import MICRO_BATCH_SIZE
from lightning_wse.recipe._modelzoo._components import find
from lightning_wse.recipe._modelzoo._runconfig import configure, switch
from lightning_wse.recipe._modelzoo._sections import Section, listed, put, required, section

KEYS = ("description", "model", "optimizer", "train_input", "eval_input", "sparsity", "wandb", "runconfig")
PRECISION = (
    *("loss_scaling_factor", "initial_loss_scale", "steps_per_increase", "min_loss_scale", "max_loss_scale"),
    *("max_gradient_norm", "max_gradient_value"),
)
_MODEL_CALLBACKS = {
    "lora_params": ("Lora", "lora_params"),
    "compression": ("WeightCompression", "compressions"),
    "selective_grad": ("SelectiveGrad", "selective_grads"),
}


def as_trainer(document: Section) -> Section:
    model = section(required(document, "model", ""), "model")
    init: Section = {"model": model, "precision": {"enabled": model.pop("mixed_precision", False)}}
    if (fp16_type := model.pop("fp16_type", None)) is not None:
        init["precision"]["fp16_type"] = fp16_type
    for key, (name, argument) in _MODEL_CALLBACKS.items():
        if value := model.pop(key, None):
            configure(init, "callbacks", name, {argument: value})
    if document.get("optimizer") is not None:
        _optimizer(init, section(document["optimizer"], "optimizer"))
    if document.get("sparsity") is not None:
        init["sparsity"] = document["sparsity"]
        if any([each.pop("add_summaries", False) for each in listed(init["sparsity"]) if isinstance(each, dict)]):  # noqa: C419
            switch(init, "LogSparsity", True)
    if "wandb" in document:
        configure(init, "loggers", "WandbLogger", section(document["wandb"], "wandb"))
    trainer: Section = {"init": init}
    if document.get("train_input") is not None:
        trainer["fit"] = {"train_dataloader": _loader(init, document, "train_input", "ScopedTrainFlags")}
    if document.get("eval_input") is not None:
        loader = _loader(init, document, "eval_input", "ScopedValidateFlags")
        if "fit" in trainer:
            trainer["fit"]["val_dataloader"] = loader
        trainer["validate"] = {"val_dataloader": copy.deepcopy(loader)}
        trainer["validate_all"] = {"val_dataloaders": copy.deepcopy(loader)}
    return trainer


def _loader(init: Section, document: Section, key: str, flags: str) -> Section:
    loader = section(document[key], key)
    if "micro_batch_size" in loader:
        configure(init, "callbacks", flags, {MICRO_BATCH_SIZE: loader.pop("micro_batch_size")})
    return loader


def _optimizer(init: Section, keys: Section) -> None:
    name = str(required(keys, "optimizer_type", "optimizer"))
    del keys["optimizer_type"]
    for key in PRECISION:
        if (value := keys.pop(key, None)) is not None:
            init["precision"][key] = value
    if "log_summaries" in keys:
        init["precision"]["log_loss_scale"] = keys.pop("log_summaries")
        switch(init, "ComputeNorm", init["precision"]["log_loss_scale"])
    if "grad_accum_steps" in keys:
        put(init, "loop.grad_accum_steps", keys.pop("grad_accum_steps"), "trainer.init")
    if (rate := keys.pop("learning_rate", None)) is not None:
        init["schedulers"] = [_schedule(rate)]
    init["optimizer"] = {name: keys}


def _schedule(rate: Any) -> Section:
    if not isinstance(rate, dict | list):
        return {"ConstantLR": {"learning_rate": rate}}
    parts = [section(each, "optimizer.learning_rate") for each in listed(rate)]
    joins = {str(each.pop("main_scheduler", "")).lower() for each in parts}
    children = [_scheduler(each) for each in parts]
    if len(children) == 1:
        return children[0]
    return {"ChainedScheduler" if joins & {"chained", "chainedlr"} else "SequentialLR": {"schedulers": children}}


def _scheduler(keys: Section) -> Section:
    name = str(required(keys, "scheduler", "optimizer.learning_rate"))
    del keys["scheduler"]
    return {f"{name}LR" if find(f"{name}LR", torch.optim.lr_scheduler.LRScheduler) else name: keys}
