"""Small recipes around the model and the data of the fixture `base`."""

import json
from pathlib import Path

import pytest

BOTH = pytest.mark.parametrize("implementation", ["native", "transformers"])
LORA = {"r": 2, "alpha": 4}
LONGER = {
    "native": {"pos_scaling_factor": 2, "max_position_embeddings": 64},
    "transformers": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "max_position_embeddings": 64},
}
DATA = {"data_dir": "data", "batch_size": 2}


def spec(name, **arguments):
    return {"class_path": f"lightning_wse.{name}", "init_args": arguments}


def export(path="export", **options):
    return spec("callbacks.ExportToHuggingFace", path=path, **options)


def recipe(implementation="native", callbacks=(), strategy=None, **sections):
    optimizer = {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.01}}
    model = spec(
        "models.PretrainedLanguageModel", pretrained="base", implementation=implementation, optimizer=optimizer
    )
    trainer = {"max_steps": 2, "accelerator": "cpu", "default_root_dir": "out", "callbacks": list(callbacks)}
    trainer |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer["strategy"] = spec("WSEStrategy", memoryx="disk", **strategy or {})
    data = spec("data.HDF5DataModule", train=spec("data.GptHDF5MapDataProcessor", **DATA))
    settings = {"seed_everything": 1, "model": model, "data": data, "trainer": trainer, **sections}
    Path("recipe.yaml").write_text(json.dumps(settings))
    return "recipe.yaml"


def zoo_trainer(model, lr, callbacks=(), **fit):
    init = {"model_dir": "out", "model": model, "optimizer": {"SGD": {"lr": lr}}, "loop": {"num_steps": 2}}
    init |= {"callbacks": list(callbacks), "checkpoint": {"steps": 2}, "loggers": [{"TensorBoardLogger": None}]}
    loader = {"data_processor": "GptHDF5MapDataProcessor", **DATA}
    return {"trainer": {"init": init, "fit": {"train_dataloader": loader, **fit}}}
