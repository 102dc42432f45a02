"""Scores the live model with lm-evaluation-harness."""

from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_wse._schema import filled
from lightning_wse.callbacks._harness import Harness
from lightning_wse.evals._arguments import EleutherArgs
from lightning_wse.evals._runner import Runner


class EleutherEvalHarness(Harness):
    """Logs `<scope>/<task>/<metric>`, and writes `results_<step>.json`.

    Args:
        eeh_args: `tasks`, and lm-eval's other options, such as `num_fewshot`, `limit` and `include_path`.
    """

    _scope = "eleuther"

    def __init__(self, eeh_args: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._args = filled(EleutherArgs, eeh_args, "eeh_args")
        self._idle += self._args.notices()

    def _load(self, runner: Runner) -> None:
        from lightning_wse.evals._eleuther import Tasks

        self._tasks = Tasks(self._args, runner)
        if idle := self._tasks.idle:
            rank_zero_warn(
                f"EleutherEvalHarness: no task reads eeh_args.{', '.join(idle)}. They are for tasks that generate, and "
                "top_k and top_p need a temperature above 0."
            )

    def _evaluate(self, runner: Runner, folder: Path, step: int) -> tuple[dict[str, float], dict[Path, Any]]:
        from lightning_wse.evals._eleuther import metrics_of

        results, folder = self._tasks.evaluate(runner), folder / (self._args.output_path or "")
        files = {
            folder / f"samples_{task}_{step}.json": each for task, each in (results.pop("samples", None) or {}).items()
        }
        if self._args.show_config:
            print(results["configs"])
        scores = {} if self._args.predict_only else dict(metrics_of(results))
        if not scores and not self._args.predict_only:
            rank_zero_warn("EleutherEvalHarness: the tasks gave no score. Do their metrics suit their output_type?")
        return scores, files | {folder / f"results_{step}.json": results}
