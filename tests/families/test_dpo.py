import json
import math

import h5py
import numpy as np
import pytest
import torch
import transformers
import yaml
from family_checks import assert_overfits, assert_restarts_exactly, assert_streams_exactly, check_shipped, shipped

import lightning_wse
from lightning_wse import _summaries
from lightning_wse.cli import main
from lightning_wse.data import DpoHDF5DataProcessor
from lightning_wse.formats import load_mdl
from lightning_wse.models import DPOModel, Gpt2Model, make_model_lora
from lightning_wse.sparsity._filters import Filter

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 2, "filter_size": 32}
KEYS = SIZES | {"max_position_embeddings": 8}
NAMES = [f"{side}_{row}" for side in ("chosen", "rejected") for row in ("input_ids", "attention_mask", "labels")]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pairs(count=4):
    rows = np.random.default_rng(0).integers(32, size=(count, 6, 8), dtype=np.int32)
    rows[:, 1::3] = rows[:, 1::3] % 3 > 0
    return rows


def batch():
    return dict(zip(NAMES, torch.from_numpy(pairs()).unbind(1), strict=True))


def write(folder, rows):
    folder.mkdir()
    with h5py.File(folder / "a.h5", "w") as file:
        file["data"] = rows
    return str(folder)


def build(**dpo):
    return DPOModel(policy_model={"name": "gpt2", **KEYS}, dpo=dpo)


def drifted(**dpo):
    model = build(**dpo)
    for each in model.policy_model.parameters():
        each.data += 0.1 * torch.randn_like(each)
    return model


def scores(decoder, side, mean=False):
    ids, mask, labels = (batch()[name] for name in NAMES if name.startswith(side))
    picked = decoder.eval().model.logits(ids).log_softmax(-1).gather(2, labels.long()[..., None])[..., 0]
    return (picked * mask).sum(1) / (mask.sum(1) if mean else 1)


@pytest.mark.parametrize("reference_free", [False, True])
@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo", "dpop"])
def test_each_loss_follows_its_formula(loss_type, reference_free):
    model = drifted(beta=0.7, loss_type=loss_type, reference_free=reference_free)
    found = model(batch())
    won, lost, ref_won, ref_lost = (
        scores(half, side, loss_type == "ipo")
        for half in (model.policy_model, model.ref_model)
        for side in ("chosen", "rejected")
    )
    assert (won < ref_won).any()
    z = won - lost - (0 if reference_free else ref_won - ref_lost)
    expected = {
        "sigmoid": -torch.sigmoid(0.7 * z).log(),
        "hinge": (1 - 0.7 * z).clamp(min=0),
        "ipo": (z - 1 / 1.4) ** 2,
        "dpop": -torch.sigmoid(0.7 * (z - 5 * (ref_won - won).clamp(min=0))).log(),
    }
    torch.testing.assert_close(found, expected[loss_type].mean())


def test_rewards_are_logged_in_training_and_measured_in_evaluation():
    model, logged = drifted(), {}
    with _summaries.collecting(logged.__setitem__):
        model(batch())
    for rows in (slice(1), slice(1, 4)):
        model.eval()({name: each[rows] for name, each in batch().items()})
    won, lost = (scores(model.policy_model, side) for side in ("chosen", "rejected"))
    chosen, rejected = 0.1 * (won - scores(model.ref_model, "chosen")), 0.1 * (lost - scores(model.ref_model, "rej"))
    for tag, eval_tag, values in (
        ("chosen_rewards", "rewards_chosen", chosen),
        ("rejected_rewards", "rewards_rejected", rejected),
        ("reward_accuracies", "rewards_accuracies", (chosen > rejected).float()),
        ("reward_margins", "rewards_margins", chosen - rejected),
        ("policy_chosen_logps", "logps_chosen", won),
        ("policy_rejected_logps", "logps_rejected", lost),
    ):
        torch.testing.assert_close(logged[tag], values.mean())
        torch.testing.assert_close(model.eval_metrics()[f"eval/{eval_tag}"].compute(), values.mean())
    assert DPOModel(policy_model=KEYS, compute_eval_metrics=False).eval_metrics() == {}


def test_only_the_policy_drops_out_and_only_on_request():
    assert build()(batch()).item() == pytest.approx(math.log(2))
    model, logged = build(disable_dropout=False, beta=1), {}
    with _summaries.collecting(logged.__setitem__):
        assert model(batch()).item() != pytest.approx(math.log(2))
    reference = logged["policy_chosen_logps"] - logged["chosen_rewards"]
    torch.testing.assert_close(reference, scores(model.ref_model, "chosen").mean())


def test_it_overfits_and_the_reference_stays():
    before = build().policy_model.state_dict()
    model = assert_overfits(build, batch(), steps=20)
    torch.testing.assert_close(model.ref_model.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in model.ref_model.parameters())


def test_it_streams_exactly():
    assert_streams_exactly(build, batch())


def test_adapters_and_sparsity_leave_the_reference_alone():
    assert {name.split(".")[0] for name in Filter("Static", None).select(build())} == {"policy_model"}
    model = make_model_lora(build(), {"r": 2})
    assert {name.split(".")[0] for name, each in model.named_parameters() if each.requires_grad} == {"policy_model"}


def test_a_decoders_weights_load_into_both_halves():
    weights, model = Gpt2Model(**KEYS).state_dict(), build()
    model.load_state_dict(weights)
    for half in (model.policy_model, model.ref_model):
        torch.testing.assert_close(half.state_dict(), weights, rtol=0, atol=0)
    other = drifted()
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def save_llama():
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.5, initializer_range=0.3)
    (theirs := transformers.LlamaForCausalLM(config).eval()).save_pretrained("llama")
    return theirs


@pytest.mark.slow_after_first
@pytest.mark.parametrize("implementation", ["native", "transformers"])
def test_both_halves_start_from_a_hugging_face_model(implementation):
    ids, theirs = batch()["chosen_input_ids"], save_llama()
    model = DPOModel(policy_model={"pretrained": "llama", "implementation": implementation})
    assert model(batch()).item() == pytest.approx(math.log(2))
    for half in (model.policy_model, model.ref_model):
        torch.testing.assert_close(half.eval().model.logits(ids), theirs(ids.long()).logits)


@pytest.mark.slow
def test_a_policy_from_transformers_can_be_planned(tmp_path, capsys):
    save_llama()
    model = {"name": "dpo", "policy_model": {"pretrained": "llama", "implementation": "transformers"}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"trainer": trainer_of(model, write(tmp_path / "d", pairs()))}))
    assert main(["plan", "run.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["phases"][0]["projection"]["samples_per_second"] > 0


def trainer_of(model, folder, steps=2, **fit):
    init = {"model": model, "optimizer": {"SGD": {"lr": 1.0}}, "loop": {"num_steps": steps}, "checkpoint": {"steps": 2}}
    init["callbacks"] = [{"LoadCheckpointStates": {"load_checkpoint_states": "model"}}]
    kind = "DpoHDF5DataProcessor" if model["name"] == "dpo" else "GptHDF5MapDataProcessor"
    return {
        "init": init,
        "fit": {"train_dataloader": {"data_processor": kind, "data_dir": folder, "batch_size": 2}, **fit},
    }


def fit(tmp_path, trainer):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
    assert main(["fit", "run.yaml", "-o", "out"]) == 0


def half_of(path, name):
    return {key.removeprefix(name): each for key, each in load_mdl(path)["model"].items() if key.startswith(name)}


def test_a_run_goes_from_a_decoders_checkpoint_to_a_hugging_face_model(tmp_path):
    save_llama()
    assert main(["checkpoint", "convert", "llama", "start.mdl"]) == 0
    start = load_mdl("start.mdl")
    policy = start["__metadata__"][0]["params"]["trainer"]["init"]["model"]
    fit(
        tmp_path,
        trainer_of({"name": "dpo", "policy_model": policy}, write(tmp_path / "d", pairs()), ckpt_path="start.mdl"),
    )
    torch.testing.assert_close(half_of("out/checkpoint_2.mdl", "ref_model."), start["model"], rtol=0, atol=0)

    assert main(["checkpoint", "convert", "out/checkpoint_2.mdl", "tuned"]) == 0
    ours, ids = Gpt2Model(**{key: each for key, each in policy.items() if key != "name"}), batch()["chosen_input_ids"]
    lightning_wse.Trainer(device="CPU", model=ours, model_dir="other").load_checkpoint("out/checkpoint_2.mdl")
    torch.testing.assert_close(ours.state_dict(), half_of("out/checkpoint_2.mdl", "policy_model."), rtol=0, atol=0)
    tuned, original = (
        transformers.LlamaForCausalLM.from_pretrained(each)(ids.long()).logits for each in ("tuned", "llama")
    )
    torch.testing.assert_close(tuned, ours.eval().model.logits(ids))
    assert not torch.allclose(tuned, original, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize("lora", [[], [{"Lora": {"lora_params": {"r": 2}}}]], ids=["whole", "lora"])
def test_the_callback_exports_the_policy(tmp_path, implementation, lora):
    original, ids = save_llama(), batch()["chosen_input_ids"]
    policy = {"pretrained": "llama", "implementation": implementation}
    trainer = trainer_of({"name": "dpo", "policy_model": policy}, write(tmp_path / "d", pairs()))
    trainer["init"]["callbacks"] = [*lora, {"ExportToHuggingFace": {"path": "tuned"}}]
    fit(tmp_path, trainer)
    model = DPOModel(policy_model=policy)
    if lora:
        make_model_lora(model, **lora[0]["Lora"])
    model.load_state_dict(load_mdl("out/checkpoint_2.mdl")["model"])
    tuned = transformers.LlamaForCausalLM.from_pretrained("tuned")(ids.long()).logits
    torch.testing.assert_close(tuned, model.eval().policy_model.model.logits(ids), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(tuned, original(ids.long()).logits, atol=1e-3)


@pytest.mark.slow
def test_a_phase_of_dpo_follows_one_of_fine_tuning(tmp_path):
    tuning = trainer_of({"name": "gpt2", **KEYS}, write(tmp_path / "text", pairs()[:, :3]))
    preferring = trainer_of({"name": "dpo", "policy_model": KEYS}, write(tmp_path / "pairs", pairs()), steps=3)
    fit(tmp_path, [{"trainer": tuning}, {"trainer": preferring}])
    tuned = load_mdl("out/checkpoint_2.mdl")["model"]
    torch.testing.assert_close(half_of("out/checkpoint_3.mdl", "ref_model."), tuned, rtol=0, atol=0)
    assert not torch.equal(
        half_of("out/checkpoint_3.mdl", "policy_model.")["model.ln_f.bias"], tuned["model.ln_f.bias"]
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dpo": {"bta": 1}}, "dpo.bta: unknown key. Did you mean 'beta'"),
        ({"dpo": {"beta": 0}}, "dpo.beta must be positive"),
        ({"dpo": {"loss_type": "kto"}}, "dpo.loss_type: expected 'sigmoid' or"),
        ({"policy_model": {"name": "bert"}}, "policy_model.name is 'bert'"),
        ({"policy_model": {"hiden_size": 8}}, "policy_model.hiden_size: unknown key. Did you mean 'hidden_size'"),
        ({"policy_model": {"use_ffn_bias": "no"}}, "policy_model.use_ffn_bias: expected true or false"),
        ({"policy_model": KEYS | {"num_heads": 3}}, "policy_model: hidden_size=16 must be a multiple"),
        ({"policy_model": {"pretrained": "a", "vocab_size": 8}}, "Beside `pretrained`, a key of policy_model is"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        DPOModel(**{"policy_model": KEYS} | keys)


def test_keys_without_effect_are_named():
    keys, idle = DPOModel._from_file({"policy_model": KEYS | {"loss_weight": 0.5, "fp16_type": "cbfloat16"}})
    assert (keys, idle) == ({"policy_model": KEYS}, ["policy_model.loss_weight", "policy_model.fp16_type"])
    with pytest.warns(UserWarning, match="dpop_penalty_weight has no effect"):
        build(dpop_penalty_weight=1)


def test_the_loader_names_the_rows_and_restarts(tmp_path):
    folder, order = write(tmp_path / "d", pairs(7)[:, ::-1]), NAMES[::-1]
    (tmp_path / "d/data_params.json").write_text(json.dumps({"features": order}))
    first = next(iter(DpoHDF5DataProcessor(data_dir=folder, batch_size=7).create_dataloader()))
    assert list(first) == NAMES
    np.testing.assert_array_equal(torch.stack([*first.values()], 1), pairs(7))
    assert_restarts_exactly(lambda: DpoHDF5DataProcessor(data_dir=folder, batch_size=2, shuffle=True, shuffle_seed=3))


def test_bad_data_is_reported_with_its_file(tmp_path):
    rows = pairs()
    with pytest.raises(ValueError, match=r"a\.h5 is int32 of shape \[4, 3, 8\].*\[samples, 6, length\]"):
        DpoHDF5DataProcessor(data_dir=write(tmp_path / "text", rows[:, :3]), batch_size=2).create_dataloader()
    rows[2, 5, 1] = 32
    with pytest.raises(ValueError, match=r"a\.h5: sample 2, position 1, has the label 32"):
        DpoHDF5DataProcessor(data_dir=write(tmp_path / "d", rows), batch_size=2, vocab_size=32).create_dataloader()


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped("dpo/params_zephyr_7b_dpo.yaml"))
def test_the_shipped_file(shared, capsys, tmp_path, name):
    def shrink(model, loaders):
        model["policy_model"] |= SIZES | {"rotary_dim": 8, "extra_attention_params": {"num_kv_groups": 1}}
        folder = write(tmp_path / "d", pairs())
        for loader in loaders:
            loader["data_dir"] = folder

    found = check_shipped(shared, capsys, name, shrink)
    assert found["loss"][0] == pytest.approx(math.log(2), abs=1e-3)
    assert {"reward_margins", "validate_0/eval/rewards_accuracies"} <= found.keys()
