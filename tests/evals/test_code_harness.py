"""HumanEval and MBPP."""

import json
import time
from pathlib import Path

import psutil
import pytest
from eval_parts import Module, save_model, validate

from lightning_wse.callbacks import BigCodeEvalHarness

MBPP = {
    "text": "Double it.",
    "code": "def f(x):\n    return 2 * x",
    "test_list": ["assert f(2) == 4"],
    "test_setup_code": "",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("model")
    Path("mbpp.jsonl").write_text(json.dumps(MBPP))
    common = {"tasks": "mbpp", "load_data_path": "mbpp.jsonl"}
    return lambda **args: validate(Module("model", "native"), BigCodeEvalHarness(common | args), tmp_path)


def scored(run, *programs):
    Path("given.json").write_text(json.dumps([programs]))
    return run(load_generations_path="given.json", allow_code_execution=True, timeout=1)


@pytest.mark.parametrize("limit", [12, pytest.param(None, marks=pytest.mark.slow)])
def test_humanevals_own_solutions_pass(run, shared, limit):
    path = str(shared / "corpus/eval/humaneval_test.jsonl")
    scores = run(tasks="humaneval", load_data_path=path, limit=limit, check_references=True, allow_code_execution=True)
    assert scores == {"bigcode_0/humaneval/pass@1": 1}


def test_scenario_24_bad_programs_fail_without_harm(run):
    right = MBPP["code"]
    bad = [
        "def f(x): return x",
        f"{right}\nwhile True: pass",
        f"{right}\nx = bytearray(2**31)",
        f"{right}\nfor _ in range(9999): print('x' * 9999)",
        "raise SystemExit(0)",
        "import os; os._exit(0)",
        f"{right}\ninput()",
        "import subprocess; subprocess.Popen(['sleep', '987']); open('left', 'w')",
    ]
    scores = scored(run, right, right, *bad)
    assert scores == {"bigcode_0/mbpp/pass@1": pytest.approx(0.2), "bigcode_0/mbpp/pass@10": 1}
    time.sleep(0.1)
    assert ["sleep", "987"] not in [each.info["cmdline"] for each in psutil.process_iter(["cmdline"])]
    assert not Path("left").exists()


def test_scenario_24_without_the_opt_in_it_only_generates(run):
    assert run(n_samples=3, temperature=1.0, max_tokens=8) == {}
    [programs] = json.loads(Path("bigcode_0/generations_mbpp_0.json").read_text())
    assert len({*programs}) == 3
    assert all(each.startswith('"""\nDouble it.\nassert f(2) == 4\n"""\n') for each in programs)
    assert json.loads(Path("bigcode_0/references_mbpp_0.json").read_text()) == MBPP["test_list"]
    with pytest.raises(ValueError, match="set allow_code_execution"):
        run(generation_only=False)


def test_generated_programs_are_scored(run):
    assert run(allow_code_execution=True, max_tokens=8) == {"bigcode_0/mbpp/pass@1": 0}
    assert json.loads(Path("bigcode_0/evaluation_results_0.json").read_text()) == {"mbpp": {"pass@1": 0}}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"tasks": "mbp"}, "Did you mean 'mbpp'"),
        ({"load_data_path": "gone.jsonl"}, "there is no file gone.jsonl"),
        ({"tasks": "humaneval"}, "record 1: it is no problem of humaneval"),
        ({"n_sample": 2}, "Did you mean 'n_samples'"),
    ],
)
def test_mistakes(run, args, expected):
    with pytest.raises(ValueError, match=expected):
        run(**args)


def test_a_timeout_with_nothing_to_run_is_named():
    assert BigCodeEvalHarness({"tasks": "mbpp", "timeout": 9.0}).notices() == [
        "BigCodeEvalHarness bigcode_args.timeout"
    ]
