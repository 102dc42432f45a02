"""Lets the live model write programs, and tests them on request."""

from pathlib import Path
from typing import Any

from lightning_wse._schema import filled
from lightning_wse.callbacks._harness import Harness
from lightning_wse.evals._arguments import BigCodeArgs
from lightning_wse.evals._code_tasks import CodeTask, names_of
from lightning_wse.evals._runner import Runner


class BigCodeEvalHarness(Harness):
    """Saves generations and references for HumanEval and MBPP and, with `allow_code_execution`, logs pass@k.

    Args:
        bigcode_args: `tasks`, and the other options of BigCode's harness, such as `n_samples` and `load_data_path`.
    """

    _scope = "bigcode"

    def __init__(self, bigcode_args: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._args = filled(BigCodeArgs, bigcode_args, "bigcode_args")
        self._names = names_of(self._args)
        self._idle += self._args.notices()

    def _load(self, runner: Runner) -> None:
        self._tasks = [CodeTask(name, self._args, runner) for name in self._names]

    def _evaluate(self, runner: Runner, folder: Path, step: int) -> tuple[dict[str, float], dict[Path, Any]]:
        args, results = self._args, {}
        files: dict[Path, Any] = {}

        def path(name: str, *parts: object) -> Path:
            return (folder / name).with_stem("_".join(map(str, (Path(name).stem, *parts, step))))

        for task in self._tasks:
            programs = task.programs(runner)
            if args.save_generations:
                files[path(args.save_generations_path, task.name)] = programs
            if args.save_references:
                files[path(args.save_references_path, task.name)] = [each.tests for each in task.problems]
            if args.scores:
                results[task.name] = files.setdefault(path(args.metric_output_path), {})[task.name] = task.score(
                    programs
                )
        return {f"{name}/{key}": value for name, own in results.items() for key, value in own.items()}, files
