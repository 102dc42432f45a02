"""`lightning-wse data_processor benchmark`: how fast a recipe's loaders give batches, with no model."""

import argparse
import contextlib
import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from lightning_wse.data import DataProcessor, PlainProcessor, ProcessorDataModule, ScheduledDataModule
from lightning_wse.loggers._rates import samples_in
from lightning_wse.recipe._commands import _unrun
from lightning_wse.recipe._errors import UsageError, under_key
from lightning_wse.recipe._phase import Phase
from lightning_wse.streaming._sizes import format_size


def add_action(actions: Any) -> None:
    summary = "Time the loaders of a Model Zoo file or a native recipe, without its model."
    parser = actions.add_parser("benchmark", help=summary, description=summary, allow_abbrev=False)
    parser.usage = "%(prog)s RECIPE [options]"
    add = parser.add_argument
    add("--num_epochs", type=int, default=1, metavar="N", help="Passes over each loader. By default 1.")
    add("--steps_per_epoch", type=int, default=100, metavar="N", help="The most batches in a pass. By default 100.")
    add("--sampling_frequency", type=int, metavar="N", help="Also give the rate over every N batches.")
    add(
        "--profile_activities",
        nargs="+",
        choices=("cpu", "memory"),
        default=[],
        help="Also give the CPU time or the peak resident memory, of this process and its workers together.",
    )
    add("--json", action="store_true", help="Print JSON.")
    parser.set_defaults(with_recipe=_run)


def _run(options: argparse.Namespace, args: Sequence[str]) -> None:
    for name in ("num_epochs", "steps_per_epoch", "sampling_frequency"):
        if (value := getattr(options, name)) is not None and not 0 < value <= sys.maxsize:
            raise UsageError(f"--{name} is {value}. Give a count of 1 or more.")
    if not args:
        raise UsageError("Name a recipe, as in: lightning-wse data_processor benchmark params.yaml")
    reports, stdout = [], sys.stdout
    # Standard output is the report's alone, whatever the user's modules print.
    with contextlib.redirect_stdout(sys.stderr):
        for phase in _unrun(args).phases:
            with phase.placing_errors():
                for split, processor in _processors(phase):
                    with under_key(f"data.{split}"):
                        found = _measured(processor, split, options)
                    reports.append({"phase": phase.index + 1, "split": split, **found})
                    if not options.json:
                        print(_as_text(reports[-1]), file=stdout, flush=True)
    if options.json:
        print(json.dumps({"loaders": reports}, indent=2))


def _processors(phase: Phase) -> Iterator[tuple[str, DataProcessor]]:
    data = phase.builder.build_data()
    data = data.data if isinstance(data, ScheduledDataModule) else data
    if not isinstance(data, ProcessorDataModule) or not any(data._processors.values()):
        raise UsageError("data: there is no data processor to time. It takes a ProcessorDataModule with at least one.")
    data.prepare_data()
    for split, given in data._processors.items():
        if isinstance(given, list):
            yield from ((f"{split}[{number}]", each) for number, each in enumerate(given))
        elif given is not None:
            yield split, given


def _measured(processor: DataProcessor, split: str, options: argparse.Namespace) -> dict[str, Any]:
    cpu, started = _cpu_seconds(), time.perf_counter()
    loader = processor.create_dataloader(rewind=split != "train")
    opening, peak = time.perf_counter() - started, 0
    steps: list[tuple[int, float]] = []  # Each batch's samples, and the wait for it.
    for _ in range(options.num_epochs):
        started = time.perf_counter()
        for batch in itertools.islice(loader, options.steps_per_epoch):
            steps.append((samples_in(batch), time.perf_counter() - started))
            if "memory" in options.profile_activities:
                peak = max(peak, sum(each.memory_info().rss for each in _processes()))
            started = time.perf_counter()
    if not steps:
        raise ValueError("the loader gives no batch.")
    report = {
        "data_processor": (processor._kind if isinstance(processor, PlainProcessor) else type(processor)).__name__,
        "batches": len(steps),
        "samples": sum(samples for samples, _ in steps),
        "seconds_to_open": opening,
        "seconds_to_first_batch": steps[0][1],
        # The first batch waits for the workers to start.
        "samples_per_second": _rate(steps[1:] or steps),
    }
    if every := options.sampling_frequency:
        report["sampled_samples_per_second"] = [_rate(steps[at : at + every]) for at in range(0, len(steps), every)]
    if "cpu" in options.profile_activities:
        report["cpu_seconds"] = _cpu_seconds() - cpu
    return report | ({"peak_rss_bytes": peak} if peak else {})


def _rate(steps: Sequence[tuple[int, float]]) -> float:
    return sum(samples for samples, _ in steps) / sum(seconds for _, seconds in steps)


def _processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _cpu_seconds() -> float:
    """A worker that has ended counts among its parent's children."""
    times = [each.cpu_times() for each in _processes()]
    return float(sum(each.user + each.system + each.children_user + each.children_system for each in times))


def _as_text(report: dict[str, Any]) -> str:
    lines = [
        "Phase {phase}, {split}: {data_processor}",
        "  {samples_per_second:,.1f} samples a second, over {batches:,} batches with {samples:,} samples",
        "  {seconds_to_open:.3f} s to open the data, and {seconds_to_first_batch:.3f} s more to the first batch",
    ]
    lines = [each.format_map(report) for each in lines]
    if rates := report.get("sampled_samples_per_second"):
        lines.append(f"  In turn: {', '.join(f'{each:.1f}' for each in rates)}")
    if "cpu_seconds" in report:
        lines.append(f"  {report['cpu_seconds']:.2f} s of CPU time")
    if "peak_rss_bytes" in report:
        lines.append(f"  {format_size(report['peak_rss_bytes'])} resident at most")
    return "\n".join(lines)
