"""Runs streaming beside plain Lightning and its peers in alternating fresh processes, and prints the medians."""

import argparse
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from plot import bars

HERE = Path(__file__).parent


class Case(NamedTuple):
    # Each run's label and its arguments, in an order that makes neighbours of those that are compared.
    runs: dict[str, str]
    # The labels that speeds are given against. Memory and losses are compared with the first.
    against: tuple[str, ...] = ()
    options: str = ""
    script: str = "workload_w.py"
    is_single: bool = False


PLAIN, PEER = "Plain Lightning", "DeepSpeed ZeRO-Infinity"
CASES = {
    "w": Case(
        {
            PEER: "deepspeed",
            "Disk tier": "disk",
            PLAIN: "plain",
            "Host tier": "host",
            "Plain, fused AdamW": "plain --fused",
        },
        (PLAIN, PEER),
    ),
    "small": Case(
        {PLAIN: "plain", "Default strategy": "auto"},
        (PLAIN,),
        """--hidden 128 --layers 4 --shape '{"vocab_size": 1024}' --steps 60""",
    ),
    "depth": Case({"4 layers": "disk --layers 4", "40 layers": "disk --layers 40"}, ("4 layers",), "--steps 3"),
    "beyond-ram": Case(
        {"Default strategy": "auto"}, options="--hidden 2048 --layers 40 --batch 1 --steps 4 --finish", is_single=True
    ),
    "long-context": Case({"Default strategy": "auto"}, script="long_context.py", is_single=True),
    "compile": Case(
        {"Eager": "auto", "compile_blocks": "compiled"},
        ("Eager",),
        "--length 256 --batch 8 --vocabulary 1024 --steps 12",
        "long_context.py",
    ),
}

_LLAMAS = {
    "1B": (16, 2048, {"intermediate_size": 8192, "num_attention_heads": 32, "tie_word_embeddings": True}),
    "8B": (32, 4096, {"intermediate_size": 14336, "num_attention_heads": 32}),
}
_SHARED = {"vocab_size": 32_000, "num_key_value_heads": 8}
_GPU_RUNS = {"Resident": "plain", "Host tier": "host", "FSDP2 with CPU offload": "fsdp2", "8 GiB budget": "host-8GiB"}
GPU_CASES = {
    f"{name}-{batch * 2}K": Case(
        _GPU_RUNS,
        ("Resident", "FSDP2 with CPU offload"),
        f"--accelerator cuda --precision bf16-mixed --fused --recompute --length 2048 --batch {batch} "
        f"--layers {layers} --hidden {hidden} --shape '{json.dumps(shape | _SHARED)}'",
    )
    for name, (layers, hidden, shape) in _LLAMAS.items()
    for batch in (4, 16)
}


def measure(python: str, script: str, arguments: list[str]) -> dict | None:
    """None if the run does not fit in memory."""
    # DeepSpeed builds its kernels with the ninja of its own environment.
    environment = os.environ | {"PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run([python, HERE / script, *arguments], capture_output=True, text=True, env=environment)
    is_short = any(words in process.stderr for words in ("out of memory", "Not enough host memory"))
    if process.returncode == -signal.SIGKILL or (process.returncode and is_short):
        return None
    if process.returncode:
        sys.exit(f"{script} {shlex.join(arguments)} failed:\n{process.stderr}")
    result = next(json.loads(line) for line in reversed(process.stdout.splitlines()) if line.startswith('{"seconds"'))
    steps = " ".join(f"{seconds:.3g}" for seconds in result["steps"][:6])
    print(f"{arguments[0]:<10} steps {steps} s, peak RSS {result['peak_rss'] / 1e9:.2f} GB", file=sys.stderr)
    return result


def run_case(case: Case, rounds: int, peer_python: str | None, options: list[str]) -> dict[str, list[dict]]:
    order = [label for label in case.runs if label != PEER or peer_python]
    results: dict[str, list[dict]] = {label: [] for label in order}
    for _ in range(1 if case.is_single else rounds):
        for label in list(order):
            arguments = [*shlex.split(f"{case.runs[label]} {case.options}"), *options]
            if result := measure(peer_python if label == PEER else sys.executable, case.script, arguments):
                results[label].append(result)
            else:
                print(f"{label} does not fit in memory, or was killed.\n")
                order.remove(label)
                del results[label]
        order.reverse()
    return results


def median(results: list[dict], key: str) -> float:
    return statistics.median(result[key] for result in results)


def cells(ours: list[dict], bases: dict[str, list[dict]]) -> dict[str, str]:
    """Ratios are taken within each round, because a machine's speed drifts between rounds."""
    row = {"Seconds a step": f"{median(ours, 'seconds'):.3g}"}
    for label, theirs in bases.items():
        speeds = sorted(base["seconds"] / own["seconds"] for own, base in zip(ours, theirs, strict=True))
        row[f"Speed against {label}"] = f"{statistics.median(speeds):.2f} ({speeds[0]:.2f} to {speeds[-1]:.2f})"
    sizes = {"peak_rss": "Peak RSS", "read": "Read a step", "written": "Written a step"}
    sizes |= {"peak_device": "Peak on the GPU"} if ours[0]["peak_device"] else {}
    sizes |= {"saved": "Saved weights"} if "saved" in ours[0] else {}
    row |= {f"{title}, GB": f"{median(ours, key) / 1e9:.2f}" for key, title in sizes.items()}
    for label, theirs in list(bases.items())[:1]:
        row[f"RSS against {label}"] = f"{median(ours, 'peak_rss') / median(theirs, 'peak_rss'):.3f}"
        losses = zip(ours[0]["losses"], theirs[0]["losses"], strict=True)
        row["Largest loss difference"] = f"{max(abs(own - base) for own, base in losses):.2g}"
    return row


def table(case: Case, results: dict[str, list[dict]]) -> str:
    bases = {label: results[label] for label in case.against if label in results}
    rows = [{"Run": label} | cells(measured, bases) for label, measured in results.items()]
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def disk_rates(nbytes: int = 2**32) -> str:
    """Of the temporary folder, which the disk tier uses, past the kernel's file cache."""
    block = os.urandom(2**24)
    with tempfile.TemporaryFile(buffering=0) as file:
        start = time.perf_counter()
        written = sum(file.write(block) for _ in range(nbytes // len(block)))
        os.fsync(file.fileno())
        writing = time.perf_counter() - start
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        start, buffer = time.perf_counter(), bytearray(block)
        read = sum(iter(lambda: file.readinto(buffer), 0))
        reading = time.perf_counter() - start
    return f"The disk reads {read / reading / 1e9:.2f} GB/s and writes {written / writing / 1e9:.2f} GB/s."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to each run's script.")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *GPU_CASES], help="by default, all that can run here")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-python", help="the interpreter of an environment that has DeepSpeed")
    parser.add_argument("--plot", type=Path, help="an SVG file for the figures of workload W")
    arguments, options = parser.parse_known_args()
    names = arguments.cases or [*CASES, *(GPU_CASES if has_gpu() else ())]
    if options and not arguments.cases:
        parser.error(f"{shlex.join(options)} may not suit every case. Name the cases with --cases.")
    if arguments.plot and "w" not in names:
        parser.error("--plot draws the case w. Add it to --cases.")
    if "w" in names and not arguments.peer_python:
        print("DeepSpeed is left out, since there is no --peer-python.\n")

    for name in names:
        case = (CASES | GPU_CASES)[name]
        results = run_case(case, arguments.rounds, arguments.peer_python, options)
        print(f"## {name}\n\n{table(case, results)}\n", flush=True)
        if name == "beyond-ram":
            print(f"{disk_rates()}\n")
        if name == "w" and arguments.plot:
            panels = {
                "Seconds a step": {label: median(runs, "seconds") for label, runs in results.items()},
                "Peak RSS, GB": {label: median(runs, "peak_rss") / 1e9 for label, runs in results.items()},
            }
            arguments.plot.write_text(bars(panels, ours={"Disk tier", "Host tier"}))


def has_gpu() -> bool:
    """Asked in another process, since a child's peak RSS starts from its parent's."""
    return not subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode


if __name__ == "__main__":
    main()
