"""Runs workload W beside plain Lightning in alternating fresh processes, and prints the medians."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

WORKLOAD = Path(__file__).with_name("workload_w.py")


def measure(run: str, options: list[str]) -> dict:
    process = subprocess.run([sys.executable, WORKLOAD, run, *options], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"The {run} run failed:\n{process.stderr}")
    result = json.loads(process.stdout.splitlines()[-1])
    steps = " ".join(f"{seconds:.1f}" for seconds in result["steps"])
    print(f"{run:<6} steps {steps} s, peak RSS {result['peak_rss'] / 1e9:.2f} GB", file=sys.stderr, flush=True)
    return result


def report(run: str, results: list[dict], plain: list[dict]) -> str:
    """Ratios are taken within each pair, because a machine's speed drifts between pairs."""
    pairs = list(zip(results, plain, strict=True))
    speeds = sorted(theirs["seconds"] / ours["seconds"] for ours, theirs in pairs)
    memory = statistics.median(ours["peak_rss"] / theirs["peak_rss"] for ours, theirs in pairs)
    drift = max(abs(a - b) for ours, theirs in pairs for a, b in zip(ours["losses"], theirs["losses"], strict=True))
    cells = [
        run,
        f"{statistics.median(result['seconds'] for result in results):.1f}",
        f"{statistics.median(speeds):.2f} ({speeds[0]:.2f} to {speeds[-1]:.2f})",
        f"{statistics.median(result['peak_rss'] for result in results) / 1e9:.2f}",
        f"{memory:.2f}",
        f"{drift:g}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to workload_w.py.")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--runs", nargs="+", default=["disk", "host"], choices=["disk", "host", "copy"])
    arguments, options = parser.parse_known_args()

    # Plain runs between the first two, so that each of them has it as a neighbour in time.
    order = [arguments.runs[0], "plain", *arguments.runs[1:]]
    results: dict[str, list[dict]] = {run: [] for run in ("plain", *arguments.runs)}
    for _ in range(arguments.pairs):
        for run in order:
            results[run].append(measure(run, options))
        order.reverse()

    print("| Run | Seconds a step | Speed against plain | Peak RSS, GB | RSS against plain | Largest loss difference |")
    print("| --- | --- | --- | --- | --- | --- |")
    for run, measured in results.items():
        print(report(run, measured, results["plain"]))


if __name__ == "__main__":
    main()
