"""Fits the projection's three constants to published measurements, and prints the table of its errors."""

import argparse
import collections
import functools
import json
import math
from pathlib import Path

import torch

from lightning_wse.callbacks._workloads import workload_of
from lightning_wse.models import Gpt2Model
from lightning_wse.wafer._projection import FITTED, Constants, Job, samples_per_second
from lightning_wse.wafer._systems import SYSTEMS
from lightning_wse.wafer._workload import Workload


@functools.cache
def workload(layers: int, hidden: int, heads: int, ffn: int, vocab: int, length: int) -> Workload:
    with torch.device("meta"):
        sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_heads": heads, "filter_size": ffn}
        model = Gpt2Model(vocab_size=vocab, max_position_embeddings=length, **sizes)
        tokens = torch.zeros(1, length, dtype=torch.long)
    return workload_of(model, dict.fromkeys(("input_ids", "labels", "attention_mask"), tokens))


def job(point: dict) -> Job:
    model = point["model"]
    # An encoder that classifies does the work of a decoder that has next to no vocabulary.
    vocab = model["vocab"] if model["arch"] == "decoder" else 2
    counted = workload(model["layers"], model["hidden"], model["heads"], model["ffn"], vocab, point["seq_len"])
    return Job(counted, SYSTEMS[point["system"]], point["num_systems"], point["global_batch"])


def error(point: dict, constants: Constants) -> float:
    return samples_per_second(job(point), constants) / point["value"] - 1


def fit(points: list[dict]) -> Constants:
    """Least squares on logarithms, by Gauss-Newton. Each model counts once, however many points it has."""
    points = [each for each in points if each["system"] == "CS-2"]
    counts = collections.Counter(each["model"]["name"] for each in points)

    def residuals(logs: torch.Tensor) -> torch.Tensor:
        constants = Constants(*logs.exp().tolist())
        values = [math.log1p(error(each, constants)) / counts[each["model"]["name"]] ** 0.5 for each in points]
        return torch.tensor(values, dtype=torch.float64)

    logs = torch.tensor([1e15, 1e11, 1e-2], dtype=torch.float64).log()
    for _ in range(8):
        now = residuals(logs)
        slopes = torch.stack([(residuals(logs + 1e-6 * axis) - now) / 1e-6 for axis in torch.eye(3).double()], 1)
        logs -= torch.linalg.lstsq(slopes, now).solution
    return Constants(*logs.exp().tolist())


def read(path: Path) -> list[dict]:
    return [each for each in json.loads(path.read_text())["points"] if each["use"] in ("core", "short_step")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points", type=Path, help="a JSON file of published points")
    points = read(parser.parse_args().points)
    print(fit(points))
    groups = collections.defaultdict(list)
    for point in points:
        groups[point["model"]["name"], point["num_systems"], point["system"]].append(point)
    for (name, systems, system), own in groups.items():
        others = [each for each in points if each["model"]["name"] != name]
        # Only the short steps show the overhead, so it cannot be fitted without them.
        columns = [[each["global_batch"] for each in own], [each["value"] for each in own]]
        columns.append([round(samples_per_second(job(each)), 2) for each in own])
        for constants in [FITTED, fit(others)] if own[0]["use"] == "core" else [FITTED]:
            columns.append([round(100 * error(each, constants)) for each in own])
        print(
            f"| {name} | {systems} {system} |", " | ".join(f"{min(each):g} to {max(each):g}" for each in columns), "|"
        )


if __name__ == "__main__":
    main()
