"""The harness on the disk tier, against lm-eval's HFLM on the resident model.

python benchmarks/harness.py HELLASWAG_JSONL
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import lightning as L
from lm_eval import evaluator
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from lightning_wse import WSEStrategy
from lightning_wse.callbacks import EleutherEvalHarness

sys.path[:0] = [str(Path(__file__).parents[1] / name) for name in ("tests", "tests/evals")]
from eval_parts import Module, local_copy, tokens  # noqa: E402


class Timed(EleutherEvalHarness):
    def run_validation(self, *args: object) -> None:
        start = time.perf_counter()
        super().run_validation(*args)
        self.seconds = time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch_sizes", type=int, nargs="*", default=[4, 16, 64])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        local_copy(folder, "hellaswag", "hellaswag/hellaswag.yaml", test=args.data.resolve())
        for implementation in ("plain", "native"):
            callback = Timed({"tasks": "hellaswag", "include_path": folder})
            trainer = L.Trainer(
                strategy=WSEStrategy(memoryx="disk"),
                callbacks=[callback],
                default_root_dir=folder,
                limit_val_batches=1,
                enable_progress_bar=False,
            )
            trainer.validate(Module(args.model, implementation), tokens(), verbose=False)
            scores = [round(float(each), 4) for each in trainer.callback_metrics.values()]
            print(f"callback, {implementation}: {callback.seconds:.1f} s, {scores}", flush=True)
        tasks = TaskManager(include_path=folder, include_defaults=False).load("hellaswag")
        tasks["tasks"]["hellaswag"].set_config("num_fewshot", 0)
        for size in args.batch_sizes:
            model, start = HFLM(args.model, device="cpu", batch_size=size), time.perf_counter()
            results = evaluator.evaluate(lm=model, task_dict=tasks, bootstrap_iters=0, log_samples=False)["results"]
            scores = [results["hellaswag"][f"{key},none"] for key in ("acc", "acc_norm")]
            print(f"HFLM, batch size {size}: {time.perf_counter() - start:.1f} s, {scores}", flush=True)


if __name__ == "__main__":
    main()
