"""lm-evaluation-harness's tasks, on the live model."""

import fnmatch
import functools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import evaluator, utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from lightning_wse._attempt import attempt
from lightning_wse._schema import unknown
from lightning_wse.evals._arguments import EleutherArgs
from lightning_wse.evals._generation import Sampling
from lightning_wse.evals._runner import Runner

_BUNDLED = Path(__file__).with_name("tasks")
_READ = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
# With these values, a task's other options ask for what happens anyway.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0}
# Loading one runs a program and fetches code from the hub.
_RUN_CODE = ("humaneval*", "mbpp*")


class _LM(TemplateLM):
    """To lm-eval it is one rank. The runner splits the requests, so that prompts do not depend on the ranks."""

    backend = "causal"

    def __init__(self, runner: Runner, seed: int) -> None:
        super().__init__()
        self._runner, self._seed, self.tokenizer = runner, seed, runner.tokens.inner

    @property
    def eot_token_id(self) -> int:
        return self._runner.tokens.eos

    @property
    def prefix_token_id(self) -> int:
        return self._runner.tokens.prefix

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._runner.tokens.encode(string, add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending))

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return list(super().loglikelihood(requests, disable_tqdm=True))

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        if not all(continuation for *_, continuation in requests):
            raise ValueError("A task has an answer of no tokens.")
        return self._runner.score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        shape = self.prefix_token_id, self._runner.max_length, 1
        texts = [utils.get_rolling_token_windows(self.tok_encode(each.args[0]), *shape) for each in requests]
        windows = [[*map(utils.make_disjoint_window, each)] for each in texts]
        scores = iter(self._runner.score([pair for each in windows for pair in each]))
        return [sum(next(scores)[0] for _ in each) for each in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        return self._runner.generate([(each.args[0], *_generating(each.args[1])) for each in requests], self._seed)


def _generating(given: dict[str, Any]) -> tuple[list[str], Sampling]:
    options: dict[str, Any] = dict(normalize_gen_kwargs(given))
    if others := [key for key, value in options.items() if key not in _READ and value != _NEUTRAL.get(key)]:
        raise ValueError(f"generation_kwargs: {others[0]} is not available. There are {', '.join(sorted(_READ))}.")
    temperature = options.get("temperature", 1.0) if options["do_sample"] else 0.0
    return options["until"], Sampling(options["max_gen_toks"], temperature, options.get("top_k"), options.get("top_p"))


@functools.cache
def _with_built_ins(include_path: tuple[str, ...]) -> TaskManager:
    """Indexing them takes many seconds."""
    return TaskManager(include_path=list(include_path))


class Tasks:
    """Making one loads every task's data, and checks it against the model."""

    def __init__(self, args: EleutherArgs, runner: Runner) -> None:
        self._args = args
        if args.apply_chat_template and not getattr(runner.tokens.inner, "chat_template", None):
            raise ValueError("eeh_args.apply_chat_template: the tokenizer has no chat template.")
        manager, specs = _resolved(args)
        self._loaded = attempt("eeh_args.tasks: cannot load them", manager.load, specs)
        overrides = {"max_gen_toks": args.max_tokens, "temperature": args.temperature}
        overrides |= {"top_k": args.top_k, "top_p": args.top_p}
        overrides["do_sample"] = None if args.temperature is None else args.temperature > 0
        samplings = []
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) and not args.confirm_run_unsafe_code:
                raise ValueError(
                    f"eeh_args.tasks: {name} runs generated code. To accept that, set confirm_run_unsafe_code."
                )
            if task.get_config("output_type") == "generate_until":
                task.set_config(
                    "generation_kwargs", {key: each for key, each in overrides.items() if each is not None}, update=True
                )
                samplings.append(_generating(task.config.generation_kwargs)[1])
                runner.check_room(samplings[-1])
            if args.predict_only:
                task.override_metric("bypass")
            # As in lm-eval, a task that asks for no examples gets none.
            own = task.get_config("num_fewshot")
            task.set_config("num_fewshot", own or 0 if args.num_fewshot is None or own == 0 else args.num_fewshot)
            limit = evaluator.get_sample_size(task, args.limit)
            attempt(f"eeh_args.tasks: {name} cannot make its prompts", task.build_all_requests, limit=limit)
        unread = ["top_k", "top_p"] * (not any(each.temperature for each in samplings))
        unread += ["max_tokens", "temperature"] * (not samplings)
        self.idle = [name for name in unread if getattr(args, name)]

    def evaluate(self, runner: Runner) -> dict[str, Any]:
        args, (python, numpy, sampling, fewshot) = self._args, self._args.seeds
        random.seed(python)
        np.random.seed(numpy)
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(fewshot)
        passed = ("limit", "write_out", "system_instruction", "apply_chat_template", "fewshot_as_multiturn")
        results = evaluator.evaluate(
            lm=_LM(runner, sampling),
            task_dict=self._loaded,
            bootstrap_iters=0,
            log_samples=args.log_samples or args.predict_only,
            confirm_run_unsafe_code=args.confirm_run_unsafe_code,
            **{key: getattr(args, key) for key in passed},
        )
        return dict(results or {})


def _resolved(args: EleutherArgs) -> tuple[TaskManager, list[Any]]:
    given = [each.strip() for each in args.tasks.split(",")] if isinstance(args.tasks, str) else args.tasks
    if args.include_path and not Path(args.include_path).is_dir():
        raise ValueError(f"eeh_args.include_path: {args.include_path} is not a folder.")
    paths = (str(_BUNDLED), *filter(None, [args.include_path]))
    manager, specs = TaskManager(include_path=list(paths), include_defaults=False), []
    for spec in filter(None, given):
        if not isinstance(spec, str) or Path(spec).is_file():
            specs.append(spec)
        elif Path(spec).is_dir() and (files := sorted(Path(spec).glob("*.yaml"))):
            specs += map(str, files)
        elif spec.endswith((".yaml", ".yml")):
            raise ValueError(f"eeh_args.tasks: there is no file {spec}.")
        else:
            local = manager.match_tasks([spec])
            manager = manager if local else _with_built_ins(paths)
            if not (names := local or manager.match_tasks([spec])):
                hint = str(unknown("eeh_args.tasks", spec, manager.all_tasks, f"task {spec!r}"))
                raise ValueError(hint.partition(" There are")[0])
            risky = [name for name in names for pattern in _RUN_CODE if fnmatch.fnmatch(name, pattern)]
            if risky and not local and not args.confirm_run_unsafe_code:
                raise ValueError(
                    f"eeh_args.tasks: {risky[0]} runs generated code. Use BigCodeEvalHarness, or set "
                    "confirm_run_unsafe_code."
                )
            specs += names
    return manager, list({str(each): each for each in specs}.values())


def metrics_of(results: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for task, values in results["results"].items():
        for key, value in values.items():
            if "," in key and isinstance(value, (int, float, np.number)):
                yield f"{task}/{key.removesuffix(',none')}", float(value)
