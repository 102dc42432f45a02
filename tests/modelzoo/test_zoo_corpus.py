"""The decoder files that Model Zoo ships."""

import json
import math

import pytest
import yaml
from zoo_files import folder, run, save, values, write_tokens  # noqa: F401

FAMILIES = "bloom btlm falcon gemma2 gpt3 gptj jais llama mistral mixtral santacoder starcoder"
SMALL = {
    **{"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 4, "filter_size": 24},
    **{"attention_inner_dim": 32, "rotary_dim": 4, "max_position_embeddings": 16},
    **{"attention_sliding_window_length": 4, "attention_sink_tokens": 2},
}

pytestmark = pytest.mark.usefixtures("folder")


def shrunk(document):
    """Smaller and shorter. The rest stays as it was shipped."""
    trainer = document["trainer"]
    init, model = trainer["init"], trainer["init"]["model"]
    model |= {key: value for key, value in SMALL.items() if model.get(key) is not None}
    if groups := (model.get("extra_attention_params") or {}).get("num_kv_groups"):
        model["extra_attention_params"]["num_kv_groups"] = min(groups, 2)
    init["loop"] = {"max_steps": 2, "eval_steps": 1}
    init["logging"] = {"log_steps": 1}
    init["checkpoint"] = {}
    init["precision"]["initial_loss_scale"] = 2**15  # The first steps would otherwise overflow, as on a wafer.
    for loader in filter(None, (trainer["fit"].get(key) for key in ("train_dataloader", "val_dataloader"))):
        loader |= {"data_dir": "packed" if loader.get("use_vsl") else "train", "batch_size": 2, "num_workers": 0}
        for transform in loader.get("data_transforms") or ():
            transform |= {"num_sink_tokens": 2, "sink_token_id": 1}
    return document


@pytest.mark.parametrize(
    ("family", "every"),
    [("llama", 100), ("mixtral", 100), *(pytest.param(each, 1, marks=pytest.mark.slow) for each in FAMILIES.split())],
)
def test_each_file_has_its_count_and_trains_when_shrunk(shared, capsys, family, every):
    counts = json.loads((shared / "golden/parameter-counts.json").read_text())["parameters"]
    paths = sorted((shared / "corpus/modelzoo-2.4" / family).glob("*.yaml"))
    assert paths
    write_tokens("packed", packed=True)
    for path in (each for at, each in enumerate(paths) if at % every == 0 or "sparsity:" in each.read_text()):
        capsys.readouterr()
        run("plan", path, "--json")
        (phase,) = json.loads(capsys.readouterr().out)["phases"]
        assert phase["parameters"] == counts[f"{family}/{path.name}"], path
        run("fit", save(shrunk(yaml.safe_load(path.read_text()))), "-o", path.stem)
        losses = values("loss", path.stem)
        assert len(losses) == 2, path
        assert all(0 < each < math.inf for each in losses + values("model_wise_grad_norm", path.stem)), path
