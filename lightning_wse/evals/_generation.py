"""Generates for a batch of prompts, each with its own stops and its own random numbers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_wse.evals._subject import Subject


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float = 0.0  # Greedy.
    top_k: int | None = None
    top_p: float | None = None


class Prompt(NamedTuple):
    number: int
    ids: list[int]
    stops: Sequence[str]
    seed: int


def generate(
    subject: Subject,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    decode: Callable[[list[int]], str],
    eos: int,
    device: torch.device,
) -> dict[int, str]:
    """The text before the first stop."""
    width = max(len(each.ids) for each in prompts)
    ids = torch.tensor([[eos] * (width - len(each.ids)) + each.ids for each in prompts], device=device)
    real = torch.tensor([[at >= width - len(each.ids) for at in range(width)] for each in prompts], device=device)
    generators = [torch.Generator().manual_seed(each.seed) for each in prompts]

    ends = {eos, *subject.ends}

    def choose(logits: Tensor, rows: list[int]) -> Tensor:
        if not sampling.temperature:
            return logits.argmax(-1)
        draws = torch.cat([torch.rand(1, dtype=torch.float32, generator=generators[row]) for row in rows])
        return sample(logits, sampling, draws.to(logits.device))

    def ended(row: int, tokens: list[int]) -> bool:
        stops = prompts[row].stops
        # No stop has more tokens than bytes.
        tail = decode(tokens[-max((len(each.encode()) for each in stops), default=0) - 2 :])
        return tokens[-1] in ends or any(each in tail for each in stops)

    texts = {}
    for prompt, tokens in zip(prompts, subject.generate(ids, real, sampling.max_tokens, choose, ended), strict=True):
        text = decode(tokens[:-1] if tokens[-1] in ends else tokens)
        for stop in prompt.stops:
            text = text.partition(stop)[0]
        texts[prompt.number] = text
    return texts


def sample(logits: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    """``draws`` are uniform in [0, 1), one for each row."""
    count = min(sampling.top_k or logits.shape[-1], logits.shape[-1])
    best, tokens = (logits.float() / sampling.temperature).topk(count)
    shares = best.softmax(-1)
    if sampling.top_p is not None:
        shares[:, 1:] *= shares.cumsum(-1)[:, :-1] < sampling.top_p
    totals = shares.cumsum(-1)
    chosen = (totals < draws[:, None] * totals[:, -1:]).sum(-1, keepdim=True)
    return tokens.gather(1, chosen).flatten()
