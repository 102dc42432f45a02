"""From pretraining to a task, with files and the command."""

import encoder_files as files
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_wse.cli import main

BODY = {"vocab_size": len(files.TOKENS), "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 2, "filter_size": 32}
BODY |= {"max_position_embeddings": files.LENGTH, "mup_base_hidden_size": 8, "mup_base_filter_size": 8}


def fit(folder, model, loader, rate, init=(), **more):
    loader |= {"batch_size": 4}
    usual = {"model": BODY | model, "optimizer": {"SGD": {"lr": rate}}, "checkpoint": {"steps": 2}}
    usual["loop"] = {"max_steps": 2, "eval_frequency": 2}
    usual["schedulers"] = [{"ConstantLR": {"learning_rate": rate}}]
    trainer = {"init": usual | dict(init), "fit": {"train_dataloader": loader, "val_dataloader": loader, **more}}
    with open("run.yaml", "w") as file:
        yaml.safe_dump({"trainer": trainer}, file)
    assert main(["fit", "run.yaml", "-o", folder]) == 0
    return f"{folder}/checkpoint_2.mdl"


def weights_in(path):
    assert main(["checkpoint", "convert", path, f"{path}.ckpt"]) == 0
    return torch.load(f"{path}.ckpt", weights_only=True)["state_dict"]


@pytest.mark.slow
def test_a_classifier_starts_from_pretraining(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = fit("first", {"name": "bert"}, files.masked("masked") | {"data_processor": "BertCSVDataProcessor"}, 0.1)
    model = {"name": "bert/classifier", "num_labels": 2, "problem_type": "single_label_classification"}
    model |= {"task_dropout": 0.1, "compute_eval_metrics": True}
    loader = files.glue("glue") | {"data_processor": "SST2DataProcessor", "is_training": True}
    init = {"checkpoint": {"steps": 2, "disable_strict_checkpoint_loading": True}}
    init["callbacks"] = [{"LoadCheckpointStates": {"load_checkpoint_states": "model"}}]
    second = fit("second", model, loader, 1e-9, init, ckpt_path=first)
    before, after = (weights_in(each) for each in (first, second))
    body = {name: before[name.replace(".bert.", ".bert_encoder.")] for name in after if ".bert." in name}
    assert len(body) == len(after) - 2
    torch.testing.assert_close({name: after[name] for name in body}, body)
    assert any(tag.endswith("eval/f1_score") for tag in EventAccumulator("second/events").Reload().Tags()["scalars"])
