"""HumanEval and MBPP, with the prompts and stops of BigCode's harness."""

import json
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from lightning_wse._attempt import attempt
from lightning_wse._schema import unknown
from lightning_wse.evals import _execution, _ranks
from lightning_wse.evals._arguments import BigCodeArgs
from lightning_wse.evals._generation import Sampling
from lightning_wse.evals._runner import Runner


class Problem(NamedTuple):
    prompt: str
    tests: str
    solution: str


def _humaneval(row: dict[str, Any]) -> Problem:
    tests = f"\n{row['test']}\ncheck({row['entry_point']})"
    return Problem(row["prompt"].strip(), tests, row["prompt"] + row["canonical_solution"])


def _mbpp(row: dict[str, Any]) -> Problem:
    text, tests = row["text"] if "text" in row else row["prompt"], row["test_list"]
    setup = [*row.get("test_imports", ()), row.get("test_setup_code", "")]
    return Problem(f'"""\n{text}\n{tests[0]}\n"""\n', "\n".join(filter(None, [*setup, *tests])), row["code"])


class _Kind(NamedTuple):
    dataset: str
    problem: Callable[[dict[str, Any]], Problem]
    stops: tuple[str, ...]


_KINDS = {
    "humaneval": _Kind(
        "openai/openai_humaneval",
        _humaneval,
        ("\nclass", "\ndef", "\n#", "\n@", "\nprint", "\nif", "\n```", "<file_sep>"),
    ),
    "mbpp": _Kind(
        "google-research-datasets/mbpp", _mbpp, ("\nclass", "\nassert", '\n"""', "\nprint", "\nif", "\n<|/", "\n```")
    ),
}


def names_of(args: BigCodeArgs) -> list[str]:
    names = [each.strip() for each in (args.tasks.split(",") if isinstance(args.tasks, str) else args.tasks)]
    for name in set(names or [""]) - _KINDS.keys():
        raise unknown("bigcode_args.tasks", name, _KINDS, f"task {name!r}")
    if len(names) > 1 and (isinstance(args.load_data_path, str) or args.load_generations_path):
        raise ValueError("bigcode_args: one file cannot serve several tasks. Give load_data_path as {task: file}.")
    for name in args.load_data_path.keys() - {*names} if isinstance(args.load_data_path, dict) else ():
        raise unknown("bigcode_args.load_data_path", name, names, f"task {name!r}")
    return names


class CodeTask:
    """Making one loads its problems."""

    def __init__(self, name: str, args: BigCodeArgs, runner: Runner) -> None:
        self.name, self._args, self._kind = name, args, _KINDS[name]
        end = None if args.limit is None else args.limit_start + int(args.limit)
        self.problems = self._load()[args.limit_start : end]
        if not self.problems:
            raise ValueError(f"bigcode_args: {name} has no problem from number {args.limit_start} on.")
        temperature = (0.2 if args.temperature is None else args.temperature) if args.do_sample else 0.0
        most = args.max_tokens or min(512, runner.max_length // 2)
        self._sampling = Sampling(most, temperature, args.top_k, args.top_p or 0.95)
        runner.check_room(self._sampling)
        self._given = [[each.solution] for each in self.problems] if args.check_references else self._loaded_programs()

    def _load(self) -> list[Problem]:
        import datasets

        given = self._args.load_data_path
        path = given.get(self.name) if isinstance(given, dict) else given
        if path is None:
            what = f"bigcode_args.tasks: cannot fetch {self._kind.dataset}; name a copy with load_data_path"
            rows = attempt(what, datasets.load_dataset, self._kind.dataset, split="test")
        elif not os.path.isfile(path):
            raise ValueError(f"bigcode_args.load_data_path: there is no file {path}.")
        else:
            read = datasets.Dataset.from_parquet if path.endswith(".parquet") else datasets.Dataset.from_json
            rows = attempt(f"bigcode_args.load_data_path: cannot read {path}", read, path)
        what = f"{path or self._kind.dataset}, record {{}}: it is no problem of {self.name}"
        return [attempt(what.replace("{}", str(number)), self._kind.problem, row) for number, row in enumerate(rows, 1)]

    def _loaded_programs(self) -> list[list[str]] | None:
        if (path := self._args.load_generations_path) is None:
            return None
        found = attempt(f"bigcode_args.load_generations_path: {path}", lambda: json.loads(Path(path).read_bytes()))
        fits = isinstance(found, list) and len(found) == len(self.problems)
        if not fits or not all(
            isinstance(own, list) and own and all(isinstance(each, str) for each in own) for own in found
        ):
            raise ValueError(f"{path} must list, for each of the {len(self.problems)} problems, a list of programs.")
        return list(found)

    def programs(self, runner: Runner) -> list[list[str]]:
        """For each problem: its prompt with each completion."""
        if self._given is not None:
            return self._given
        args = self._args
        stops = self._kind.stops if args.postprocess else ()
        requests = [
            (args.prefix + each.prompt, stops, self._sampling) for each in self.problems for _ in range(args.n_samples)
        ]
        texts = iter(runner.generate(requests, args.seed))
        return [[each.prompt + next(texts) for _ in range(args.n_samples)] for each in self.problems]

    def score(self, programs: list[list[str]]) -> dict[str, float]:
        whole = [
            f"{each}\n{problem.tests}" for problem, own in zip(self.problems, programs, strict=True) for each in own
        ]

        def work(share: slice) -> dict[int, bool]:
            numbers = range(len(whole))[share]
            with ThreadPoolExecutor(max(min(len(os.sched_getaffinity(0)) // _ranks.place()[1], 8), 1)) as pool:
                passed = pool.map(lambda number: _execution.passes(whole[number], self._args.timeout), numbers)
                return dict(zip(numbers, passed, strict=True))

        passed = iter(_ranks.shared(len(whole), work))
        counts = [(len(own), sum(next(passed) for _ in own)) for own in programs]
        possible = [k for k in (1, 10, 100) if k <= min(counts)[0]]
        return {f"pass@{k}": sum(pass_at(k, *each) for each in counts) / len(counts) for k in possible}


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of the samples include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
