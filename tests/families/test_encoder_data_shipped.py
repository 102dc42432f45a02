import functools
import json

import encoder_files as files
import pytest
import yaml
from family_checks import check_shipped, shipped

from lightning_wse.cli import main

SMALL = {"hidden_size": 16, "num_heads": 2, "num_hidden_layers": 1, "filter_size": 32}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shrink(model, loaders):
    for tower in [model[each] for each in ("q_encoder", "ctx_encoder") if each in model] or [model]:
        tower |= (
            SMALL
            | {"vocab_size": 33, "max_position_embeddings": 16}
            | ({"rotary_dim": 8} if "rotary_dim" in tower else {})
        )
    if model["name"] != "bert/extractive_summarization":
        model["compute_eval_metrics"] = True
    writers = {
        "BertCSVDataProcessor": functools.partial(files.masked, pairs=not model.get("disable_nsp")),
        "BertCSVDynamicMaskDataProcessor": files.unmasked,
        "BertHDF5DataProcessor": files.proteins,
        "BertSumCSVDataProcessor": lambda folder: files.documents(folder) | files.vocabulary(folder),
        "BertTokenClassifierDataProcessor": files.tagged,
        "DPRHDF5DataProcessor": files.passages,
        "MNLIDataProcessor": files.glue,
        "SST2DataProcessor": files.glue,
    }
    for number, loader in enumerate(loaders):
        for key, value in writers[loader["data_processor"]](f"data{number}").items():
            (model if key in model else loader)[key] = value


@pytest.mark.parametrize(
    "name",
    shipped(
        "bert/bert_base_MSL128.yaml",
        "bert/bert_large_MSL128.yaml",
        "bert/bert_large_MSL512.yaml",
        "bert/bert_large_MSL10k_preview.yaml",
        "bert/roberta_large.yaml",
        "bert_classifier/bert_base_classifier_mnli.yaml",
        "bert_classifier/bert_base_classifier_sst2.yaml",
        "bert_classifier/bert_large_classifier_sst2.yaml",
        "bert_extractive_summarization/bert_base_summarization.yaml",
        "bert_token_classifier/bert_base_ner_bc5cdr_chem.yaml",
        "dpr/params_dpr_base_nq.yaml",
        "esm2/params_esm2_t12_35M_UR50D.yaml",
        "esm2/params_esm2_t33_650M_UR50D_vsl.yaml",
        "esm2/params_esm2_t36_3B_UR50D.yaml",
    ),
)
def test_shipped_files(shared, capsys, name):
    scalars = check_shipped(shared, capsys, name, shrink)
    assert any("eval/" in tag for tag in scalars) == ("summarization" not in name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "processor", "write"),
    [
        ({"name": "bert/question_answering"}, "BertQADataProcessor", files.questions),
        ({"name": "esm2/classification", "num_labels": 3}, "SequenceClassificationDataProcessor", files.labelled),
        ({"name": "esm2/classification", "num_labels": 1}, "SequenceClassificationDataProcessor", files.labelled),
        (
            {"name": "bert"},
            "BertCSVDynamicMaskDataProcessor",
            lambda to: files.unmasked(to) | {"dynamic_mlm_scale": True},
        ),
        (
            {"name": "bert"},
            "BertCSVDynamicMaskDataProcessor",
            lambda to: files.unmasked(to) | {"gather_mlm_labels": False},
        ),
        ({"name": "esm2", "disable_nsp": True}, "BertHDF5DataProcessor", lambda to: files.proteins(to, gathered=False)),
    ],
)
def test_what_no_shipped_file_has(capsys, model, processor, write):
    loader = {"data_processor": processor, "batch_size": 2} | write("data")
    init = {
        "model": model | SMALL | {"vocab_size": 33, "max_position_embeddings": 16},
        "optimizer": {"AdamW": {"lr": 0.01}},
        "loop": {"max_steps": 2},
    }
    with open("a.yaml", "w") as file:
        yaml.safe_dump({"trainer": {"init": init, "fit": {"train_dataloader": loader, "val_dataloader": loader}}}, file)
    assert main(["plan", "a.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["phases"][0]["projection"]["samples_per_second"] > 0
    assert main(["fit", "a.yaml", "-o", "out"]) == 0
