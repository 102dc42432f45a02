"""Scores and answers, against lm-eval's own HFLM."""

import json

import numpy as np
import pytest
from eval_parts import answers, evaluate, reference, save_model, slices, write_tasks
from ranks import on_ranks, rank_trainer

TASKS = ["choice", "rolling", "writing"]
DISTIL = "distilbert/distilgpt2"


def assert_same(ours, theirs, atol=2e-3):
    scores, given = ours
    for task, results in theirs["results"].items():
        for key, value in results.items():
            if "," in key and "stderr" not in key:
                assert scores[f"eleuther_0/{task}/{key.removesuffix(',none')}"] == pytest.approx(
                    value, rel=1e-3 if "perplex" in key or "bits" in key else 1e-6
                )
        expected = answers(theirs["samples"][task])
        if isinstance(expected[0][0], str):
            assert given[task] == expected
        else:
            np.testing.assert_allclose(np.array(given[task], float), np.array(expected, float), atol=atol)


@pytest.mark.parametrize(
    ("family", "implementation", "path"),
    [
        ("gpt2", "plain", "plain"),
        ("gpt2", "native", "disk"),
        ("llama", "transformers", "copy"),
        ("llama", "native", "copy"),
        ("mistral", "plain", "host"),
        ("gemma2", "native", "host"),
        ("gemma2", "plain", "disk"),
        ("bloom", "native", "plain"),
        ("bloom", "plain", "plain"),
        ("granite", "plain", "plain"),
    ],
)
@pytest.mark.slow_after_first
def test_every_kind_of_request(tmp_path, family, implementation, path):
    model, folder = save_model(tmp_path / "model", family), write_tasks(tmp_path / "tasks")
    options = {"max_sequence_length": 128}
    ours = evaluate(model, implementation, tmp_path, path, options=options, tasks=TASKS, include_path=folder)
    assert_same(ours, reference(model, folder, TASKS, max_length=128))


@pytest.mark.parametrize("multiturn", [False, True])
@pytest.mark.slow_after_first
def test_examples_and_a_chat_template(tmp_path, multiturn):
    model, folder = save_model(tmp_path / "model"), write_tasks(tmp_path / "tasks")
    args = {
        "num_fewshot": 2,
        "apply_chat_template": True,
        "fewshot_as_multiturn": multiturn,
        "system_instruction": "Hi",
    }
    ours = evaluate(model, "native", tmp_path, tasks="choice, writ*", include_path=folder, **args)
    assert_same(ours, reference(model, folder, ["choice", "writing"], **args))


@pytest.mark.parametrize("implementation", ["native", "plain"])
def test_each_end_token_of_the_model_ends_a_text(tmp_path, implementation):
    model, folder = save_model(tmp_path / "model"), write_tasks(tmp_path / "tasks")
    _, endless = evaluate(model, implementation, tmp_path / "a", tasks="writing", include_path=folder)
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [*range(100, 257)]}))
    _, ended = evaluate(model, implementation, tmp_path / "b", tasks="writing", include_path=folder)
    assert ended != endless
    assert all(long.startswith(short) for [long], [short] in zip(endless["writing"], ended["writing"], strict=True))


def on_two(model, implementation, root, args):
    return evaluate(model, implementation, root, make=rank_trainer, **args)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.slow_after_first
def test_scenario_22_two_ranks_score_as_one(tmp_path, limit):
    model, folder = save_model(tmp_path / "model"), write_tasks(tmp_path / "tasks")
    args = {"tasks": TASKS, "include_path": folder, "limit": limit, "num_fewshot": 1}
    first, second = on_ranks(on_two, model, "native", tmp_path, args)
    assert first[0] == second[0]
    assert_same(first, reference(model, folder, TASKS, limit=limit, num_fewshot=1))


@pytest.mark.parametrize("implementation", ["native", "plain"])
def test_samples_follow_the_seed_and_not_the_batch(tmp_path, implementation):
    model, folder = save_model(tmp_path / "model"), write_tasks(tmp_path / "tasks")

    def texts(name, batch_size=None, **args):
        options = {"options": {"batch_size": batch_size}, "tasks": "writing", "include_path": folder}
        return evaluate(model, implementation, tmp_path / name, "plain", **options, **args)[1]

    first, greedy = texts("a", temperature=1.0), texts("b")
    assert texts("c", 2, temperature=1.0) == first != texts("d", temperature=1.0, seed=5)
    assert texts("e", temperature=1.0, top_k=1) == texts("f", temperature=1.0, top_p=1e-6) == greedy != first


def test_scenario_23_real_slices_give_the_recorded_scores(tmp_path, shared, hub):
    folder = slices(tmp_path, shared / "corpus/eval")
    scores, _ = evaluate(hub(DISTIL), "native", tmp_path, tasks="hellaswag", include_path=folder, limit=25)
    assert [scores[f"eleuther_0/hellaswag/{key}"] for key in ("acc", "acc_norm")] == pytest.approx([0.32, 0.40])


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "limit"), [(["lambada", "piqa", "hellaswag"], 60), (["gsm8k"], 4)])
def test_distilgpt2_on_the_real_slices(tmp_path, shared, hub, tasks, limit):
    folder = slices(tmp_path, shared / "corpus/eval")
    theirs, args = (
        reference(hub(DISTIL), folder, tasks, limit=limit),
        {"tasks": tasks, "include_path": folder, "limit": limit},
    )
    for implementation in ("plain", "native"):
        assert_same(evaluate(DISTIL, implementation, tmp_path / implementation, **args), theirs)
        assert_same(
            on_ranks(on_two, DISTIL, implementation, tmp_path / f"{implementation}2", args, seconds=600)[0], theirs
        )
