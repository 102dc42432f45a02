"""Model Zoo's `eeh_args` and `bigcode_args`."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from lightning_wse._checks import check_at_least, check_counts


@dataclass
class _Common:
    limit: int | float | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        check_counts(1, max_tokens=self.max_tokens, top_k=self.top_k)
        if (self.temperature or 0) < 0 or not (self.top_p is None or 0 < self.top_p <= 1):
            raise ValueError("temperature must be at least 0, and top_p above 0 and at most 1.")
        if self.limit is not None and (self.limit <= 0 or (self.limit > 1 and self.limit % 1)):
            raise ValueError(f"limit is {self.limit}. Give a number of documents, or a share below 1.")


@dataclass
class EleutherArgs(_Common):
    tasks: str | list[Any] = ""
    num_fewshot: int | None = None
    output_path: str | None = None
    include_path: str | None = None
    system_instruction: str | None = None
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = False
    log_samples: bool = False
    write_out: bool = False
    show_config: bool = False
    predict_only: bool = False
    confirm_run_unsafe_code: bool = False
    seed: str | int | list[int] = "0,1234,1234,1234"
    verbosity: str = "INFO"
    use_cache: str | None = None
    cache_requests: str | bool | None = None
    check_integrity: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.tasks.strip(", ") if isinstance(self.tasks, str) else self.tasks):
            raise ValueError("eeh_args.tasks: name at least one task.")
        if self.output_path and os.path.isfile(self.output_path):
            raise ValueError(f"eeh_args.output_path: {self.output_path} is a file. Name a folder.")
        if self.use_cache:
            raise ValueError("eeh_args.use_cache: it would answer for a later model with an earlier one's results.")
        if self.fewshot_as_multiturn and not self.apply_chat_template:
            raise ValueError("eeh_args.fewshot_as_multiturn: it needs apply_chat_template.")
        check_at_least(0, num_fewshot=self.num_fewshot or 0)
        parts = self.seed if isinstance(self.seed, list) else str(self.seed).split(",")
        if len(parts) not in (1, 4) or not all(str(each).strip().isdigit() for each in parts):
            raise ValueError("eeh_args.seed: give one number, or four: for Python, NumPy, torch and few-shot examples.")
        self.seeds = [int(each) for each in parts] * (4 // len(parts))

    def notices(self) -> list[str]:
        idle = [name for name in ("cache_requests", "check_integrity", "trust_remote_code") if getattr(self, name)]
        return [f"eeh_args.{name}" for name in idle + ["verbosity"] * (self.verbosity != "INFO")]


@dataclass
class BigCodeArgs(_Common):
    tasks: str | list[str] = ""
    limit_start: int = 0
    n_samples: int = 1
    do_sample: bool = True
    seed: int = 0
    prefix: str = ""
    instruction_tokens: str | None = None
    prompt: Literal["prompt"] = "prompt"
    postprocess: bool = True
    load_data_path: str | dict[str, str] | None = None
    load_generations_path: str | None = None
    load_generations_intermediate_paths: str | list[str] | None = None
    generation_only: bool | None = None
    allow_code_execution: bool = False
    check_references: bool = False
    timeout: float = 3.0
    save_generations: bool = True
    save_references: bool = True
    save_every_k_tasks: int = -1
    save_generations_path: str = "generations.json"
    save_references_path: str = "references.json"
    metric_output_path: str = "evaluation_results.json"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(1, n_samples=self.n_samples)
        check_at_least(0, limit_start=self.limit_start, seed=self.seed)
        if self.timeout <= 0 or isinstance(self.limit, float):
            raise ValueError("bigcode_args: timeout must be above 0, and limit a whole number.")
        asks = self.generation_only is False or self.check_references or self.load_generations_path
        if asks and (self.generation_only or not self.allow_code_execution):
            raise ValueError(
                "bigcode_args: scoring runs the generated code on this machine. To accept that, set "
                "allow_code_execution, and leave out generation_only."
            )
        if self.save_generations_path == self.save_references_path:
            raise ValueError("bigcode_args: save_generations_path and save_references_path must differ.")
        if self.load_generations_intermediate_paths:
            raise ValueError("bigcode_args.load_generations_intermediate_paths: they would be of another model.")

    @property
    def scores(self) -> bool:
        return self.allow_code_execution and not self.generation_only

    def notices(self) -> list[str]:
        idle = ["save_every_k_tasks"] * (self.save_every_k_tasks != -1)
        idle += ["timeout"] * (self.timeout != BigCodeArgs.timeout and not self.scores)
        idle += ["instruction_tokens"] * bool(self.instruction_tokens)
        idle += [name for name in ("temperature", "top_k", "top_p") if getattr(self, name) and not self.do_sample]
        return [f"bigcode_args.{name}" for name in idle]
