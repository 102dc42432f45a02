"""Compares what `plan` estimates for workload W with what a run of it measures. Each is a fresh process."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def output_of(*command: str) -> dict:
    return json.loads(subprocess.run([sys.executable, *command], cwd=HERE, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=["disk", "host", "plain"])
    for name, default in (("layers", 16), ("hidden", 1024), ("batch", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args())
    for run in sizes.pop("runs"):
        strategy = "auto" if run == "plain" else {"class_path": "WSEStrategy", "init_args": {"memoryx": run}}
        recipe = {"model": {"class_path": "workload_w.Planned", "init_args": sizes}, "trainer": {"strategy": strategy}}
        local = output_of("-m", "lightning_wse", "plan", "--config", json.dumps(recipe), "--json")["phases"][0]["local"]
        measured = output_of("workload_w.py", run, "--steps=4", *(f"--{name}={size}" for name, size in sizes.items()))
        seconds = f"{local['step_seconds']:.1f}; {measured['seconds']:.1f}"
        print(
            f"| {run} | {seconds} | {local['peak_rss_bytes'] / 1e9:.2f}; {measured['peak_rss'] / 1e9:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
